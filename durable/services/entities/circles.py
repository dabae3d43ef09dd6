"""Finding a wait that could never end, as it needs a call that is in line behind the waiter."""

from collections.abc import Collection
from uuid import UUID

import sqlalchemy as sa

from durable.models import StepKind
from durable.sql.expressions import (
    Column,
    Query,
    among,
    found,
    inline,
    lateral,
    packed_ids,
    parameter,
    unindexed,
)
from durable.sql.tables import executions, steps, subscriptions

_e, _s = executions.c, subscriptions.c


def _closure(start: Query, name: str, here: Column, there: Column) -> sa.CTE:
    """Follows undecided waits for results, in one direction. A race may end another way."""
    walk = start.cte(name, recursive=True)
    its_wait = (steps.c.execution_id == _s.execution_id) & (steps.c.key == _s.wait_key)
    is_race = found(
        sa.select(steps.c.key)
        .where(its_wait, steps.c.kind == inline(StepKind.WAIT_FOR_ANY))
        .correlate_except(steps)
    )
    is_open = unindexed(_s.event.is_(None)) & _s.status.is_(None)
    following = lateral(sa.select(there).where(here == walk.c.id, is_open, ~is_race))
    return walk.union(sa.select(following).join_from(walk, following, sa.true()))


def _entities_of(ids: sa.CTE, condition: Column) -> Query:
    is_call = unindexed(condition & _e.entity.is_not(None) & _e.ended_at.is_(None))
    call = lateral(sa.select(_e.entity, _e.entity_id).where(_e.id == ids.c.id, is_call))
    return sa.select(call).join_from(ids, call, sa.true())


def _own_line() -> sa.Executable:
    me = sa.select(_e.id).where(_e.id == parameter("id", sa.Uuid))
    waiters = _closure(me, "waiters", _s.source_id, _s.execution_id)
    targets = _closure(
        sa.select(_e.id).where(among(_e.id)), "targets", _s.execution_id, _s.source_id
    )
    needed = sa.union(
        _entities_of(targets, _e.line_at.is_not(None)),
        sa.select(parameter("entity"), parameter("entity_id")),
    )
    return sa.intersect(_entities_of(waiters, _e.line_at.is_(None)), needed)


_OWN_LINE = _own_line()


def own_line(
    conn: sa.Connection,
    waiter: UUID,
    targets: Collection[UUID],
    new_call: tuple[str, str] | None = None,
) -> tuple[str, str] | None:
    """An entity whose turn is held by the waiter, or by one that awaits it, and is needed too."""
    entity, entity_id = new_call or (None, None)
    asked = {"p_id": waiter, "p_entity": entity, "p_entity_id": entity_id} | packed_ids(targets)
    found = conn.execute(_OWN_LINE, asked).first()
    return found and (found[0], found[1])
