"""Giving each entity's turn to the first call in its line.

An entity is taken while it has an open execution with no `line_at`. A line needs looking at when a
call falls due, and when an ending has left an open turn. Both commit before they are seen here, and
only one transaction at a time gives turns, so whichever comes last finds the other's work. A call
that completes may also pass its turn straight on, since the entity is then never seen to be free.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from durable.services.executions.turns import given_the_turn, next_in_line
from durable.services.leases import RESERVED_PREFIX, lock_key
from durable.sql.expressions import (
    NOW,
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
    looked_up,
    materialized,
    packed,
    packed_ids,
    parameter,
    skip_locked,
    unindexed,
)
from durable.sql.floors import NO_FLOORS, Floors, from_floor, packed_floors
from durable.sql.ids import insert_open_turns
from durable.sql.tables import executions, open_turns

BATCH = 1000
MOST_COUNTED = 10_000
_e, _t = executions.c, open_turns.c
_has_arrived = _e.line_at.is_not(None) & (_e.run_at <= NOW) & _e.ended_at.is_(None)

ARRIVALS = sa.select(_e.run_at).where(_has_arrived, from_floor("arrivals", _e.run_at))
ARRIVALS = ARRIVALS.order_by(_e.run_at)
OPEN_TURNS = sa.select(_t.id).where(from_floor("turns", _t.id, sa.BigInteger)).order_by(_t.id)
HAS_WORK = found(ARRIVALS) | found(OPEN_TURNS)


class Line(NamedTuple):
    """An entity that needs looking at, and why."""

    entity: str
    entity_id: str
    arrivals: list[UUID]
    open_turns: list[int]

    @property
    def name(self) -> str:
        return f"{self.entity}.{self.entity_id}"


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

    no_turn = sa.cast(sa.null(), sa.BigInteger)
    arrivals = ARRIVALS.with_only_columns(_e.entity, _e.entity_id, _e.id, no_turn)
    turns = OPEN_TURNS.with_only_columns(_t.entity, _t.entity_id, sa.null(), _t.id)
    return sa.union_all(
        arrivals.where(is_wanted(executions)).limit(inline(BATCH)),
        turns.where(is_wanted(open_turns)).limit(inline(BATCH)),
    )


def _give_turns() -> Query:
    lines = batch(entity=sa.Text, entity_id=sa.Text)
    first, locked = next_in_line(lines)
    due = sa.select(lines, locked).join_from(lines, first, first.c.line_at <= NOW)
    heads = materialized(due.outerjoin(locked, sa.true()), "heads")
    promoted = sa.select(heads.c.id).where(heads.c.id.is_not(None))
    others = sa.select(_e.id).where(among(_e.id), unindexed(_has_arrived), _e.id.not_in(promoted))
    behind = materialized(skip_locked(others), "behind")
    lined_up = sa.update(executions).where(looked_up(_e.id, behind.c.id)).values(run_at=sa.null())
    seen = sa.delete(open_turns).where(_t.id == sa.any_(parameter("turns", ARRAY(sa.BigInteger))))
    still_open = insert_open_turns(
        sa.select(heads.c.entity, heads.c.entity_id).where(heads.c.id.is_(None))
    )
    ids = sa.func.array(promoted.scalar_subquery(), type_=ARRAY(sa.Uuid))
    counts = ids, sa.select(sa.func.count(behind.c.id)).scalar_subquery()
    busy = sa.select(sa.func.count()).where(heads.c.id.is_(None)).scalar_subquery()
    return sa.select(*counts, busy).add_cte(
        given_the_turn(heads.c.id),
        lined_up.cte("lined_up"),
        seen.cte("seen"),
        still_open.cte("still_open"),
    )


_REASONS, _GIVE_TURNS = _reasons(), _give_turns()
_LOCK = sa.select(
    sa.func.pg_try_advisory_xact_lock(cell_key(inline(lock_key(f"{RESERVED_PREFIX}lines")))),
    # Every entity waits for this lock, so a worker that freezes must lose it soon.
    sa.func.set_config(inline("idle_in_transaction_session_timeout"), inline("2s"), sa.true()),
)
# A turn has no effect until it is claimed, and the claim's commit makes this one durable too.
_LOCK_AND_SKIP_THE_FLUSH = _LOCK.add_columns(
    sa.func.set_config(inline("synchronous_commit"), inline("off"), sa.true())
)


def hold_lines(conn: sa.Connection) -> bool:
    """Let no free entity be taken until this transaction ends. False if another has the lock."""
    return bool(conn.scalar(_LOCK))


def lines_to_advance(
    conn: Executor, skipped: Collection[str] = (), floors: Floors = NO_FLOORS
) -> list[Line]:
    reasons: dict[tuple[str, str], tuple[list[UUID], list[int]]] = defaultdict(lambda: ([], []))
    asked = {"p_skipped": list(skipped)} | packed_floors(floors)
    for entity, id_, arrival, turn in conn.execute(_REASONS, asked).all():
        arrivals, turns = reasons[entity, id_]
        if arrival:
            arrivals.append(arrival)
        else:
            turns.append(turn)
    return [Line(*entity, *why) for entity, why in reasons.items()]


class Advance(NamedTuple):
    given: Sequence[UUID] = ()  # the calls that have got the turn
    progress: int = 0  # what was dealt with for good
    is_contended: bool = False  # another worker is giving turns, so ask again soon


def advance(conn: sa.Connection, lines: Sequence[Line]) -> Advance:
    """A crash may undo its commit, so the transaction must write nothing else."""
    if not conn.scalar(_LOCK_AND_SKIP_THE_FLUSH):
        return Advance(is_contended=True)
    turns = [turn for line in lines for turn in line.open_turns]
    asked = packed([{"entity": line.entity, "entity_id": line.entity_id} for line in lines])
    asked |= packed_ids(id_ for line in lines for id_ in line.arrivals) | {"p_turns": turns}
    given, lined_up, busy = conn.execute(_GIVE_TURNS, asked).one()
    return Advance(given, len(given) + lined_up + max(len(turns) - busy, 0))
