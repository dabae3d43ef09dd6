"""One entity as an operator sees it: its state, its timers, its line and its history."""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

import sqlalchemy as sa

from durable.errors import EntityNotFound
from durable.models import Execution, Schedule
from durable.services.entities.lines import MOST_COUNTED
from durable.services.entities.state import count_timers
from durable.services.queries.executions import reading
from durable.services.queries.overview import BRIEF
from durable.sql.expressions import as_text, count_of
from durable.sql.tables import entities, executions
from durable.values import names
from durable.values.names import ExecutionRef

_e, _n = executions.c, entities.c


@dataclass(frozen=True)
class EntityInfo:
    name: str
    id: str
    state: str | None  # as stored
    updated_at: datetime | None
    changed_by: UUID | None
    timers: list[Schedule]  # the first, from the one that is due next
    timer_count: int
    line: list[Execution]  # the first of its open calls, from the one that has the turn
    open_calls: int  # counted up to MOST_COUNTED
    history: list[Execution]  # calls that have ended, newest first
    has_older: bool


def entity_info(
    conn: sa.Connection, name: str, entity_id: str, limit: int, after: ExecutionRef | None = None
) -> EntityInfo:
    """Raises EntityNotFound if it has neither a state nor a call."""
    name, entity_id = names.name(name, "an entity's name"), names.entity_id(entity_id)
    its = sa.select(as_text(_n.state), _n.updated_at, _n.version)
    stored = conn.execute(its.where(_n.name == name, _n.id == entity_id)).first()
    calls = sa.select(Execution).where(_e.entity == name, _e.entity_id == entity_id)
    in_line = calls.where(_e.ended_at.is_(None)).order_by(_e.line_at.nulls_first(), _e.id)
    ended = calls.where(_e.ended_at.is_not(None)).order_by(_e.id.desc())
    if after is not None:
        ended = ended.where(_e.id < names.execution_id(after))
    set_ = sa.select(Schedule).where(Schedule.entity == name, Schedule.entity_id == entity_id)
    with reading(conn) as reader:
        timers = list(reader.scalars(set_.order_by(Schedule.next_at, Schedule.timer).limit(limit)))
        line = list(reader.scalars(in_line.options(*BRIEF).limit(limit)))
        history = list(reader.scalars(ended.options(*BRIEF).limit(limit + 1)))
    if not (stored or line or history or after):
        raise EntityNotFound(f'{name} "{entity_id}" has no state, and no call to it is stored')
    count = conn.execute(count_of(in_line.with_only_columns(_e.id), MOST_COUNTED)).scalar_one()
    state, updated_at, version = stored or (None, None, None)
    return EntityInfo(
        name,
        entity_id,
        state,
        updated_at,
        version,
        timers,
        count_timers(conn, name, entity_id),
        line,
        count,
        history[:limit],
        len(history) > limit,
    )
