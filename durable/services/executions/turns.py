"""What the end of a call does to its entity. Only the call that has the turn writes the state."""

from collections.abc import Mapping
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.sql.expressions import (
    BEFORE_ANY_ID,
    NOW,
    Column,
    as_json,
    batch,
    inline,
    insert_from,
    lateral,
    looked_up,
    materialized,
    packed,
)
from durable.sql.ids import insert_open_turns
from durable.sql.tables import entities, executions

_e, _n = executions.c, entities.c


class NewState(NamedTuple):
    text: str | None  # None deletes the entity


def state_of(call: sa.FromClause, column: Column) -> Column:
    """A column of the entity that a row of `executions` calls."""
    its = (_n.name == call.c.entity) & (_n.id == call.c.entity_id)
    return sa.select(column).where(its).correlate(call).scalar_subquery()


def _version(call: sa.FromClause) -> Column:
    return sa.func.coalesce(state_of(call, _n.version), BEFORE_ANY_ID)


def is_stale(call: sa.FromClause) -> sa.ColumnElement[bool]:
    """It has been reopened, and other calls have changed the state that its steps were based on."""
    return sa.case(
        (call.c.state_seen.is_(None), sa.false()), else_=call.c.state_seen != _version(call)
    )


def _give_up_turns() -> sa.Insert:
    ended = batch(id=sa.Uuid, has_failed=sa.Boolean, changes=sa.Boolean, state=sa.Text)
    call = lateral(sa.select(_e.entity, _e.entity_id).where(_e.id == ended.c.id))
    c = materialized(sa.select(ended, call).join_from(ended, call, sa.true()), "calls").c
    new = insert_from(
        entities,
        ["name", "id", "state", "version", "updated_at"],
        sa.select(c.entity, c.entity_id, as_json(c.state), c.id, NOW).where(c.state.is_not(None)),
    )
    changed = {name: new.excluded[name] for name in ("state", "version", "updated_at")}
    deleted = sa.delete(entities).where(
        looked_up(_n.name, c.entity), looked_up(_n.id, c.entity_id), c.changes, c.state.is_(None)
    )
    reads_state = sa.func.starts_with(_e.task, _e.entity + inline("."), type_=sa.Boolean)
    noted = (
        sa.update(executions)
        .where(looked_up(_e.id, c.id), c.has_failed, reads_state)
        .where(_e.line_at.is_(None), _e.state_seen.is_(None))
        .values(state_seen=_version(executions))
    )
    return (
        insert_open_turns(sa.select(c.entity, c.entity_id).distinct())
        .add_cte(new.on_conflict_do_update(entities.primary_key, set_=changed).cte("saved"))
        .add_cte(deleted.cte("deleted"), noted.cte("noted"))
    )


_GIVE_UP_TURNS = _give_up_turns()


def give_up_turns(
    conn: sa.Connection, completed: Mapping[UUID, NewState | None], unsuccessful: list[UUID]
) -> None:
    """The caller holds these calls' locks, and ends them in this transaction."""
    ended = [{"id": id_, "has_failed": True} for id_ in unsuccessful]
    ended += [
        {"id": id_, "changes": True, "state": state.text} if state else {"id": id_}
        for id_, state in completed.items()
    ]
    if ended:
        conn.execute(_GIVE_UP_TURNS, packed(ended))
