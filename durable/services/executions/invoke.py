"""Invoking tasks, with deduplication, supersede, debounce and throttle."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, Unpack
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from durable.models import Cause, Role, Status
from durable.models.execution import key_scope
from durable.services.executions import calls, chains
from durable.services.executions.finish import Ending, end_or_raise
from durable.services.executions.insert import (
    chunks,
    insert_executions,
    insert_if_key_is_free,
    invoked_values,
    new_rows,
)
from durable.services.executions.lock import lock_one
from durable.services.executions.options import (
    Invoked,
    InvokeOptions,
    Request,
    requests,
    task_and_items,
)
from durable.sql.contention import Busy, retry_while_busy, try_once, without_waiting
from durable.sql.expressions import (
    NOW,
    Executor,
    Query,
    Sharing,
    Timestamp,
    batch,
    inline,
    lateral,
    looked_up,
    packed,
    parameter,
    unindexed,
)
from durable.sql.tables import executions, throttles
from durable.sql.transaction import SessionLike, joined
from durable.tasks import OMITTED, BoundTask, TaskRef, unbound
from durable.values.failures import Failure

SUPERSEDED = "superseded by reinvoke"


def invoke(
    session: SessionLike,
    task: TaskRef | BoundTask[Any],
    payload: Any = OMITTED,
    *,
    arguments: Mapping[str, Any] | None = None,
    **options: Unpack[InvokeOptions],
) -> Invoked:
    """Add an execution to the session's transaction. It takes the options of `Durable.invoke`."""
    task, payload = unbound(task, payload, arguments)
    return invoke_many(session, task, [payload], **options)[0]


def invoke_many(
    session: SessionLike,
    task: TaskRef | Iterable[Any],
    payloads: Iterable[Any] = OMITTED,
    **options: Unpack[InvokeOptions],
) -> list[Invoked]:
    """Add one execution for each payload, or `Invocation`, to the session's transaction."""
    checked = requests(*task_and_items(task, payloads), options)
    with joined(session) as conn:
        if name := calls.called_by_name(checked):
            calls.require_task(conn, name)
        return submit(conn, checked)


def submit(conn: sa.Connection, wanted: Sequence[Request]) -> list[Invoked]:
    if all(request.is_plain for request in wanted):
        return create(conn, wanted)
    if _has_one_key(wanted):
        inserted = try_once(conn, lambda: insert_if_key_is_free(conn, [wanted[0].row]))
        if inserted:
            return [Invoked(inserted.pop(), True)]
        if held := _held(conn, wanted[0]):
            return held
    return retry_while_busy(conn, lambda: try_submit(conn, wanted))


def submit_at_once(pool: Sharing, wanted: Sequence[Request]) -> list[Invoked] | None:
    """The usual cases, which need no transaction. None means that nothing has been done."""
    rows = [request.row for request in wanted]
    if all(request.is_plain for request in wanted):
        if len(chunks(rows)) > 1:
            return None
        pool.together(insert_executions, rows)
        return [Invoked(row["id"], True) for row in rows]
    if not _has_one_key(wanted):
        return None
    with suppress(Busy):
        if rows[0]["id"] in pool.together(insert_if_key_is_free, rows):
            return [Invoked(rows[0]["id"], True)]
    return _held(pool, wanted[0]) or None


def _held(conn: Executor, request: Request) -> list[Invoked]:
    return [Invoked(holder, False) for holder in _find_holders(conn, [_key(request)]).values()]


def _has_one_key(wanted: Sequence[Request]) -> bool:
    """A handler's call goes the long way, where the key's holder may turn out to be itself."""
    return len(wanted) == 1 and _way(wanted[0]) is _deduplicate and not wanted[0].invokers


def try_submit(conn: sa.Connection, wanted: Sequence[Request]) -> list[Invoked]:
    """Raises Busy."""
    invoked: list[Invoked] = []
    for way, run in groupby(wanted, _way):
        invoked += way(conn, list(run))
    for request, each in zip(wanted, invoked, strict=True):
        if request.invokers and not each.created:
            chains.refuse_a_dead_end(conn, request, each.id)
    return invoked


def _way(request: Request) -> Any:
    if request.is_plain:
        return create
    if request.throttle is not None:
        return _throttle
    return _replace if request.supersede or request.debounce else _deduplicate


def create(conn: Executor, wanted: Sequence[Request]) -> list[Invoked]:
    insert_executions(conn, [request.row for request in wanted])
    return [Invoked(request.row["id"], True) for request in wanted]


def _holders() -> Query:
    keys = batch(task=sa.Text, dedupe_key=sa.Text, scope=sa.Text)
    holder = lateral(
        sa.select(executions.c.id).where(
            executions.c.dedupe_key == keys.c.dedupe_key,
            executions.c.task == keys.c.task,
            key_scope(executions.c.entity_id) == keys.c.scope,
            executions.c.holds_key,
        )
    )
    return sa.select(keys, holder.c.id).join_from(keys, holder, sa.true())


_HOLDERS = _holders()
Key = tuple[str, str, str]  # a task, a dedupe key, and an entity's id or nothing


def _key(request: Request) -> Key:
    return request.row["task"], request.row.get("dedupe_key", ""), request.row.get("entity_id", "")


def _find_holders(conn: Executor, keys: Iterable[Key]) -> dict[Key, UUID]:
    asked = packed([{"task": task, "dedupe_key": key, "scope": scope} for task, key, scope in keys])
    rows = conn.execute(_HOLDERS, asked).all()
    return {(task, key, scope): holder for task, key, scope, holder in rows}


