"""Claiming ready executions, by priority, with queues and groups in rotation, oldest first."""

import json
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, array

from durable.models import Status
from durable.models.execution import GROUPED
from durable.services.executions.fence import must_stop
from durable.services.executions.senders import Sender
from durable.services.executions.wake import skipping
from durable.services.leases import is_live
from durable.services.runs.fairness import Cursors, in_rotation
from durable.services.runs.lanes import PLACE_COLUMNS, front_of, lanes_of, open_lanes
from durable.sql.expressions import (
    NOW,
    ONE,
    ZERO,
    Column,
    Executor,
    Query,
    among,
    as_text,
    given_ids,
    inline,
    lateral,
    looked_up,
    materialized,
    packed_ids,
    parameter,
    skip_locked,
    subselect,
    unindexed,
)
from durable.sql.fitness import SUITS_WORKERS
from durable.sql.floors import NO_FLOORS, Floors
from durable.sql.tables import executions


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
    has_progress: bool = False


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
    key_seed: UUID | None = None
    payload_lenient: bool | None = None  # it dates from release 0.2.0, or earlier
    # `load_claims` fills in the rest. These defaults suit a first run with no entity or deadline.
    generation: int = 1
    retries: int = 0
    redos: int = 0
    # A caller of release 0.2.0 has just retried it, and may have dropped a child without a redo.
    may_replace_children: bool = False
    has_snoozed: bool = False  # its last run ended so
    deadline: datetime | None = None
    turn: Turn | None = None
    shown: Shown = Shown()
    sender: Sender | None = None  # of its payload. A worker seldom needs it, and asks only then

    @property
    def seed(self) -> UUID:
        """What its idempotency keys are derived from."""
        return self.key_seed or self.id


DEFERRED = ""  # stands for a value that is loaded later; no JSON is empty
_LARGEST_CARRIED = 16 * 1024  # bytes
_e = executions.c
_LIMIT, _TOKEN = parameter("limit", sa.Integer), parameter("token", sa.BigInteger)


def _oldest(lanes: sa.CTE, *columns: Column) -> Query:
    # A queue's first rows all lie in the lanes that have its first heads.
    head = lanes.c
    nth = (
        sa.func.row_number()
        .over(partition_by=head.queue, order_by=(head.rank, head.run_at, head.id))
        .label("nth")
    )
    numbered = sa.select(lanes, nth).subquery("numbered")
    front = front_of(numbered, _LIMIT, *columns).lateral("front")
    return sa.select(front).join_from(numbered, front, sa.true()).where(numbered.c.nth <= _LIMIT)


def _admitted(*columns: Column) -> Query:
    return sa.select(*columns).where(among(_e.id, "admitted"))


def _by_queue_in_rotation(c: Any, order: Sequence[Column], *columns: Column) -> sa.CTE:
    nth = sa.func.row_number().over(partition_by=(c.queue, c.rank), order_by=order)
    lot = sa.func.hashtextextended(c.queue, _TOKEN)  # breaks ties between queues anew each time
    chosen = sa.select(c.id, *columns).order_by(c.rank, nth, lot).limit(_LIMIT)
    return materialized(chosen, "next_in_line")


def _next_in_line(lanes: sa.CTE) -> sa.CTE:
    columns = (_e.queue, *PLACE_COLUMNS)
    c = sa.union_all(_oldest(lanes, *columns), _admitted(*columns)).subquery("candidates").c
    return _by_queue_in_rotation(c, (c.run_at, c.id))


