"""Starting the children of a `ctx.map` as earlier ones end, with no run of their parent."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from pydantic_core import to_json

from durable.models import Status
from durable.services.executions.insert import chunks, insert_executions
from durable.sql.expressions import (
    ONE,
    ZERO,
    Executor,
    Query,
    among,
    as_json,
    batch,
    inline,
    insert_from,
    looked_up,
    materialized,
    packed,
    packed_ids,
    parameter,
    unindexed,
)
from durable.sql.tables import executions, map_items, subscriptions

MAP_WAIT = "/results"  # ends the key of the wait that follows a map's own step
_e, _m = executions.c, map_items.c


def items(
    parent: UUID, wait_key: str, concurrency: int, rows: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    shared = {"execution_id": parent, "wait_key": wait_key, "concurrency": concurrency}
    return [
        shared | {"rest": len(rows) - n, "child_id": row["id"], "payload": to_json(row).decode()}
        for n, row in enumerate(rows)
    ]


def _take_next() -> Query:
    """A wait's count is of the children that are open, plus those that have not been started."""
    is_waiting = _e.status.in_(
        [inline(Status.WAITING), inline(Status.RUNNING)]
    ) & _e.stop_status.is_(None)
    is_waiting &= _e.paused_at.is_(None)
    parents = sa.select(_e.id, _e.step_key, _e.awaiting).where(
        among(_e.id), unindexed(is_waiting), _e.awaiting > ZERO
    )
    p = parents.offset(ZERO).subquery("parents")
    its = (
        sa.select(_m.execution_id, _m.wait_key, _m.rest, _m.concurrency)
        .where(_m.execution_id == p.c.id, _m.wait_key == p.c.step_key)
        .order_by(_m.rest.desc())
    )
    first = its.limit(ONE).lateral("first")
    room = first.c.concurrency - (p.c.awaiting - first.c.rest)
    fitting = its.limit(sa.func.greatest(room, ZERO)).lateral("fitting")
    due = sa.select(fitting).join_from(p, first, sa.true()).join(fitting, sa.true())
    d = materialized(due, "due").c
    taken = (
        sa.delete(map_items)
        .where(*(looked_up(_m[name], d[name]) for name in ("execution_id", "wait_key", "rest")))
        .returning(_m.execution_id, _m.wait_key, _m.child_id, _m.invocation)
        .cte("taken")
    ).c
    task = sa.func.json_extract_path_text(as_json(taken.invocation), inline("task"))
    subscribed = insert_from(
        subscriptions,
        ["execution_id", "key", "wait_key", "source_id", "task"],
        sa.select(
            taken.execution_id, taken.wait_key, taken.wait_key.label("same"), taken.child_id, task
        ),
    )
    return sa.select(taken.invocation).add_cte(subscribed.cte("subscribed"))


_new = batch(
    execution_id=sa.Uuid,
    wait_key=sa.Text,
    rest=sa.Integer,
    child_id=sa.Uuid,
    concurrency=sa.Integer,
    payload=sa.Text,
)
_INSERT = insert_from(map_items, _m, sa.select(_new))
_TAKE_NEXT = _take_next()
_UNSTARTED = sa.select(_m.child_id).where(
    _m.execution_id == parameter("id", sa.Uuid), _m.wait_key == parameter("key")
)


def insert_items(conn: Executor, rows: Sequence[Mapping[str, Any]]) -> None:
    for chunk in chunks(rows):
        conn.execute(_INSERT, packed(chunk))


def unstarted(conn: sa.Connection, parent: UUID, wait_key: str) -> set[UUID]:
    return set(conn.scalars(_UNSTARTED, {"p_id": parent, "p_key": wait_key}))


def count_unstarted(conn: sa.Connection, parent: UUID, wait_key: str) -> int:
    its = (_m.execution_id == parent) & (_m.wait_key == wait_key)
    return conn.scalar(sa.select(sa.func.max(_m.rest)).where(its)) or 0


def count_again(conn: sa.Connection, child: UUID) -> None:
    """A child that has been counted as ended is reopened. The caller holds its waiters' locks."""
    s = subscriptions.c
    was_told = (s.source_id == child) & s.status.is_not(None)
    has_more = sa.exists().where(_m.execution_id == _e.id, _m.wait_key == _e.step_key)
    conn.execute(
        sa.update(executions)
        .where(was_told, _e.id == s.execution_id, _e.step_key == s.wait_key)
        .where(_e.awaiting > ZERO, has_more)
        .values(awaiting=_e.awaiting + ONE)
    )


def start_next(conn: sa.Connection, parents: Collection[UUID]) -> None:
    """The caller holds the parents' locks, and their counts are up to date."""
    if parents and (due := conn.scalars(_TAKE_NEXT, packed_ids(parents)).all()):
        insert_executions(conn, [as_child(each) for each in due])


def as_child(invocation: str) -> dict[str, Any]:
    """The row of an item. Release 0.2.0 stored none with `queue_given`."""
    row: dict[str, Any] = json.loads(invocation)
    is_older = "checked" in row and "queue_given" not in row
    return row | {"has_dependents": True, "payload_lenient": is_older or None}
