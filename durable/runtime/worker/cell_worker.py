"""The threads that work in one cell, under one worker id and one lease."""

import logging
import math
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from durable.db.notifier import ANYTHING, Listener
from durable.db.pool import Timeouts
from durable.errors import LeaseError, SchemaError
from durable.runtime.application import Application
from durable.runtime.loop import EventLoop
from durable.runtime.worker.background import BackgroundThreads
from durable.runtime.worker.connections import CellPools
from durable.runtime.worker.containment import is_outage, probe
from durable.runtime.worker.dispatcher import Dispatcher
from durable.runtime.worker.drain import Drain
from durable.runtime.worker.floors import FloorKeeper
from durable.runtime.worker.heartbeat import Heartbeat
from durable.runtime.worker.job_pool import JobPool
from durable.runtime.worker.maintenance import pruner
from durable.runtime.worker.maintenance.loop import Maintenance
from durable.runtime.worker.stalls import StallWatch
from durable.runtime.worker.takeover import DeadWorker, take_over
from durable.runtime.worker.writer import Writer
from durable.services.runs.claim import Claimant
from durable.services.workers import rescue
from durable.services.workers.register import register_worker
from durable.services.workers.supervise import recover_now
from durable.sql.fitness import check_worker_grants, check_worker_revision

log = logging.getLogger("durable")

TICK = 0.25
_FLUSH = 5.0  # seconds for the last outcomes to commit
_PROBE = Timeouts(statement=0.5, connect=2)  # a cell that takes longer is away


class Options(NamedTuple):
    queues: list[str] | None
    concurrency: int
    async_concurrency: int
    lease: timedelta
    shutdown_timeout: timedelta
    poll_interval: timedelta