def _next_in_rotation(lanes: sa.CTE) -> tuple[sa.CTE, Query]:
    """Within a queue, every group's first comes before any group's second. No group is one too.

    The second query gives each `lane` whose rotation moves on, with the `key` that it has reached.
    """
    columns = (_e.queue, *PLACE_COLUMNS)
    unwalked = (
        _e.turn_key,
        *columns,
        sa.cast(sa.null(), sa.Text).label("lane"),
        sa.cast(sa.null(), sa.Integer).label("hop"),
    )
    count = sa.func.count().over(partition_by=(lanes.c.queue, lanes.c.rank))
    share = ((_LIMIT - ONE).self_group().op("/")(count) + ONE).label("share")
    shared = sa.select(lanes, share).subquery("shared")
    walk = in_rotation(shared, shared.c.share, *columns).lateral("walk")
    ungrouped = (
        front_of(shared, shared.c.share, *unwalked).where(shared.c.kind < inline(GROUPED)).lateral()
    )
    fronts = (sa.select(it).join_from(shared, it, sa.true()) for it in (walk, ungrouped))
    walked = materialized(sa.select(sa.union_all(*fronts).subquery()), "walked")
    # The oldest rows only fill in for groups that run short, or for lower priorities.
    first_rank = sa.select(sa.func.min(lanes.c.rank)).correlate(None).scalar_subquery()
    is_in_front = (walked.c.rank == first_rank) & walked.c.hop.is_not(None)
    in_front = sa.select(sa.func.count()).where(is_in_front).correlate(None)
    oldest = _oldest(lanes, *unwalked).where(in_front.scalar_subquery() < _LIMIT)
    is_other = oldest.selected_columns.id.not_in(sa.select(walked.c.id).correlate(None))
    # Admission has its own rotation, and gives them in that order.
    ids = given_ids("admitted")
    admitted = _admitted(*unwalked[:-1], sa.func.array_position(ids, _e.id).label("hop"))
    every = sa.union_all(sa.select(walked), oldest.where(is_other), admitted)
    u = every.subquery("candidates").c
    nth = sa.func.row_number().over(
        partition_by=(u.turn_key, u.queue, u.rank), order_by=(u.run_at, u.id)
    )
    c = sa.select(*u, nth.label("nth")).subquery("numbered_in_group").c
    hop = sa.case((c.turn_key.is_(None), ONE), else_=c.hop)
    if_admitted = sa.case((c.hop.is_not(None), as_text(c.turn_key)))
    lot = sa.func.hashtextextended(sa.func.coalesce(c.lane, if_admitted, inline("")), _TOKEN)
    order = (c.nth, hop, lot, c.run_at, c.id)
    wanted = _by_queue_in_rotation(c, order, c.lane, c.hop, c.turn_key, c.queue, c.rank)
    return wanted, _reached(walked, wanted)


def _reached(walked: sa.CTE, wanted: sa.CTE) -> Query:
    """A lane also moves past its next group if that was served in another lane. Otherwise the
    groups behind would wait until that one had no older work anywhere."""
    w, group = wanted.c, ("queue", "rank", "turn_key")
    # Distinct, or each row of a group would be joined to every other.
    served = sa.select(*(w[name] for name in group)).distinct().subquery("served").c
    firsts = sa.select(*(walked.c[name] for name in (*group, "lane"))).where(walked.c.hop == ONE)
    a = firsts.distinct().subquery("next_groups").c
    p = sa.union_all(
        sa.select(w.lane, w.hop, w.turn_key).where(w.lane.is_not(None)),
        sa.select(a.lane, ONE, a.turn_key).where(*(a[name] == served[name] for name in group)),
    ).subquery("passed")
    furthest = sa.func.max(array([p.c.hop, p.c.turn_key]), type_=ARRAY(sa.BigInteger))[inline(2)]
    return sa.select(p.c.lane, furthest.label("key")).group_by(p.c.lane)


def _locked(wanted: sa.FromClause) -> sa.CTE:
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


