# Written by scripts/async_stub.py. Do not edit.
from collections.abc import (
    AsyncIterable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from datetime import datetime
from typing import Any, Literal, NoReturn, TypeVar, TypeVarTuple, Unpack, overload
from uuid import UUID

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from durable.runtime.replay.calls import Call, StepOptions
from durable.runtime.replay.context.async_base import AsyncBaseContext
from durable.runtime.replay.handle import Handle
from durable.runtime.replay.keyed_call import KeyedCall
from durable.runtime.replay.waits import EventSubscription, Winner
from durable.services.executions.options import Invocation, InvokeOptions, Items
from durable.tasks import (
    OMITTED,
    TakesAnything,
    TakesNothing,
    TakesPayload,
)
from durable.values.durations import Duration
from durable.values.names import ExecutionRef

R = TypeVar("R")
K = TypeVar("K")
Args = TypeVarTuple("Args")
X = TypeVar("X", bound=ExecutionRef)
P = TypeVar("P")

def awaited(plain: Any, name: str | None = None) -> Callable[..., KeyedCall]: ...

class AwaitedCalls(AsyncBaseContext):
    async def continue_as_new(
        self, payload: Any = OMITTED, *, arguments: Mapping[str, Any] | None = None
    ) -> NoReturn:
        """Drop this execution's steps, and start its handler afresh with this payload.

        For arguments, give it `arguments=`, or its own task bound to them. It never returns. The
        id, the waiters, open children and unread events all stay, and recorded compensations are
        dropped. Use it so that an endless loop stays quick.
        """

    @overload
    async def step(
        self,
        key: str,
        fn: Callable[[*Args], Coroutine[Any, Any, R]],
        *args: *Args,
        **options: Unpack[StepOptions],
    ) -> R:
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

    @overload
    async def step(
        self, key: str, fn: Callable[[*Args], R], *args: *Args, **options: Unpack[StepOptions]
    ) -> R: ...
    @overload
    async def transaction(
        self,
        key: str,
        fn: Callable[[AsyncSession, *Args], Coroutine[Any, Any, R]],
        *args: *Args,
        **options: Unpack[StepOptions],
    ) -> R:
        """A step that calls `fn(session, *args)`. Its database writes happen exactly once.

        They commit together with the step's record. The function itself may run again, so call
        outside services from a `step`. It takes the options of `step`, and raises as that does.
        """

    @overload
    async def transaction(
        self,
        key: str,
        fn: Callable[[Session, *Args], R],
        *args: *Args,
        **options: Unpack[StepOptions],
    ) -> R: ...
    @overload
    async def parallel(
        self,
        key: str,
        calls: Mapping[K, Call[R] | Callable[[], R]],
        *,
        concurrency: int = ...,
        return_exceptions: Literal[False] = ...,
    ) -> dict[K, R]:
        """Run steps side by side, and return a dict for a dict or a list for a list.

        Each is a `Call` or a function of no arguments, with its own attempts and compensation. One
        that has finished never runs again. Once all have an outcome, it raises the first failure
        in order or, with `return_exceptions`, returns that in its place.
        """

    @overload
    async def parallel(
        self,
        key: str,
        calls: Mapping[K, Call[R] | Callable[[], R]],
        *,
        concurrency: int = ...,
        return_exceptions: bool,
    ) -> dict[K, R | Exception]: ...
    @overload
    async def parallel(
        self,
        key: str,
        calls: Sequence[Call[R] | Callable[[], R]] | Iterator[Call[R] | Callable[[], R]],
        *,
        concurrency: int = ...,
        return_exceptions: Literal[False] = ...,
    ) -> list[R]: ...
    @overload
    async def parallel(
        self,
        key: str,
        calls: Sequence[Call[R] | Callable[[], R]] | Iterator[Call[R] | Callable[[], R]],
        *,
        concurrency: int = ...,
        return_exceptions: bool,
    ) -> list[R | Exception]: ...
    @overload
    async def parallel(
        self,
        key: str,
        calls: Mapping[K, Call[Any] | Callable[[], Any]],
        *,
        concurrency: int = ...,
        return_exceptions: bool = ...,
    ) -> dict[K, Any]: ...
    @overload
    async def parallel(
        self,
        key: str,
        calls: Sequence[Call[Any] | Callable[[], Any]],
        *,
        concurrency: int = ...,
        return_exceptions: bool = ...,
    ) -> list[Any]: ...
    async def now(self, key: str) -> datetime:
        """The database's time in UTC, when this line first ran. It follows a test's clock."""

    async def patched(self, name: str, *, or_stored: str | None = None) -> bool:
        """Guard a change to a workflow that has executions in flight.

        It is False wherever this execution had already passed, True where it had not, and the same
        on every replay. One name may be used many times, as in a loop. With `or_stored`, it is also
        True if the step of that key is stored, which suits a step that once shipped unguarded.
        """

    async def sleep(self, key: str, duration: Duration) -> None:
        """Suspend for this long, holding no thread. Give a timedelta, or text such as "30s"."""

    async def sleep_until(self, key: str, when: datetime) -> None:
        """Suspend until this moment, which must have a time zone."""

    @overload
    async def wait_for_result(
        self, key: str, execution: Handle[R], *, timeout: Duration | None = ...
    ) -> R:
        """Suspend until any execution ends, and return its result. A timeout does not cancel it.

        Raises ExecutionFailed, ExecutionCancelled, WaitTimeout or ExecutionNotFound.
        """

    @overload
    async def wait_for_result(
        self, key: str, execution: ExecutionRef, *, timeout: Duration | None = ...
    ) -> Any: ...
    @overload
    async def wait_for_all(
        self,
        key: str,
        executions: Iterable[Handle[R]],
        *,
        timeout: Duration | None = ...,
        return_exceptions: Literal[False] = ...,
    ) -> list[R]:
        """Suspend until all have ended, and return their results in order.

        It raises the first failure in the list, or with `return_exceptions` returns each failure in
        place of that result. Raises WaitTimeout after `timeout`.
        """

    @overload
    async def wait_for_all(
        self,
        key: str,
        executions: Iterable[ExecutionRef],
        *,
        timeout: Duration | None = ...,
        return_exceptions: bool = ...,
    ) -> list[Any]: ...
    @overload
    def as_completed(
        self,
        key: str,
        executions: Iterable[Handle[R]],
        *,
        timeout: Duration | None = ...,
        return_exceptions: Literal[False] = ...,
    ) -> AsyncIterable[tuple[Handle[R], R]]:
        """Yield each execution with its result, in the order that they ended, on every replay.

        The loop may make keyed calls. A failure is raised in order or, with `return_exceptions`,
        given in place of a result. `timeout` is for them all, and cancels none.
        """

    @overload
    def as_completed(
        self,
        key: str,
        executions: Iterable[X],
        *,
        timeout: Duration | None = ...,
        return_exceptions: bool = ...,
    ) -> AsyncIterable[tuple[X, Any]]: ...
    async def subscribe(
        self,
        key: str,
        event: str,
        *,
        match: Mapping[str, Any] | None = None,
        since: datetime | None = None,
        returns: Any = None,
    ) -> EventSubscription[Any]:
        """Make an event a branch for `wait_for_any`. The options are those of `wait_for_event`."""

    @overload
    async def wait_for_event(
        self,
        key: str,
        event: str,
        *,
        match: Mapping[str, Any] | None = ...,
        since: datetime | None = ...,
        returns: type[R],
        timeout: Duration | None = ...,
    ) -> R:
        """Suspend until an event of this name comes, and return its payload.

        It takes the oldest that this execution has not read, even one that came before the call.

        - `match`: values that the payload's top-level fields must have.
        - `since`: how far back to look. By default, to when this execution was invoked.
        - `returns`: the type to read the payload as.
        - `timeout`: raise WaitTimeout after this long.
        """

    @overload
    async def wait_for_event(
        self,
        key: str,
        event: str,
        *,
        match: Mapping[str, Any] | None = ...,
        since: datetime | None = ...,
        returns: Any = ...,
        timeout: Duration | None = ...,
    ) -> Any: ...
    async def wait_for_any(
        self,
        key: str,
        branches: Mapping[str, EventSubscription[Any] | ExecutionRef],
        *,
        timeout: Duration | None = None,
    ) -> Winner:
        """Suspend until the first of several named subscriptions or executions has an outcome.

        The winner's `key` is its name, or "timeout". The subscriptions among them are closed.
        """

    @overload
    async def invoke(
        self,
        key: str,
        task: TakesNothing[R],
        *,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]:
        """Start a child, and return its handle without waiting for it.

        With `cancel_with_parent`, it is cancelled if this execution fails or is cancelled. It takes
        the options of `Durable.invoke`.
        """

    @overload
    async def invoke(
        self,
        key: str,
        task: TakesPayload[P, R],
        payload: P,
        *,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]: ...
    @overload
    async def invoke(
        self,
        key: str,
        task: TakesAnything[R],
        *,
        arguments: Mapping[str, Any],
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]: ...
    @overload
    async def invoke(
        self,
        key: str,
        task: str,
        payload: Any = ...,
        *,
        arguments: Mapping[str, Any] | None = ...,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[Any]: ...
    @overload
    async def invoke_many(
        self,
        key: str,
        task: TakesPayload[P, R],
        payloads: Iterable[P | Invocation[P]],
        *,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[R]]:
        """Start one child for each payload or bound task, as `invoke` does, in one commit."""

    @overload
    async def invoke_many(
        self,
        key: str,
        task: TakesAnything[R] | Items[R],
        payloads: Items[R] = ...,
        *,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[R]]: ...
    @overload
    async def invoke_many(
        self,
        key: str,
        task: str,
        payloads: Iterable[Any],
        *,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[Any]]: ...
    @overload
    async def invoke_and_wait(
        self,
        key: str,
        task: TakesNothing[R],
        *,
        timeout: Duration | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> R:
        """Start a child that is cancelled with this execution, and return its result.

        Raises ExecutionFailed or ExecutionCancelled. After `timeout`, it cancels the child and
        raises WaitTimeout. It takes the options of `Durable.invoke`.
        """

    @overload
    async def invoke_and_wait(
        self,
        key: str,
        task: TakesPayload[P, R],
        payload: P,
        *,
        timeout: Duration | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> R: ...
    @overload
    async def invoke_and_wait(
        self,
        key: str,
        task: TakesAnything[R],
        *,
        arguments: Mapping[str, Any],
        timeout: Duration | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> R: ...
    @overload
    async def invoke_and_wait(
        self,
        key: str,
        task: str,
        payload: Any = ...,
        *,
        arguments: Mapping[str, Any] | None = ...,
        timeout: Duration | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> Any: ...
    @overload
    async def map(
        self,
        key: str,
        task: TakesPayload[P, R],
        payloads: Iterable[P | Invocation[P]],
        *,
        concurrency: int | None = ...,
        timeout: Duration | None = ...,
        return_exceptions: Literal[False] = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[R]:
        """Run a linked child for each payload or bound task, at most `concurrency` at a time.

        The results are in the payloads' order, and failures are as in `wait_for_all`. At the
        `timeout` it cancels the open children, starts no more, and raises WaitTimeout.
        """

    @overload
    async def map(
        self,
        key: str,
        task: TakesAnything[R] | Items[R],
        payloads: Items[R] = ...,
        *,
        concurrency: int | None = ...,
        timeout: Duration | None = ...,
        return_exceptions: Literal[False] = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[R]: ...
    @overload
    async def map(
        self,
        key: str,
        task: TakesPayload[P, R],
        payloads: Iterable[P | Invocation[P]],
        *,
        concurrency: int | None = ...,
        timeout: Duration | None = ...,
        return_exceptions: bool,
        **options: Unpack[InvokeOptions],
    ) -> list[R | Exception]: ...
    @overload
    async def map(
        self,
        key: str,
        task: TakesAnything[R] | Items[R],
        payloads: Items[R] = ...,
        *,
        concurrency: int | None = ...,
        timeout: Duration | None = ...,
        return_exceptions: bool,
        **options: Unpack[InvokeOptions],
    ) -> list[R | Exception]: ...
    @overload
    async def map(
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
    async def emit(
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

    async def cancel(self, key: str, execution: ExecutionRef, *, reason: str | None = None) -> bool:
        """Cancel an execution. True if this call cancelled it. Raises ExecutionNotFound."""
