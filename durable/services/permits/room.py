"""How much room each limit has, and who is first in line for it. Nothing here writes."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.limits import Limit
from durable.sql.expressions import (
    NOW,
    ONE,
    ZERO,
    Column,
    Query,
    batch,
    found,
    inline,
    interval,
    lateral,
    packed,
    parameter,
    unindexed,
)
from durable.sql.tables import executions, limit_starts, permits, queues

OFFER_LASTS = 10  # seconds for which a step that has been woken keeps others out
MOST_WOKEN = 1000
_e, _p, _s = executions.c, permits.c, limit_starts.c

IS_FRESH = _p.offered_at > NOW - interval(inline(OFFER_LASTS))


class Ticket(NamedTuple):
    id: int
    execution_id: UUID
    is_open: bool
    may_run: bool  # its queue is not paused


@dataclass
class Room:
    limit: Limit
    now: datetime
    held: int
    started: int
    next_start_at: datetime | None
    offered: set[int]  # tickets that have a place kept for them
    waiting: list[Ticket] = field(default_factory=list)  # the first few
    may_have_more: bool = False  # behind those

    @property
    def slots(self) -> float:
        return (self.limit.concurrency or float("inf")) - self.held

    @property
    def starts(self) -> float:
        return (self.limit.rate[0] if self.limit.rate else float("inf")) - self.started

    @property
    def free(self) -> float:
        return min(self.slots, self.starts)

    @property
    def unpromised(self) -> float:
        return self.free - len(self.offered)


def its_execution(*conditions: Column) -> sa.ColumnElement[bool]:
    its = sa.select(ONE).where(_e.id == _p.execution_id, *conditions)
    return found(its.correlate_except(executions))


IS_LIVE = its_execution(_e.claim_token == _p.claim_token)


def _rooms() -> Query:
    asked = batch(id=sa.Uuid, concurrency=sa.Integer, rate=sa.Integer)
    ours = _p.limit_id == asked.c.id
    is_open = unindexed(_e.ended_at.is_(None))
    is_paused = found(
        sa.select(ONE).where(queues.c.name == _e.queue, queues.c.paused).correlate_except(queues)
    )
    may_run = its_execution(is_open, ~is_paused)
    held = lateral(
        sa.select(sa.func.count().label("held")).where(ours, _p.claim_token.is_not(None), IS_LIVE)
    )
    recent = lateral(
        sa.select(
            sa.func.coalesce(sa.func.sum(_s["count"]), ZERO).label("started"),
            sa.func.min(_s.counts_until),
        ).where(_s.limit_id == asked.c.id, _s.counts_until > NOW)
    )
    offered = lateral(
        sa.select(sa.func.array_agg(_p.id)).where(ours, IS_FRESH, _p.claim_token.is_(None), may_run)
    )
    free = sa.func.least(
        asked.c.concurrency - held.c.held, asked.c.rate - recent.c.started, inline(MOST_WOKEN)
    )
    listed = sa.func.greatest(free, ZERO) + parameter("spare", sa.Integer)
    waiting = (
        sa.select(
            _p.id,
            _p.execution_id,
            its_execution(is_open).label("is_open"),
            may_run.label("may_run"),
        )
        .where(ours, _p.offered_at.is_(None))
        .order_by(_p.id)
        .limit(listed)
        .lateral("waiting")
    )
    return (
        sa.select(asked.c.id, NOW, listed, held, recent, offered, waiting)
        .join_from(asked, held, sa.true())
        .join(recent, sa.true())
        .join(offered, sa.true())
        .outerjoin(waiting, sa.true())
        .order_by(waiting.c.id)
    )


_ROOMS = _rooms()


def read_rooms(conn: sa.Connection, limits: Collection[Limit], spare: int = 1) -> dict[UUID, Room]:
    """Each lists `spare` more tickets than it has room for. To act, lock the limits first."""
    by_id = {limit.id: limit for limit in limits}
    asked = [
        {"id": id_, "concurrency": limit.concurrency, "rate": limit.rate and limit.rate[0]}
        for id_, limit in by_id.items()
    ]
    rooms: dict[UUID, Room] = {}
    for id_, now, listed, held, started, next_start_at, offered, *ticket in conn.execute(
        _ROOMS, packed(asked) | {"p_spare": spare}
    ):
        if id_ not in rooms:
            rooms[id_] = Room(by_id[id_], now, held, started, next_start_at, set(offered or ()))
        if ticket[0] is not None:
            rooms[id_].waiting.append(Ticket(*ticket))
            rooms[id_].may_have_more = len(rooms[id_].waiting) == listed
    return rooms