def _claim(*, rotates: bool) -> Query:
    lanes = open_lanes(unless_set=True)
    wanted, of_lanes = _next_in_rotation(lanes) if rotates else (_next_in_line(lanes), None)
    # A rotation jumps about the table. In the order of ids, neighbours share their pages.
    by_id = sa.select(wanted.c.id).order_by(wanted.c.id).offset(ZERO).subquery("by_id")
    locked = _locked(by_id if rotates else wanted)
    both = sa.union_all(sa.select(locked), sa.select(_substitutes(lanes, locked)))
    # Staged, because an UPDATE that rechecks a changed row reruns a bare UNION, and its CTEs too.
    picked = materialized(sa.select(both.subquery()), "picked")
    counters = ("runs", "attempts", "losses", "reruns")
    last_run = ("last_try", "backoff_key", "blocked_reason")
    carried = ("origin", *counters, *last_run)
    claimed = (
        sa.update(executions)
        .where(looked_up(_e.id, picked.c.id), is_live(parameter("lease")), SUITS_WORKERS)
        .values(
            status=inline(Status.RUNNING),
            ready=sa.false(),
            worker_id=parameter("worker", sa.Uuid),
            claim_token=_TOKEN,
            runs=_e.runs + ONE,
            started_at=subselect(sa.func.coalesce(_e.started_at, NOW)),
            claimed_at=NOW,
            awaiting=sa.null(),
        )
        .returning(*PLACE_COLUMNS, _e.task, _e.payload, _e.payload_checked, _e.meta)
        .returning(_e.entity, _e.deadline, _e.key_seed, _e.payload_lenient)
        .returning(_e.paused_at, _e.forked_from)
        .returning(*(_e[name] for name in carried))
        .cte("claimed")
    )
    c = claimed.c
    is_whole = _is_light(c.payload) & _is_light(c.meta) & c.entity.is_(None) & c.deadline.is_(None)
    # Loading turns a paused one away, and finds the steps that a fork has before its first run.
    is_whole &= c.paused_at.is_(None) & c.forked_from.is_(None)
    fields = (
        *(c.id, _TOKEN, c.task, sa.case((is_whole, as_text(c.payload)), else_=inline(DEFERRED))),
        *(c.payload_checked, sa.case((is_whole, c.meta)), *(c[name] for name in carried)),
        *(c.run_at, NOW, c.key_seed, c.payload_lenient),
    )
    has_groups = sa.select(ONE).where(lanes.c.kind >= inline(GROUPED)).exists()
    if of_lanes is None:
        return sa.select(*fields, has_groups).order_by(c.rank, c.run_at, c.id)
    reached = sa.select(as_text(sa.func.json_object_agg(*of_lanes.subquery().c)))
    rotation = (reached.scalar_subquery(), has_groups)
    return sa.select(*fields, *rotation).order_by(c.rank, c.run_at, c.id)


_CLAIM, _CLAIM_IN_ROTATION = _claim(rotates=False), _claim(rotates=True)


def claim(
    conn: Executor,
    claimant: Claimant,
    token: int,
    task_names: Sequence[str],
    limit: int,
    admitted: Collection[UUID] = (),
    skipped: Collection[UUID] = (),
    cursors: Cursors | None = None,
    floors: Floors = NO_FLOORS,
) -> list[Claim]:
    """Claim up to `limit` executions, from these tasks or from the `admitted` ids."""
    given = {
        "p_worker": claimant.worker_id,
        "p_lease": claimant.lease_name,
        "p_token": token,
        "p_limit": limit,
    }
    given |= lanes_of(claimant.queues, task_names, floors)
    given |= packed_ids(admitted, "admitted") | skipping(skipped)
    # A rotation costs more to work out, so it is used only while some lane has groups.
    if cursors is None or not cursors.has_groups:
        rows = conn.execute(_CLAIM, given).all()
        claims = [Claim(*row[:-1]) for row in rows]
    else:
        rows = conn.execute(_CLAIM_IN_ROTATION, given | cursors.packed()).all()
        cursors.move_to(json.loads(rows[0][-2] or "{}") if rows else {})
        claims = [Claim(*row[:-2]) for row in rows]
    if cursors and rows:
        cursors.has_groups = rows[0][-1]
    return claims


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
    asked = lanes_of(claimant.queues, task_names) | {"p_limit": limit}
    return list(conn.scalars(_CLAIMABLE, asked | skipping(skipped)))


_claims = sa.select(_e.id, _e.claim_token, must_stop(executions))
_is_its = _e.worker_id == parameter("worker", sa.Uuid)
_HELD, _HELD_AMONG = _claims.where(_is_its), _claims.where(among(_e.id), unindexed(_is_its))


def held_by(
    conn: sa.Connection, worker_id: UUID, ids: Collection[UUID] | None = None
) -> dict[tuple[UUID, int], bool]:
    """A worker's claims by id and token, each with whether it has been told to stop."""
    query, given = (_HELD, {}) if ids is None else (_HELD_AMONG, packed_ids(ids))
    rows = conn.execute(query, given | {"p_worker": worker_id})
    return {(id_, token): is_told for id_, token, is_told in rows}
