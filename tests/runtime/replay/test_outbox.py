"""A handler, its threads and the writer share the outbox, and no order of theirs loses an item."""

import threading
from collections import Counter
from types import SimpleNamespace

from durable.runtime.replay import outbox
from durable.runtime.replay.outbox import Outbox
from durable.runtime.replay.run import CURRENT_RUN
from durable.services.runs.outcomes import Requeue
from tests.support.barriers import PATIENCE, Gate, eventually


def test_a_replay_publishes_the_item_that_its_run_ended_in(app, drain, monkeypatch):
    is_marked, take, mark = threading.Event(), Outbox.take, Outbox.mark

    def mark_and_end(*arguments):
        made = mark(*arguments)
        if made and made[1] == 2 and not is_marked.is_set():
            is_marked.set()
            eventually(lambda: app.get_execution(handle).stream_length)
            CURRENT_RUN.get().release(Requeue())
        return made

    monkeypatch.setattr(Outbox, "take", lambda it: is_marked.wait(PATIENCE) and take(it))
    monkeypatch.setattr(Outbox, "mark", mark_and_end)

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
