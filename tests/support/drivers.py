"""Running a test's plain handlers as `async def` ones, so that one source tests both drivers.

The handler that the engine sees is a coroutine. It runs the test's function on a thread, which may
block at a gate as it likes, and awaits each of that function's calls on its `AsyncContext`.
"""

import asyncio
import threading
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import replace
from functools import partial, wraps

from durable import AsyncContext
from durable.runtime.loop import caught, caught_async, uncaught
from durable.runtime.replay.run import Interrupt
from durable.values.signatures import AnyContext


def as_async(task):
    if task.is_async:
        return task
    plain, takes_context = task.handler, task.signature.takes_context

    @wraps(plain)
    async def handler(*args, **kwargs):
        bridge = _Bridge(args[0] if takes_context else None)
        given = (bridge, *args[1:]) if takes_context else args
        return await bridge.run(partial(plain, *given, **kwargs))

    return replace(task, handler=handler)


class _Bridge(AnyContext):
    """A plain context, whose calls are made by the async handler's own task."""

    def __init__(self, ctx):
        vars(self).update(_ctx=ctx, _loop=asyncio.get_running_loop(), _calls=asyncio.Queue())

    async def run(self, function):
        def work():
            outcome = caught(function)
            self._loop.call_soon_threadsafe(self._calls.put_nowait, (None, outcome))

        thread = threading.Thread(target=copy_context().run, args=[work], daemon=True)
        vars(self)["_thread"] = thread
        self._thread.start()
        while True:
            asked, cancelled = await caught_async(self._calls.get())
            if cancelled:  # the function hears of that at its next call
                continue
            call, reply = asked
            if call is None:
                return uncaught(reply)
            reply.set_result(await caught_async(call()))

    def _make(self, call):
        async def with_its_variables(context):
            for variable, value in context.items():
                variable.set(value)
            return await call()

        if threading.current_thread() is self._thread:
            asked = partial(with_its_variables, copy_context()), (reply := Future())
            self._loop.call_soon_threadsafe(self._calls.put_nowait, asked)
        else:
            reply = asyncio.run_coroutine_threadsafe(caught_async(call()), self._loop)
        result, error = reply.result()
        return uncaught((result, Interrupt() if type(error) is asyncio.CancelledError else error))

    def __getattr__(self, name):
        found = getattr(self._ctx, name)
        is_keyless = name in ("publish", "set_progress", "checkpoint")
        is_awaited = hasattr(getattr(AsyncContext, name, None), "__wrapped__")
        if not (is_awaited or (is_keyless and threading.current_thread() is self._thread)):
            return found

        async def call(*args, **kwargs):
            return await found(*args, **kwargs)

        return lambda *args, **kwargs: self._make(partial(call, *args, **kwargs))

    def __setattr__(self, name, value):
        setattr(self._ctx, name, value)

    def as_completed(self, *args, **kwargs):
        async def begin():
            return aiter(await self._ctx.as_completed(*args, **kwargs))

        items = self._make(begin)
        return iter(lambda: self._make(lambda: anext(items, None)), None)
