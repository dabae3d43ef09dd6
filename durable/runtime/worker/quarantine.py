"""Running alone an execution that keeps losing its worker, so that only the culprit fails."""

import time

from durable.runtime.replay.run import Run
from durable.runtime.worker.job import Job
from durable.runtime.worker.job_pool import JobPool
from durable.runtime.worker.workload import Workload
from durable.runtime.worker.writer import Writer
from durable.services.runs.outcomes import HandBack

SUSPECT_LOSSES = 3


def is_suspect(run: Run) -> bool:
    return run.claim.losses >= SUSPECT_LOSSES


class Quarantine:
    """Clears the worker for one suspect, then keeps it clear; each for at most one lease."""

    def __init__(self, writer: Writer, job_pool: JobPool, workload: Workload) -> None:
        self._writer, self._job_pool, self._workload = writer, job_pool, workload
        self._suspect: Job | None = None
        self._has_started = False
        self._until = 0.0

    def screen(self, jobs: list[Job]) -> list[Job]:
        """Those of a claim's jobs that may run now. The rest are kept or handed back."""
        suspects = [job for job in jobs if is_suspect(job.runs[0])]
        if not suspects:
            return jobs
        if self._suspect or not self._job_pool.isolate(self._workload):
            self._hand_back(suspects, delay=1)
            return [job for job in jobs if job not in suspects]
        self._enter(suspects[0], has_started=False)
        self._hand_back([job for job in jobs if job is not self._suspect])
        return []

    def keeps_worker_clear(self, unsettled: int) -> bool:
        if self._suspect is None:
            return False
        has_time = time.monotonic() < self._until
        if not self._has_started:
            others = {each.writer for each in self._job_pool.present_anywhere} - {self._writer}
            elsewhere = sum(each.owed for each in others)
            if unsettled + elsewhere == 1 or not has_time:
                self._enter(self._suspect, has_started=True)
                self._job_pool.add(self._workload, [self._suspect])
            return True
        if self._suspect not in self._workload.jobs:
            # Until its outcome commits, the next crash would still count against it.
            self._suspect = self._suspect if unsettled and has_time else None
        if not (is_clear := self._suspect is not None and has_time):
            self._job_pool.end_isolation(self._workload)
        return is_clear

    def close(self) -> None:
        self._job_pool.end_isolation(self._workload)
        if self._suspect and not self._has_started:
            self._hand_back([self._suspect])

    def _enter(self, suspect: Job, *, has_started: bool) -> None:
        self._suspect, self._has_started = suspect, has_started
        self._until = time.monotonic() + self._writer.lease.ttl.total_seconds()

    def _hand_back(self, jobs: list[Job], delay: float | None = None) -> None:
        for job in jobs:
            for run in job.runs:
                self._writer.settle(run.released(HandBack(delay)))
