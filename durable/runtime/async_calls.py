"""Making a blocking call on an app for async code: on which thread, and in whose transaction."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from durable.db import joining
from durable.db.on_loop import line_for, to_the_end
from durable.errors import ConfigurationError
from durable.runtime.caller import Caller, replayed_run
from durable.runtime.loop import caught_async, uncaught
from durable.runtime.replay.driver import Awaited, reply_to
from durable.runtime.replay.transactions import OPEN_TRANSACTION
from durable.sql.transaction import is_async

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

T = TypeVar("T")
AsyncSessionLike: TypeAlias = "AsyncSession | async_scoped_session[Any] | AsyncConnection"


@cache
def _threads() -> ThreadPoolExecutor:
    """Not the loop's own, which may be full of slow work. More would only wait for a connection."""
    return ThreadPoolExecutor(20, "durable-call")


os.register_at_fork(after_in_child=_threads.cache_clear)


async def awaited(
    app: Caller, call: Callable[..., T], session: "AsyncSessionLike | None", *, writes: bool = True
) -> T:
    """`call` is one of the app's methods, and lacks only its `session=`."""
    if session is not None and not is_async(session):
        raise ConfigurationError(
            "an awaited call takes an AsyncSession or AsyncConnection as session=, and got "
            f"{type(session).__name__}. A plain Session goes to the plain call, such as "
            "app.invoke. Inside a ctx.transaction, leave session= out"
        )
    own = session() if callable(session) else session  # a scoped one goes by the caller's task
    if not writes or (run := replayed_run()) is None:
        return await _make(app, call, own)
    # The run notes each call before its next keyed one, and its replay must find them all there.
    if run.sequencer and run.writer.loop.is_current:

        async def start() -> Any:
            return uncaught(await reply_to(Awaited(caught_async(_make(app, call, own)))))

        return cast(T, await run.sequencer.call("a call on the app", start, waits=False))
    async with line_for(run):
        return await to_the_end(_make(app, call, own))


async def _make(
    app: Caller, call: Callable[..., T], session: "AsyncSession | AsyncConnection | None"
) -> T:
    if session is not None:
        return await joining.in_session(call, session)
    if (step := OPEN_TRANSACTION.get()) and step.is_on(app.database):
        return await joining.in_step(call, step.transaction)
    if app.ambient:
        return await app.ambient.on_its_thread(call)
    return await asyncio.get_running_loop().run_in_executor(_threads(), copy_context().run, call)
