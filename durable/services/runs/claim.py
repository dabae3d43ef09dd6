"""Claiming ready executions, by priority, taking turns between queues, oldest first."""

from collections.abc import Collection, Sequence
from datetime import datetime
from itertools import starmap
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, aggregate_order_by
from sqlalchemy.sql.expression import Grouping

from durable.models import Status
from durable.services.executions.fence import must_stop
from durable.services.executions.wake import NOT_SKIPPED, skipping
from durable.services.leases import is_live
from durable.sql.expressions import (
    NOW,
    ONE,
    Column,
    Executor,
    Query,
    among,
    among_names,
    as_text,
    found,
    inline,
    lateral,
    looked_up,
    materialized,
    packed_ids,
    parameter,
    skip_locked,
    unindexed,
)
from durable.sql.tables import executions, queues


class Claimant(NamedTuple):
    worker_id: UUID
    lease_name: str
    queues: list[str]


class Turn(NamedTuple):
    """The entity that a call holds."""

    entity: str
    entity_id: str
    state: str | None  # JSON text, or None if the id is new
    is_stale: bool = False  # other calls have changed it since this one's steps were stored


class Shown(NamedTuple):
    """How far earlier runs got with the execution's stream and progress."""

    stream_length: int | None = None
    stream_mark: list[int] | None = None
    progress_mark: list[int] | None = None


class Claim(NamedTuple):
    id: UUID
    token: int
    task: str
    payload: str | None  # None if it was omitted; DEFERRED if the claim is to be loaded
    payload_checked: bool
    meta: dict[str, Any] | None
    origin: dict[str, Any] | None
    runs: int
    attempts: int
    losses: int
    reruns: int
    last_try: bool
    backoff_key: str | None
    blocked_reason: str | None  # of its last run
    due_at: datetime
    now: datetime
    # `load_claims` fills in the rest. These defaults suit a first run that calls no entity.
    generation: int = 1
    turn: Turn | None = None
    shown: Shown = Shown()


DEFERRED = ""  # stands for a value that is loaded later; no JSON is empty
_LARGEST_CARRIED = 16 * 1024  # bytes
_e = executions.c
RANK = -_e.priority
PLACE = (RANK, _e.run_at, _e.id)
PLACE_COLUMNS = (RANK.label("rank"), _e.run_at, _e.id)
_LIMIT, _TOKEN = parameter("limit", sa.Integer), parameter("token", sa.BigInteger)


def element(array: Column, index: Column) -> Column:
    return Grouping(array)[index]


def _past(lane: sa.FromClause) -> sa.Tuple:
    """The least that the next lane of the wanted queues and tasks can be."""
    name = sa.func.unnest(parameter("tasks", ARRAY(sa.Text))).column_valued("name")
    in_order = sa.func.array_agg(aggregate_order_by(name, sa.collate(name, "C")))
    names = sa.cast(sa.select(in_order).scalar_subquery(), ARRAY(sa.Text))
    queue, task = lane.c.queue, lane.c.task
    following = element(names, sa.func.width_bucket(task, names) + ONE)  # a binary search
    stays = lane.c.is_wanted & ~lane.c.resuming
    moves_on = among_names(queue, "queues") & following.is_not(None)
    return sa.tuple_(
        sa.case((stays | moves_on, queue), else_=queue + sa.func.chr(ONE)),
        sa.case((stays, task), (moves_on, following), else_=inline("")),
        stays,
    )


def open_lanes() -> sa.CTE:
    """The head of each (queue, task, resuming) that has ready rows and may be claimed from.

    It hops through the ready index, so idle queues, idle tasks and other tasks cost nothing.
    """
    lane = (_e.queue, _e.task, _e.resuming)
    is_wanted = among_names(_e.queue, "queues") & among_names(_e.task, "tasks")
    head = sa.select(*lane, *PLACE_COLUMNS, is_wanted.label("is_wanted")).where(_e.ready)
    head = head.order_by(*lane, *PLACE).limit(ONE)
    walk = sa.select(head.subquery()).cte("lanes", recursive=True)
    following = head.where(sa.tuple_(*lane) >= _past(walk)).lateral()
    lanes = walk.union_all(sa.select(following).join_from(walk, following, sa.true()))
    is_paused = found(sa.select(ONE).where(queues.c.name == lanes.c.queue, queues.c.paused))
    return materialized(
        sa.select(lanes)
        .where(lanes.c.is_wanted, ~is_paused)
        .order_by(lanes.c.rank, lanes.c.run_at),
        "open_lanes",
    )


def front_of(lanes: sa.FromClause, limit: Column, *columns: Column) -> Query:
    """A lane's first rows. Starting at its head skips the dead index entries before it."""
    head = lanes.c
    return (
        sa.select(*columns)
        .where(_e.ready, _e.queue == head.queue, _e.task == head.task, _e.resuming == head.resuming)
        .where(sa.tuple_(*PLACE) >= sa.tuple_(head.rank, head.run_at, head.id), NOT_SKIPPED)
        .order_by(*PLACE)
        .limit(limit)
    )


