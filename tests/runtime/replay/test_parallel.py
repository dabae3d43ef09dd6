"""Steps side by side, with timeouts, as coroutines, and under retry policies."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import ContextVar
from datetime import timedelta

import pytest
import sqlalchemy as sa

from durable import (
    Call,
    ConfigurationError,
    Durable,
    InvalidValue,
    PermanentError,
    Retry,
    RetryAfter,
    StepFailed,
    Worker,
)
from durable.runtime.replay import attempt
from durable.sql.contention import Busy
from durable.testing import drain as skip
from tests.support.barriers import PATIENCE, eventually
from tests.support.by_hand import HandWorker

pytestmark = pytest.mark.both_drivers

ONCE = Retry(attempts=1)
tenant = ContextVar("tenant")


class Declined(PermanentError):
    pass


class Missing(LookupError):
    pass


def fail(error):
    raise error


@pytest.fixture
def calls():
    return Counter()


@pytest.fixture
def undone(app):
    undone = []
    app.task(lambda ctx, what: undone.append(what), name="undo")
    return undone


def test_branches_run_together_within_their_concurrency_and_keep_their_shape(app):
    together, running, most = threading.Barrier(2, timeout=PATIENCE), set(), []

    def branch(n: int) -> tuple[int, str]:
        running.add(n)
        together.wait()
        most.append(len(running))
        together.wait()
        running.remove(n)
        return n, tenant.get()

    @app.task
    def job(ctx):
        tenant.set("acme")
        listed = ctx.parallel("list", (Call(branch, n) for n in range(4)), concurrency=2)
        return (
            listed,
            ctx.parallel("dict", {"a": lambda: 1, 7: Call(str, 2)}),
            ctx.parallel("none", []),
        )

    handle = app.invoke(job)
    skip(app, replay=True)
    assert handle.result(0) == ([(n, "acme") for n in range(4)], {"a": 1, 7: "2"}, [])
    assert most == [2] * 4


def test_each_branch_has_its_own_attempts_and_a_finished_one_never_runs_again(app, calls):
    @app.task
    def job(ctx):
        def flaky(name, failures):
            calls[name] += 1
            assert ctx.attempt == calls[name]
            return name if ctx.attempt > failures else fail(ConnectionError(name))

        outcomes = ctx.parallel(
            "ask",
            [
                Call(flaky, "sound", 0),
                Call(flaky, "slow", 1, retry=Retry(delays=["1h"])),
                Call(flaky, "quick", 4, retry=Retry(attempts=5, delay="1s")),
                Call(flaky, "hopeless", 9, retry=Retry(attempts=2)),
                Call(fail, Declined()),
            ],
            return_exceptions=True,
        )
        return [each if isinstance(each, str) else type(each).__name__ for each in outcomes]

    handle = app.invoke(job)
    skip(app, skip_ahead="30m")
    assert calls == {"sound": 1, "slow": 1, "quick": 5, "hopeless": 2}
    assert "is backing off" in (why := app.explain(handle))
    assert '"ask/1"' in why
    skip(app, skip_ahead=True)
    assert handle.result(0) == ["sound", "slow", "quick", "StepFailed", "Declined"]


def test_a_failure_waits_for_the_others_which_are_all_undone(app, undone, gate, start_worker):
    @app.task
    def book(ctx):
        slow = Call(lambda: gate.pass_through() or "hotel", compensate="undo")
        ctx.parallel("book", [Call(fail, Declined()), slow, Call(str, "car", compensate="undo")])

    handle = app.invoke(book)
    start_worker()
    eventually(lambda: sum(bool(s.ended_at) for s in app.get_execution(handle).steps) == 3)
    assert app.get_execution(handle).status == "running"
    gate.open()
    eventually(lambda: len(undone) == 2)
    assert (undone, app.get_execution(handle).step_key) == (["car", "hotel"], "book/0")


def test_a_retry_runs_every_failed_branch_and_no_other(app, calls, drain):
    def work(name):
        calls[name] += 1
        return name if name == "sound" or calls[name] > 1 else fail(Declined())

    names = ["a", "sound", "b"]
    handle = app.invoke(
        app.task(lambda ctx: ctx.parallel("p", [Call(work, n) for n in names]), name="job")
    )
    drain()
    app.retry(handle)
    drain()
    assert (handle.result(0), calls) == (names, {"a": 2, "sound": 1, "b": 2})


def test_branches_in_doubt_get_a_last_try_and_a_cancel_starts_no_other(app, undone, calls, drain):
    both = threading.Barrier(2, timeout=PATIENCE)

    @app.task
    def job(ctx):
        def charge(name):
            calls[name] += 1
            if ctx.run_number == 1:
                if both.wait() == 0:
                    worker.lose(ctx)
                    ctx._run.guard.stop(gone=True)
                both.wait()
            return name

        ctx.parallel("p", [Call(charge, n, compensate="undo") for n in "abc"], concurrency=2)

    with closing(worker := HandWorker(app)):
        worker.run((handle := app.invoke(job)).id)
    app.cancel(handle)
    drain()
    assert (calls, sorted(undone)) == ({"a": 2, "b": 2}, ["a", "b"])


@pytest.mark.parametrize(("names", "is_blocked"), [("ac", False), ("xbc", True), ("abcd", True)])
def test_a_deploy_may_drop_a_branch_and_not_rename_or_add_one(
    app, url, drain, calls, names, is_blocked
):
    def job(names):
        def handler(ctx):
            ctx.parallel("p", {name: Call(calls.update, name) for name in names})
            ctx.sleep("nap", "1h")

        return handler

    handle = app.invoke(app.task(job("abc"), name="job"))
    drain()
    with closing(Durable(url)) as new:
        new.task(job(names), name="job")
        assert bool(new.check()) == is_blocked
        app.cancel(handle)
        Worker(new).drain()
    assert calls == dict.fromkeys("abc", 1)


def test_mistakes_are_refused_before_any_branch_runs(app, drain, calls, driver):
    def in_a_pool(ctx):
        with ThreadPoolExecutor() as pool:
            pool.submit(ctx.step, "a", calls.update, "a").result()

    sound = Call(calls.update, "a")
    mistakes = {
        "use ctx.parallel": in_a_pool,
        "called already": lambda ctx: ctx.parallel("p", [sound, 42]),
        "made in a loop": lambda ctx: ctx.parallel("p", [lambda: calls.update(n) for n in "ab"]),  # noqa: B023
        "whose order lasts": lambda ctx: ctx.parallel("p", {sound}),
        "used twice": lambda ctx: ctx.parallel("p", {1: sound, "1": sound}),
        "concurrency=0": lambda ctx: ctx.parallel("p", [sound], concurrency=0),
        "needs a unit": lambda ctx: ctx.parallel("p", [sound, Call(str, timeout=5)]),
        "inside step": lambda ctx: ctx.parallel("p", [lambda: ctx.sleep("nap", 0)]),
        "belongs to a step": lambda ctx: ctx.idempotency_key,
        "come from app.limit": lambda ctx: ctx.step("a", calls.update, "a", limit=5),
    }
    if driver == "async":  # whose calls may come from any task
        del mistakes["use ctx.parallel"]
    handles = app.invoke_many(
        app.task(lambda ctx, cause: mistakes[cause](ctx), name="job"), list(mistakes)
    )
    drain()
    for cause, handle in zip(mistakes, handles, strict=True):
        assert cause in app.explain(handle)
    assert not calls


def test_a_step_that_times_out_is_told_left_behind_and_held_in_doubt(app, undone, drain):
    told = threading.Event()

    @app.task
    def job(ctx):
        def hang():
            if ctx.cancel_event.wait(PATIENCE) and ctx.cancelled:
                told.set()
            ctx.publish("too late")

        assert ctx.step("quick", str, "ok", timeout="30s") == "ok"
        ctx.step("hang", hang, timeout="20ms", retry=ONCE, compensate="undo")

    handle = app.invoke(job)
    drain()
    assert told.wait(PATIENCE)
    assert "longer than its timeout of 20ms" in app.get_execution(handle).error
    [compensation] = app.list_executions(parent=handle)
    assert (compensation.status, undone, list(app.stream(handle))) == ("failed", [], [])


def test_a_transaction_that_times_out_is_rolled_back_and_spends_an_attempt(app, orders, drain):
    @app.task(retry=Retry(attempts=2, delay=0))
    def job(ctx):
        def write(session):
            session.execute(sa.text("CREATE TABLE written (n int)"))
            session.execute(sa.select(sa.func.pg_sleep(30 if ctx.attempt == 1 else 0)))
            return ctx.attempt

        return ctx.transaction("write", write, timeout="50ms" if ctx.attempt == 1 else "30s")

    handle = app.invoke(job)
    drain()
    assert handle.result(0) == 2


def test_a_step_may_be_a_coroutine_which_its_timeout_cancels(app, drain):
    async def double(n: int) -> int:
        await asyncio.sleep(0)
        return n * 2

    @app.task
    def job(ctx):
        results = [
            ctx.step("a", double, 1),
            *ctx.parallel("p", [Call(double, 2), lambda: double(3)]),
        ]
        try:
            ctx.step("slow", asyncio.sleep, 60, timeout="10ms", retry=ONCE)
        except StepFailed as error:
            return results, error.error_type

    handle = app.invoke(job)
    drain()
    assert handle.result(0) == ([2, 4, 6], "TimeoutError")


def test_retry_after_and_listed_delays_set_the_next_try(app, drain, clock):
    errors = [RetryAfter("30m"), ConnectionError(), RetryAfter("1s")]

    @app.task(retry=Retry(delays=["1d", "2d"]))
    def job(ctx):
        ctx.step("call", lambda: fail(errors[ctx.attempt - 1]))

    handle = app.invoke(job)
    for delay in (timedelta(minutes=30), timedelta(days=2)):
        drain()
        assert (
            timedelta(0)
            < delay - (app.get_execution(handle).run_at - clock.now())
            < timedelta(minutes=1)
        )
        clock.advance(delay)
    drain()
    assert (app.get_execution(handle).status, app.get_execution(handle).attempts) == ("failed", 3)
    for mistake, fix in [
        (lambda: RetryAfter(30), "unit"),
        (lambda: Retry(delays="1d"), "must be a list"),
        (lambda: Retry(attempts=3, delays=["1d"]), "leave out attempts="),
        (lambda: Retry(unless=("KeyError",)), "must hold classes"),
    ]:
        with pytest.raises((ConfigurationError, InvalidValue), match=fix):
            mistake()


def test_errors_in_unless_get_no_retry_and_come_back_as_themselves(app, calls):
    @app.task(retry=Retry(unless=LookupError))
    def job(ctx):
        try:
            ctx.step("find", lambda: calls.update("a") or fail(Missing("order", 7)))
        except Missing as error:
            ctx.sleep("nap", "1h")
            raise KeyError(error.args) from None

    handle = app.invoke(job)
    skip(app, skip_ahead=True)
    failed = app.get_execution(handle)
    assert (calls["a"], failed.attempts, failed.error) == (1, 1, "KeyError: ('order', 7)")


def test_now_is_stored_and_follows_the_clock(app, clock):
    @app.task
    def job(ctx):
        before = ctx.now("before")
        ctx.sleep("nap", "30d")
        return before, ctx.now("after")

    began, handle = clock.now(), app.invoke(job)
    skip(app, skip_ahead=True)
    before, after = handle.result(0)
    assert ((before - began).days, (after - before).days, after.utcoffset()) == (
        0,
        30,
        timedelta(0),
    )


def test_an_idempotency_key_changes_only_when_the_step_is_meant_to_act_again(app, drain):
    keys, outcomes = [], [ConnectionError(), Declined(), Declined(), None, None]

    @app.task(retry=Retry(delay=0))
    def job(ctx, turn=1):
        def charge():
            keys.append(ctx.idempotency_key)
            return (error := outcomes.pop(0)) and fail(error)

        ctx.step("charge", charge)
        return turn == 1 and ctx.continue_as_new(2)

    handle = app.invoke(job)
    for options in ({}, {"from_step": "charge"}):
        drain()
        app.retry(handle, **options)
    drain()
    assert [keys.index(key) for key in keys] == [0, 0, 0, 3, 4]


def test_a_deadline_fails_it_wherever_it_is_and_a_retry_lifts_that(app, undone, calls, clock):
    letters = app.task(lambda ctx, _: calls.update(["letter"]), name="letter")

    @app.task(dead_letter=letters)
    def job(ctx, way):
        ctx.step("charge", lambda: calls.update([way]) or way, compensate="undo")
        ctx.wait_for_event("paid", way)

    waiting, in_time = (app.invoke(job, way, deadline="2h") for way in ("waiting", "in time"))
    app.emit("in time")
    skip(app)
    assert "its deadline is" in app.explain(waiting)
    unstarted = app.invoke(job, "unstarted", deadline=clock.now() + timedelta(hours=1))
    clock.advance("3h")
    skip(app)
    assert [app.get_execution(each).status for each in (waiting, in_time, unstarted)] == [
        "failed",
        "completed",
        "failed",
    ]
    assert (undone, calls["unstarted"], calls["letter"]) == (["waiting"], 0, 2)
    assert app.get_execution(waiting).error.startswith("DeadlineExceeded")

    app.retry(unstarted)
    app.emit("unstarted")
    skip(app)
    assert app.get_execution(unstarted).status == "completed"
    with pytest.raises(InvalidValue, match="before the delay"):
        app.invoke(job, "x", delay="1d", deadline="1h")


def test_a_step_that_its_deadline_stops_is_unmarked_even_if_its_row_is_busy(
    app, undone, clock, monkeypatch
):
    """Branches that are stopped together keep each other from their execution's row."""
    busy, remove = [True], attempt.remove_start_mark

    def remove_at_second_try(*args, **kwargs):
        if busy and busy.pop():
            raise Busy("the execution")
        return remove(*args, **kwargs)

    monkeypatch.setattr(attempt, "remove_start_mark", remove_at_second_try)
    started = []

    @app.task
    def job(ctx):
        ctx.step("slow", clock.advance, "2h")
        ctx.parallel("both", [Call(started.append, n, compensate="undo") for n in range(2)])

    handle = app.invoke(job, deadline="1h")
    with closing(worker := HandWorker(app)):
        worker.run(handle.id)
    skip(app)
    assert (app.get_execution(handle).status, started, busy) == ("failed", [], [])
