"""`ctx.invoke` and `ctx.emit` commit while the handler goes on, and nothing may overtake them."""

import threading
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass

import pytest
import sqlalchemy as sa

from durable import PermanentError, Worker
from durable.models import Event, Execution
from durable.runtime.promise import Promise
from durable.runtime.worker import writer
from tests.support.barriers import PATIENCE, Gate, eventually


def count(engine, model, *conditions):
    with engine.connect() as conn:
        return conn.scalar(sa.select(sa.func.count()).select_from(model).where(*conditions))


@contextmanager
def held_up(app, engine, call, then):
    """Entered once the handler has got past `call`, which its locked row keeps from committing."""
    before, after = Gate(), Gate()
    after.open()

    @app.task
    def workflow(ctx):
        before.pass_through()
        made = call(ctx)
        after.pass_through()
        return then(ctx, made)

    handle = app.invoke(workflow)
    with Worker(app):
        with engine.begin() as conn:
            before.await_arrival()
            conn.execute(sa.select(Execution.id).filter_by(id=handle.id).with_for_update())
            before.open()
            after.await_arrival()
            yield handle, conn
        eventually(lambda: app.get_execution(handle).status not in ("running", "pending"))


def emit(ctx):
    return ctx.emit("tell", "shipped", 1)


def test_whatever_the_handler_does_next_sees_the_event(app, engine):
    def then(ctx, _):
        return ctx.step("look", count, engine, Event)

    with held_up(app, engine, emit, then) as (handle, _):
        assert count(engine, Event) == 0

    assert handle.result(0) == 1


def test_an_event_sent_through_the_app_comes_after_it(app, engine):
    with held_up(app, engine, emit, lambda ctx, _: app.emit("shipped", 2, dedupe_key="second")):
        pass

    with engine.connect() as conn:
        assert conn.scalars(sa.select(Event.payload).order_by(Event.emitted_at)).all() == [1, 2]


def test_a_child_exists_once_its_id_is_known(app, engine):
    def then(ctx, child):
        return count(engine, Execution, Execution.id == child.id)

    with held_up(app, engine, lambda ctx: ctx.invoke("start", "ship"), then) as (handle, _):
        assert count(engine, Execution) == 1

    assert handle.result(0) == 1


def fail(ctx, _):
    raise PermanentError("no")


ENDINGS = {
    "completed": lambda ctx, _: None,
    "failed": fail,
    "waiting": lambda ctx, _: ctx.wait_for_event("reply", "answered"),
}


@pytest.mark.parametrize("status", ENDINGS)
def test_the_run_is_settled_after_it_and_needs_no_replay(app, engine, status):
    with held_up(app, engine, emit, ENDINGS[status]) as (handle, _):
        pass

    execution = app.get_execution(handle)
    assert (execution.status, execution.runs, count(engine, Event)) == (status, 1, 1)


def test_a_cancel_that_commits_first_stops_it_and_the_next_step(app, engine):
    called = []

    def then(ctx, _):
        ctx.step("charge", called.append, 1)

    with held_up(app, engine, emit, then) as (handle, conn):
        app.cancel(handle, session=conn)

    assert (app.get_execution(handle).status, count(engine, Event), called) == ("cancelled", 0, [])


SHOWS = {
    "stream_length": lambda ctx, event: ctx.publish(event),
    "progress": lambda ctx, event: ctx.set_progress(event),
}


@pytest.mark.parametrize("column", SHOWS)
def test_nothing_is_shown_of_an_event_that_a_cancel_has_refused(app, engine, column):
    with held_up(app, engine, emit, SHOWS[column]) as (handle, conn):
        app.cancel(handle, session=conn)

    assert count(engine, Event) == 0
    assert not getattr(app.get_execution(handle), column)


def test_a_call_on_the_app_does_not_follow_one_that_a_cancel_has_refused(app, engine):
    def then(ctx, _):
        app.emit("billed", dedupe_key="once")

    with held_up(app, engine, emit, then) as (handle, conn):
        app.cancel(handle, session=conn)

    assert (app.get_execution(handle).status, count(engine, Event)) == ("cancelled", 0)


def test_a_child_that_a_cancel_has_refused_gives_out_no_id(app, engine):
    ids = []

    def then(ctx, child):
        ids.append(child.id)

    with held_up(app, engine, lambda ctx: ctx.invoke("start", "ship"), then) as (handle, conn):
        app.cancel(handle, session=conn)

    assert (app.get_execution(handle).status, ids) == ("cancelled", [])


def test_another_thread_that_waits_for_one_write_does_not_forget_the_next(app, drain, monkeypatch):
    late, result = Gate(), Promise.result

    def slowly(promise):
        if threading.current_thread().name == "helper":
            late.pass_through()
        return result(promise)

    @app.task
    def workflow(ctx):
        ctx.emit("first", "shipped")
        args = (app.get_execution, ctx.execution_id)
        helper = threading.Thread(target=copy_context().run, args=args, name="helper")
        helper.start()
        late.await_arrival()
        ctx.emit("second", "shipped")
        late.open()
        helper.join()
        return ctx._run.behind is not None

    monkeypatch.setattr(Promise, "result", slowly)
    handle = app.invoke(workflow)
    drain()

    assert handle.result(0)


@dataclass
class Paid:
    currency: str = "EUR"


def test_a_run_that_waits_for_its_write_holds_no_connection(app, engine, drain, monkeypatch):
    resumed, waiting, result = Gate(), threading.Event(), Promise.result

    @app.task
    def workflow(ctx):
        if ctx._run.loaded_event:
            resumed.pass_through()
        return ctx.wait_for_event("w", "paid", returns=Paid).currency  # the default is stored

    @app.task
    def other(ctx):
        ctx.emit("tell", "shipped", dedupe_key="once")

    handle = app.invoke(workflow)
    drain()
    app.emit("paid", {})
    monkeypatch.setattr(writer, "LONE_WRITERS", 1)
    monkeypatch.setattr(Promise, "result", lambda promise: waiting.set() or result(promise))
    with Worker(app):
        with engine.begin() as conn:
            resumed.await_arrival()
            conn.execute(sa.select(Execution.id).filter_by(id=handle.id).with_for_update())
            resumed.open()
            assert waiting.wait(PATIENCE)
            app.invoke(other).result("5s")
        assert handle.result("5s") == "EUR"
