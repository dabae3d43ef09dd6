"""What a handler is given. Its calls are in the modules beside this one, by subject."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar, Unpack, cast

from durable.errors import CODE_FAULTS
from durable.runtime.replay import timers
from durable.runtime.replay.context.awaited import AwaitedCalls
from durable.runtime.replay.context.base import BaseContext
from durable.runtime.replay.context.children import ChildCalls
from durable.runtime.replay.context.steps import StepCalls
from durable.runtime.replay.context.waits import WaitCalls
from durable.runtime.replay.state import changed_in_a_step
from durable.runtime.replay.timers import TimerOptions
from durable.tasks import OMITTED, BoundTask, TaskRef, unbound

S = TypeVar("S")


class Context(WaitCalls, ChildCalls, StepCalls):
    """A handler's first argument, through which it makes steps, sleeps, waits and children.

    A handler starts again from the top after each sleep, wait, failure and crash. A call that takes
    a `key` happens once, and after that returns what it stored. A run may use each key only once,
    and a step's function may make no call that takes one.
    """

    __slots__ = ()


class EntityCalls(BaseContext, Generic[S]):
    __slots__ = ()

    @property
    def entity_id(self) -> str:
        """The id that was called, as text."""
        assert self._run.claim.turn is not None
        return self._run.claim.turn.entity_id

    @property
    def state(self) -> S:
        """The state as this call found it. Change it in the handler, and never inside a step.

        It is saved in the commit that completes the call. Setting it to None deletes it, and
        removes the entity's timers.
        """
        assert self._run.state is not None
        return cast(S, self._run.state.value)

    @state.setter
    def state(self, value: S | None) -> None:
        assert self._run.state is not None
        if step := self._run.open_steps.current:
            raise changed_in_a_step(step.key)
        self._run.state.value = value

    def schedule(
        self,
        name: str,
        task: TaskRef | BoundTask[Any],
        payload: Any = OMITTED,
        *,
        arguments: Mapping[str, Any] | None = None,
        **options: Unpack[TimerOptions],
    ) -> None:
        """Set or replace this id's timer of this name, which calls one of the entity's tasks.

        It takes effect in the commit that completes the call, and is refused inside a step.

        - `every`, `cron`: it repeats. Set again with the same, it keeps its ticks.
        - `delay`, `run_at`: it ticks once. A delay starts anew each time that it is set.
        - `start`, `timezone`, `jitter`, `catch_up`, `queue`, `group`, `meta`: as for
          `app.schedule`, but by default every missed tick runs, and ticks have this call's `meta`.
        """
        try:
            timers.schedule(self._run, name, *unbound(task, payload, arguments), options)
        except CODE_FAULTS as error:  # so that no `except` lets the call complete without it
            self._run.note_misuse(error)
            raise

    def unschedule(self, name: str) -> None:
        """Remove this id's timer of this name, if it has one, and drop its ticks that are in line.

        It takes effect in the commit that completes the call, and is refused inside a step.
        """
        timers.unschedule(self._run, name)


class EntityContext(Context, EntityCalls[S]):
    """What a task of an entity is given: a `Context` with the entity's id, state and timers."""

    __slots__ = ()


class AsyncContext(AwaitedCalls):
    """What an `async def` handler is given: the calls of `Context`, awaited if they take a key.

    Steps may overlap, as under `asyncio.gather`, and a replay gives their outcomes in the same
    order. A sleep or a wait may overlap with no other call.
    """

    __slots__ = ()


class AsyncEntityContext(AsyncContext, EntityCalls[S]):
    """An `AsyncContext` with an entity's id, state and timers, for an `async def` task of that."""

    __slots__ = ()
