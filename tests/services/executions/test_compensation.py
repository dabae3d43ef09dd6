"""Compensations undo the steps of an execution that did not complete."""

import pytest

from durable import PermanentError, Retry

pytestmark = pytest.mark.both_drivers


@pytest.fixture
def undone():
    return []


@pytest.fixture
def undo(app, undone):
    @app.task(queue="undoing")
    def undo(ctx, what):
        ctx.step("begin", undone.append, what)
        if what == ("stubborn",):
            raise PermanentError("cannot be undone")
        if what == ("slow",):
            ctx.sleep("nap", "1h")

    return undo


def test_a_failure_undoes_finished_steps_last_first_and_one_at_a_time(
    app, drain, clock, undo, undone
):
    @app.task
    def saga(ctx):
        ctx.transaction("a", lambda session: ("first",), compensate=undo)
        ctx.step("b", lambda: ("stubborn",), compensate="undo")
        ctx.step("c", lambda: ("slow",), compensate=undo)
        ctx.step("d", lambda: 1 / 0, compensate=undo, retry=Retry(attempts=1))

    handle = app.invoke(saga)
    drain()
    assert undone == [("slow",)]
    clock.advance("1h")
    drain()

    assert undone == [("slow",), ("stubborn",), ("first",)]
    failed = app.list_executions(parent=handle, status="failed")
    assert {(each.role, each.origin["compensates"]) for each in failed} == {
        ("compensation", "b"),
        ("compensation", "d"),  # it raised, and so may have had its effect
    }


def test_a_completed_execution_is_not_undone(app, drain, undo, undone):
    handle = app.invoke(app.task(lambda ctx: ctx.step("a", int, compensate=undo), name="saga"))
    drain()

    assert (handle.result(0), undone) == (0, [])


def test_a_tree_cancelled_while_suspended_is_undone_and_nothing_stops_that(
    app, drain, undo, undone
):
    @app.task(remove_on_fail=0)
    def saga(ctx, depth):
        ctx.step("a", int, depth, compensate=undo)
        ctx.invoke_and_wait("child", saga, depth - 1) if depth else ctx.sleep("nap", "1d")

    handle = app.invoke(saga, 2)
    drain()
    assert app.cancel(handle)
    drain(queues="default")
    assert not app.cancel(handle)
    app.drop_queue("undoing", force=True)
    drain()

    assert (sorted(undone), app.list_executions(task=saga)) == ([0, 1, 2], [])


def test_a_step_under_way_at_the_cancel_is_undone_after_the_handler_stops(
    app, start_worker, gate, undo, undone
):
    @app.task
    def saga(ctx):
        ctx.step("a", str, "a", compensate=undo)
        ctx.step("b", lambda: gate.pass_through() or "b", compensate=undo)
        ctx.step("c", str, "c", compensate=undo)

    handle = app.invoke(saga)
    worker = start_worker()
    gate.await_arrival()
    app.cancel(handle)
    assert app.list_executions(task=undo) == []
    gate.open()
    worker.drain()

    assert undone == ["b", "a"]


def test_a_deploy_that_cannot_read_its_payload_only_puts_a_compensation_off(app, drain, undone):
    @app.task
    def saga(ctx):
        ctx.step("a", str, "charge-7", compensate="refund")
        raise PermanentError

    def bad_release(ctx, charge: int):
        pass

    app.task(bad_release, name="refund")
    app.invoke(saga)
    drain()
    del app.tasks["refund"]
    app.task(lambda ctx, charge: undone.append(charge), name="refund")
    drain()

    assert undone == ["charge-7"]


def test_dropping_a_queue_spares_the_children_of_a_compensation(app, drain, undo, undone):
    app.task(lambda ctx, what: ctx.invoke_and_wait("child", undo, what), name="refund")

    @app.task
    def saga(ctx):
        ctx.step("a", str, "charge-7", compensate="refund")
        raise PermanentError

    app.invoke(saga)
    drain(queues="default")
    app.drop_queue("undoing", force=True)
    drain()

    assert undone == ["charge-7"]
