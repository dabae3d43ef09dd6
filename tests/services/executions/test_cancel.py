"""Cancellation, and how it and failures spread to linked children."""

import threading
from uuid import UUID, uuid4

import pytest

from durable import ExecutionCancelled, ExecutionNotFound, PermanentError, WaitTimeout
from durable.runtime.replay import clearance
from durable.services.executions.fence import Verdict
from tests.support.barriers import PATIENCE, eventually

pytestmark = pytest.mark.both_drivers


def fate(app, execution):
    found = app.get_execution(execution)
    return found.status, found.error


@pytest.fixture
def sleeper(app):
    return app.task(lambda ctx: ctx.sleep("nap", "1d"), name="sleeper")


def test_cancel_is_true_only_for_the_call_that_cancelled(app, drain, sleeper, threads):
    completed = app.invoke(app.task(lambda ctx: None, name="noop"))
    asleep = app.invoke(sleeper)
    drain()

    assert sorted(threads.map(app.cancel, [asleep] * 8)) == [False] * 7 + [True]
    assert fate(app, asleep) == ("cancelled", "Cancelled by user")
    assert (app.cancel(completed), fate(app, completed)) == (False, ("completed", None))
    with pytest.raises(ExecutionNotFound):
        app.cancel(uuid4())


def test_a_cancel_rolls_back_with_the_callers_transaction(app, engine, sleeper):
    handle = app.invoke(sleeper)
    with engine.connect() as conn:
        assert app.cancel(handle, session=conn)

    assert fate(app, handle) == ("pending", None)


def test_a_cancel_reaches_open_linked_children_and_no_others(app, start_worker, sleeper, gate):
    app.task(lambda ctx: ctx.step("work", gate.pass_through), name="running")
    app.task(lambda ctx: ctx.wait_for_event("w", "silent"), name="waiting")
    app.task(lambda ctx: None, name="complete")

    @app.task
    def parent(ctx):
        for name in ("running", "sleeper", "waiting", "complete"):
            ctx.invoke(name, name, cancel_with_parent=True, meta={"is": name})
        ctx.invoke("delayed", sleeper, cancel_with_parent=True, delay="1d", meta={"is": "delayed"})
        ctx.invoke("unlinked", sleeper, meta={"is": "unlinked"})
        ctx.sleep("nap", "1d")

    handle = app.invoke(parent)
    worker = start_worker()
    gate.await_arrival()
    eventually(lambda: len(app.list_executions(status=["waiting", "completed"])) == 5)
    assert app.cancel(handle, reason="refunded")
    assert fate(app, *app.list_executions(task="running")) == ("running", "refunded")
    gate.open()
    worker.drain()

    assert {c.meta["is"]: (c.status, c.error) for c in app.list_executions(parent=handle)} == {
        **dict.fromkeys(["running", "sleeper", "waiting", "delayed"], ("cancelled", "refunded")),
        "complete": ("completed", None),
        "unlinked": ("waiting", None),
    }


@pytest.mark.parametrize(
    ("error", "expected"),
    [(None, ("waiting", None)), (PermanentError("no"), ("cancelled", "PermanentError: no"))],
)
def test_linked_children_outlive_only_a_parent_that_completes(app, drain, sleeper, error, expected):
    @app.task
    def parent(ctx):
        ctx.invoke("child", sleeper, cancel_with_parent=True)
        if error:
            raise error

    handle = app.invoke(parent)
    drain()

    assert fate(app, *app.list_executions(parent=handle)) == expected


@pytest.mark.parametrize(
    "then",
    [
        pytest.param(lambda ctx, ran: "result", id="returns"),
        pytest.param(lambda ctx, ran: 1 / 0, id="raises"),
        pytest.param(lambda ctx, ran: ctx.step("next", ran.append, 1), id="takes a step"),
        pytest.param(lambda ctx, ran: ctx.invoke("child", "sleeper"), id="starts a child"),
        pytest.param(lambda ctx, ran: ctx.invoke_and_wait("child", "sleeper"), id="awaits a child"),
        pytest.param(lambda ctx, ran: ctx.invoke("c", "sleeper", dedupe_key="k"), id="dedupes"),
        pytest.param(lambda ctx, ran: ctx.sleep("nap", "1d"), id="sleeps"),
        pytest.param(lambda ctx, ran: ctx.wait_for_event("w", "silent"), id="waits"),
    ],
)
def test_a_cancelled_handler_ends_cancelled_whatever_it_does_next(app, start_worker, gate, then):
    ran = []

    @app.task
    def workflow(ctx):
        ctx.step("last", int)
        gate.pass_through()
        return then(ctx, ran)

    handle = app.invoke(workflow)
    worker = start_worker()
    gate.await_arrival()
    assert app.cancel(handle)
    gate.open()
    worker.drain()

    assert fate(app, handle) == ("cancelled", "Cancelled by user")
    assert (ran, app.list_executions(parent=handle)) == ([], [])


def test_a_running_step_hears_of_a_cancel_and_is_still_recorded(app, start_worker):
    began = threading.Event()

    def work(ctx):
        began.set()
        return ctx.cancel_event.wait(30) and ctx.cancelled

    handle = app.invoke(app.task(lambda ctx: ctx.step("work", work, ctx), name="workflow"))
    start_worker()
    assert began.wait(30)
    app.cancel(handle)

    with pytest.raises(ExecutionCancelled):
        handle.result("30s")
    assert [step.result for step in app.get_execution(handle).steps] == [True]


