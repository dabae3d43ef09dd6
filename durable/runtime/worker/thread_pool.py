"""The threads that run handlers, and how a worker divides them among its cells."""

import contextvars
import heapq
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue
from traceback import format_tb
from typing import NamedTuple, Protocol

from durable.runtime.forks import call_unforked
from durable.runtime.replay.batch import execute_batch
from durable.runtime.replay.executor import after_failure, execute
from durable.runtime.replay.run import Run
from durable.runtime.worker.background import BackgroundThreads
from durable.runtime.worker.job import Job
from durable.runtime.worker.logs import CELL
from durable.runtime.worker.workload import Workload
from durable.services.runs.outcomes import Outcome

RESERVED_FOR = 0.5  # seconds for which free threads are kept for a cell, whose claim may hang
_LOTS = 4  # few cells claim at once, as only the runs of one cell can share a statement


class Supervision(Protocol):
    """What a worker tells the process that can kill it. Each is called on the job's thread."""

    def job_starts(self, job: Job) -> None: ...

    def job_ended(self, job: Job) -> None: ...


class Allowance(NamedTuple):
    threads: int  # that a cell may hold jobs for
    ahead: int  # jobs beyond those
    may_claim: bool = True


class ThreadPool:
    """Threads take jobs without the lock, which would cost a quick job much of its speed."""

    def __init__(
        self,
        background: BackgroundThreads,
        concurrency: int,
        cleanups: Iterable[Callable[[], object]],
        supervision: Supervision | None,
    ) -> None:
        self.concurrency = concurrency
        self.stuck: set[Job] = set()  # they have timed out, and still run
        self.workloads: tuple[Workload, ...] = ()
        self.isolated: Workload | None = None  # the one that has the worker to itself
        self._background, self._cleanups, self._supervision = background, cleanups, supervision
        self._lock = threading.Lock()
        self._admitted: tuple[Workload, ...] = ()  # those that may claim and begin jobs
        # Those that would claim, and until when we believe it. One that got no thread stays.
        self._wanting: dict[Workload, float] = {}
        self._threads: set[threading.Thread] = set()  # a thread that is not in here exits
        self._wake: SimpleQueue[None] = SimpleQueue()

    @property
    def present(self) -> list[Workload]:
        """The workloads of the cells that answer."""
        return [each for each in self.workloads if not each.is_away]

    def enter(self, workload: Workload) -> None:
        with self._lock:
            self.workloads += (workload,)
            self._readmit()

    def leave(self, workload: Workload) -> None:
        """What it still runs is about to be given up, so other threads take over from those."""
        with self._lock:
            self.workloads = tuple(each for each in self.workloads if each is not workload)
            self._readmit()
        for job in workload.running.copy():
            self._replace(job.thread)

    def set_away(self, workload: Workload, is_away: bool) -> None:
        """While a cell does not answer, other threads stand in for those that wait for it."""
        if is_away != workload.is_away:
            with self._lock:
                workload.is_away = is_away
                self._readmit()
        if is_away:
            workload.hand_back()
            for job in workload.running.copy():
                self._replace(job.thread)

    def isolate(self, workload: Workload) -> bool:
        """Stop the other cells from starting work. False if one of them has done so first."""
        with self._lock:
            if self.isolated not in self.present:
                self.isolated = workload
                self._readmit()
            return self.isolated is workload

    def end_isolation(self, workload: Workload) -> None:
        with self._lock:
            if self.isolated is workload:
                self.isolated = None
                self._readmit()

    def allowance(self, workload: Workload, ahead: int, wants: bool) -> Allowance:
        """What a cell may hold now. `wants` says that it would claim, if it had room."""
        if self._admitted == (workload,):
            return Allowance(self.concurrency, ahead)
        with self._lock:
            if workload not in self._admitted:
                return Allowance(len(workload.running), 0, may_claim=False)
            self._wanting[workload] = time.monotonic() + RESERVED_FOR if wants else 0
            shares, reserved = self._divide()
            if wants and workload not in reserved:
                self._wanting[workload] = math.inf
        others = sum(shares.values()) - shares[workload]
        threads = max(self.concurrency - others, len(workload.running))
        # What it claimed ahead might take a thread that is reserved for another cell.
        may_claim = workload in reserved or (ahead > 0 and not reserved)
        return Allowance(threads, ahead, may_claim)

    def add(self, workload: Workload, jobs: list[Job]) -> None:
        if not jobs:
            return
        workload.add(jobs)
        with self._lock:
            self._rouse(len(jobs))

    def fail_overdue(self) -> None:
        """Fence off runs past their task's timeout."""
        for workload in self.workloads:
            for job in [each for each in workload.running.copy() if each.is_overdue()]:
                self.stuck.add(job)
                named = CELL.set(workload.cell)
                if workload.time_out(job):
                    self._write_off(job)
                else:
                    self.stuck.discard(job)
                CELL.reset(named)

    def close(self) -> None:
        with self._lock:
            threads, self._threads = self._threads, set()
        self._wake.put(None)
        # So that their cleanups have run when the worker has stopped.
        self._background.expect_end_of(threads - {job.thread for job in self.stuck.copy()})

    def _readmit(self) -> None:
        present = self.present
        self._admitted = tuple([self.isolated] if self.isolated in present else present)
        self._wanting.clear()
        for workload in self.workloads:
            workload.on_low_water()  # its allowance has changed
        self._rouse(sum(len(each.waiting) for each in self._admitted))

    def _divide(self) -> tuple[dict[Workload, int], set[Workload]]:
        """Each cell's share of the threads, and the cells whose share includes free ones.

        Those go to the cells that want work, a lot at a time, and first to the one with the fewest.
        """
        now = time.monotonic()
        shares = {each: each.threads_held() for each in self._admitted}
        line = [
            (shares[each], each.served_at, place, each)
            for place, (each, until) in enumerate(self._wanting.items())
            if until > now
        ]
        heapq.heapify(line)
        free = self.concurrency - sum(shares.values()) if line else 0
        lot, reserved = max(self.concurrency // _LOTS, 1), set()
        for left in range(free, 0, -lot):
            _, served_at, place, first = line[0]
            shares[first] += min(lot, left)
            heapq.heapreplace(line, (shares[first], served_at, place, first))
            reserved.add(first)
            if self._wanting[first] == math.inf:  # it sleeps, since it got none when it asked
                self._wanting[first] = now + RESERVED_FOR
                first.on_low_water()
        return shares, reserved

    def _rouse(self, count: int) -> None:
        """Find threads for this many more jobs."""
        needed = min(sum(len(each.jobs) for each in self.workloads), self.concurrency)
        while len(self._threads) < needed:
            self._start_thread()
        for _ in range(min(count, self.concurrency - self._wake.qsize())):
            self._wake.put(None)

    def _write_off(self, job: Job) -> None:
        """A thread cannot be killed, so replace it. A supervisor replaces the process instead."""
        if not self._supervision:
            self._replace(job.thread)

    def _replace(self, thread: threading.Thread) -> None:
        with self._lock:
            if thread in self._threads:
                self._threads.remove(thread)
                self._start_thread()

    def _start_thread(self) -> None:
        self._threads.add(self._background.start("handler", self._serve, joined=False))

    def _serve(self) -> None:
        with self._lock:  # which its starter holds until it is among the threads
            thread = threading.current_thread()
        try:
            while thread in self._threads:
                if not self._run_next(thread):
                    self._wake.get()
        finally:
            self._wake.put(None)  # the call that woke it may have been meant for another
            for cleanup in self._cleanups:
                cleanup()

    def _run_next(self, thread: threading.Thread) -> bool:
        """Run a job of the cell that runs the fewest. False if no job is waiting."""
        workload = None
        for each in self._admitted:
            if each.waiting and (workload is None or _rank(each) < _rank(workload)):
                workload = each
        if workload is None:
            return False
        try:
            job = workload.waiting.popleft()
        except IndexError:  # another thread was quicker
            return True
        job.thread, supervision = thread, self._supervision
        CELL.set(workload.cell)
        if not workload.begin(job):
            return True
        if supervision:
            supervision.job_starts(job)
        outcomes = _outcomes(job.runs)
        if supervision:
            supervision.job_ended(job)
        if not workload.end(job, outcomes):
            self.stuck.discard(job)
            self._write_off(job)  # at once, or it might take a job before it is replaced
        return True


def _rank(workload: Workload) -> tuple[int, float]:
    return len(workload.running), workload.served_at


def _outcomes(runs: tuple[Run, ...]) -> Sequence[Outcome]:
    try:
        if runs[0].task.limits.batching:
            return contextvars.Context().run(call_unforked, execute_batch, runs)
        return (contextvars.Context().run(call_unforked, execute, runs[0]),)
    except BaseException as escaped:
        # It may be unfit even to be formatted, so only its class and its place are passed on.
        error = RuntimeError(f"{type(escaped).__name__} was raised while ending the run")
        error.add_note("".join(format_tb(sys.exc_info()[2])).rstrip())
    return [after_failure(run, error) for run in runs]
