"""An event sent `to=` an execution reaches it, or its sender is told that it cannot."""

from uuid import uuid4

import pytest
import sqlalchemy as sa

from durable import ExecutionEnded, ExecutionNotFound
from durable.models import Event, Execution


@pytest.fixture
def waiter(app):
    return app.task(lambda ctx: ctx.wait_for_event("w", "paid"), name="waiter")


def test_a_recipient_that_can_never_read_is_refused_but_a_repeat_is_not(app, engine, drain, waiter):
    done, superseded = app.invoke(waiter), app.invoke(waiter, dedupe_key="k")
    first = app.emit("paid", to=done, dedupe_key="webhook")
    drain()
    app.invoke(waiter, dedupe_key="k", supersede=True)

    with engine.begin() as conn:
        for key in (None, "another"):
            with pytest.raises(ExecutionNotFound):
                app.emit("paid", to=uuid4(), dedupe_key=key, session=conn)
            for ended in (done, superseded):
                with pytest.raises(ExecutionEnded):
                    app.emit("paid", to=ended, dedupe_key=key, session=conn)
        assert app.emit("paid", to=done, dedupe_key="webhook", session=conn) == first
        assert conn.scalars(sa.select(Event.id)).all() == [first]


def test_a_cancelled_recipient_reads_its_event_when_it_is_retried(app, drain, waiter):
    handle = app.invoke(waiter)
    app.cancel(handle)
    app.emit("paid", 7, to=handle)
    app.retry(handle)
    drain()

    assert handle.result(0) == 7


def test_a_caller_sees_what_it_has_just_invoked_and_locks_no_recipient(app, engine, drain, waiter):
    older = app.invoke(waiter)
    with engine.begin() as conn, engine.connect() as rival:
        newer = app.invoke(waiter, session=conn)
        for handle in (older, newer):
            app.emit("paid", 7, to=handle, session=conn)
        free = sa.select(Execution.id).with_for_update(skip_locked=True)
        assert rival.scalars(free).all() == [older.id]
    drain()

    assert (older.result(0), newer.result(0)) == (7, 7)


def test_a_handler_may_emit_to_one_that_is_gone(app, drain):
    handle = app.invoke(app.task(lambda ctx: ctx.emit("e", "paid", to=uuid4()), name="teller"))
    drain()

    assert app.get_execution(handle).status == "completed"


def test_a_dedupe_key_counts_for_each_recipient(app, drain, waiter):
    recipients = [*app.invoke_many(waiter, [None, None]), None]
    ids = [app.emit("paid", n, to=to, dedupe_key="k") for n, to in enumerate(recipients)]
    drain()

    assert [handle.result(0) for handle in recipients[:2]] == [0, 1]
    assert [app.emit("paid", to=to, dedupe_key="k") for to in recipients] == ids
    assert len(set(ids)) == 3
