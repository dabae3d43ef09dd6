"""Declaring an entity's tasks."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar, Unpack, cast, overload

from durable.errors import ConfigurationError
from durable.runtime.application import Application
from durable.runtime.replay.context import EntityContext
from durable.tasks import EntitySpec, EntityTaskOptions, Task, TaskOptions, declare

P = TypeVar("P")
R = TypeVar("R")
S = TypeVar("S")


class EntityTaskDecorator(Protocol[S]):
    @overload
    def __call__(self, handler: Callable[[EntityContext[S], P], R], /) -> Task[P, R]: ...
    @overload
    def __call__(self, handler: Callable[[EntityContext[S]], R], /) -> Task[None, R]: ...


class EntityType(Generic[S]):
    """What `app.entity` returns: state of type `S` under any id, changed by one call at a time."""

    def __init__(self, app: Application, spec: EntitySpec) -> None:
        if app.entities.setdefault(spec.name, spec) is not spec:
            raise ConfigurationError(f'there is already an entity named "{spec.name}": import it')
        self.name, self.spec, self._app = spec.name, spec, app

    @overload
    def task(
        self, handler: Callable[[EntityContext[S], P], R], /, **options: Unpack[EntityTaskOptions]
    ) -> Task[P, R]: ...
    @overload
    def task(
        self, handler: Callable[[EntityContext[S]], R], /, **options: Unpack[EntityTaskOptions]
    ) -> Task[None, R]: ...
    @overload
    def task(self, /, **options: Unpack[EntityTaskOptions]) -> EntityTaskDecorator[S]: ...
    def task(self, handler: Any = None, /, **options: Unpack[EntityTaskOptions]) -> Any:
        """Declare a handler, which is invoked with `entity_id=` and named "<entity>.<function>".

        It takes the options of `app.task`, except for `cron` and `on_event`.
        """

        def add(handler: Callable[..., Any]) -> Task[Any, Any]:
            return self._app.add_task(
                declare(handler, cast(TaskOptions, options), entity=self.spec)
            )

        return add if handler is None else add(handler)

    def __repr__(self) -> str:
        return f"<EntityType {self.name!r}>"
