"""`db.session` and the app context in async handlers."""

import asyncio
import threading
from contextlib import suppress

import pytest
import sqlalchemy as sa
from flask import Flask, g
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import Mapped, mapped_column

from durable import Retry, StepFailed
from durable.integrations.flask import FlaskDurable
from durable.testing import drain
from tests.support.projects import for_sqlalchemy

db = SQLAlchemy()
ONCE = Retry(attempts=1)
TENANT = sa.text("SELECT coalesce(current_setting('app.tenant', true), '')")


class Note(db.Model):
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str] = mapped_column(default="")


@pytest.fixture
def durable(url):
    site = Flask("site")
    site.config["SQLALCHEMY_DATABASE_URI"] = for_sqlalchemy(url)
    site.config["SQLALCHEMY_ENGINE_OPTIONS"] = {"pool_size": 2, "max_overflow": 1}
    db.init_app(site)
    durable = FlaskDurable(site)
    with site.app_context():
        db.create_all()
        yield durable
        db.session.remove()
        durable.close()
        db.engine.dispose()


@pytest.fixture
def perform(durable):
    def perform(handler):
        handle = durable.invoke(durable.task(handler, retry=ONCE))
        drain(durable, skip_ahead="1h")
        return durable.get_execution(handle)

    return perform


def notes():
    return sorted(db.session.scalars(sa.select(Note.text)))


def jot(text):
    db.session.add(Note(text=text))
    db.session.flush()
    assert text != "bad"


async def ajot(text):
    jot(text)


async def ajot_in(session, text):
    session.add(Note(text=f"{text} too"))
    await session.flush()
    jot(text)


CALLS = {
    "plain step": lambda ctx, text: ctx.step(text, jot, text),
    "async step": lambda ctx, text: ctx.step(text, ajot, text),
    "plain transaction": lambda ctx, text: ctx.transaction(text, lambda _: jot(text)),
    "async transaction": lambda ctx, text: ctx.transaction(text, ajot_in, text),
}


@pytest.mark.parametrize("kind", CALLS)
def test_writes_commit_with_their_step_or_the_handlers_end(perform, kind):
    @perform
    async def workflow(ctx):
        await CALLS[kind](ctx, "good")
        with suppress(StepFailed):
            await CALLS[kind](ctx, "bad")
        await ctx.sleep("nap", "1s")
        db.session.add(Note(text="last"))

    also = ["good too"] if kind == "async transaction" else []
    assert (workflow.status, notes()) == ("completed", ["good", *also, "last"])


def test_an_async_transaction_and_its_step_are_one_commit(perform):
    @perform
    async def workflow(ctx):
        await ctx.transaction("write", ajot_in, "good")

    both = "SELECT xmin::text FROM note UNION SELECT xmin::text FROM durable.steps"
    assert (len(notes()), len(db.session.execute(sa.text(both)).all())) == (2, 1)


def test_overlapping_steps_have_sessions_of_their_own_with_the_runs_settings(durable, perform):
    both = asyncio.Barrier(2)

    @durable.middleware
    async def enter(ctx, call_next):
        g.user = "ada"
        db.session.execute(sa.text("SET app.tenant = 'acme'"))
        return await call_next()

    def look():
        return f"{g.user} {db.session.scalar(TENANT)}"

    async def write(text):
        db.session.add(Note(text=text))
        db.session.flush()
        await both.wait()
        assert text == "good"
        return look()

    @perform
    async def workflow(ctx):
        steps = [ctx.step(text, write, text) for text in ("good", "bad")]
        good, _ = await asyncio.gather(*steps, return_exceptions=True)
        return [
            good,
            await ctx.step("a", look),
            await ctx.transaction("b", lambda _: look()),
            look(),
        ]

    assert (workflow.result, notes()) == (["ada acme"] * 4, ["good"])
    assert db.session.scalar(TENANT) == ""


def test_the_loop_waits_for_no_commit_or_rollback_of_ours(perform):
    threads = []
    for event in ("commit", "rollback", "checkin"):
        sa.event.listen(
            db.engine, event, lambda *_: threads.append(threading.current_thread().name)
        )

    @perform
    async def workflow(ctx):
        notes()
        await ctx.step("good", ajot, "good")
        with suppress(StepFailed):
            await ctx.step("bad", ajot, "bad")
        jot("last")

    assert workflow.status == "completed"
    assert {"durable-spare", "durable-loop"} & set(threads) == {"durable-spare"}


def test_a_handler_that_has_read_holds_no_connection_while_its_step_runs(perform):
    @perform
    async def workflow(ctx):
        notes()
        return await ctx.step("count", db.engine.pool.checkedout)

    assert workflow.result == 0


def test_more_handlers_than_connections_may_read_and_then_await(durable):
    everyone = asyncio.Barrier(8)

    @durable.task(retry=ONCE)
    async def visit(ctx, tenant):
        db.session.execute(sa.select(sa.func.set_config("app.tenant", tenant, True)))
        await everyone.wait()
        return db.session.scalar(TENANT), ctx.run_number

    handles = durable.invoke_many(visit, list("abcdefgh"))
    drain(durable)
    assert [each.result(0) for each in handles] == [(each, 1) for each in "abcdefgh"]


def test_async_steps_that_empty_the_pool_are_rerun_and_do_not_stop_the_loop(durable):
    one_is_refused = asyncio.Event()

    async def write(text):
        try:
            jot(text)
        except sa.exc.TimeoutError:
            one_is_refused.set()
            raise
        await one_is_refused.wait()

    @durable.task(retry=ONCE, timeout="20s")  # the pool itself would wait for 30
    async def visit(ctx, text):
        await ctx.step("write", write, text)

    handles = durable.invoke_many(visit, list("abcd"))
    drain(durable, skip_ahead="1m")
    assert ([each.result(0) for each in handles], notes()) == ([None] * 4, list("abcd"))


def test_uncommitted_writes_before_a_keyed_call_are_refused(perform):
    @perform
    async def sloppy(ctx):
        jot("early")
        await ctx.sleep("nap", "1s")

    assert ("holds uncommitted writes" in sloppy.error, notes()) == (True, [])


def test_a_handlers_objects_show_what_its_steps_wrote_and_a_transaction_may_not_change_them(
    perform,
):
    seen = []

    def edit(session):
        session.get(Note, 1).text = "new"

    async def workflow(ctx):
        await ctx.step("write", jot, "old")
        note = db.session.get(Note, 1)
        await ctx.transaction("edit", edit)
        seen.append(note.text)
        await ctx.transaction("stray", lambda _: setattr(note, "text", "stray"))

    with pytest.warns(UserWarning, match="pass its id"):
        perform(workflow)
    assert (set(seen), notes()) == ({"new"}, ["new"])
