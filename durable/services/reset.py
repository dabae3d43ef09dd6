"""What only tests may do to a database: empty it, and find the next timer to skip to."""

from datetime import datetime, timedelta

import sqlalchemy as sa

from durable.models import Base, Status, StepKind
from durable.services.executions.deadlines import NEXT_DEADLINE
from durable.services.executions.wake import HAS_TIMER
from durable.services.permits.grant import NEXT_CHECK
from durable.sql.tables import executions, settings, steps

_e = executions.c
_is_asleep = sa.exists().where(
    steps.c.execution_id == _e.id,
    steps.c.key == _e.step_key,
    steps.c.kind.in_([StepKind.SLEEP, StepKind.PARALLEL]),
)
_TIMERS = sa.select(_e.run_at).where(HAS_TIMER, _e.run_at.is_not(None), _e.blocked_reason.is_(None))
_PAUSES = _TIMERS.where((_e.status == Status.PENDING) | _is_asleep)


def next_timer(conn: sa.Connection) -> datetime | None:
    """When the next sleep, backoff, delay, timeout, deadline or wait for a limit is over."""
    firsts = (_TIMERS.order_by(_e.run_at).limit(1), NEXT_DEADLINE, NEXT_CHECK)
    return min(filter(None, map(conn.scalar, firsts)), default=None)


def is_any_pausing(conn: sa.Connection) -> bool:
    """Some execution needs only time to go on: it sleeps, backs off, is delayed or limited."""
    return bool(conn.scalar(sa.select(_PAUSES.exists() | NEXT_CHECK.exists())))


def empty(conn: sa.Connection) -> None:
    """Leave the schema as it was when just migrated."""
    for table in reversed(Base.metadata.sorted_tables):
        if table is not settings:
            conn.execute(sa.delete(table))
    conn.execute(sa.update(settings).values(clock_offset=timedelta(0)))
