"""Blocking code on a thread, in a transaction that belongs to an event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import psycopg
import sqlalchemy as sa
from psycopg.rows import tuple_row

from durable.db.on_loop import Waiter, to_the_end
from durable.sql.cursors import Cursor
from durable.sql.transaction import STANDS_FOR, SessionLike

T = TypeVar("T")


class _View(psycopg.Connection[Any]):
    """Another connection's session and prepared statements. Only that one ends its transaction.

    The loop does all of the talking, so that it may close the connection at any moment.
    """

    def __init__(self, theirs: psycopg.BaseConnection[Any]) -> None:
        vars(self).update(vars(theirs), lock=threading.Lock(), wait=self._wait_on_the_loop)
        self.cursor_factory, self.row_factory = Cursor, tuple_row
        self._waiter, self._loop = Waiter(theirs), asyncio.get_running_loop()
        self._exchange: asyncio.Task[Any] | None = None
        self._is_stopped = False

    def _leave_to_its_owner(self, *args: Any, **kwargs: Any) -> None:
        pass

    commit = rollback = close = add_notice_handler = __del__ = _leave_to_its_owner

    def stop(self) -> None:
        self._is_stopped = True
        if self._exchange:
            self._exchange.cancel()

    def _wait_on_the_loop(self, *args: Any, **kwargs: Any) -> Any:
        async def exchange() -> Any:
            if self._is_stopped:
                raise asyncio.CancelledError
            self._exchange = asyncio.current_task()
            return await self._waiter.exchange(*args, **kwargs)

        return asyncio.run_coroutine_threadsafe(exchange(), self._loop).result()


_view: ContextVar[_View] = ContextVar("durable_view")
# One for each of the host's, since `joined` knows a server by its engine.
_engines: WeakKeyDictionary[sa.Engine, sa.Engine] = WeakKeyDictionary()


@cache
def _engine() -> sa.Engine:
    engine = sa.create_engine(
        "postgresql+psycopg://",
        creator=lambda: _view.get(),
        poolclass=sa.NullPool,
        use_native_hstore=False,
        hide_parameters=True,
    )
    # Each Connection counts its savepoints from 1, and one of ours must not hide the owner's.
    preparer: Any = engine.dialect.identifier_preparer
    as_usual = preparer.format_savepoint
    preparer.format_savepoint = lambda *args: f"durable_{as_usual(*args)}"
    return engine


async def call_on_view(
    call: Callable[[sa.Connection], T],
    raw: psycopg.BaseConnection[Any],
    engine: sa.Engine,
    stands_for: SessionLike,
) -> T:
    """Hold the lock of `raw` meanwhile. A cancellation stops the call at any of its statements."""
    view, outcome = _View(raw), Future[T]()
    if engine not in _engines:
        _engines[engine] = _engine().execution_options()

    def work() -> None:
        _view.set(view)
        try:
            with _engines[engine].connect() as conn:
                result = call(conn.execution_options(**{STANDS_FOR: stands_for}))
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)

    # Not from a pool, which could fill with calls that wait for this transaction's row locks.
    name, context = "durable-joined-call", copy_context()
    threading.Thread(target=context.run, args=[work], name=name, daemon=True).start()
    return await to_the_end(asyncio.wrap_future(outcome), on_cancel=view.stop)
