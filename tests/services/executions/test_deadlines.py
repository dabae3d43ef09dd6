"""A deadline stops new work, and leaves alone what has been done."""

import pytest

from durable import ExecutionFailed
from durable.services.executions.deadlines import fail_overdue, overdue
from tests.support.barriers import PATIENCE, eventually

pytestmark = pytest.mark.both_drivers(slow=True)


@pytest.fixture
def be_late(engine, clock):
    def be_late():
        clock.advance("2h")
        with engine.begin() as conn:  # as any worker's chore may, at any moment
            fail_overdue(conn, overdue(conn, ()))

    return be_late


@pytest.mark.parametrize("in_a_step", [False, True])
def test_a_handler_that_returns_late_completes(app, drain, be_late, in_a_step):
    @app.task
    def pay(ctx):
        ctx.step("charge", be_late, compensate="refund") if in_a_step else be_late()
        return "paid"

    handle = app.invoke(pay, deadline="1h")
    drain()
    assert (handle.result(0), app.list_executions(parent=handle)) == ("paid", [])


@pytest.mark.parametrize(
    "more",
    [
        lambda ctx: ctx.step("more", pytest.fail),
        lambda ctx: ctx.transaction("more", pytest.fail),
        lambda ctx: ctx.parallel("more", [pytest.fail]),
        lambda ctx: ctx.invoke("more", "other"),
        lambda ctx: ctx.invoke_and_wait("more", "other"),
        lambda ctx: ctx.map("more", "other", [None], concurrency=1),
        lambda ctx: ctx.emit("more", "go"),
        lambda ctx: ctx.sleep("more", "1s"),
        lambda ctx: ctx.wait_for_event("more", "never"),
        lambda ctx: ctx.checkpoint(),
        lambda ctx: ctx.continue_as_new(),
        lambda ctx: 1 / 0,
    ],
)
def test_one_that_has_more_to_do_fails(app, drain, be_late, more):
    app.task(lambda ctx: None, name="other", on_event="go")
    handle = app.invoke(app.task(lambda ctx: be_late() or more(ctx), name="job"), deadline="1h")
    drain()

    assert app.get_execution(handle).error.startswith("DeadlineExceeded")
    assert app.list_executions(task="other") == []


@pytest.mark.parametrize("size", [None, 10])
def test_what_was_claimed_in_time_does_not_start_late(app, drain, clock, size):
    ran = []

    def work(ctx, payloads):
        ran.extend(payloads if size else [payloads])
        if len(ran) == 10:
            clock.advance("2h")

    task = app.batch_task(size=size, wait=0)(work) if size else app.task(work)
    app.invoke_many(task, range(50), deadline="1h")
    drain(concurrency=1)

    assert len(ran) == len(app.list_executions(status="completed")) == 10
    assert len(app.list_executions(status="failed")) == 40


@pytest.mark.parametrize(
    "watch",
    [lambda ctx: ctx.cancel_event.wait(PATIENCE), lambda ctx: eventually(lambda: ctx.cancelled)],
    ids=["the event", "the flag"],
)
def test_a_step_that_watches_hears_of_it_and_does_not_pass_for_complete(
    app, start_worker, clock, watch
):
    @app.task
    def export(ctx):
        ctx.step("pages", lambda: clock.advance("2h") or watch(ctx))

    handle = app.invoke(export, deadline="1h")
    start_worker()
    with pytest.raises(ExecutionFailed, match="DeadlineExceeded"):
        handle.result(f"{PATIENCE / 2}s")
