"""Making executions claimable: by an outcome, by a timer, or by a task's registration."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models import Status
from durable.sql.expressions import (
    NOW,
    ONE,
    ZERO,
    Column,
    Query,
    among,
    among_names,
    inline,
    interval,
    lateral,
    looked_up,
    materialized,
    packed_ids,
    parameter,
    skip_locked,
    subselect,
    unindexed,
)
from durable.sql.floors import NO_FLOORS, Floors, from_floor, packed_floors
from durable.sql.routing import IS_STRAY, ITS_QUEUE, MOVES, ready_in
from durable.sql.tables import executions, tasks

BATCH = 1000
_e = executions.c

HAS_TIMER = sa.and_(
    ~_e.ready,
    _e.status.in_([inline(Status.PENDING), inline(Status.WAITING)]),
    _e.after_id.is_(None),
)
NOT_SKIPPED = ~among(_e.id, "skipped")


def skipping(ids: Iterable[UUID]) -> dict[str, Any]:
    return packed_ids(ids, "skipped")


def came_in_time(at: Column, deadline: Column) -> sa.ColumnElement[bool]:
    """An outcome counts by when it happened, however late its waiter gets to see it."""
    return (at > deadline).is_not(True)


def count_down(arrivals: sa.FromClause, due_at: Column | None = None) -> sa.Update:
    """Count each (`execution_id`, `wait_key`) against that wait, and wake those satisfied.

    The caller holds the waiters' locks. One that is still running finds the count at zero
    when it suspends. A waiter joins the back of the queue, unless the arrivals have a `due_at`.
    """
    places = [] if due_at is None else [sa.func.min(due_at).label("due_at")]
    counts = materialized(
        sa.select(arrivals.c.execution_id, arrivals.c.wait_key, sa.func.count().label("arrived"))
        .add_columns(*places)
        .group_by(arrivals.c.execution_id, arrivals.c.wait_key),
        "arrival_counts",
    )  # fmt: skip
    place = NOW if due_at is None else sa.func.least(counts.c.due_at, NOW)
    wakes = (_e.status == inline(Status.WAITING)) & (_e.awaiting <= counts.c.arrived)
    return (
        sa.update(executions)
        .where(
            looked_up(_e.id, counts.c.execution_id),
            _e.step_key == counts.c.wait_key,
            _e.awaiting > ZERO,
        )
        .values(
            awaiting=sa.func.greatest(_e.awaiting - counts.c.arrived, ZERO),
            status=sa.case((wakes, inline(Status.PENDING)), else_=_e.status),
            ready=_e.ready | wakes,
            run_at=subselect(sa.case((wakes, place), else_=_e.run_at)),
        )
    )


class Change(NamedTuple):
    """A query that locks the next batch of executions, and what is then done to them."""

    next_batch: Query
    update: sa.Update

    def find(
        self, conn: sa.Connection, skipped: Iterable[UUID] = (), floors: Floors = NO_FLOORS
    ) -> list[UUID]:
        return list(conn.scalars(self.next_batch, skipping(skipped) | packed_floors(floors)))

    def apply(self, conn: sa.Connection, ids: Collection[UUID]) -> int:
        return conn.execute(self.update, packed_ids(ids)).rowcount


def _update(condition: Column, **values: Column) -> sa.Update:
    """Changes those of the given ids that are free, and that still meet the condition."""
    chosen = skip_locked(sa.select(_e.id).where(among(_e.id), unindexed(condition)))
    held = materialized(chosen, "held")
    return sa.update(executions).where(looked_up(_e.id, held.c.id)).values(**values)


_TIMERS = sa.select(_e.run_at).where(HAS_TIMER, from_floor("timers", _e.run_at)).order_by(_e.run_at)
DUE_TIMERS = _TIMERS.where(_e.run_at <= NOW)


def _timers() -> Change:
    is_due = HAS_TIMER & (_e.run_at <= NOW) & _e.line_at.is_(None)
    due = DUE_TIMERS.with_only_columns(_e.id).where(_e.line_at.is_(None), NOT_SKIPPED)
    readied = _update(is_due, status=inline(Status.PENDING), ready=sa.true(), queue=ITS_QUEUE)
    return Change(skip_locked(due.limit(inline(BATCH))), readied)


def _routing() -> Change:
    def strays(of: sa.FromClause, queue: Column | None) -> Query:
        its = ready_in(queue, of.c.name, _e.id).where(_e.queue_given.is_not(True), NOT_SKIPPED)
        batch = lateral(skip_locked(its.limit(inline(BATCH))))
        return sa.select(batch).join_from(of, batch, sa.true())

    unrouted, left_behind = strays(tasks, None), strays(MOVES, MOVES.c.former)
    return Change(
        sa.select(sa.union_all(unrouted, left_behind).subquery()).limit(inline(BATCH)),
        _update(_e.ready & IS_STRAY, queue=ITS_QUEUE),
    )


TIMERS = _timers()
"""Readies those whose sleep, delay, backoff or deadline has come."""
ROUTING = _routing()
"""Puts ready ones in their task's queue, from no queue or from one that the task has left."""

SOON = NOW + interval(inline(2))
"""A poll looks no further, since waits that ended early leave dead entries ahead of the clock."""
# Clamped, since Python cannot read every time that the column can hold.
NEXT_TIMER = (
    _TIMERS.with_only_columns(sa.func.greatest(_e.run_at, NOW)).where(_e.run_at <= SOON).limit(ONE)
)

_BLOCKED = sa.select(_e.id).where(
    _e.blocked_reason.is_not(None), among_names(_e.task, "tasks"), unindexed(HAS_TIMER)
)
_RETRY_BLOCKED = _update(HAS_TIMER & _e.blocked_reason.is_not(None), run_at=NOW)
_BLOCK = _update(
    (_e.ready | HAS_TIMER) & (_e.run_at <= NOW),
    status=inline(Status.PENDING),
    ready=sa.false(),
    run_at=NOW + interval(parameter("delay", sa.Double)),
    blocked_reason=parameter("reason"),
)


def block_unclaimed(conn: sa.Connection, execution_id: UUID, delay: float, reason: str) -> bool:
    """Block an execution that is due and unclaimed. False if it no longer is, or is busy."""
    given = packed_ids([execution_id]) | {"p_delay": delay, "p_reason": reason}
    return bool(conn.execute(_BLOCK, given).rowcount)


def find_blocked(conn: sa.Connection, task_names: list[str]) -> list[UUID]:
    return list(conn.scalars(_BLOCKED, {"p_tasks": task_names}))


def retry_blocked(conn: sa.Connection, ids: Collection[UUID]) -> None:
    """Make their timers due."""
    conn.execute(_RETRY_BLOCKED, packed_ids(ids))
