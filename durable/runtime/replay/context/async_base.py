"""The calls of an async handler that take no key. None of them waits on the event loop."""

import asyncio
from collections.abc import Callable, Generator
from contextvars import copy_context
from functools import partial
from typing import Any, cast

from durable.runtime.loop import Caught, uncaught
from durable.runtime.replay import output
from durable.runtime.replay.cancel_event import AsyncCancelEvent
from durable.runtime.replay.clearance import require_claim
from durable.runtime.replay.context.base import BaseContext
from durable.runtime.replay.driver import Engine, LoopDriver
from durable.runtime.replay.run import Run


class Confirmation:
    """The call has been made. Await this to wait for the database too."""

    __slots__ = ("_confirm", "_run")

    def __init__(self, run: Run, confirm: Callable[[Run], Engine[None]]) -> None:
        self._run, self._confirm = run, confirm

    def __await__(self) -> Generator[Any, Any, None]:
        run = self._run
        if not run.is_dry:
            ended: asyncio.Future[Caught] = run.writer.loop.aio.create_future()
            done = partial(_pass_on, ended)
            LoopDriver(run.writer, self._confirm(run), copy_context(), done).resume()
            uncaught((yield from ended))


def _pass_on(future: "asyncio.Future[Caught]", result: Any, error: BaseException | None) -> None:
    if not future.cancelled():
        future.set_result((result, error))


class AsyncBaseContext(BaseContext):
    __slots__ = ()
    _cancel_event = AsyncCancelEvent

    def _do(self, call: Callable[..., Engine[Any]], *args: Any) -> Any:  # type: ignore[override]
        return call(self._run, *args)  # for the sequencer to drive

    def _confirmation(self, confirm: Callable[[Run], Engine[None]]) -> Confirmation:
        """On a thread the call has waited, and returns None as it does for a plain handler."""
        is_awaitable = self._run.writer.loop.is_current
        return cast(Confirmation, Confirmation(self._run, confirm) if is_awaitable else None)

    @property
    def cancel_event(self) -> AsyncCancelEvent:
        """An event that is set when `cancelled` turns true. Await it, or its `wait(timeout)`."""
        return cast(AsyncCancelEvent, super().cancel_event)

    def checkpoint(self) -> Confirmation:  # type: ignore[override]
        """Stop here if this run is known to have to. Await it to ask the database as well."""
        super().checkpoint()
        return self._confirmation(require_claim)

    def set_progress(self, value: Any) -> Confirmation:  # type: ignore[override]
        """As for a plain handler. It is stored within moments, or await it to be sure."""
        super().set_progress(value)
        return self._confirmation(output.flush)

    def publish(self, value: Any) -> Confirmation:  # type: ignore[override]
        """As for a plain handler. Await it to wait until it is stored."""
        super().publish(value)
        return self._confirmation(output.flush)
