"""Delivering committed events: waking those who wait, and starting `on_event=` tasks."""

from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from durable.models import Status
from durable.services.inserting import insert_executions
from durable.services.invocations import new_id
from durable.services.locking import lock_ids
from durable.services.sql import (
    ONE,
    Query,
    Row,
    Timestamp,
    among,
    among_names,
    as_text,
    batch,
    each,
    events,
    executions,
    firings,
    inline,
    is_taken,
    lock_free,
    packed,
    packed_ids,
    parameter,
    stage,
    subscriptions,
    triggers,
    unindexed,
)
from durable.services.waking import count_down
from durable.tasks import Task
from durable.values.matching import fingerprint

BATCH = 200
_v, _s, _e = events.c, subscriptions.c, executions.c

# New events come first, so that those held up by a busy waiter cannot block them.
UNDELIVERED = sa.select(_v.id).where(~_v.delivered).order_by(_v.triggered, _v.id)
_LOCK_UNDELIVERED = lock_free(
    UNDELIVERED.add_columns(_v.name, _v.tags, _v.recipient_id, _v.emitted_at, _v.triggered)
).limit(inline(BATCH))


def _shapes() -> Query:
    """Which sets of fields are matched for each name, without reading every subscription."""
    named = batch(name=sa.Text)

    def first_shape(*conditions: Any) -> Any:
        return sa.select(_s.shape).where(*conditions).order_by(_s.shape).limit(ONE).lateral()

    first = first_shape(_s.event == named.c.name)
    shapes = sa.select(named.c.name, first).join_from(named, first, sa.true())
    walk = shapes.cte("shapes", recursive=True)
    later = first_shape(_s.event == walk.c.name, _s.shape > walk.c.shape)
    return sa.select(
        walk.union_all(sa.select(walk.c.name, later).join_from(walk, later, sa.true()))
    )


def _matches() -> Query:
    """Subscriptions whose owner could miss the event. Any other owner has a look still to come."""
    offered = batch(id=sa.Uuid, fingerprint=sa.Uuid, recipient_id=sa.Uuid, emitted_at=Timestamp)
    o = offered.c
    wanting = sa.select(_s.execution_id, _s.key, _s.source_id, _s.wait_key).correlate(offered)
    wanting = wanting.where(_s.since <= o.emitted_at, ~is_taken(_s.execution_id, o.id))
    is_source = _s.source_id == o.fingerprint
    match = sa.union_all(
        wanting.where(o.recipient_id.is_(None), is_source),
        wanting.where(_s.execution_id == o.recipient_id, unindexed(is_source)),
    ).lateral("match")
    is_waiting_here = (_e.status == inline(Status.WAITING)) & (_e.step_key == match.c.wait_key)
    owner = each(
        sa.select(ONE.label("found")).where(
            _e.id == match.c.execution_id, (_e.status == inline(Status.RUNNING)) | is_waiting_here
        )
    )
    return (
        sa.select(o.id.label("event_id"), match.c.execution_id, match.c.key, match.c.source_id)
        .join_from(offered, match, sa.true())
        .join(owner, sa.true())
    )


def _wake() -> sa.Update:
    matched = batch(execution_id=sa.Uuid, key=sa.Text, source_id=sa.Uuid)
    current = each(
        sa.select(_s.execution_id, _s.wait_key).where(
            _s.execution_id == matched.c.execution_id,
            _s.key == matched.c.key,
            unindexed(_s.source_id == matched.c.source_id),
        )
    )
    return count_down(sa.select(current).join_from(matched, current, sa.true()).subquery())


def _store_firings() -> sa.Insert:
    t = triggers.c
    fired = (
        sa.select(t.task, _v.id, sa.func.array_agg(t.fingerprint))
        .join_from(events, triggers, (t.event == _v.name) & _v.tags.contains(t.tags))
        .where(among(_v.id))
        .group_by(t.task, _v.id)
    )
    return insert(firings).from_select(["task", "event_id", "fingerprints"], fired)


_SHAPES, _MATCHES, _WAKE, _STORE_FIRINGS = _shapes(), _matches(), _wake(), _store_firings()
_MARK = (
    sa.update(events)
    .where(among(_v.id))
    .values(triggered=sa.true(), delivered=~among(_v.id, "held_up"))
)


def deliver(conn: sa.Connection) -> int:
    """Deliver a batch of events, and return how many got further."""
    pending = conn.execute(_LOCK_UNDELIVERED).all()
    if not pending:
        return 0
    matches = _find_matches(conn, pending)
    locked = lock_ids(conn, {match.execution_id for match in matches}) if matches else set()
    if locked:
        # A new statement, to see the wait that a look set up just before we got its lock.
        reached = [match._asdict() for match in matches if match.execution_id in locked]
        conn.execute(_WAKE, packed(reached))
    if broadcasts := [e.id for e in pending if not e.triggered and e.recipient_id is None]:
        conn.execute(_STORE_FIRINGS, packed_ids(broadcasts))
    held_up = {match.event_id for match in matches if match.execution_id not in locked}
    moved = [event.id for event in pending if event.id not in held_up or not event.triggered]
    if moved:
        conn.execute(_MARK, packed_ids(moved) | packed_ids(held_up, "held_up"))
    return len(moved)


def _find_matches(conn: sa.Connection, pending: Sequence[Row]) -> Sequence[Row]:
    names = [{"name": name} for name in {event.name for event in pending}]
    shapes = conn.execute(_SHAPES, packed(names)).all()
    offered = [
        {
            "id": event.id,
            "fingerprint": fingerprint(name, shape, event.tags),
            "recipient_id": event.recipient_id,
            "emitted_at": event.emitted_at,
        }
        for event in pending
        for name, shape in shapes
        if name == event.name
    ]
    return conn.execute(_MATCHES, packed(offered)).all() if offered else []


def _take_firings() -> Query:
    f = firings.c
    ours = sa.select(f.task, f.event_id).where(
        f.task == parameter("task"), parameter("fingerprint", sa.Uuid) == sa.any_(f.fingerprints)
    )
    free = stage(
        ours.order_by(f.event_id).limit(inline(BATCH)).with_for_update(skip_locked=True), "free"
    )
    taken = (
        sa.delete(firings)
        .where(f.task == free.c.task, f.event_id == free.c.event_id)
        .returning(f.event_id)
        .cte("taken")
    )
    event = each(sa.select(events).where(_v.id == taken.c.event_id))
    return sa.select(
        event.c.id, event.c.meta, event.c.origin, as_text(event.c.payload).label("payload")
    ).join_from(taken, event, sa.true())


_TAKE_FIRINGS = _take_firings()
FIRINGS_FOR_TASKS = sa.select(ONE).where(among_names(firings.c.task, "tasks"))


def start_triggered(conn: sa.Connection, tasks: Mapping[str, Task[Any, Any]]) -> int:
    """Turn a batch of firings into executions, for the triggers that these tasks declare."""
    rows = []
    for task in tasks.values():
        if task.trigger is None:
            continue
        ours: dict[str, str | UUID] = {
            "p_task": task.name,
            "p_fingerprint": task.trigger.fingerprint,
        }
        rows += [
            {
                "id": new_id(),
                "task": task.name,
                "queue": task.queue,
                "payload": None if event.payload == "null" else event.payload,
                "meta": event.meta,
                "origin": (event.origin or {}) | {"event": event.id},
            }
            for event in conn.execute(_TAKE_FIRINGS, ours)
        ]
    insert_executions(conn, rows)
    return len(rows)
