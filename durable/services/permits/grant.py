"""Granting the permits of shared limits: to groups in rotation, and oldest first within a group.

A step that finds no room gets a ticket, and its execution is suspended. When there is room, the
next ticket is offered: its execution is woken, and the room is kept until it asks again. One
transaction at a time decides for a limit, under an advisory lock that nobody waits for.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from durable.limits import Limit
from durable.models import Status
from durable.services.executions.fence import Fence, Verdict
from durable.services.executions.lock import lock_ids
from durable.services.executions.wake import count_down
from durable.services.limits.allowance import recording_starts
from durable.services.limits.figures import FIGURES, as_limit, as_member, limit_batch
from durable.services.limits.floors import HolderFloors
from durable.services.locks import remove_unlocked
from durable.services.permits.room import IS_LIVE, IS_OFFER, Room, its_line, read_rooms
from durable.services.steps.save import LockClaim, save_steps
from durable.sql.expressions import (
    NOW,
    ONE,
    ZERO,
    Query,
    Timestamp,
    among,
    batch,
    cell_key,
    found,
    inline,
    insert_from,
    interval,
    lateral,
    looked_up,
    materialized,
    packed,
    packed_ids,
    parameter,
    unindexed,
)
from durable.sql.ids import GROUP_SPAN, ticket_id
from durable.sql.tables import executions, limits, permits

# For room that nobody announces: a holder's worker was lost, or an offer was not taken up.
_CHECK_EVERY = timedelta(seconds=1)
_SOON = timedelta(milliseconds=10)
_WHILE_PAUSED = timedelta(hours=1)  # only to clear away the tickets of executions that have ended
LINES_AT_ONCE = 200
_SPARE = 32  # tickets that a check looks past, if their executions are locked, paused or over
_e, _l, _p = executions.c, limits.c, permits.c


class Ask(NamedTuple):
    fence: Fence
    limit: Limit
    step_key: str
    wait_key: str
    try_id: UUID


class GiveBack(NamedTuple):
    ask: Ask


class Decision(Enum):
    GRANTED = auto()
    WAIT = auto()  # an offer will wake the execution at `wait_key`


def _tickets() -> Query:
    """Each ask's ticket. Unless its step has been waiting, that is only the id for a new one."""
    a = batch(
        n=sa.Integer,
        limit_id=sa.Uuid,
        id=sa.Uuid,
        step_key=sa.Text,
        wait_key=sa.Text,
        try_id=sa.Uuid,
    )
    its = (
        (_p.execution_id == a.c.id)
        & (_p.step_key == a.c.step_key)
        & unindexed(_p.limit_id == a.c.limit_id)
    )
    old = lateral(
        sa.select(_p.id, _p.offered_at, _p.try_id, _p.wait_key)
        .where(its, _p.try_id.is_(None) | (_p.try_id == a.c.try_id))
        .limit(ONE)
    )
    group = sa.select(_e.turn_key).where(_e.id == a.c.id).scalar_subquery()
    return sa.select(
        a.c.n,
        sa.func.coalesce(old.c.id, ticket_id(a.c.limit_id, group, a.c.n)).label("id"),
        old.c.id.is_(None).label("is_new"),
        old.c.offered_at.is_not(None).label("was_offered"),
        old.c.try_id.is_not(None).label("is_held"),
        (old.c.wait_key != a.c.wait_key).label("has_moved"),
    ).outerjoin_from(a, old, sa.true())


def _issue() -> sa.Insert:
    """New tickets. One that is granted at once leaves no dead entry in the index of the line."""
    keys = {"id": sa.BigInteger, "limit_id": sa.Uuid, "execution_id": sa.Uuid}
    keys |= {"step_key": sa.Text, "wait_key": sa.Text}
    new = batch("new", **keys, token=sa.BigInteger, try_id=sa.Uuid).c
    values = {name: new[name] for name in keys} | {
        "due_at": sa.select(_e.run_at).where(_e.id == new.execution_id).scalar_subquery(),
        "offered_at": sa.case((new.token.is_not(None), NOW)),
        "claim_token": new.token,
        "try_id": new.try_id,
    }
    return insert_from(permits, values, sa.select(*values.values()))


