"""A run that was cut short leaves some of its overlapping steps stored, and others not."""

import asyncio

from durable import PermanentError, testing
from tests.runtime.async_handlers.support import Latches, decline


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
