"""Progress and streams, from both ends."""

import asyncio
import time
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from durable import ExecutionNotFound, InvalidValue, PermanentError, Retry, UsageError, WaitTimeout
from durable.db import watcher
from durable.runtime import streams
from durable.services.executions.options import new_id
from durable.testing import drain as skip
from tests.support.barriers import eventually

pytestmark = pytest.mark.both_drivers(slow=True)

AT_ONCE = Retry(attempts=3, delay=0)


def values(app, handle, **options):
    return [item.value for item in app.stream(handle, **{"timeout": "30s"} | options)]


def so_far(app, handle, after=None):
    items = []
    with suppress(WaitTimeout):
        items.extend(app.stream(handle, after, timeout=0))
    return items


def test_a_replay_publishes_nothing_again_and_a_cursor_resumes(app):
    @app.task(retry=AT_ONCE)
    def report(ctx, turn):
        ctx.publish(("begin", turn))
        ctx.step("work", lambda: [ctx.publish(word) for word in ("a", "b")])
        ctx.publish("worked")
        ctx.sleep("nap", "1h")
        ctx.publish("woke")
        if ctx.attempt == 1:
            raise ConnectionError
        if turn == 1:
            ctx.continue_as_new(2)

    handle = app.invoke(report, 1)
    skip(app, skip_ahead=True, replay=True)
    items = list(app.stream(handle))
    rest = ["a", "b", "worked", "woke"]
    assert [item.value for item in items] == [("begin", 1), *rest, ("begin", 2), *rest]
    assert [item.step for item in items[:4]] == [None, "work", "work", None]
    assert not any(item.restarted for item in items)
    assert values(app, handle, after=f" {items[6].cursor} ") == rest[1:]


@pytest.mark.parametrize("second_try", [["x", "y"], []])
def test_a_step_that_is_tried_again_replaces_its_items(app, drain, clock, second_try):
    @app.task
    def answer(ctx):
        def talk():
            for word in second_try if ctx.attempt > 1 else "ab":
                ctx.publish(word)
            if ctx.attempt == 1:
                raise ConnectionError

        ctx.publish("hello")
        ctx.step("talk", talk)
        ctx.publish("bye")

    handle = app.invoke(answer)
    drain()
    hello, a, _ = so_far(app, handle)
    clock.advance("1m")
    drain()

    def read(after):
        return [(item.value, item.restarted) for item in app.stream(handle, after)]

    first, *rest = [(word, False) for word in (*second_try, "bye")]
    assert read(a.cursor) == [(first[0], True), *rest]
    assert next(app.stream(handle, a.cursor)).restarted_steps == ("talk",)
    assert read(hello.cursor) == [first, *rest]
    assert read(None) == [("hello", False), first, *rest]


def test_items_arrive_while_their_step_runs_and_readers_hold_no_connection(app, gate, start_worker):
    @app.task
    def talk(ctx):
        def speak():
            ctx.publish("first")
            gate.pass_through()
            for number in range(1500):
                ctx.publish(f"{number:01000}")

        ctx.step("speak", speak)

    handle = app.invoke(talk)
    start_worker()

    async def listen():
        readers = [app.astream(handle, timeout="30s") for _ in range(200)]
        firsts = await asyncio.gather(*map(anext, readers))
        assert {item.value for item in firsts} == {"first"}
        assert app.database.pool.engine.pool.checkedout() <= 2
        with pytest.raises(WaitTimeout):
            await handle.aresult(0)
        for blocking in (handle.result, lambda: next(app.stream(handle))):
            with pytest.raises(UsageError, match="would block this thread's event loop"):
                blocking()
        gate.open()
        assert await handle.aresult("30s") is None
        return [int(item.value) async for item in readers[0]]

    assert asyncio.run(listen()) == list(range(1500))


def test_a_step_resumes_from_its_own_progress_and_a_replay_never_moves_it_back(app, drain, clock):
    done, broken = [], {2, 4}

    @app.task(retry=Retry(attempts=2))
    def load(ctx):
        def rows():
            for row in range(ctx.progress or 0, 6):
                if row in broken:
                    broken.remove(row)
                    raise ConnectionError
                done.append(row)
                ctx.set_progress(row + 1)

        ctx.set_progress("starting")
        ctx.step("first", lambda: ctx.set_progress("another step's"))
        ctx.set_progress("loading")
        ctx.step("rows", rows)
        ctx.sleep("nap", "1h")

    handle = app.invoke(load)
    drain()
    assert app.get_execution(handle).progress == 2
    clock.advance("1m")
    drain()
    assert (done, app.get_execution(handle).progress) == ([0, 1, 2, 3], 4)

    app.retry(handle)  # it forgets the step that failed, and so its progress
    skip(app, skip_ahead=True)
    assert (done[4:], app.get_execution(handle).progress) == (list(range(6)), 6)


