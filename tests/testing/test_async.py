"""The harness in async tests, and with async handlers whose steps overlap."""

import asyncio
import itertools

import pytest

from durable import Retry
from durable.testing import Clock, adrain, drain, replay_history, save_history

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def durable_app(app):
    return app


@pytest.fixture(params=["adrain", "drain"])
def either(request, app):
    async def either(**options):
        return await adrain(app, **options) if request.param == "adrain" else drain(app, **options)

    return either


@pytest.fixture
def calls():
    return []


@pytest.fixture
def order(app, calls):
    async def call(name):
        calls.append(name)
        return name

    @app.task
    async def order(ctx):
        paid = await asyncio.gather(*(ctx.step(each, call, each) for each in ("charge", "reserve")))
        await ctx.sleep("cool off", "1h")
        return [*paid, await ctx.step("ship", call, "ship")]

    return order


async def test_handlers_and_steps_run_on_the_tests_own_loop(app, durable_adrain):
    async def is_here():
        return asyncio.get_running_loop() is loop

    @app.task
    async def awaiting(ctx):
        await ctx.sleep("nap", "1d")
        return await is_here() and await ctx.step("look", is_here)

    loop, plain = asyncio.get_running_loop(), app.task(lambda ctx: ctx.step("a", is_here), name="p")
    handles = [await awaiting.ainvoke(), await plain.ainvoke()]
    await durable_adrain(skip_ahead=True)
    assert [await each.aresult(timeout=0) for each in handles] == [True, True]


async def test_a_crash_repeats_no_overlapping_step_and_the_clock_ends_a_sleep(
    app, order, calls, either
):
    handle = await order.ainvoke()
    await either(crash_after="charge", skip_ahead=True)
    assert "ship" not in calls
    await either()
    assert (await app.aget_execution(handle)).status != "completed"
    Clock(app).advance("1h")
    await either()
    assert await handle.aresult(timeout=0) == sorted(calls) == ["charge", "reserve", "ship"]
    with pytest.raises(AssertionError, match="nothing crashed"):
        await either(crash_after="charge")


async def test_replay_starts_over_and_finds_a_key_that_changes(app, order, calls, either):
    handle = await order.ainvoke()
    await either(replay=True, skip_ahead=True)
    assert await handle.aresult(timeout=0) == sorted(calls)
    assert (await app.aget_execution(handle)).runs > 2

    numbers = itertools.count()

    @app.task(retry=Retry(attempts=1))
    async def fickle(ctx):
        await ctx.step(f"step {next(numbers)}", int)

    await fickle.ainvoke()
    with pytest.raises(AssertionError, match="is blocked"):
        await either(replay=True)


async def test_a_saved_history_replays_until_a_call_changes(app, order, calls, tmp_path):
    handle = await order.ainvoke()
    await adrain(app)
    save_history(app, handle, path := tmp_path / "order.json")
    replay_history(app, path)
    assert len(calls) == 2

    del app.tasks["order"]

    @app.task(name="order")
    async def changed(ctx):
        await asyncio.gather(ctx.step("charge", str), ctx.now("reserve"))

    with pytest.raises(AssertionError, match="does not replay"):
        replay_history(app, path)


async def test_a_cancelled_drain_stops_its_worker(app):
    begun, may_end = asyncio.Event(), asyncio.Event()

    @app.task
    async def slow(ctx):
        begun.set()
        await ctx.step("wait", may_end.wait)
        await ctx.sleep("nap", "1h")

    handle = await slow.ainvoke()
    draining = asyncio.create_task(adrain(app, skip_ahead=True))
    await begun.wait()
    draining.cancel()
    may_end.set()
    with pytest.raises(asyncio.CancelledError):
        await draining
    assert (await app.aget_execution(handle)).status in ("pending", "waiting")


async def test_a_drain_that_is_cancelled_does_not_wait_for_a_step_that_hangs(app):
    has_begun, has_ended = asyncio.Event(), asyncio.Event()

    async def hang():
        has_begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            has_ended.set()

    await app.task(hang).ainvoke()
    draining = asyncio.create_task(adrain(app))
    await has_begun.wait()
    draining.cancel()

    await asyncio.wait_for(has_ended.wait(), 15)  # less than a worker's usual shutdown_timeout
    with pytest.raises(asyncio.CancelledError):
        await draining
