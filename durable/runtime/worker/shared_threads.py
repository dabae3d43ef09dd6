"""One set of handler threads for all the cells of a worker.

A cell claims only for the threads that it is offered. Free ones are offered to the cells that want
work, and first to the one that holds the fewest.
"""

import heapq
import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty

from durable.runtime.worker.background import BackgroundThreads
from durable.runtime.worker.logs import CELL
from durable.runtime.worker.thread_pool import QUICK, Allowance, Job, Supervision, ThreadPool
from durable.runtime.worker.writer import Writer

_OFFER = 0.5  # seconds for which threads are kept for a cell, whose claim may hang
_FARTHEST = 1.0
_LOTS = 4  # few cells claim at once, as only the runs of one cell can share a statement


class SharedThreads:
    def __init__(
        self,
        background: BackgroundThreads,
        concurrency: int,
        cleanups: Iterable[Callable[[], object]],
    ) -> None:
        self.concurrency = concurrency
        self.stuck: set[Job] = set()
        self.isolated: ThreadShare | None = None  # the one that has the worker to itself
        self._background, self._cleanups = background, cleanups
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._holding: dict[ThreadShare, float] = {}  # busy ones, and when each last got jobs
        self._queued: dict[ThreadShare, None] = {}  # whose jobs wait, least recently served first
        self._wanting: dict[ThreadShare, float] = {}  # until when, in the same order
        self._refused: set[ThreadShare] = set()
        self._threads: set[threading.Thread] = set()
        self._busy = 0  # threads with a job that counts
        self._spare = 0  # threads with no job
        self._is_closed = False

    def others(self, share: "ThreadShare") -> list["ThreadShare"]:
        with self._lock:
            return [each for each in self._holding if each is not share and not each.is_away]

    def allowance(self, share: "ThreadShare", ahead: int, wants: bool) -> Allowance:
        with self._lock:
            is_barred = self._is_barred(share)
            if wants and not is_barred:
                self._wanting[share] = time.monotonic() + _OFFER
            else:
                self._wanting.pop(share, None)
            self._refused.discard(share)
            offers, free = self._offer()
            if is_barred:
                return Allowance(len(share.running), 0, may_claim=False)
            held = share.threads_held()
            if wants and share not in offers:
                self._wanting[share] = math.inf
                self._refused.add(share)
            if free < 0:
                held = max(held + free, min(held, len(share.running)))
            # What it claimed ahead might take the thread that another is offered.
            may_claim = share in offers or (ahead > 0 and not offers)
            return Allowance(held + offers.get(share, 0), ahead, may_claim)

    def offer_again(self) -> None:
        """Call it now and then, as an offer may have lapsed."""
        long_ago = time.monotonic() - _FARTHEST
        with self._lock:
            self._holding = {
                share: at
                for share, at in self._holding.items()
                if at > long_ago or share.unsettled()
            }
            self._offer()

    @property
    def horizon(self) -> float:
        """How far ahead a cell claims. Among many, its turn comes round that much less often."""
        return min(QUICK * max(len(self._holding), 1), _FARTHEST)

    def add(self, share: "ThreadShare", count: int) -> None:
        with self._lock:
            self._holding[share] = time.monotonic()
            self._queued.setdefault(share)
            self._rouse(count)

    def discount(self, share: "ThreadShare", job: Job) -> None:
        """Its thread is lost to us for as long as it runs."""
        with self._lock:
            self._free(share, job)
            self._rouse(1)
            self._offer()

    def set_away(self, share: "ThreadShare", is_away: bool) -> None:
        with self._lock:
            if is_away != share.is_away:
                share.is_away = is_away
                self._busy += len(share.running) * (-1 if is_away else 1)
                self._rouse(self.concurrency)
                self._offer()

    def isolate(self, share: "ThreadShare") -> bool:
        with self._lock:
            if self.isolated is None or self.isolated.is_away:
                self.isolated = share
            return self.isolated is share

    def end_isolation(self, share: "ThreadShare") -> None:
        with self._lock:
            if self.isolated is share:
                self.isolated = None
                self._rouse(self.concurrency)

    def leave(self, share: "ThreadShare") -> None:
        """What it still runs has been given up, and no longer counts."""
        self.end_isolation(share)
        with self._lock:
            for job in list(share.running):
                self._free(share, job)
            self._holding.pop(share, None)
            self._refused.discard(share)
            self._queued.pop(share, None)
            self._wanting.pop(share, None)
            self._rouse(self.concurrency)
            self._offer()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._has_work.notify_all()
            self._background.expect_end_of(self._threads)  # so that their cleanups have run

    def _is_barred(self, share: "ThreadShare") -> bool:
        isolated = self.isolated
        return share.is_away or not (isolated is None or isolated is share or isolated.is_away)

    def _offer(self) -> tuple[dict["ThreadShare", int], int]:
        """How many free threads each cell may claim for. Those that were refused are woken."""
        now = time.monotonic()
        held = {it: it.threads_held() for it in self._holding if it.jobs and not it.is_away}
        free = self.concurrency - sum(held.values())
        line = [
            (held.get(share, 0), place, share)
            for place, (share, until) in enumerate(self._wanting.items())
            if until > now and not share.is_away
        ]
        heapq.heapify(line)
        offers: dict[ThreadShare, int] = {}
        lot = max(self.concurrency // _LOTS, 1)
        for left in range(free if line else 0, 0, -lot):
            count, place, share = line[0]
            offers[share] = offers.get(share, 0) + min(lot, left)
            heapq.heapreplace(line, (count + lot, place, share))
        for share in self._refused.intersection(offers):
            self._refused.remove(share)
            self._wanting[share] = now + _OFFER
            share.on_low_water()
        return offers, free

    def _rouse(self, count: int) -> None:
        waiting = sum(share.backlog for share in self._queued if not self._is_barred(share))
        self._has_work.notify(count)
        while self._spare < min(waiting, self.concurrency - self._busy) and not self._is_closed:
            self._spare += 1
            self._threads.add(self._background.start("handler", self._serve, joined=False))

    def _free(self, share: "ThreadShare", job: Job) -> None:
        if job in share.running:
            share.running.remove(job)
            self._busy -= not share.is_away

    def _serve(self) -> None:
        try:
            while self._run_one():
                pass
        finally:
            for cleanup in self._cleanups:
                cleanup()

    def _run_one(self) -> bool:
        """False when this thread is no longer needed."""
        thread = threading.current_thread()
        with self._lock:
            while (taken := self._take()) is None:
                if self._is_closed or self._spare + self._busy > self.concurrency:
                    self._spare -= 1
                    self._threads.remove(thread)
                    return False
                self._has_work.wait()
            self._spare -= 1
            self._threads.remove(thread)
        share, job = taken
        try:
            share.run(job)
        finally:
            with self._lock:
                self._free(share, job)
                self._spare += 1
                self._threads.add(thread)
        return True

    def _take(self) -> tuple["ThreadShare", Job] | None:
        while self._busy < self.concurrency:
            ready = [share for share in self._queued if not self._is_barred(share)]
            if not ready:
                break
            share = min(ready, key=lambda each: len(each.running))
            del self._queued[share]
            if job := share.next_waiting():
                self._queued[share] = None
                if share in self._wanting:
                    self._wanting[share] = self._wanting.pop(share)
                share.running.add(job)
                self._busy += 1
                return share, job
        return None


class ThreadShare(ThreadPool):
    """One cell's jobs. While the cell is away, the threads that wait for it do not count."""

    def __init__(
        self,
        shared: SharedThreads,
        writer: Writer,
        background: BackgroundThreads,
        supervision: Supervision | None,
    ) -> None:
        super().__init__(writer, background, shared.concurrency, supervision)
        self.stuck = shared.stuck
        self.running: set[Job] = set()
        self.is_away = False
        self._shared, self._schema = shared, writer.app.schema

    def threads_held(self) -> int:
        """What it has claimed ahead will be gone in a moment, unlike a run that is slow."""
        if not self.jobs:
            return 0
        long_ago = time.monotonic() - QUICK
        slow = sum((job.started_at or long_ago) < long_ago for job in self.running)
        return max(len(self.jobs) - self.starts_soon(), slow)

    def allowance(self, ahead: int, wants: bool) -> Allowance:
        return self._shared.allowance(self, ahead, wants)

    def neighbours(self) -> list["ThreadShare"]:
        return self._shared.others(self)

    def isolate(self) -> bool:
        return self._shared.isolate(self)

    def end_isolation(self) -> None:
        self._shared.end_isolation(self)

    def set_away(self, is_away: bool) -> None:
        if is_away != self.is_away:
            self._shared.set_away(self, is_away)
            self.on_low_water()
            if is_away:
                self.hand_back()

    def next_waiting(self) -> Job | None:
        with suppress(Empty):
            return self._waiting.get_nowait()
        return None

    def run(self, job: Job) -> None:
        CELL.set(self._schema)
        self._run(job)

    def leave(self) -> None:
        self._shared.leave(self)

    def _horizon(self) -> float:
        return max(self._shared.horizon, self.horizon)

    def _find_threads(self, count: int) -> None:
        if count:
            self._shared.add(self, count)

    def _replace_thread(self, job: Job) -> None:
        self._shared.discount(self, job)
