"""The bank's client and its operator. They keep what the database has acknowledged."""

import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from durable import ExecutionBusy, ExecutionNotFound, Invocation, NotRetryable
from durable.db.pool import is_transient
from tests.chaos import bank
from tests.chaos.bank import ACCOUNTS, ROUTES, Transfer
from tests.support.barriers import PATIENCE

_CANCELLED_AT_RANDOM = 0.1
_THEN_RETRIED = 0.4
# A retry lifts the deadline that ends the first, and the others' children go with the cancel.
_NOT_RETRIED = ("overdue", "screened", "raced", "delegated")
_LOOSE_RECEIPTS = 5
_BEGAN = datetime.now(UTC)


def insist(call, *args, **options):
    """Repeat a harmless call until the database answers."""
    give_up = time.monotonic() + 2 * PATIENCE
    while True:
        try:
            return call(*args, **options)
        except Exception as error:
            if not _may_pass(error) or time.monotonic() > give_up:
                raise
            time.sleep(0.05)


def _may_pass(error):
    return is_transient(error) or isinstance(error, ExecutionBusy)


class Customer:
    def __init__(self, cells, screenings, random):
        self.transfers = {}  # by execution id
        self.cancels = {}  # what `cancel` returned, or None if a first reply was lost
        self.retries = {}  # whether a retry after the cancel was accepted, or None if unknown
        self.receipts = {}  # by number: whether the invocation was acknowledged
        self.heard = {}  # by execution id: its stream, as a reader who followed it would show it
        self.times = {}  # by kind of call, and execution id or receipt: its start and its end
        self._cells, self._screenings, self._random = cells, screenings, random
        self._readers = []
        self._unattended = []
        self._awaiting_a_deploy = []

    def order(self, count):
        first, by_cell = len(self.transfers) + 1, defaultdict(list)
        for order in map(self._make_up, range(first, first + count)):
            by_cell[order.cell, order.task].append(order)
        for (cell, task), orders in by_cell.items():
            keyed = [Invocation(order, dedupe_key=str(order.number)) for order in orders]
            began = time.time()
            handles = insist(self._cells[cell].invoke_many, task, keyed)
            for handle, order in zip(handles, orders, strict=True):
                self.transfers[handle.id] = order
                self.times["order", handle.id] = began, time.time()
                self._unattended.append(handle.id)
                if order.route == "narrated":
                    reader = threading.Thread(target=self._follow, args=[handle.id], daemon=True)
                    self._readers.append(reader)
                    reader.start()
        self._order_receipts()

    def order_a_hang(self, number):
        insist(self._cells[number % len(self._cells)].invoke, "hang", dedupe_key=str(number))

    def follow_up(self):
        """Approve, cancel and retry, wherever the transfers have got to."""
        unattended, self._unattended = self._unattended, []
        for execution_id in unattended:
            route, luck = self.transfers[execution_id].route, self._random.random()
            if route == "approved":
                self._approve(execution_id)
            if route == "amended":
                self._awaiting_a_deploy.append(execution_id)
            if luck < _CANCELLED_AT_RANDOM or route == "held":
                self._cancel(execution_id, then_retry=luck < _CANCELLED_AT_RANDOM * _THEN_RETRIED)
        self.mend()

    def resume_amended(self):
        while self._awaiting_a_deploy:
            self._approve(self._awaiting_a_deploy.pop())

    def mend(self):
        """Put right what each failed payout lacks, and retry it in the same transaction."""

        def mend_each(cell):
            # By time, which has an index: by task alone it would read the whole history.
            for failed in cell.list_executions(task="payout", status="failed", ended_since=_BEGAN):
                with (
                    suppress(NotRetryable, ExecutionNotFound),
                    cell.database.engine.begin() as conn,
                ):
                    bank.post(conn, failed.payload, "mended")
                    cell.retry(failed.id, session=conn)

        for cell in self._cells:
            insist(mend_each, cell)

    def repeat_what_may_be_lost(self, losses):
        """Those calls without which a transfer would never end."""
        for (call, subject), span in list(self.times.items()):
            if call == "approve" and losses.touch(*span):
                self._approve(subject)
            if call == "cancel" and losses.touch(*span) and self.transfers[subject].route == "held":
                self._cancel(subject)

    def read_streams_again(self):
        """What a reader sees who comes when all is over."""
        give_up = time.monotonic() + PATIENCE
        for reader in self._readers:
            reader.join(max(give_up - time.monotonic(), 0))
        streams = {}
        for id_ in self.heard:
            with suppress(ExecutionNotFound):
                streams[id_] = [it.value for it in self._cell_of(id_).stream(id_, timeout="30s")]
        return streams

    def _cell_of(self, execution_id):
        return self._cells[self.transfers[execution_id].cell]

    @contextmanager
    def _timed(self, call, subject):
        """A failover may have lost the execution. The checker says whether it was allowed to."""
        began = time.time()
        with suppress(ExecutionNotFound):
            yield
        self.times[call, subject] = began, time.time()

    def _follow(self, execution_id):
        shown = []
        with self._timed("follow", execution_id):
            for item in self._cell_of(execution_id).stream(execution_id):
                if item.restarted:
                    shown = [each for each in shown if each.step is None]
                shown.append(item)
        self.heard[execution_id] = [item.value for item in shown]

    def _make_up(self, number):
        [route] = self._random.choices(list(ROUTES), [weight for weight, _ in ROUTES.values()])
        if number <= len(ROUTES):  # so that even a short run takes every route
            route = list(ROUTES)[number - 1]
        source, target = self._random.sample(range(ACCOUNTS), 2)
        amount, cell = self._random.randint(1, 500), number % len(self._cells)
        return Transfer(number, route, source, target, amount, cell, self._screenings)

    def _approve(self, execution_id):
        number, emit = self.transfers[execution_id].number, self._cell_of(execution_id).emit
        with self._timed("approve", execution_id):
            insist(emit, "approved", {"number": number}, dedupe_key=str(number))

    def _cancel(self, execution_id, *, then_retry=False):
        def cancel():
            is_repeat = execution_id in self.cancels
            self.cancels[execution_id] = None
            if (answer := self._cell_of(execution_id).cancel(execution_id)) or not is_repeat:
                self.cancels[execution_id] = answer

        route = self.transfers[execution_id].route
        ends_well = ROUTES[route][1] == "completed" and route not in _NOT_RETRIED
        with self._timed("cancel", execution_id):
            insist(cancel)
            if then_retry and ends_well and self.cancels[execution_id]:
                self._retry(execution_id)

    def _retry(self, execution_id):
        """It races with the compensations, and must be refused once any has started."""
        self.retries[execution_id] = None
        try:
            self._cell_of(execution_id).retry(execution_id)
        except NotRetryable:
            self.retries[execution_id] = False
        except Exception as error:
            if not _may_pass(error):
                raise
        else:
            self.retries[execution_id] = True

    def _order_receipts(self):
        """These leave no execution behind, and have no key, so a failed call is not repeated."""
        first, began = len(self.receipts) + 1, time.time()
        numbers = [-number for number in range(first, first + _LOOSE_RECEIPTS)]
        self.receipts |= dict.fromkeys(numbers, False)
        try:
            self._cells[first % len(self._cells)].invoke_many("receipt", numbers)
        except Exception as error:
            if not is_transient(error):
                raise
        else:
            self.receipts |= dict.fromkeys(numbers, True)
            self.times |= {("order", number): (began, time.time()) for number in numbers}
