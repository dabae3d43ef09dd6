"""A handler, its threads and the writer share the outbox, and no order of theirs loses an item."""

import asyncio
import threading
from collections import Counter
from contextlib import closing
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from durable import PermanentError, Snooze
from durable.runtime.replay import outbox, output
from durable.runtime.replay.outbox import Outbox
from durable.runtime.replay.run import CURRENT_RUN
from durable.runtime.worker.connections import worker_pool
from durable.runtime.worker.workload import Workload
from durable.services.runs.outcomes import Requeue
from tests.support.barriers import PATIENCE, Gate, eventually
from tests.support.blocks import blocks_read


def test_a_replay_publishes_the_item_that_its_run_ended_in(app, drain, monkeypatch):
    is_offered, take, offer_item = threading.Event(), Outbox.take, Outbox.offer_item

    def end_instead(it, position, text):
        if "upon" in text and not is_offered.is_set():
            is_offered.set()
            eventually(lambda: app.get_execution(handle).stream_length)
            CURRENT_RUN.get().release(Requeue())
        return offer_item(it, position, text)

    monkeypatch.setattr(Outbox, "take", lambda it: is_offered.wait(PATIENCE) and take(it))
    monkeypatch.setattr(Outbox, "offer_item", end_instead)

    @app.task
    def tell(ctx):
        ctx.publish("once")
        ctx.publish("upon")

    handle = app.invoke(tell)
    drain()

    assert [item.value for item in app.stream(handle)] == ["once", "upon"]
    assert app.get_execution(handle).runs == 2


def test_one_threads_item_is_not_taken_for_a_replay_of_anothers(app, drain, monkeypatch):
    gate, lock = Gate(), threading.Lock()

    class SlowCounter(Counter):
        def __missing__(self, _):
            if threading.current_thread().name == "slow":
                gate.pass_through()
            return 0

    class Lock:
        """Lets the slow thread go on, if the handler has to wait for it."""

        def __enter__(self):
            if not lock.acquire(blocking=False):
                gate.open()
                lock.acquire()

        def __exit__(self, *_):
            lock.release()

    monkeypatch.setattr(outbox, "Counter", SlowCounter)
    monkeypatch.setattr(outbox, "threading", SimpleNamespace(Lock=Lock))

    @app.task
    def tell(ctx):
        slow = threading.Thread(target=ctx.publish, args=("thread",), name="slow")
        slow.start()
        gate.await_arrival()
        ctx.publish("handler")
        gate.open()
        slow.join()

    handle = app.invoke(tell)
    drain()

    assert sorted(item.value for item in app.stream(handle)) == ["handler", "thread"]


@pytest.mark.parametrize("then", ["a step", "two steps", "a sleep"])
@pytest.mark.parametrize(
    "published", [["begun"], ["begun", "failed"], ["begun", "failed", "sorry"]]
)
def test_a_task_publishes_as_a_retry_goes_another_way(app, drain, clock, published, then):
    down = [True]

    @app.task
    async def tell(ctx):
        async def tick():
            ctx.publish("tick")
            ctx.publish("tock")

        for item in published if down else ["begun"]:
            ctx.publish(item)
        if down:
            raise PermanentError
        first = ctx.sleep("nap", "1h") if then == "a sleep" else ctx.step("work", int)
        await asyncio.gather(first, tick(), *([ctx.step("more", int)] if "two" in then else []))

    handle = app.invoke(tell)
    drain()
    down.clear()
    app.retry(handle)
    drain()
    clock.advance("1h")
    drain()

    assert [item.value for item in app.stream(handle)] == [*published, "tick", "tock"]


@pytest.mark.both_drivers
def test_a_retry_shows_a_new_item_that_is_like_an_old_one(app, drain):
    @app.task
    def tell(ctx):
        ctx.publish("tick")
        if ctx.run_number == 1:
            raise PermanentError
        ctx.publish("tick")

    handle = app.invoke(tell)
    drain()
    app.retry(handle)
    drain()

    assert [item.value for item in app.stream(handle)] == ["tick", "tick"]


def test_a_retrys_new_item_is_stored_with_no_await(app, drain):
    @app.task
    async def tell(ctx):
        def has_both():
            return app.get_execution(handle).stream_length == 2

        ctx.publish("begun")
        if ctx.run_number == 1:
            raise PermanentError
        ctx.publish("going on")
        await asyncio.to_thread(eventually, has_both)
        return has_both()

    handle = app.invoke(tell)
    drain()
    app.retry(handle)
    drain()

    assert handle.result(0) is True


def test_a_retry_that_awaits_its_item_finds_it_stored(app, drain):
    @app.task
    async def tell(ctx):
        ctx.publish("begun")
        if ctx.run_number == 1:
            raise PermanentError
        await ctx.publish("going on")
        return (await app.aget_execution(ctx.execution_id)).stream_length

    handle = app.invoke(tell)
    drain()
    app.retry(handle)
    drain()

    assert handle.result(0) == 2