def _deduplicate(conn: sa.Connection, wanted: Sequence[Request]) -> list[Invoked]:
    first = {_key(request): request.row for request in reversed(wanted)}
    # Read before inserting: ON CONFLICT would wait for whoever has updated a holder.
    holders = _find_holders(conn, first)
    if missing := sorted(first.keys() - holders.keys()):
        inserted = insert_if_key_is_free(conn, [first[key] for key in missing])
        holders |= {key: first[key]["id"] for key in missing if first[key]["id"] in inserted}
        if beaten := first.keys() - holders.keys():
            holders |= _find_holders(conn, beaten)
        if len(holders) < len(first):
            raise Busy("the dedupe_key")
    return [Invoked(holders[_key(r)], holders[_key(r)] == r.row["id"]) for r in wanted]


_this = executions.c.id == parameter("id", sa.Uuid)
_OVERWRITE = sa.update(executions).where(looked_up(executions.c.id, new_rows.c.id))
_OVERWRITE = _OVERWRITE.values(invoked_values(executions.c.after_id))
_RELEASE_KEY = sa.update(executions).where(_this).values(holds_key=sa.null())
_NOTE_REPLACEMENT = sa.update(executions).where(_this).values(stop_cause=inline(Cause.REPLACED))
_MARK_DEPENDENTS = sa.update(executions).where(_this).values(has_dependents=sa.true())
_PREDECESSOR = sa.select(executions.c.ended_at, executions.c.after_id).where(_this)
_LAST_COMPENSATION = (
    sa.select(executions.c.id)
    .where(
        executions.c.parent_id == parameter("id", sa.Uuid),
        executions.c.role == inline(Role.COMPENSATION),
        unindexed(executions.c.ended_at.is_(None)),
    )
    .order_by(executions.c.origin["order"].as_integer().desc())
)


def _replace(conn: sa.Connection, wanted: Sequence[Request]) -> list[Invoked]:
    return [_replace_one(conn, request) for request in wanted]


def _replace_one(conn: sa.Connection, request: Request) -> Invoked:
    [invoked] = _deduplicate(conn, [request])
    if invoked.created:
        return invoked
    holder = lock_one(conn, invoked.id)
    if holder is None or not holder.holds_key:  # a rival replaced it after our read
        raise Busy("the dedupe_key")
    has_its_turn = holder.entity is not None and holder.line_at is None
    if holder.status == Status.PENDING and not holder.runs and not has_its_turn:
        # It is other work now, so it must not get the keys that a copy of the old work has used.
        seed = request.row.get("key_seed", request.row["id"])
        conn.execute(_OVERWRITE, packed([request.row | {"id": holder.id, "key_seed": seed}]))
        return invoked
    conn.execute(_RELEASE_KEY, {"p_id": holder.id})
    row = request.row
    if chains.is_next_turn(conn, request, holder.id):  # it passes its key on, and goes on
        if "key_seed" in row:  # this commits with a step, so a retry would not pass it on again
            chains.note_passing(conn, holder.id)
    elif request.supersede:
        ending = Ending(
            holder.id, Status.FAILED, failure=Failure(SUPERSEDED), cause=Cause.SUPERSEDE
        )
        if not end_or_raise(conn, [ending])[0]:
            conn.execute(_NOTE_REPLACEMENT, {"p_id": holder.id})
        if "entity" not in row:  # a line keeps that order anyway
            row = row | {"after_id": _hold_what_is_still_stopping(conn, holder.id)}
    insert_executions(conn, [row])
    return Invoked(row["id"], True)


def _hold_what_is_still_stopping(conn: sa.Connection, holder: UUID) -> UUID | None:
    """The last execution that must end before the holder's successor starts, made to tell it."""
    candidate: UUID | None = holder
    while candidate and (row := conn.execute(_PREDECESSOR, {"p_id": candidate}).first()):
        last = conn.scalar(_LAST_COMPENSATION, {"p_id": candidate}) if row.ended_at else candidate
        if last:
            locked = lock_one(conn, last)
            if locked is None or locked.ended_at:
                raise Busy(f"execution {last}")
            conn.execute(_MARK_DEPENDENTS, {"p_id": last})
            return last
        candidate = row.after_id  # it was cancelled while it waited for its own predecessor
    return None


_throttle_key = {"task": parameter("task"), "key": parameter("key")}
_CURRENT_PERIOD = sa.select(
    sa.select(throttles.c.execution_id)
    .filter_by(**_throttle_key)
    .where(unindexed(throttles.c.until > NOW))
    .scalar_subquery(),
    NOW,
)
_period = insert(throttles).values(
    **_throttle_key, execution_id=parameter("id", sa.Uuid), until=parameter("until", Timestamp)
)
_OPEN_PERIOD = _period.on_conflict_do_update(
    index_elements=["task", "key"],
    set_={name: _period.excluded[name] for name in ("execution_id", "until")},
    where=throttles.c.until <= parameter("now", Timestamp),
).returning(throttles.c.execution_id)


def _throttle(conn: sa.Connection, wanted: Sequence[Request]) -> list[Invoked]:
    return [_throttle_one(conn, request) for request in wanted]


def _throttle_one(conn: sa.Connection, request: Request) -> Invoked:
    task, dedupe_key, entity_id = _key(request)
    scoped = f"{len(entity_id)} {entity_id} {dedupe_key}" if entity_id else dedupe_key
    key = {"p_task": task, "p_key": scoped}
    first, now = conn.execute(_CURRENT_PERIOD, key).one()
    if first:
        return Invoked(first, False)
    assert request.throttle is not None
    period = {"p_id": request.row["id"], "p_now": now, "p_until": now + request.throttle}
    with without_waiting(conn, "the throttle"):
        if not conn.scalar(_OPEN_PERIOD, key | period):
            raise Busy("the throttle")
    return create(conn, [request])[0]
