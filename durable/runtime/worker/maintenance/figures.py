"""The chore that publishes the code's shared limits, and applies any change of figures."""

import time
from datetime import datetime

from durable.db.pool import Pool
from durable.runtime.application import Application
from durable.runtime.worker.maintenance.chore import Chore
from durable.services.limits.figures import declare_limits
from durable.services.permits.changes import check_changed, forget_outdated
from durable.services.workers.poll import PendingWork
from durable.sql.expressions import now

_LEAST_PAUSE = 0.25


class Figures(Chore):
    def __init__(self, pool: Pool, app: Application, lease_name: str) -> None:
        self._pool, self._app, self._lease_name = pool, app, lease_name
        self._started_at: datetime | None = None
        self._next_look = 0.0
        super().__init__("applying the figures of limits", self._is_due, self._look)

    def hasten(self) -> None:
        self._next_look = 0.0

    def _is_due(self, state: PendingWork) -> bool:
        has_limits = bool(self._app.limits) or state.next_limit_check is not None
        return self._started_at is None or (has_limits and time.monotonic() >= self._next_look)

    def _look(self) -> int:
        began, limits = time.monotonic(), self._app.limits.copy()
        with self._pool.transaction() as conn:
            self._started_at = self._started_at or now(conn)
            declare_limits(conn, limits.values(), self._lease_name, self._started_at)
            forget_outdated(conn, limits, self._app.tasks)
        if not (changed := self._pool.run(check_changed)):
            # Looking reads every line, so it is done less often where there are many.
            self._next_look = began + max(_LEAST_PAUSE, min(50 * (time.monotonic() - began), 5))
        return changed
