"""A mistake in the code blocks an execution, or fails one that has not begun. Nothing hides it."""

import logging
from datetime import datetime, timedelta

import pytest

from durable import PermanentError, Retry
from durable.testing import drain as drain_with

pytestmark = pytest.mark.both_drivers(slow=True)

MISTAKES = {
    '"5s" for seconds, or "5ms"': lambda ctx: ctx.sleep("a", 5),
    '"3600s"': lambda ctx: ctx.wait_for_event("a", "paid", timeout=3600),
    "'1 month' is not a duration": lambda ctx: ctx.wait_for_event("a", "paid", timeout="1 month"),
    "has no time zone": lambda ctx: ctx.sleep_until("a", datetime(2030, 1, 1)),
    "delay=7": lambda ctx: ctx.step("a", int, retry=Retry(delay=7)),
    "max_delay=8": lambda ctx: ctx.step("a", lambda: Retry(max_delay=8)),
    'inside step "a"': lambda ctx: ctx.step("a", ctx.sleep, "b", "1s"),
    "needs a function": lambda ctx: ctx.step("a", 7),
    "no option amount=": lambda ctx: ctx.step("a", int, amount=7),
    "must be a string": lambda ctx: ctx.step(7, int),
    "is not an option": lambda ctx: ctx.invoke("a", "other", prio=1),
    "its own result": lambda ctx: ctx.wait_for_result("a", ctx.execution_id),
}


def hiding(mistake, ctx):
    try:
        return mistake(ctx)
    except Exception:
        return "expired"


def test_a_mistake_fails_an_execution_that_has_stored_nothing(app, drain):
    workflow = app.task(lambda ctx, what: hiding(MISTAKES[what], ctx), name="workflow")
    handles = app.invoke_many(workflow, list(MISTAKES))
    drain()

    for execution in map(app.get_execution, handles):
        assert (execution.status, execution.steps) == ("failed", []), execution.payload
        assert execution.payload in execution.error


def test_a_mistake_blocks_one_under_way_until_the_code_is_mended(app, drain, caplog):
    mistakes = MISTAKES | {
        "used twice": lambda ctx: ctx.step("charge", int),
        "ctx.wait_for_result": lambda ctx: ctx.invoke("a", "other").result(),
        "the task's result": lambda ctx: object(),
    }
    charges, refunds = [], []
    app.task(lambda ctx, charge: refunds.append(charge), name="refund")

    @app.task(retry=Retry(attempts=1))
    def workflow(ctx, what):
        ctx.step("charge", charges.append, what, compensate="refund")
        return hiding(mistakes[what], ctx)

    handles = app.invoke_many(workflow, list(mistakes))
    drain()
    for execution in map(app.get_execution, handles):
        assert (execution.status, execution.attempts) == ("pending", 0), execution.payload
        assert execution.payload in execution.blocked_reason
    assert "is blocked because the deployed code has a mistake" in app.explain(handles[0])
    assert sum(each.levelno == logging.ERROR for each in caplog.records) == len(mistakes)

    mistakes = dict.fromkeys(mistakes, lambda ctx: "mended")
    drain()
    assert {handle.result(0) for handle in handles} == {"mended"}
    assert (sorted(charges), refunds) == (sorted(mistakes), [])


def test_a_step_that_hides_a_mistake_is_stored_and_blocks_all_the_same(app, drain):
    @app.task
    def workflow(ctx):
        return ctx.step("a", hiding, lambda ctx: Retry(delay=7), ctx)

    handle = app.invoke(workflow)
    drain()

    execution = app.get_execution(handle)
    assert ([step.result for step in execution.steps], execution.status) == (["expired"], "pending")
    assert 'in step "a"' in execution.blocked_reason


def test_a_step_with_a_mistake_is_not_called_again_every_minute(app):
    calls = []

    @app.task
    def workflow(ctx):
        ctx.step("first", int)
        ctx.step("charge", lambda: calls.append(1) or app.invoke("other", queue=7))

    handle = app.invoke(workflow)
    drain_with(app, skip_ahead="1h")

    assert (calls, "must be a string" in app.get_execution(handle).blocked_reason) == ([1], True)


def test_a_mistake_never_fails_a_compensation(app, drain):
    refund = app.task(lambda ctx, charge: ctx.sleep("a", 5), name="refund")

    @app.task
    def workflow(ctx):
        ctx.step("charge", int, compensate=refund)
        raise PermanentError

    app.invoke(workflow)
    drain()

    [compensation] = app.list_executions(task=refund)
    assert (compensation.status, "needs a unit" in compensation.blocked_reason) == ("pending", True)


def test_a_mistake_in_a_batch_reaches_every_member(app, drain):
    @app.batch_task(size=2)
    def send(ctx, addresses):
        hiding(lambda ctx: ctx.sleep("nap", 5), ctx)

    handles = app.invoke_many(send, ["a", "b"])
    drain()

    assert ["needs a unit" in app.get_execution(each).error for each in handles] == [True, True]


def test_a_bare_number_holds_a_wait_in_flight_until_it_has_a_unit(app, drain, clock):
    length = "5s"

    @app.task
    def workflow(ctx):
        ctx.sleep("nap", length)
        return ctx.wait_for_event("paid", "paid", timeout=length)

    handle = app.invoke(workflow)
    drain()
    clock.advance("5s")
    drain()
    length = 5000
    app.emit("paid", 7)
    drain()
    held = app.get_execution(handle)
    assert (held.status, held.attempts) == ("pending", 0)
    assert "timeout=5000" in held.blocked_reason

    length = "5s"
    drain()

    assert handle.result(0) == 7


def test_a_bare_number_is_refused_outside_a_handler(app):
    with pytest.raises(ValueError, match='"30s" for seconds, or "30ms"'):
        app.invoke("other").result(timeout=30)


def test_a_sleep_for_the_time_left_replays_once_that_is_negative(app, drain, clock):
    due = clock.now() + timedelta(hours=1)
    handle = app.invoke(app.task(lambda ctx: ctx.sleep("nap", due - clock.now()), name="remind"))
    drain()
    clock.advance("2h")
    drain()

    assert app.get_execution(handle).status == "completed"


def test_a_wait_for_the_time_left_times_out_once_that_is_negative(app, drain, clock):
    due = clock.now() + timedelta(hours=1)

    @app.task
    def remind(ctx):
        ctx.wait_for_event("paid", "paid", timeout=due - clock.now())

    handle = app.invoke(remind)
    drain()
    clock.advance("2h")
    drain()

    assert app.get_execution(handle).error_type == "durable.errors.WaitTimeout"
