"""Lock the whole set, then look again.

An ending touches its linked subtree, and whoever waits on or follows any of it. Those are
reached from both ends, so no lock order can work: nothing here ever waits for a row.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models import Cause, Role, Status
from durable.services.executions.fence import claims
from durable.sql.contention import Busy, pauses
from durable.sql.expressions import (
    ONE,
    ZERO,
    Query,
    Row,
    among,
    found,
    inline,
    lateral,
    packed,
    packed_ids,
    parameter,
    skip_locked,
    unindexed,
)
from durable.sql.tables import executions, subscriptions

WAITER, SUCCESSOR = -1, -2  # in place of a depth, for rows that are told of an ending


class Affected(NamedTuple):
    """A row of root `n`'s set. If it was busy, its id is in `missed` and the rest is None."""

    n: int
    depth: int
    missed: UUID | None
    id: UUID
    task: str
    status: Status
    claim_token: int | None
    stop_status: Status | None
    stop_cause: Cause | None
    last_try: bool
    error: str
    runs: int
    parent_id: UUID
    after_id: UUID
    has_dependents: bool
    ended_at: datetime | None
    remove_at: datetime | None
    entity: str | None


_STATE = Affected._fields[3:]


def _linked_trees() -> sa.CTE:
    """Each root that may still be ended and, if it `cascades`, its open linked descendants."""
    roots = claims(cascades=sa.Boolean)
    e = executions.c
    is_open = unindexed(e.ended_at.is_(None))
    unfenced = roots.c.token.is_(None)
    is_idle = (e.status != inline(Status.RUNNING)).label("is_idle")
    root = lateral(
        sa.select(e.id, e.has_dependents, is_idle).where(
            e.id == roots.c.id, is_open, unfenced | (e.claim_token == roots.c.token)
        )
    )
    ends_now = root.c.is_idle | ~unfenced
    tree = (
        sa.select(roots.c.n, roots.c.cascades, root.c.id, root.c.has_dependents)
        .add_columns(ends_now.label("ends_now"), ZERO.label("depth"))
        .join_from(roots, root, sa.true())
        .cte("linked_trees", recursive=True)
    )
    child = lateral(
        sa.select(e.id, e.has_dependents, is_idle).where(
            e.parent_id == tree.c.id, e.role == inline(Role.LINKED), is_open
        )
    )
    return tree.union_all(
        sa.select(tree.c.n, tree.c.cascades, child, tree.c.depth + ONE)
        .join_from(tree, child, sa.true())
        .where(tree.c.cascades, tree.c.has_dependents)
    )


def _lock_affected() -> Query:
    tree = _linked_trees()

    def told(lookup: Query, mark: int) -> Query:
        other = lateral(lookup)
        return (
            sa.select(tree.c.n, other, inline(mark))
            .join_from(tree, other, sa.true())
            .where(tree.c.has_dependents, tree.c.ends_now)
        )

    waiters = sa.select(subscriptions.c.execution_id).where(
        subscriptions.c.source_id == tree.c.id, subscriptions.c.status.is_(None)
    )
    successors = sa.select(executions.c.id).where(
        executions.c.after_id == tree.c.id, unindexed(executions.c.ended_at.is_(None))
    )
    affected = sa.union(
        sa.select(tree.c.n, tree.c.id, tree.c.depth),
        told(waiters, WAITER),
        told(successors, SUCCESSOR),
    ).cte("affected")
    state = sa.select(*(executions.c[name] for name in _STATE))
    held = lateral(skip_locked(state.where(executions.c.id == affected.c.id)), "held")
    missed = sa.case((held.c.id.is_(None), affected.c.id))
    return sa.select(affected.c.n, affected.c.depth, missed, held).outerjoin_from(
        affected, held, sa.true()
    )


_LOCK_AFFECTED = _lock_affected()
_LOCK_IDS = skip_locked(sa.select(executions.c.id).where(among(executions.c.id)))
_this = executions.c.id == parameter("id", sa.Uuid)
_MORE = (
    "dedupe_key",
    "holds_key",
    "role",
    "step_key",
    "origin",
    "cancelled_children",
    "blocked_reason",
    "blocked_by",
    "entity_id",
    "line_at",
    "state_seen",
    "generation",
    "redos",
    "paused_at",
)
_LOCK_ONE = skip_locked(sa.select(*(executions.c[name] for name in (*_STATE, *_MORE)))).where(_this)
_EXISTS = sa.select(found(sa.select(ONE).where(_this)))


def lock_affected(
    conn: sa.Connection, roots: Sequence[Mapping[str, Any]], poll: float
) -> tuple[dict[int, list[Affected]], set[int]]:
    """The locked rows for each root `n`, and the roots that were deferred as busy.

    A root that has ended, or whose token is stale, is in neither. For up to `poll` seconds,
    what is locked is kept while the rest is tried again: a big tree is never idle all at once.
    """
    locked: set[UUID] = set()
    deferred: set[int] = set()
    while remaining := [root for root in roots if root["n"] not in deferred]:
        rows = list(map(Affected._make, conn.execute(_LOCK_AFFECTED, packed(remaining))))
        sets: dict[int, list[Affected]] = defaultdict(list)
        for row in rows:
            sets[row.n].append(row)
        fresh = [row for row in rows if row.id not in locked]
        locked.update(row.id for row in fresh if not row.missed)
        if busy := {row.missed for row in fresh if row.missed}:
            if poll > 0:
                began = time.monotonic()
                locked |= _poll_for(conn, busy, began + poll)
                poll -= time.monotonic() - began  # reading a big tree does not use it up
                continue
            for n in {row.n for row in fresh if row.missed}:
                deferred.add(n)
                del sets[n]
        # A row may have gained an edge between this statement's snapshot and its lock.
        if not any(row.n in sets and _may_have_grown(row) for row in fresh):
            return sets, deferred
    return {}, deferred


def _may_have_grown(row: Affected) -> bool:
    return bool(row.has_dependents or row.ended_at or row.depth)


def _poll_for(conn: sa.Connection, busy: set[UUID], give_up: float) -> set[UUID]:
    # Only a few tries: a row that has been removed meanwhile would never turn up.
    won: set[UUID] = set()
    for _, pause in zip(range(5), pauses(0.001), strict=False):
        time.sleep(pause)
        won |= lock_ids(conn, busy - won)
        if won == busy or time.monotonic() >= give_up:
            break
    return won


def lock_ids(conn: sa.Connection, ids: Collection[UUID]) -> set[UUID]:
    """Those that were free."""
    return set(conn.scalars(_LOCK_IDS, packed_ids(ids)))


def lock_one(conn: sa.Connection, execution_id: UUID) -> Row | None:
    """The row's newest state, or None if there is no such row. Raises Busy."""
    row = conn.execute(_LOCK_ONE, {"p_id": execution_id}).first()
    if row is None and exists(conn, execution_id):
        raise Busy(f"execution {execution_id}")
    return row


def exists(conn: sa.Connection, execution_id: UUID) -> bool:
    return bool(conn.scalar(_EXISTS, {"p_id": execution_id}))
