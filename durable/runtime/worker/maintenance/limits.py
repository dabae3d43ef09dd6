"""Chores that enforce deadlines, and wake the steps that wait for a limit."""

import time
from datetime import datetime

import sqlalchemy as sa

from durable.db.pool import Pool
from durable.runtime.application import Application
from durable.runtime.worker.containment import Culprits
from durable.runtime.worker.maintenance.chore import Chore
from durable.services.executions.deadlines import fail_overdue, overdue
from durable.services.limits.figures import declare_limits
from durable.services.permits.changes import check_changed, forget_removed
from durable.services.permits.grant import check_due
from durable.services.workers.poll import PendingWork

_LEAST_PAUSE = 0.25


class Deadlines(Chore):
    doing = "enforcing deadlines"

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._culprits = Culprits(pool, "failing it at its deadline")

    def is_due(self, state: PendingWork) -> bool:
        return state.next_deadline is not None and state.next_deadline <= state.now

    def next_due(self, state: PendingWork) -> datetime | None:
        return state.next_deadline

    def run(self, state: PendingWork) -> int:
        return self._commit(lambda conn: fail_overdue(conn, overdue(conn, self._culprits.skipped)))

    def run_carefully(self, state: PendingWork) -> int:
        members = self._commit(lambda conn: overdue(conn, self._culprits.skipped))
        for culprit, error in self._sift(members, fail_overdue):
            self._culprits.skip(culprit, error)
        return len(members)


class Permits(Chore):
    doing = "offering permits"

    def is_due(self, state: PendingWork) -> bool:
        return state.next_limit_check is not None and state.next_limit_check <= state.now

    def next_due(self, state: PendingWork) -> datetime | None:
        return state.next_limit_check

    def run(self, state: PendingWork) -> int:
        return self._commit(check_due)


class Figures(Chore):
    """Publishes the code's shared limits, and brings any change of figures to the waiting steps."""

    doing = "applying the figures of limits"

    def __init__(self, pool: Pool, app: Application, lease_name: str) -> None:
        super().__init__(pool)
        self._app, self._lease_name = app, lease_name
        self._started_at: datetime | None = None
        self._next_look = 0.0

    def is_due(self, state: PendingWork) -> bool:
        has_limits = bool(self._app.limits) or state.next_limit_check is not None
        return self._started_at is None or (has_limits and time.monotonic() >= self._next_look)

    def run(self, state: PendingWork) -> int:
        began = time.monotonic()
        started_at = self._started_at = self._started_at or state.now
        self._commit(lambda conn: self._declare(conn, started_at))
        if not (changed := self._commit(check_changed)):
            # Looking reads every line, so it is done less often where there are many.
            self._next_look = began + max(_LEAST_PAUSE, min(50 * (time.monotonic() - began), 5))
        return changed

    def _declare(self, conn: sa.Connection, started_at: datetime) -> int:
        limits = self._app.limits.copy()
        declare_limits(conn, limits.values(), self._lease_name, started_at)
        forget_removed(conn, limits, self._app.tasks)
        return 0
