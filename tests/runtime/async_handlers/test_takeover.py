"""A run that was cut short leaves some of its overlapping steps stored, and others not."""

import asyncio

import pytest

from durable import PermanentError, Retry, testing
from durable.runtime.replay import keyed, sequencer
from tests.runtime.async_handlers.support import Latches, decline, echo, passes

HOURLY = Retry(delay="1h")


async def die_in_the_first_run(ctx, when):
    """A step's function. As if its worker had died, it stores nothing."""
    if ctx.run_number == 1:
        await when()
        ctx._run.abort()
        raise ConnectionError


def test_an_outcome_follows_those_of_an_earlier_run_that_had_begun_more_steps(app):
    latches, seen = Latches(), []

    @app.task
    async def workflow(ctx):
        async def lost():
            await die_in_the_first_run(ctx, lambda: latches.wait("first"))

        async def second():
            await ctx.step("second", lost)
            order.append("second")

        async def fails():
            try:
                await ctx.step("first", decline)
            finally:
                order.append("first")
                latches.open("first")

        async def cut_off():
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(fails())
                    for name in "xyz":
                        group.create_task(ctx.step(name, lost))
            except* PermanentError:
                pass

        seen.append(order := [])
        await asyncio.gather(second(), cut_off())
        await ctx.sleep("nap", "1h")

    app.invoke(workflow)
    testing.drain(app, skip_ahead=True)

    assert seen == [["first"], ["first", "second"], ["first", "second"]]


@pytest.mark.parametrize("kind", ["step", "parallel"])
def test_new_work_waits_for_the_call_of_a_step_that_had_only_begun(app, kind):
    latches, refund = Latches(), app.task(lambda _: None, name="refund")

    @app.task
    async def workflow(ctx):
        async def charge():
            await die_in_the_first_run(ctx, lambda: echo(latches.open("begun")))

        async def late():
            await passes(1000)
            if kind == "step":
                await ctx.step("charge", charge, compensate=refund)
            else:
                await ctx.parallel("charge", [charge])

        task = asyncio.create_task(late())
        await ctx.step("reserve", die_in_the_first_run, ctx, lambda: latches.wait("begun"))
        await task

    handle = app.invoke(workflow)
    testing.drain(app)

    assert (app.get_execution(handle).status, app.get_execution(handle).runs) == ("completed", 2)


def test_new_work_is_blocked_in_the_end_if_that_call_never_comes(release, monkeypatch):
    monkeypatch.setattr(sequencer, "PATIENCE", 0.05)

    def workflow_of(names):
        async def workflow(ctx):
            await asyncio.gather(*(ctx.step(name, int, "x", retry=HOURLY) for name in names))

        return workflow

    old = release(workflow_of("ab"))
    old.invoke("workflow")
    testing.drain(old)

    with pytest.warns(UserWarning, match='asks for a new step "c"'):
        testing.drain(release(workflow_of("cd")), skip_ahead="1h")


def test_a_slow_database_is_not_taken_for_a_missing_call(app, monkeypatch):
    fetch, waiting = keyed.fetch, []

    async def slowly(run, key):
        if key == "late":  # by now the replay's patience has run out, unless it was renewed
            timer = waiting.pop()
            timer.cancelled() or timer._run()
        return await fetch(run, key)

    @app.task
    async def workflow(ctx):
        async def late():
            while ctx.run_number == 2 and not waiting:
                await passes(1)
                waiting.extend(filter(None, [ctx._run.sequencer._timer]))
            await ctx.step("late", echo, 1)

        await asyncio.gather(ctx.step("early", echo, 1), late())
        await ctx.sleep("nap", "1h")

    monkeypatch.setattr(keyed, "fetch", slowly)
    handle = app.invoke(workflow)
    testing.drain(app, skip_ahead="2h")

    assert (app.get_execution(handle).status, app.get_execution(handle).runs) == ("completed", 2)
