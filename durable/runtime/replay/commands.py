"""Keyed calls that act at once: emitting, cancelling, and continuing as new."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast
from uuid import UUID

import sqlalchemy as sa
from pydantic_core import to_json

from durable.errors import ExecutionNotFound, UsageError
from durable.models import StepKind, StepStatus
from durable.runtime.replay.clearance import require_time
from durable.runtime.replay.handle import id_in
from durable.runtime.replay.keyed import admit, begin, enter
from durable.runtime.replay.origins import seed_for, with_origin
from durable.runtime.replay.run import Run
from durable.runtime.replay.writes import accept, alone, new_step, save_behind
from durable.services.events.emit import insert_events, new_event, try_publish
from durable.services.executions.cancel import cancellation, try_cancel
from durable.services.executions.lock import exists
from durable.services.executions.options import store_payload
from durable.services.runs.outcomes import Continue
from durable.services.steps.save import Attachment, StepOutcome, StoredStep, perform
from durable.values.names import ExecutionRef

_CONTINUE = "(continue as new)"


async def emit(
    run: Run,
    key: str,
    name: str,
    payload: Any,
    to: ExecutionRef | None,
    dedupe_key: str | None,
    meta: Mapping[str, Any] | None,
) -> UUID:
    if (stored := await begin(run, key, StepKind.EMIT)) is not None:
        return UUID(json.loads(stored.result))
    to = None if to is None else id_in(run.app, to)
    event = with_origin(run.app, new_event(name, payload, to, dedupe_key, meta), seed_for(run, key))
    event["meta"] = (run.claim.meta or {}) | (event["meta"] or {}) or None
    await require_time(run)
    if dedupe_key is None:
        attached = Attachment(insert_events, [event])
        await save_behind(run, new_step(run, key, StepKind.EMIT, attached, **_result(event["id"])))
        return cast(UUID, event["id"])
    step = await commit_with_step(
        run, key, StepKind.EMIT, lambda conn: _result(try_publish(conn, event))
    )
    return UUID(json.loads(step.result))


async def cancel(run: Run, key: str, execution: ExecutionRef, reason: str | None) -> bool:
    step = await begin(run, key, StepKind.CANCEL)
    ending = cancellation(id_in(run.app, execution), reason)

    def act(conn: sa.Connection) -> StepOutcome:
        if (done := try_cancel(conn, ending)) or exists(conn, ending.id):
            return _result(done)
        return {"status": StepStatus.FAILED, "detail": {"not_found": str(ending.id)}}

    if step is None:
        await require_time(run)
        step = await commit_with_step(run, key, StepKind.CANCEL, act)
    if step.status == StepStatus.FAILED:
        raise run.journal.note_failure(key, ExecutionNotFound(ending.id))
    return bool(json.loads(step.result))


def _result(value: UUID | bool) -> StepOutcome:
    return {"result": to_json(value).decode()}


async def commit_with_step(
    run: Run, key: str, kind: StepKind, action: Callable[[sa.Connection], StepOutcome]
) -> StoredStep:
    """Do `action` once, in a transaction of its own that also stores the step."""
    if rounds := run.rounds:
        await rounds.enter(action)
    try:
        [write] = run.stamp([new_step(run, key, kind, adds_dependents=True)])
        return accept(run, key, await alone(run, lambda conn: perform(conn, write, action)))
    finally:
        if rounds:
            rounds.leave(action)


async def continue_as_new(run: Run, payload: Any) -> NoReturn:
    await enter(run, _CONTINUE, "continue_as_new")
    if run.claim.turn:
        raise UsageError(
            "a call to an entity cannot continue_as_new, as it would keep the turn for ever: "
            "set a timer with ctx.schedule, and return"
        )
    text = store_payload(run.task, payload)
    await admit(run, _CONTINUE)
    run.release(Continue(text))
