"""The chore that publishes a worker's tasks."""

import logging
from datetime import datetime, timedelta

from durable.db.pool import Pool
from durable.runtime.worker.maintenance.chore import Chore, has_elapsed
from durable.runtime.worker.maintenance.schedules import Crons
from durable.services import schedules
from durable.services.runs.claim import Claimant
from durable.services.workers import declarations
from durable.services.workers.poll import PendingWork
from durable.services.workers.register import register_tasks, undeclared_dead_letters
from durable.sql import expressions
from durable.tasks import Declared

log = logging.getLogger("durable")

_REGISTER_EVERY = timedelta(minutes=1)


class Registration(Chore):
    """Repeated now and then, so that after a deploy the live code's options prevail."""

    doing = "registering tasks"

    def __init__(self, pool: Pool, claimant: Claimant, tasks: Declared, crons: Crons) -> None:
        super().__init__(pool)
        self._claimant, self._tasks, self._crons = claimant, tasks, crons
        self._first_at: datetime | None = None
        self._last_at: datetime | None = None

    def is_due(self, state: PendingWork) -> bool:
        return has_elapsed(_REGISTER_EVERY, self._last_at, state)

    def run(self, state: PendingWork | None) -> int:
        claimant, tasks = self._claimant, self._tasks
        with self._pool.transaction() as conn:
            now = expressions.now(conn)
            register_tasks(conn, claimant.queues, tasks)
            declarations.declare(conn, claimant.lease_name, tasks, is_starting=not self._first_at)
            lines = self._crons.register(conn)
            declarations.note_dropped(conn, tasks, self._first_at or now)
            schedules.forget_abandoned(conn, tasks)
            unserved = () if self._first_at else undeclared_dead_letters(conn, tasks)
        for name in unserved:
            log.warning("no worker has declared the dead letter %r, so its letters will wait", name)
        self._crons.adopt(lines)
        self._first_at, self._last_at = self._first_at or now, now
        return 0
