"""Noticing that a worker's runs or its event loop are stuck, and saying where."""

import asyncio
import logging
import math
import sysconfig
import threading
import time
from collections import defaultdict
from pathlib import Path
from traceback import walk_tb
from types import TracebackType
from uuid import UUID

from durable.db.pool import Pool
from durable.runtime.loop import EventLoop
from durable.runtime.replay.run import Run
from durable.runtime.worker.heartbeat import Heartbeat
from durable.runtime.worker.job import Job, stack_of
from durable.runtime.worker.job_pool import JobPool
from durable.services.workers.supervise import report_stuck
from durable.values.display import counted, inert
from durable.values.names import storable_text

log = logging.getLogger("durable")

STUCK_AFTER = 300.0  # seconds without a sign of life
_LOOKS = 60  # in that time
BLOCKED_AFTER = 0.5  # seconds for which one function has kept the event loop
_REMIND = 60.0
_NOT_THE_APPS = (
    f"{Path(__file__).parents[2]}/",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


class StallWatch:
    def __init__(
        self, pool: Pool, heartbeat: Heartbeat, job_pools: list[JobPool], worker_id: UUID
    ) -> None:
        self.is_stuck = False
        self._pool, self._heartbeat, self._job_pools = pool, heartbeat, job_pools
        self._worker_id = worker_id
        self._is_published = False
        self._closed = threading.Event()

    def run(self) -> None:
        while not self._closed.wait(STUCK_AFTER / _LOOKS):
            places = _places(self._stuck_jobs())
            if places and not self.is_stuck:
                message = "its runs have all been stuck for over %g s, so it claims no more: %s"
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
        """None of them, unless they hold every thread, or every place on the event loop."""
        connected_for, long_ago = self._heartbeat.connected_for, time.monotonic() - STUCK_AFTER
        if connected_for is not None and connected_for < STUCK_AFTER:
            return []  # they may only have been waiting for the database
        return [job for pool in self._job_pools for job in _filling(pool, long_ago)]


def _filling(pool: JobPool, long_ago: float) -> list[Job]:
    jobs = [job for each in pool.present for job in list(each.jobs)]
    if pool.is_async and jobs and jobs[0].runs[0].writer.loop.asked_at < long_ago:
        return jobs
    stuck = [
        job
        for job in jobs
        if job.started_at and max(job.started_at, *map(_alive_until, job.runs)) < long_ago
        if job.runs[0].task.timeout is None  # with one, it may take that long
    ]
    return stuck if len(stuck) >= pool.concurrency else []


class LoopWatch:
    """Names the code that blocks the event loop. Call `look` a few times a second."""

    def __init__(self, loop: EventLoop, job_pools: list[JobPool]) -> None:
        self._loop, self._job_pools = loop, job_pools
        self._seen: tuple[object, float] | None = None
        self._told_at: dict[str, float] = {}

    def look(self) -> None:
        loop, now = self._loop, time.monotonic()
        if loop.thread_id is None:
            return
        jobs = [job for pool in self._job_pools for it in pool.present for job in list(it.jobs)]
        if loop.asked_at == math.inf:
            self._seen = None
            return loop.ask() if jobs else None
        # A loop that is only busy is somewhere else at each look.
        own, where = _lines(stack_of(loop.thread_id))
        task = asyncio.current_task(loop.aio)
        if not self._seen or self._seen[0] != (own, task):
            self._seen = (own, task), now
        elif (
            now - self._seen[1] >= BLOCKED_AFTER
            and now > self._told_at.get(own, -math.inf) + _REMIND
        ):
            self._told_at[own] = now
            culprit = next((_named(job, task) for job in jobs if task in job.tasks), "code")
            message = (
                "%s blocks the event loop, at %s: await it, or make it a plain function's step"
            )
            log.warning(message, inert(culprit), inert(where))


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
            f"{counted(len(there), 'run' if there[0].lead.task.is_async else 'thread')} in {place} "
            f"(execution {min(job.runs[0].claim.id for job in there)})"
        )
        for place, there in sorted(by_place.items())
    ]


def _place(job: Job) -> str:
    where = _lines(job.whereabouts())[1] if job.started_at else "the event loop, which is blocked"
    return f"{_named(job, None)}, at {where}"


def _named(job: Job, task: object) -> str:
    steps = [step for step in job.lead.open_steps.copy() if task in (None, step.task)]
    return f'"{job.lead.task.name}"' + (f', step "{steps[-1].key}"' if steps else "")


def _lines(trace: TracebackType | None) -> tuple[str, str]:
    """The last function of the app's own that it has reached; and the line, with where that led."""
    lines = [
        (frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walk_tb(trace)
    ]
    own = [line for line in lines if not line[0].startswith(_NOT_THE_APPS)]
    spelled = (f"{file}:{line} in {name}" for file, line, name in own[-1:] + lines[-1:])
    where = ", then ".join(dict.fromkeys(spelled)) or "an unknown line"
    return f"{own[-1][0]} {own[-1][2]}" if own else where, where
