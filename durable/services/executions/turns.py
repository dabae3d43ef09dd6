"""What the end of a call does to its entity. Only the call that has the turn writes the state."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.sql.expressions import (
    BEFORE_ANY_ID,
    NOW,
    ONE,
    ZERO,
    Column,
    Query,
    as_json,
    batch,
    inline,
    insert_from,
    lateral,
    looked_up,
    materialized,
    packed,
    skip_locked,
    unindexed,
)
from durable.sql.ids import insert_open_turns
from durable.sql.routing import ITS_QUEUE
from durable.sql.tables import entities, executions

_e, _n, _first = executions.c, entities.c, executions.alias("first")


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


def first_in_line(call: sa.FromClause) -> Query:
    """The execution that has the turn at this row's entity, or else the call that is next."""
    first = _first.c
    # Said so that only the index of lines can serve. Without statistics the planner may pick that
    # of an entity's whole history, and sort it.
    its, wanted = (sa.tuple_(each.entity_id, ZERO) for each in (first, call.c))
    return (
        sa.select(first.id, first.line_at)
        .where(first.entity == call.c.entity, its >= wanted, its <= wanted)
        .where(first.ended_at.is_(None), unindexed(first.after_id.is_(None)))
        .order_by(first.entity_id, first.line_at.nulls_first(), first.id)
        .limit(ONE)
    )


def next_in_line(call: sa.FromClause, *but: Column) -> tuple[sa.FromClause, sa.FromClause]:
    """Two lateral lookups: the first in line, and its row again, locked, if that is free."""
    first = lateral(first_in_line(call).where(*(_first.c.id != each for each in but)))
    is_still = (_e.line_at == first.c.line_at) & (_e.line_at <= NOW) & _e.ended_at.is_(None)
    its_row = sa.select(_e.id).where(_e.id == first.c.id, unindexed(is_still))
    return first, lateral(skip_locked(its_row))


def given_the_turn(ids: Column) -> sa.CTE:
    # It keeps its place in the queue, or each turn would wait for the whole backlog again.
    ready = {"ready": sa.true(), "run_at": _e.line_at, "line_at": sa.null(), "queue": ITS_QUEUE}
    return sa.update(executions).where(looked_up(_e.id, ids)).values(ready).cte("given")


def saved_states(c: Any) -> sa.CTE:
    """For the columns `id`, `entity`, `entity_id` and `state` of calls that complete."""
    new = insert_from(
        entities,
        ["name", "id", "state", "version", "updated_at"],
        sa.select(c.entity, c.entity_id, as_json(c.state), c.id, NOW).where(c.state.is_not(None)),
    )
    changed = {name: new.excluded[name] for name in ("state", "version", "updated_at")}
    return new.on_conflict_do_update(entities.primary_key, set_=changed).cte("saved")


def passing_turns(calls: sa.CTE) -> tuple[Column, list[sa.CTE]]:
    """For calls that complete in this statement, and start nothing: whether any has passed its
    turn on, and the writes. Those that find nobody to take it leave it open."""
    c, (first, locked) = calls.c, next_in_line(calls, calls.c.id)
    heirs = sa.select(c.entity, c.entity_id, locked).outerjoin_from(calls, first, sa.true())
    h = materialized(heirs.outerjoin(locked, sa.true()), "heirs").c
    left_open = sa.select(h.entity, h.entity_id).where(h.id.is_(None)).distinct()
    return sa.select(h.id).where(h.id.is_not(None)).exists(), [
        saved_states(c),
        given_the_turn(h.id),
        insert_open_turns(left_open).cte("left_open"),
    ]


def _give_up_turns() -> sa.Insert:
    ended = batch(id=sa.Uuid, has_failed=sa.Boolean, changes=sa.Boolean, state=sa.Text)
    call = lateral(sa.select(_e.entity, _e.entity_id).where(_e.id == ended.c.id))
    c = materialized(sa.select(ended, call).join_from(ended, call, sa.true()), "calls").c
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
        .add_cte(saved_states(c))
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