def test_progress_in_a_transaction_rolls_back_with_it(app, drain):
    found = []

    @app.task(retry=AT_ONCE)
    def load(ctx, fails):
        def write(session):
            found.append(ctx.progress)
            ctx.set_progress({"try": ctx.attempt})
            assert ctx.progress == {"try": ctx.attempt}
            if ctx.attempt == 1:
                raise PermanentError if fails else ConnectionError

        ctx.transaction("write", write)

    handles = app.invoke_many(load, [False, True])
    drain()
    assert found == [None] * 3
    assert [app.get_execution(each).progress for each in handles] == [{"try": 2}, None]


def test_a_retry_from_a_step_shows_what_follows_it_anew(app, drain):
    @app.task
    def job(ctx):
        ctx.publish("before")
        number = ctx.step("draw", lambda: ctx.run_number)
        ctx.publish(number)
        ctx.set_progress(number)
        if number == 1:
            raise PermanentError

    handle = app.invoke(job)
    drain()
    app.retry(handle, from_step="draw")
    drain()
    assert (values(app, handle), app.get_execution(handle).progress) == (["before", 1, 2], 2)


def test_mistakes_are_refused_and_what_came_before_is_kept(app, drain):
    mistakes = {
        "over the limit of 64 KiB": lambda ctx: ctx.publish("€" * 30_000),
        "over the limit of 8 KiB": lambda ctx: ctx.set_progress("x" * 9000),
        "a published value": lambda ctx: ctx.publish(object()),
        "read it inside that function": lambda ctx: ctx.progress,
        "must not block on a stream": lambda ctx: app.stream(ctx.execution_id),
    }
    careless = app.task(lambda ctx, cause: (ctx.publish(1), mistakes[cause](ctx)), name="careless")
    handles = app.invoke_many(careless, list(mistakes))
    drain()
    for cause, handle in zip(mistakes, handles, strict=True):
        assert cause in app.get_execution(handle).error
        assert values(app, handle) == [1]
    with pytest.raises(InvalidValue, match="is no cursor"):
        app.stream(handles[0], after="1; --")
    with pytest.raises(ExecutionNotFound):
        values(app, new_id())


def test_the_members_of_a_batch_have_streams_of_their_own(app, drain):
    @app.batch_task(wait=0)
    def mail(ctx, payloads):
        for member, payload in zip(ctx.members, payloads, strict=True):
            member.publish(payload)

    handles = app.invoke_many(mail, [1, 2])
    drain()
    assert [values(app, each) for each in handles] == [[1], [2]]


def test_a_retry_loses_nothing_that_follows_a_step_which_it_kept(app, drain):
    @app.task
    def job(ctx):
        try:
            ctx.step("work", lambda: 1 / (ctx.run_number - 1), retry=Retry(attempts=1))
            ctx.publish("worked")
        finally:
            ctx.step("tidy", str)
        ctx.publish("tidied")
        ctx.sleep("a replay follows", "1h")

    handle = app.invoke(job)
    drain()
    app.retry(handle)
    skip(app, skip_ahead=True)
    assert [item.value for item in app.stream(handle)] == ["worked", "tidied"]


@pytest.mark.parametrize("has_ended", [True, False])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_is_for_the_execution_and_not_for_a_slow_reader(
    app, start_worker, gate, monkeypatch, is_async, has_ended
):
    @app.task
    def count(ctx):
        ctx.step("first", ctx.publish, 0)
        gate.pass_through()
        ctx.step("rest", lambda: [ctx.publish(n) for n in range(1, 500)])
        ctx.sleep("nap", 0 if has_ended else "1h")

    def dawdle(item):
        if not read:
            gate.open()
            eventually(lambda: app.get_execution(handle).status != "running")
            later = time.monotonic() + 3600
            monkeypatch.setattr(streams, "time", SimpleNamespace(monotonic=lambda: later))
        read.append(item.value)

    async def follow():
        async for item in app.astream(handle, timeout="1h"):
            dawdle(item)

    handle, read = app.invoke(count), []
    start_worker()
    gate.await_arrival()
    with nullcontext() if has_ended else pytest.raises(WaitTimeout):
        if is_async:
            asyncio.run(follow())
        else:
            list(map(dawdle, app.stream(handle, timeout="1h")))
    assert (read == list(range(500))) == has_ended


def test_an_execution_that_has_ended_is_read_even_if_the_server_is_slow(app, drain, monkeypatch):
    def slowly(conn, places):
        conn.execute(sa.select(sa.func.pg_sleep(0.3)), {})
        return read_news(conn, places)

    handle = app.invoke(app.task(lambda ctx: ctx.publish("all"), name="say"))
    drain()
    read_news = watcher.read_news
    monkeypatch.setattr(watcher, "read_news", slowly)
    assert values(app, handle, timeout=0) == ["all"]
