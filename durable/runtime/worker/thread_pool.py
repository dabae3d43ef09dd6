"""The threads that run plain handlers."""

import threading
from collections.abc import Callable, Iterable
from contextvars import Context
from queue import SimpleQueue

from durable.runtime.forks import call_unforked
from durable.runtime.replay.driver import drive
from durable.runtime.worker.background import BackgroundThreads
from durable.runtime.worker.job import Job
from durable.runtime.worker.job_pool import JobPool, Supervision, outcomes_of


class ThreadPool(JobPool):
    is_async = False

    def __init__(
        self,
        background: BackgroundThreads,
        concurrency: int,
        cleanups: Iterable[Callable[[], object]],
        supervision: Supervision | None,
        others: list[JobPool],
    ) -> None:
        super().__init__(concurrency, supervision, others)
        self._background, self._cleanups = background, cleanups
        self._threads: set[threading.Thread] = set()  # a thread that is not in here exits
        self._wake: SimpleQueue[None] = SimpleQueue()

    def close(self) -> None:
        with self._lock:
            threads, self._threads = self._threads, set()
        self._wake.put(None)
        # So that their cleanups have run when the worker has stopped.
        self._background.expect_end_of(threads - {job.thread for job in self.stuck.copy()})

    def _rouse(self, count: int) -> None:
        needed = min(sum(len(each.jobs) for each in self.workloads), self.concurrency)
        while len(self._threads) < needed:
            self._start_thread()
        for _ in range(min(count, self.concurrency - self._wake.qsize())):
            self._wake.put(None)

    def _write_off(self, job: Job) -> None:
        """A thread cannot be killed, so replace it. A supervisor replaces the process instead."""
        if not self._supervision:
            self._stand_in_for(job)

    def _stand_in_for(self, job: Job) -> None:
        with self._lock:
            if job.thread in self._threads:
                self._threads.remove(job.thread)
                self._start_thread()

    def _start_thread(self) -> None:
        self._threads.add(self._background.start("handler", self._serve, joined=False))

    def _serve(self) -> None:
        with self._lock:  # which its starter holds until it is among the threads
            thread = threading.current_thread()
        try:
            while thread in self._threads:
                if not self._run_next():
                    self._wake.get()
        finally:
            self._wake.put(None)  # the call that woke it may have been meant for another
            for cleanup in self._cleanups:
                cleanup()

    def _run_next(self) -> bool:
        """False if no job is waiting."""
        if (taken := self._next()) and self._begin(*taken):
            runs = taken[1].runs
            self._end(
                *taken, Context().run(call_unforked, drive, runs[0].writer, outcomes_of(runs))
            )
        return taken is not None
