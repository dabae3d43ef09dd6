"""What a replay could not repeat is refused, before any later step starts."""

import asyncio

import anyio
import pytest

from durable import ConfigurationError, ExecutionFailed, PermanentError, Retry, Worker
from tests.runtime.async_handlers.support import Latches, echo, passes, statuses


async def slow():
    await passes(200)


async def under_a_timeout(ctx):
    try:
        async with asyncio.timeout(None) as scope:

            async def expire():
                scope.reschedule(0)
                await slow()

            await ctx.step("slow", expire)
    except TimeoutError:
        pass


async def under_a_timeout_that_escapes(ctx):
    await asyncio.wait_for(ctx.step("slow", slow), 0)


async def cancelling_the_loser(ctx):
    latches = Latches()
    racers = [ctx.step("quick", echo, 1), ctx.step("slow", latches.wait, "over")]
    _, [loser] = await asyncio.wait(map(asyncio.create_task, racers), return_when="FIRST_COMPLETED")
    loser.cancel()
    latches.open("over")


async def a_wait_under_a_timeout(ctx):
    async with asyncio.timeout(60):
        await ctx.wait_for_event("paid", "paid")


async def a_wait_in_wait_for(ctx):
    await asyncio.wait_for(ctx.invoke_and_wait("child", "other"), 60)


async def a_sleep_in_a_cancel_scope(ctx):
    with anyio.move_on_after(60):
        await ctx.sleep("nap", "1h")


async def indexing_it(ctx):
    return ctx.step("row", echo, {})["name"]


async def a_plain_loop(ctx):
    return list(ctx.as_completed("each", []))


async def forgetting_await(ctx):
    ctx.step("forgotten", echo, 1)


async def asking_if_it_is_true(ctx):
    if ctx.patched("new way"):
        raise AssertionError("it was taken for True")


async def using_it_as_a_result(ctx):
    return ctx.invoke("child", "workflow").id


async def sleeping_beside_a_step(ctx):
    await asyncio.gather(ctx.step("a", echo, 1), ctx.sleep("nap", "1h"))


async def a_step_beside_a_wait(ctx):
    await asyncio.gather(ctx.wait_for_event("paid", "paid"), ctx.step("a", echo, 1))


async def two_waits(ctx):
    await asyncio.gather(ctx.sleep("one", "1h"), ctx.sleep("two", "1h"), return_exceptions=True)


async def inside_a_step(ctx):
    await ctx.step("outer", lambda: ctx.step("inner", echo, 1))


async def on_another_loop(ctx):
    await asyncio.to_thread(asyncio.run, ctx.step("a", echo, 1))


async def with_a_wrong_argument(ctx):
    await asyncio.gather(ctx.sleep("nap"), return_exceptions=True)


async def with_a_wrong_option(ctx):
    await asyncio.gather(ctx.step("a", echo, 1, timeout="soon"), return_exceptions=True)


async def one_key_twice(ctx):
    await asyncio.gather(*(ctx.step("a", echo, n) for n in range(2)))


async def blocking_on_the_app(ctx):
    ctx._run.app.invoke("workflow")


async def a_lambda_for_a_transaction(ctx):
    await ctx.transaction("write", lambda session: echo(session))


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (under_a_timeout, 'ctx.step("slow") was cancelled by asyncio'),
        (under_a_timeout_that_escapes, "give the call a timeout="),
        (cancelling_the_loser, 'ctx.step("slow") was cancelled by asyncio'),
        (a_wait_under_a_timeout, "the asyncio timeout around it would never expire"),
        (a_wait_in_wait_for, "give a wait its own timeout="),
        (a_sleep_in_a_cancel_scope, 'ctx.sleep("nap") suspends the handler'),
        (indexing_it, 'ctx.step("row") was asked for an item'),
        (a_plain_loop, "write `async for`"),
        (forgetting_await, 'ctx.step("forgotten") was never awaited'),
        (asking_if_it_is_true, 'ctx.patched("new way") was tested for truth'),
        (using_it_as_a_result, "was asked for .id"),
        (sleeping_beside_a_step, "ctx.wait_for_any, ctx.wait_for_all or ctx.map"),
        (a_step_beside_a_wait, 'while ctx.wait_for_event("paid") was pending'),
        (two_waits, 'while ctx.sleep("one") was pending'),
        (inside_a_step, 'inside step "outer"'),
        (on_another_loop, "another event loop"),
        (with_a_wrong_argument, "duration"),
        (with_a_wrong_option, "soon"),
        (one_key_twice, 'the key "a" is used twice'),
        (blocking_on_the_app, "would block the event loop"),
        (a_lambda_for_a_transaction, "pass the `async def` function itself"),
    ],
)
def test_it_blocks_the_execution_and_no_later_step_starts(app, drain, mistake, advice):
    later = []

    @app.task
    async def workflow(ctx):
        await ctx.step("first", echo, 1)
        await mistake(ctx)
        await ctx.step("later", later.append, "started")

    handle = app.invoke(workflow)
    drain()

    execution = app.get_execution(handle)
    assert advice in execution.blocked_reason
    assert (execution.attempts, later) == (0, [])


