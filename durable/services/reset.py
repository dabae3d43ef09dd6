"""What only tests may do to a database: empty it, and find the next timer to skip to."""

from datetime import datetime, timedelta

import sqlalchemy as sa

from durable.models import Base, Status, StepKind
from durable.models.execution import is_paused
from durable.models.schedule import NO_CRON
from durable.services.executions.deadlines import NEXT_DEADLINE
from durable.services.executions.wake import HAS_TIMER
from durable.services.permits.grant import NEXT_CHECK
from durable.services.queries.limits import held_by_task_limits
from durable.sql.tables import executions, limits, schedules, settings, steps

_e = executions.c
_is_asleep = sa.exists().where(
    steps.c.execution_id == _e.id,
    steps.c.key == _e.step_key,
    steps.c.kind.in_([StepKind.SLEEP, StepKind.PARALLEL]),
)
_is_unhindered = _e.blocked_reason.is_(None) & ~is_paused(_e)
_TIMERS = sa.select(_e.run_at).where(HAS_TIMER, _e.run_at.is_not(None), _is_unhindered)
_PAUSES = _TIMERS.where((_e.status == Status.PENDING) | _is_asleep)
_s = schedules.c
_TICKS = sa.select(_s.next_at).where(_s.entity.is_not(None), _s.blocked_reason.is_(None))
_LAST_TICKS = _TICKS.where(_s.cron == NO_CRON, _s.every.is_(None))  # of those that tick once
# No amount of time frees a line that a setting has paused.
_NEXT_CHECK = NEXT_CHECK.where(limits.c.concurrency.is_distinct_from(0))


def _ends_of_rates(conn: sa.Connection) -> list[datetime]:
    return [held.until for held in held_by_task_limits(conn) if held.until]


def next_timer(conn: sa.Connection) -> datetime | None:
    """When the next sleep, backoff, delay, timeout, deadline, timer or wait for a limit is over."""
    soonest = (_TIMERS.order_by(_e.run_at).limit(1), _TICKS.order_by(_s.next_at).limit(1))
    firsts = (*soonest, NEXT_DEADLINE, _NEXT_CHECK)
    return min([*filter(None, map(conn.scalar, firsts)), *_ends_of_rates(conn)], default=None)


def is_any_pausing(conn: sa.Connection) -> bool:
    """Some work needs only time: it sleeps, backs off, is delayed or limited, or ticks once."""
    is_any = _PAUSES.exists() | _NEXT_CHECK.exists() | _LAST_TICKS.exists()
    return bool(conn.scalar(sa.select(is_any)) or _ends_of_rates(conn))


def empty(conn: sa.Connection) -> None:
    """Leave the schema as it was when just migrated."""
    for table in reversed(Base.metadata.sorted_tables):
        if table is not settings:
            conn.execute(sa.delete(table))
    conn.execute(sa.update(settings).values(clock_offset=timedelta(0)))
