"""Django's async ORM in async handlers, in their steps and in async middleware."""

import asyncio
import threading
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection, connections
from notes.models import Note
from orm import jot, notes, send

from durable import Retry, StepFailed, Worker
from durable.integrations.django import app
from durable.testing import adrain, drain

pytestmark = pytest.mark.django_db(transaction=True)

asend, anotes = sync_to_async(send), sync_to_async(notes)
BACKEND = "SELECT pg_backend_pid()"
TENANT = "SELECT coalesce(current_setting('app.tenant', true), '')"
ONCE = Retry(attempts=1)


async def ajot(text):
    await Note.objects.acreate(text=text)


@pytest.fixture
def work(durable_app, monkeypatch):
    """Runs a handler for each payload, and gives their results."""
    monkeypatch.setattr(app, "tasks", dict(app.tasks))
    monkeypatch.setattr(app.hooks, "middleware", [])

    def work(handler, payloads, **options):
        handles = app.invoke_many(app.task(handler, retry=ONCE), payloads)
        Worker(app, **options).drain()
        return [each.result(0) for each in handles]

    return work


@pytest.fixture
def configure(monkeypatch):
    """For the connections of other threads than the test's."""

    def configure(**settings):
        monkeypatch.setitem(connections.settings, "default", connection.settings_dict | settings)

    return configure


@pytest.fixture(params=[True, False], ids=["autocommit", "by hand"])
def autocommit(request, configure):
    configure(AUTOCOMMIT=request.param)
    return request.param


def test_overlapping_steps_each_keep_a_connection_and_leave_nothing_in_it(work):
    both = asyncio.Barrier(2)

    async def visit(tenant):
        found = await asend(TENANT)
        await asend(f"SET app.tenant = '{tenant}'")
        await both.wait()
        rows = [each.text async for each in Note.objects.order_by("text").aiterator(chunk_size=1)]
        return [found, await asend(TENANT), "".join(rows)]

    async def handler(ctx, n):
        return await asyncio.gather(*(ctx.step(each, visit, each) for each in ("acme", "bolt")))

    for text in "abc":
        jot(text)
    results = work(handler, range(2), concurrency=2, async_concurrency=1)
    assert results == [[["", "acme", "abc"], ["", "bolt", "abc"]]] * 2


def test_many_runs_share_a_few_connections_and_idle_steps_hold_none(work):
    everyone = asyncio.Barrier(40)

    async def handler(ctx, n):
        read = await asend(BACKEND)
        await ctx.step("meet", everyone.wait)
        return [
            read,
            await ctx.step("async", asend, BACKEND),
            await ctx.step("plain", send, BACKEND),
        ]

    assert len({pid for pids in work(handler, range(40), concurrency=2) for pid in pids}) < 20


def test_a_body_that_iterates_holds_no_slot_that_its_steps_need(work):
    async def handler(ctx, n):
        async for note in Note.objects.filter(text__in="abc").aiterator(chunk_size=1):
            await ctx.step(note.text, ajot, f"{note.text}{n}")
            await ctx.transaction(f"{note.text} again", lambda _: notes())

    for text in "abc":
        jot(text)
    work(handler, range(2), concurrency=1)
    assert " ".join(notes()) == "a a0 a1 b b0 b1 c c0 c1"


@pytest.mark.parametrize("max_age", [0, None])
def test_what_async_middleware_sets_reaches_all_of_its_run_and_no_other(work, configure, max_age):
    configure(CONN_MAX_AGE=max_age)

    @app.middleware
    async def enter(ctx, call_next):
        if ctx.meta:
            await asend(f"SET app.tenant = '{ctx.meta['tenant']}'")
        return await call_next()

    async def in_a_transaction(_):
        return await asend(TENANT)

    @app.task
    def plain(ctx):
        return {send(TENANT), ctx.step("async", asend, TENANT)}

    @app.task
    async def awaiting(ctx):
        return {
            await ctx.step("async", asend, TENANT),
            await ctx.step("plain", send, TENANT),
            await ctx.step("timed", send, TENANT, timeout="30s"),
            await ctx.transaction("transaction", in_a_transaction),
            await asend(TENANT),
        }

    metas = [None, {"tenant": "acme"}, None]
    handles = [app.invoke(task, meta=meta) for task in (plain, awaiting) for meta in metas]
    Worker(app, concurrency=1, async_concurrency=1).drain()
    assert [each.result(0) for each in handles] == [{""}, {"acme"}, {""}] * 2


def test_a_kept_connection_that_has_died_is_replaced(work):
    def kill(pid):
        with app.database.pool.transaction() as conn:
            conn.exec_driver_sql(f"SELECT pg_terminate_backend({pid}, 30000)")

    async def handler(ctx, n):
        pids = []
        for key, fn in (("async", asend), ("again", asend), ("plain", send), ("body", None)):
            pids.append(await (ctx.step(key, fn, BACKEND) if fn else asend(BACKEND)))
            await asyncio.to_thread(kill, pids[-1])
        return len(set(pids))

    assert work(handler, [0], concurrency=1) == [4]


def test_writes_commit_with_their_step_or_the_handlers_end(work, autocommit):
    async def fail():
        await ajot("failed")
        raise KeyError

    async def handler(ctx, n):
        await ctx.step("kept", ajot, "kept")
        with suppress(StepFailed):
            await ctx.step("failed", fail)
        seen = await anotes()
        await ajot("last")
        return seen

    early = ["failed", "kept"] if autocommit else ["kept"]
    assert (work(handler, [0]), notes()) == ([early], [*early, "last"])


