"""Noticing that all of a worker's threads are stuck, and saying where."""

import logging
import sysconfig
import threading
import time
from collections import defaultdict
from pathlib import Path
from traceback import walk_tb
from uuid import UUID

from durable.db.pool import Pool
from durable.runtime.replay.run import Run
from durable.runtime.worker.heartbeat import Heartbeat
from durable.runtime.worker.job import Job
from durable.runtime.worker.thread_pool import ThreadPool
from durable.services.workers.supervise import report_stuck
from durable.values.display import counted, inert
from durable.values.names import storable_text

log = logging.getLogger("durable")

STUCK_AFTER = 300.0  # seconds without a sign of life
_LOOKS = 60  # in that time
_NOT_THE_APPS = (
    f"{Path(__file__).parents[2]}/",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


class StallWatch:
    def __init__(
        self, pool: Pool, heartbeat: Heartbeat, thread_pool: ThreadPool, worker_id: UUID
    ) -> None:
        self.is_stuck = False
        self._pool, self._heartbeat, self._thread_pool = pool, heartbeat, thread_pool
        self._worker_id = worker_id
        self._is_published = False
        self._closed = threading.Event()

    def run(self) -> None:
        while not self._closed.wait(STUCK_AFTER / _LOOKS):
            places = _places(self._stuck_jobs())
            if places and not self.is_stuck:
                message = "every thread has been stuck for over %g s, so nothing is claimed: %s"
                log.error(message, STUCK_AFTER, inert("; ".join(places)))
            elif self.is_stuck and not places:
                log.info("the worker is no longer stuck")
            self.is_stuck = bool(places)
            if places or self._is_published:
                self._publish(places)

    def close(self) -> None:
        self._closed.set()

    def _publish(self, places: list[str]) -> None:
        try:
            with self._pool.statement() as conn:
                report_stuck(conn, self._worker_id, places)
            self._is_published = bool(places)
        except Exception as error:  # the log has it, and the next look tries again
            log.debug("the stuck threads could not be recorded: %r", error)

    def _stuck_jobs(self) -> list[Job]:
        """None of them, unless they hold every thread."""
        connected_for, long_ago = self._heartbeat.connected_for, time.monotonic() - STUCK_AFTER
        if connected_for is not None and connected_for < STUCK_AFTER:
            return []  # they may only have been waiting for the database
        stuck = [
            job
            for each in self._thread_pool.present
            for job in list(each.jobs)
            if job.started_at and max(job.started_at, *map(_alive_until, job.runs)) < long_ago
            if job.runs[0].task.timeout is None  # with one, it may take that long
        ]
        return stuck if len(stuck) >= self._thread_pool.concurrency else []


def _alive_until(run: Run) -> float:
    """Its last sign of life, or later if it is in a step that has a timeout."""
    allowed = max((step.timeout for step in run.open_steps.copy()), default=0)
    return max(run.guard.active_at, run.guard.verified_at) + allowed


def _places(jobs: list[Job]) -> list[str]:
    by_place: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        by_place[_place(job)].append(job)
    return [
        storable_text(
            f"{counted(len(there), 'thread')} in {place} "
            f"(execution {min(job.runs[0].claim.id for job in there)})"
        )
        for place, there in sorted(by_place.items())
    ]


def _place(job: Job) -> str:
    """The last line of the app's own that it has reached, and where that has led."""
    run = job.runs[0]
    lines = [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in walk_tb(job.whereabouts())
    ]
    own = [line for line in lines if not line.startswith(_NOT_THE_APPS)]
    step = f', step "{open_step.key}"' if (open_step := run.open_steps.current) else ""
    where = ", then ".join(dict.fromkeys(own[-1:] + lines[-1:]))
    return f'"{run.task.name}"{step}, at {where or "an unknown line"}'
