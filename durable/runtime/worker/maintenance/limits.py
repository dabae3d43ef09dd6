"""Chores that enforce deadlines, and wake the steps that wait for a limit."""

from datetime import datetime

from durable.db.pool import Pool
from durable.runtime.worker.containment import Culprits
from durable.runtime.worker.maintenance.chore import Chore
from durable.services.executions.deadlines import fail_overdue, overdue
from durable.services.permits.grant import check_due
from durable.services.workers.poll import PendingWork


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
