"""Telling asgiref which loop and which thread to use. Django's async ORM is `sync_to_async`."""

import asyncio
import os
from collections.abc import Coroutine
from concurrent.futures import Executor
from contextvars import Token
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext, async_to_sync


def block_on(executor: Executor | None) -> Token[Any]:
    """Send this context's `sync_to_async` calls there, or with None to asgiref's own thread."""
    context: Any = None
    if executor:
        SyncToAsync.context_to_thread_executor[context := ThreadSensitiveContext()] = executor
    return SyncToAsync.thread_sensitive_context.set(context)


def run_async(coroutine: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop) -> Any:
    """The async ORM then works on this thread, and so on its connection and in its transaction."""

    async def awaited() -> Any:
        return await coroutine

    if not loop.is_running():  # its thread has only just started, and asgiref would make another
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
    # asgiref takes a loop only from a thread that it has started itself.
    told = vars(SyncToAsync.threadlocal)
    before = dict(told)
    told.update(main_event_loop=loop, main_event_loop_pid=os.getpid(), task_context=None)
    try:
        return async_to_sync(awaited)()
    finally:
        told.clear()
        told.update(before)
