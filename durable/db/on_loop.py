"""Letting an event loop do the waiting for a psycopg connection of either kind."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import psycopg
from psycopg.abc import PQGen
from psycopg.pq import TransactionStatus

T = TypeVar("T")

_lines: WeakValueDictionary[tuple[int, int], asyncio.Lock] = WeakValueDictionary()


class Waiter(psycopg.AsyncConnection[Any]):
    """Only waits on another connection's socket, which stays that one's to close."""

    def __init__(self, theirs: psycopg.BaseConnection[Any]) -> None:
        vars(self).update(vars(theirs))  # psycopg's own would take over its notices

    def __del__(self) -> None:  # type: ignore[override]
        pass

    async def exchange(self, steps: PQGen[T], *args: Any, **kwargs: Any) -> T:
        """If it is cancelled, so is the statement. The connection is then free, or closed."""
        try:
            return await psycopg.AsyncConnection.wait(self, steps, *args, **kwargs)
        except BaseException:
            if self.pgconn.transaction_status == TransactionStatus.ACTIVE:
                self.pgconn.finish()
            raise


def line_for(shared: object) -> asyncio.Lock:
    """Calls that share something take it one at a time, in the order in which they were made."""
    return _lines.setdefault((id(asyncio.get_running_loop()), id(shared)), asyncio.Lock())


async def acquire(lock: Any) -> None:
    """A lock of `threading`. It is seldom taken, and only for a statement or a call."""
    while not lock.acquire(blocking=False):
        await asyncio.sleep(0.001)


async def to_the_end(work: Awaitable[T], on_cancel: Callable[[], None] = lambda: None) -> T:
    """A cancellation takes effect only once the work is over."""
    future, cancelled = asyncio.ensure_future(work), None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            if not cancelled:
                on_cancel()
            cancelled = error
    if cancelled:
        raise cancelled from (None if future.cancelled() else future.exception())
    return future.result()
