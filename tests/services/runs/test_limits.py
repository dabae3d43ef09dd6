"""Limits hold across workers, and what they hold back spends no attempt and no thread."""

import threading
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from durable import Invocation, Worker
from durable.services.executions.fence import Verdict
from durable.services.runs.admission import Limiter as AdmissionGate
from durable.services.runs.claim import claim
from durable.services.workers.register import register_tasks
from durable.tasks import Limits
from tests.support.barriers import eventually
from tests.support.interleaving import every_interleaving


class Occupancy:
    """The most runs that were ever inside at once, for each key."""

    def __init__(self):
        self.most, self._now, self._lock = Counter(), Counter(), threading.Lock()

    def during(self, keys, work):
        with self._lock:
            self._now.update(keys)
            self.most |= self._now
        work()
        with self._lock:
            self._now.subtract(keys)


def count(app, **filters):
    return len(app.list_executions(limit=10_000, **filters))


@pytest.fixture
def drain_together(start_worker, threads):
    """Four workers, released together."""
    workers = []

    def drain():
        workers.extend(threads.map(lambda _: start_worker(), range(4 - len(workers))))
        list(threads.map(Worker.drain, workers))

    return drain


@pytest.mark.parametrize(("total", "each"), [(1, None), (3, 2), (None, 1)])
def test_concurrency_is_a_hard_limit(app, drain_together, total, each):
    occupancy = Occupancy()

    @app.task(concurrency=total, group_concurrency=each)
    def limited(ctx, group):
        occupancy.during(["all", group], lambda: ctx.step("a", int))

    app.invoke_many(limited, [Invocation(group, group=group) for group in "aabc" * 8])
    drain_together()

    assert occupancy.most.pop("all") <= (total or 3)
    assert max(occupancy.most.values()) <= (each or total)
    assert {(e.status, e.runs) for e in app.list_executions()} == {("completed", 1)}


@pytest.mark.parametrize(
    "limits",
    [Limits(concurrency=1), Limits(group_concurrency=1), Limits(rate=(1, timedelta(hours=1)))],
    ids=["concurrency", "group", "rate"],
)
def test_two_claimers_never_both_take_the_last_place(app, engine, puppeteer, limits):
    def set_up():
        task = f"limited {len(app.tasks)}"
        app.task(lambda ctx: None, name=task)
        with engine.begin() as conn:
            register_tasks(conn, [], app.tasks)
        # On two queues, so that the claimers do not simply meet on one row.
        app.invoke_many(task, [Invocation(None, queue=q) for q in "ab"], group="g")

        def claimer(queue):
            gate = AdmissionGate([queue], {task: limits})
            with engine.begin() as conn:
                admission = gate.admit(conn, 1)
                claims = claim(conn, puppeteer.claimant, 1, [], 1, admission.singles)
                gate.record_starts(conn, admission, claims)
            return Verdict.BUSY if admission.contended else Verdict.OK

        def check():
            assert count(app, task=task, status="running") == 1

        return [lambda: claimer("a")], [lambda: claimer("b")], check

    every_interleaving(engine, set_up, both_orders=False)


def test_the_limit_is_reached_and_a_sleeper_gives_up_its_place(app, start_worker, gate):
    @app.task(concurrency=3)
    def limited(ctx):
        gate.pass_through()
        ctx.sleep("nap", "1d")

    app.invoke_many(limited, [None] * 7)
    worker, _ = start_worker(concurrency=2), start_worker(concurrency=2)
    gate.await_arrival(3)
    assert count(app, status="running") == 3
    gate.open()
    worker.drain()

    assert count(app, status="waiting") == 7


