"""`Retry(on=)` picks the errors that are retried, and `Snooze` asks for a try that is free."""

import logging

import pytest

from durable import (
    Call,
    ConfigurationError,
    ExecutionFailed,
    Retry,
    RetryAfter,
    Snooze,
    StepFailed,
)
from durable.testing import drain as skip

pytestmark = pytest.mark.both_drivers(slow=True)

ONCE = Retry(attempts=1)


def raising(*errors):
    """A function that raises each in turn, and then returns how often it was called."""
    calls = []

    def fn(*_):
        calls.append(1)
        if len(calls) <= len(errors):
            raise errors[len(calls) - 1]
        return len(calls)

    return fn, calls


PLACES = {
    "handler": lambda ctx, fn: fn(),
    "step": lambda ctx, fn: ctx.step("poll", fn),
    "transaction": lambda ctx, fn: ctx.transaction("poll", fn),
    "branch": lambda ctx, fn: ctx.parallel("poll", [Call(fn)])[0],
}


@pytest.fixture(params=PLACES)
def invoke_with(request, app):
    def invoke(fn, retry):
        task = app.task(lambda ctx: PLACES[request.param](ctx, fn), name="job", retry=retry)
        return app.invoke(task)

    return invoke


def test_a_snooze_spends_no_attempt_and_is_no_failure(app, invoke_with, clock, drain, caplog):
    fn, calls = raising(*[Snooze("1h")] * 3)
    handle = invoke_with(fn, Retry(attempts=1, on=KeyError, unless=Exception))
    drain()
    clock.advance("59m")
    drain()

    assert len(calls) == 1
    assert " is snoozing " in app.explain(handle)
    assert app.get_execution(handle).attempts == 0
    skip(app, skip_ahead=True)
    assert handle.result(0) == 4
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []


def test_a_snooze_gives_back_no_attempt(app, invoke_with):
    fn, calls = raising(KeyError(), Snooze("1m"), KeyError(), KeyError())
    handle = invoke_with(fn, Retry(attempts=2))
    skip(app, skip_ahead=True)

    assert (app.get_execution(handle).status, len(calls)) == ("failed", 3)


@pytest.mark.parametrize(
    ("error", "tries"),
    [
        (ConnectionResetError(), 2),
        (RetryAfter("1s"), 2),
        (ExceptionGroup("all listed", [ConnectionError(), ConnectionError()]), 2),
        (KeyError(), 1),
        (ExceptionGroup("one is not", [ConnectionError(), KeyError()]), 1),
    ],
    ids=str,
)
def test_only_the_listed_errors_are_retried(app, error, tries):
    retry, (in_step, steps), (in_body, runs) = (
        Retry(on=[ConnectionError]),
        raising(error),
        raising(error),
    )
    app.invoke(app.task(lambda ctx: ctx.step("s", in_step, retry=retry), name="a"))
    app.invoke(app.task(lambda ctx: in_body(), name="b", retry=retry))
    skip(app, skip_ahead=True)

    assert (len(steps), len(runs)) == (tries, tries)


@pytest.mark.parametrize("on", [(), ["KeyError"], KeyError(), KeyboardInterrupt])
def test_a_mistake_in_on_is_refused(on):
    with pytest.raises(ConfigurationError, match="on="):
        Retry(on=on)


def test_an_error_that_is_not_listed_leaves_its_step_in_doubt(app):
    refund = app.task(lambda ctx, paid: None, name="refund")

    @app.task(retry=Retry(on=ConnectionError))
    def order(ctx):
        with pytest.raises(StepFailed):
            ctx.step("charge", raising(TimeoutError())[0], compensate=refund)

    handle = app.invoke(order)
    skip(app)

    assert handle.result(0) is None
    assert len(app.list_executions(owed=True)) == 1


def test_a_step_that_is_cancelled_in_its_snooze_has_had_no_effect(app, drain):
    refund = app.task(lambda ctx, paid: None, name="refund")
    fn, calls = raising(Snooze("1h"))
    handle = app.invoke(app.task(lambda ctx: ctx.step("pay", fn, compensate=refund), name="job"))
    drain()
    app.cancel(handle)
    drain()

    assert (app.get_execution(handle).status, len(calls)) == ("cancelled", 1)
    assert app.list_executions(task=refund) == []


def test_a_deadline_ends_an_endless_snooze(app):
    fn, calls = raising(*[Snooze("1h")] * 99)
    handle = app.invoke(app.task(lambda ctx: fn(), name="job"), deadline="150m")
    skip(app, skip_ahead=True)

    assert len(calls) == 3
    with pytest.raises(ExecutionFailed, match="DeadlineExceeded"):
        handle.result(0)


def test_what_a_handler_publishes_after_a_snooze_is_shown(app):
    @app.task(retry=ONCE)
    def job(ctx):
        ctx.publish("waiting" if ctx.run_number < 3 else "ready")
        if ctx.run_number < 3:
            raise Snooze("1m")

    handle = app.invoke(job)
    skip(app, skip_ahead=True)

    assert [item.value for item in app.stream(handle)] == ["waiting", "ready"]


def test_a_child_that_is_started_after_a_snooze_has_keys_that_name_the_work(app):
    child = app.task(lambda ctx: None, name="child")
    fn, _ = raising(Snooze("1m"))
    app.invoke(app.task(lambda ctx: [fn(), ctx.invoke("c", child).created], name="job"))
    skip(app, skip_ahead=True)

    assert app.list_executions(task=child)[0].key_seed is not None


def test_a_step_that_has_snoozed_hides_no_later_divergence(app, clock, drain):
    fn, _ = raising(Snooze("1m"))
    names = ["charge"]

    @app.task
    def job(ctx):
        ctx.step("poll", fn)
        ctx.step(names[0], int)
        ctx.sleep("nap", "1h")

    handle = app.invoke(job)
    for pause in ("1m", "1h"):
        drain()
        clock.advance(pause)
    names[0] = "pay"
    drain()

    assert 'a new step "pay"' in app.get_execution(handle).blocked_reason


def test_one_member_of_a_batch_may_snooze(app):
    seen = []

    @app.batch_task(wait="0s", retry=ONCE)
    def index(ctx, numbers):
        seen.append(numbers)
        return [Snooze("1m") if n == 2 and len(seen) == 1 else n for n in numbers]

    handles = app.invoke_many(index, [1, 2])
    skip(app, skip_ahead=True)

    assert ([each.result(0) for each in handles], seen) == ([1, 2], [[1, 2], [2]])
