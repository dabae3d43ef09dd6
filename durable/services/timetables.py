"""A schedule's row, whether a caller, a task or an entity defines it, and the key of its ticks."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import uuid4

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from durable.models.schedule import NO_CRON
from durable.sql.expressions import (
    NOW,
    Query,
    Row,
    Timestamp,
    among_names,
    as_json,
    batch,
    inline,
    insert_from,
    interval,
    packed,
    parameter,
)
from durable.sql.tables import schedules
from durable.values.calendar import Timetable, just_before

_s = schedules.c


class Definition(NamedTuple):
    name: str
    timetable: Timetable
    runs: Mapping[str, Any]  # the columns that say what each tick invokes, and how
    declared: bool = False


ARE_NAMED = (_s.declared == parameter("declared", sa.Boolean)) & among_names(_s.name, "names")
STORED: Query = sa.select(
    *(_s.name, _s.key_seed, _s.defined_at, _s.fired_through, _s.next_at),
    *(_s.cron, _s.every, _s.start, _s.counted_from, _s.timezone, _s.catch_up, _s.jitter),
)
"""What `keeps_its_ticks` and `row_for` need of a schedule as it stands."""
_HOLD = STORED.where(ARE_NAMED).order_by(_s.name).with_for_update(key_share=True)

_rows = batch(
    **dict.fromkeys(("name", "task", "queue", "given_queue", "group", "payload"), sa.Text),
    **dict.fromkeys(("entity", "entity_id", "timer"), sa.Text),
    **dict.fromkeys(("cron", "every", "timezone", "catch_up"), sa.Text),
    **dict.fromkeys(("start", "counted_from", "defined_at", "fired_through", "next_at"), Timestamp),
    declared=sa.Boolean,
    priority=sa.Integer,
    meta=JSONB,
    jitter=sa.Double,
    key_seed=sa.Uuid,
)
_VALUES: dict[str, Any] = {
    **_rows.c,
    "cron": sa.func.coalesce(_rows.c.cron, inline(NO_CRON)),
    "payload": as_json(_rows.c.payload),
    "jitter": interval(_rows.c.jitter),
    "seen_at": NOW,
}
_new = insert_from(schedules, _VALUES, sa.select(*_VALUES.values()))
_ADD = _new.on_conflict_do_nothing()
_replaced = {*_VALUES, "blocked_reason", "payload_lenient"} - {"name", "declared"}
_STORE = _new.on_conflict_do_update(
    schedules.primary_key, set_={name: _new.excluded[name] for name in sorted(_replaced)}
)


def tick_key(name: str, declared: bool) -> str:
    """Finds a schedule's executions. None of them holds the key, so it deduplicates nothing."""
    return f"{'cron' if declared else 'schedule'}:{name}"


def is_open_tick(table: sa.FromClause) -> sa.ColumnElement[bool]:
    t = table.c
    is_open = t.holds_key.is_(None) & t.ended_at.is_(None)
    return sa.and_(is_open, t.origin.has_key(inline("scheduled_for")))


def named(names: Sequence[str], declared: bool) -> dict[str, Any]:
    return {"p_names": list(names), "p_declared": declared}


def run_columns(invocation: Mapping[str, Any]) -> dict[str, Any]:
    """What a schedule keeps of a checked invocation."""
    copied = ("task", "payload", "group", "priority", "meta", "entity", "entity_id")
    return {name: invocation.get(name) for name in copied} | {
        "queue": invocation.get("queue") if invocation.get("checked") else None,
        "given_queue": invocation["queue"] if invocation.get("queue_given") else None,
    }


def keeps_its_ticks(new: Definition, old: Row) -> bool:
    """Left out, `start` and a period's zone stay as they were. A task's code leaves out nothing."""
    timetable = new.timetable
    is_same = timetable.rule == {"cron": old.cron, "every": old.every}
    has_its_start = timetable.start == old.start or not (timetable.start or new.declared)
    keeps_any_zone = timetable.takes_any_zone and not new.declared
    return is_same and has_its_start and (keeps_any_zone or timetable.timezone == old.timezone)


def row_for(new: Definition, old: Row | None, now: datetime) -> dict[str, Any]:
    timetable = new.timetable
    row = {"name": new.name, "declared": new.declared, **new.runs, **timetable.rule}
    row |= {"timezone": timetable.timezone, "catch_up": timetable.catch_up}
    row["jitter"] = timetable.jitter.total_seconds() or None
    row["key_seed"] = old.key_seed if old else uuid4()
    if old and keeps_its_ticks(new, old):
        kept = ("start", "timezone", "counted_from", "defined_at", "fired_through", "next_at")
        return row | {name: getattr(old, name) for name in kept}
    # In a deploy, two releases store a task's period in turns, and all workers of one must agree.
    counted_from = old.counted_from if old and new.declared else None
    counted_from = counted_from or (now if timetable.rule["every"] else None)
    since = now
    if timetable.start and not (old and timetable.start <= old.fired_through):
        since = min(just_before(timetable.start), now)
    return row | {
        "start": timetable.start,
        "counted_from": counted_from,
        "defined_at": since,
        "fired_through": old.fired_through if old else since,
        "next_at": timetable.counting_from(counted_from).next_after(since),
    }


def store(conn: sa.Connection, rows: Sequence[Mapping[str, Any]]) -> None:
    """The caller holds the locks of those that exist."""
    conn.execute(_STORE, packed(rows))


def define(
    conn: sa.Connection, wanted: Sequence[Definition], now: datetime
) -> list[dict[str, Any]]:
    """Create or replace schedules of one kind, and return their rows. It waits for their locks."""
    conn.execute(_ADD, packed([row_for(each, None, now) for each in wanted]))
    held = conn.execute(_HOLD, named([each.name for each in wanted], wanted[0].declared))
    old = {row.name: row for row in held}
    store(conn, rows := [row_for(each, old.get(each.name), now) for each in wanted])
    return rows
