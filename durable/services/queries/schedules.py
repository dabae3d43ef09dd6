"""How each schedule stands, and how its last run went."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

import sqlalchemy as sa

from durable.models import Execution, Schedule, Status
from durable.services.queries.executions import IS_FAILING, reading
from durable.services.queries.overview import BRIEF
from durable.services.schedules.firing import AWAITS_A_RUN, ITS_OPEN_TICKS, TICKS
from durable.services.schedules.steering import REMOVED
from durable.services.timetables import tick_key
from durable.sql.expressions import NOW, found, inline, interval
from durable.sql.tables import executions, schedules
from durable.values.calendar import GRACE

_s, _e = schedules.c, executions.c


class Health(StrEnum):
    PAUSED = "paused"
    REMOVED = "removed"  # its `cron=` or `every=` has left the code
    BLOCKED = "blocked"
    FAILED = "failed"  # its last run
    FAILING = "failing"  # its last run is blocked, or is being tried again
    NOT_STARTED = "not started"  # a tick was fired, and no worker has begun it
    HELD = "held"  # a tick is due, and waits for the last run to end
    OVERDUE = "overdue"
    ACTIVE = "active"


TROUBLES = {
    Health.BLOCKED: "cannot be fired",
    Health.FAILED: "failed in its last run",
    Health.FAILING: "is failing in its last run",
    Health.NOT_STARTED: "has a run that has not started",
    Health.OVERDUE: "is overdue, as no worker has fired it",
}

_a_while_ago = NOW - interval(inline(int(GRACE.total_seconds())))
_due_since = sa.func.greatest(TICKS.c.created_at, TICKS.c.run_at)  # jitter may put it off
_unstarted = ITS_OPEN_TICKS.where(TICKS.c.runs == inline(0), _due_since < _a_while_ago)
_is_late = _s.next_at < _a_while_ago
_SIGNS = {
    Health.PAUSED: _s.paused,
    Health.REMOVED: _s.blocked_reason == REMOVED,
    Health.BLOCKED: _s.blocked_reason.is_not(None),
    Health.FAILING: IS_FAILING & _e.ended_at.is_(None),
    Health.NOT_STARTED: found(_unstarted),
    Health.HELD: _is_late & AWAITS_A_RUN,
    Health.OVERDUE: _is_late,
    Health.FAILED: _e.status == inline(Status.FAILED),
}
_health = sa.case(
    *((sign, inline(health)) for health, sign in _SIGNS.items()), else_=inline(Health.ACTIVE)
)
_STANDINGS = (
    sa.select(Schedule, Execution, _health)
    .outerjoin_from(Schedule, Execution, _e.id == _s.last_run_id)
    .where(_s.entity.is_(None))
    .options(*BRIEF)
    .order_by(_s.name, _s.declared)
)


@dataclass(frozen=True)
class Standing:
    schedule: Schedule
    last_run: Execution | None  # None too once retention has removed it
    health: Health

    @property
    def next_at(self) -> datetime | None:
        """None if no tick is coming."""
        return None if self.health in (Health.PAUSED, Health.REMOVED) else self.schedule.next_at

    @property
    def dedupe_key(self) -> str:
        """Finds its runs."""
        return tick_key(self.schedule.name, self.schedule.declared)


def standings(
    conn: sa.Connection, limit: int | None = None, *, start: str = "", troubled: bool = False
) -> list[Standing]:
    """By name, from `start` on."""
    wanted = _STANDINGS.where(_s.name >= start).limit(limit)
    if troubled:
        wanted = wanted.where(_health.in_([*map(inline, TROUBLES)]))
    with reading(conn) as reader:
        return [Standing(its, run, Health(health)) for its, run, health in reader.execute(wanted)]
