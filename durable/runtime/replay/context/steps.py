"""The calls of a context that do work of its own: steps, sleeps, and a new start."""

from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, NoReturn, TypeVar, TypeVarTuple, Unpack, cast, overload

from sqlalchemy.orm import Session

from durable.runtime.replay import commands, parallel, patches, steps, transactions
from durable.runtime.replay.calls import Call, StepCall, StepOptions
from durable.runtime.replay.context.base import BaseContext, keyed
from durable.tasks import OMITTED, payload_or_arguments
from durable.values import durations
from durable.values.durations import Duration

R = TypeVar("R")
K = TypeVar("K")
Args = TypeVarTuple("Args")


class StepCalls(BaseContext):
    __slots__ = ()

    @keyed
    def continue_as_new(
        self, payload: Any = OMITTED, *, arguments: Mapping[str, Any] | None = None
    ) -> NoReturn:
        """Drop this execution's steps, and start its handler afresh with this payload.

        For arguments, give it `arguments=`, or its own task bound to them. It never returns. The
        id, the waiters, open children and unread events all stay, and recorded compensations are
        dropped. Use it so that an endless loop stays quick.
        """
        given = payload_or_arguments(payload, arguments)
        return self._do(commands.continue_as_new, given)  # type: ignore[misc]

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

    @keyed
    def transaction(
        self,
        key: str,
        fn: Callable[[Session, *Args], R],
        *args: *Args,
        **options: Unpack[StepOptions],
    ) -> R:
        """A step that calls `fn(session, *args)`. Its database writes happen exactly once.

        They commit together with the step's record. The function itself may run again, so call
        outside services from a `step`. It takes the options of `step`, and raises as that does.
        """
        call = StepCall(fn, args, options)
        return cast(R, self._do(steps.step, key, call, transactions.TransactionalAttempt))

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
        """Run steps side by side, and return a dict for a dict or a list for a list.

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
        return self._do(steps.sleep, key, lambda: durations.duration(duration, "duration"))

    @keyed
    def sleep_until(self, key: str, when: datetime) -> None:
        """Suspend until this moment, which must have a time zone."""
        return self._do(steps.sleep, key, lambda: durations.moment(when, "when"))
