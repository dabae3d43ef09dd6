"""A worker from one start to its stop: wiring its threads together, and winding them down."""

import logging
import math
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import NamedTuple

from durable.db.notifier import ANYTHING, Listener
from durable.db.pool import Pool, Timeouts
from durable.errors import LeaseError, SchemaError, WorkerFailed
from durable.runtime.application import Application
from durable.runtime.worker.background import BackgroundThreads
from durable.runtime.worker.connections import POOL_SIZE, timeouts_under
from durable.runtime.worker.containment import is_outage, probe
from durable.runtime.worker.dispatcher import Dispatcher
from durable.runtime.worker.drain import Drain
from durable.runtime.worker.heartbeat import Heartbeat
from durable.runtime.worker.maintenance import pruner
from durable.runtime.worker.maintenance.loop import Maintenance
from durable.runtime.worker.shared_threads import SharedThreads, ThreadShare
from durable.runtime.worker.stalls import StallWatch
from durable.runtime.worker.takeover import DeadWorker, take_over
from durable.runtime.worker.thread_pool import Supervision, ThreadPool
from durable.runtime.worker.writer import LONE_WRITERS, Writer
from durable.services.runs.claim import Claimant
from durable.services.workers import rescue
from durable.services.workers.register import register_worker
from durable.services.workers.supervise import recover_now
from durable.sql.fitness import check_worker_grants, check_worker_revision

log = logging.getLogger("durable")

_FLUSH = 5.0  # seconds for the last outcomes to commit
_GRACE = 1.0  # seconds for a run that has been told of its timeout to return
_PROBE = Timeouts(statement=0.5, connect=2)  # a cell that takes longer is away


class Options(NamedTuple):
    queues: list[str] | None
    concurrency: int
    lease: timedelta
    shutdown_timeout: timedelta
    poll_interval: timedelta


class Shared(NamedTuple):
    """What a cell has from a worker that serves several."""

    threads: SharedThreads
    heartbeat_pool: Pool
    listen: Callable[[str, Callable[[str], None]], None]
    retire: Callable[[str], None]


def worker_pool(app: Application, lease: timedelta) -> Pool:
    # With room for every thread that can use it at once, so that none waits for another.
    overflow, timeouts = LONE_WRITERS + 6, timeouts_under(lease)
    return app.database.new_pool(size=POOL_SIZE, overflow=overflow, timeouts=timeouts, hot=True)


