"""Chores that fire schedules: those that any worker fires, and those of this worker's tasks."""

import logging
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial

import sqlalchemy as sa

from durable.db.pool import Pool
from durable.runtime.worker.containment import reason, sift_through
from durable.runtime.worker.maintenance.chore import Chore, Period, Sweep
from durable.services.schedules import firing
from durable.services.schedules.firing import Timing, due_schedules, fire_schedules
from durable.services.workers.poll import PendingWork
from durable.sql.expressions import now

log = logging.getLogger("durable")

_RETRY_EVERY = timedelta(seconds=20)  # within the minute that a tick may be late


class Scheduler:
    def __init__(self, pool: Pool) -> None:
        self.timings: dict[str, Timing] = {}  # by task, once they have been registered
        self._pool, self._retries = pool, Period(_RETRY_EVERY)
        self._next_ticks: dict[str, datetime] = {}
        self._due_tasks: list[str] = []
        self._reported: dict[str, str] = {}

    def chores(self) -> list[Chore]:
        sweep = partial(Sweep, self._pool, act=fire_schedules, set_aside=self._block)
        return [
            sweep("firing schedules", lambda state: state.next_tick, due_schedules),
            # This worker may have what another lacked, such as a time zone.
            sweep("retrying blocked schedules", self._is_time_to_retry, self._find_blocked),
            Chore(
                "firing tasks' schedules",
                self._next_tick,
                self._fire_declared,
                self._fire_one_by_one,
            ),
        ]

    def _is_time_to_retry(self, state: PendingWork) -> bool:
        return state.has_blocked_schedules and self._retries.is_over(state)

    def _find_blocked(self, conn: sa.Connection) -> list[str]:
        self._retries.began_at = now(conn)
        return firing.blocked_schedules(conn)

    def _next_tick(self, state: PendingWork) -> datetime | bool | None:
        ticks = {name: self._next_ticks.get(name, state.now) for name in self.timings}
        self._due_tasks = [name for name, at in ticks.items() if at <= state.now]
        return bool(self._due_tasks) or min(ticks.values(), default=None)

    def _fire_declared(self) -> int:
        next_ticks = self._pool.run(partial(self._fire, names=self._due_tasks))
        self._next_ticks |= next_ticks
        return len(next_ticks)

    def _fire_one_by_one(self) -> int:
        for name, error in sift_through(self._pool, self._due_tasks, self._fire):
            self._next_ticks[name] = self._pool.run(now) + _RETRY_EVERY
            self._block(name, error, declared=True)
        return 1  # so that the next round learns the others' next ticks

    def _fire(self, conn: sa.Connection, names: Sequence[str]) -> dict[str, datetime]:
        return firing.fire_declared(conn, {name: self.timings[name] for name in names})

    def _block(self, name: str, error: Exception, *, declared: bool = False) -> None:
        why = reason("firing it", error)
        if self._reported.get(name) != why:
            self._reported[name] = why
            log.error("schedule %r is skipped: %r", name, why)
        self._pool.run(lambda conn: firing.block(conn, name, declared, why))
