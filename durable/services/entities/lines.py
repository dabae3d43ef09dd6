"""Giving each entity's turn to the first call in its line.

An entity is taken while it has an open execution with no `line_at`. A line needs looking at when a
call falls due, and when an ending has left an open turn. Both commit before they are seen here, and
only one transaction at a time gives turns, so whichever comes last finds the other's work.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from durable.services.leases import RESERVED_PREFIX, lock_key
from durable.sql.expressions import (
    NOW,
    ONE,
    Executor,
    Query,
    Row,
    among,
    among_names,
    batch,
    cell_key,
    count_of,
    found,
    inline,
    lateral,
    looked_up,
    materialized,
    packed,
    packed_ids,
    parameter,
    skip_locked,
    unindexed,
)
from durable.sql.ids import insert_open_turns
from durable.sql.routing import ITS_QUEUE
from durable.sql.tables import executions, open_turns

BATCH = 1000
MOST_COUNTED = 10_000
_e, _t = executions.c, open_turns.c
_has_arrived = _e.line_at.is_not(None) & (_e.run_at <= NOW) & _e.ended_at.is_(None)

HAS_WORK = found(sa.select(ONE).where(_has_arrived).order_by(_e.run_at)) | found(
    sa.select(_t.id).order_by(_t.id)
)


class Line(NamedTuple):
    """An entity that needs looking at, and why."""

    entity: str
    entity_id: str
    arrivals: list[UUID]
    open_turns: list[int]

    @property
    def name(self) -> str:
        return f"{self.entity}.{self.entity_id}"


def first_in_line(call: sa.FromClause) -> Query:
    """The execution that has the turn at this row's entity, or else the call that is next."""
    first = executions.alias("first")
    return (
        sa.select(first.c.id, first.c.line_at)
        .where(first.c.entity == call.c.entity, first.c.entity_id == call.c.entity_id)
        .where(first.c.ended_at.is_(None), unindexed(first.c.after_id.is_(None)))
        .order_by(first.c.line_at.nulls_first(), first.c.id)
        .limit(ONE)
    )


def count_ahead(conn: sa.Connection, call: Row) -> int:
    """The calls that come before this one, counting the turn that is under way as one."""
    its_line = (_e.entity == call.entity, _e.entity_id == call.entity_id, _e.ended_at.is_(None))
    ahead = sa.select(_e.id).where(
        *its_line, sa.tuple_(_e.line_at, _e.id) < (call.line_at, call.id)
    )
    in_line = count_of(ahead, MOST_COUNTED)
    is_taken = sa.exists().where(*its_line, _e.line_at.is_(None))
    count, has_holder = conn.execute(sa.select(in_line.scalar_subquery(), is_taken)).one()
    return int(min(count + has_holder, MOST_COUNTED))


def _reasons() -> sa.Executable:
    def is_wanted(table: sa.Table) -> sa.ColumnElement[bool]:
        return ~among_names(table.c.entity + inline(".") + table.c.entity_id, "skipped")

    arrivals = sa.select(_e.entity, _e.entity_id, _e.id, sa.cast(sa.null(), sa.BigInteger))
    turns = sa.select(_t.entity, _t.entity_id, sa.null(), _t.id)
    return sa.union_all(
        arrivals.where(_has_arrived, is_wanted(executions))
        .order_by(_e.run_at)
        .limit(inline(BATCH)),
        turns.where(is_wanted(open_turns)).order_by(_t.id).limit(inline(BATCH)),
    )


def _give_turns() -> Query:
    lines = batch(entity=sa.Text, entity_id=sa.Text)
    first = lateral(first_in_line(lines))
    is_next = (_e.id == first.c.id) & unindexed(
        (_e.line_at == first.c.line_at) & _e.ended_at.is_(None)
    )
    locked = lateral(skip_locked(sa.select(_e.id).where(is_next)))
    due = sa.select(lines, locked).join_from(lines, first, first.c.line_at <= NOW)
    heads = materialized(due.outerjoin(locked, sa.true()), "heads")
    given = (
        sa.update(executions)
        .where(looked_up(_e.id, heads.c.id))
        # It keeps its place in the queue, or each turn would wait for the whole backlog again.
        .values(ready=sa.true(), run_at=_e.line_at, line_at=sa.null(), queue=ITS_QUEUE)
    )
    promoted = sa.select(heads.c.id).where(heads.c.id.is_not(None))
    others = sa.select(_e.id).where(among(_e.id), unindexed(_has_arrived), _e.id.not_in(promoted))
    behind = materialized(skip_locked(others), "behind")
    lined_up = sa.update(executions).where(looked_up(_e.id, behind.c.id)).values(run_at=sa.null())
    seen = sa.delete(open_turns).where(_t.id == sa.any_(parameter("turns", ARRAY(sa.BigInteger))))
    still_open = insert_open_turns(
        sa.select(heads.c.entity, heads.c.entity_id).where(heads.c.id.is_(None))
    )
    counts = (sa.select(sa.func.count(each.c.id)).scalar_subquery() for each in (heads, behind))
    busy = sa.select(sa.func.count()).where(heads.c.id.is_(None)).scalar_subquery()
    return sa.select(*counts, busy).add_cte(
        given.cte("given"), lined_up.cte("lined_up"), seen.cte("seen"), still_open.cte("still_open")
    )


_REASONS, _GIVE_TURNS = _reasons(), _give_turns()
_LOCK = sa.select(
    sa.func.pg_try_advisory_xact_lock(cell_key(inline(lock_key(f"{RESERVED_PREFIX}lines")))),
    # Every entity waits for this lock, so a worker that freezes must lose it soon.
    sa.func.set_config(inline("idle_in_transaction_session_timeout"), inline("2s"), sa.true()),
)


def lines_to_advance(conn: Executor, skipped: Collection[str] = ()) -> list[Line]:
    reasons: dict[tuple[str, str], tuple[list[UUID], list[int]]] = defaultdict(lambda: ([], []))
    for entity, id_, arrival, turn in conn.execute(_REASONS, {"p_skipped": list(skipped)}).all():
        arrivals, turns = reasons[entity, id_]
        if arrival:
            arrivals.append(arrival)
        else:
            turns.append(turn)
    return [Line(*entity, *why) for entity, why in reasons.items()]


class Advance(NamedTuple):
    turns_given: int = 0
    progress: int = 0  # what was dealt with for good
    is_contended: bool = False  # another worker is giving turns, so ask again soon


def advance(conn: sa.Connection, lines: Sequence[Line]) -> Advance:
    if not conn.scalar(_LOCK):
        return Advance(is_contended=True)
    turns = [turn for line in lines for turn in line.open_turns]
    asked = packed([{"entity": line.entity, "entity_id": line.entity_id} for line in lines])
    asked |= packed_ids(id_ for line in lines for id_ in line.arrivals) | {"p_turns": turns}
    given, lined_up, busy = conn.execute(_GIVE_TURNS, asked).one()
    return Advance(given, given + lined_up + max(len(turns) - busy, 0))
