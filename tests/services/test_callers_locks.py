"""A caller's open transaction holds locks that we cannot release."""

import threading

import pytest
import sqlalchemy as sa

from durable import ExecutionBusy
from durable.sql.contention import PATIENCE
from tests.support.barriers import backend_pid, blocked_by, eventually
from tests.support.shop import Order


@pytest.mark.parametrize("then", ["steps", "sleeps", "waits", "returns"])
def test_an_uncommitted_cancel_holds_up_only_its_execution(app, engine, start_worker, gate, then):
    @app.task
    def workflow(ctx, then):
        gate.pass_through()
        if then == "steps":
            ctx.step("a", int)
        elif then == "sleeps":
            ctx.sleep("nap", "1d")
        elif then == "waits":
            ctx.wait_for_event("w", "silent")

    held, *others = app.invoke_many(workflow, [then, "steps", "sleeps", "waits", "returns"])
    worker = start_worker()
    gate.await_arrival(5)
    with engine.begin() as request:
        assert app.cancel(held, session=request)
        gate.open()
        expected = ["completed", "waiting", "waiting", "completed"]
        eventually(lambda: [app.get_execution(other).status for other in others] == expected)
        assert blocked_by(engine, backend_pid(request)) == []
    worker.drain()

    assert app.get_execution(held).status == "cancelled"


def set_state(conn, state):
    conn.execute(sa.update(Order).values(state=state))


@pytest.mark.parametrize("first", ["the cancel", "the request's update", "the step's update"])
def test_a_request_cancels_and_updates_what_a_transactional_step_updates(
    app, engine, start_worker, orders, gate, threads, first
):
    step_pid, has_updated = [], threading.Event()

    def ship(session):
        step_pid.append(backend_pid(session))
        if first != "the step's update":
            gate.pass_through()
        set_state(session, "shipped")
        has_updated.set()
        gate.pass_through()

    with engine.begin() as conn:
        conn.execute(sa.insert(Order).values(id=1, state="new"))
    handle = app.invoke(app.task(lambda ctx: ctx.transaction("ship", ship), name="workflow"))
    worker = start_worker()
    gate.await_arrival()

    with engine.begin() as request:
        if first == "the request's update":
            set_state(request, "cancelled")
            gate.open()
            eventually(lambda: step_pid[0] in blocked_by(engine, backend_pid(request)))
            assert app.cancel(handle, session=request)
        elif first == "the cancel":
            assert app.cancel(handle, session=request)
            gate.open()
            assert has_updated.wait(30)
            set_state(request, "cancelled")
        else:
            assert app.cancel(handle, session=request)
            updating = threads.submit(set_state, request, "cancelled")
            eventually(lambda: blocked_by(engine, step_pid[0]))
            gate.open()
            updating.result(30)
    worker.drain()

    execution = app.get_execution(handle)
    assert (execution.status, execution.attempts) == ("cancelled", 0)
    # The step's write stands exactly if the step was recorded.
    assert orders() == {1: "shipped" if execution.steps else "cancelled"}
    assert bool(execution.steps) == (first == "the request's update")


def test_a_transactional_step_whose_row_was_busy_reruns_at_no_cost(
    app, engine, start_worker, orders, gate
):
    calls = []

    def reserve(session):
        calls.append(backend_pid(session))
        session.add(Order(id=1))
        session.flush()
        gate.pass_through()

    handle = app.invoke(app.task(lambda ctx: ctx.transaction("a", reserve), name="workflow"))
    start_worker()
    gate.await_arrival()
    with engine.connect() as request:
        app.cancel(handle, session=request)
        gate.open()
        request.execute(sa.insert(Order).values(id=1, state="rolled back"))
    handle.result("30s")

    assert (len(calls), orders(), app.get_execution(handle).runs) == (2, {1: "new"}, 1)


def test_two_requests_that_cancel_in_opposite_orders_do_not_deadlock(app, engine, threads):
    a, b = app.invoke_many("anything", [None, None])
    both_hold_one = threading.Barrier(2, timeout=30)

    def request(first, second, patience):
        with engine.connect() as conn:
            conn.execution_options(**{PATIENCE: patience})
            app.cancel(first, session=conn)
            both_hold_one.wait()
            app.cancel(second, session=conn)
            conn.commit()

    impatient, patient = threads.submit(request, a, b, 0.1), threads.submit(request, b, a, 30)

    assert isinstance(impatient.exception(30), ExecutionBusy)
    assert "If you have a transaction open" in str(impatient.exception())
    assert patient.exception(30) is None
    assert [app.get_execution(each).status for each in (a, b)] == ["cancelled"] * 2


def test_our_calls_leave_the_callers_settings_as_they_were(app, engine):
    settings = sa.text("SELECT name, setting FROM pg_settings")
    with engine.begin() as conn:
        before = conn.execute(settings).all()
        app.cancel(app.invoke("anything", dedupe_key="k", session=conn), session=conn)
        app.emit("paid", dedupe_key="k", session=conn)

        assert conn.execute(settings).all() == before
