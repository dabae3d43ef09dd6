"""Declaring an entity's tasks."""

from collections.abc import Callable, Collection
from datetime import date, time, timedelta
from enum import Enum
from typing import (
    Any,
    ClassVar,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    SupportsFloat,
    TypeVar,
    Unpack,
    cast,
    overload,
)
from uuid import UUID

from pydantic import BaseModel

from durable.errors import ConfigurationError
from durable.runtime.application import Application
from durable.runtime.replay.context import AsyncEntityContext, EntityContext
from durable.tasks import EntitySpec, EntityTaskOptions, Task, TaskOptions, declare

A = ParamSpec("A")
R = TypeVar("R")
S = TypeVar("S")


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


# A first parameter that is surely no context, so that one of another entity is still rejected.
_Scalar = SupportsFloat | int | UUID | date | time | timedelta | Enum | None
V = TypeVar("V", bound=_Scalar | Collection[Any] | BaseModel | _Dataclass)


class EntityTaskDecorator(Protocol[S]):
    @overload
    def __call__(
        self, handler: Callable[Concatenate[EntityContext[S], A], R], /
    ) -> Task[Concatenate[EntityContext[S], A], R]: ...
    @overload
    def __call__(
        self, handler: Callable[Concatenate[AsyncEntityContext[S], A], R], /
    ) -> Task[Concatenate[AsyncEntityContext[S], A], R]: ...
    @overload
    def __call__(
        self, handler: Callable[Concatenate[V, A], R], /
    ) -> Task[Concatenate[V, A], R]: ...
    @overload
    def __call__(self, handler: Callable[[], R], /) -> Task[[], R]: ...


class EntityType(Generic[S]):
    """What `app.entity` returns: state of type `S` under any id, changed by one call at a time."""

    def __init__(self, app: Application, spec: EntitySpec) -> None:
        if app.entities.setdefault(spec.name, spec) is not spec:
            raise ConfigurationError(f'there is already an entity named "{spec.name}": import it')
        self.name, self.spec, self._app = spec.name, spec, app

    @overload
    def task(
        self,
        handler: Callable[Concatenate[EntityContext[S], A], R],
        /,
        **options: Unpack[EntityTaskOptions],
    ) -> Task[Concatenate[EntityContext[S], A], R]: ...
    @overload
    def task(
        self,
        handler: Callable[Concatenate[AsyncEntityContext[S], A], R],
        /,
        **options: Unpack[EntityTaskOptions],
    ) -> Task[Concatenate[AsyncEntityContext[S], A], R]: ...
    @overload
    def task(
        self, handler: Callable[Concatenate[V, A], R], /, **options: Unpack[EntityTaskOptions]
    ) -> Task[Concatenate[V, A], R]: ...
    @overload
    def task(
        self, handler: Callable[[], R], /, **options: Unpack[EntityTaskOptions]
    ) -> Task[[], R]: ...
    @overload
    def task(self, /, **options: Unpack[EntityTaskOptions]) -> EntityTaskDecorator[S]: ...
    def task(self, handler: Any = None, /, **options: Unpack[EntityTaskOptions]) -> Any:
        """Declare a handler, which is invoked with `entity_id=` and named "<entity>.<function>".

        It takes the options of `app.task`, except for those of a schedule and `on_event`.
        """

        def add(handler: Callable[..., Any]) -> Task[Any, Any]:
            return self._app.add_task(
                declare(handler, cast(TaskOptions, options), entity=self.spec)
            )

        return add if handler is None else add(handler)

    def __repr__(self) -> str:
        return f"<EntityType {self.name!r}>"
