"""Making, removing, pausing and running schedules, and storing those that tasks declare."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Unpack
from zoneinfo import ZoneInfoNotFoundError

import sqlalchemy as sa

from durable.errors import ConfigurationError, InvalidValue, ScheduleNotFound
from durable.models import Status
from durable.services.executions.cancel import cancellation
from durable.services.executions.finish import end_or_raise
from durable.services.executions.insert import insert_executions
from durable.services.executions.lock import lock_one
from durable.services.executions.options import Invoked, new_id, requests
from durable.services.locks import remove_unlocked
from durable.services.retention import is_abandoned
from durable.services.schedules.firing import (
    AWAITS_A_RUN,
    ITS_OPEN_TICKS,
    RUNS,
    Timing,
    invocation,
)
from durable.services.timetables import (
    ARE_NAMED,
    STORED,
    Definition,
    define,
    is_open_tick,
    named,
    run_columns,
    tick_key,
)
from durable.sql import expressions
from durable.sql.contention import retry_while_busy, when_free, without_waiting
from durable.sql.expressions import NOW, ONE, Row, as_text, inline, unindexed
from durable.sql.tables import executions, schedules
from durable.sql.transaction import SessionLike, joined
from durable.tasks import OMITTED, BoundTask, Declared, Task, TaskRef, standalone_name, unbound
from durable.values import names
from durable.values.timetables import TimetableOptions, stored_timetable, timetable

REMOVED = "it has been taken out of the code"
_s, _e = schedules.c, executions.c


class ScheduleOptions(TimetableOptions, total=False):
    timezone: str
    queue: str | None
    group: str | None
    meta: Mapping[str, Any] | None
    priority: int


def schedule(
    session: SessionLike,
    name: str,
    task: TaskRef | BoundTask[Any],
    payload: Any = OMITTED,
    *,
    arguments: Mapping[str, Any] | None = None,
    **options: Unpack[ScheduleOptions],
) -> None:
    """Create or replace the schedule of this name. Repeating a call changes nothing."""
    name = names.name(name, "a schedule's name")
    if unknown := options.keys() - (known := ScheduleOptions.__annotations__).keys():
        raise ConfigurationError(f"{min(unknown)}= is no option here: use {', '.join(known)}")
    if options.get("cron") is None and options.get("every") is None:
        raise ConfigurationError(f'schedule "{name}" needs every= or cron=, like every="1h"')
    task, payload = unbound(task, payload, arguments)
    standalone_name(task, "a schedule")
    of_runs: Any = {key: options.get(key) for key in ("queue", "group", "meta", "priority")}
    [request] = requests(task, [payload], of_runs)
    wanted = [Definition(name, timetable(options), run_columns(request.row))]
    with joined(session) as conn:
        when_free(conn, f'schedule "{name}"', lambda: define(conn, wanted, expressions.now(conn)))


def unschedule(session: SessionLike, name: str) -> bool:
    """Remove a schedule, and cancel its executions that have not started. False if unknown."""
    name = names.name(name, "a schedule's name")
    unstarted = sa.select(_e.id).where(
        _e.dedupe_key == tick_key(name, False),
        is_open_tick(executions),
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

    A task stands for its own schedule. `declared` picks one of two schedules that share a name.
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
                    next_at = stored_timetable(row).next_after(through)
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
                f'"{row.name}" names both a task\'s own schedule and one made at run time: '
                "invoke the task that you mean"
            )
        this = named([row.name], row.declared)
        open_run = sa.select(ITS_OPEN_TICKS.limit(ONE).scalar_subquery()).where(
            ARE_NAMED, AWAITS_A_RUN
        )
        existing = conn.scalar(open_run, this)
        if unless_since and not existing:
            is_recent = (_e.id == row.last_run_id) & (_e.created_at > unless_since)
            existing = conn.scalar(sa.select(_e.id).where(is_recent))
        if existing:
            return Invoked(existing, False)
        whole = sa.select(_s.name, *RUNS, as_text(_s.payload).label("payload")).where(ARE_NAMED)
        run = invocation(conn.execute(whole, this).one(), row.now, new_id(), 0)
        insert_executions(conn, [run])
        conn.execute(_update(row).values(last_run_id=run["id"]))
        return Invoked(run["id"], True)


def _hold(conn: sa.Connection, ref: TaskRef, declared: bool | None) -> Sequence[Row]:
    """Lock the schedules of this name."""
    name = ref.name if isinstance(ref, Task) else names.name(ref, "a schedule's name")
    declared = True if isinstance(ref, Task) else declared
    its = STORED.add_columns(_s.declared, _s.paused, _s.last_run_id, NOW.label("now"))
    its = its.where(_s.name == name, sa.true() if declared is None else _s.declared == declared)
    locking = its.with_for_update(key_share=True, of=schedules)
    if not (rows := when_free(conn, f'schedule "{name}"', lambda: conn.execute(locking).all())):
        raise ScheduleNotFound(
            f'there is no schedule "{name}". A task\'s own exists once a worker has declared it'
        )
    return rows


def _update(row: Row) -> sa.Update:
    return sa.update(schedules).where(_s.name == row.name, _s.declared == row.declared)


def register_declared(conn: sa.Connection, declared: Declared, now: datetime) -> dict[str, Timing]:
    """Returns the timing of each task that has a schedule of its own."""
    wanted = [
        Definition(name, it.timetable, {"task": name, "queue": it.queue}, declared=True)
        for name, it in sorted(declared.items())
        if it.timetable
    ]
    return {
        each.name: Timing(each.timetable.counting_from(row["counted_from"]), row["defined_at"])
        for each, row in zip(wanted, define(conn, wanted, now) if wanted else (), strict=True)
    }


def forget_abandoned(conn: sa.Connection, declared: Declared) -> None:
    is_a_tasks = _s.declared & _s.entity.is_(None)  # by an index that leaves out the timers
    conn.execute(remove_unlocked(schedules, is_a_tasks, is_abandoned(schedules, declared)))
