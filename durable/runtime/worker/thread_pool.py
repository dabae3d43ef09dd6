"""The threads that run handlers, and the claimed work that is waiting for one."""

import contextvars
import sys
import threading
import time
from bisect import bisect
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from traceback import format_tb, walk_stack
from types import TracebackType
from typing import NamedTuple, Protocol

from durable.runtime.forks import call_unforked
from durable.runtime.replay.batch import execute_batch
from durable.runtime.replay.executor import after_failure, announce, execute
from durable.runtime.replay.run import Run
from durable.runtime.worker.background import BackgroundThreads
from durable.runtime.worker.writer import Writer
from durable.services.runs.outcomes import (
    HandBack,
    Outcome,
    Requeue,
)
from durable.values.durations import spell

QUICK = 0.025  # seconds: how far ahead we claim, at the least
_REMEMBERED = 2000  # ends of runs, which also bounds how many are claimed ahead


class Job:
    """What one thread does at a time: a run, or the runs of a batch."""

    __slots__ = ("lease_token", "runs", "started_at", "thread")
    thread: threading.Thread

    def __init__(self, runs: tuple[Run, ...], lease_token: int) -> None:
        self.runs, self.lease_token = runs, lease_token
        self.started_at: float | None = None

    def is_overdue(self, grace: float = 0) -> bool:
        limit = self.runs[0].task.timeout
        if limit is None or self.started_at is None:
            return False
        return time.monotonic() - self.started_at > limit.total_seconds() + grace

    def whereabouts(self) -> TracebackType | None:
        """The line that its thread has reached, as a traceback."""
        innermost, trace = sys._current_frames().get(self.thread.ident or 0), None
        for frame, line in walk_stack(innermost) if innermost else ():
            trace = TracebackType(trace, frame, frame.f_lasti, line or 0)
        return trace


class Supervision(Protocol):
    """What a worker tells the process that can kill it. Each is called on the job's thread."""

    def job_starts(self, job: Job) -> None: ...

    def job_ended(self, job: Job) -> None: ...


class Allowance(NamedTuple):
    threads: int  # that it may hold jobs for
    ahead: int  # jobs beyond those
    may_claim: bool = True


