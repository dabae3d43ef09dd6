"""How much room each shared limit has, and who is next in its line. Nothing here writes."""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.limits import Limit
from durable.models import execution
from durable.services.limits.allowance import Allowance, allowances, as_allowance, asking
from durable.services.limits.figures import is_paused
from durable.services.limits.floors import HolderFloors, from_its_floor
from durable.sql.expressions import (
    NOW,
    ONE,
    ZERO,
    Column,
    Query,
    as_text,
    first_of,
    found,
    inline,
    interval,
    lateral,
    parameter,
    unindexed,
)
from durable.sql.ids import GROUP_SPAN, LAST_ID
from durable.sql.tables import executions, limits, permits, queues

OFFER_LASTS = 10  # seconds for which a step that has been woken keeps newcomers out
MOST_WOKEN = 1000
_e, _p = executions.c, permits.c

IS_OFFER = _p.offered_at.is_not(None) & _p.claim_token.is_(None)  # that is not yet taken up
IS_FRESH = _p.offered_at > NOW - interval(inline(OFFER_LASTS))


class Ticket(NamedTuple):
    id: int
    execution_id: UUID
    is_open: bool
    may_run: bool  # neither it, its queue, its task nor its group is paused


@dataclass
class Room:
    allowance: Allowance
    now: datetime
    offered: set[int]  # tickets that have a place kept for them
    last_served: int | None  # the rotation between groups goes on from here
    waiting: list[Ticket] = field(default_factory=list)  # the next few
    may_have_more: bool = False  # behind those

    @property
    def limit(self) -> Limit:
        return self.allowance.limit

    @property
    def unpromised(self) -> float:
        return self.allowance.room() - len(self.offered)

    def above_floor(self) -> list[int]:
        """The listed tickets of the group that was served last."""
        if (floor := self.last_served) is None:
            return []
        return [t.id for t in self.waiting if 0 < t.id - floor <= GROUP_SPAN]

    def move_floor(self, unserved: Iterable[int]) -> None:
        """Bring `last_served` to just below the oldest ticket that its group has left."""
        if (floor := self.last_served) is not None:
            first = min(self.above_floor(), default=floor + 1)
            self.last_served = min([first, *(t for t in unserved if t > floor - GROUP_SPAN)]) - 1


def its_execution(ticket: sa.FromClause, *conditions: Column) -> sa.ColumnElement[bool]:
    its = sa.select(ONE).where(_e.id == ticket.c.execution_id, *conditions)
    return found(its.correlate_except(executions))


IS_LIVE = its_execution(permits, _e.claim_token == _p.claim_token)
IS_OPEN = unindexed(_e.ended_at.is_(None))


def its_line(limit_id: Column) -> Query:
    """Spelled as a range, to be read backwards: old snapshots keep the versions that come first."""
    its = sa.select(limits).where(limits.c.id.between(limit_id, limit_id))
    return its.order_by(limits.c.id.desc()).limit(ONE).correlate_except(limits)


def _last_served(limit_id: Column) -> Column:
    return its_line(limit_id).with_only_columns(limits.c.last_served).scalar_subquery()


def _next_in_line(asked: sa.FromClause) -> Query:
    """The next `listed` tickets of a limit, each with its `place`. Groups are served in rotation.

    A group's tickets have ids that lie together (see `ticket_id`), so this hops from one group's
    oldest ticket to the next group's. It starts after `last_served`, and goes round once.

    That is also the floor of its own group, whose dead entries lie below it. They are read only if
    the group has nothing above, so a floor that is too high holds a ticket back until then.
    """
    a, span = asked.c, inline(GROUP_SPAN)
    start = sa.func.coalesce(a.last_served + span, ZERO)
    waiting = sa.select(_p.id).where(_p.limit_id == a.id, _p.offered_at.is_(None))
    waiting = waiting.order_by(_p.id).correlate_except(permits)

    def round_to_the_start(after: Column) -> tuple[Query, ...]:
        floor, ahead = a.last_served, waiting.where(_p.id > after)
        return (
            ahead.where(_p.id <= floor - span),
            ahead.where(_p.id > floor, _p.id <= start),
            ahead.where(_p.id > floor - span, _p.id <= floor),
        )

    first = first_of(waiting.where(_p.id > start), *round_to_the_start(ZERO))
    walk = sa.select(first, ONE.label("hop")).correlate(asked)
    heads = walk.cte("heads", recursive=True, nesting=True)
    is_outward, past_its_group = heads.c.id > start, heads.c.id + span
    following = first_of(
        waiting.where(is_outward, _p.id > past_its_group),
        *round_to_the_start(sa.case((is_outward, ZERO), else_=past_its_group)),
    )
    heads = heads.union_all(
        sa.select(following, heads.c.hop + ONE)
        .join_from(heads, following, sa.true())
        .where(heads.c.hop < a.listed)
        .correlate(asked)
    )
    most = (a.listed - sa.func.count().over() + ONE).label("most")  # every other group has one
    groups = sa.select(heads, most).correlate(asked).subquery("groups")
    g = groups.c
    end_of_the_lap = sa.case((g.id > start, inline(LAST_ID)), else_=start)
    of_group = (
        waiting.add_columns(_p.execution_id)
        .where(_p.id.between(g.id, sa.func.least(g.id + span, end_of_the_lap)))
        .limit(g.most)
        .lateral("of_group")
    )
    nth = sa.func.row_number().over(partition_by=g.hop, order_by=of_group.c.id).label("nth")
    every = sa.select(of_group, nth, g.hop).join_from(groups, of_group, sa.true())
    t = every.correlate(asked).subquery("tickets").c
    place = sa.func.row_number().over(order_by=(t.nth, t.hop)).label("place")
    return sa.select(t.id, t.execution_id, place).order_by(place).limit(a.listed).correlate(asked)


