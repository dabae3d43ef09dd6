"""An async function of `ctx.transaction`, and calls on the app from async code."""

import asyncio

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession

from durable import ExecutionFailed, PermanentError, Retry, testing
from tests.runtime.async_handlers.support import Latches, echo, statuses


@pytest.fixture
def notes(engine):
    with engine.begin() as conn:
        conn.execute(sa.text("CREATE TABLE notes (text text)"))

    def read():
        with engine.connect() as conn:
            return sorted(conn.scalars(sa.text("SELECT text FROM notes")))

    return read


async def jot(session, text):
    assert isinstance(session, AsyncSession)
    await session.execute(sa.text("INSERT INTO notes VALUES (:text)"), {"text": text})
    return text


def test_its_writes_and_what_it_invokes_commit_once_with_the_step(app, notes):
    child = app.task(lambda name: None, name="child")

    async def write(session, name):
        await jot(session, name)
        await child.ainvoke(name)
        await app.ainvoke(child, name, session=session)
        if name == "bad":
            raise PermanentError

    @app.task
    async def workflow(ctx):
        calls = (ctx.transaction(name, write, name) for name in ("a", "bad", "b"))
        await asyncio.gather(*calls, return_exceptions=True)

    handle = app.invoke(workflow)
    testing.drain(app, replay=True)

    assert statuses(app, handle) == {"a": "completed", "bad": "failed", "b": "completed"}
    assert notes() == ["a", "b"]
    assert len(app.list_executions(task="child")) == 4


def test_the_loop_is_free_while_it_waits_for_a_lock(app, drain, notes):
    latches = Latches()

    async def hold(session):
        await session.execute(sa.text("LOCK notes"))
        latches.open("held")
        await latches.wait("asked")
        return await jot(session, "first")

    async def follow(session):
        await latches.wait("held")
        asyncio.get_running_loop().call_later(0.01, latches.open, "asked")
        return await jot(session, "second")

    @app.task
    async def workflow(ctx):
        return await asyncio.gather(ctx.transaction("a", hold), ctx.transaction("b", follow))

    handle = app.invoke(workflow)
    drain()

    assert handle.result(0) == notes() == ["first", "second"]


def test_its_timeout_rolls_it_back(app, drain, notes):
    async def dawdle(session):
        await jot(session, "late")
        await session.execute(sa.text("SELECT pg_sleep(60)"))

    @app.task(retry=Retry(attempts=1))
    async def workflow(ctx):
        await ctx.transaction("slow", dawdle, timeout="200ms")

    handle = app.invoke(workflow)
    drain()

    with pytest.raises(ExecutionFailed, match="longer than its timeout"):
        handle.result(0)
    assert notes() == []


def test_a_call_on_the_app_in_the_body_is_made_once_among_overlapping_steps(app):
    child, latches = app.task(lambda: None, name="child"), Latches()

    @app.task
    async def workflow(ctx):
        async def first():
            await ctx.step("a", echo, 1)
            await child.ainvoke()
            latches.open("invoked")

        async def second():
            await ctx.step("b", latches.wait, "invoked")
            await ctx.step("c", echo, 1)

        await asyncio.gather(first(), second())
        await ctx.sleep("nap", "1h")

    handle = app.invoke(workflow)
    testing.drain(app, skip_ahead=True)

    assert app.get_execution(handle).status == "completed"
    assert len(app.list_executions(task="child")) == 1


def test_a_timeout_ends_only_its_own_transaction(app, drain, notes):
    latches, called = Latches(), []

    async def innocent(session):
        called.append(await jot(session, "innocent"))
        latches.open("begun")
        await latches.wait("timed out")

    def slow(session):
        session.execute(sa.text("SELECT pg_sleep(30)"))

    @app.task(retry=Retry(attempts=1))
    async def workflow(ctx):
        async def overrun():
            await latches.wait("begun")
            try:
                await ctx.transaction("slow", slow, timeout="10ms")
            finally:
                latches.open("timed out")

        await asyncio.gather(ctx.transaction("ok", innocent), overrun(), return_exceptions=True)

    handle = app.invoke(workflow)
    drain()

    assert statuses(app, handle) == {"ok": "completed", "slow": "failed"}
    assert called == notes() == ["innocent"]


def test_a_call_on_the_app_is_not_repeated_if_a_replay_comes_to_it_later(app):
    latches, child = Latches(), app.task(lambda: None, name="child")

    @app.task
    async def workflow(ctx):
        async def notify():
            if ctx.run_number > 1:  # as after a request that stored steps now overtake
                await latches.wait("replayed")
            await child.ainvoke()

        async def chain():
            await ctx.step("a", echo, 1)
            if ctx.run_number > 1:
                latches.open("replayed")

        await asyncio.gather(notify(), chain())
        if ctx.run_number == 1:
            raise ConnectionError

    app.invoke(workflow)
    testing.drain(app, skip_ahead=True)

    assert len(app.list_executions(task="child")) == 1
