"""Cron schedules: those made at run time, and those that tasks declare."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfoNotFoundError

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from durable.errors import InvalidValue, ScheduleNotFound
from durable.models import Status
from durable.services.executions.cancel import cancellation
from durable.services.executions.finish import end_or_raise
from durable.services.executions.insert import insert_executions
from durable.services.executions.lock import lock_one
from durable.services.executions.options import Invoked, new_id, store_payload
from durable.services.locks import remove_unlocked
from durable.services.retention import is_abandoned
from durable.sql import expressions
from durable.sql.contention import retry_while_busy, when_free, without_waiting
from durable.sql.expressions import (
    NOW,
    ONE,
    Column,
    Row,
    Timestamp,
    among_names,
    as_json,
    as_text,
    found,
    inline,
    parameter,
    skip_locked,
    unindexed,
)
from durable.sql.tables import executions, schedules, tasks
from durable.sql.transaction import SessionLike, joined
from durable.tasks import OMITTED, BoundTask, Declared, Task, TaskRef, standalone_name, unbound
from durable.values import names
from durable.values.calendar import CatchUp, Cron
from durable.values.seeds import derived

BATCH = 500
REMOVED = "it has been taken out of the code"
_BATCH_CHARACTERS = 32 * 1024 * 1024  # of the payloads of one schedule's ticks
_s, _e = schedules.c, executions.c


def schedule(
    session: SessionLike,
    name: str,
    task: TaskRef | BoundTask[Any],
    payload: Any = OMITTED,
    *,
    arguments: Mapping[str, Any] | None = None,
    cron: str,
    timezone: str = "UTC",
    catch_up: CatchUp = "latest",
) -> None:
    """Create or replace the schedule of this name. Repeating a call changes nothing."""
    name = names.name(name, "a schedule's name")
    task, payload = unbound(task, payload, arguments)
    parsed = Cron.parse(cron, timezone, catch_up)
    what = {
        "task": standalone_name(task, "a schedule"),
        "queue": task.queue if isinstance(task, Task) else None,
        "payload": as_json(sa.literal(store_payload(task, payload), sa.Text)),
        "payload_lenient": None,
    }
    with joined(session) as conn:
        when_free(conn, f'schedule "{name}"', lambda: _define(conn, name, False, parsed, what))


def unschedule(session: SessionLike, name: str) -> bool:
    """Remove a schedule, and cancel its executions that have not started. False if unknown."""
    name = names.name(name, "a schedule's name")
    unstarted = sa.select(_e.id).where(
        _is_open_tick(sa.literal(tick_key(name, False))),
        unindexed((_e.status == inline(Status.PENDING)) & (_e.runs == 0)),
    )

    def attempt() -> bool:
        with without_waiting(conn, f'schedule "{name}"'):
            removal = sa.delete(schedules).where(_s.name == name, ~_s.declared)
            if not conn.execute(removal).rowcount:
                return False
        held = [lock_one(conn, each) for each in conn.scalars(unstarted).all()]
        reason = "Cancelled: unscheduled"
        end_or_raise(conn, [cancellation(row.id, reason) for row in held if row and not row.runs])
        return True

    with joined(session) as conn:
        return retry_while_busy(conn, attempt)


def pause_schedule(session: SessionLike, name: TaskRef, *, declared: bool | None = None) -> None:
    """Skip its ticks until it is resumed. Raises ScheduleNotFound.

    A task stands for its own `cron=`. `declared` picks one of two schedules that share a name.
    """
    with joined(session) as conn:
        for row in _hold(conn, name, declared):
            conn.execute(_update(row).values(paused=True))


def resume_schedule(session: SessionLike, name: TaskRef, *, declared: bool | None = None) -> None:
    """Fire it again from its next tick on. Raises ScheduleNotFound."""
    with joined(session) as conn:
        for row in _hold(conn, name, declared):
            if row.paused:
                through, next_at = max(row.fired_through, row.now), row.next_at
                with suppress(ZoneInfoNotFoundError):  # then its workers alone know
                    next_at = Cron(row.cron, row.timezone, row.catch_up).next_after(through)
                conn.execute(
                    _update(row).values(paused=False, fired_through=through, next_at=next_at)
                )


def run_schedule(
    session: SessionLike,
    name: TaskRef,
    *,
    declared: bool | None = None,
    unless_since: datetime | None = None,
) -> Invoked:
    """Start a run now, even if it is paused. Its ticks stay as they are. Raises ScheduleNotFound.

    It gives the existing run instead if one is open and the task has `concurrency=1`, or if one
    was created after `unless_since`.
    """
    with joined(session) as conn:
        row, *others = _hold(conn, name, declared)
        if others:
            raise InvalidValue(
                f'"{row.name}" names both a task\'s cron and a schedule made at run time: '
                "invoke the task that you mean"
            )
        this = _named([row.name], row.declared)
        open_run = sa.select(ITS_OPEN_TICKS.limit(ONE).scalar_subquery()).where(
            _are_named, AWAITS_A_RUN
        )
        existing = conn.scalar(open_run, this)
        if unless_since and not existing:
            is_recent = (_e.id == row.last_run_id) & (_e.created_at > unless_since)
            existing = conn.scalar(sa.select(_e.id).where(is_recent))
        if existing:
            return Invoked(existing, False)
        [run] = _start(conn, row, conn.scalar(_PAYLOAD, this), [row.now], new_id())
        conn.execute(_update(row).values(last_run_id=run))
        return Invoked(run, True)


def _hold(conn: sa.Connection, ref: TaskRef, declared: bool | None) -> Sequence[Row]:
    """Lock the schedules of this name."""
    name = ref.name if isinstance(ref, Task) else names.name(ref, "a schedule's name")
    declared = True if isinstance(ref, Task) else declared
    its = sa.select(*(column for column in _s if column is not _s.payload), NOW.label("now"))
    its = its.where(_s.name == name, sa.true() if declared is None else _s.declared == declared)
    locking = its.with_for_update(key_share=True, of=schedules)
    if not (rows := when_free(conn, f'schedule "{name}"', lambda: conn.execute(locking).all())):
        raise ScheduleNotFound(
            f'there is no schedule "{name}". A task\'s cron is one once a worker has declared it'
        )
    return rows


def _update(row: Row) -> sa.Update:
    return sa.update(schedules).where(_s.name == row.name, _s.declared == row.declared)


def tick_key(name: str, declared: bool) -> str:
    """Finds a schedule's executions. None of them holds the key, so it deduplicates nothing."""
    return f"{'cron' if declared else 'schedule'}:{name}"


