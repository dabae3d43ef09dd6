"""The one statement that creates executions."""

from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB, Insert

from durable.models.execution import key_scope
from durable.sql.contention import PromptInsert
from durable.sql.expressions import (
    NOW,
    TRANSACTION_START,
    ZERO,
    Column,
    Executor,
    Query,
    Timestamp,
    as_json,
    batch,
    from_now,
    insert_from,
    packed,
)
from durable.sql.tables import executions, tasks

CHUNK = 5000
_CHUNK_CHARACTERS = 64 * 1024 * 1024  # well under the 1 GB limit on a parameter

new_rows = batch(
    id=sa.Uuid,
    task=sa.Text,
    queue=sa.Text,
    queue_given=sa.Boolean,  # False if `queue` is only the task's, as the caller's code has it
    payload=sa.Text,
    checked=sa.Boolean,
    payload_lenient=sa.Boolean,
    priority=sa.Integer,
    run_at=Timestamp,
    delay=sa.Double,
    group=sa.Text,
    meta=JSONB,
    origin=JSONB,
    dedupe_key=sa.Text,
    holds_key=sa.Boolean,
    key_seed=sa.Uuid,
    parent_id=sa.Uuid,
    role=sa.Text,
    after_id=sa.Uuid,
    has_dependents=sa.Boolean,
    deadline=Timestamp,
    lasts=sa.Double,  # seconds until its deadline
    entity=sa.Text,
    entity_id=sa.Text,
    in_line=sa.Boolean,  # it must wait for its entity's turn
)


def invoked_values(after_id: Column) -> dict[str, Column]:
    """What an invocation decides; a supersede or a debounce writes these over a holder's."""
    new = new_rows.c
    registered_queue = sa.select(tasks.c.queue).where(tasks.c.name == new.task).scalar_subquery()
    is_queue_given = new.queue.is_not(None) & new.queue_given
    parent = executions.alias("parent").c
    its_parents_turn = sa.select(parent.turn_key).where(parent.id == new.parent_id)
    run_at = sa.func.coalesce(new.run_at, from_now(new.delay), NOW)
    return {
        # The workers' queue prevails, as the caller may be a release ahead of them or behind.
        "queue": sa.case(
            (~is_queue_given, sa.func.coalesce(registered_queue, new.queue)), else_=new.queue
        ),
        "queue_given": is_queue_given,
        "payload": as_json(new.payload),
        "payload_checked": new.checked.is_(True),
        "priority": sa.func.coalesce(new.priority, ZERO),
        "run_at": run_at,
        "ready": (run_at <= NOW) & after_id.is_(None) & new.in_line.is_(None),
        "line_at": sa.case((new.in_line, sa.func.greatest(run_at, NOW))),
        "deadline": sa.func.coalesce(new.deadline, from_now(new.lasts)),
        "group": new.group,
        "turn_key": sa.case(
            (new.group.is_not(None), sa.func.hashtextextended(new.group, ZERO)),
            (new.parent_id.is_not(None), its_parents_turn.scalar_subquery()),
        ),
        "meta": new.meta,
        "key_seed": new.key_seed,
    }


_COPIED = ("id", "task", "origin", "dedupe_key", "holds_key", "parent_id", "role", "after_id")
_VALUES = {
    **{name: new_rows.c[name] for name in (*_COPIED, "entity", "entity_id", "payload_lenient")},
    **invoked_values(new_rows.c.after_id),
    "has_dependents": new_rows.c.has_dependents.is_(True),
    "created_at": NOW,
    "events_since": TRANSACTION_START,
}
_ROWS = sa.select(*_VALUES.values())


def _insert(rows: Query) -> Insert:
    return insert_from(executions, _VALUES, rows)


def _added_if_key_is_free(rows: Query) -> Query:
    added = _insert(rows).on_conflict_do_nothing(
        index_elements=["dedupe_key", "task", key_scope(sa.column("entity_id")), "holds_key"],
        index_where=executions.c.dedupe_key.is_not(None),
    )
    return sa.select(added.returning(executions.c.id).cte("added"))


_INSERT = _insert(_ROWS)
_INSERT_IF_KEY_IS_FREE = PromptInsert("the dedupe_key", _ROWS, _added_if_key_is_free)


def chunks(
    rows: Sequence[Mapping[str, Any]], value: str = "payload"
) -> list[Sequence[Mapping[str, Any]]]:
    largest = max((len(row[value] or " ") for row in rows), default=1)
    size = min(CHUNK, _CHUNK_CHARACTERS // largest + 1)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def insert_executions(conn: Executor, rows: Sequence[Mapping[str, Any]]) -> None:
    for chunk in chunks(rows):
        conn.execute(_INSERT, packed(chunk))


def insert_if_key_is_free(conn: Executor, rows: Sequence[Mapping[str, Any]]) -> set[UUID]:
    """The ids of those that were inserted. Raises Busy."""
    return {
        inserted
        for chunk in chunks(rows)
        for inserted in _INSERT_IF_KEY_IS_FREE.run(conn, packed(chunk))
    }