def test_a_checkpoint_stops_a_long_step(app, start_worker, gate):
    def work(ctx):
        gate.pass_through()
        ctx.checkpoint()

    handle = app.invoke(app.task(lambda ctx: ctx.step("work", work, ctx), name="workflow"))
    worker = start_worker()
    gate.await_arrival()
    app.cancel(handle)
    gate.open()
    worker.drain()

    execution = app.get_execution(handle)
    assert (execution.status, execution.steps) == ("cancelled", [])


def test_a_handler_cancels_once_and_may_cancel_itself(app, drain, clock, sleeper, monkeypatch):
    monkeypatch.setattr(clearance, "_FRESH", 60)  # however quickly the next step follows
    victim, answers = app.invoke(sleeper), []

    @app.task
    def workflow(ctx):
        answers.append(ctx.cancel("other", victim, reason="outbid"))
        ctx.sleep("nap", "1m")
        ctx.cancel("self", ctx.execution_id)
        ctx.step("never", answers.append, "ran")

    handle = app.invoke(workflow)
    drain()
    clock.advance("1m")
    drain()

    assert (answers, fate(app, victim)) == ([True, True], ("cancelled", "outbid"))
    assert fate(app, handle) == ("cancelled", "Cancelled by user")


def test_a_child_timeout_cancels_the_childs_whole_tree(app, start_worker, clock, sleeper, gate):
    app.task(lambda ctx: ctx.step("work", gate.pass_through), name="running")

    @app.task
    def child(ctx):
        ctx.invoke("linked", "running", cancel_with_parent=True)
        ctx.invoke_and_wait("grandchild", sleeper)

    @app.task
    def parent(ctx):
        with pytest.raises(WaitTimeout):
            ctx.invoke_and_wait("child", child, timeout="1h")

    @app.task
    def observer(ctx, observed):
        with pytest.raises(ExecutionCancelled) as cancelled:
            ctx.wait_for_result("w", observed)
        return cancelled.value.reason

    handle = app.invoke(parent)
    start_worker()
    gate.await_arrival()
    eventually(lambda: len(app.list_executions(status="waiting")) == 3)
    tree = [app.list_executions(task=name)[0].id for name in ("child", "sleeper", "running")]
    observers = app.invoke_many(observer, tree)
    eventually(lambda: len(app.list_executions(status="waiting")) == 6)
    clock.advance("1h")
    handle.result("30s")

    reason = "Cancelled: parent timed out"
    assert [fate(app, each) for each in tree] == [("cancelled", reason)] * 2 + [("running", reason)]
    gate.open()
    assert [each.result("30s") for each in observers] == [reason] * 3


def test_a_child_found_by_its_key_is_awaited_but_not_linked(app, drain, clock, sleeper):
    shared = app.invoke(sleeper, dedupe_key="k")

    @app.task
    def parent(ctx):
        ctx.invoke_and_wait("child", sleeper, dedupe_key="k", timeout="1h")

    cancelled, timed_out = app.invoke_many(parent, [None, None])
    drain()
    app.cancel(cancelled)
    clock.advance("1h")
    drain()

    assert (fate(app, timed_out)[0], fate(app, shared)[0]) == ("failed", "waiting")


@pytest.mark.parametrize("parent_first", [True, False])
def test_one_batch_fails_a_parent_and_settles_its_children(app, puppeteer, parent_first):
    parent = puppeteer.running()
    sleeps, retries, suspends = (parent.running_child() for _ in range(3))
    completes, completes_with_a_child = parent.running_child(), parent.running_child()
    grandchild = completes_with_a_child.running_child()
    suspends.prepare_to_suspend("silent")
    batch = [parent.failure(), sleeps.nap(), retries.backoff(), suspends.suspension()]
    batch += [completes.completion(), completes_with_a_child.completion()]

    assert puppeteer.settle(*batch[:: 1 if parent_first else -1]) == [Verdict.OK] * 6
    assert [fate(app, c) for c in (sleeps, retries, suspends)] == [("cancelled", "boom")] * 3
    assert [fate(app, c) for c in (completes, completes_with_a_child)] == [("completed", None)] * 2
    assert (fate(app, parent), fate(app, grandchild)) == (("failed", "boom"), ("running", None))


def test_cancelling_an_unknown_execution_raises_in_a_handler_too(app, drain):
    @app.task
    def workflow(ctx):
        with pytest.raises(ExecutionNotFound):
            ctx.cancel("stop", UUID(int=7))
        return "raised"

    handle = app.invoke(workflow)
    drain()

    assert handle.result(0) == "raised"


def test_a_batch_hears_once_all_its_members_are_cancelled(app, start_worker, gate):
    heard = []

    @app.batch_task(size=2, wait="1h")
    def send(ctx, addresses):
        for member in ctx.members:
            heard.append(ctx.cancel_event.is_set())
            app.cancel(member.execution_id)
            member.cancel_event.wait(PATIENCE)
        heard.append(ctx.cancel_event.wait(PATIENCE))
        gate.pass_through()

    app.invoke_many(send, ["a", "b"])
    start_worker()
    gate.await_arrival()
    gate.open()

    assert heard == [False, False, True]