@pytest.mark.parametrize(
    ("options", "other"),
    [
        ({"concurrency": 1}, {"task": "free"}),
        ({"rate_limit": (1, "1d")}, {"task": "free"}),
        ({"group_concurrency": 1}, {"task": "limited", "group": "quiet"}),
        ({"group_concurrency": 1}, {"task": "limited"}),
    ],
    ids=["concurrency", "rate", "another group", "no group"],
)
def test_other_work_passes_a_backlog_that_is_held_back(app, start_worker, gate, options, other):
    def handler(ctx, blocks):
        return gate.pass_through() if blocks else "passed"

    app.task(handler, name="limited", **options)
    app.task(handler, name="free")
    app.invoke_many("limited", [True] * 2000, group="noisy")
    worker = start_worker(concurrency=2)
    gate.await_arrival()

    assert app.invoke(payload=False, **other).result("30s") == "passed"
    assert count(app, status="pending") == 1999
    app.pause_queue("default")
    gate.open()
    worker.stop()


def test_a_small_queue_does_not_wait_for_a_large_one(app, drain):
    order = []
    note = app.task(lambda ctx, name: order.append(name), name="note", queue="large")
    app.invoke_many(note, ["large"] * 1000)
    app.invoke(note, "small", queue="small")
    drain(queues=["large", "small"], concurrency=4)

    assert order.index("small") < 50


@pytest.mark.slow
def test_a_rate_limit_bounds_starts_in_any_period_and_not_resumptions(app, drain_together, clock):
    limited = app.task(lambda ctx: ctx.sleep("nap", "10m"), name="limited", rate_limit=(5, "1h"))
    app.invoke_many(limited, [None] * 2)
    drain_together()
    clock.advance("30m")
    app.invoke_many(limited, [None] * 10)

    started = []
    for _ in range(4):
        drain_together()
        started.append(12 - count(app, status="pending"))
        clock.advance("31m")
    drain_together()

    assert (started, count(app, status="completed")) == ([5, 7, 10, 12], 12)


def test_a_throttle_runs_the_first_call_of_each_period(app, drain_together, clock):
    ran = []
    ping = app.task(lambda ctx, n: ran.append(n), name="ping", remove_on_complete=0)

    def call(n, key="k"):
        handle = app.invoke(ping, n, dedupe_key=key, throttle="1h")
        drain_together()
        return handle

    first = call(1)
    clock.advance("59m")
    assert call(2) == first
    call(3, key="another")
    clock.advance("1m")
    call(4)

    assert ran == [1, 3, 4]


def test_a_debounce_runs_the_last_call_of_a_burst(app, drain_together, clock):
    ran = []

    @app.task
    def index(ctx, n):
        ctx.step("a", ran.append, n)
        ctx.sleep("nap", "1d")

    def call_then_wait(n, pause):
        handle = app.invoke(index, n, dedupe_key="k", debounce="30m")
        clock.advance(pause)
        drain_together()
        return handle

    burst = {call_then_wait(1, "20m"), call_then_wait(2, "20m"), call_then_wait(3, "30m")}
    after_the_start = call_then_wait(4, "30m")

    assert (ran, len(burst), after_the_start.created) == ([3, 4], 1, True)
    assert count(app, status="waiting") == 2


def test_a_window_holds_work_back_and_pauses_it_at_the_next_step(app, drain_together, clock):
    ran = []

    @app.task(window=("22:00", "6:00"), timezone="Europe/Berlin")
    def nightly(ctx):
        ctx.step("a", lambda: ran.append("a") or clock.advance("8h"))
        ctx.step("b", ran.append, "b")

    clock.move_to(datetime(2031, 7, 1, 19, 30, tzinfo=UTC))
    handle = app.invoke(nightly)
    for hours, expected in [(0, []), (1, ["a"]), (15, ["a"]), (1, ["a", "b"])]:
        clock.advance(f"{hours}h")
        drain_together()
        assert (ran, app.get_execution(handle).attempts) == (expected, 0)


def test_a_paused_queue_starts_nothing_until_it_is_resumed(app, drain_together):
    noop = app.task(lambda ctx: None, name="noop")
    limited = app.task(lambda ctx: None, name="limited", concurrency=1)
    app.pause_queue("default")
    app.invoke(noop)
    app.invoke(limited)
    drain_together()
    assert count(app, status="pending") == 2

    app.resume_queue("default")
    eventually(lambda: count(app, status="completed") == 2)
