"""The keyed calls of an async handler. They are those of a plain one, made through its sequencer.

Their types are in the stub beside this file, which `scripts/async_stub.py` writes.
"""

from collections.abc import AsyncIterator, Callable
from functools import partial, wraps
from typing import Any, NoReturn

from durable.errors import UsageError
from durable.runtime.replay.completions import Completions
from durable.runtime.replay.context.async_base import AsyncBaseContext
from durable.runtime.replay.context.children import ChildCalls
from durable.runtime.replay.context.steps import StepCalls
from durable.runtime.replay.context.waits import WaitCalls
from durable.runtime.replay.keyed_call import CallName, KeyedCall

_SUSPENDING = ("sleep", "wait_for_", "invoke_and_wait", "map", "continue_as_new", "as_completed")


def awaited(plain: Any, name: str | None = None) -> Callable[..., KeyedCall]:
    """The async form of a method that is `keyed`."""
    method, name = plain.__wrapped__, name or plain.__name__
    waits = name.startswith(_SUSPENDING)

    @wraps(method)
    def call(self: AsyncBaseContext, /, *args: Any, **kwargs: Any) -> KeyedCall:
        start = partial(method, self, *args, **kwargs)
        return KeyedCall(self._run, CallName(name, args, kwargs), start, waits)

    return call


class AwaitedCalls(AsyncBaseContext):
    __slots__ = ()

    def as_completed(self: Any, key: str, executions: Any, **options: Any) -> "_Completed":
        """As for a plain handler, with `async for`."""
        return _Completed(self, key, self._open_completions(key, executions, **options))


class _Completed:
    """Like any keyed call it may be awaited, though `async for` is enough."""

    def __init__(self, ctx: Any, key: str, opening: KeyedCall) -> None:
        self._ctx, self._key, self._opening = ctx, key, opening
        self._completions: Completions | None = None

    def __await__(self) -> Any:
        self._completions = self._completions or (yield from self._opening.__await__())
        return self

    def __iter__(self) -> NoReturn:
        raise UsageError(f'ctx.as_completed("{self._key}") is async here: write `async for`')

    async def __aiter__(self) -> AsyncIterator[tuple[Any, Any]]:
        await self
        assert self._completions is not None
        while self._completions.remaining:
            for each in await self._ctx._next_page(self._key, self._completions):
                yield each


for _calls in (StepCalls, WaitCalls, ChildCalls):
    for _name, _method in vars(_calls).items():
        if hasattr(_method, "__wrapped__"):
            setattr(AwaitedCalls, _name, awaited(_method, "as_completed" * _name.startswith("_")))