def _may_run(ticket: sa.FromClause) -> sa.ColumnElement[bool]:
    paused = sa.select(ONE).where(queues.c.name == _e.queue, queues.c.paused)
    is_held = found(paused.correlate_except(queues)) | is_paused(_e.task, _e.group)
    is_held |= execution.is_paused(_e)
    return its_execution(ticket, IS_OPEN, ~is_held)


def _rooms() -> Query:
    each = allowances()
    a, ours = each.c, _p.limit_id == each.c.id
    held = lateral(
        sa.select(sa.func.count().label("held"), sa.func.min(_p.offered_at).label("oldest"))
        .where(ours, _p.claim_token.is_not(None), IS_LIVE)
        .where(from_its_floor(as_text(a.id), _p.offered_at))
    )
    offered = lateral(
        sa.select(sa.func.array_agg(_p.id).label("offered")).where(
            ours, IS_FRESH, _p.claim_token.is_(None), _may_run(permits)
        )
    )
    free = sa.func.least(a.concurrency - held.c.held, a.rate_count - a.started, inline(MOST_WOKEN))
    listed = (sa.func.greatest(free, ZERO) + parameter("spare", sa.Integer)).label("listed")
    rooms = (
        sa.select(each, held, offered, listed, _last_served(a.id).label("last_served"))
        .join_from(each, held, sa.true())
        .join(offered, sa.true())
        .offset(ZERO)
        .subquery("rooms")
    )
    line = _next_in_line(rooms).lateral("line")
    ticket = (line.c.id.label("ticket"), line.c.execution_id)
    standing = (its_execution(line, IS_OPEN).label("is_open"), _may_run(line).label("may_run"))
    return (
        sa.select(rooms, NOW.label("now"), *ticket, *standing)
        .outerjoin_from(rooms, line, sa.true())
        .order_by(line.c.place)
    )


def _ahead() -> Query:
    limit_id, most = parameter("limit", sa.Uuid), parameter("most", sa.Integer)
    columns = (
        limit_id.label("id"),
        most.label("listed"),
        _last_served(limit_id).label("last_served"),
    )
    asked = sa.select(*columns).offset(ZERO).subquery("asked")
    line = _next_in_line(asked).lateral("line")
    is_its_own = line.c.id == parameter("ticket", sa.BigInteger)
    listed = sa.select(
        its_execution(line, IS_OPEN).label("is_open"),
        sa.func.bool_or(is_its_own).over(order_by=line.c.place).label("is_reached"),
    )
    ahead = listed.join_from(asked, line, sa.true()).subquery("ahead").c
    return sa.select(sa.func.count(), sa.func.count().filter(ahead.is_open)).where(
        ~ahead.is_reached
    )


_ROOMS, _AHEAD = _rooms(), _ahead()


def read_rooms(
    conn: sa.Connection,
    wanted: Collection[Limit],
    spare: int = 1,
    floors: HolderFloors | None = None,
) -> dict[UUID, Room]:
    """Each lists `spare` more tickets than it has room for. To act, lock the limits first."""
    rooms: dict[UUID, Room] = {}
    floors, began = floors or HolderFloors(), time.monotonic()
    asked = asking(wanted) | floors.packed({str(it.id) for it in wanted}) | {"p_spare": spare}
    for row in conn.execute(_ROOMS, asked):
        if (room := rooms.get(row.id)) is None:
            floors.note(str(row.id), row.oldest, row.now, began)
            allowance, offered = as_allowance(row, row.held), set(row.offered or ())
            room = rooms[row.id] = Room(allowance, row.now, offered, row.last_served)
        if row.ticket is not None:
            room.waiting.append(Ticket(row.ticket, row.execution_id, row.is_open, row.may_run))
            room.may_have_more = len(room.waiting) == row.listed
    return rooms


def count_ahead(conn: sa.Connection, limit_id: UUID, ticket: int, most: int) -> int:
    """How many tickets will be served before this one, as the line stands."""
    asked = {"p_limit": limit_id, "p_ticket": ticket, "p_most": most}
    listed, still_open = conn.execute(_AHEAD, asked).one()
    return most if listed == most else int(still_open)
