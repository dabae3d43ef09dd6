"""What a handler is given."""

import logging
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from typing import Any, Generic, Literal, NoReturn, TypeVar, TypeVarTuple, Unpack, cast, overload
from uuid import UUID

from sqlalchemy.orm import Session

from durable.errors import CODE_FAULTS, UsageError
from durable.models import StepKind
from durable.runtime.replay import (
    children,
    commands,
    output,
    parallel,
    patches,
    steps,
    transactions,
    waits,
)
from durable.runtime.replay.calls import Call, StepCall, StepOptions
from durable.runtime.replay.clearance import require_claim, yield_to_shutdown
from durable.runtime.replay.completions import Completions
from durable.runtime.replay.driver import Engine
from durable.runtime.replay.handle import Handle
from durable.runtime.replay.open_steps import CURRENT_STEP
from durable.runtime.replay.run import Interrupt, Run
from durable.runtime.replay.state import changed_in_a_step
from durable.runtime.replay.waits import EventSubscription, Winner
from durable.services.executions.options import Invocation, InvokeOptions
from durable.tasks import OMITTED, Task, TaskRef
from durable.values import durations
from durable.values.durations import Duration
from durable.values.names import ExecutionRef

P = TypeVar("P")
R = TypeVar("R")
S = TypeVar("S")
K = TypeVar("K")
X = TypeVar("X", bound=ExecutionRef)
Args = TypeVarTuple("Args")
F = TypeVar("F", bound=Callable[..., Any])

_task_log = logging.getLogger("durable.task")


@dataclass(frozen=True)
class DeadLetter:
    """The failed execution whose payload a dead-letter task was given.

    It has that execution's `id`, its `task`'s name, and its `error` and `error_type`.
    """

    id: UUID
    task: str
    error: str
    error_type: str | None


