"""A worker from one start to its stop: wiring its threads together, and winding them down."""

import logging
import math
import threading
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import NamedTuple

from durable.db.notifier import ANYTHING, Listener
from durable.db.pool import Pool, Timeouts
from durable.errors import LeaseError, WorkerFailed
from durable.runtime.application import Application
from durable.runtime.worker.background import BackgroundThreads
from durable.runtime.worker.dispatcher import Dispatcher
from durable.runtime.worker.drain import Drain
from durable.runtime.worker.heartbeat import Heartbeat
from durable.runtime.worker.maintenance import pruner
from durable.runtime.worker.maintenance.loop import Maintenance
from durable.runtime.worker.stalls import StallWatch
from durable.runtime.worker.takeover import DeadWorker, take_over
from durable.runtime.worker.thread_pool import Supervision, ThreadPool
from durable.runtime.worker.writer import LONE_WRITERS, Writer
from durable.services.runs.claim import Claimant
from durable.services.workers import rescue
from durable.services.workers.register import register_worker
from durable.services.workers.supervise import recover_now

log = logging.getLogger("durable")

_FLUSH = 5.0  # seconds for the last outcomes to commit
_GRACE = 1.0  # seconds for a run that has been told of its timeout to return
_SHORTEST_STATEMENT = 10.0  # seconds that a statement is given, however short the lease


class Options(NamedTuple):
    queues: list[str] | None
    concurrency: int
    lease: timedelta
    shutdown_timeout: timedelta
    poll_interval: timedelta


def worker_pool(app: Application, lease: timedelta) -> Pool:
    # With room for every thread that can use it at once, so that none waits for another.
    seconds = lease.total_seconds()
    timeouts = Timeouts(statement=max(seconds, _SHORTEST_STATEMENT), idle=max(seconds, 2))
    return app.database.new_pool(size=6, overflow=LONE_WRITERS + 6, timeouts=timeouts, hot=True)


class Lifecycle:
    def __init__(
        self, app: Application, pool: Pool, options: Options, supervision: Supervision | None = None
    ) -> None:
        self.failure: WorkerFailed | None = None
        self.is_retiring = False  # it is stopping so that a fresh process can take its place
        self._is_supervised = supervision is not None
        self._must_stop = self._has_crashed = False
        self.ended = threading.Event()
        self._app, self._pool, self._options = app, pool, options
        self._tasks = tasks = dict(app.tasks)
        self._requests: SimpleQueue[None] = SimpleQueue()
        worker_id = uuid.uuid4()
        queues = options.queues or sorted({task.queue for task in tasks.values()})
        self.claimant = claimant = Claimant(worker_id, rescue.worker_lease(worker_id), queues)
        self._heartbeat = Heartbeat(
            app.database,
            claimant.lease_name,
            options.lease,
            lambda conn: register_worker(conn, claimant, tasks, options.concurrency),
        )
        self._background = background = BackgroundThreads(self._crash)
        self._writer = writer = Writer(app, pool, self._heartbeat.lease, background)
        self._thread_pool = ThreadPool(writer, background, options.concurrency, supervision)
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
        self._listener = Listener(app.database.connect, app.database.schema, self._hear)
        writer.on_progress = self._spread

    @property
    def can_claim(self) -> bool:
        """As far as it is up to this process: the database may be away."""
        return not (self._writer.stopping.is_set() or self._stalls.is_stuck)

    def take_over(self, dead: DeadWorker) -> None:
        """Before starting, or our own chores might count its claims as lost."""
        take_over(self._pool, self._writer, dead)

    def start(self) -> None:
        try:
            self._maintenance.register()
            self._heartbeat.begin()
            with self._pool.statement() as conn:
                can_listen = not conn.info["pooler"]
        except BaseException:
            self.close()
            raise
        background, stopping = self._background, self._writer.stopping
        background.start("heartbeat", self._heartbeat.run)
        background.start("maintenance", self._maintenance.run)
        background.start("watching for stalls", self._stalls.run)
        background.start(
            "pruning", lambda: pruner.keep_pruning(self._pool, self._app.event_retention, stopping)
        )
        if can_listen:
            background.start("listening", self._listener.run)
        claiming = background.start("claiming", self._dispatcher.run)
        background.start("supervising", lambda: self._supervise(claiming), joined=False)

    def request_stop(self) -> None:
        """Safe in a signal handler."""
        self._must_stop = True
        self._requests.put(None)

    def retire(self, why: str) -> None:
        """Stop, but give steps all the time that they need, or a long one might never finish."""
        if not self.is_retiring and not self._must_stop:
            self.is_retiring = True
            log.info("the worker is making way for a fresh one, because %s", why)
            self._writer.stopping.set()
            self._requests.put(None)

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

    def _crash(self, why: str, cause: BaseException) -> None:
        self._has_crashed = True
        self._fail(why, cause)

    def _fail(self, why: str, cause: BaseException | None = None) -> None:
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
        return time.monotonic() + (min(grace, _FLUSH) if self.failure else grace)

    def close(self) -> None:
        try:
            self._writer.stopping.set()
            for stop in (self._writer.close, self._maintenance.close, self._listener.stop):
                stop()
            self._stalls.close()
            self._heartbeat.stop()
            self._background.join(_FLUSH)
            farewell = recover_now if self._has_crashed else rescue.forget_worker
            self._heartbeat.end(lambda conn: farewell(conn, self.claimant.worker_id))
            self._pool.close()
            self._app.database.close()
        finally:
            self.ended.set()
