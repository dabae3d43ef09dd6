"""Starting `on_event=` tasks. A firing holds an event for a worker that declares its trigger."""

import random
from collections.abc import Mapping
from typing import Any, cast
from uuid import UUID

import sqlalchemy as sa

from durable.services.executions.insert import insert_executions
from durable.services.executions.options import new_id
from durable.sql.expressions import (
    ONE,
    Query,
    Row,
    among,
    among_names,
    as_text,
    inline,
    insert_from,
    lateral,
    materialized,
    parameter,
    size_before,
)
from durable.sql.tables import events, firings, triggers
from durable.tasks import Task
from durable.values.seeds import derived

# In an event's `origin`: the step that it commits with, which lasts where its id may change.
EVENT_SOURCE = "source"
BATCH = 200
BATCH_CHARACTERS = 8 * 1024 * 1024  # a batch ends with the payload that reaches this
_v, _f, _t = events.c, firings.c, triggers.c

FIRINGS_FOR_TASKS = sa.select(ONE).where(among_names(_f.task, "tasks"))
STORE_FIRINGS = insert_from(
    firings,
    ["task", "event_id", "fingerprints"],
    sa.select(_t.task, _v.id, sa.func.array_agg(_t.fingerprint))
    .join_from(events, triggers, (_t.event == _v.name) & _v.tags.contains(_t.tags))
    .where(among(_v.id, "broadcasts"))
    .group_by(_t.task, _v.id),
)


def _take_firings() -> Query:
    size = sa.select(_v.size).where(_v.id == _f.event_id).scalar_subquery().label("size")
    ours = sa.select(_f.task, _f.event_id, size).where(
        _f.task == parameter("task"), parameter("fingerprint", sa.Uuid) == sa.any_(_f.fingerprints)
    )
    oldest = ours.order_by(_f.event_id).limit(inline(BATCH))
    free = materialized(oldest.with_for_update(skip_locked=True), "free").c
    before = size_before(free.size, free.event_id)
    queued = sa.select(free.task, free.event_id, before).subquery("queued").c
    taken = (
        sa.delete(firings)
        .where(_f.task == queued.task, _f.event_id == queued.event_id)
        .where(queued.before < parameter("room", sa.Integer))
        .returning(_f.event_id)
        .cte("taken")
    )
    event = lateral(sa.select(events).where(_v.id == taken.c.event_id))
    return sa.select(
        event.c.id,
        event.c.name,
        event.c.meta,
        event.c.origin,
        as_text(event.c.payload).label("payload"),
    ).join_from(taken, event, sa.true())


_TAKE_FIRINGS = _take_firings()


def start_triggered(conn: sa.Connection, tasks: Mapping[str, Task[Any, Any]]) -> int:
    """Turn a batch of firings into executions, for the triggers that these tasks declare."""
    rows: list[dict[str, Any]] = []
    room = BATCH_CHARACTERS
    declared = [(task, task.trigger) for task in tasks.values() if task.trigger]
    random.shuffle(declared)  # so that one task's backlog does not fill every batch
    for task, trigger in declared:
        if room <= 0 or len(rows) >= 5 * BATCH:
            break
        ours = {"p_task": task.name, "p_fingerprint": trigger.fingerprint, "p_room": room}
        for event in conn.execute(_TAKE_FIRINGS, ours):
            room -= len(event.payload or "")
            origin = (event.origin or {}) | {"event": event.id}
            seed = _seed_of(event, origin.pop(EVENT_SOURCE, None))
            rows.append(
                {
                    "id": new_id(),
                    "task": task.name,
                    "queue": task.queue,
                    "queue_given": False,
                    "payload": None if event.payload == "null" else event.payload,
                    "meta": event.meta,
                    "origin": origin,
                    "key_seed": derived(seed, task.name),
                }
            )
    insert_executions(conn, rows)
    return len(rows)


def _seed_of(event: Row, source: list[Any] | None) -> UUID:
    if source is None:
        return cast(UUID, event.id)
    return derived(UUID(source[0]), *source[1:], event.name, payload=event.payload)
