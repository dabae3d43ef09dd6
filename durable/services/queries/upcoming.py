"""What is stored for runs that are yet to come, beyond the open executions' own histories."""

import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any
from uuid import UUID, uuid4

import sqlalchemy as sa

from durable.models import STARTS_CHILDREN, Status, StepKind, StepStatus
from durable.services.executions.maps import as_child
from durable.services.queries.histories import Recording
from durable.services.runs.claim import Turn
from durable.services.scans import Begin, in_batches, pages
from durable.sql.expressions import ONE, Row, among, packed_ids, unindexed
from durable.sql.routing import KEPT_QUEUE
from durable.sql.tables import entities, executions, map_items, schedules, subscriptions

_GATHERS = (StepKind.WAIT_FOR_ALL, StepKind.AS_COMPLETED)
_e, _m, _n, _s, _w = executions.c, map_items.c, entities.c, schedules.c, subscriptions.c


def _unstarted(stands_for: UUID, task: str, payload: str | None, **rest: Any) -> Recording:
    blank = Recording(stands_for, task, payload, False, None, None, 0, None, {}, set())
    return blank._replace(payload_lenient=None)._replace(**rest)


def compensations(of: Recording) -> Iterator[Recording]:
    """Those that would start if it failed now. Each bears its id."""
    for key, step in of.steps.items():
        if step.compensate and step.status == StepStatus.COMPLETED:
            payload, origin = None if step.result == "null" else step.result, {"compensates": key}
            yield _unstarted(
                of.id, step.compensate, payload, payload_checked=True, origin=origin, turn=of.turn
            )


def mapped_children(begin: Begin) -> Iterator[list[tuple[Recording, str | None]]]:
    """Those that maps have yet to start, each with its parent's id, and any queue it was given."""

    def child(row: Row) -> tuple[Recording, str | None]:
        new = as_child(row.text)
        turn = Turn(new["entity"], new["entity_id"], None) if "entity" in new else None
        recording = _unstarted(
            *(row.execution_id, new["task"], new["payload"]),
            payload_checked=new.get("checked", False),
            payload_lenient=new["payload_lenient"],
            turn=turn,
            sender="stored" if "checked" in new or row.payload_lenient else "parent",
        )
        return recording, new["queue"] if new.get("queue_given") else None

    is_open = (_e.id == _m.execution_id) & unindexed(_e.ended_at.is_(None))
    items = sa.select(_m.execution_id, _e.payload_lenient).join_from(map_items, executions, is_open)
    for rows in pages(begin, items, list(map_items.primary_key), _m.invocation):
        yield [child(row) for row in rows]


def ticks(begin: Begin) -> Iterator[list[tuple[Recording, Row]]]:
    """The next run of each timer, and of each schedule that was made at run time, with its row."""

    def tick(row: Row) -> tuple[Recording, Row]:
        is_checked = row.queue is not None  # its caller had the task
        sender = "stored" if is_checked or row.payload_lenient else "caller"
        turn = Turn(row.entity, row.entity_id, None) if row.entity else None
        # Not its seed, which the schedules of release 0.2.0 share.
        return _unstarted(
            uuid4(), row.task, row.text, payload_checked=is_checked, sender=sender, turn=turn
        )._replace(payload_lenient=row.payload_lenient), row

    made = sa.select(_s.name, _s.task, _s.queue, _s.given_queue, _s.payload_lenient)
    made = made.add_columns(_s.entity, _s.entity_id, _s.timer)
    for rows in pages(begin, made.where(~_s.declared), [_s.name], _s.payload):
        yield [tick(row) for row in rows]


def unread_results(begin: Begin, readers: Sequence[Recording]) -> Iterator[tuple[UUID, Row]]:
    """The id of a reader, and the `id`, `task` and `text` of a result that it may yet wait for."""
    parents = {child: each.id for each in readers for child in _unread_children(each)}
    told = sa.select(_w.execution_id, _w.source_id.label("id"), _w.task).where(
        among(_w.execution_id), _w.status == Status.COMPLETED
    )
    told = told.params(packed_ids(each.id for each in readers))
    for rows in pages(begin, told, list(subscriptions.primary_key), _w.outcome):
        for row in rows:
            parents.pop(row.id, None)
            yield row.execution_id, row
    ended = sa.select(_e.id, _e.task).where(among(_e.id), _e.status == Status.COMPLETED)
    for children in in_batches(parents):
        for rows in pages(begin, ended.params(packed_ids(children)), [_e.id], _e.result):
            yield from ((parents[row.id], row) for row in rows)


def _unread_children(parent: Recording) -> Iterator[UUID]:
    started: set[str] = set()
    read: set[str] = set()
    for step in parent.steps.values():
        if step.status != StepStatus.COMPLETED:
            continue
        if step.kind in STARTS_CHILDREN:
            started.update(child for child, _ in json.loads(step.result))
        elif step.kind in _GATHERS:
            read.update(json.loads(step.result) or ())
        elif step.detail and "execution" in step.detail:
            read.add(step.detail["execution"])
    return map(UUID, started - read)


def kept_queues(conn: sa.Connection, ids: Collection[UUID]) -> dict[UUID, str]:
    """For those of these executions that would not follow their task to another queue."""
    theirs = sa.select(_e.id, KEPT_QUEUE).where(among(_e.id), KEPT_QUEUE.is_not(None))
    return {row[0]: row[1] for row in conn.execute(theirs, packed_ids(ids))}


def states(begin: Begin, entity: str) -> Iterator[Row]:
    """The `id`, `version` and `text` of each."""
    its = sa.select(_n.id, _n.version).where(_n.name == entity)
    for rows in pages(begin, its, [_n.id], _n.state):
        yield from rows


def stored_entities(conn: sa.Connection) -> Iterator[Row]:
    """The `name` of each entity that has states, with the `id` and `version` of its first."""
    first = sa.select(_n.name, _n.id, _n.version).order_by(_n.name, _n.id).limit(ONE)
    row = conn.execute(first).first()
    while row:
        yield row
        row = conn.execute(first.where(_n.name > row.name)).first()


def count_states(conn: sa.Connection, entity: str) -> int:
    return conn.execute(sa.select(sa.func.count()).where(_n.name == entity)).scalar_one()
