"""Claiming ready executions, by priority, taking turns between queues, oldest first."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models import Status
from durable.services.fencing import must_stop
from durable.services.leasing import is_live
from durable.services.sql import (
    NOW,
    ONE,
    Column,
    Executor,
    Query,
    among,
    among_names,
    as_text,
    each,
    executions,
    found,
    inline,
    lock_free,
    looked_up,
    packed_ids,
    parameter,
    queues,
    stage,
    unindexed,
)


class Claimant(NamedTuple):
    worker_id: UUID
    lease_name: str
    queues: list[str]


class Claim(NamedTuple):
    id: UUID
    token: int
    task: str
    payload: str | None  # None if it was omitted
    payload_checked: bool
    meta: dict[str, Any] | None
    origin: dict[str, Any] | None
    runs: int
    attempts: int
    losses: int
    reruns: int
    last_try: bool
    due_at: datetime
    now: datetime


_e = executions.c
RANK = -_e.priority
PLACE = (RANK, _e.run_at, _e.id)
PLACE_COLUMNS = (RANK.label("rank"), _e.run_at, _e.id)
_LIMIT, _TOKEN = parameter("limit", sa.Integer), parameter("token", sa.BigInteger)


def open_lanes() -> sa.CTE:
    """The head of each (queue, task, resuming) that has ready rows and may be claimed from.

    It hops through the ready index, so idle queues and other tasks' backlogs cost nothing.
    """
    lane = (_e.queue, _e.task, _e.resuming)
    head = sa.select(*lane, *PLACE_COLUMNS).where(_e.ready).order_by(*lane, *PLACE).limit(ONE)
    walk = sa.select(head.subquery()).cte("lanes", recursive=True)
    following = head.where(sa.tuple_(*lane) > sa.tuple_(*list(walk.c)[:3])).lateral()
    lanes = walk.union_all(sa.select(following).join_from(walk, following, sa.true()))
    is_paused = found(sa.select(ONE).where(queues.c.name == lanes.c.queue, queues.c.paused))
    return stage(
        sa.select(lanes)
        .where(among_names(lanes.c.queue, "queues"), among_names(lanes.c.task, "tasks"), ~is_paused)
        .order_by(lanes.c.rank, lanes.c.run_at),
        "open_lanes",
    )


def front_of(lanes: sa.CTE, limit: Column, *columns: Column) -> Query:
    """A lane's first rows. Starting at its head skips the dead index entries before it."""
    head = lanes.c
    return (
        sa.select(*columns)
        .where(_e.ready, _e.queue == head.queue, _e.task == head.task, _e.resuming == head.resuming)
        .where(sa.tuple_(*PLACE) >= sa.tuple_(head.rank, head.run_at, head.id))
        .order_by(*PLACE)
        .limit(limit)
    )


def _next_in_line(lanes: sa.CTE) -> sa.CTE:
    front = front_of(lanes, _LIMIT, _e.queue, *PLACE_COLUMNS).lateral("front")
    c = sa.union_all(
        sa.select(front).join_from(lanes, front, sa.true()),
        sa.select(_e.queue, *PLACE_COLUMNS).where(among(_e.id, "admitted")),
    ).subquery("candidates").c  # fmt: skip
    turn = sa.func.row_number().over(partition_by=(c.queue, c.rank), order_by=(c.run_at, c.id))
    lot = sa.func.hashtextextended(c.queue, _TOKEN)  # breaks ties between queues anew each time
    return stage(sa.select(c.id).order_by(c.rank, turn, lot).limit(_LIMIT), "next_in_line")


def _locked(wanted: sa.CTE) -> sa.CTE:
    row = each(lock_free(sa.select(_e.id).where(_e.id == wanted.c.id, unindexed(_e.ready))))
    return stage(sa.select(row).join_from(wanted, row, sa.true()), "locked")


def _substitutes(lanes: sa.CTE, locked: sa.CTE) -> sa.CTE:
    """Rows from further back, in place of those that another transaction holds."""
    spare = front_of(lanes, _LIMIT, _e.id).where(_e.id.not_in(sa.select(locked.c.id)))
    row = lock_free(spare).lateral("spare")
    shortfall = _LIMIT - sa.select(sa.func.count()).select_from(locked).scalar_subquery()
    return stage(sa.select(row).join_from(lanes, row, sa.true()).limit(shortfall), "substitutes")


def _claim() -> Query:
    lanes = open_lanes()
    locked = _locked(_next_in_line(lanes))
    both = sa.union_all(sa.select(locked), sa.select(_substitutes(lanes, locked)))
    # Staged, because an UPDATE that rechecks a changed row reruns a bare UNION, and its CTEs too.
    picked = stage(sa.select(both.subquery()), "picked")
    copied = (
        "payload_checked",
        "meta",
        "origin",
        "runs",
        "attempts",
        "losses",
        "reruns",
        "last_try",
    )
    claimed = (
        sa.update(executions)
        .where(looked_up(_e.id, picked.c.id), is_live(parameter("lease")))
        .values(
            status=inline(Status.RUNNING),
            ready=sa.false(),
            worker_id=parameter("worker", sa.Uuid),
            claim_token=_TOKEN,
            runs=_e.runs + ONE,
            started_at=sa.func.coalesce(_e.started_at, NOW),
            awaiting=sa.null(),
            blocked_reason=sa.null(),
        )
        .returning(*PLACE_COLUMNS, _e.task, as_text(_e.payload).label("payload"))
        .returning(*(_e[name] for name in copied))
        .cte("claimed")
    )
    c = claimed.c
    fields = (c.id, _TOKEN, c.task, c.payload, *(c[name] for name in copied), c.run_at, NOW)
    return sa.select(*fields).order_by(c.rank, c.run_at, c.id)


_CLAIM = _claim()


def claim(
    conn: Executor,
    claimant: Claimant,
    token: int,
    task_names: Sequence[str],
    limit: int,
    admitted: Collection[UUID] = (),
) -> list[Claim]:
    """Claim up to `limit` executions, from these tasks or from the `admitted` ids."""
    given = {
        "p_worker": claimant.worker_id,
        "p_lease": claimant.lease_name,
        "p_queues": claimant.queues,
        "p_tasks": task_names,
        "p_token": token,
        "p_limit": limit,
    }
    rows = conn.execute(_CLAIM, given | packed_ids(admitted, "admitted")).all()
    return list(map(Claim._make, rows))


_HELD = sa.select(_e.id, _e.claim_token, must_stop(executions)).where(
    _e.worker_id == parameter("worker", sa.Uuid)
)


def held_by(conn: sa.Connection, worker_id: UUID) -> dict[tuple[UUID, int], bool]:
    """A worker's claims by id and token, each with whether it has been told to stop."""
    rows = conn.execute(_HELD, {"p_worker": worker_id})
    return {(id_, token): is_told for id_, token, is_told in rows}
