"""A handler, its threads and the writer share the outbox, and no order of theirs loses an item."""

import asyncio
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from durable import PermanentError
from durable.runtime.replay import outbox, output
from durable.runtime.replay.outbox import Outbox
from durable.runtime.replay.run import CURRENT_RUN
from durable.services.runs.outcomes import Requeue
from tests.support.barriers import PATIENCE, Gate, eventually


def test_a_replay_publishes_the_item_that_its_run_ended_in(app, drain, monkeypatch):
    is_counted, take, offer_item = threading.Event(), Outbox.take, Outbox.offer_item

    def offer_and_end(it, position, text):
        is_new = offer_item(it, position, text)
        if "upon" in text and not is_counted.is_set():
            is_counted.set()
            eventually(lambda: app.get_execution(handle).stream_length)
            it.new_items.clear()  # a crash would take them with it
            CURRENT_RUN.get().release(Requeue())
        return is_new

    monkeypatch.setattr(Outbox, "take", lambda it: is_counted.wait(PATIENCE) and take(it))
    monkeypatch.setattr(Outbox, "offer_item", offer_and_end)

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
def test_a_task_publishes_while_a_retry_asks_what_was_shown(
    app, drain, monkeypatch, published, then
):
    down, gate, handlers_items = [True], Gate(), output.handlers_items

    def answer_slowly(*arguments):
        answer = handlers_items(*arguments)
        gate.pass_through()
        return answer

    @app.task
    async def tell(ctx):
        async def tick():
            await asyncio.to_thread(gate.await_arrival)
            ctx.publish("tick")
            ctx.publish("tock")
            gate.open()

        for item in published if down else ["begun"]:
            ctx.publish(item)
        if down:
            raise PermanentError
        first = ctx.sleep("nap", "1h") if then == "a sleep" else ctx.step("work", int)
        await asyncio.gather(first, tick(), *([ctx.step("more", int)] if "two" in then else []))

    handle = app.invoke(tell)
    drain()
    down.clear()
    monkeypatch.setattr(output, "handlers_items", answer_slowly)
    app.retry(handle)
    drain()
    if then == "a sleep":
        app.cancel(handle)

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


def test_a_task_that_keeps_publishing_does_not_hold_up_a_retried_step(app, drain, monkeypatch):
    down, ticks, worked_after, handlers_items = [True], [], [], output.handlers_items

    def work():
        if down:
            raise PermanentError
        worked_after.append(len(ticks))

    @app.task
    async def tell(ctx):
        async def tick():
            ticks.append(len(ticks))
            ctx.publish(ticks[-1])

        def answer_after_a_tick(*arguments):
            if len(ticks) < 10:
                asyncio.run_coroutine_threadsafe(tick(), loop).result(PATIENCE)
            return handlers_items(*arguments)

        loop = asyncio.get_running_loop()
        monkeypatch.setattr(output, "handlers_items", answer_after_a_tick)
        ctx.publish("begun")
        try:
            await ctx.step("work", work)
        finally:
            ctx.publish("failed" if down else "done")

    handle = app.invoke(tell)
    drain()
    down.clear()
    app.retry(handle)
    drain()

    shown = [item.value for item in app.stream(handle)]
    assert (worked_after, shown[:3], shown.count("done")) == ([1], ["begun", "failed", 0], 1)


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


def test_a_step_that_awaits_its_item_does_not_wait_for_the_handlers(app, drain, monkeypatch):
    """Theirs need a read, and one that failed would interrupt the step's function."""
    down, reads, handlers_items = [True], [], output.handlers_items

    def count_reads(*arguments):
        reads.append(arguments)
        return handlers_items(*arguments)

    @app.task
    async def tell(ctx):
        has_begun, has_ticked = asyncio.Event(), asyncio.Event()

        async def tick():
            await has_begun.wait()
            for item in ["tick"] if down else ["tick", "tock"]:
                ctx.publish(item)
            has_ticked.set()

        async def work():
            has_begun.set()
            await has_ticked.wait()
            if down:
                raise PermanentError
            await ctx.publish("worked")
            return len(reads)

        return (await asyncio.gather(ctx.step("work", work), tick()))[0]

    handle = app.invoke(tell)
    drain()
    down.clear()
    monkeypatch.setattr(output, "handlers_items", count_reads)
    app.retry(handle)
    drain()

    assert [item.value for item in app.stream(handle)] == ["tick", "worked", "tock"]
    assert (handle.result(0), len(reads)) == (0, 1)


def test_an_item_that_a_thread_replays_as_a_step_begins_is_not_doubled(app, drain, monkeypatch):
    add_offered = Outbox.add_offered

    @app.task
    def tell(ctx):
        def add_after_the_thread(it, shown):
            monkeypatch.setattr(Outbox, "add_offered", add_offered)
            thread.start()
            thread.join()
            return add_offered(it, shown)

        thread = threading.Thread(target=ctx.publish, args=("begun",))
        ctx.set_progress(0)
        if ctx.run_number == 1:
            thread.run()
            raise PermanentError
        monkeypatch.setattr(Outbox, "add_offered", add_after_the_thread)
        ctx.step("work", int)
        return thread.ident is not None

    handle = app.invoke(tell)
    drain()
    app.retry(handle)
    drain()

    assert (handle.result(0), [item.value for item in app.stream(handle)]) == (True, ["begun"])
