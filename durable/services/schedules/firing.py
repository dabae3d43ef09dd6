"""Turning the ticks that are due into executions, for a batch of schedules at a time."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.services.executions.insert import insert_executions
from durable.services.executions.options import new_id
from durable.services.timetables import ARE_NAMED, STORED, is_open_tick, named, tick_key
from durable.sql.expressions import (
    NOW,
    ONE,
    ZERO,
    Query,
    Row,
    Timestamp,
    among_names,
    as_text,
    batch,
    found,
    inline,
    looked_up,
    packed,
    parameter,
    size_before,
    skip_locked,
    unindexed,
)
from durable.sql.tables import executions, schedules, tasks
from durable.values.calendar import NEVER, Timetable
from durable.values.seeds import derived
from durable.values.timetables import stored_timetable

BATCH = 2000  # schedules
_TICKS_OF_ONE = 500
_BATCH_TICKS = 5000
_BATCH_CHARACTERS = 32 * 1024 * 1024  # of the ticks' payloads
_BATCH_BYTES = 2 * 1024 * 1024  # of the schedules' payloads, as they are compressed
_s = schedules.c


TICKS = executions.alias("ticks")
_prefix = sa.case((_s.declared, inline(tick_key("", True))), else_=inline(tick_key("", False)))
_is_its = TICKS.c.dedupe_key == _prefix + _s.name
ITS_OPEN_TICKS = sa.select(TICKS.c.id).where(_is_its, is_open_tick(TICKS)).correlate(schedules)
_may_overlap = sa.select(ONE).where(
    tasks.c.name == _s.task, tasks.c.concurrency.is_distinct_from(ONE)
)
# A task that is unknown may turn out to allow one run. A timer's ticks wait in their line instead.
_is_serial = unindexed(_s.entity.is_(None)) & ~found(_may_overlap.correlate(schedules))
AWAITS_A_RUN = _is_serial & found(ITS_OPEN_TICKS)

_any_worker_fires = ~_s.declared & ~AWAITS_A_RUN
_coming = sa.select(_s.name).where(_any_worker_fires).order_by(_s.next_at)
_due = _coming.where(_s.next_at <= NOW)
NEXT_TICK = _coming.with_only_columns(_s.next_at).where(_s.blocked_reason.is_(None)).limit(ONE)
BLOCKED_SCHEDULES = _due.where(_s.blocked_reason.is_not(None))
# These lock strongly enough to delete a timer that has had its one tick.
_free = _due.where(_s.blocked_reason.is_(None)).with_for_update(skip_locked=True)
_NEXT_DUE = _free.limit(inline(BATCH))
_LOCK = sa.select(_s.name).where(ARE_NAMED, ~AWAITS_A_RUN).with_for_update(skip_locked=True)
RUNS = (
    *(_s.declared, _s.task, _s.queue, _s.given_queue, _s.group, _s.priority, _s.meta),
    *(_s.entity, _s.entity_id, _s.timer, _s.payload_lenient),
)
"""What `invocation` needs of a schedule, beside its name and payload."""


def _read() -> Query:
    other = schedules.alias("other").c
    size = sa.func.coalesce(sa.func.pg_column_size(_s.payload), ZERO)
    fits = size_before(size, _s.next_at, _s.name) < inline(_BATCH_BYTES)
    siblings = sa.select(sa.func.min(sa.case((other.blocked_reason.is_(None), other.next_at))))
    siblings = siblings.where(other.entity == _s.entity, other.entity_id == _s.entity_id)
    is_outside = (other.name != _s.name) & ~among_names(other.name, "names")  # the first is quick
    # Once for each id, which may have thousands of timers, and hundreds of them in this batch.
    is_first = sa.func.row_number().over(partition_by=(_s.entity, _s.entity_id)) == ONE
    siblings_next = sa.case((is_first, siblings.where(is_outside).scalar_subquery()))
    return (
        STORED.add_columns(*RUNS, _s.paused, _is_serial.label("is_serial"), NOW.label("now"))
        .add_columns(fits.label("fits"), sa.case((fits, as_text(_s.payload))).label("payload"))
        .add_columns(siblings_next.label("siblings_next"))
        .where(ARE_NAMED, ~AWAITS_A_RUN)
        .order_by(_s.next_at, _s.name)
    )


_READ = _read()
_moves = batch(name_=sa.Text, through=Timestamp, next_at=Timestamp, run=sa.Uuid)
_ADVANCE = (
    sa.update(schedules)
    .where(looked_up(_s.name, _moves.c.name_), _s.declared == parameter("declared", sa.Boolean))
    .values(fired_through=_moves.c.through, next_at=_moves.c.next_at, blocked_reason=sa.null())
    .values(last_run_id=sa.func.coalesce(_moves.c.run, _s.last_run_id))
)
_REMOVE = sa.delete(schedules).where(ARE_NAMED)
_BLOCK = (
    sa.update(schedules)
    .where(ARE_NAMED, _s.name.in_(skip_locked(sa.select(_s.name).where(ARE_NAMED)).correlate(None)))
    .values(blocked_reason=parameter("reason"))
)


class Timing(NamedTuple):
    """A timetable, and when it took effect."""

    timetable: Timetable
    defined_at: datetime


@dataclass
class _Firing:
    """What one schedule is about to do."""

    row: Row
    timetable: Timetable
    through: datetime
    next_at: datetime
    ticks: list[datetime] = field(default_factory=list)

    def stop_at(self, horizon: datetime) -> None:
        if later := [tick for tick in self.ticks if tick > horizon]:
            del self.ticks[-len(later) :]
            self.through = self.ticks[-1] if self.ticks else self.row.fired_through
            self.next_at = later[0]


def due_schedules(conn: sa.Connection) -> list[str]:
    """A batch of those that any worker fires."""
    return list(conn.scalars(_NEXT_DUE))


def blocked_schedules(conn: sa.Connection) -> list[str]:
    return list(conn.scalars(BLOCKED_SCHEDULES))


def block(conn: sa.Connection, name: str, declared: bool, reason: str) -> None:
    conn.execute(_BLOCK, named([name], declared) | {"p_reason": reason})


def fire_schedules(conn: sa.Connection, names: Sequence[str]) -> int:
    """Fire these of the schedules that any worker fires. Returns how many got further."""
    rows = _lock(conn, names, False)
    firings = _plan(rows, {row.name: Timing(stored_timetable(row), row.defined_at) for row in rows})
    _keep_each_entity_in_order(firings)
    _carry_out(conn, firings, False)
    return sum(bool(each.ticks) or each.next_at != each.row.next_at for each in firings)


def fire_declared(conn: sa.Connection, timings: Mapping[str, Timing]) -> dict[str, datetime]:
    """Fire these tasks by the caller's timetables. Returns the next tick of those that were free.

    During a deploy two timetables may be live. They share `fired_through`, so no tick runs twice.
    """
    firings = _plan(_lock(conn, list(timings), True), timings)
    # One that had nothing due is left alone, as the other timetable may own its `next_at`.
    _carry_out(conn, [each for each in firings if each.through >= each.row.now or each.ticks], True)
    return {each.row.name: each.next_at for each in firings}


def _lock(conn: sa.Connection, names: Sequence[str], declared: bool) -> Sequence[Row]:
    held = conn.scalars(_LOCK, named(names, declared)).all()
    # A new statement, to see the run that another worker fired just before we got the lock.
    return conn.execute(_READ, named(held, declared)).all() if held else []


def _plan(rows: Sequence[Row], timings: Mapping[str, Timing]) -> list[_Firing]:
    firings, ticks_left, characters_left = [], _BATCH_TICKS, _BATCH_CHARACTERS
    for row in rows:
        timetable, defined_at = timings[row.name]
        through, size = max(row.fired_through, defined_at), len(row.payload or " ")
        ticks: list[datetime] = []
        if row.paused and not row.entity:  # release 0.2.0 offers to pause a timer
            through = max(through, row.now)
        elif row.fits and timetable.next_after(through) <= row.now:
            most = 1 if row.is_serial else min(_TICKS_OF_ONE, ticks_left, characters_left // size)
            ticks, through = timetable.due(through, row.now, max(most, 1))
            ticks_left -= len(ticks)
            characters_left -= len(ticks) * size
        firings.append(_Firing(row, timetable, through, timetable.next_after(through), ticks))
    return firings


def _keep_each_entity_in_order(firings: Sequence[_Firing]) -> None:
    """After downtime, "the trial ends" must still join the line before the renewals that it stops.

    So no timer passes a tick that another of its entity has yet to fire.
    """
    timers = [((it.row.entity, it.row.entity_id), it) for it in firings if it.row.entity]
    horizons: dict[tuple[str, str], datetime] = {}
    for entity, each in timers:
        own = min(each.next_at, each.row.siblings_next or NEVER)
        horizons[entity] = min(own, horizons.get(entity, NEVER))
    for entity, each in timers:
        each.stop_at(horizons[entity])


def _carry_out(conn: sa.Connection, firings: Sequence[_Firing], declared: bool) -> None:
    runs, last_runs = [], {}
    # In order of time, as calls that join a line together are ordered by their ids.
    for at, each in sorted(((at, it) for it in firings for at in it.ticks), key=lambda it: it[0]):
        row, timetable = each.row, each.timetable
        # A timer that a failover has lost is set again later, so its times would differ.
        number = timetable.number(at) if row.entity else int(at.timestamp())
        runs.append(run := invocation(row, at, row.key_seed, number))
        run["run_at"] += timetable.jitter * random.random()
        last_runs[row.name] = run["id"]
    insert_executions(conn, runs)
    if spent := [it.row.name for it in firings if it.row.entity and it.next_at == NEVER]:
        conn.execute(_REMOVE, named(spent, declared))
    moves = [
        {"name_": it.row.name, "through": it.through, "next_at": it.next_at}
        | {"run": last_runs.get(it.row.name)}
        for it in firings
    ]
    if len(moves) > len(spent):
        conn.execute(_ADVANCE, packed(moves) | {"p_declared": declared})


def invocation(row: Row, at: datetime, seed: UUID, number: int) -> dict[str, Any]:
    """The run for one tick, as `insert_executions` takes it."""
    key = tick_key(row.name, row.declared)
    run = {
        "id": new_id(),
        "task": row.task,
        "payload": row.payload,
        "payload_lenient": row.payload_lenient if row.payload else None,
        "checked": row.queue is not None,  # its caller had the task, and so validated it
        "queue": row.given_queue or row.queue,
        "queue_given": row.given_queue is not None,
        "group": row.group,
        "priority": row.priority,
        "meta": row.meta,
        "run_at": at,
        "dedupe_key": key,
        "origin": {"scheduled_for": at},
        "key_seed": derived(seed, key, number, row.task, payload=row.payload),
    }
    if not row.entity:
        return run
    run["origin"]["timer"] = row.timer
    return run | {"entity": row.entity, "entity_id": row.entity_id, "in_line": True}
