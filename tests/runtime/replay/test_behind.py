"""`ctx.invoke` and `ctx.emit` commit while the handler goes on, and nothing may overtake them."""

from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from durable import PermanentError, Worker
from durable.models import Event, Execution
from tests.support.barriers import Gate, eventually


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
