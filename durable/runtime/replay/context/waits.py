"""The calls of a context that wait for results and events."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Literal, TypeVar, overload

from durable.runtime.replay import waits
from durable.runtime.replay.completions import Completions
from durable.runtime.replay.context.base import BaseContext, keyed
from durable.runtime.replay.handle import Handle
from durable.runtime.replay.waits import EventSubscription, Winner
from durable.values.durations import Duration
from durable.values.names import ExecutionRef

R = TypeVar("R")
X = TypeVar("X", bound=ExecutionRef)


class WaitCalls(BaseContext):
    __slots__ = ()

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
        completions = self._open_completions(
            key, executions, timeout=timeout, return_exceptions=return_exceptions
        )

        def each() -> Iterator[tuple[Any, Any]]:
            while completions.remaining:
                yield from self._next_page(key, completions)

        return each()

    @keyed
    def _open_completions(
        self,
        key: str,
        executions: Iterable[Any],
        *,
        timeout: Duration | None = None,
        return_exceptions: bool = False,
    ) -> Completions:
        completions = Completions(self._run, key, timeout, return_exceptions)
        return self._do(lambda _: completions.open(executions))

    @keyed
    def _next_page(self, key: str, completions: Completions) -> list[tuple[Any, Any]]:
        return self._do(lambda _: completions.next_page())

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
