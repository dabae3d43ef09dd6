"""What runs a worker's jobs of one kind, and how its places are divided among the cells."""

import heapq
import math
import sys
import threading
import time
from collections.abc import Sequence
from traceback import format_tb
from typing import NamedTuple, Protocol

from durable.runtime.replay.batch import execute_batch
from durable.runtime.replay.executor import after_failure, execute
from durable.runtime.replay.run import Run
from durable.runtime.worker.job import Job
from durable.runtime.worker.logs import CELL
from durable.runtime.worker.workload import Workload
from durable.services.runs.outcomes import Outcome

RESERVED_FOR = 0.5  # seconds for which free places are kept for a cell, whose claim may hang
_LOTS = 4  # few cells claim at once, as only the runs of one cell can share a statement


class Supervision(Protocol):
    """What a worker tells the process that can kill it. Each is called where the job runs."""

    def job_starts(self, job: Job) -> None: ...

    def job_ended(self, job: Job) -> None: ...


class Allowance(NamedTuple):
    places: int  # that a cell may hold jobs for
    ahead: int  # jobs beyond those
    may_claim: bool = True


class JobPool:
    """A worker has one for plain handlers, and one for async ones. `others` is the list of both."""

    is_async: bool

    def __init__(
        self, concurrency: int, supervision: Supervision | None, others: list["JobPool"]
    ) -> None:
        self.concurrency, self.pools = concurrency, others
        self.stuck: set[Job] = set()  # they have timed out, and still run
        self.workloads: tuple[Workload, ...] = ()
        self.isolated: Workload | None = None  # the one that has the worker to itself
        self._supervision = supervision
        self._lock: threading.Lock = others[0]._lock if others else threading.Lock()
        self._admitted: tuple[Workload, ...] = ()  # those that may claim and begin jobs
        # Those that would claim, and until when we believe it. One that got no place stays.
        self._wanting: dict[Workload, float] = {}
        others.append(self)

    @property
    def present(self) -> list[Workload]:
        """The workloads of the cells that answer."""
        return [each for each in self.workloads if not each.is_away]

    @property
    def present_anywhere(self) -> list[Workload]:
        return [each for pool in self.pools for each in pool.present]

    def enter(self, workload: Workload) -> None:
        with self._lock:
            self.workloads += (workload,)
            self._readmit(self.isolated)

    def leave(self, workload: Workload) -> None:
        """What it still runs is about to be given up, so it no longer takes up any place."""
        with self._lock:
            self.workloads = tuple(each for each in self.workloads if each is not workload)
            self._readmit(self.isolated)
        for job in workload.running.copy():
            self._stand_in_for(job)

    def set_away(self, workload: Workload, is_away: bool) -> None:
        """While a cell does not answer, the jobs that wait for it take up no place."""
        if is_away != workload.is_away:
            with self._lock:
                workload.is_away = is_away
                self._readmit(self.isolated)
        if is_away:
            workload.hand_back()
            for job in workload.running.copy():
                self._stand_in_for(job)

    def isolate(self, workload: Workload) -> bool:
        """Stop all others from starting work. False if one of them has done so first."""
        with self._lock:
            if self.isolated not in self.present_anywhere:
                self._readmit(workload)
            return self.isolated is workload

    def end_isolation(self, workload: Workload) -> None:
        with self._lock:
            if self.isolated is workload:
                self._readmit(None)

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
        places = max(self.concurrency - others, len(workload.running))
        # What it claimed ahead might take a place that is reserved for another cell.
        may_claim = workload in reserved or (ahead > 0 and not reserved)
        return Allowance(places, ahead, may_claim)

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

    def _readmit(self, isolated: Workload | None) -> None:
        is_isolating = isolated in self.present_anywhere
        for pool in self.pools:
            pool.isolated = isolated
            pool._admitted = tuple(it for it in pool.present if it is isolated or not is_isolating)
            pool._wanting.clear()
            for workload in pool.workloads:
                workload.on_low_water()  # its allowance has changed
            pool._rouse(sum(len(each.waiting) for each in pool._admitted))

    def _divide(self) -> tuple[dict[Workload, int], set[Workload]]:
        """Each cell's share of the places, and the cells whose share includes free ones.

        Those go to the cells that want work, a lot at a time, and first to the one with the fewest.
        """
        now = time.monotonic()
        shares = {each: each.places_held() for each in self._admitted}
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
        """Have this many more jobs begun, as far as there is room. The lock is held."""
        raise NotImplementedError

    def _stand_in_for(self, job: Job) -> None:
        """It may hang, so let another job have its place."""
        raise NotImplementedError

    def _write_off(self, job: Job) -> None:
        """It has timed out. A supervisor replaces the whole process if it does not end."""
        self._stand_in_for(job)

    def _next(self) -> tuple[Workload, Job] | None:
        """A job of the cell that runs the fewest. A lock here would slow a quick job."""
        while True:
            workload = None
            for each in self._admitted:
                if each.waiting and (workload is None or _rank(each) < _rank(workload)):
                    workload = each
            if workload is None:
                return None
            try:
                return workload, workload.waiting.popleft()
            except IndexError:  # another thread was quicker
                continue

    def _begin(self, workload: Workload, job: Job) -> bool:
        job.thread = threading.current_thread()
        CELL.set(workload.cell)
        if (may_run := workload.begin(job)) and self._supervision:
            self._supervision.job_starts(job)
        return may_run

    def _end(self, workload: Workload, job: Job, outcomes: Sequence[Outcome]) -> None:
        if self._supervision:
            self._supervision.job_ended(job)
        if not workload.end(job, outcomes):
            self.stuck.discard(job)
            self._write_off(job)  # at once, or its thread might take a job before it is replaced


def _rank(workload: Workload) -> tuple[int, float]:
    return len(workload.running), workload.served_at


async def outcomes_of(runs: tuple[Run, ...]) -> Sequence[Outcome]:
    try:
        return (
            await execute_batch(runs) if runs[0].task.limits.batching else [await execute(runs[0])]
        )
    except BaseException as escaped:
        # It may be unfit even to be formatted, so only its class and its place are passed on.
        error = RuntimeError(f"{type(escaped).__name__} was raised while ending the run")
        error.add_note("".join(format_tb(sys.exc_info()[2])).rstrip())
    return [after_failure(run, error) for run in runs]