def keyed(method: F) -> F:
    """A mistake in the call unwinds the handler, so that no `except` takes it for an outcome."""

    @wraps(method)
    def call(self: "Context", /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = method(self, *args, **kwargs)
        except (*CODE_FAULTS, TypeError) as error:
            if self._run.journal.has_stored(error):
                raise
            self._run.note_misuse(error)
            raise Interrupt from error
        for listener in self._run.app.hooks.keyed_call_returned:
            listener()
        return result

    return cast(F, call)


class Context:
    """A handler's first argument, through which it makes steps, sleeps, waits and children.

    A handler starts again from the top after each sleep, wait, failure and crash. A call that takes
    a `key` happens once, and after that returns what it stored. A run may use each key only once,
    and a step's function may make no call that takes one.
    """

    __slots__ = ("_run",)

    def __init__(self, run: Run) -> None:
        self._run = run

    def _do(self, call: Callable[[Run, *Args], Engine[R]], *args: *Args) -> R:
        return self._run.drive(call(self._run, *args))

    @property
    def execution_id(self) -> UUID:
        """This execution's id. To make an outside service act once, use `idempotency_key`."""
        return self._run.claim.id

    @property
    def task(self) -> str:
        """The task's name."""
        return self._run.task.name

    @property
    def schema(self) -> str:
        """The schema of the cell that this execution is in."""
        return self._run.app.schema

    @property
    def attempt(self) -> int:
        """Which try this is: 1, plus the failures since a step was last stored."""
        return (
            step.attempt
            if (step := self._run.step_for("attempt"))
            else self._run.journal.attempts + 1
        )

    @property
    def run_number(self) -> int:
        """Which call of the handler this is, counting from 1. Every resumption and retry is one."""
        return self._run.claim.runs

    @property
    def meta(self) -> dict[str, Any]:
        """A copy of the `meta` that this execution was given or inherited."""
        return dict(self._run.claim.meta or {})

    @property
    def origin(self) -> Mapping[str, Any]:
        """What started this execution, for integrations."""
        return self._run.claim.origin or {}

    @property
    def scheduled_for(self) -> datetime | None:
        """The cron tick that this execution stands for, or None if no schedule started it."""
        tick = self.origin.get("scheduled_for")
        return datetime.fromisoformat(tick) if tick else None

    @property
    def dead_letter(self) -> DeadLetter | None:
        """In a dead-letter task, the execution that failed. Otherwise None."""
        about = self.origin.get("dead_letter")
        return DeadLetter(**about | {"id": UUID(about["id"])}) if about else None

    @property
    def logger(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger whose records carry `execution_id`, `task` and `attempt`."""
        attempt = (
            step.attempt if (step := self._run.open_steps.known) else self._run.journal.attempts + 1
        )
        extra = {"execution_id": str(self.execution_id), "task": self.task, "attempt": attempt}
        return _MergingAdapter(_task_log, extra)

    @property
    def cancelled(self) -> bool:
        """Whether this run should stop: it was cancelled, superseded or taken over, or is late."""
        step = self._run.open_steps.known
        self._run.stop_if_overdue()
        return self._run.guard.must_stop or bool(step and step.is_abandoned)

    @property
    def cancel_event(self) -> threading.Event:
        """An event that is set when `cancelled` turns true, for a long step to wait on."""
        event = self._run.guard.event_for(step := CURRENT_STEP.get())
        if step and step.is_abandoned:
            event.set()
        return event

    def checkpoint(self) -> None:
        """Stop here if this run should. Usable inside a step."""
        if (step := self._run.open_steps.known) and step.is_abandoned:
            raise Interrupt
        self._run.check()
        if self._run.open_steps.current is None:
            yield_to_shutdown(self._run)
        self._do(require_claim)

    @property
    def idempotency_key(self) -> str:
        """Inside a step, a key to give an outside service, so that it acts only once.

        It is the same on every try of this step, even if a failover or a restore has a child or a
        tick created again. It is new after `retry(from_step=)` or `continue_as_new`.
        """
        if (step := self._run.step_for("idempotency_key")) is None:
            raise UsageError(
                "ctx.idempotency_key belongs to a step, so read it inside the step's function: "
                'ctx.step("charge", lambda: charge(order, ctx.idempotency_key))'
            )
        return str(self._run.seed_of(step.key, step.redos))

    @property
    def progress(self) -> Any:
        """Inside a step, the last value that this step gave `set_progress`. At first it is None.

        It outlasts a crash and a failed try, so a long step can resume where it stopped.
        """
        return self._do(output.progress)

    def set_progress(self, value: Any) -> None:
        """Store a value of up to 8 KiB, which `Execution.progress` shows. Usable inside a step.

        A replay does not move it back. In `ctx.transaction` it commits or rolls back with the step.
        """
        self._do(output.set_progress, value)

    def publish(self, value: Any) -> None:
        """Append a value of up to 64 KiB to this execution's stream. Usable inside a step.

        It does not wait for a commit, and a replay publishes nothing again. Read it with
        `app.stream`.
        """
        self._do(output.publish, value)

    @keyed
    def continue_as_new(self, payload: Any = OMITTED) -> NoReturn:
        """Drop this execution's steps, and start its handler afresh with this payload.

        It never returns. The id, the waiters, open children and unread events all stay, and
        recorded compensations are dropped. Use it so that an endless loop stays quick.
        """
        self._do(commands.continue_as_new, payload)

    @overload
    def step(
        self,
        key: str,
        fn: Callable[[*Args], Coroutine[Any, Any, R]],
        *args: *Args,
        **options: Unpack[StepOptions],
    ) -> R: ...
    @overload
    def step(
        self, key: str, fn: Callable[[*Args], R], *args: *Args, **options: Unpack[StepOptions]
    ) -> R: ...
    @keyed  # type: ignore[misc]
    def step(self, key: str, fn: Any, *args: Any, **options: Any) -> Any:
        """Call `fn(*args)` and store its result, or return the result stored before.

        After a crash `fn` may be called again, so give an outside service `ctx.idempotency_key`.
        `fn` may be `async def`.

        - `returns`: the result's type, in place of the function's annotation.
        - `retry`: a policy in place of the task's.
        - `compensate`: a task that is given the result, to undo the step, if the execution later
          fails or is cancelled.
        - `timeout`: how long one try may take, before it fails with TimeoutError.
        - `limit`: a `Limit`, which every try must have room under.

        Raises StepFailed when its attempts run out. A PermanentError is raised as it is, at once.
        """
        return self._do(steps.step, key, StepCall(fn, args, options))

    @overload
    def transaction(
        self,
        key: str,
        fn: Callable[[Session, *Args], Coroutine[Any, Any, R]],
        *args: *Args,
        **options: Unpack[StepOptions],
    ) -> R: ...
    @overload
    def transaction(
        self,
        key: str,
        fn: Callable[[Session, *Args], R],
        *args: *Args,
        **options: Unpack[StepOptions],
    ) -> R: ...
    @keyed  # type: ignore[misc]
    def transaction(self, key: str, fn: Any, *args: Any, **options: Any) -> Any:
        """A step that calls `fn(session, *args)`. Its database writes happen exactly once.

        They commit together with the step's record. The function itself may run again, so call
        outside services from a `step`. It takes the options of `step`, and raises as that does.
        """
        return self._do(
            steps.step, key, StepCall(fn, args, options), transactions.TransactionalAttempt
        )

    @overload
    def parallel(
        self,
        key: str,
        calls: Mapping[K, Call[R] | Callable[[], R]],
        *,
        concurrency: int = ...,
        return_exceptions: Literal[False] = ...,
    ) -> dict[K, R]: ...
    @overload
    def parallel(
        self,
        key: str,
        calls: Mapping[K, Call[R] | Callable[[], R]],
        *,
        concurrency: int = ...,
        return_exceptions: bool,
    ) -> dict[K, R | Exception]: ...
    @overload
    def parallel(
        self,
        key: str,
        calls: Sequence[Call[R] | Callable[[], R]] | Iterator[Call[R] | Callable[[], R]],
        *,
        concurrency: int = ...,
        return_exceptions: Literal[False] = ...,
    ) -> list[R]: ...
    @overload
    def parallel(
        self,
        key: str,
        calls: Sequence[Call[R] | Callable[[], R]] | Iterator[Call[R] | Callable[[], R]],
        *,
        concurrency: int = ...,
        return_exceptions: bool,
    ) -> list[R | Exception]: ...
    @overload  # mypy finds no common type for a Call and a lambda
    def parallel(
        self,
        key: str,
        calls: Mapping[K, Call[Any] | Callable[[], Any]],
        *,
        concurrency: int = ...,
        return_exceptions: bool = ...,
    ) -> dict[K, Any]: ...
    @overload
    def parallel(
        self,
        key: str,
        calls: Sequence[Call[Any] | Callable[[], Any]],
        *,
        concurrency: int = ...,
        return_exceptions: bool = ...,
    ) -> list[Any]: ...
    @keyed
    def parallel(
        self, key: str, calls: Any, *, concurrency: int = 16, return_exceptions: bool = False
    ) -> Any:
        """Run steps side by side on threads, and return a dict for a dict or a list for a list.

        Each is a `Call` or a function of no arguments, with its own attempts and compensation. One
        that has finished never runs again. Once all have an outcome, it raises the first failure
        in order or, with `return_exceptions`, returns that in its place.
        """
        return self._do(parallel.parallel, key, calls, concurrency, return_exceptions)

    @keyed
    def now(self, key: str) -> datetime:
        """The database's time in UTC, when this line first ran. It follows a test's clock."""
        return self._do(steps.now, key)

    @keyed
    def patched(self, name: str, *, or_stored: str | None = None) -> bool:
        """Guard a change to a workflow that has executions in flight.

        It is False wherever this execution had already passed, True where it had not, and the same
        on every replay. One name may be used many times, as in a loop. With `or_stored`, it is also
        True if the step of that key is stored, which suits a step that once shipped unguarded.
        """
        return self._do(patches.patched, name, or_stored)

    @keyed
    def sleep(self, key: str, duration: Duration) -> None:
        """Suspend for this long, holding no thread. Give a timedelta, or text such as "30s"."""
        self._do(steps.sleep, key, lambda: durations.duration(duration, "duration"))

    @keyed
    def sleep_until(self, key: str, when: datetime) -> None:
        """Suspend until this moment, which must have a time zone."""
        self._do(steps.sleep, key, lambda: durations.moment(when, "when"))

    @overload
    def invoke(
        self,
        key: str,
        task: Task[None, R],
        *,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]: ...
    @overload
    def invoke(
        self,
        key: str,
        task: Task[P, R],
        payload: P,
        *,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]: ...
    @overload
    def invoke(
        self,
        key: str,
        task: str,
        payload: Any = ...,
        *,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[Any]: ...
    @keyed
    def invoke(
        self,
        key: str,
        task: TaskRef,
        payload: Any = OMITTED,
        *,
        cancel_with_parent: bool = False,
        **options: Unpack[InvokeOptions],
    ) -> Handle[Any]:
        """Start a child, and return its handle without waiting for it.

        With `cancel_with_parent`, it is cancelled if this execution fails or is cancelled. It takes
        the options of `Durable.invoke`.
        """
        kind = StepKind.INVOKE
        return self._do(children.invoke, key, kind, task, [payload], cancel_with_parent, options)[0]

    @overload
    def invoke_many(
        self,
        key: str,
        task: Task[P, R],
        payloads: Iterable[P | Invocation[P]],
        *,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[R]]: ...
    @overload
    def invoke_many(
        self,
        key: str,
        task: str,
        payloads: Iterable[Any],
        *,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[Any]]: ...
    @keyed
    def invoke_many(
        self,
        key: str,
        task: TaskRef,
        payloads: Iterable[Any],
        *,
        cancel_with_parent: bool = False,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[Any]]:
        """Start one child for each payload, as `invoke` does, in one commit."""
        kind = StepKind.INVOKE_MANY
        return self._do(children.invoke, key, kind, task, payloads, cancel_with_parent, options)

    @overload
    def invoke_and_wait(
        self,
        key: str,
        task: Task[None, R],
        *,
        timeout: Duration | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> R: ...
    @overload
    def invoke_and_wait(
        self,
        key: str,
        task: Task[P, R],
        payload: P,
        *,
        timeout: Duration | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> R: ...
    @overload
    def invoke_and_wait(
        self,
        key: str,
        task: str,
        payload: Any = ...,
        *,
        timeout: Duration | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> Any: ...
    @keyed
    def invoke_and_wait(
        self,
        key: str,
        task: TaskRef,
        payload: Any = OMITTED,
        *,
        timeout: Duration | None = None,
        **options: Unpack[InvokeOptions],
    ) -> Any:
        """Start a child that is cancelled with this execution, and return its result.

        Raises ExecutionFailed or ExecutionCancelled. After `timeout`, it cancels the child and
        raises WaitTimeout. It takes the options of `Durable.invoke`.
        """
        return self._do(children.invoke_and_wait, key, task, payload, timeout, options)

    @overload
    def wait_for_result(
        self, key: str, execution: Handle[R], *, timeout: Duration | None = ...
    ) -> R: ...
    @overload
    def wait_for_result(
        self, key: str, execution: ExecutionRef, *, timeout: Duration | None = ...
    ) -> Any: ...
    @keyed
    def wait_for_result(
        self, key: str, execution: ExecutionRef, *, timeout: Duration | None = None
    ) -> Any:
        """Suspend until any execution ends, and return its result. A timeout does not cancel it.

        Raises ExecutionFailed, ExecutionCancelled, WaitTimeout or ExecutionNotFound.
        """
        return self._do(waits.wait_for_result, key, execution, timeout)

    @overload
    def wait_for_all(
        self,
        key: str,
        executions: Iterable[Handle[R]],
        *,
        timeout: Duration | None = ...,
        return_exceptions: Literal[False] = ...,
    ) -> list[R]: ...
    @overload
    def wait_for_all(
        self,
        key: str,
        executions: Iterable[ExecutionRef],
        *,
        timeout: Duration | None = ...,
        return_exceptions: bool = ...,
    ) -> list[Any]: ...
    @keyed
    def wait_for_all(
        self,
        key: str,
        executions: Iterable[ExecutionRef],
        *,
        timeout: Duration | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Suspend until all have ended, and return their results in order.

        It raises the first failure in the list, or with `return_exceptions` returns each failure in
        place of that result. Raises WaitTimeout after `timeout`.
        """
        return self._do(waits.wait_for_all, key, executions, timeout, return_exceptions)

    @overload
    def map(
        self,
        key: str,
        task: Task[P, R],
        payloads: Iterable[P | Invocation[P]],
        *,
        concurrency: int | None = ...,
        timeout: Duration | None = ...,
        return_exceptions: Literal[False] = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[R]: ...
    @overload
    def map(
        self,
        key: str,
        task: Task[P, R],
        payloads: Iterable[P | Invocation[P]],
        *,
        concurrency: int | None = ...,
        timeout: Duration | None = ...,
        return_exceptions: bool,
        **options: Unpack[InvokeOptions],
    ) -> list[R | Exception]: ...
    @overload
    def map(
        self,
        key: str,
        task: str,
        payloads: Iterable[Any],
        *,
        concurrency: int | None = ...,
        timeout: Duration | None = ...,
        return_exceptions: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[Any]: ...
    @keyed
    def map(
        self,
        key: str,
        task: TaskRef,
        payloads: Iterable[Any],
        *,
        concurrency: int | None = None,
        timeout: Duration | None = None,
        return_exceptions: bool = False,
        **options: Unpack[InvokeOptions],
    ) -> list[Any]:
        """Run a linked child for each payload, at most `concurrency` at a time.

        The results are in the payloads' order, and failures are as in `wait_for_all`. At the
        `timeout` it cancels the open children, starts no more, and raises WaitTimeout.
        """
        return self._do(
            children.map_, key, task, payloads, concurrency, timeout, return_exceptions, options
        )

    @overload
    def as_completed(
        self,
        key: str,
        executions: Iterable[Handle[R]],
        *,
        timeout: Duration | None = ...,
        return_exceptions: Literal[False] = ...,
    ) -> Iterator[tuple[Handle[R], R]]: ...
    @overload
    def as_completed(
        self,
        key: str,
        executions: Iterable[X],
        *,
        timeout: Duration | None = ...,
        return_exceptions: bool = ...,
    ) -> Iterator[tuple[X, Any]]: ...
    @keyed
    def as_completed(
        self,
        key: str,
        executions: Iterable[Any],
        *,
        timeout: Duration | None = None,
        return_exceptions: bool = False,
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each execution with its result, in the order that they ended, on every replay.

        The loop may make keyed calls. A failure is raised in order or, with `return_exceptions`,
        given in place of a result. `timeout` is for them all, and cancels none.
        """
        completions = Completions(self._run, key, timeout, return_exceptions)
        self._run.drive(completions.open(executions))

        def each() -> Iterator[tuple[Any, Any]]:
            while completions.remaining:
                yield from self._next_page(completions)

        return each()

    @keyed
    def _next_page(self, completions: Completions) -> list[tuple[Any, Any]]:
        return self._run.drive(completions.next_page())

    @keyed
    def subscribe(
        self,
        key: str,
        event: str,
        *,
        match: Mapping[str, Any] | None = None,
        since: datetime | None = None,
        returns: Any = None,
    ) -> EventSubscription[Any]:
        """Make an event a branch for `wait_for_any`. The options are those of `wait_for_event`."""
        return self._do(waits.subscribe, key, event, match, since, returns)

    @overload
    def wait_for_event(
        self,
        key: str,
        event: str,
        *,
        match: Mapping[str, Any] | None = ...,
        since: datetime | None = ...,
        returns: type[R],
        timeout: Duration | None = ...,
    ) -> R: ...
    @overload
    def wait_for_event(
        self,
        key: str,
        event: str,
        *,
        match: Mapping[str, Any] | None = ...,
        since: datetime | None = ...,
        returns: Any = ...,
        timeout: Duration | None = ...,
    ) -> Any: ...
    @keyed
    def wait_for_event(
        self,
        key: str,
        event: str,
        *,
        match: Mapping[str, Any] | None = None,
        since: datetime | None = None,
        returns: Any = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Suspend until an event of this name comes, and return its payload.

        It takes the oldest that this execution has not read, even one that came before the call.

        - `match`: values that the payload's top-level fields must have.
        - `since`: how far back to look. By default, to when this execution was invoked.
        - `returns`: the type to read the payload as.
        - `timeout`: raise WaitTimeout after this long.
        """
        return self._do(waits.wait_for_event, key, event, match, since, returns, timeout)

    @keyed
    def wait_for_any(
        self,
        key: str,
        branches: Mapping[str, EventSubscription[Any] | ExecutionRef],
        *,
        timeout: Duration | None = None,
    ) -> Winner:
        """Suspend until the first of several named subscriptions or executions has an outcome.

        The winner's `key` is its name, or "timeout". The subscriptions among them are closed.
        """
        return self._do(waits.wait_for_any, key, branches, timeout)

    @keyed
    def emit(
        self,
        key: str,
        name: str,
        payload: Any = None,
        *,
        to: ExecutionRef | None = None,
        dedupe_key: str | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> UUID:
        """Publish an event exactly once, to everyone or `to` one execution, and return its id."""
        return self._do(commands.emit, key, name, payload, to, dedupe_key, meta)

    @keyed
    def cancel(self, key: str, execution: ExecutionRef, *, reason: str | None = None) -> bool:
        """Cancel an execution. True if this call cancelled it. Raises ExecutionNotFound."""
        return self._do(commands.cancel, key, execution, reason)


class EntityContext(Context, Generic[S]):
    """What a task of an entity is given: a `Context` with the entity's id and state."""

    __slots__ = ()

    @property
    def entity_id(self) -> str:
        """The id that was called, as text."""
        assert self._run.claim.turn is not None
        return self._run.claim.turn.entity_id

    @property
    def state(self) -> S:
        """The state as this call found it. Change it in the handler, and never inside a step.

        It is saved in the commit that completes the call. Setting it to None deletes it.
        """
        assert self._run.state is not None
        return cast(S, self._run.state.value)

    @state.setter
    def state(self, value: S | None) -> None:
        assert self._run.state is not None
        if step := self._run.open_steps.current:
            raise changed_in_a_step(step.key)
        self._run.state.value = value


Middleware = Callable[[Context, Callable[[], Any]], Any]


class _MergingAdapter(logging.LoggerAdapter[logging.Logger]):
    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        return msg, kwargs | {"extra": {**(self.extra or {}), **(kwargs.get("extra") or {})}}
