import threading
from datetime import UTC, datetime, timedelta

import pytest

from durable import ExecutionFailed, Retry, UsageError, WaitTimeout, Worker
from durable.testing import Clock, drain, harness, reset
from tests.support.barriers import PATIENCE

pytestmark = pytest.mark.both_drivers(slow=True)


@pytest.fixture
def clock(app):
    return Clock(app)


def test_sleeps_timeouts_retries_and_cron_all_follow_the_clock(app, clock):
    @app.task
    def sleeper(ctx):
        ctx.sleep("nap", "29m")

    @app.task
    def waiter(ctx):
        with pytest.raises(WaitTimeout):
            ctx.wait_for_event("never", "never", timeout="29m")

    @app.task(retry=Retry(attempts=2, delay="29m"))
    def flaky(ctx):
        assert ctx.attempt == 2

    @app.task(cron="20 * * * *")
    def hourly(ctx):
        pass

    clock.move_to(datetime(2100, 1, 1, tzinfo=UTC))
    for task in (sleeper, waiter, flaky):
        app.invoke(task)
    drain(app)
    assert app.list_executions(status="completed") == []

    clock.advance("30m")
    drain(app)
    done = {each.task for each in app.list_executions(status="completed")}
    assert done == {"sleeper", "waiter", "flaky", "hourly"}


def test_skipping_ahead_passes_delays_sleeps_and_backoffs_but_stops_at_a_wait(app, clock):
    @app.task(retry=Retry(attempts=3, delay="1h"))
    def order(ctx):
        ctx.sleep("nap", "1d")
        ctx.step("flaky", lambda: 1 / (ctx.attempt == 3))
        return ctx.wait_for_event("paid", "paid", timeout="30m")

    began = clock.now()
    handle = app.invoke(order, delay="1d")
    drain(app, skip_ahead=True)
    assert app.get_execution(handle).step_key == "paid"
    assert timedelta(days=2, hours=1) < clock.now() - began < timedelta(days=2, hours=3)

    app.emit("paid", 5)
    drain(app)
    assert handle.result(timeout=0) == 5


@pytest.mark.parametrize(("timeout", "outcome"), [("90m", "timeout"), ("150m", "child")])
def test_timers_on_the_way_fire_in_their_order(app, timeout, outcome):
    @app.task
    def child(ctx):
        ctx.sleep("first", "1h")
        ctx.sleep("second", "1h")

    @app.task
    def parent(ctx):
        return ctx.wait_for_any("race", {"child": ctx.invoke("child", child)}, timeout=timeout).key

    handle = app.invoke(parent)
    drain(app, skip_ahead=True)
    assert handle.result(timeout=0) == outcome


@pytest.mark.parametrize("skip_ahead", [True, "1d"])
def test_a_timer_that_fires_between_two_skips_is_followed(app, clock, monkeypatch, skip_ahead):
    is_awake, has_looked, look = threading.Event(), threading.Event(), harness.is_any_pausing

    @app.task
    def child(ctx):
        ctx.sleep("first", "1h")
        ctx.step("work", lambda: (is_awake.set(), has_looked.wait(PATIENCE)))
        ctx.sleep("second", "1h")

    @app.task
    def parent(ctx):
        return ctx.wait_for_any("race", {"child": ctx.invoke("child", child)}, timeout="150m").key

    def look_while_it_works(conn):
        if not is_awake.is_set():
            clock.advance("1h")  # as the real clock does to a timer that is nearly due
            assert is_awake.wait(PATIENCE)
        return look(conn)

    def drain_after_the_look(worker, drain=Worker.drain):
        if is_awake.is_set():
            has_looked.set()
        drain(worker)

    monkeypatch.setattr(harness, "is_any_pausing", look_while_it_works)
    monkeypatch.setattr(Worker, "drain", drain_after_the_look)
    handle = app.invoke(parent)
    drain(app, skip_ahead=skip_ahead)
    assert handle.result(timeout=0) == "child"


def test_a_workflow_that_never_ends_is_skipped_by_a_length_of_time(app, clock, monkeypatch):
    days = []

    @app.task
    def daily(ctx):
        for day in range(1000):
            ctx.step(f"work-{day}", days.append, day)
            ctx.sleep(f"night-{day}", "1d")

    began = clock.now()
    app.invoke(daily)
    drain(app, skip_ahead="3d 12h")
    assert days == [0, 1, 2, 3]
    assert timedelta(hours=84) <= clock.now() - began < timedelta(hours=85)

    monkeypatch.setattr(harness, "MAX_SKIPS", 3)
    with pytest.raises(UsageError, match='skip_ahead="2d"'):
        drain(app, skip_ahead=True)


def test_a_crash_stops_after_its_step_and_the_next_drain_replays(app):
    calls = []

    @app.task(retry=Retry(attempts=1))
    def order(ctx):
        calls.append("top")
        ctx.step("charge", calls.append, "charge")
        ctx.transaction("ship", lambda session: calls.append("ship"))
        return ctx.attempt

    handle = app.invoke(order)
    drain(app, crash_after="charge", skip_ahead="30d")
    assert calls == ["top", "charge"]
    drain(app, crash_after="ship")
    assert app.get_execution(handle).status == "pending"
    drain(app)

    assert calls == ["top", "charge", "top", "ship", "top"]
    assert handle.result(timeout=0) == 1
    assert app.hooks.around_step == []


def test_a_crash_after_a_failed_step_replays_its_failure(app):
    @app.task(retry=Retry(attempts=2, delay=0))
    def order(ctx):
        ctx.step("charge", lambda: 1 / 0)

    handle = app.invoke(order)
    drain(app, crash_after="charge")
    assert [step.status for step in app.get_execution(handle).steps] == ["failed"]
    assert app.get_execution(handle).status == "pending"
    drain(app)
    with pytest.raises(ExecutionFailed, match="ZeroDivisionError"):
        handle.result(timeout=0)


def test_a_crash_that_never_happened_fails_the_test(app):
    app.invoke(app.task(name="order")(lambda ctx: ctx.step("charge", int)))
    with pytest.raises(AssertionError, match=r"\"chrage\".*\['charge'\]"):
        drain(app, crash_after="chrage")


def test_lengths_and_moments_are_checked(app, clock):
    with pytest.raises(ValueError, match="needs a unit"):
        clock.advance(30)
    with pytest.raises(ValueError, match="needs a unit"):
        drain(app, skip_ahead=1)
    with pytest.raises(ValueError, match="time zone"):
        clock.move_to(datetime(2100, 1, 1))


def test_a_reset_leaves_a_usable_empty_schema(app, clock):
    task = app.task(name="order")(lambda ctx: ctx.step("one", lambda: 1))
    app.invoke(task, dedupe_key="k")
    drain(app, skip_ahead="400d")
    reset(app)

    assert app.list_executions() == []
    assert clock.now() - datetime.now(UTC) < timedelta(days=1)
    again = app.invoke(task, dedupe_key="k")
    drain(app)
    assert (again.created, again.result(timeout=0)) == (True, 1)
