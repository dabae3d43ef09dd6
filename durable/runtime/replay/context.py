"""What a handler is given."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from typing import Any, Literal, TypeVar, TypeVarTuple, Unpack, cast, overload
from uuid import UUID

from sqlalchemy.orm import Session

from durable.errors import CODE_FAULTS
from durable.models import StepKind
from durable.runtime.replay import children, commands, patches, steps, transactions, waits
from durable.runtime.replay.handle import Handle
from durable.runtime.replay.run import Interrupt, Run
from durable.runtime.replay.waits import EventSubscription, Winner
from durable.services.executions.options import Invocation, InvokeOptions
from durable.tasks import OMITTED, Retry, Task, TaskRef
from durable.values import durations
from durable.values.durations import Duration
from durable.values.names import ExecutionRef

P = TypeVar("P")
R = TypeVar("R")
Args = TypeVarTuple("Args")
F = TypeVar("F", bound=Callable[..., Any])

_task_log = logging.getLogger("durable.task")


@dataclass(frozen=True)
class DeadLetter:
    """The failed execution whose payload a dead-letter task was given."""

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
            if self._run.has_stored(error):
                raise
            self._run.note_misuse(error)
            raise Interrupt from error
        for listener in self._run.app.hooks.keyed_call_returned:
            listener()
        return result

    return cast(F, call)


class Context:
    """A handler reruns from the top. Each keyed call happens once, and is replayed after that."""

    __slots__ = ("_run",)

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def execution_id(self) -> UUID:
        return self._run.claim.id

    @property
    def task(self) -> str:
        return self._run.task.name

    @property
    def attempt(self) -> int:
        """1, plus the failures since the last progress."""
        return step.attempt if (step := self._run.current_step) else self._run.attempts + 1

    @property
    def run_number(self) -> int:
        """Which call of the handler this is, counting from 1. Every resumption and retry is one."""
        return self._run.claim.runs

    @property
    def meta(self) -> dict[str, Any]:
        return dict(self._run.claim.meta or {})

    @property
    def origin(self) -> Mapping[str, Any]:
        """What started this execution, for integrations."""
        return self._run.claim.origin or {}

    @property
    def scheduled_for(self) -> datetime | None:
        """The cron tick that this execution stands for."""
        tick = self.origin.get("scheduled_for")
        return datetime.fromisoformat(tick) if tick else None

    @property
    def dead_letter(self) -> DeadLetter | None:
        about = self.origin.get("dead_letter")
        return DeadLetter(**about | {"id": UUID(about["id"])}) if about else None

    @property
    def logger(self) -> logging.LoggerAdapter[logging.Logger]:
        """Its records carry `execution_id`, `task` and `attempt`."""
        extra = {"execution_id": str(self.execution_id), "task": self.task, "attempt": self.attempt}
        return _MergingAdapter(_task_log, extra)

    @property
    def cancelled(self) -> bool:
        """This run should stop: it was cancelled, superseded, timed out or taken over."""
        return self._run.stopped or self._run.gone

    @property
    def cancel_event(self) -> threading.Event:
        """Set when `cancelled` turns true."""
        return self._run.stop_event

    def checkpoint(self) -> None:
        """Stop here if this run should. Usable inside a step."""
        self._run.check()
        if not self._run.open_steps:
            self._run.yield_to_shutdown()
        self._run.verify_claim()

    @keyed
    def step(
        self,
        key: str,
        fn: Callable[[*Args], R],
        *args: *Args,
        returns: Any = None,
        retry: Retry | None = None,
        compensate: TaskRef | None = None,
    ) -> R:
        """Call `fn(*args)` and store its result, or return the result stored before."""
        call = steps.Call(key, fn, args, returns, retry, compensate)
        result: R = steps.step(self._run, call, steps.plain)
        return result

    @keyed
    def transaction(
        self,
        key: str,
        fn: Callable[[Session, *Args], R],
        *args: *Args,
        returns: Any = None,
        retry: Retry | None = None,
        compensate: TaskRef | None = None,
    ) -> R:
        """A step that calls `fn(session, *args)`. Its writes and the step are one commit."""
        call = steps.Call(key, fn, args, returns, retry, compensate)
        result: R = steps.step(self._run, call, transactions.transactional)
        return result

    @keyed
    def patched(self, name: str, *, or_stored: str | None = None) -> bool:
        """Guard a change to a workflow that has executions in flight.

        It is False wherever this execution had already passed, True where it had not, and the same
        on every replay. One name may be used many times, as in a loop. With `or_stored`, it is also
        True if the step of that key is stored, which suits a step that once shipped unguarded.
        """
        return patches.patched(self._run, name, or_stored)

    @keyed
    def sleep(self, key: str, duration: Duration) -> None:
        """Suspend for this long, holding no thread."""
        steps.sleep(self._run, key, lambda: durations.duration(duration, "duration"))

    @keyed
    def sleep_until(self, key: str, when: datetime) -> None:
        steps.sleep(self._run, key, lambda: durations.moment(when, "when"))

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
        """Start a child, without waiting for it."""
        kind = StepKind.INVOKE
        return children.invoke(self._run, key, kind, task, [payload], cancel_with_parent, options)[
            0
        ]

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
        """Start one child for each payload, in one commit."""
        kind = StepKind.INVOKE_MANY
        return children.invoke(self._run, key, kind, task, payloads, cancel_with_parent, options)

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
        """Start a linked child and return its result. A timeout cancels it."""
        return children.invoke_and_wait(self._run, key, task, payload, timeout, options)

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
        """Any execution's result. It links nothing and cancels nothing."""
        return waits.wait_for_result(self._run, key, execution, timeout)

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
        """Once all have ended, their results in order. It raises the first failure among them."""
        return waits.wait_for_all(self._run, key, executions, timeout, return_exceptions)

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
        """A branch for `wait_for_any`."""
        return waits.subscribe(self._run, key, event, match, since, returns)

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
        """The payload of the oldest matching event not yet read, even if it came before."""
        return waits.wait_for_event(self._run, key, event, match, since, returns, timeout)

    @keyed
    def wait_for_any(
        self,
        key: str,
        branches: Mapping[str, EventSubscription[Any] | ExecutionRef],
        *,
        timeout: Duration | None = None,
    ) -> Winner:
        """The branch whose outcome came first. It closes the subscriptions among them."""
        return waits.wait_for_any(self._run, key, branches, timeout)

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
        return commands.emit(self._run, key, name, payload, to, dedupe_key, meta)

    @keyed
    def cancel(self, key: str, execution: ExecutionRef, *, reason: str | None = None) -> bool:
        """True if this call cancelled it. Raises ExecutionNotFound."""
        return commands.cancel(self._run, key, execution, reason)


Middleware = Callable[[Context, Callable[[], Any]], Any]


class _MergingAdapter(logging.LoggerAdapter[logging.Logger]):
    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        return msg, kwargs | {"extra": {**(self.extra or {}), **(kwargs.get("extra") or {})}}