@pytest.mark.parametrize("error", [PermanentError(), ValueError(), Snooze("1m")], ids=repr)
def test_a_retrys_new_item_does_not_wait_for_the_step_beside_it(app, drain, clock, error):
    @app.task
    async def tell(ctx):
        has_begun, has_ticked = asyncio.Event(), asyncio.Event()

        async def tick():
            await has_begun.wait()
            for item in ["tick", "tock"][: ctx.run_number]:
                ctx.publish(item)
            has_ticked.set()

        async def work():
            has_begun.set()
            await has_ticked.wait()
            if ctx.run_number == 1:
                raise error
            ctx.publish("worked")

        await asyncio.gather(ctx.step("work", work), tick())

    handle = app.invoke(tell)
    drain()
    if isinstance(error, PermanentError):
        app.retry(handle)
    clock.advance("1h")
    drain()

    assert [item.value for item in app.stream(handle)] == ["tick", "tock", "worked"]


def test_a_retried_member_of_a_batch_publishes_what_is_new(app, drain):
    down = [True]

    @app.batch_task(size=1, wait="1s")
    def tell(ctx, payloads):
        ctx.members[0].publish("begun")
        ctx.members[0].publish("failed" if down else "done")
        if down:
            raise PermanentError

    handle = app.invoke(tell)
    drain()
    down.clear()
    app.retry(handle)
    drain()

    assert [item.value for item in app.stream(handle)] == ["begun", "failed", "done"]


def test_only_a_run_that_follows_a_failure_reads_its_stream(app, drain, clock, monkeypatch):
    reads, handlers_items = [], output.handlers_items
    monkeypatch.setattr(output, "handlers_items", lambda *a: reads.append(a) or handlers_items(*a))

    @app.task
    def tell(ctx):
        ctx.publish("begun")
        ctx.sleep("nap", "1h")
        if not reads:
            raise PermanentError

    handle = app.invoke(tell)
    drain()
    clock.advance("1h")
    drain()
    app.retry(handle)
    drain()

    assert (app.get_execution(handle).runs, handle.result(0), len(reads)) == (3, None, 1)


def test_the_read_of_a_stream_stops_at_the_generation_before(app, drain):
    @app.task
    def tell(ctx, count):
        if count:
            ctx.step("talk", lambda: [ctx.publish("word" * 50) for _ in range(count)] and None)
            ctx.publish("old")
            ctx.continue_as_new(0)
        for number in range(250):
            ctx.publish(number)

    def read(conn, handle):
        shown = output.handlers_items(conn, handle.id, 2)
        assert [shown.has(text) for text in ("0", "249", '"old"')] == [True, True, False]

    handles = [app.invoke(tell, count) for count in (300, 10_000)]
    drain()

    with closing(worker_pool(app, timedelta(minutes=1))) as pool:
        short, long = (blocks_read(pool, partial(read, handle=it)) for it in handles)
    assert long < 2 * short


def test_a_last_try_does_not_depend_on_the_read_of_its_stream(app, drain, monkeypatch):
    charges, refunds = [], []

    @app.task
    def refund(ctx, charged):
        refunds.append(charged)

    def charge():
        charges.append("ch_1")
        if len(charges) == 1:
            raise ConnectionError
        return "ch_1"

    @app.task
    def pay(ctx):
        ctx.publish("paying")
        ctx.step("charge", charge, compensate=refund)

    handle = app.invoke(pay)
    drain()
    monkeypatch.setattr(output, "handlers_items", lambda it, *_: it.execute(sa.text("SELECT 1/0")))
    app.cancel(handle)
    drain()

    assert (refunds, [item.value for item in app.stream(handle)]) == (["ch_1"], ["paying"])


@pytest.mark.parametrize("kind", ["plain", "async", "plain batch", "async batch"])
def test_a_handler_that_is_stopped_during_the_read_is_not_called(
    app, drain, start_worker, monkeypatch, kind
):
    calls, has_ended, load_shown, end = [], threading.Event(), output.load_shown, Workload.end

    def tell(ctx, payload):
        calls.append(payload)
        (ctx.members[0] if "batch" in kind else ctx).publish("begun")
        raise PermanentError

    async def tell_async(ctx, payload):
        tell(ctx, payload)

    async def load_and_lose(run):
        await load_shown(run)
        run.guard.stop(gone=True)  # as a timeout does

    declare = app.batch_task(size=1, wait="1s") if "batch" in kind else app.task
    handle = app.invoke(declare(tell_async if "async" in kind else tell), 1)
    drain()
    app.retry(handle)
    monkeypatch.setattr(output, "load_shown", load_and_lose)
    monkeypatch.setattr(Workload, "end", lambda *a: (end(*a), has_ended.set())[0])
    start_worker()

    assert has_ended.wait(PATIENCE)
    assert len(calls) == 1