def _is_open_tick(key: Column, table: sa.FromClause = executions) -> sa.ColumnElement[bool]:
    t = table.c
    is_open = (t.dedupe_key == key) & t.holds_key.is_(None) & t.ended_at.is_(None)
    return sa.and_(is_open, t.origin.has_key(inline("scheduled_for")))


def _define(
    conn: sa.Connection, name: str, declared: bool, cron: Cron, what: Mapping[str, Any]
) -> datetime:
    """Returns when this cron line took effect."""
    now = expressions.now(conn)
    always = {**what, "catch_up": cron.catch_up, "seen_at": now, "blocked_reason": None}
    if_changed = {"cron": cron.line, "timezone": cron.timezone, "defined_at": now}
    if_changed["next_at"] = cron.next_after(now)
    new = insert(schedules).values(
        name=name, declared=declared, fired_through=now, **always, **if_changed
    )
    is_same = (_s.cron == cron.line) & (_s.timezone == cron.timezone)
    kept = {key: sa.case((is_same, _s[key]), else_=new.excluded[key]) for key in if_changed}
    upsert = new.on_conflict_do_update(schedules.primary_key, set_={**always, **kept})
    defined_at: datetime = conn.execute(upsert.returning(_s.defined_at)).scalar_one()
    return defined_at


def register_crons(conn: sa.Connection, declared: Declared) -> dict[str, "Line"]:
    """Returns the cron line of each task that has one."""
    return {
        name: Line(it.cron, _define(conn, name, True, it.cron, {"task": name, "queue": it.queue}))
        for name, it in sorted(declared.items())
        if it.cron
    }


def forget_abandoned(conn: sa.Connection, declared: Declared) -> None:
    conn.execute(remove_unlocked(schedules, _s.declared, is_abandoned(schedules, declared)))