def _note_lines() -> sa.Insert:
    """A row that will still do is left alone. Under an old snapshot, writes pass every version."""
    c = limit_batch("checks", check_at=Timestamp, last_served=sa.BigInteger).c
    judged = (*FIGURES, "check_at", "last_served")
    columns = ("id", "name", "key", *judged)
    early = interval(inline(str(_CHECK_EVERY.total_seconds() / 2)))
    stored = its_line(c.id).subquery("stored").c
    moved = sa.func.coalesce(c.last_served, ZERO) - sa.func.coalesce(stored.last_served, ZERO)
    will_do = sa.select(ONE).where(
        *(stored[name].is_not_distinct_from(c[name]) for name in FIGURES),
        stored.check_at > NOW,
        stored.check_at.between(c.check_at - early, c.check_at),
        moved.between(ZERO, inline(GROUP_SPAN // 2)),  # the same group, and no lower floor
    )
    # Not in ON CONFLICT, where Citus takes no parameter, and no time less an interval.
    outdated = sa.select(*(c[name] for name in columns)).where(~found(will_do))
    lines = insert_from(limits, columns, outdated)
    renewed = {name: lines.excluded[name] for name in judged}
    return lines.on_conflict_do_update(limits.primary_key, set_=renewed)


def _record() -> sa.Update:
    t = batch(id=sa.BigInteger, is_offered=sa.Boolean, token=sa.BigInteger, try_id=sa.Uuid).c
    changed = (
        sa.update(permits)
        .where(looked_up(_p.id, t.id))
        .values(offered_at=sa.case((t.is_offered, NOW)), claim_token=t.token, try_id=t.try_id)
    )
    is_dead = _p.id == sa.any_(parameter("dead", ARRAY(sa.BigInteger)))
    return changed.add_cte(
        _issue().cte("issued"),
        recording_starts().cte("started"),
        _note_lines().cte("checked"),
        sa.delete(limits).where(among(_l.id, "idle")).cte("idle"),
        remove_unlocked(permits, is_dead).cte("dead"),
    )


def _leave_waiting() -> sa.Update:
    w = batch(id=sa.Uuid, key=sa.Text).c
    # A count of zero is an offer to another branch of the same call, which must still wake it.
    awaiting = sa.func.coalesce(sa.case((_e.step_key == w.key, _e.awaiting)), ONE)
    return (
        sa.update(executions)
        .where(looked_up(_e.id, w.id), ~_e.last_try)
        .values(step_key=w.key, awaiting=awaiting)
    )


def _wake() -> sa.Update:
    """Each gets back its place in the queue. At the back of a long one, its offer would lapse."""
    is_offered = _p.id == sa.any_(parameter("tickets", ARRAY(sa.BigInteger)))
    offers = materialized(
        sa.select(_p.execution_id, _p.wait_key, _p.due_at).where(is_offered), "offers"
    )
    # A last try is never suspended. It is pending, and asks again each time that it is claimed.
    is_last_try = _e.last_try & _e.awaiting.is_(None) & (_e.status == inline(Status.PENDING))
    hastened = (
        sa.update(executions)
        .where(looked_up(_e.id, offers.c.execution_id), unindexed(is_last_try))
        .values(run_at=sa.func.least(_e.run_at, offers.c.due_at))
    )
    return count_down(offers, offers.c.due_at).add_cte(hastened.cte("hastened"))


_keys = batch(id=sa.Uuid, lock=sa.BigInteger).c
_LOCK = sa.select(_keys.id).where(sa.func.pg_try_advisory_xact_lock(cell_key(_keys.lock)))
_tries = batch(id=sa.Uuid, step_key=sa.Text, try_id=sa.Uuid).c
# A permit is locked only by a transaction that removes its execution, which may be a caller's.
_GIVE_BACK = remove_unlocked(
    permits,
    looked_up(_p.execution_id, _tries.id),
    _p.step_key == _tries.step_key,
    _p.try_id == _tries.try_id,
)
_FORGET_LOST = remove_unlocked(permits, among(_p.limit_id), _p.claim_token.is_not(None), ~IS_LIVE)
_TICKETS, _RECORD, _LEAVE_WAITING, _WAKE = _tickets(), _record(), _leave_waiting(), _wake()
_moves = batch(id=sa.BigInteger, key=sa.Text).c
# A step of an async handler waits under another key once others have joined it.
_MOVE = sa.update(permits).where(looked_up(_p.id, _moves.id)).values(wait_key=_moves.key)
_DUE = (
    sa.select(limits, sa.false().label("of_task"))
    .where(_l.check_at <= NOW)
    .order_by(_l.check_at)
    .limit(inline(LINES_AT_ONCE))
)
_OFFERED = sa.select(_p.step_key, _p.limit_id).where(
    _p.execution_id == parameter("id", sa.Uuid), unindexed(IS_OFFER)
)
NEXT_CHECK = sa.select(_l.check_at).order_by(_l.check_at).limit(ONE)


def _lock(conn: sa.Connection, wanted: Collection[Limit]) -> set[UUID]:
    keys = [{"id": id_, "lock": id_.int >> 65} for id_ in {limit.id for limit in wanted}]
    return set(conn.scalars(_LOCK, packed(keys)))


def decide(
    conn: sa.Connection, requests: Sequence[Ask | GiveBack], floors: HolderFloors | None = None
) -> tuple[list[Decision | Verdict], bool]:
    """An answer for each, and whether any execution was woken. Only a GiveBack is ever OK."""
    wanted = [(each.ask if isinstance(each, GiveBack) else each).limit for each in requests]
    locked = _lock(conn, wanted)
    answers: list[Decision | Verdict] = [
        Verdict.OK if it.id in locked else Verdict.BUSY for it in wanted
    ]
    free = {n: each for n, each in enumerate(requests) if answers[n] is Verdict.OK}
    if over := [each.ask for each in free.values() if isinstance(each, GiveBack)]:
        tries = [{"id": a.fence.id, "step_key": a.step_key, "try_id": a.try_id} for a in over]
        conn.execute(_GIVE_BACK, packed(tries))
    if asks := {n: each for n, each in free.items() if isinstance(each, Ask)}:
        for n, saved in zip(
            asks, save_steps(conn, [LockClaim(a.fence) for a in asks.values()]), strict=True
        ):
            verdict = Verdict.PAUSED if saved.is_paused else saved.verdict
            answers[n] = Decision.WAIT if verdict is Verdict.OK else verdict
    plan = _Plan(conn, {n: ask for n, ask in asks.items() if answers[n] is Decision.WAIT})
    plan.carry_out([limit for limit in wanted if limit.id in locked], floors=floors)
    for n in plan.granted:
        answers[n] = Decision.GRANTED
    return answers, bool(plan.offers)


def offered_steps(conn: sa.Connection, execution_id: UUID) -> set[tuple[str, UUID]]:
    """The key and the limit's id of each that should ask again."""
    return {(key, limit) for key, limit in conn.execute(_OFFERED, {"p_id": execution_id})}


class Checked(NamedTuple):
    lines: int  # that no other transaction was deciding for
    tickets: int  # that were offered or cleared away


def check_lines(conn: sa.Connection, lines: Sequence[Limit]) -> Checked:
    """Make offers wherever these have room."""
    locked = _lock(conn, lines)
    conn.execute(_FORGET_LOST, packed_ids(locked))
    plan = _Plan(conn, {})
    plan.carry_out([limit for limit in lines if limit.id in locked], _SPARE)
    return Checked(len(locked), len(plan.offers) + len(plan.dead))


def check_due(conn: sa.Connection) -> int:
    """Check the lines that may have room by now. Returns more than zero if it got somewhere."""
    checked = check_lines(conn, list(map(as_limit, conn.execute(_DUE))))
    return checked.tickets + (checked.lines == LINES_AT_ONCE)


class _Plan:
    """The caller holds the locks of the limits, and of the askers' executions."""

    def __init__(self, conn: sa.Connection, asks: dict[int, Ask]) -> None:
        self.granted: set[int] = set()
        self.offers: list[int] = []
        self.dead: list[int] = []
        self._conn, self._asks = conn, asks
        self._askers: dict[int, int] = {}  # by ticket
        self._returning: dict[UUID, list[int]] = defaultdict(list)  # tickets that had an offer
        self._newcomers: dict[UUID, list[int]] = defaultdict(list)  # tickets not yet stored
        self._changes: dict[int, dict[str, Any]] = {}
        self._starts: Counter[UUID] = Counter()

    def carry_out(
        self, wanted: Sequence[Limit], spare: int = 1, floors: HolderFloors | None = None
    ) -> None:
        if not wanted:
            return
        self._find_tickets()
        rooms = read_rooms(self._conn, wanted, spare, floors)
        for room in rooms.values():
            self._serve_returning(room)
        others = {
            t.execution_id
            for r in rooms.values()
            if r.unpromised > 0
            for t in r.waiting
            if t.id not in self._askers
        }
        wakeable = lock_ids(self._conn, others) if others else set()
        checks = {id_: self._serve_waiting(room, wakeable) for id_, room in rooms.items()}
        self._write(rooms, checks)

    def _find_tickets(self) -> None:
        members = [
            {"n": n, "limit_id": ask.limit.id, "id": ask.fence.id, "try_id": ask.try_id}
            | {"step_key": ask.step_key, "wait_key": ask.wait_key}
            for n, ask in self._asks.items()
        ]
        if not members:
            return
        tickets = self._conn.execute(_TICKETS, packed(members)).all()
        moved = [{"id": it.id, "key": self._asks[it.n].wait_key} for it in tickets if it.has_moved]
        if moved:
            self._conn.execute(_MOVE, packed(moved))
        for ticket in tickets:
            self._askers[ticket.id], limit_id = ticket.n, self._asks[ticket.n].limit.id
            if ticket.is_new:
                self._newcomers[limit_id].append(ticket.id)
            elif ticket.is_held:  # it was granted before, and the reply was lost
                self.granted.add(ticket.n)
            elif ticket.was_offered:
                self._returning[limit_id].append(ticket.id)

    def _serve_returning(self, room: Room) -> None:
        for ticket in sorted(self._returning[room.limit.id]):
            room.offered.discard(ticket)
            # Even if its offer has lapsed, and the room is now kept for another. Where workers are
            # slow to come, each would otherwise arrive to find that, and none would ever run.
            if room.allowance.room() > 0:
                self._grant(room, ticket)
            else:  # it waits again, in its old place
                self._changes[ticket] = {"id": ticket}

    def _serve_waiting(self, room: Room, wakeable: set[UUID]) -> datetime | None:
        """Returns when to look at this limit again, if anyone may still be waiting."""
        may_have_missed = bool(room.above_floor())  # or else the look went below the floor too
        for ticket in room.waiting:
            if not ticket.is_open:
                self.dead.append(ticket.id)
            elif room.unpromised <= 0:
                break
            elif ticket.id in self._askers:
                self._grant(room, ticket.id)
                room.last_served = ticket.id
            elif ticket.execution_id in wakeable:
                if ticket.may_run:  # or it only steps aside, and asks again when it is resumed
                    room.offered.add(ticket.id)
                    room.last_served = ticket.id
                self.offers.append(ticket.id)
                self._changes[ticket.id] = {"id": ticket.id, "is_offered": True}
        for new in self._newcomers[room.limit.id]:
            if room.unpromised > 0 and not room.may_have_more:
                self._grant(room, new)
                room.last_served = new
        unserved = [t.id for t in room.waiting if t.id not in self._changes]
        unserved += (
            ticket
            for ticket, n in self._askers.items()
            if n not in self.granted and self._asks[n].limit.id == room.limit.id
        )
        room.move_floor(unserved)
        if not unserved and not room.may_have_more:
            return room.now if may_have_missed else None
        if room.unpromised > 0:
            return room.now if any(not t.may_run for t in room.waiting) else room.now + _SOON
        if room.limit.concurrency == 0:
            return room.now + _WHILE_PAUSED
        if room.allowance.starts <= 0 and room.limit.rate:
            return room.allowance.next_start_at or room.now + room.limit.rate[1]
        return room.now + min(_CHECK_EVERY, room.limit.rate[1] if room.limit.rate else _CHECK_EVERY)

    def _grant(self, room: Room, ticket: int) -> None:
        ask = self._asks[self._askers[ticket]]
        self.granted.add(self._askers[ticket])
        self._changes[ticket] = {
            "id": ticket,
            "is_offered": True,
            "token": ask.fence.token,
            "try_id": ask.try_id,
        }
        self._starts[room.limit.id] += 1
        room.allowance.take()

    def _issued(self, ticket: int) -> dict[str, Any]:
        ask = self._asks[self._askers[ticket]]
        whose = {"id": ticket, "limit_id": ask.limit.id, "execution_id": ask.fence.id}
        keys = {"step_key": ask.step_key, "wait_key": ask.wait_key}
        return whose | keys | self._changes.pop(ticket, {})

    def _write(self, rooms: dict[UUID, Room], checks: dict[UUID, datetime | None]) -> None:
        starts = [
            as_member(rooms[id_].limit) | {"starts": count}
            for id_, count in self._starts.items()
            if rooms[id_].limit.rate
        ]
        due = [
            as_member(rooms[id_].limit) | {"check_at": at, "last_served": rooms[id_].last_served}
            for id_, at in checks.items()
            if at
        ]
        new = [self._issued(ticket) for line in self._newcomers.values() for ticket in line]
        given = packed(list(self._changes.values())) | packed(new, "new")
        given |= packed(starts, "starts") | packed(due, "checks")
        given |= packed_ids((id_ for id_, at in checks.items() if not at), "idle")
        self._conn.execute(_RECORD, given | {"p_dead": self.dead})
        if waits := [
            {"id": a.fence.id, "key": a.wait_key}
            for n, a in self._asks.items()
            if n not in self.granted
        ]:
            self._conn.execute(_LEAVE_WAITING, packed(waits))
        if self.offers:
            self._conn.execute(_WAKE, {"p_tickets": self.offers})
