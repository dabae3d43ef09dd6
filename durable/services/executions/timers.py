"""What the completion of a call does to its entity's timers, and to their ticks that are in line.

Only the call that has the turn sets or removes a timer, and only the chore fires one. Each takes
the timer's lock without waiting. So once a completion has it, it finds every tick there will be.
"""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from hashlib import blake2b
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models import Cause
from durable.services import timetables
from durable.services.timetables import ARE_NAMED, STORED, Definition, is_open_tick, tick_key
from durable.sql.expressions import (
    ONE,
    ZERO,
    Query,
    Row,
    Timestamp,
    batch,
    found,
    inline,
    lateral,
    now,
    packed,
    unindexed,
)
from durable.sql.tables import executions, schedules
from durable.values.calendar import GRACE, Timetable
from durable.values.seeds import derived
from durable.values.timetables import Once

_e, _s = executions.c, schedules.c


class Timer(NamedTuple):
    timetable: Timetable
    runs: Mapping[str, Any]  # as in a `Definition`
    delay: timedelta | None  # from the commit to its one tick
    backfills: bool  # it owes the ticks since its start, however many have passed


@dataclass
class TimerChanges:
    """What one run of a call has asked for, by the timers' names."""

    entity: str
    entity_id: str
    seed: UUID  # of the call
    wanted: dict[str, Timer] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)  # one that is wanted too starts anew
    removes_all: bool = False

    def remove_all(self) -> None:
        self.wanted, self.removes_all = {}, True

    @property
    def prefix(self) -> str:
        """Of the names of its timers' rows. Three names in full might not fit an index entry."""
        its = blake2b(ascii((self.entity, self.entity_id)).encode(), digest_size=16)
        return f"timer:{its.hexdigest()}:"

    def spans(self) -> list[tuple[str, str]]:
        """The first and last name of each range of rows that it concerns."""
        prefix = self.prefix
        if self.removes_all:
            return [(prefix, prefix[:-1] + ";")]  # in the order of bytes, ";" follows ":"
        return [(prefix + name, prefix + name) for name in {*self.wanted, *self.removed}]


class TimerPlan(NamedTuple):
    """What a call's completion must do, if it goes ahead."""

    stored: list[dict[str, Any]]
    deleted: list[str]
    dropped: dict[UUID, str]  # ticks, and why


_spans = batch(n=sa.Integer, first=sa.Text, last=sa.Text)


def _lock_timers() -> Query:
    there = schedules.alias("there").c
    its = there.name.between(_spans.c.first, _spans.c.last)
    seen = lateral(sa.select(there.name).where(its, ~there.declared))
    this = STORED.add_columns(_s.timer).where(_s.name == seen.c.name, ~_s.declared)
    held = lateral(this.with_for_update(skip_locked=True))
    return sa.select(_spans.c.n, held).join_from(_spans, seen, sa.true()).outerjoin(held, sa.true())


def _ticks_in_line() -> Query:
    kind = inline(tick_key("", False))
    # One that has run, and has been put back in line by a retry, has had its turn.
    is_in_line = unindexed(_e.line_at.is_not(None) & (_e.runs == ZERO))
    is_its = _e.dedupe_key.between(kind + _spans.c.first, kind + _spans.c.last)
    tick = lateral(sa.select(_e.id, _e.origin).where(is_its, is_open_tick(executions), is_in_line))
    return sa.select(_spans.c.n, tick).join_from(_spans, tick, sa.true())


def _already_ticked() -> Query:
    """Those of these timers that have had a tick for that moment, which was not dropped."""
    moments = batch(name=sa.Text, at=Timestamp)
    is_its = _e.dedupe_key == inline(tick_key("", False)) + moments.c.name
    its_moment = sa.cast(_e.origin.op("->>")(inline("scheduled_for")), Timestamp)
    was_kept = _e.stop_cause.is_distinct_from(inline(Cause.REPLACED))
    tick = sa.select(ONE).where(is_its, its_moment == moments.c.at, was_kept)
    return sa.select(moments.c.name).where(found(tick.correlate(moments)))


_LOCK_TIMERS, _TICKS_IN_LINE, _ALREADY_TICKED = _lock_timers(), _ticks_in_line(), _already_ticked()
_DELETE = sa.delete(schedules).where(ARE_NAMED)


