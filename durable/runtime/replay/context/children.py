"""The calls of a context that start or stop other work."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar, Unpack, overload
from uuid import UUID

from durable.models import StepKind
from durable.runtime.replay import children, commands
from durable.runtime.replay.context.base import BaseContext, keyed
from durable.runtime.replay.handle import Handle
from durable.services.executions.options import Invocation, InvokeOptions, Items, task_and_items
from durable.tasks import OMITTED, TakesAnything, TakesNothing, TakesPayload, unbound
from durable.values.durations import Duration
from durable.values.names import ExecutionRef

P = TypeVar("P")
R = TypeVar("R")


class ChildCalls(BaseContext):
    __slots__ = ()

    @overload
    def invoke(
        self,
        key: str,
        task: TakesNothing[R],
        *,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]: ...
    @overload
    def invoke(
        self,
        key: str,
        task: TakesPayload[P, R],
        payload: P,
        *,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]: ...
    @overload
    def invoke(
        self,
        key: str,
        task: TakesAnything[R],
        *,
        arguments: Mapping[str, Any],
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
        arguments: Mapping[str, Any] | None = ...,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[Any]: ...
    @keyed
    def invoke(
        self,
        key: str,
        task: Any,
        payload: Any = OMITTED,
        *,
        arguments: Mapping[str, Any] | None = None,
        cancel_with_parent: bool = False,
        **options: Unpack[InvokeOptions],
    ) -> Handle[Any]:
        """Start a child, and return its handle without waiting for it.

        With `cancel_with_parent`, it is cancelled if this execution fails or is cancelled. It takes
        the options of `Durable.invoke`.
        """
        task, payload = unbound(task, payload, arguments)
        return self._do(children.invoke_one, key, task, payload, cancel_with_parent, options)

    @overload
    def invoke_many(
        self,
        key: str,
        task: TakesPayload[P, R],
        payloads: Iterable[P | Invocation[P]],
        *,
        cancel_with_parent: bool = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[R]]: ...
    @overload
    def invoke_many(
        self,
        key: str,
        task: TakesAnything[R] | Items[R],
        payloads: Items[R] = ...,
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
        task: Any,
        payloads: Iterable[Any] = OMITTED,
        *,
        cancel_with_parent: bool = False,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[Any]]:
        """Start one child for each payload or bound task, as `invoke` does, in one commit."""
        kind, (task, payloads) = StepKind.INVOKE_MANY, task_and_items(task, payloads)
        return self._do(children.invoke, key, kind, task, payloads, cancel_with_parent, options)

    @overload
    def invoke_and_wait(
        self,
        key: str,
        task: TakesNothing[R],
        *,
        timeout: Duration | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> R: ...
    @overload
    def invoke_and_wait(
        self,
        key: str,
        task: TakesPayload[P, R],
        payload: P,
        *,
        timeout: Duration | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> R: ...
    @overload
    def invoke_and_wait(
        self,
        key: str,
        task: TakesAnything[R],
        *,
        arguments: Mapping[str, Any],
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
        arguments: Mapping[str, Any] | None = ...,
        timeout: Duration | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> Any: ...
    @keyed
    def invoke_and_wait(
        self,
        key: str,
        task: Any,
        payload: Any = OMITTED,
        *,
        arguments: Mapping[str, Any] | None = None,
        timeout: Duration | None = None,
        **options: Unpack[InvokeOptions],
    ) -> Any:
        """Start a child that is cancelled with this execution, and return its result.

        Raises ExecutionFailed or ExecutionCancelled. After `timeout`, it cancels the child and
        raises WaitTimeout. It takes the options of `Durable.invoke`.
        """
        task, payload = unbound(task, payload, arguments)
        return self._do(children.invoke_and_wait, key, task, payload, timeout, options)

    @overload
    def map(
        self,
        key: str,
        task: TakesPayload[P, R],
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
        task: TakesAnything[R] | Items[R],
        payloads: Items[R] = ...,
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
        task: TakesPayload[P, R],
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
        task: TakesAnything[R] | Items[R],
        payloads: Items[R] = ...,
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
        task: Any,
        payloads: Iterable[Any] = OMITTED,
        *,
        concurrency: int | None = None,
        timeout: Duration | None = None,
        return_exceptions: bool = False,
        **options: Unpack[InvokeOptions],
    ) -> list[Any]:
        """Run a linked child for each payload or bound task, at most `concurrency` at a time.

        The results are in the payloads' order, and failures are as in `wait_for_all`. At the
        `timeout` it cancels the open children, starts no more, and raises WaitTimeout.
        """
        task, payloads = task_and_items(task, payloads)
        return self._do(
            children.map_, key, task, payloads, concurrency, timeout, return_exceptions, options
        )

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
