"""Adding subscriptions. The caller holds the subscriber's lock, and has updated its row."""

from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB, Insert

from durable.models.execution import KEPT
from durable.sql.expressions import (
    ONE,
    Executor,
    Query,
    Timestamp,
    as_json,
    batch,
    found,
    inline,
    insert_from,
    lateral,
    looked_up,
    materialized,
    outcome_of,
    packed,
    skip_locked,
)
from durable.sql.tables import executions, subscriptions


def child_row(execution_id: UUID, key: str, child: dict[str, Any]) -> dict[str, Any]:
    """A subscription to a child that is inserted in the same transaction, with `has_dependents`."""
    wait = {"id": execution_id, "key": key, "wait_key": key}
    return wait | {"source_id": child["id"], "task": child["task"]}


def _insert() -> Insert:
    new = batch(
        "subscribed",
        id=sa.Uuid,
        key=sa.Text,
        source_id=sa.Uuid,
        wait_key=sa.Text,
        task=sa.Text,
        event=sa.Text,
        match=sa.Text,
        tags=JSONB,
        shape=sa.Text,
        since=Timestamp,
    ).c
    invoked_at = sa.select(executions.c.events_since).where(executions.c.id == new.id)
    since = sa.func.coalesce(new.since, invoked_at.scalar_subquery())
    copied = ("key", "source_id", "wait_key", "task", "event", "tags", "shape")
    values = {
        **{name: new[name] for name in copied},
        "execution_id": new.id,
        "match": as_json(new.match),
        "since": sa.case((new.event.is_not(None), since)),
        "armed_at": sa.case(
            (new.event.is_not(None) & new.wait_key.is_not(None), sa.func.transaction_timestamp())
        ),
    }
    return insert_from(subscriptions, values, sa.select(*values.values()))


def _await_results() -> Query:
    wanted = batch(n=sa.Integer, id=sa.Uuid, key=sa.Text, source_id=sa.Uuid)
    target = executions.alias("target")
    state = sa.select(target.c.task, target.c.status, target.c.ended_at)
    state = state.add_columns(outcome_of(target).label("outcome"))
    held = lateral(skip_locked(state.where(target.c.id == wanted.c.source_id)), "held")
    s = subscriptions.c
    was_removed = held.c.task.is_(None) & (s.key == inline(KEPT))
    kept = lateral(
        sa.select(*(s[column.name] for column in held.c)).where(
            s.execution_id == wanted.c.id, s.source_id == wanted.c.source_id, was_removed
        ),
        "kept",
    )
    either = (sa.func.coalesce(each, kept.c[each.name]).label(each.name) for each in held.c)
    targets = sa.select(wanted, *either).outerjoin_from(wanted, held, sa.true())
    t = materialized(targets.outerjoin(kept, sa.true()), "targets").c
    is_locked, has_ended = t.task.is_not(None), t.ended_at.is_not(None)
    # Always written, even if set already: that is what an ending with an older snapshot sees.
    has_dependents = (
        sa.update(executions)
        .where(looked_up(executions.c.id, t.source_id), is_locked, ~has_ended)
        .values(has_dependents=sa.true())
    )
    values = {
        **{name: t[name] for name in ("key", "source_id", "task", "ended_at")},
        "execution_id": t.id,
        "wait_key": t.key,
        "status": sa.case((has_ended, t.status)),
        "outcome": sa.case((has_ended, t.outcome)),
    }
    subscribed = insert_from(subscriptions, values, sa.select(*values.values()).where(is_locked))
    return (
        sa.select(t.n, t.source_id, found(sa.select(ONE).where(target.c.id == t.source_id)))
        .where(~is_locked)
        .add_cte(has_dependents.cte("has_dependents"), subscribed.cte("subscribed"))
    )


_new = _insert()
_INSERT, _AWAIT_RESULTS = _new.on_conflict_do_nothing(), _await_results()
ARM = _new.on_conflict_do_update(
    subscriptions.primary_key, set_={name: _new.excluded[name] for name in ("wait_key", "armed_at")}
)
"""Has matching events wake a wait. It takes `Interest.row`s with a `wait_key`, as "subscribed"."""


def insert_subscriptions(conn: Executor, rows: Sequence[Mapping[str, Any]]) -> None:
    conn.execute(_INSERT, packed(rows, "subscribed"))


def await_results(
    conn: sa.Connection, wanted: Sequence[dict[str, Any]]
) -> tuple[set[int], dict[int, UUID]]:
    """Subscribe to every target that is free, copying the outcome of one that has ended.

    Returns the members `n` that have a busy target, and those that have an unknown one.
    """
    missed = conn.execute(_AWAIT_RESULTS, packed(wanted)).all()
    busy = {n for n, _, exists in missed if exists}
    return busy, {n: target for n, target, exists in missed if not exists}
