"""Telling a task's schedule or trigger that has left the code from one whose workers are down.

It is out of the code while no live worker has it, and a worker of the same app runs without it.
Nothing is owed for that time. For downtime, or while only other apps run, everything still is.
"""

from datetime import datetime
from typing import Any, cast
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from durable.models.schedule import Declaration
from durable.services.leases import is_live
from durable.services.locks import remove_unlocked
from durable.services.retention import is_abandoned
from durable.services.schedules.firing import block
from durable.services.schedules.steering import REMOVED
from durable.sql import expressions
from durable.sql.expressions import ONE, Row, found
from durable.sql.tables import events, firings, schedules
from durable.tasks import Declared, Task
from durable.values.calendar import GRACE

_CRON = "cron"  # a period too
_SIBLINGS = 20
declarations = cast(sa.Table, Declaration.__table__)
_d = declarations.c


def _declared_by(task: Task[Any, Any] | None) -> list[str]:
    cron = [_CRON] if task and task.timetable else []
    return cron + ([str(task.trigger.fingerprint)] if task and task.trigger else [])


def declare(conn: sa.Connection, lease_name: str, declared: Declared, *, is_starting: bool) -> None:
    """Record what this worker declares. Call it before the worker fires any of that."""
    sample = sorted(declared)[: _SIBLINGS + 1]
    ours = [(name, what) for name in sorted(declared) for what in _declared_by(declared[name])]
    if not ours:
        return
    rows = [
        {"task": name, "what": what, "siblings": [each for each in sample if each != name]}
        for name, what in ours
    ]
    new = insert(declarations).values(lease_name=lease_name, seen_at=expressions.now(conn))
    seen = {name: new.excluded[name] for name in ("siblings", "lease_name", "seen_at")}
    conn.execute(new.on_conflict_do_update(declarations.primary_key, set_=seen), rows)

    is_back = sa.tuple_(_d.task, _d.what).in_(ours) & _d.dropped_at.is_not(None)
    back = conn.execute(sa.select(declarations).where(is_back)).all()
    # A worker that has run all along was only cut off from the database.
    for row in back if is_starting else ():
        _cancel_debts(conn, declared[row.task], row)
    if back:
        conn.execute(sa.update(declarations).where(is_back).values(dropped_at=None))


def _cancel_debts(conn: sa.Connection, task: Task[Any, Any], dropped: Row) -> None:
    now = expressions.now(conn)
    just_now = now - GRACE  # so that the seam of a deploy loses nothing
    if dropped.what != _CRON:
        meanwhile = sa.select(ONE).where(
            events.c.id == firings.c.event_id,
            events.c.emitted_at.between(dropped.dropped_at, just_now),
        )
        only_its = (firings.c.task == task.name) & (firings.c.fingerprints == [UUID(dropped.what)])
        conn.execute(sa.delete(firings).where(only_its, found(meanwhile.correlate(firings))))
    elif task.timetable:
        its = schedules.c.declared & (schedules.c.name == task.name)
        counted_from = conn.scalar(sa.select(schedules.c.counted_from).where(its))
        timetable = task.timetable.counting_from(counted_from or dropped.dropped_at)
        if timetable.next_after(dropped.dropped_at) >= just_now:
            return
        afresh = {"fired_through": now, "next_at": timetable.next_after(now)}
        conn.execute(sa.update(schedules).where(its).values(afresh))


def note_dropped(conn: sa.Connection, declared: Declared, running_since: datetime) -> None:
    """Record what another release of this worker's code declared, and this one does not."""
    orphans = sa.select(declarations).where(_d.dropped_at.is_(None), ~is_live(_d.lease_name))
    for row in conn.execute(orphans.with_for_update(skip_locked=True)).all():
        shared = sum(name in declared for name in row.siblings)
        is_same_app = row.task in declared or 2 * shared > len(row.siblings)
        if is_same_app and row.what not in _declared_by(declared.get(row.task)):
            this = (_d.task == row.task) & (_d.what == row.what)
            since = max(running_since, row.seen_at)
            conn.execute(sa.update(declarations).where(this).values(dropped_at=since))
            if row.what == _CRON:
                block(conn, row.task, True, REMOVED)
    conn.execute(remove_unlocked(declarations, is_abandoned(declarations, declared)))