TICKS = executions.alias("ticks")
_prefix = sa.case((_s.declared, inline(tick_key("", True))), else_=inline(tick_key("", False)))
ITS_OPEN_TICKS = (
    sa.select(TICKS.c.id).where(_is_open_tick(_prefix + _s.name, TICKS)).correlate(schedules)
)
_may_overlap = sa.select(ONE).where(
    tasks.c.name == _s.task, tasks.c.concurrency.is_distinct_from(ONE)
)
# Its runs must not overlap, and one has not ended. A task that is unknown may turn out so.
AWAITS_A_RUN = ~found(_may_overlap.correlate(schedules)) & found(ITS_OPEN_TICKS)
_is_due = ~_s.declared & (_s.next_at <= NOW) & ~AWAITS_A_RUN
_are_named = (_s.declared == parameter("declared", sa.Boolean)) & among_names(_s.name, "names")
DUE_SCHEDULES = sa.select(_s.name).where(_is_due, _s.blocked_reason.is_(None))
_NEXT_DUE = skip_locked(DUE_SCHEDULES.order_by(_s.next_at).limit(inline(BATCH)))
BLOCKED_SCHEDULES = sa.select(_s.name).where(_is_due, _s.blocked_reason.is_not(None))
_LOCK = skip_locked(sa.select(_s.name).where(_are_named, ~AWAITS_A_RUN))
_concurrency = sa.select(sa.func.coalesce(tasks.c.concurrency, inline(0))).where(
    tasks.c.name == _s.task
)
_READ = sa.select(
    *(_s.name, _s.declared, _s.task, _s.queue, _s.cron, _s.timezone, _s.catch_up, _s.key_seed),
    *(_s.defined_at, _s.fired_through, _s.paused, _s.payload.is_not(None).label("has_payload")),
    (sa.func.coalesce(_concurrency.scalar_subquery(), ONE) == ONE).label("is_serial"),
    NOW.label("now"),
).where(_are_named, ~AWAITS_A_RUN)
_PAYLOAD = sa.select(as_text(_s.payload)).where(_are_named)
_ADVANCE = (
    sa.update(schedules)
    .where(_are_named)
    .values(fired_through=parameter("through", Timestamp), next_at=parameter("next", Timestamp))
    .values(blocked_reason=sa.null())
    .values(last_run_id=sa.func.coalesce(parameter("run", sa.Uuid), _s.last_run_id))
)
_BLOCK = (
    sa.update(schedules)
    .where(
        _are_named, _s.name.in_(skip_locked(sa.select(_s.name).where(_are_named)).correlate(None))
    )
    .values(blocked_reason=parameter("reason"))
)


class Line(NamedTuple):
    """A cron line, and when it took effect."""

    cron: Cron
    defined_at: datetime


def due_schedules(conn: sa.Connection) -> list[str]:
    """A batch of those made at run time."""
    return list(conn.scalars(_NEXT_DUE))


def blocked_schedules(conn: sa.Connection) -> list[str]:
    return list(conn.scalars(BLOCKED_SCHEDULES))


def block(conn: sa.Connection, name: str, declared: bool, reason: str) -> None:
    conn.execute(_BLOCK, _named([name], declared) | {"p_reason": reason})


def fire_schedules(conn: sa.Connection, names: Collection[str]) -> int:
    """Fire these of the schedules made at run time. Returns how many were free to fire."""
    held = _lock(conn, names, False)
    for row in held:
        _fire(conn, row, Line(Cron(row.cron, row.timezone, row.catch_up), row.defined_at))
    return len(held)


def fire_crons(conn: sa.Connection, lines: Mapping[str, Line]) -> dict[str, datetime]:
    """Fire these tasks by the caller's own lines. Returns the next tick of those that were free.

    During a deploy two lines may be live. They share `fired_through`, so no tick runs twice.
    """
    return {row.name: _fire(conn, row, lines[row.name]) for row in _lock(conn, lines, True)}


def _named(names: Collection[str], declared: bool) -> dict[str, Any]:
    return {"p_names": list(names), "p_declared": declared}


def _lock(conn: sa.Connection, names: Collection[str], declared: bool) -> list[Row]:
    held = conn.scalars(_LOCK, _named(names, declared)).all()
    # A new statement, to see the run that another worker fired just before we got the lock.
    return list(conn.execute(_READ, _named(held, declared))) if held else []


def _fire(conn: sa.Connection, row: Row, line: Line) -> datetime:
    cron, this = line.cron, _named([row.name], row.declared)
    through = max(row.fired_through, line.defined_at)
    runs: list[UUID] = []
    if row.paused:
        through = max(through, row.now)
    elif cron.next_after(through) <= row.now:
        payload = conn.scalar(_PAYLOAD, this) if row.has_payload else None
        most = 1 if row.is_serial else min(BATCH, _BATCH_CHARACTERS // len(payload or " ") + 1)
        ticks, through = cron.due(through, row.now, most)
        runs = _start(conn, row, payload, ticks, row.key_seed)
    elif row.declared:  # another line may own `next_at`
        return cron.next_after(through)
    next_at = cron.next_after(through)
    last = runs[-1] if runs else None
    conn.execute(_ADVANCE, this | {"p_through": through, "p_next": next_at, "p_run": last})
    return next_at


def _start(
    conn: sa.Connection, row: Row, payload: str | None, ticks: Sequence[datetime], seed: UUID
) -> list[UUID]:
    shared = {"task": row.task, "queue": row.queue, "queue_given": False, "payload": payload}
    shared["checked"] = row.queue is not None  # its caller had the task, and so validated it
    shared["dedupe_key"] = key = tick_key(row.name, row.declared)
    runs: list[dict[str, Any]] = [
        shared
        | {"id": new_id(), "run_at": at, "origin": {"scheduled_for": at}}
        | {"key_seed": derived(seed, key, int(at.timestamp()), row.task, payload=payload)}
        for at in ticks
    ]
    insert_executions(conn, runs)
    return [each["id"] for each in runs]
