"""The bank's client. It keeps what the database has acknowledged, for the checker."""

import threading
import time

from durable import ExecutionBusy, Invocation
from durable.db.pool import is_transient
from tests.chaos.bank import ACCOUNTS, ROUTES, Transfer
from tests.support.barriers import PATIENCE

_CANCELLED_AT_RANDOM = 0.08
_LOOSE_RECEIPTS = 5


def insist(call, *args, **options):
    """Repeat a harmless call until the database answers."""
    give_up = time.monotonic() + PATIENCE
    while True:
        try:
            return call(*args, **options)
        except Exception as error:
            may_pass = is_transient(error) or isinstance(error, ExecutionBusy)
            if not may_pass or time.monotonic() > give_up:
                raise
            time.sleep(0.05)


class Customer:
    def __init__(self, app, random):
        self.transfers = {}  # by execution id
        self.cancels = {}  # what `cancel` returned, or None if a first reply was lost
        self.receipts = {}  # by number: whether the invocation was acknowledged
        self.heard = {}  # by execution id: its stream, as a reader who followed it would show it
        self._app, self._random = app, random
        self._readers = []
        self._unattended = []

    def order(self, count):
        first = len(self.transfers) + 1
        orders = [self._make_up(number) for number in range(first, first + count)]
        keyed = [Invocation(order, dedupe_key=str(order.number)) for order in orders]
        handles = insist(self._app.invoke_many, "transfer", keyed)
        for handle, order in zip(handles, orders, strict=True):
            self.transfers[handle.id] = order
            self._unattended.append(handle.id)
            if order.route == "narrated":
                self._readers.append(
                    threading.Thread(target=self._follow, args=[handle.id], daemon=True)
                )
                self._readers[-1].start()
        self._order_receipts()

    def follow_up(self):
        """Approve and cancel, wherever the transfers have got to."""
        unattended, self._unattended = self._unattended, []
        for execution_id in unattended:
            order = self.transfers[execution_id]
            if order.route == "approved":
                approval = {"number": order.number}
                insist(self._app.emit, "approved", approval, dedupe_key=str(order.number))
            if self._random.random() < _CANCELLED_AT_RANDOM or order.route == "held":
                insist(self._cancel, execution_id)

    def read_streams_again(self):
        """What a reader sees who comes when all is over."""
        give_up = time.monotonic() + PATIENCE
        for reader in self._readers:
            reader.join(max(give_up - time.monotonic(), 0))
        return {
            id_: [item.value for item in self._app.stream(id_, timeout="30s")] for id_ in self.heard
        }

    def _follow(self, execution_id):
        shown = []
        for item in self._app.stream(execution_id):
            if item.restarted:
                shown = [each for each in shown if each.step is None]
            shown.append(item)
        self.heard[execution_id] = [item.value for item in shown]

    def _make_up(self, number):
        [route] = self._random.choices(list(ROUTES), [weight for weight, _ in ROUTES.values()])
        if number <= len(ROUTES):  # so that even a short run takes every route
            route = list(ROUTES)[number - 1]
        source, target = self._random.sample(range(ACCOUNTS), 2)
        return Transfer(number, route, source, target, self._random.randint(1, 500))

    def _cancel(self, execution_id):
        is_repeat = execution_id in self.cancels
        self.cancels[execution_id] = None
        if (answer := self._app.cancel(execution_id)) or not is_repeat:
            self.cancels[execution_id] = answer

    def _order_receipts(self):
        """These leave no execution behind, and have no key, so a failed call is not repeated."""
        first = len(self.receipts) + 1
        numbers = [-number for number in range(first, first + _LOOSE_RECEIPTS)]
        self.receipts |= dict.fromkeys(numbers, False)
        try:
            self._app.invoke_many("receipt", numbers)
        except Exception as error:
            if not is_transient(error):
                raise
        else:
            self.receipts |= dict.fromkeys(numbers, True)