class CellWorker:
    """What `durable workers` lists. Call `register`, `start`, `work` and, in any case, `close`."""

    def __init__(
        self,
        app: Application,
        pools: CellPools,
        job_pools: list[JobPool],
        loop: EventLoop,
        options: Options,
        on_failure: Callable[[str, BaseException], None],
    ) -> None:
        self.schema, self.id = app.schema, uuid.uuid4()
        self.failure: BaseException | None = None
        self.has_crashed = False  # a thread that it depends on has died
        self._app, self._on_failure = app, on_failure
        self._pool = pool = pools.work
        self._tasks = tasks = dict(app.tasks)
        self._grace = options.shutdown_timeout.total_seconds()
        self._give_up_at = math.inf  # on the steps that are under way
        self._can_listen = False
        self._queues = queues = options.queues or sorted({task.queue for task in tasks.values()})
        claimant = Claimant(self.id, rescue.worker_lease(self.id), queues)
        by_pool = {
            it: {n: t for n, t in tasks.items() if t.is_async == it.is_async} for it in job_pools
        }
        self._heartbeat = heartbeat = Heartbeat(
            pools.heartbeat,
            claimant.lease_name,
            options.lease,
            lambda conn: register_worker(
                *(conn, claimant, tasks, options.concurrency),
                queues_given=bool(options.queues),
                async_concurrency=options.async_concurrency,
            ),
            self._stop_as_outdated,
        )
        self._background = BackgroundThreads(self._crash, app.cell)
        self._writer = writer = Writer(app, pool, heartbeat.lease, self._background, loop)
        self._stalls = StallWatch(pool, heartbeat, job_pools, self.id)
        poll = options.poll_interval.total_seconds()
        self._keeper = keeper = FloorKeeper(pool, queues, tasks)
        self._dispatchers = [
            Dispatcher(pool, writer, job_pool, claimant, its, poll, keeper)
            for job_pool, its in by_pool.items()
            if its
        ]
        self._maintenance = Maintenance(
            pool, writer, heartbeat, self._dispatchers, claimant, tasks, poll, keeper
        )
        writer.on_progress, keeper.on_lowered = self._spread, lambda: self._hear(ANYTHING)

    @property
    def is_stuck(self) -> bool:
        return self._stalls.is_stuck

    @property
    def settled(self) -> int:
        return self._writer.settled

    @property
    def held(self) -> int:
        """Runs that are claimed, and not yet settled."""
        return len(self._writer.unsettled)

    def take_over(self, dead: DeadWorker) -> None:
        """Before starting, or our own chores might count its claims as lost."""
        take_over(self._pool, self._writer, dead)

    def register(self) -> None:
        with self._pool.statement() as conn:
            check_worker_revision(conn)
            check_worker_grants(conn, self.schema)
            self._can_listen = not conn.info["pooler"]
        self._maintenance.registration.begin()
        self._heartbeat.begin()

    def start(self, listener: Listener) -> None:
        self._app.served[self] = self.schema
        log.info("worker %s serves %r", self.id, self._queues)
        for each in self._dispatchers:
            each.job_pool.enter(each.workload)
        background, stopping = self._background, self._writer.stopping
        background.start("heartbeat", self._heartbeat.run)
        background.start("maintenance", self._maintenance.run)
        background.start("keeping floors", lambda: self._keeper.run(stopping))
        background.start("watching for stalls", self._stalls.run)
        background.start(
            "pruning", lambda: pruner.keep_pruning(self._pool, self._app.event_retention, stopping)
        )
        if self._can_listen:
            listener.listen(self.schema, self._hear)
        self._claiming = [background.start("claiming", each.run) for each in self._dispatchers]

    def work(self) -> None:
        """Returns when it has been stopped, and has handed back what it could not finish."""
        try:
            while not self._writer.stopping.wait(TICK):
                self._check_presence()
            self._wind_down()
        except BaseException as error:
            self._crash(f"its cell {self.schema} thread died: {error!r}", error)

    def drain(self) -> None:
        """Returns when nothing of ours is due, and no worker is running any of it."""
        parts = self._pool, self._writer, self._dispatchers, self._maintenance, self._keeper
        if Drain(*parts, self._queues, self._tasks).wait():
            with suppress(LeaseError):
                pruner.prune(self._pool, self._app.event_retention)

    def stop(self, patience: float) -> None:
        """Claim no more, and give steps this many seconds. A later call can only shorten that."""
        if self.has_crashed:  # steps may never be saved, so there is less to wait for
            patience = min(patience, _FLUSH)
        self._give_up_at = min(self._give_up_at, time.monotonic() + patience)
        self._writer.is_retiring = self._give_up_at == math.inf
        self._writer.stopping.set()
        for each in self._dispatchers:
            each.wake()

    def close(self) -> None:
        self._writer.stopping.set()
        self._leave_pools()
        self._writer.close()
        self._maintenance.close()
        self._stalls.close()
        self._app.served.pop(self, None)
        self._heartbeat.stop()
        self._background.join(_FLUSH)
        farewell = recover_now if self.has_crashed else rescue.forget_worker
        self._heartbeat.end(lambda conn: farewell(conn, self.id))

    def _hear(self, topic: str) -> None:
        if topic == ANYTHING:
            self._maintenance.hint()
        if topic == ANYTHING or topic in self._queues:
            self._hint()

    def _hint(self) -> None:
        for each in self._dispatchers:
            each.hint()

    def _leave_pools(self) -> None:
        for each in self._dispatchers:
            each.job_pool.leave(each.workload)

    def _spread(self, may_have_made_work: bool) -> None:
        if may_have_made_work:
            self._hear(ANYTHING)
            self._app.database.notifier.notify()
        else:
            for each in self._dispatchers:
                each.note_settled()

    def _stop_as_outdated(self, error: SchemaError) -> None:
        if self.failure is None:
            self._fail(str(error), error)

    def _crash(self, why: str, cause: BaseException) -> None:
        self.has_crashed = True
        self._fail(why, cause)

    def _fail(self, why: str, cause: BaseException) -> None:
        self.failure = self.failure or cause
        self._on_failure(why, cause)  # first, or the stop might pass for a clean one
        self.stop(self._grace)

    def _check_presence(self) -> None:
        """Runs that wait for a cell which does not answer must not keep other cells' places."""
        long_ago = time.monotonic() - _PROBE.statement
        was_away = self._dispatchers[0].workload.is_away
        may_be_in_the_way = any(
            was_away or max(job.started_at or 0, job.runs[0].guard.verified_at) < long_ago
            for each in self._dispatchers
            if len(each.job_pool.workloads) > 1
            for job in each.workload.running.copy()
        )
        is_away = may_be_in_the_way and not self._is_answering()
        if is_away and not was_away:
            log.warning("the cell does not answer, so its runs no longer hold threads back")
        for each in self._dispatchers:
            each.job_pool.set_away(each.workload, is_away)

    def _is_answering(self) -> bool:
        try:
            probe(self._pool, _PROBE)
        except Exception as error:
            if not is_outage(error):
                raise
            return False
        return self._heartbeat.lease.is_proved

    def _wind_down(self) -> None:
        workloads = [each.workload for each in self._dispatchers]
        for workload in workloads:
            workload.hand_back()
        for thread in self._claiming:
            thread.join(_FLUSH)
        checked_at = time.monotonic()
        while any(it.jobs for it in workloads) and (now := time.monotonic()) < self._give_up_at:
            if now > checked_at + TICK:
                self._check_presence()
                checked_at = time.monotonic()
            time.sleep(0.05 if self._writer.is_retiring else 0.005)
        self._leave_pools()
        # One of them may be what killed the thread, and would go on to kill every worker's.
        lost = sum(each.drop_running() for each in workloads) if self.has_crashed else 0
        for workload in workloads:
            workload.release_all()
        give_up = time.monotonic() + _FLUSH
        while self._writer.owed > lost and time.monotonic() < give_up:
            time.sleep(0.002)
