"""Declaring tasks and invoking them, alone or in the caller's transaction."""

from datetime import datetime, timedelta
from uuid import uuid4

import pytest
from sqlalchemy.orm import Session

from durable import (
    ConfigurationError,
    Context,
    Durable,
    ExecutionNotFound,
    InvalidValue,
    Invocation,
    services,
)
from tests.support.shop import Order


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(app, ran):
    @app.task
    def note(ctx, number: int) -> int:
        ran.append(number)
        return number

    return note


@pytest.mark.parametrize(
    "options", [{}, {"dedupe_key": "k"}, {"throttle": "1m", "dedupe_key": "k"}]
)
def test_an_invoke_commits_or_rolls_back_with_the_order(app, engine, orders, note, options):
    def place(session, number):
        session.add(Order(id=number))
        session.flush()
        app.invoke(note, number, session=session, **options)

    with Session(engine) as session:
        place(session, 1)
        session.rollback()
        with session.begin_nested() as savepoint:
            place(session, 2)
            savepoint.rollback()
        place(session, 3)
        assert app.list_executions() == []
        session.commit()

    assert (orders(), [e.payload for e in app.list_executions()]) == ({3: "new"}, [3])


@pytest.mark.parametrize(
    ("task", "payload", "options", "message"),
    [
        ("note", "seven", {}, "not a valid int"),
        ("elsewhere", {"order": Order(id=1)}, {}, r"\['order'\] is a Order.*its id"),
        ("x" * 256, 1, {}, "256 characters"),
        (print, 1, {}, "@app.task"),
        ("note", 1, {"dedupe_key": 7}, r"str\(\.\.\.\)"),
        ("note", 1, {"queue": "nul\x00"}, "NUL"),
        ("note", 1, {"priority": 2**31}, "whole number"),
        ("note", 1, {"delay": 5}, "needs a unit"),
        ("note", 1, {"run_at": datetime(2030, 1, 1)}, "time zone"),
        ("note", 1, {"meta": {"id": uuid4()}}, "plain JSON"),
        ("note", 1, {"meta": {"id": "\x00"}}, "NUL"),
        ("note", 1, {"supersede": True}, "dedupe_key"),
        ("note", 1, {"delay": "1s", "debounce": "1s"}, "contradict"),
        ("note", 1, {"prio": 1}, "priority"),
    ],
)
def test_a_bad_invoke_raises_and_leaves_the_transaction_usable(
    app, engine, orders, note, task, payload, options, message
):
    with Session(engine) as session:
        session.add(Order(id=1))
        session.flush()
        with pytest.raises(ValueError, match=message):
            app.invoke(task, payload, session=session, **options)
        session.commit()

    assert (orders(), app.list_executions()) == ({1: "new"}, [])


def test_one_bad_payload_refuses_the_whole_bulk(app, note):
    with pytest.raises(InvalidValue):
        app.invoke_many(note, [1, "two", 3])
    assert (app.list_executions(), app.invoke_many(note, [])) == ([], [])


def test_a_bulk_of_several_statements_returns_its_handles_in_order(app, note):
    handles = app.invoke_many(note, iter(range(5001)))

    assert [app.get_execution(handles[n]).payload for n in (0, 4999, 5000)] == [0, 4999, 5000]


def test_a_larger_priority_runs_first_and_then_the_oldest(app, drain, note, ran):
    app.invoke_many(note, [Invocation(4, priority=-1), 2, 3, Invocation(1, priority=5)])
    drain(concurrency=1)

    assert ran == [1, 2, 3, 4]


def test_a_delayed_execution_waits_for_its_time(app, drain, clock, note, ran):
    app.invoke(note, 1, delay="1h")
    app.invoke(note, 2, run_at=clock.now() + timedelta(hours=2))
    for expected in ([], [1], [1, 2]):
        drain()
        assert ran == expected
        clock.advance("1h")


def test_a_worker_takes_only_its_queues(app, drain, note, ran):
    app.invoke_many(note, [1, Invocation(2, queue="mail")])
    drain(queues=["mail"])

    assert ran == [2]


def test_a_script_invokes_by_name_before_or_after_the_task_is_registered(app, engine, drain):
    app.task(lambda ctx, text: (text, ctx.meta), name="send", queue="mail")
    for text in ("before", "after"):
        with Session(engine) as session, session.begin():
            invoked = services.invoke(session, "send", text, meta={"tenant": 1})
        drain()

        assert app.wait_for_result(str(invoked.id), timeout=0) == (text, {"tenant": 1})
        assert app.get_execution(invoked.id).queue == "mail"


def test_a_wrong_payload_from_a_caller_without_the_code_fails_for_good(app, engine, drain, note):
    with engine.begin() as conn:
        invoked = services.invoke(conn, "note", "seven")
    drain()

    execution = app.get_execution(invoked)
    assert (execution.status, execution.payload) == ("failed", "seven")
    assert "not a valid int" in execution.error


def test_an_execution_is_found_by_any_spelling_of_its_id(app, note):
    handle = app.invoke(note, 1)
    for spelling in (handle, handle.id, f" {str(handle.id).upper()}\n", handle.id.hex):
        assert app.get_execution(spelling).id == handle.id
    with pytest.raises(ExecutionNotFound):
        app.get_execution(uuid4())
    with pytest.raises(InvalidValue, match="a Handle, a UUID"):
        app.get_execution("order 7")


def context_last(n: int, ctx: Context):
    pass


async def asynchronous(ctx):
    yield


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (asynchronous, "generator"),
        (lambda ctx: (yield), "generator"),
        (lambda ctx, *args: None, r"takes \*args"),
        (lambda a, **kwargs: None, r"takes \*\*kwargs"),
        (context_last, "its context first"),
    ],
)
def test_a_handler_of_the_wrong_shape_is_refused(handler, message):
    with pytest.raises(ConfigurationError, match=message):
        Durable().task(handler)


def test_a_second_task_of_one_name_is_refused(app, note):
    with pytest.raises(ConfigurationError, match="already a task"):
        app.task(lambda ctx: None, name="note")
