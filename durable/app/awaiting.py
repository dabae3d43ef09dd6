"""The calls that async code awaits. Each is its plain twin, made without blocking the loop."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar, Unpack, overload
from uuid import UUID

from durable.app.calling import Calling
from durable.app.operating import Operating
from durable.models import Execution
from durable.runtime.async_calls import AsyncSessionLike, awaited
from durable.runtime.entities import EntityType
from durable.runtime.replay.handle import Handle
from durable.services.executions.options import Invocation, InvokeOptions, Items
from durable.tasks import OMITTED, TakesAnything, TakesNothing, TakesPayload
from durable.values.names import EntityId, ExecutionRef

P = TypeVar("P")
R = TypeVar("R")
S = TypeVar("S")


class Awaiting(Operating, Calling):
    @overload
    async def ainvoke(
        self,
        task: TakesNothing[R],
        *,
        session: "AsyncSessionLike | None" = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]: ...
    @overload
    async def ainvoke(
        self,
        task: TakesPayload[P, R],
        payload: P,
        *,
        session: "AsyncSessionLike | None" = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]: ...
    @overload
    async def ainvoke(
        self,
        task: TakesAnything[R],
        *,
        arguments: Mapping[str, Any],
        session: "AsyncSessionLike | None" = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]: ...
    @overload
    async def ainvoke(
        self,
        task: str,
        payload: Any = ...,
        *,
        arguments: Mapping[str, Any] | None = ...,
        session: "AsyncSessionLike | None" = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[Any]: ...
    async def ainvoke(
        self,
        task: Any,
        payload: Any = OMITTED,
        *,
        arguments: Mapping[str, Any] | None = None,
        session: "AsyncSessionLike | None" = None,
        **options: Unpack[InvokeOptions],
    ) -> Handle[Any]:
        """As `invoke`. Its `session` is an AsyncSession, a scoped one or an AsyncConnection.

        If it is cancelled, a transaction that it has joined can only be rolled back. Without one,
        the execution may still start.
        """
        call = partial(self.invoke, task, payload, arguments=arguments, **options)
        return await awaited(self, call, session)

    @overload
    async def ainvoke_many(
        self,
        task: TakesPayload[P, R],
        payloads: Iterable[P | Invocation[P]],
        *,
        session: "AsyncSessionLike | None" = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[R]]: ...
    @overload
    async def ainvoke_many(
        self,
        task: TakesAnything[R] | Items[R],
        payloads: Items[R] = ...,
        *,
        session: "AsyncSessionLike | None" = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[R]]: ...
    @overload
    async def ainvoke_many(
        self,
        task: str,
        payloads: Iterable[Any],
        *,
        session: "AsyncSessionLike | None" = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[Any]]: ...
    async def ainvoke_many(
        self,
        task: Any,
        payloads: Iterable[Any] = OMITTED,
        *,
        session: "AsyncSessionLike | None" = None,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[Any]]:
        """As `invoke_many`, with the `session` of `ainvoke`."""
        return await awaited(self, partial(self.invoke_many, task, payloads, **options), session)

    async def aemit(
        self,
        name: str,
        payload: Any = None,
        *,
        to: ExecutionRef | None = None,
        dedupe_key: str | None = None,
        meta: Mapping[str, Any] | None = None,
        session: "AsyncSessionLike | None" = None,
    ) -> UUID:
        """As `emit`, with the `session` of `ainvoke`."""
        call = partial(self.emit, name, payload, to=to, dedupe_key=dedupe_key, meta=meta)
        return await awaited(self, call, session)

    async def acancel(
        self,
        execution: ExecutionRef,
        *,
        reason: str | None = None,
        session: "AsyncSessionLike | None" = None,
    ) -> bool:
        """As `cancel`, with the `session` of `ainvoke`."""
        return await awaited(self, partial(self.cancel, execution, reason=reason), session)

    async def aget_execution(
        self, execution: ExecutionRef, *, session: "AsyncSessionLike | None" = None
    ) -> Execution:
        """As `get_execution`, with the `session` of `ainvoke`."""
        return await awaited(self, partial(self.get_execution, execution), session, writes=False)

    @overload
    async def aget_state(
        self,
        entity: EntityType[S],
        entity_id: EntityId,
        *,
        session: "AsyncSessionLike | None" = ...,
    ) -> S | None: ...
    @overload
    async def aget_state(
        self, entity: str, entity_id: EntityId, *, session: "AsyncSessionLike | None" = ...
    ) -> Any: ...
    async def aget_state(
        self,
        entity: EntityType[Any] | str,
        entity_id: EntityId,
        *,
        session: "AsyncSessionLike | None" = None,
    ) -> Any:
        """As `get_state`, with the `session` of `ainvoke`."""
        return await awaited(
            self, partial(self.get_state, entity, entity_id), session, writes=False
        )
