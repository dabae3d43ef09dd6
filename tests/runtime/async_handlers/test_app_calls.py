"""Awaited calls on the app in a handler's body, when another task has the run given up."""

import asyncio
import itertools
from contextlib import suppress

import pytest
from sqlalchemy import create_engine, event
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.pool import NullPool

from durable import Retry, testing
from tests.runtime.async_handlers.support import Latches, echo
from tests.support.app_calls import payloads
from tests.support.cards import Cards

HOURLY = Retry(delay="1h", attempts=9)


def failing(times, latches):
    tries = itertools.count(1)

    async def flaky():
        await latches.wait("called")
        if next(tries) <= times:
            raise TimeoutError

    return flaky


@pytest.mark.parametrize("sibling", ["backs off", "waits for a limit"])
def test_a_call_is_made_once_however_often_a_sibling_suspends_the_run(app, sibling):
    latches, handles, hourly = Latches(), set(), app.limit("hourly", rate=(1, "1h"))
    flaky = failing(3, latches)

    async def notify():
        handles.add((await app.ainvoke("mail", 1)).id)
        await app.ainvoke("mail", 1)
        latches.open("called")

    async def plod(ctx):
        if sibling == "backs off":
            return await ctx.step("flaky", flaky)
        await asyncio.gather(
            *(ctx.step(key, latches.wait, "called", limit=hourly) for key in "abc")
        )

    @app.task(retry=HOURLY)
    async def workflow(ctx):
        await asyncio.gather(plod(ctx), notify())
        await ctx.step("last", echo, 1)
        await app.ainvoke("mail", 2)

    handle = app.invoke(workflow)
    testing.drain(app, skip_ahead=True)

    assert app.get_execution(handle).runs >= 3
    assert (handle.result(0), payloads(app), len(handles)) == (None, [1, 1, 2], 1)


@pytest.mark.parametrize("undone", ["by the unwinding", "before that", "with its savepoint"])
def test_a_call_that_was_rolled_back_is_made_again(app, engine, undone):
    latches, own = Latches(), create_async_engine(engine.url, poolclass=NullPool)
    flaky = failing(1, latches)

    async def notify(ctx):
        async with AsyncSession(own) as session:
            begin = session.begin_nested if undone == "with its savepoint" else session.begin
            transaction = await begin()
            await app.ainvoke("mail", 1, session=session)
            if ctx.run_number == 1:
                if undone != "by the unwinding":
                    await transaction.rollback()
                    await session.commit()
                latches.open("called")
                await latches.wait("never")
            await session.commit()

    @app.task(retry=HOURLY)
    async def workflow(ctx):
        await asyncio.gather(ctx.step("flaky", flaky), notify(ctx))

    handle = app.invoke(workflow)
    testing.drain(app, skip_ahead=True)

    assert (handle.result(0), app.get_execution(handle).runs, payloads(app)) == (None, 2, [1])


def test_a_replayed_call_that_is_rolled_back_stands_in_for_no_later_one(app, engine):
    own, billed = create_async_engine(engine.url, poolclass=NullPool), set()

    @app.task
    async def workflow(ctx):
        for month in range(3):
            async with AsyncSession(own) as session:
                await app.ainvoke("mail", 1, session=session)
                await (session.rollback() if month in billed else session.commit())
                billed.add(month)
            await asyncio.gather(*(ctx.step(f"{key} {month}", int) for key in "ab"))
            await ctx.sleep(f"month {month}", "1h")

    handle = app.invoke(workflow)
    testing.drain(app, skip_ahead=True)

    assert (handle.result(0), payloads(app)) == (None, [1, 1, 1])


def test_another_tasks_call_may_come_first_after_a_backoff(app):
    latches = Latches()
    flaky = failing(1, latches)

    async def notify(ctx):
        if ctx.run_number > 1:
            await latches.wait("overtaken")
        await app.ainvoke("mail", 1)
        latches.open("called")

    async def plod(ctx):
        await ctx.step("flaky", flaky)
        await app.ainvoke("mail", 2)
        latches.open("overtaken")

    @app.task(retry=HOURLY)
    async def workflow(ctx):
        await asyncio.gather(plod(ctx), notify(ctx))

    handle = app.invoke(workflow)
    testing.drain(app, skip_ahead="3h")

    assert (handle.result(0), payloads(app)) == (None, [1, 2])


def test_only_the_task_of_a_last_try_is_held_back_while_another_is_under_way(app):
    latches, cards = Latches(), Cards(app)

    async def charge(name):
        cards.charge(name)
        if name == "slow":
            await latches.wait("ordered")
        latches.open(name)
        return name

    async def order(ctx):
        if ctx.run_number > 1:
            await latches.wait("quick")
            await app.ainvoke("mail", 0, dedupe_key="order")
            latches.open("ordered")

    async def buy(ctx):
        await ctx.step("quick", charge, "quick", compensate=cards.refund)
        await app.ainvoke("mail", 1, dedupe_key="receipt")

    @app.task(retry=HOURLY)
    async def workflow(ctx):
        slow = ctx.step("slow", charge, "slow", compensate=cards.refund)
        await asyncio.gather(buy(ctx), slow, order(ctx))

    handle = app.invoke(workflow)
    testing.drain(app)
    app.cancel(handle)
    testing.drain(app)

    assert (sorted(cards.refunded), payloads(app)) == (["quick", "slow"], [0])


@pytest.mark.parametrize("call", ["is new", "is new and has a key", "leads to the other"])
def test_a_call_after_one_last_try_does_not_cost_a_slow_task_its_own(app, call):
    latches, cards = Latches(), Cards(app)

    async def charge(name):
        latches.open(name)
        return cards.charge(name)

    async def quick(ctx):
        await latches.wait("slow")
        await ctx.step("quick", charge, "quick", compensate=cards.refund)
        if call != "leads to the other":
            await app.ainvoke("mail", 2, dedupe_key=None if call == "is new" else "receipt")

    async def slow(ctx):
        if ctx.run_number > 1:
            await latches.wait("quick")
            await asyncio.sleep(0.1)
        if call == "leads to the other":
            await app.ainvoke("mail", 1, dedupe_key="ordered")
        await ctx.step("slow", charge, "slow", compensate=cards.refund)

    @app.task(retry=HOURLY)
    async def workflow(ctx):
        await asyncio.gather(quick(ctx), slow(ctx))

    handle = app.invoke(workflow)
    testing.drain(app)
    app.cancel(handle)
    testing.drain(app)

    assert sorted(cards.refunded) == ["quick", "slow"]
    assert 2 not in payloads(app)


def test_a_replayed_call_that_raises_is_not_taken_for_a_later_one(app, engine):
    own = create_engine(engine.url, poolclass=NullPool)

    def send(is_refused):
        with Session(own) as session, session.begin():
            if is_refused:
                event.listen(own, "begin", lambda conn: 1 / 0, once=True)
            app.invoke("mail", 1, session=session)

    @app.task
    async def workflow(ctx):
        latches = Latches()

        async def branch():
            with suppress(ZeroDivisionError):
                await asyncio.to_thread(send, ctx.run_number == 2)
            await ctx.step("sent", echo, 1)
            latches.open("sent")

        await asyncio.gather(branch(), latches.wait("sent"))
        await ctx.sleep("nap", "1h")
        await app.ainvoke("mail", 1)

    handle = app.invoke(workflow)
    testing.drain(app, skip_ahead=True)

    assert (handle.result(0), payloads(app)) == (None, [1, 1])
