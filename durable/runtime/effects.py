"""Keyed calls that change other executions: starting children, emitting and cancelling."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from durable.errors import ExecutionNotFound
from durable.models import Role, StepKind, StepStatus
from durable.runtime.handle import Handle
from durable.runtime.run import Run
from durable.services import cancelling, emitting, invoking, settling
from durable.services.fencing import Verdict
from durable.services.invocations import InvokeOptions, Request, requests
from durable.services.locking import exists
from durable.services.recording import StoredStep, perform
from durable.tasks import TaskRef
from durable.values.names import ExecutionRef

_SMALL_BROOD = 100  # more children than this get a transaction of their own


def child_requests(
    run: Run, task: TaskRef, payloads: Iterable[Any], linked: bool, options: InvokeOptions
) -> list[Request]:
    app = run.store.app
    role = Role.LINKED if linked else Role.CHILD
    inherited = {"parent_id": run.claim.id, "role": role.value, "meta": run.claim.meta}
    wanted = requests(app.resolve(task), payloads, options, inherited | app.origin())
    if run.task.limits.window:
        run.prove()
    return wanted


def invoke(
    run: Run,
    key: str,
    kind: StepKind,
    task: TaskRef,
    payloads: Iterable[Any],
    linked: bool,
    options: InvokeOptions,
) -> list[Handle[Any]]:
    if (stored := run.begin(key, kind)) is not None:
        started = stored.result
    else:
        wanted = child_requests(run, task, payloads, linked, options)
        if len(wanted) <= _SMALL_BROOD and all(request.is_plain for request in wanted):
            started = json.dumps([[str(request.row["id"]), True] for request in wanted])
            write = run.new_step(key, kind, result=started, entangles=True)
            run.save(write._replace(children=[request.row for request in wanted]))
        else:

            def submit(conn: sa.Connection) -> dict[str, Any]:
                invoked = invoking.try_submit(conn, wanted)
                return _result([[str(each.id), each.created] for each in invoked])

            started = _once(run, key, kind, submit).result
    app = run.store.app
    return [Handle(UUID(id_), created, app, task) for id_, created in json.loads(started)]


def emit(
    run: Run,
    key: str,
    name: str,
    payload: Any,
    to: ExecutionRef | None,
    dedupe_key: str | None,
    meta: Mapping[str, Any] | None,
) -> UUID:
    if (stored := run.begin(key, StepKind.EMIT)) is not None:
        return UUID(json.loads(stored.result))
    event = emitting.new_event(name, payload, to, dedupe_key, meta) | run.store.app.origin()
    event["meta"] = (run.claim.meta or {}) | (event["meta"] or {}) or None
    step = _once(
        run, key, StepKind.EMIT, lambda conn: _result(str(emitting.try_publish(conn, event)))
    )
    return UUID(json.loads(step.result))


def cancel(run: Run, key: str, execution: ExecutionRef, reason: str | None) -> bool:
    step, ending = run.begin(key, StepKind.CANCEL), cancelling.cancellation(execution, reason)

    def act(conn: sa.Connection) -> dict[str, Any]:
        if (done := cancelling.try_cancel(conn, ending)) or exists(conn, ending.id):
            return _result(done)
        return {"status": StepStatus.FAILED.value, "detail": {"not_found": str(ending.id)}}

    step = step or _once(run, key, StepKind.CANCEL, act)
    if step.status == StepStatus.FAILED:
        raise run.stored_failure(key, ExecutionNotFound(ending.id))
    return bool(json.loads(step.result))


def _result(value: Any) -> dict[str, Any]:
    return {"result": json.dumps(value)}


def _once(
    run: Run, key: str, kind: StepKind, action: Callable[[sa.Connection], dict[str, Any]]
) -> StoredStep:
    """Commit `action` with its step, whose fields it returns."""
    if run.task.limits.window:
        run.prove()
    write = run.new_step(key, kind, entangles=True)
    step = accepted(run, run.store.alone(run, lambda conn: perform(conn, write, action)))
    run.note_step(key, step)
    return step


def accepted(run: Run, answer: StoredStep | Verdict) -> StoredStep:
    if isinstance(answer, Verdict):
        run.stop(gone=answer == Verdict.GONE)
        run.release(settling.INTERRUPTED)
    return answer
