"""Group commit: threads hand in their writes, and one writer commits whatever has gathered."""

import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from random import uniform
from typing import Generic, TypeVar

from durable.db.pool import Pool, Timeouts
from durable.runtime.promise import Promise
from durable.runtime.worker.background import BackgroundThreads, Outage
from durable.runtime.worker.containment import is_refusal, sift
from durable.runtime.worker.write_kinds import WriteKind
from durable.services.executions.finish import POLL
from durable.sql.contention import pauses

Item = TypeVar("Item")
Reply = TypeVar("Reply")

MAX_ITEMS = 1000
MAX_WEIGHT = 32 * 1024 * 1024  # characters of values in one statement
_PATIENT_EVERY = 4
_LINGER = 0.025
_SIFTERS = 2
_SLOW_COMMIT = 0.003  # seconds, past which a fuller batch is worth more than an earlier one
_FEW_ASKERS = 32  # more are better off in two halves, one running while the other commits


class _Entry(Generic[Item, Reply]):
    __slots__ = ("item", "mailbox", "tries", "weight")

    def __init__(
        self, item: Item, weight: int, mailbox: SimpleQueue[Reply] | Promise[Reply] | None
    ) -> None:
        self.item, self.weight, self.mailbox, self.tries = item, weight, mailbox, 0


