"""What a keyed call of an async handler returns: a coroutine that knows if it is not awaited."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Coroutine, Generator
from typing import Any, NoReturn

from durable.errors import UsageError
from durable.runtime.replay.driver import Engine
from durable.runtime.replay.run import Interrupt, Run

log = logging.getLogger("durable")


class CallName:
    """Spelled only for a message."""

    __slots__ = ("_args", "_kwargs", "_method")

    def __init__(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._method, self._args, self._kwargs = method, args, kwargs

    def __str__(self) -> str:
        key = self._args[0] if self._args else self._kwargs.get("key")
        is_named = isinstance(key, str) and self._method != "continue_as_new"
        return f'ctx.{self._method}("{key:.200}")' if is_named else f"ctx.{self._method}()"


class KeyedCall(Coroutine[Any, Any, Any]):
    __slots__ = ("_coroutine", "_failures", "_maker", "_name", "_run", "_start", "_waits")

    def __init__(
        self, run: Run, name: CallName, start: Callable[[], Engine[Any]], waits: bool
    ) -> None:
        self._run, self._name, self._start, self._waits = run, name, start, waits
        self._coroutine: Coroutine[Any, Any, Any] | None = None
        if sequencer := run.sequencer:
            self._failures = sequencer.lost.failures
            self._maker = asyncio.current_task(run.writer.loop.aio)
            sequencer.lost.unstarted += 1

    def _begin(self) -> Coroutine[Any, Any, Any]:
        if self._coroutine is None:
            run = self._run
            if not (sequencer := run.sequencer):
                self._coroutine = self._too_late()
                return self._coroutine
            sequencer.lost.unstarted -= 1
            if run.open_steps.current or not run.writer.loop.is_current:
                self._coroutine = self._misplaced()
            else:
                self._coroutine = sequencer.call(self._name, self._start, self._waits, self._maker)
        return self._coroutine

    async def _too_late(self) -> NoReturn:
        if not (self._run.outcome or self._run.misuse):
            message = "%r %s has ended, so %r is not made: await every task that it starts"
            log.error(message, self._run.task.name, self._run.claim.id, str(self._name))
        await asyncio.sleep(0)  # or a loop that catches this would never let others run
        raise asyncio.CancelledError

    async def _misplaced(self) -> NoReturn:
        self._refuse(
            f'was called inside step "{step.key}", which a replay skips: move the call out into '
            "the handler"
            if (step := self._run.open_steps.current)
            else "was awaited on another event loop than the handler's, so its order would depend "
            "on timing: use asyncio.gather to run steps side by side"
        )

    def _refuse(self, why: str) -> NoReturn:
        self._run.note_misuse(error := UsageError(f"{self._name} {why}"))
        raise Interrupt from error

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._begin().__await__()

    def send(self, value: Any, /) -> Any:
        return self._begin().send(value)

    def throw(self, error: Any, /, *rest: Any) -> Any:
        is_cancelled = self._coroutine is None and isinstance(error, asyncio.CancelledError)
        if is_cancelled and self._run.sequencer:  # before its task had started
            self._run.sequencer.note_cancelled(self._name, self._failures)
        return self._begin().throw(error, *rest)

    def close(self) -> None:
        self._begin().close()

    def __getattr__(self, name: str) -> Any:
        """anyio looks at `cr_frame` and the like, to tell whether a task has started."""
        if not name.startswith("cr_"):
            if name.startswith(("_", "gi_")):  # the repr of a task tries a generator's names
                raise AttributeError(name)
            self._refuse(f"was asked for .{name}, and is not yet a result: write await before it")
        return getattr(self._coroutine or _Unstarted, name)

    def __bool__(self) -> bool:
        here: Any = inspect.currentframe()
        if here.f_back.f_globals.get("__package__") == "asyncio":  # describing its task
            return True
        self._refuse("was tested for truth, and is not yet a result: write await before it")

    def __getitem__(self, index: object) -> NoReturn:
        self._refuse("was asked for an item, and is not yet a result: write await before it")

    def __del__(self) -> None:
        if self._coroutine is None and (sequencer := self._run.sequencer):
            sequencer.lost.note_dropped(self._name, self._failures)

    def __repr__(self) -> str:
        return f"<{self._name}>"


class _Unstarted:
    """What `inspect.getcoroutinestate` takes for a coroutine that has been created."""

    cr_running = cr_suspended = False
    cr_frame = object()