class ThreadPool:
    def __init__(
        self,
        writer: Writer,
        background: BackgroundThreads,
        concurrency: int,
        supervision: Supervision | None = None,
    ) -> None:
        self.concurrency, self._supervision = concurrency, supervision
        # Whoever removes a job from here settles it: its thread, a timeout or the shutdown.
        self.jobs: set[Job] = set()
        self.stuck: set[Job] = set()
        self.low_water = 0
        self.horizon = QUICK  # seconds
        self.on_low_water: Callable[[], None] = lambda: None
        self.unsettled: Callable[[], int] = lambda: 0
        self._writer, self._background, self._lookahead = writer, background, writer.lookahead
        self._waiting: SimpleQueue[Job | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []  # without those that were replaced
        self._quick_ends: deque[float] = deque(maxlen=_REMEMBERED)
        self._slow_ends: deque[float] = deque(maxlen=_REMEMBERED)
        # With work waiting for every thread, nothing gains by hearing of an outcome sooner.
        writer.settle_in_larger_batches(while_=self._waiting.qsize)

    @property
    def backlog(self) -> int:
        return self._waiting.qsize()

    def starts_soon(self) -> int:
        """How many more runs the threads will start within the horizon, going by the last one."""
        now, quick, slow = time.monotonic(), self._quick_ends, self._slow_ends

        def within(seconds: float, ends: deque[float]) -> int:
            count = min(len(ends), _REMEMBERED)  # without a GIL, it may be one over for a moment
            return count - bisect(ends, now - seconds, hi=count)

        # Slow runs that happen to end together promise nothing, so these must keep it up.
        steadily = min(within(self.horizon, slow), within(10 * self.horizon, slow) // 10)
        return within(self._horizon(), quick) + steadily

    def allowance(self, ahead: int, wants: bool) -> Allowance:
        """`wants` says that it would claim, if it had room."""
        return Allowance(self.concurrency, ahead)

    def neighbours(self) -> Sequence["ThreadPool"]:
        """Those of the other cells that run on the same threads."""
        return ()

    def isolate(self) -> bool:
        """Stop the neighbours claiming. False if one of them has stopped us."""
        return True

    def end_isolation(self) -> None:
        pass

    def add(self, jobs: list[Job]) -> None:
        self.jobs.update(jobs)
        self._lookahead.waiting.extend([job.runs[0] for job in jobs])
        for job in jobs:
            self._waiting.put(job)
        self._find_threads(len(jobs))

    def hand_back(self) -> None:
        """Release what no thread has started."""
        with suppress(Empty):
            while job := self._waiting.get_nowait():
                self._lookahead.waiting.popleft()
                self._abandon(job, _handed_back)

    def fail_overdue(self) -> None:
        """Fence off runs past their task's timeout. A thread cannot be killed, so replace it.

        Under a supervisor the whole process is replaced instead, and should take on no more work.
        """
        for job in list(self.jobs):
            if job.is_overdue() and (limit := job.runs[0].task.timeout):
                error = TimeoutError(f"the run lasted longer than its timeout of {spell(limit)}")
                error.__traceback__ = job.whereabouts()
                self.stuck.add(job)
                if not self._abandon(job, lambda run: after_failure(run, error)):  # noqa: B023
                    self.stuck.discard(job)
                elif not self._supervision:
                    self._replace_thread(job)

    def drop_started(self) -> int:
        """Leave the runs under way unsettled, to be counted as lost. Returns how many."""
        dropped = [run for job in list(self.jobs) if self._drop(job) for run in job.runs]
        for run in dropped:
            run.stop(gone=True)
        return len(dropped)

    def close(self) -> None:
        """Release whatever is still running, and let the threads go."""
        self.hand_back()
        unfinished = list(self.jobs)
        for job in unfinished:
            self._abandon(job, lambda run: run.released(Requeue()))
        for _ in self._threads:
            self._waiting.put(None)
        busy = {job.thread for job in (*unfinished, *self.stuck) if job.started_at}
        self._background.expect_end_of(set(self._threads) - busy)  # so that their cleanups have run

    def _take(self, job: Job) -> bool:
        try:
            self.jobs.remove(job)
        except KeyError:
            return False
        if len(self.jobs) <= self.low_water:
            self.on_low_water()
        return True

    def _drop(self, job: Job) -> bool:
        if is_ours := job.started_at is not None and self._take(job):
            self.stuck.add(job)
        return is_ours

    def _abandon(self, job: Job, outcome_of: Callable[[Run], Outcome]) -> bool:
        if is_ours := self._take(job):
            for run in job.runs:
                run.stop(gone=True)
                self._settle(run, outcome_of(run))
        return is_ours

    def _settle(self, run: Run, outcome: Outcome) -> None:
        announce(run, outcome)
        self._writer.settle(outcome, run.behind)

    def _horizon(self) -> float:
        return self.horizon

    def _find_threads(self, count: int) -> None:
        while len(self._threads) < min(len(self.jobs), self.concurrency):
            self._threads.append(self._start_thread())

    def _replace_thread(self, job: Job) -> None:
        self._threads[self._threads.index(job.thread)] = self._start_thread()

    def _start_thread(self) -> threading.Thread:
        return self._background.start("handler", self._serve, joined=False)

    def _serve(self) -> None:
        try:
            while (job := self._waiting.get()) and self._run(job):
                del job  # or an idle thread would keep its values alive
        finally:
            for cleanup in self._writer.app.hooks.thread_ended:
                cleanup()

    def _run(self, job: Job) -> bool:
        """False if another thread has taken this one's place."""
        writer, supervision, runs = self._writer, self._supervision, job.runs
        lease, job.thread = writer.lease, threading.current_thread()
        self._lookahead.waiting.popleft()
        is_ours = lease.is_proved and lease.token == job.lease_token and not runs[0].gone
        if not is_ours or writer.stopping.is_set():
            self._abandon(job, _handed_back)
            return True
        self._lookahead.run_starts(runs[0])
        job.started_at = started_at = time.monotonic()
        if supervision:
            supervision.job_starts(job)
        outcomes = _outcomes(runs)
        is_quick = (ended_at := time.monotonic()) - started_at < QUICK
        (self._quick_ends if is_quick else self._slow_ends).append(ended_at)
        if supervision:
            supervision.job_ended(job)
        if not self._take(job):
            self.stuck.discard(job)
            return supervision is not None
        for run, outcome in zip(runs, outcomes, strict=True):
            self._settle(run, outcome)
        return True


def _handed_back(run: Run) -> Outcome:
    return run.released(HandBack())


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
