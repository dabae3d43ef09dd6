"""Chores that fire schedules and crons."""

import logging
from collections.abc import Sequence
from datetime import datetime, timedelta

import sqlalchemy as sa

from durable.db.pool import Pool
from durable.runtime.worker.containment import reason
from durable.runtime.worker.maintenance.chore import Chore, has_elapsed
from durable.services import schedules
from durable.services.schedules import Line
from durable.services.workers.poll import PendingWork
from durable.tasks import Declared

log = logging.getLogger("durable")
_RETRY_SCHEDULES_EVERY = timedelta(seconds=20)  # within the minute that a tick may be late


class _Scheduler(Chore):
    declared: bool

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._reported: dict[str, str] = {}

    def _block(self, name: str, error: Exception) -> None:
        why = reason("firing it", error)
        if self._reported.get(name) != why:
            self._reported[name] = why
            log.error("schedule %r is skipped: %r", name, why)
        self._commit(lambda conn: schedules.block(conn, name, self.declared, why))


class Schedules(_Scheduler):
    """Those made at run time."""

    doing, declared = "firing schedules", False

    def is_due(self, state: PendingWork) -> bool:
        return state.has_due_schedules

    def run(self, state: PendingWork) -> int:
        return self._commit(lambda c: schedules.fire_schedules(c, schedules.due_schedules(c)))

    def run_carefully(self, state: PendingWork) -> int:
        due = self._commit(schedules.due_schedules)
        self._fire_one_by_one(due)
        return len(due)

    def _fire_one_by_one(self, names: Sequence[str]) -> int:
        """Returns how many had no error."""
        culprits = list(self._sift(names, schedules.fire_schedules))
        for name, error in culprits:
            self._block(name, error)
        return len(names) - len(culprits)


class BlockedSchedules(Schedules):
    """This worker may have what another lacked, such as a time zone."""

    doing = "retrying blocked schedules"
    _tried_at: datetime | None = None

    def is_due(self, state: PendingWork) -> bool:
        return state.has_blocked_schedules and has_elapsed(
            _RETRY_SCHEDULES_EVERY, self._tried_at, state
        )

    def run(self, state: PendingWork) -> int:
        self._tried_at, blocked = state.now, self._commit(schedules.blocked_schedules)
        return self._commit(lambda conn: schedules.fire_schedules(conn, blocked))

    def run_carefully(self, state: PendingWork) -> int:
        return self._fire_one_by_one(self._commit(schedules.blocked_schedules))


class Crons(_Scheduler):
    """Those that this worker's tasks declare."""

    doing, declared = "firing crons", True

    def __init__(self, pool: Pool, tasks: Declared) -> None:
        super().__init__(pool)
        self._tasks = tasks
        self._lines: dict[str, Line] = {}
        self._next_ticks: dict[str, datetime] = {}

    def register(self, conn: sa.Connection) -> dict[str, Line]:
        return {
            name: Line(task.cron, schedules.register_cron(conn, task))
            for name, task in sorted(self._tasks.items())
            if task.cron
        }

    def adopt(self, lines: dict[str, Line]) -> None:
        self._lines = lines | self._lines

    def is_due(self, state: PendingWork) -> bool:
        return bool(self._due(state))

    def next_due(self, state: PendingWork) -> datetime | None:
        return min((at for at in self._next_ticks.copy().values() if at > state.now), default=None)

    def run(self, state: PendingWork) -> int:
        next_ticks = self._commit(lambda conn: self._fire(conn, self._due(state)))
        self._next_ticks |= next_ticks
        return len(next_ticks)

    def run_carefully(self, state: PendingWork) -> int:
        for name, error in self._sift(self._due(state), self._fire):
            self._next_ticks[name] = state.now + _RETRY_SCHEDULES_EVERY
            self._block(name, error)
        return 1 + self.run(state)

    def _due(self, state: PendingWork) -> list[str]:
        return [name for name in self._lines if self._next_ticks.get(name, state.now) <= state.now]

    def _fire(self, conn: sa.Connection, names: list[str]) -> dict[str, datetime]:
        return schedules.fire_crons(conn, {name: self._lines[name] for name in names})
