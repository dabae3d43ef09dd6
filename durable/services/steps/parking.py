"""The usual wait for an event, made in large batches because no handler's thread waits for it.

A parked execution commits its subscription, and is then suspended and looked for in one commit.
When it is next claimed, its event is loaded with it. Any doubt is left to `evaluate_waits`.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models import Status, StepKind, StepStatus
from durable.services.events import consume
from durable.services.events.consume import Interest
from durable.services.events.terms import name_tag
from durable.services.executions.fence import Fence
from durable.services.steps.save import Attachment, NewStep, StepWrite, StoredStep
from durable.services.steps.subscribe import insert_subscriptions
from durable.services.steps.wait import Wait
from durable.sql.expressions import (
    ONE,
    Executor,
    Query,
    Timestamp,
    batch,
    found,
    inline,
    lateral,
    looked_up,
    materialized,
    packed,
)
from durable.sql.tables import executions, steps, subscriptions

_s = subscriptions.c


class LoadedEvent(NamedTuple):
    """The event that would decide a wait, if its handler still asks for the same."""

    key: str
    source_id: UUID
    event_id: UUID
    payload: str

    def decide(self, waiting: StoredStep, branch: str) -> StoredStep:
        detail = (waiting.detail or {}) | {"event": str(self.event_id), "branch": branch}
        return waiting._replace(status=StepStatus.COMPLETED, result=self.payload, detail=detail)


def opening(wait: Wait, interest: Interest) -> StepWrite:
    armed = interest.row(wait.id) | {"wait_key": wait.key}
    return wait.opening()._replace(attached=[Attachment(insert_subscriptions, [armed])])


def acceptance(fence: Fence, decided: StoredStep, event: LoadedEvent) -> StepWrite:
    step: NewStep = {
        "key": event.key,
        "position": decided.position,
        "kind": decided.kind,
        "result": decided.result,
        "detail": decided.detail,
    }
    if decided.deadline:
        step["deadline"] = decided.deadline
    taken = {"id": fence.id, "event_id": event.event_id, "key": event.key}
    return StepWrite(fence, step, [Attachment(_take, [taken])])


def _subscribed(wait: sa.FromClause) -> sa.FromClause:
    its_step = (steps.c.execution_id == _s.execution_id) & (steps.c.key == _s.key)
    deadline = sa.select(steps.c.deadline).where(its_step).correlate(subscriptions)
    tags = sa.func.nullif(_s.tags, inline("{}"), type_=_s.tags.type)
    return lateral(
        sa.select(_s.execution_id.label("id"), _s.source_id, _s.event, _s.since, _s.armed_at)
        .add_columns(tags.label("tags"), sa.func.coalesce(tags, name_tag(_s.event)).label("sought"))
        .add_columns(deadline.scalar_subquery().label("deadline"))
        .where(_s.execution_id == wait.c.id, _s.key == wait.c.key)
        .correlate(wait),
        "wanted",
    )


def _wake() -> sa.Update:
    parked = batch(id=sa.Uuid, key=sa.Text, due_at=Timestamp)
    wanted = _subscribed(parked)
    first = consume.first_candidate(wanted)
    is_quiet = found(
        sa.select(ONE)
        .join_from(wanted, first, sa.true())
        .where(wanted.c.armed_at.is_not(None), first.c.event_id.is_(None))
        .correlate(parked)
    )
    due = materialized(sa.select(parked).where(~is_quiet), "due").c
    return (
        sa.update(executions)
        .where(looked_up(executions.c.id, due.id))
        .values(status=inline(Status.PENDING), ready=sa.true(), run_at=due.due_at)
        .values(awaiting=sa.null())
    )


def _first_events() -> Query:
    waits = batch(id=sa.Uuid, key=sa.Text)
    wanted = _subscribed(waits)
    first = consume.first_candidate(wanted)
    return (
        sa.select(waits, wanted.c.source_id, first)
        .join_from(waits, wanted, sa.true())
        .join(first, first.c.payload.is_not(None))
    )


def _taking() -> sa.Delete:
    t = materialized(sa.select(batch(id=sa.Uuid, event_id=sa.Uuid, key=sa.Text)), "taken")
    return (
        sa.delete(subscriptions)
        .where(looked_up(_s.execution_id, t.c.id), _s.key == t.c.key)
        .add_cte(consume.take(sa.select(t)).cte("receipted"))
    )


_WAKE, _FIRST_EVENTS, _TAKE = _wake(), _first_events(), _taking()


def wake_if_come(conn: Executor, parked: Sequence[tuple[UUID, str, datetime]]) -> None:
    """For those that this transaction has suspended, each with its key and its place in the queue.

    An event that commits after this look is delivered after it, and so finds the subscription.
    """
    if parked:
        rows = [{"id": id_, "key": key, "due_at": due_at} for id_, key, due_at in parked]
        conn.execute(_WAKE, packed(rows))


def load_events(
    conn: Executor, claimed: Mapping[UUID, Mapping[str, StoredStep]]
) -> dict[UUID, LoadedEvent]:
    """Each stays good until the run decides another wait, as nobody else can take its events."""
    asked = [
        {"id": id_, "key": key}
        for id_, stored in claimed.items()
        for key, step in stored.items()
        if step.status == StepStatus.WAITING and step.kind == StepKind.WAIT_FOR_EVENT
    ]
    rows = conn.execute(_FIRST_EVENTS, packed(asked)).all() if asked else ()
    return {id_: LoadedEvent(*event) for id_, *event in rows}


def _take(conn: Executor, rows: Sequence[Mapping[str, Any]]) -> None:
    conn.execute(_TAKE, packed(rows))
