"""What a handler is given. Its calls are in the modules beside this one, by subject."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from durable.runtime.replay.context.children import ChildCalls
from durable.runtime.replay.context.steps import StepCalls
from durable.runtime.replay.context.waits import WaitCalls
from durable.runtime.replay.state import changed_in_a_step

S = TypeVar("S")


class Context(WaitCalls, ChildCalls, StepCalls):
    """A handler's first argument, through which it makes steps, sleeps, waits and children.

    A handler starts again from the top after each sleep, wait, failure and crash. A call that takes
    a `key` happens once, and after that returns what it stored. A run may use each key only once,
    and a step's function may make no call that takes one.
    """

    __slots__ = ()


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
