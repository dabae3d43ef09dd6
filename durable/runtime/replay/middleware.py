"""Calling a handler inside its hosts' hooks and the app's middleware."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from functools import partial
from threading import get_ident
from typing import Any

from durable.errors import ConfigurationError, UsageError
from durable.runtime.application import Application
from durable.runtime.errands import Errands
from durable.runtime.forks import call_unforked
from durable.runtime.loop import caught, caught_async, uncaught
from durable.runtime.replay.context.base import BaseContext
from durable.runtime.replay.driver import Awaited, reply_to
from durable.runtime.replay.hosts import HostStack
from durable.runtime.replay.run import Run
from durable.runtime.replay.sequencer import Sequencer
from durable.services.runs.outcomes import Requeue

IN_MIDDLEWARE = ContextVar("durable_in_middleware", default=False)
"""A middleware's own calls on the app are meant for each run, so they are not replayed."""


def require_fit(app: Application) -> None:
    """Skipping a middleware might run a handler as the wrong tenant."""
    unfit = [it.call for it in app.hooks.middleware if not (it.is_async or it.plain_only)]
    if unfit and (task := next((it for it in app.tasks.values() if it.is_async), None)):
        name = getattr(unfit[0], "__name__", type(unfit[0]).__name__)
        raise ConfigurationError(
            f'middleware "{name}" is a plain function, and cannot wrap the async task '
            f'"{task.name}": make it `async def` with `return await call_next()`, which wraps '
            "plain tasks too, or declare it with @app.middleware(plain_only=True)"
        )


async def call_wrapped(ctx: BaseContext, handler: Callable[[], Any]) -> Any:
    run, hooks = ctx._run, ctx._run.app.hooks
    run.check()  # it may have timed out while its input was read
    if not (hooks.around_run or hooks.middleware):
        return await _awaited(ctx, handler) if run.task.is_async else _call_handler(run, handler)
    async with HostStack() as stack:
        for wrapper in hooks.around_run:
            stack.enter_context(wrapper(ctx))
        return await _awaited(ctx, handler) if run.task.is_async else _called(ctx, handler)


def _called(ctx: BaseContext, handler: Callable[[], Any]) -> Any:
    call = partial(_flagged, False, _call_handler, ctx._run, handler)
    for each in reversed(ctx._run.app.hooks.middleware):
        wrapper = partial(_by_way_of_the_loop, each.call) if each.is_async else each.call
        call = partial(wrapper, ctx, call)
    return _flagged(True, call)


def _call_handler(run: Run, handler: Callable[[], Any]) -> Any:
    run.thread = get_ident()
    return _returned(run, call_unforked(handler))


def _returned(run: Run, result: Any) -> Any:
    if run.is_dry:  # or a host would commit what a handler that returns early has written
        run.release(Requeue())
    return result


def _flagged(value: bool, fn: Callable[..., Any], *args: Any) -> Any:
    token = IN_MIDDLEWARE.set(value)
    try:
        return fn(*args)
    finally:
        IN_MIDDLEWARE.reset(token)


def _by_way_of_the_loop(
    middleware: Callable[..., Awaitable[Any]], ctx: BaseContext, inner: Callable[[], Any]
) -> Any:
    """An async middleware runs on the loop, and the plain handler inside it on its own thread."""
    errands, block_on = Errands(), ctx._run.app.hooks.block_on

    async def call_next() -> Any:
        context = copy_context()
        context.run(block_on, None)  # the handler would be waiting for its own thread
        outcome = errands.submit(context.run, caught, inner)
        return uncaught(await asyncio.shield(asyncio.wrap_future(outcome)))

    async def wrapping() -> Any:
        block_on(errands)  # so that it shares the handler's connection
        return await middleware(ctx, call_next)

    done = asyncio.run_coroutine_threadsafe(caught_async(wrapping()), ctx._run.writer.loop.aio)
    done.add_done_callback(lambda _: errands.shutdown())
    while errands.do_next():
        pass
    return uncaught(done.result())


async def _awaited(ctx: BaseContext, handler: Callable[[], Any]) -> Any:
    run = ctx._run
    chain = [each.call for each in run.app.hooks.middleware if each.is_async]
    if len(chain) < len(run.app.hooks.middleware):
        require_fit(run.app)  # one may have been added since the worker started

    async def innermost() -> Any:
        if run.journal.order:
            raise UsageError("a middleware called call_next() twice: leave retries to retry=")
        token = IN_MIDDLEWARE.set(False)
        try:
            return _returned(run, await Sequencer(run).run_handler(handler))
        finally:
            IN_MIDDLEWARE.reset(token)

    call: Callable[[], Awaitable[Any]] = innermost
    for middleware in reversed(chain):
        call = partial(middleware, ctx, call)
    IN_MIDDLEWARE.set(True)
    outermost = _as_middleware(run, call) if chain else call()
    return uncaught(await reply_to(Awaited(caught_async(outermost))))


async def _as_middleware(run: Run, call: Callable[[], Awaitable[Any]]) -> Any:
    """The run holds its task: to cancel it, and because the loop holds tasks only weakly."""
    run.middleware_task = asyncio.current_task()
    try:
        return await call()
    finally:
        run.middleware_task = None
