"""The work that one cell has claimed, of one kind, from when it waits until it is settled."""

import time
from bisect import bisect
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from durable.runtime.replay.executor import after_failure, announce
from durable.runtime.replay.run import Run
from durable.runtime.worker.job import Job
from durable.runtime.worker.writer import Writer
from durable.services.runs.outcomes import HandBack, Outcome, Requeue
from durable.values.durations import spell

QUICK = 0.025  # seconds: how far ahead we claim, at the least
_REMEMBERED = 2000  # ends of runs, which also bounds how many are claimed ahead


class Workload:
    """It runs nothing itself: whatever runs a job calls `begin` before, and `end` after."""

    def __init__(self, writer: Writer) -> None:
        self.cell, self.writer = writer.app.cell, writer
        # Whoever removes a job from here settles it: its thread, a timeout or the shutdown.
        self.jobs: set[Job] = set()
        self.waiting: deque[Job] = deque()  # in the order that they will start
        writer.lines.append(self.waiting)
        self.running: set[Job] = set()
        self.is_away = False  # the cell does not answer
        self.filled_at = self.served_at = 0.0  # when it last got jobs, and last began one
        self.horizon = QUICK  # seconds that it claims ahead
        self.low_water = 0  # with no more jobs than this, it is time to claim
        self.on_low_water: Callable[[], None] = lambda: None
        self._quick_ends: deque[float] = deque(maxlen=_REMEMBERED)
        self._slow_ends: deque[float] = deque(maxlen=_REMEMBERED)

    def starts_soon(self) -> int:
        """How many more runs will start within the horizon, going by the last one."""
        now, quick, slow = time.monotonic(), self._quick_ends, self._slow_ends

        def within(seconds: float, ends: deque[float]) -> int:
            count = min(len(ends), _REMEMBERED)  # without a GIL, it may be one over for a moment
            return count - bisect(ends, now - seconds, hi=count)

        # Slow runs that happen to end together promise nothing, so these must keep it up.
        steadily = min(within(self.horizon, slow), within(10 * self.horizon, slow) // 10)
        return within(self.horizon, quick) + steadily

    def places_held(self) -> int:
        """Quick jobs do not count, since their places will be free again in a moment."""
        if not self.jobs:
            return 0
        long_ago = time.monotonic() - QUICK
        slow = sum((job.started_at or long_ago) < long_ago for job in self.running.copy())
        return max(len(self.jobs) - self.starts_soon(), slow)

    def add(self, jobs: list[Job]) -> None:
        self.jobs.update(jobs)
        self.waiting.extend(jobs)
        self.filled_at = time.monotonic()

    def begin(self, job: Job) -> bool:
        """For a job taken from `waiting`. False if it may not run, and has been handed back."""
        lease, first = self.writer.lease, job.runs[0]
        is_ours = lease.is_proved and lease.token == job.lease_token and not first.guard.gone
        if not is_ours or self.writer.stopping.is_set():
            self._abandon(job, _handed_back)
            return False
        self.writer.lookahead.run_starts(first)
        job.started_at = self.served_at = time.monotonic()
        self.running.add(job)
        return True

    def end(self, job: Job, outcomes: Sequence[Outcome]) -> bool:
        """False if the job was given up while it ran, so that these outcomes count for nothing."""
        assert job.started_at is not None
        is_quick = (ended_at := time.monotonic()) - job.started_at < QUICK
        (self._quick_ends if is_quick else self._slow_ends).append(ended_at)
        if is_ours := self._take(job):
            for run, outcome in zip(job.runs, outcomes, strict=True):
                self._settle(run, outcome)  # which holds the thread while a large value waits
        self._free(job)
        return is_ours

    def may_wait_to_end(self, outcomes: Sequence[Outcome]) -> bool:
        return any(map(self.writer.is_bulky, outcomes))

    def hand_back(self) -> None:
        """Release what has not begun."""
        while self.waiting:
            with suppress(IndexError):  # a thread has just taken the last
                self._abandon(self.waiting.popleft(), _handed_back)

    def time_out(self, job: Job) -> bool:
        """Fail a job that is past its task's timeout. False if it has just ended by itself."""
        limit = job.runs[0].task.timeout
        assert limit is not None
        error = TimeoutError(f"the run lasted longer than its timeout of {spell(limit)}")
        error.__traceback__ = job.whereabouts()
        return self._abandon(job, lambda run: after_failure(run, error))

    def drop_running(self) -> int:
        """Leave the runs under way unsettled, to be counted as lost. Returns how many."""
        dropped = [run for job in self.running.copy() if self._take(job) for run in job.runs]
        for run in dropped:
            run.guard.stop(gone=True)
            (run.lead or run).abort()
        return len(dropped)

    def release_all(self) -> None:
        self.hand_back()
        for job in self.jobs.copy():
            self._abandon(job, lambda run: run.released(Requeue()))

    def _take(self, job: Job) -> bool:
        try:
            self.jobs.remove(job)
        except KeyError:
            return False
        return True

    def _free(self, job: Job) -> None:
        self.running.discard(job)
        if len(self.jobs) <= self.low_water:
            self.on_low_water()

    def _abandon(self, job: Job, outcome_of: Callable[[Run], Outcome]) -> bool:
        if is_ours := self._take(job):
            self._free(job)
            for run in job.runs:
                run.guard.stop(gone=True)
                self._settle(run, outcome_of(run))
            if job.started_at:
                job.lead.abort()
        return is_ours

    def _settle(self, run: Run, outcome: Outcome) -> None:
        announce(run, outcome)
        self.writer.settle(outcome, run.behind)


def _handed_back(run: Run) -> Outcome:
    return run.released(HandBack())