class GroupCommit(Generic[Item, Reply]):
    """There is no timer, so a lone write waits for nothing.

    A member whose row is busy is deferred, and the rest go on. Now and then a member
    that `needs_patience` is handed to a second thread, which may keep locks while it tries.
    A batch that is refused gets a thread too, which finds the culprits for `set_aside`.
    """

    def __init__(
        self, background: BackgroundThreads, pool: Pool, name: str, kind: WriteKind[Item, Reply]
    ) -> None:
        self.kind = kind
        self.can_wait: Callable[[], object] = lambda: False  # if so, batches are left to grow
        self._name, self._background, self._pool = name, background, pool
        self._if_closed: Reply = kind.gone
        self._inbox: SimpleQueue[_Entry[Item, Reply] | None] = SimpleQueue()
        self._stubborn: SimpleQueue[_Entry[Item, Reply] | None] = SimpleQueue()
        self._deferred: list[tuple[float, int, _Entry[Item, Reply]]] = []
        self._askers: set[SimpleQueue[Reply]] = set()
        self._promises: set[Promise[Reply]] = set()
        self._replies: deque[tuple[SimpleQueue[Reply], Reply]] = deque()
        self._awaited: tuple[SimpleQueue[Reply], SimpleQueue[None]] | None = None
        self._order = itertools.count()
        self._closed = threading.Event()
        self._has_patient_thread = False
        self._sifters = threading.Semaphore(_SIFTERS)
        self._bulky: dict[_Entry[Item, Reply], int] = {}  # those not yet tried, with their weights
        self._has_room = threading.Condition()
        self._starting = threading.Lock()  # taken for good by the first to hand something in

    def send(self, item: Item, weight: int) -> None:
        self._hand_in(_Entry(item, weight, None))

    def send_bulky(self, item: Item, weight: int) -> None:
        """Waits while a statement's worth of such items is ahead of it."""
        entry = _Entry[Item, Reply](item, weight, None)
        with self._has_room:
            self._has_room.wait_for(lambda: not self.is_congested or self._closed.is_set())
            self._bulky[entry] = weight
        self._hand_in(entry)

    @property
    def is_congested(self) -> bool:
        return sum(self._bulky.copy().values()) >= MAX_WEIGHT

    def ask(self, item: Item) -> Reply:
        mailbox: SimpleQueue[Reply] = SimpleQueue()
        self._askers.add(mailbox)
        self._hand_in(_Entry(item, self.kind.weight(item), mailbox))
        reply = self._if_closed if self._closed.is_set() else mailbox.get()
        self._askers.remove(mailbox)
        self._wake_next()
        if (awaited := self._awaited) and awaited[0] is mailbox:
            awaited[1].put(None)
        return reply

    def promise(self, item: Item) -> Promise[Reply]:
        """As `ask`, without waiting."""
        promise: Promise[Reply] = Promise()
        self._promises.add(promise)
        self._hand_in(_Entry(item, self.kind.weight(item), promise))
        if self._closed.is_set():
            self._keep(promise, self._if_closed)
        return promise

    def close(self) -> None:
        self._closed.set()
        self._inbox.put(None)
        self._stubborn.put(None)
        self._make_room([])
        for mailbox in self._askers.copy():
            mailbox.put(self._if_closed)
        for promise in self._promises.copy():
            self._keep(promise, self._if_closed)

    def _keep(self, promise: Promise[Reply], reply: Reply) -> None:
        try:
            self._promises.remove(promise)
        except KeyError:  # closing came first
            return
        promise.keep(reply)

    def _hand_in(self, entry: _Entry[Item, Reply]) -> None:
        self._inbox.put(entry)
        if self._starting.acquire(blocking=False):
            self._background.start(self._name, self._run)

    def _make_room(self, tried: list[_Entry[Item, Reply]]) -> None:
        with self._has_room:
            for entry in tried:
                self._bulky.pop(entry, None)
            self._has_room.notify_all()

    def _wake_next(self) -> None:
        """Each asker wakes the next. Woken all at once, they would fight over the GIL."""
        try:
            mailbox, reply = self._replies.popleft()
        except IndexError:
            return
        mailbox.put(reply)

    def _run(self) -> None:
        outage = Outage(self._name)
        while not self._closed.is_set():
            if batch := self._gather():
                began = time.monotonic()
                for entry in self._commit(batch, outage, patient=False):
                    self._postpone(entry)
                self._await_askers(time.monotonic() - began)
                if self._bulky:
                    self._make_room(batch)
                del batch  # or an idle writer would keep its values alive
                if self._inbox.qsize() < MAX_ITEMS // 10 and self.can_wait():
                    time.sleep(_LINGER)

    def _await_askers(self, took: float) -> None:
        """Many of those just answered come straight back. Starting the next commit without them
        would split the threads into two small batches, each always waiting for the other."""
        if (askers := len(self._askers)) > _FEW_ASKERS:
            missing = askers // 2 - self._inbox.qsize()
        else:
            missing = askers if took > _SLOW_COMMIT else 0
        if missing <= 0:
            return
        try:
            mailbox, _ = self._replies[missing - 1 if missing < len(self._replies) else -1]
        except IndexError:  # they have been woken meanwhile
            return
        woken: SimpleQueue[None] = SimpleQueue()
        self._awaited = (mailbox, woken)
        if mailbox in self._askers:
            with suppress(Empty):
                woken.get(timeout=min(took, _LINGER))

    def _run_patiently(self) -> None:
        outage = Outage(self._name)
        while (entry := self._stubborn.get()) and not self._closed.is_set():
            for busy in self._commit([entry], outage, patient=True):
                self._inbox.put(busy)

    def _gather(self) -> list[_Entry[Item, Reply]]:
        batch, weight, now = [], 0, time.monotonic()
        while self._deferred and self._deferred[0][0] <= now and weight < MAX_WEIGHT:
            batch.append(heapq.heappop(self._deferred)[2])
            weight += batch[-1].weight
        timeout = max(self._deferred[0][0] - now, 0) if self._deferred else None
        with suppress(Empty):
            entry = self._inbox.get(block=not batch, timeout=timeout)
            while entry is not None:
                batch.append(entry)
                weight += entry.weight
                if len(batch) >= MAX_ITEMS or weight >= MAX_WEIGHT:
                    break
                entry = self._inbox.get_nowait()
        return batch

    def _commit(
        self, batch: list[_Entry[Item, Reply]], outage: Outage, *, patient: bool
    ) -> list[_Entry[Item, Reply]]:
        """Answers those that went through, and returns the busy ones."""
        while True:
            try:
                replies = self.kind.commit([entry.item for entry in batch], POLL * patient, None)
                break
            except Exception as error:  # every write recognises that it has committed before
                if is_refusal(error):
                    self._background.start(
                        self._name, lambda: self._sift(batch, patient), joined=False
                    )
                    return []
                if self._closed.wait(outage.pause_after(error)):
                    return []
        outage.over()
        return self._answer(batch, replies)

    def _sift(self, batch: list[_Entry[Item, Reply]], patient: bool) -> None:
        unanswered = dict.fromkeys(batch)

        def attempt(part: list[_Entry[Item, Reply]], timeouts: Timeouts | None) -> None:
            replies = self.kind.commit([entry.item for entry in part], POLL * patient, timeouts)
            for entry in part:
                del unanswered[entry]
            for busy in self._answer(part, replies):
                self._inbox.put(busy)

        outage, pause = Outage(self._name), pauses(0.05, 30)
        while not self._closed.is_set():
            try:
                with self._sifters:
                    for entry, refusal in sift(self._pool, list(unanswered), attempt):
                        if not self._answer([entry], [self.kind.set_aside(entry.item, refusal)]):
                            del unanswered[entry]
            except Exception as error:
                self._closed.wait(outage.pause_after(error))
                continue
            if not unanswered:
                return
            self._closed.wait(next(pause))

    def _answer(
        self, batch: list[_Entry[Item, Reply]], replies: Sequence[Reply]
    ) -> list[_Entry[Item, Reply]]:
        busy = []
        for entry, reply in zip(batch, replies, strict=True):
            if reply is self.kind.busy:
                busy.append(entry)
            elif isinstance(entry.mailbox, Promise):
                self._keep(entry.mailbox, reply)
            elif entry.mailbox is not None:
                self._replies.append((entry.mailbox, reply))
        self._wake_next()
        return busy

    def _postpone(self, entry: _Entry[Item, Reply]) -> None:
        entry.tries += 1
        if entry.tries % _PATIENT_EVERY == 0 and self.kind.needs_patience(entry.item):
            if not self._has_patient_thread:
                self._has_patient_thread = True
                self._background.start(f"{self._name} patiently", self._run_patiently)
            self._stubborn.put(entry)
            return
        pause = min(0.001 * (1.5 ** min(entry.tries - 1, 20) - 1), 0.1) * uniform(0.5, 1.5)
        heapq.heappush(self._deferred, (time.monotonic() + pause, next(self._order), entry))