def _next_in_line(lanes: sa.CTE) -> sa.CTE:
    # A queue's first rows all lie in the lanes that have its first heads.
    head = lanes.c
    nth = (
        sa.func.row_number()
        .over(partition_by=head.queue, order_by=(head.rank, head.run_at, head.id))
        .label("nth")
    )
    numbered = sa.select(lanes, nth).subquery("numbered")
    front = front_of(numbered, _LIMIT, _e.queue, *PLACE_COLUMNS).lateral("front")
    c = sa.union_all(
        sa.select(front).join_from(numbered, front, sa.true()).where(numbered.c.nth <= _LIMIT),
        sa.select(_e.queue, *PLACE_COLUMNS).where(among(_e.id, "admitted")),
    ).subquery("candidates").c  # fmt: skip
    turn = sa.func.row_number().over(partition_by=(c.queue, c.rank), order_by=(c.run_at, c.id))
    lot = sa.func.hashtextextended(c.queue, _TOKEN)  # breaks ties between queues anew each time
    return materialized(sa.select(c.id).order_by(c.rank, turn, lot).limit(_LIMIT), "next_in_line")


def _locked(wanted: sa.CTE) -> sa.CTE:
    row = lateral(skip_locked(sa.select(_e.id).where(_e.id == wanted.c.id, unindexed(_e.ready))))
    return materialized(sa.select(row).join_from(wanted, row, sa.true()), "locked")


def _substitutes(lanes: sa.CTE, locked: sa.CTE) -> sa.CTE:
    """Rows from further back, in place of those that another transaction holds."""
    spare = front_of(lanes, _LIMIT, _e.id).where(_e.id.not_in(sa.select(locked.c.id)))
    row = skip_locked(spare).lateral("spare")
    shortfall = _LIMIT - sa.select(sa.func.count()).select_from(locked).scalar_subquery()
    return materialized(
        sa.select(row).join_from(lanes, row, sa.true()).limit(shortfall), "substitutes"
    )


def _is_light(value: Column) -> Column:
    """Decided without unpacking it. A compressed value may be a hundred times its stored size."""
    is_small = sa.func.pg_column_size(value) <= inline(_LARGEST_CARRIED)
    return (is_small & sa.func.pg_column_compression(value).is_(None)).is_not(False)


def _claim() -> Query:
    lanes = open_lanes()
    locked = _locked(_next_in_line(lanes))
    both = sa.union_all(sa.select(locked), sa.select(_substitutes(lanes, locked)))
    # Staged, because an UPDATE that rechecks a changed row reruns a bare UNION, and its CTEs too.
    picked = materialized(sa.select(both.subquery()), "picked")
    is_whole = _is_light(_e.payload) & _is_light(_e.meta) & _e.entity.is_(None)
    counters = ("runs", "attempts", "losses", "reruns")
    last_run = ("last_try", "backoff_key", "blocked_reason")
    carried = {
        "payload": sa.case((is_whole, as_text(_e.payload)), else_=inline(DEFERRED)),
        "payload_checked": _e.payload_checked,
        "meta": sa.case((is_whole, _e.meta)),
        **{name: _e[name] for name in ("origin", *counters, *last_run)},
    }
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
        )
        .returning(*PLACE_COLUMNS, _e.task)
        .returning(*(value.label(name) for name, value in carried.items()))
        .cte("claimed")
    )
    c = claimed.c
    fields = (c.id, _TOKEN, c.task, *(c[name] for name in carried), c.run_at, NOW)
    return sa.select(*fields).order_by(c.rank, c.run_at, c.id)


_CLAIM = _claim()


def claim(
    conn: Executor,
    claimant: Claimant,
    token: int,
    task_names: Sequence[str],
    limit: int,
    admitted: Collection[UUID] = (),
    skipped: Collection[UUID] = (),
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
    rows = conn.execute(_CLAIM, given | packed_ids(admitted, "admitted") | skipping(skipped)).all()
    return list(starmap(Claim, rows))


def _claimable() -> Query:
    lanes = open_lanes()
    front = skip_locked(front_of(lanes, _LIMIT, _e.id)).lateral()
    return sa.select(front).join_from(lanes, front, sa.true())


_CLAIMABLE = _claimable()


def claimable(
    conn: sa.Connection,
    claimant: Claimant,
    task_names: Sequence[str],
    limit: int,
    skipped: Collection[UUID],
) -> list[UUID]:
    """Every execution that a claim of `limit` might take from these tasks."""
    asked = {"p_queues": claimant.queues, "p_tasks": task_names, "p_limit": limit}
    return list(conn.scalars(_CLAIMABLE, asked | skipping(skipped)))


_HELD = sa.select(_e.id, _e.claim_token, must_stop(executions)).where(
    _e.worker_id == parameter("worker", sa.Uuid)
)


def held_by(conn: sa.Connection, worker_id: UUID) -> dict[tuple[UUID, int], bool]:
    """A worker's claims by id and token, each with whether it has been told to stop."""
    rows = conn.execute(_HELD, {"p_worker": worker_id})
    return {(id_, token): is_told for id_, token, is_told in rows}