def test_a_step_whose_commit_fails_is_not_stored_as_done(perform, configure):
    async def dangle():
        await Note.objects.acreate(text="orphan", about_id="absent")

    async def handler(ctx):
        await ctx.step("dangle", dangle)

    configure(AUTOCOMMIT=False)
    assert ("IntegrityError" in perform(handler, attempts=1).error, notes()) == (True, [])


@pytest.mark.parametrize("write", [lambda: ajot("early"), lambda: app.ainvoke("ship")])
def test_a_keyed_call_after_uncommitted_writes_is_refused(perform, configure, write):
    async def handler(ctx):
        await write()
        await ctx.sleep("nap", "1s")

    configure(AUTOCOMMIT=False)
    assert "with uncommitted writes" in perform(handler).error
    assert (notes(), app.list_executions(task="ship")) == ([], [])


def test_a_step_that_times_out_in_a_call_frees_its_slot_and_commits_nothing(work, configure):
    release, threads = threading.Event(), []

    def hang():
        threads.append(threading.current_thread())
        jot("late")
        release.wait(30)

    async def handler(ctx, n):
        with suppress(StepFailed):
            await ctx.step("hang", sync_to_async(hang), timeout="200ms")
        await ctx.step("next", ajot, "next")
        return release.is_set()

    configure(AUTOCOMMIT=False)
    assert work(handler, [0], concurrency=1) == [False]
    release.set()
    for thread in threads:
        thread.join(30)
    assert notes() == ["next"]


def test_the_orm_and_awaited_calls_commit_with_an_async_transaction(perform, autocommit):
    async def write(session, ctx):
        await ajot(f"try {ctx.attempt}")
        await app.ainvoke("ship", ctx.attempt)
        assert ctx.attempt == 2

    async def handler(ctx):
        await ctx.transaction("write", write, ctx)

    assert (perform(handler).status, notes()) == ("completed", ["try 2"])
    assert [each.payload for each in app.list_executions(task="ship")] == [2]
    both = "SELECT xmin::text FROM notes_note UNION SELECT xmin::text FROM jobs.steps"
    assert send(f"SELECT count(*) FROM ({both}) AS commits") == 1


def test_an_awaited_call_is_made_once_in_a_body_and_ends_with_its_step(perform, configure):
    async def fail():
        await app.ainvoke("ship", "failed")
        raise KeyError

    async def in_the_body(ctx):
        await app.ainvoke("ship", "body")
        await ctx.sleep("nap", "1s")

    async def start():
        await app.ainvoke("ship", "kept")

    async def in_steps(ctx):
        await ctx.step("kept", start)
        await ctx.step("failed", fail, retry=ONCE)

    assert perform(in_the_body).runs == 2
    configure(AUTOCOMMIT=False)
    assert "KeyError" in perform(in_steps).error
    assert sorted(each.payload for each in app.list_executions(task="ship")) == ["body", "kept"]


def test_an_awaited_call_alone_keeps_no_thread_for_its_step(work):
    both = asyncio.Barrier(2)

    async def start():
        await app.ainvoke("ship")
        return await both.wait()

    async def handler(ctx, n):
        return await ctx.step("start", start)

    assert sorted(work(handler, range(2), concurrency=1)) == [0, 1]


def test_a_task_that_outlives_its_step_is_refused_the_orm(perform):
    over, tasks = asyncio.Event(), []

    async def later():
        await over.wait()
        await ajot("late")

    async def start():
        tasks.append(asyncio.create_task(later()))

    async def handler(ctx):
        await ctx.step("start", start)
        over.set()
        await tasks[0]

    with pytest.warns(UserWarning, match="await every task that you start"):
        perform(handler)
    assert notes() == []


def test_a_plain_handlers_async_steps_share_one_loop_and_its_connection(work):
    async def where():
        return [threading.current_thread().name, await asend(BACKEND)]

    def handler(ctx, n):
        return ctx.step("where", where) == ["durable-loop", send(BACKEND)]

    assert work(handler, range(2)) == [True, True]


def test_check_replays_a_handler_that_reads_in_its_body(perform):
    reads = []

    async def handler(ctx):
        reads.append(await anotes())
        await ctx.step("write", ajot, "once")
        await ctx.wait_for_event("never", "never")

    perform(handler)
    assert (app.check(), reads) == ([], [[], ["once"]])


def test_an_async_test_may_use_either_drain_and_the_clock(work, durable_clock):
    @app.task
    async def handler(ctx, text):
        await ctx.sleep("nap", "1h")
        await ctx.step("write", ajot, text)

    @async_to_sync
    async def as_djangos_runner_does():
        await handler.ainvoke("tea")
        drain(app)
        durable_clock.advance("1h")
        await adrain(app)

    as_djangos_runner_does()
    assert notes() == ["tea"]


@pytest.mark.parametrize("is_in_a_step", [True, False])
def test_a_cell_that_is_away_keeps_no_thread_of_the_orm_from_others(work, is_in_a_step):
    reached, freed = threading.Event(), threading.Event()

    def hang():
        reached.set()
        return freed.wait(10)

    async def handler(ctx, hangs):
        call = sync_to_async(hang if hangs else freed.set)
        return await (ctx.step("query", call) if is_in_a_step else call())

    task = app.task(handler)
    with Worker(app, concurrency=1) as worker:
        hung = task.invoke(True)
        assert reached.wait(10)
        for pool in worker._lifecycle._pools:
            for workload in pool.workloads:
                pool.set_away(workload, True)  # until the worker's next look
        task.invoke(False)
        assert hung.result("30s")
