"""A reference to an execution, and waiting for its result from outside a handler."""

import asyncio
import json
from typing import Any, Generic, TypeVar
from uuid import UUID

from durable.db.pool import Timeouts, is_transient
from durable.errors import (
    ExecutionCancelled,
    ExecutionFailed,
    InvalidValue,
    UsageError,
    WaitTimeout,
)
from durable.models import Status
from durable.runtime.application import Application
from durable.runtime.replay.origins import refuse_own_line
from durable.runtime.replay.run import CURRENT_RUN
from durable.runtime.streams import Reader
from durable.services.queries.explain import why_blocked
from durable.services.queries.streams import Page
from durable.tasks import TaskRef
from durable.values import names
from durable.values.durations import Duration
from durable.values.failures import load_cause
from durable.values.names import ExecutionRef

R = TypeVar("R", covariant=True)


class Handle(Generic[R]):
    """An invoked execution. Pass it wherever an execution is wanted.

    `id` is the execution's UUID, and `schema` is its cell. `created` is False when a key led to an
    earlier execution.
    """

    __slots__ = ("_app", "_task", "created", "id", "schema")

    def __init__(self, id: UUID, created: bool, app: Application, task: TaskRef | None) -> None:
        self.id = id
        self.created = created
        self.schema = app.schema
        self._app = app
        self._task = task

    def result(self, timeout: Duration | None = None) -> R:
        """Block until the execution ends, and return its result.

        Raises ExecutionFailed, ExecutionCancelled, WaitTimeout or ExecutionNotFound. In a handler,
        use `ctx.wait_for_result`.
        """
        result: R = wait_for_result(self._app.using(self.schema), self, timeout)
        return result

    async def aresult(self, timeout: Duration | None = None) -> R:
        """As `result`, for async code. While it waits it holds no thread and no connection."""
        result: R = await await_result(self._app.using(self.schema), self, timeout)
        return result

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __str__(self) -> str:
        return str(self.id)

    def __repr__(self) -> str:
        return f"<Handle {self.id}>"


def id_in(app: Application, execution: ExecutionRef) -> UUID:
    """The execution's id, unless it is known to be in another cell."""
    if isinstance(execution, Handle) and (theirs := execution.schema) != app.schema:
        fix = f'make the call on app.using("{theirs}")'
        if CURRENT_RUN.get(None):
            fix += ", in a step. To wait for it, have it emit an event to this cell"
        raise UsageError(
            f'execution {execution.id} is in cell "{theirs}", and this call is in "{app.schema}". '
            f"Waits, events and cancels stay within a cell: {fix}"
        )
    return names.execution_id(execution)


def task_of(execution: object, stored_name: str) -> TaskRef:
    """A handle knows its task's result type, even when another app declares the task."""
    return (execution._task if isinstance(execution, Handle) else None) or stored_name


def unsuccessful(app: Application, execution_id: UUID, status: str, outcome: Any) -> Exception:
    """The exception for an outcome that `outcome_of` gave."""
    error, cause = (
        (outcome["error"], outcome["cause"]) if type(outcome) is dict else (outcome, None)
    )
    if status != Status.FAILED:
        return ExecutionCancelled(execution_id, error)
    # Release 0.2.0 may have retried it, and then ended it in another way.
    if cause is None or cause["error"] != error:
        return ExecutionFailed(execution_id, error)
    own_tasks = app.tasks if CURRENT_RUN.get(None) else ()  # only a handler can wait for a deploy
    with app.keys.in_use():
        return ExecutionFailed(execution_id, error, load_cause(cause, own_tasks))


def _require_a_step(execution_id: UUID) -> None:
    """In a run, only a step may wait like this, and not for what is in line behind it."""
    if (run := CURRENT_RUN.get(None)) and not run.open_steps.current:
        raise UsageError(
            "a handler must not block on a result, which would hold its place and not be "
            "recorded: use ctx.wait_for_result(key, handle)"
        )
    if run and not run.writer.loop.is_current:
        run.drive(refuse_own_line(run, [execution_id]))


def wait_for_result(app: Application, execution: ExecutionRef, timeout: Duration | None) -> Any:
    reader = Reader(app.database, execution_id := id_in(app, execution), timeout)
    _require_a_step(execution_id)
    try:
        return _result(app, execution, reader.await_page(None))
    except WaitTimeout as error:
        if reader.has_timed_out_unanswered:
            raise
        raise WaitTimeout(f"{error}{_why_blocked(app, execution_id)}") from None


async def await_result(app: Application, execution: ExecutionRef, timeout: Duration | None) -> Any:
    reader = Reader(app.database, execution_id := id_in(app, execution), timeout)
    if CURRENT_RUN.get(None):
        await asyncio.to_thread(_require_a_step, execution_id)
    try:
        return _result(app, execution, await reader.next_page(None))
    except WaitTimeout as error:
        if reader.has_timed_out_unanswered:
            raise
        why = await asyncio.to_thread(_why_blocked, app, execution_id)
        raise WaitTimeout(f"{error}{why}") from None


def _result(app: Application, execution: ExecutionRef, end: Page) -> Any:
    execution_id = names.execution_id(execution)
    if end.status != Status.COMPLETED:
        raise unsuccessful(app, execution_id, str(end.status), json.loads(end.outcome or '""'))
    try:
        codec = app.result_codec(task_of(execution, end.task))
        return codec.load(end.outcome or "null", classes=True).value
    except InvalidValue as error:
        raise InvalidValue(f"the result of execution {execution_id} {error}") from None


def _why_blocked(app: Application, execution_id: UUID) -> str:
    try:
        with app.database.pool.transaction(Timeouts(1, connect=1)) as conn:
            why = why_blocked(conn, execution_id)
    except Exception as error:
        if not is_transient(error):
            raise
        why = None
    return f". {why}" if why else ""