async def leaving_a_task(ctx):
    asyncio.create_task(ctx.step("left", slow))  # noqa: RUF006


async def leaving_a_helper(ctx):
    async def helper():
        await ctx.step("left", slow)

    asyncio.create_task(helper())  # noqa: RUF006


async def returning_the_call(ctx):
    return ctx.step("left", slow)


@pytest.mark.parametrize("mistake", [leaving_a_task, leaving_a_helper, returning_the_call])
def test_a_handler_that_returns_too_soon_does_not_complete(app, drain, mistake):
    handle = app.invoke(app.task(mistake))
    drain()

    with pytest.raises(ExecutionFailed, match=r"returned without waiting|never awaited"):
        handle.result(0)


def test_a_step_that_is_running_when_its_handler_returns_is_stored(app, drain):
    latches = Latches()

    async def charge():
        latches.open("begun")
        await slow()

    @app.task
    async def workflow(ctx):
        asyncio.create_task(ctx.step("charge", charge))  # noqa: RUF006
        await latches.wait("begun")

    handle = app.invoke(workflow)
    drain()

    assert statuses(app, handle) == {"charge": "completed"}
    assert 'ctx.step("charge")' in app.get_execution(handle).blocked_reason


def test_an_error_of_the_handlers_own_is_not_hidden_by_the_calls_that_it_cuts_short(app, drain):
    @app.task(retry=Retry(attempts=1))
    async def in_a_group(ctx):
        async def refuse():
            await ctx.step("look", echo, 1)
            raise PermanentError("out of stock")

        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.step("slow", slow))
            group.create_task(refuse())

    @app.task(retry=Retry(attempts=1))
    async def in_arguments(ctx):
        await asyncio.gather(ctx.step("a", echo, 1), ctx.step("b", echo, 1 / 0))

    handles = app.invoke(in_a_group), app.invoke(in_arguments)
    drain()

    for handle, error in zip(handles, ("out of stock", "ZeroDivisionError"), strict=True):
        with pytest.raises(ExecutionFailed, match=error):
            handle.result(0)


def test_a_plain_handler_cannot_give_a_transaction_an_async_function(app, drain):
    handle = app.invoke(app.task(lambda ctx: ctx.transaction("write", echo), name="plain"))
    drain()

    with pytest.raises(ExecutionFailed, match="make the handler `async def` too"):
        handle.result(0)


def test_a_plain_decorator_around_an_async_handler_is_named(app, drain):
    handle = app.invoke(app.task(lambda: echo(1), name="decorated"))
    drain()

    with pytest.raises(ExecutionFailed, match="each of its decorators `async def`"):
        handle.result(0)


def test_an_async_task_cannot_run_as_part_of_a_plain_handler(app, drain):
    inner = app.task(forgetting_await)
    handle = app.invoke(app.task(lambda ctx: inner(ctx) and None, name="plain"))
    drain()

    with pytest.raises(ExecutionFailed, match="is async, and this handler is not"):
        handle.result(0)


def test_a_plain_middleware_is_refused_when_a_worker_starts(app):
    app.task(forgetting_await)

    @app.middleware
    def enter_tenant(ctx, call_next):
        return call_next()

    for start in (Worker(app).start, app.check):
        with pytest.raises(ConfigurationError, match=r'"enter_tenant".*"forgetting_await"'):
            start()


def test_the_handler_is_cancelled_only_once_so_its_cleanup_may_await(app, drain):
    cleaned = []

    @app.task
    async def workflow(ctx):
        try:
            await forgetting_await(ctx)
            await ctx.step("later", echo, 1)
        finally:
            cleaned.append(await passes(1))

    app.invoke(workflow)
    drain()

    assert cleaned
