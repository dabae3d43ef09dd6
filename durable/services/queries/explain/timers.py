"""Which timer a call is a tick of, and when that timer is next due."""

from collections.abc import Iterator
from datetime import datetime
from uuid import UUID

import sqlalchemy as sa

from durable.services.queries.explain.wording import brief, quoted
from durable.sql.expressions import NOW, inline, parameter
from durable.sql.tables import executions, schedules
from durable.values.display import stamp

_e, _s = executions.c, schedules.c
_is_its = (_s.entity == _e.entity) & (_s.entity_id == _e.entity_id)
_TICK = (
    sa.select(_e.origin, _e.entity, _e.entity_id, _s.next_at, _s.blocked_reason, NOW.label("now"))
    .outerjoin_from(executions, schedules, _is_its & (_s.timer == _e.origin["timer"].astext))
    .where(_e.id == parameter("id", sa.Uuid), _e.origin.has_key(inline("timer")))
)


def about_its_timer(conn: sa.Connection, execution_id: UUID) -> Iterator[str]:
    for row in conn.execute(_TICK, {"p_id": execution_id}):
        tick = stamp(datetime.fromisoformat(row.origin["scheduled_for"]), row.now)
        timer = f"timer {quoted(row.origin['timer'])} of {row.entity} {quoted(row.entity_id)}"
        outlook = f"is next due at {stamp(row.next_at, row.now)}" if row.next_at else "is not set"
        if row.blocked_reason:
            outlook += f", but {brief(row.blocked_reason)}"
        yield f"It is the tick for {tick} of {timer}, which {outlook}."
