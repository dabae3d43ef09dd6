"""Emitting an event. It only inserts, so it locks no execution; workers deliver it later."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from durable.errors import ExecutionEnded, ExecutionNotFound
from durable.models import Cause, Status
from durable.services.events import terms
from durable.services.executions.insert import chunks
from durable.services.executions.options import new_id
from durable.sql.contention import Busy, PromptInsert, retry_while_busy, try_once
from durable.sql.expressions import (
    NOW,
    Executor,
    Query,
    Sharing,
    as_json,
    batch,
    insert_from,
    packed,
    parameter,
)
from durable.sql.tables import events, executions
from durable.sql.transaction import SessionLike, joined
from durable.values import matching, names
from durable.values.codec import MESSAGE
from durable.values.names import ExecutionRef

_v, _e = events.c, executions.c


_new = batch(
    id=sa.Uuid,
    name=sa.Text,
    payload=sa.Text,
    size=sa.Integer,
    tags=JSONB,
    recipient_id=sa.Uuid,
    dedupe_key=sa.Text,
    meta=JSONB,
    origin=JSONB,
)
_VALUES = {**_new.c, "payload": as_json(_new.c.payload), "emitted_at": NOW}
_ROWS = sa.select(*_VALUES.values())


def _added(rows: Query, *, if_key_is_free: bool = True) -> Query:
    new = insert_from(events, _VALUES, rows)
    if if_key_is_free:
        new = new.on_conflict_do_nothing()
    added = new.returning(_v.id, _v.name, _v.tags, _v.recipient_id, _v.emitted_at).cte("added")
    return sa.select(added.c.id).add_cte(terms.listing(added).cte("listed"))


_INSERT = _added(_ROWS, if_key_is_free=False)
_INSERT_IF_KEY_IS_FREE = PromptInsert("the event's dedupe_key", _ROWS, _added)
_keyed = sa.select(_v.id).filter_by(name=parameter("name"), dedupe_key=parameter("key"))
_BROADCAST_HOLDER = _keyed.where(_v.recipient_id.is_(None))
_ADDRESSED_HOLDER = _keyed.where(_v.recipient_id == parameter("id", sa.Uuid))
_RECIPIENT = sa.select(_e.status, _e.ended_at, _e.stop_cause).filter_by(id=parameter("id", sa.Uuid))


def emit(
    session: SessionLike,
    name: str,
    payload: Any = None,
    *,
    to: ExecutionRef | None = None,
    dedupe_key: str | None = None,
    meta: Mapping[str, Any] | None = None,
) -> UUID:
    """Add an event to the session's transaction, and return its id (or the key's holder's)."""
    event = new_event(name, payload, to, dedupe_key, meta)
    with joined(session) as conn:
        return publish(conn, event)


def new_event(
    name: str,
    payload: Any,
    to: ExecutionRef | None,
    dedupe_key: str | None,
    meta: Mapping[str, Any] | None,
) -> dict[str, Any]:
    name = names.name(name, "an event's name")
    text = MESSAGE.store(payload, f'the payload of event "{name}"').text
    return {
        "id": new_id(),
        "name": name,
        "payload": text,
        "size": len(text),
        "tags": matching.tags_of(name, text),
        "recipient_id": None if to is None else names.execution_id(to),
        "dedupe_key": names.optional_name(dedupe_key, "dedupe_key"),
        "meta": names.meta(meta),
    }


def publish(conn: sa.Connection, event: dict[str, Any]) -> UUID:
    """For a caller, who is told if the recipient can never read it."""
    if event["recipient_id"] and (refusal := _refusal(conn, event["recipient_id"])):
        if event["dedupe_key"] is not None and (holder := _holder(conn, event)):
            return holder
        raise refusal
    if event["dedupe_key"] is None:
        return try_publish(conn, event)
    if inserted := try_once(conn, lambda: _INSERT_IF_KEY_IS_FREE.run(conn, packed([event]))):
        return inserted[0]
    return _holder(conn, event) or retry_while_busy(conn, lambda: try_publish(conn, event))


def publish_at_once(pool: Sharing, event: dict[str, Any]) -> UUID | None:
    """The usual cases, which need no transaction. None means that nothing has been done."""
    own_id: UUID = event["id"]
    if event["recipient_id"] and _refusal(pool, event["recipient_id"]):
        return None
    if event["dedupe_key"] is None:
        pool.together(insert_events, [event])
        return own_id
    with suppress(Busy):
        if _INSERT_IF_KEY_IS_FREE.run(pool, packed([event])):
            return own_id
    return _holder(pool, event)


def _refusal(conn: Executor, recipient_id: UUID) -> Exception | None:
    """One that failed or was cancelled may be retried, and would then read the event."""
    if not (found := conn.execute(_RECIPIENT, {"p_id": recipient_id}).all()):
        return ExecutionNotFound(recipient_id)
    [(status, ended_at, cause)] = found
    if status == Status.COMPLETED or (ended_at and cause in (Cause.SUPERSEDE, Cause.REPLACED)):
        return ExecutionEnded(recipient_id, Status(status))
    return None


def try_publish(conn: sa.Connection, event: dict[str, Any]) -> UUID:
    """Raises Busy."""
    holder: UUID | None = event["id"]
    if event["dedupe_key"] is None:
        insert_events(conn, [event])
    # Read before inserting: ON CONFLICT would wait for a worker that is delivering the holder.
    elif not (holder := _holder(conn, event)):
        holder = next(iter(_INSERT_IF_KEY_IS_FREE.run(conn, packed([event]))), None)
    if holder is None:
        raise Busy("the event's dedupe_key")
    return holder


def insert_events(conn: Executor, unkeyed: Sequence[Mapping[str, Any]]) -> None:
    for chunk in chunks(unkeyed):
        conn.execute(_INSERT, packed(chunk))


def _holder(conn: Executor, event: dict[str, Any]) -> UUID | None:
    key = {"p_name": event["name"], "p_key": event["dedupe_key"], "p_id": event["recipient_id"]}
    query = _ADDRESSED_HOLDER if event["recipient_id"] else _BROADCAST_HOLDER
    return next((holder for (holder,) in conn.execute(query, key).all()), None)
