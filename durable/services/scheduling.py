"""Cron schedules: those made at run time, and those that tasks declare."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from durable.models import Status
from durable.services import sql
from durable.services.cancelling import cancellation
from durable.services.contention import patiently, without_waiting
from durable.services.ending import end_or_raise
from durable.services.inserting import insert_executions
from durable.services.invocations import new_id, store_payload
from durable.services.joining import SessionLike, joined
from durable.services.locking import lock_one
from durable.services.registering import Declared, is_abandoned
from durable.services.sql import (
    NOW,
    Row,
    among_names,
    as_json,
    as_text,
    executions,
    inline,
    lock_free,
    schedules,
    unindexed,
)
from durable.tasks import OMITTED, Task, TaskRef, task_name
from durable.values import names
from durable.values.calendar import CatchUp, Cron

BATCH = 500
_s = schedules.c


def schedule(
    session: SessionLike,
    name: str,
    task: TaskRef,
    payload: Any = OMITTED,
    *,
    cron: str,
    timezone: str = "UTC",
    catch_up: CatchUp = "latest",
) -> None:
    """Create or replace the schedule of this name. Repeating a call changes nothing."""
    name = names.name(name, "a schedule's name")
    parsed = Cron.parse(cron, timezone, catch_up)
    what = {
        "task": task_name(task),
        "queue": task.queue if isinstance(task, Task) else None,
        "payload": as_json(sa.literal(store_payload(task, payload), sa.Text)),
    }

    def attempt() -> None:
        with without_waiting(conn, f'schedule "{name}"'):
            _define(conn, name, False, parsed, what)

    with joined(session) as conn:
        patiently(conn, attempt)


def unschedule(session: SessionLike, name: str) -> bool:
    """Remove a schedule, and cancel its executions that have not started. False if unknown."""
    name = names.name(name, "a schedule's name")
    e = executions.c
    unstarted = sa.select(e.id).where(
        e.dedupe_key == _tick_key(name, False),
        e.holds_key.is_(None),
        unindexed((e.status == inline(Status.PENDING)) & (e.runs == 0)),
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
        return patiently(conn, attempt)


def _tick_key(name: str, declared: bool) -> str:
    """Finds a schedule's executions. None of them holds the key, so it deduplicates nothing."""
    return f"{'cron' if declared else 'schedule'}:{name}"


def _define(
    conn: sa.Connection, name: str, declared: bool, cron: Cron, what: Mapping[str, Any]
) -> datetime:
    """Returns when this cron line took effect."""
    now = sql.now(conn)
    always = {**what, "catch_up": cron.catch_up, "seen_at": now}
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


def register_crons(conn: sa.Connection, declared: Declared) -> dict[str, datetime]:
    """Returns, for each task with a `cron=`, when its line took effect."""
    defined = {
        name: _define(conn, name, True, task.cron, {"task": name, "queue": task.queue})
        for name, task in sorted(declared.items())
        if task.cron
    }
    abandoned = sa.select(_s.name).where(_s.declared, is_abandoned(schedules, declared))
    is_free = _s.name.in_(abandoned.with_for_update(skip_locked=True))
    conn.execute(sa.delete(schedules).where(_s.declared, is_free))
    return defined


_ALL = sa.select(
    *(_s.name, _s.declared, _s.task, _s.queue, _s.cron, _s.timezone, _s.catch_up),
    *(_s.defined_at, _s.fired_through, as_text(_s.payload).label("payload"), NOW.label("now")),
)
_is_due = ~_s.declared & (_s.next_at <= NOW)
DUE_SCHEDULES = sa.select(_s.name).where(_is_due)
_LOCK_DUE = lock_free(_ALL.where(_is_due).order_by(_s.next_at).limit(inline(BATCH)))
_LOCK_DECLARED = lock_free(_ALL.where(_s.declared, among_names(_s.name, "names")))


def fire_schedules(conn: sa.Connection) -> int:
    """Fire a batch of the schedules made at run time. Returns how many were due."""
    due = conn.execute(_LOCK_DUE).all()
    for row in due:
        _fire(conn, row, Cron(row.cron, row.timezone, row.catch_up), row.defined_at)
    return len(due)


def fire_crons(
    conn: sa.Connection, crons: Mapping[str, tuple[Cron, datetime]]
) -> dict[str, datetime]:
    """Fire these tasks by the caller's own cron lines, and return each one's next tick.

    During a deploy two lines may be live. They share `fired_through`, so no tick runs twice.
    """
    held = conn.execute(_LOCK_DECLARED, {"p_names": list(crons)}).all()
    return {row.name: _fire(conn, row, *crons[row.name]) for row in held}


def _fire(conn: sa.Connection, row: Row, cron: Cron, defined_at: datetime) -> datetime:
    after = max(row.fired_through, defined_at)
    if (next_at := cron.next_after(after)) > row.now:
        return next_at
    ticks, through = cron.due(after, row.now, BATCH)
    shared = {"task": row.task, "queue": row.queue, "payload": row.payload}
    shared["dedupe_key"] = _tick_key(row.name, row.declared)
    insert_executions(
        conn,
        [{**shared, "id": new_id(), "run_at": at, "origin": {"scheduled_for": at}} for at in ticks],
    )
    next_at = cron.next_after(through)
    this = (_s.name == row.name) & (_s.declared == row.declared)
    conn.execute(sa.update(schedules).where(this).values(fired_through=through, next_at=next_at))
    return next_at
