"""The AsyncSession of a step, which is the step's own Session on the step's own connection.

SQLAlchemy runs an AsyncSession's work in a greenlet. While the session is lent, psycopg waits there
by yielding to the event loop. So the guard, the host's listeners and `held` apply as ever.
"""

import inspect
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import wraps
from typing import Any, NoReturn

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.util.concurrency import await_only, in_greenlet

from durable.db.liveness import Raw
from durable.db.on_loop import Waiter, acquire, to_the_end
from durable.db.sessions import HELD, replacing
from durable.errors import UsageError

_OUTLIVED = (
    "the session of a ctx.transaction was used after its function had ended: "
    "have the function await all that it starts"
)


@asynccontextmanager
async def lent_session(conn: sa.Connection) -> AsyncIterator[AsyncSession]:
    """For a step's connection, whose thread must leave it alone until the block has ended."""
    theirs, lent = HELD[conn], conn.connection.dbapi_connection
    raw: Raw = lent.connection  # type: ignore[union-attr]  # psycopg's own, even if `lent` wraps it
    turns, connection = Turns(raw), AsyncConnection(_NO_ENGINE, conn)
    session = _Lent(connection, sync_session_class=lambda **_: theirs)  # type: ignore[arg-type]
    unstarted = session.unstarted = []
    with (
        replacing(raw, lock=turns, wait=turns.wait),
        replacing(theirs, expire_on_commit=False),
        _with_async_results(theirs, conn),
    ):
        try:
            yield session
            if forgotten := next(filter(_is_unstarted, unstarted), None):
                name = forgotten.__name__  # type: ignore[attr-defined]
                raise UsageError(f"session.{name}() was never awaited: write await before it")
            await session.run_sync(_finish)
        finally:
            # A task that the function has left behind must not share the connection with the step.
            vars(session).clear()
            connection.sync_connection = None
            await turns.end()


def _finish(session: Session) -> None:
    session.flush()
    while savepoint := session.get_nested_transaction():
        savepoint.commit()  # or rolling it back later would undo the step's record


_Call = Coroutine[Any, Any, Any]


class _Lent(AsyncSession):
    unstarted: list[_Call]  # or the step would be stored without a write that was never awaited

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if vars(self) else UsageError(_OUTLIVED)


def _is_unstarted(call: _Call) -> bool:
    return inspect.getcoroutinestate(call) == inspect.CORO_CREATED


def _noted(method: Callable[..., _Call]) -> Callable[..., _Call]:
    @wraps(method)
    def make(session: _Lent, /, *args: Any, **kwargs: Any) -> _Call:
        calls = session.unstarted
        while calls and not _is_unstarted(calls[-1]):
            del calls[-1]
        calls.append(method(session, *args, **kwargs))
        return calls[-1]

    return make


# Not `commit`: the step commits in any case, and `is_async` knows a session by it.
for _name, _method in vars(AsyncSession).items():
    if inspect.iscoroutinefunction(_method) and not _name.startswith("_") and _name != "commit":
        setattr(_Lent, _name, _noted(_method))


async def _no_connection() -> NoReturn:
    raise UsageError("a step's session has only the step's connection: use an engine of your own")


_NO_ENGINE = create_async_engine("postgresql+psycopg://", async_creator=_no_connection)


class Turns:
    """In place of a connection's lock and its way of waiting, which would both block the loop."""

    def __init__(self, raw: Raw) -> None:
        self._lock, self._wait, self._waiter = raw.lock, raw.wait, Waiter(raw)
        self._loops_thread = threading.current_thread()
        self._has_ended = False

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        if in_greenlet():
            return await_only(self._waiter.exchange(*args, **kwargs))
        return self._wait(*args, **kwargs)

    def acquire(self, blocking: bool = True) -> bool:
        if self._has_ended:
            raise UsageError(_OUTLIVED)
        return self._lock.acquire(blocking)

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        if self.acquire(blocking=False):
            return
        if in_greenlet():
            await_only(acquire(self))
        elif threading.current_thread() is self._loops_thread:  # its holder needs the loop
            raise UsageError(
                "a blocking call needs the step's connection while an awaited one has it: "
                "await this one too, as with `await app.ainvoke(...)`"
            )
        else:
            self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    async def end(self) -> None:
        """Let the statement that is under way finish, and refuse those that wait for it."""
        self._has_ended = True
        if not self._lock.acquire(blocking=False):
            await to_the_end(acquire(self._lock))
        self.release()


class _Cursor:
    """SQLAlchemy's async results expect one more method of a cursor than psycopg's has."""

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    async def _async_soft_close(self) -> None:
        pass


@contextmanager
def _with_async_results(session: Session, conn: sa.Connection) -> Iterator[None]:
    def wrap(_: object, cursor: Any, text: str, values: Any, context: Any, many: bool) -> None:
        if context and context.cursor is cursor:
            context.cursor = _Cursor(cursor)

    def listen(target: object, name: str, listener: Any) -> None:
        if not sa.event.contains(target, name, listener):
            sa.event.listen(target, name, listener)
            undo.callback(sa.event.remove, target, name, listener)

    def began(_: object, transaction: object, other: sa.Connection) -> None:
        listen(other, "after_cursor_execute", wrap)

    with ExitStack() as undo:
        listen(conn, "after_cursor_execute", wrap)
        listen(session, "after_begin", began)  # a host's session may reach a second database
        yield
