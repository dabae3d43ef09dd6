"""The engine only yields requests, so an event loop can drive it as well as a thread can."""

import asyncio
import threading
from datetime import timedelta

import pytest

from durable import Call, Retry, testing
from durable.runtime.promise import Promise
from durable.runtime.replay import steps, waits
from durable.runtime.replay.driver import Blocking
from tests.support.barriers import PATIENCE


async def awaited(promise):
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    promise.then(lambda reply: loop.call_soon_threadsafe(future.set_result, reply))
    return await future


async def drive_on_a_loop(writer, engine):
    resume, reply = engine.send, None
    while True:
        try:
            request = resume(reply)
        except StopIteration as done:
            return done.value
        if isinstance(request, Blocking):
            reply = await asyncio.to_thread(request.call)
        else:
            reply = await awaited(
                request if isinstance(request, Promise) else writer.submit(request)
            )


def test_an_event_loop_can_serve_a_step_a_sleep_and_a_wait(app):
    loop_is_free, calls = threading.Event(), []

    def charge():
        calls.append("charge")
        return loop_is_free.wait(PATIENCE)

    async def workflow(run):
        asyncio.get_running_loop().call_soon(loop_is_free.set)
        charged = await steps.step(run, "charge", Call(charge))
        await steps.sleep(run, "nap", lambda: timedelta(hours=1))
        return [charged, await waits.wait_for_event(run, "paid", "paid", None, None, None, None)]

    @app.task
    def order(ctx):
        return asyncio.run(drive_on_a_loop(ctx._run.writer, workflow(ctx._run)))

    handle = app.invoke(order)
    testing.drain(app, skip_ahead=True)
    assert app.get_execution(handle).status == "waiting"
    app.emit("paid", 7)
    testing.drain(app)

    assert (handle.result(0), calls) == ([True, 7], ["charge"])


@pytest.mark.parametrize("is_branch", [False, True])
def test_a_step_that_raises_stop_iteration_fails_with_that_on_every_replay(app, is_branch):
    seen = []

    @app.task(retry=Retry(unless=(StopIteration,)))
    def first_of_none(ctx):
        try:
            if is_branch:
                ctx.parallel("first", [Call(next, iter(()))])
            ctx.step("first", next, iter(()))
        except Exception as error:
            seen.append(type(error))
        ctx.sleep("nap", "1h")

    app.invoke(first_of_none)
    testing.drain(app, skip_ahead=True)

    assert seen == [StopIteration] * 2