class Lifecycle:
    def __init__(
        self,
        app: Application,
        pool: Pool,
        options: Options,
        supervision: Supervision | None = None,
        shared: Shared | None = None,
    ) -> None:
        self.schema, self._shared = app.schema, shared
        self.failure: WorkerFailed | None = None
        self.is_retiring = False  # it is stopping so that a fresh process can take its place
        self._is_supervised = supervision is not None
        self._must_stop = self._has_crashed = self._is_outdated = False
        self.ended = threading.Event()
        self._app, self._pool, self._options = app, pool, options
        self._tasks = tasks = dict(app.tasks)
        self._requests: SimpleQueue[None] = SimpleQueue()
        worker_id = uuid.uuid4()
        queues = options.queues or sorted({task.queue for task in tasks.values()})
        self.claimant = claimant = Claimant(worker_id, rescue.worker_lease(worker_id), queues)
        self._heartbeat = Heartbeat(
            shared.heartbeat_pool if shared else app.database.new_pool(size=1),
            claimant.lease_name,
            options.lease,
            lambda conn: register_worker(conn, claimant, tasks, options.concurrency),
            self._stop_as_outdated,
        )
        self._background = background = BackgroundThreads(self._crash, app.cell)
        self._writer = writer = Writer(app, pool, self._heartbeat.lease, background)
        self._thread_pool = (
            ThreadShare(shared.threads, writer, background, supervision)
            if shared
            else ThreadPool(writer, background, options.concurrency, supervision)
        )
        self._stalls = StallWatch(pool, self._heartbeat, self._thread_pool, worker_id)
        poll = options.poll_interval.total_seconds()
        self._dispatcher = Dispatcher(
            pool, writer, self._thread_pool, claimant, tasks, options.concurrency, poll
        )
        self._maintenance = Maintenance(
            pool,
            writer,
            self._heartbeat,
            self._thread_pool,
            self._dispatcher,
            claimant,
            tasks,
            poll,
        )
        self._listener = Listener(app.database.connect)
        self._can_listen = False
        writer.on_progress = self._spread

    @property
    def can_claim(self) -> bool:
        """As far as it is up to this process: the database may be away."""
        return not (self._writer.stopping.is_set() or self.is_stuck)

    @property
    def is_stuck(self) -> bool:
        return self._stalls.is_stuck

    @property
    def claimed(self) -> int:
        return self._dispatcher.claimed

    @property
    def held(self) -> int:
        """Runs that are claimed, and not yet settled."""
        return len(self._writer.unsettled)

    def take_over(self, dead: DeadWorker) -> None:
        """Before starting, or our own chores might count its claims as lost."""
        take_over(self._pool, self._writer, dead)

    def start(self) -> None:
        self.register()
        self.start_threads()

    def register(self) -> None:
        try:
            with self._pool.statement() as conn:
                check_worker_revision(conn)
                check_worker_grants(conn, self.schema)
                self._can_listen = not conn.info["pooler"]
            self._maintenance.register()
            self._heartbeat.begin()
        except BaseException:
            self.close()
            raise

    def start_threads(self) -> None:
        self._app.served[self] = self.schema
        log.info("worker %s serves %r", self.claimant.worker_id, self.claimant.queues)
        background, stopping = self._background, self._writer.stopping
        background.start("heartbeat", self._heartbeat.run)
        background.start("maintenance", self._maintenance.run)
        background.start("watching for stalls", self._stalls.run)
        background.start(
            "pruning", lambda: pruner.keep_pruning(self._pool, self._app.event_retention, stopping)
        )
        if self._can_listen and self._shared:
            self._shared.listen(self.schema, self._hear)
        elif self._can_listen:
            self._listener.listen(self.schema, self._hear)
            background.start("listening", self._listener.run)
        claiming = background.start("claiming", self._dispatcher.run)
        background.start("supervising", lambda: self._supervise(claiming), joined=False)

    def request_stop(self) -> None:
        """Safe in a signal handler."""
        self._must_stop, self._writer.is_retiring = True, False
        self._requests.put(None)

    def retire(self, why: str) -> None:
        """Stop, but give steps all the time that they need, or a long one might never finish."""
        if self._shared:
            self._shared.retire(why)
        elif not self.is_retiring and not self._must_stop:
            log.info("the worker is making way for a fresh one, because %s", why)
            self.make_way()

    def make_way(self) -> None:
        self.is_retiring, self._writer.is_retiring = True, not self._must_stop
        self._writer.stopping.set()
        self._requests.put(None)

    def check_presence(self) -> None:
        """Among several cells: runs that wait for this one must not keep the others' threads."""
        share, long_ago = self._thread_pool, time.monotonic() - _PROBE.statement
        assert isinstance(share, ThreadShare)
        may_be_waiting = any(
            share.is_away
            or (job.started_at and max(job.started_at, job.runs[0].verified_at) < long_ago)
            for job in list(share.running)
        )
        is_away = may_be_waiting and not self._is_answering()
        if is_away and not share.is_away:
            log.warning("the cell does not answer, so its runs no longer hold threads back")
        share.set_away(is_away)

    def _is_answering(self) -> bool:
        try:
            probe(self._pool, _PROBE)
        except Exception as error:
            if not is_outage(error):
                raise
            return False
        return self._heartbeat.lease.is_proved

    def drain(self) -> None:
        """Returns when nothing of ours is due, and no worker is running any of it."""
        queues, stopping = self.claimant.queues, self._writer.stopping
        if Drain(
            self._pool, self._dispatcher, self._maintenance, queues, self._tasks, stopping
        ).wait():
            with suppress(LeaseError):
                pruner.prune(self._pool, self._app.event_retention)

    def _hear(self, topic: str) -> None:
        if topic == ANYTHING:
            self._maintenance.hint()
        if topic == ANYTHING or topic in self.claimant.queues:
            self._dispatcher.hint()

    def _spread(self, may_have_made_work: bool) -> None:
        self._dispatcher.hint()
        if may_have_made_work:
            self._maintenance.hint()
            self._app.database.notifier.notify()

    def _stop_as_outdated(self, error: SchemaError) -> None:
        if self.failure is None:
            self._is_outdated = True
            self._fail(str(error), error)

    def _crash(self, why: str, cause: BaseException) -> None:
        self._has_crashed = True
        self._fail(why, cause)

    def _fail(self, why: str, cause: BaseException | None = None) -> None:
        if not (self._shared and is_outage(cause)):  # which its `Cell` reports, and outlasts
            log.critical("the worker is stopping, because %s", why, exc_info=cause)
        if self.failure is None:
            self.failure = WorkerFailed(f"the worker stopped, because {why}")
            self.failure.__cause__ = cause
        self.request_stop()

    def _supervise(self, claiming: threading.Thread) -> None:
        try:
            self._enforce_timeouts_until_stopped()
            self._wind_down(claiming)
        except BaseException as error:  # before the end is announced, or it would pass for clean
            self._crash(f"its supervising thread died: {error!r}", error)
        finally:
            self.close()

    def _enforce_timeouts_until_stopped(self) -> None:
        tick = 0.05 if any(task.timeout for task in self._tasks.values()) else None
        while True:
            with suppress(Empty):
                return self._requests.get(timeout=tick)
            self._enforce_timeouts()

    def _enforce_timeouts(self) -> None:
        self._thread_pool.fail_overdue()
        stuck = [job for job in list(self._thread_pool.stuck) if job.is_overdue(_GRACE)]
        if not stuck or self._must_stop:
            return
        if self._is_supervised:
            self.retire(f"a run of {stuck[0].runs[0].task.name!r} goes on past its timeout")
            self.request_stop()
        elif len(stuck) >= max(self._options.concurrency, 2):
            self._fail(f"{len(stuck)} threads are stuck in runs that have timed out")

    def _wind_down(self, claiming: threading.Thread) -> None:
        self._writer.stopping.set()
        self._dispatcher.wake()
        self._thread_pool.hand_back()
        give_up = self._end_of_patience()
        claiming.join(_FLUSH)
        while self._thread_pool.jobs and time.monotonic() < give_up:
            self._enforce_timeouts()
            time.sleep(0.005 if self._must_stop else 0.05)
            give_up = min(give_up, self._end_of_patience())
        # One of them may be what killed the thread, and would go on to kill every worker's.
        lost = self._thread_pool.drop_started() if self._has_crashed else 0
        self._thread_pool.close()
        give_up = time.monotonic() + _FLUSH
        while self._dispatcher.claimed > self._writer.settled + lost and time.monotonic() < give_up:
            time.sleep(0.002)

    def _end_of_patience(self) -> float:
        grace = self._options.shutdown_timeout.total_seconds() if self._must_stop else math.inf
        # After a thread's death steps may never be saved, so there is less to wait for.
        is_broken = self._has_crashed or (self.failure and not self._is_outdated)
        return time.monotonic() + (min(grace, _FLUSH) if is_broken else grace)

    def close(self) -> None:
        try:
            self._writer.stopping.set()
            for stop in (self._writer.close, self._maintenance.close, self._listener.stop):
                stop()
            self._stalls.close()
            self._app.served.pop(self, None)
            if isinstance(self._thread_pool, ThreadShare):
                self._thread_pool.leave()
            self._heartbeat.stop()
            self._background.join(_FLUSH)
            farewell = recover_now if self._has_crashed else rescue.forget_worker
            self._heartbeat.end(lambda conn: farewell(conn, self.claimant.worker_id))
            self._pool.close()
            if not self._shared:
                self._app.database.close()
        finally:
            self.ended.set()
