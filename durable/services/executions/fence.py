"""The claim check that every write made for a handler goes through."""

from enum import IntEnum
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models.execution import is_paused
from durable.sql.expressions import (
    NOW,
    ONE,
    Column,
    batch,
    found,
    inline,
    lateral,
    materialized,
    skip_locked,
)
from durable.sql.tables import executions, steps


class Verdict(IntEnum):
    OK = 0
    STOPPED = 1  # still ours, but it has been cancelled or superseded
    BUSY = 2  # still ours, but locked by another transaction: nothing was written
    GONE = 3  # no longer ours, or the database has lost the run's steps: nothing was written
    PAUSED = 4  # still ours, but it may start nothing: nothing was written


VERDICTS = list(Verdict)


class Fence(NamedTuple):
    """What a run shows with each write."""

    id: UUID
    token: int
    after: str | None = None  # the key of the last step that it has stored
    streamed: int | None = None  # the number of the last entry that it has stored in its stream


def claims(**columns: Any) -> sa.FromClause:
    """A batch whose members each carry their index `n`, and the fields of a `Fence`."""
    fence = {"id": sa.Uuid, "token": sa.BigInteger, "after": sa.Text, "streamed": sa.BigInteger}
    return batch(n=sa.Integer, **fence, **columns)


def has_its_steps(claim: sa.FromClause) -> sa.ColumnElement[bool]:
    """A failover may keep a claim and lose the latest steps and stream items stored under it."""
    s, e = steps.c, (streaming := executions.alias("streaming")).c
    last = (s.execution_id == claim.c.id) & (s.key == claim.c.after) & s.ended_at.is_not(None)
    is_as_long = (e.id == claim.c.id) & (e.stream_length >= claim.c.streamed)
    return sa.and_(
        claim.c.after.is_(None) | found(sa.select(ONE).where(last).correlate_except(steps)),
        claim.c.streamed.is_(None)
        | found(sa.select(ONE).where(is_as_long).correlate_except(streaming)),
    )


def must_stop(execution: sa.FromClause) -> sa.ColumnElement[bool]:
    return execution.c.stop_status.is_not(None) & ~execution.c.last_try


def owns(row: sa.FromClause, claim: sa.FromClause) -> sa.ColumnElement[bool]:
    return (row.c.id == claim.c.id) & (row.c.claim_token == claim.c.token)


def fenced(
    members: sa.FromClause,
    *columns: str | Column,
    only_looks: Column | None = None,
    heeds_a_pause: bool = False,
) -> sa.CTE:
    """Each member with its `verdict`, whether its row is `locked`, the row's `columns`, and `now`.

    The flag and the token are read by the locking query itself, which sees the newest version.
    Members for which `only_looks` holds take no lock.
    """
    looks = sa.false() if only_looks is None else only_looks
    row, seen = executions.alias("row"), executions.alias("seen")
    read = [row.c[each] if isinstance(each, str) else each for each in columns]

    def by_flag(its: sa.FromClause) -> Column:
        flags = [(must_stop(its), inline(Verdict.STOPPED.value))]
        flags += [(is_paused(its.c), inline(Verdict.PAUSED.value))] * heeds_a_pause
        return sa.case(*flags, else_=inline(Verdict.OK.value))

    wanted = sa.select(row.c.id, by_flag(row).label("by_flag"), *read)
    held = lateral(skip_locked(wanted.where(~looks, owns(row, members))), "held")
    if_ours = sa.case((looks, by_flag(seen)), else_=inline(Verdict.BUSY.value))
    unlocked = sa.select(if_ours).where(owns(seen, members)).scalar_subquery()
    locked = held.c.id.is_not(None)
    gone = inline(Verdict.GONE.value)
    verdict = sa.case(
        (~has_its_steps(members), gone),
        (locked, held.c.by_flag),
        else_=sa.func.coalesce(unlocked, gone),
    )
    return materialized(
        sa.select(
            members,
            verdict.label("verdict"),
            locked.label("locked"),
            NOW.label("now"),  # once, as Citus plans each mention afresh, or makes a trip for it
            *(held.c[each.name].label(f"row_{each.name}") for each in read),
        ).outerjoin_from(members, held, sa.true()),
        "fenced",
    )


def may_go_on(members: sa.FromClause) -> sa.ColumnElement[bool]:
    return members.c.verdict == inline(Verdict.OK.value)