def plan_timers(conn: sa.Connection, asked: Mapping[int, TimerChanges]) -> dict[int, TimerPlan]:
    """Locks the timers that these concern. Those that met a busy one are left out."""
    if not asked:
        return {}
    spans = [{"n": n, "first": a, "last": z} for n, it in asked.items() for a, z in it.spans()]
    rows = conn.execute(_LOCK_TIMERS, packed(spans)).all()
    busy = {row.n for row in rows if row.name is None}
    held: dict[int, dict[str, Row]] = defaultdict(dict)
    for row in rows:
        held[row.n][row.timer] = row
    # A new statement, to see the ticks that were fired just before we got the locks.
    ticks: dict[int, dict[str, dict[UUID, datetime]]] = defaultdict(lambda: defaultdict(dict))
    for n, id_, origin in conn.execute(_TICKS_IN_LINE, packed(spans)):
        ticks[n][origin["timer"]][id_] = datetime.fromisoformat(origin["scheduled_for"])
    at = now(conn)
    spent = _spent(conn, asked, at)
    return {n: _plan(asked[n], held[n], ticks[n], spent, at) for n in asked.keys() - busy}


def _spent(conn: sa.Connection, asked: Mapping[int, TimerChanges], at: datetime) -> set[str]:
    """The rows' names of the timers that are given a `run_at` for which they have been fired."""
    past = [
        {"name": changes.prefix + name, "at": start}
        for changes in asked.values()
        for name, timer in changes.wanted.items()
        if isinstance(timer.timetable, Once) and name not in changes.removed
        if (start := timer.timetable.start) and start <= at
    ]
    return set(conn.scalars(_ALREADY_TICKED, packed(past))) if past else set()


def _plan(
    asked: TimerChanges,
    held: Mapping[str, Row],
    ticks: Mapping[str, Mapping[UUID, datetime]],
    spent: Container[str],
    at: datetime,
) -> TimerPlan:
    plan, prefix = TimerPlan([], [], {}), asked.prefix
    for name in {*held, *ticks, *asked.wanted}:
        timer, old, in_line = asked.wanted.get(name), held.get(name), ticks.get(name, {})
        if timer is None:
            plan.deleted.append(prefix + name)
            plan.dropped.update(dict.fromkeys(in_line, f'its timer "{name}" was removed'))
            continue
        timetable = timer.timetable
        if timer.delay is not None:
            timetable = replace(timetable, start=at + timer.delay)
        new = Definition(prefix + name, timetable, {**timer.runs, "timer": name})
        if name in asked.removed:
            old = None
        elif old and timetables.keeps_its_ticks(new, old):
            plan.stored.append(timetables.row_for(new, old, at))
            continue
        elif not old and isinstance(timetable, Once) and timetable.start in in_line.values():
            continue  # its row went when it fired, and this is still its tick
        # A tick that is in line for that very moment is about to be dropped, so it does not count.
        if new.name in spent and timetable.start not in in_line.values():
            plan.deleted.append(new.name)
        else:
            row = _restarted(new, old, min(in_line.values(), default=None), timer.backfills, at)
            plan.stored.append(row | {"key_seed": derived(asked.seed, "timer", name)})
        plan.dropped.update(dict.fromkeys(in_line, f'its timer "{name}" was set to another time'))
    return plan


def _restarted(
    new: Definition, old: Row | None, first_dropped: datetime | None, backfills: bool, at: datetime
) -> dict[str, Any]:
    """The row of a timer that is new, or whose timing has changed."""
    start = new.timetable.start
    # What the old timing has fired stands for the time up to then, unless it is being dropped.
    is_uncovered = start and first_dropped and start > first_dropped - GRACE
    is_fresh = is_uncovered or isinstance(new.timetable, Once)
    row = timetables.row_for(new, None if is_fresh else old, at)
    is_late = start and not backfills and row["next_at"] < at
    if is_late and new.timetable.next_after(row["next_at"]) < at - GRACE:
        # So old a start only says where the ticks fall. Its customer has paid for those months.
        row |= {"defined_at": at, "fired_through": at, "next_at": new.timetable.next_after(at)}
    return row


def change_timers(conn: sa.Connection, plans: list[TimerPlan]) -> None:
    """Call it once their states are saved, as a timer refers to its state's row."""
    if deleted := [name for plan in plans for name in plan.deleted]:
        conn.execute(_DELETE, timetables.named(deleted, False))
    if stored := [row for plan in plans for row in plan.stored]:
        timetables.store(conn, stored)
