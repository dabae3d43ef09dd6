"""`ctx.cancel_event`, which a thread or a coroutine can wait for."""

import asyncio
import threading
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from durable.runtime.loop import EventLoop


class CancelEvent(threading.Event):
    """A `threading.Event` that async code can await."""

    def __init__(self, loop: EventLoop) -> None:
        super().__init__()
        self._loop = loop
        self._on_the_loop: asyncio.Event | None = None

    def set(self) -> None:
        super().set()
        if self._on_the_loop:
            self._loop.post(self._on_the_loop.set)

    def __await__(self) -> Generator[Any, Any, bool]:
        return self._wait_on_the_loop(None).__await__()

    async def _wait_on_the_loop(self, timeout: float | None) -> bool:
        self._on_the_loop = self._on_the_loop or asyncio.Event()
        if not self.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._on_the_loop.wait()
        return self.is_set()


class AsyncCancelEvent(CancelEvent):
    """An async handler's. `wait` is to be awaited on the loop, and blocks in a plain function."""

    def wait(self, timeout: float | None = None) -> Any:
        return self._wait_on_the_loop(timeout) if self._loop.is_current else super().wait(timeout)
