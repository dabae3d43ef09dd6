"""The chore that publishes a worker's tasks."""

import logging
from datetime import datetime, timedelta

from durable.db.pool import Pool
from durable.runtime.worker.containment import reason, sift_through
from durable.runtime.worker.maintenance.chore import Chore, Period
from durable.runtime.worker.maintenance.schedules import Scheduler
from durable.services.executions import wake
from durable.services.runs.claim import Claimant
from durable.services.schedules.steering import forget_abandoned, register_declared
from durable.services.workers import declarations
from durable.services.workers.register import register_tasks, undeclared_dead_letters
from durable.sql import expressions
from durable.tasks import Declared

log = logging.getLogger("durable")


class Registration(Chore):
    """Repeated now and then, so that after a deploy the live code's options prevail."""

    def __init__(
        self, pool: Pool, claimant: Claimant, tasks: Declared, scheduler: Scheduler
    ) -> None:
        self._pool, self._claimant, self._tasks, self._scheduler = pool, claimant, tasks, scheduler
        self._period = Period(timedelta(minutes=1))
        self._first_at: datetime | None = None
        super().__init__("registering tasks", self._period.is_over, self._register)

    def begin(self) -> None:
        """Call it once, before the worker claims anything."""
        self._register()
        with self._pool.transaction() as conn:
            for name in undeclared_dead_letters(conn, self._tasks):
                log.warning(
                    "no worker has declared the dead letter %r, so its letters will wait", name
                )
            blocked = wake.find_blocked(conn, list(self._tasks))
        if blocked:  # this worker may have the code that the last one lacked
            for culprit, error in sift_through(self._pool, blocked, wake.retry_blocked):
                log.error("%s stays blocked: %r", culprit, reason("waking it", error))

    def _register(self) -> int:
        claimant, tasks = self._claimant, self._tasks
        with self._pool.transaction() as conn:
            now = expressions.now(conn)
            register_tasks(conn, claimant.queues, tasks)
            declarations.declare(conn, claimant.lease_name, tasks, is_starting=not self._first_at)
            timings = register_declared(conn, tasks, now)
            declarations.note_dropped(conn, tasks, self._first_at or now)
            forget_abandoned(conn, tasks)
        self._scheduler.timings = timings | self._scheduler.timings
        self._first_at, self._period.began_at = self._first_at or now, now
        return 0
