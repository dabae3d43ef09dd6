"""What each call costs in round trips, which is most of its time across a network."""

import threading
from collections import Counter
from functools import partial
from itertools import count

import psycopg
import pytest
import sqlalchemy as sa
from psycopg.pq import TransactionStatus
from sqlalchemy.orm import Session

from durable.runtime.replay.writes import catch_up
from durable.services.runs.settle import settle_standalone

TRIES = 5
ON_A_HANDLERS_BEHALF = ("saving steps", "deciding waits", "saving output", "granting permits")
ON_A_CALLERS_BEHALF = ("watcher",)


@pytest.fixture(autouse=True)
def trips(monkeypatch):
    """Gives the round trips of a function, as the fewest in a few calls: the first may connect."""
    by_thread, wait = Counter(), psycopg.Connection.wait

    def resumed(exchange, wanted):
        try:
            while True:
                wanted = exchange.send((yield wanted))
        except StopIteration as done:
            return done.value

    def counted(raw, exchange, *args, **kwargs):
        was_idle = raw.info.transaction_status == TransactionStatus.IDLE
        try:
            wanted = next(exchange)
        except StopIteration as done:  # it sent nothing, as when autocommit is set
            return done.value
        result = wait(raw, resumed(exchange, wanted), *args, **kwargs)
        began = was_idle and raw.info.transaction_status == TransactionStatus.INTRANS
        by_thread[threading.current_thread()] += 1 + began
        return result

    def so_far():
        return sum(
            made
            for thread, made in by_thread.copy().items()
            if thread is threading.current_thread()
            or thread.name.endswith(ON_A_HANDLERS_BEHALF + ON_A_CALLERS_BEHALF)
        )

    def of(call):
        costs = []
        for _ in range(TRIES):
            before = so_far()
            call()
            costs.append(so_far() - before)
        return min(costs)

    monkeypatch.setattr(psycopg.Connection, "wait", counted)
    monkeypatch.setattr("durable.db.pool._REPLAN_EVERY", 3600)
    return of


@pytest.fixture
def key():
    numbers = count()
    return lambda: f"key-{next(numbers)}"


def test_calls_on_the_app(app, drain, trips, key):
    done = app.invoke(app.task(lambda ctx: None, name="done"))
    drain()
    target = app.invoke("ship", dedupe_key="held")
    app.emit("paid", dedupe_key="held")
    doomed = app.invoke_many("ship", [None] * TRIES)
    cancelled = doomed.copy()
    calls = {
        "invoke": lambda: app.invoke("ship"),
        "invoke_many": lambda: app.invoke_many("ship", range(100)),
        "invoke, new key": lambda: app.invoke("ship", dedupe_key=key()),
        "invoke, held key": lambda: app.invoke("ship", dedupe_key="held"),
        "emit": lambda: app.emit("paid"),
        "emit to": lambda: app.emit("paid", to=target),
        "emit, new key": lambda: app.emit("paid", dedupe_key=key()),
        "emit, held key": lambda: app.emit("paid", dedupe_key="held"),
        "invoke, throttled": lambda: app.invoke("ship", dedupe_key=key(), throttle="1m"),
        "invoke, debounced": lambda: app.invoke("ship", dedupe_key="late", debounce="1m"),
        "get_execution": lambda: app.get_execution(target),
        "list_executions": lambda: app.list_executions(),
        "result": lambda: done.result(),
        "cancel": lambda: app.cancel(doomed.pop()),
        "retry": lambda: app.retry(cancelled.pop()),
    }

    assert {name: trips(call) for name, call in calls.items()} == {
        "invoke": 1,
        "invoke_many": 1,
        "invoke, new key": 1,
        "invoke, held key": 2,
        "emit": 1,
        "emit to": 2,
        "emit, new key": 1,
        "emit, held key": 2,
        "invoke, throttled": 11,
        "invoke, debounced": 8,
        "get_execution": 5,
        "list_executions": 5,
        "result": 1,
        "cancel": 9,
        "retry": 20,
    }


def test_calls_in_a_callers_transaction(app, engine, trips, key):
    with Session(engine) as session:
        calls = {
            "invoke": lambda: app.invoke("ship", session=session),
            "invoke, new key": lambda: app.invoke("ship", dedupe_key=key(), session=session),
            "invoke, held key": lambda: app.invoke("ship", dedupe_key="key-0", session=session),
            "emit": lambda: app.emit("paid", session=session),
            "emit, new key": lambda: app.emit("paid", dedupe_key=key(), session=session),
            "emit, held key": lambda: app.emit("paid", dedupe_key=f"key-{TRIES}", session=session),
        }

        assert {name: trips(call) for name, call in calls.items()} == {
            "invoke": 1,
            "invoke, new key": 3,
            "invoke, held key": 4,
            "emit": 1,
            "emit, new key": 3,
            "emit, held key": 4,
        }


def test_a_keyed_call_leaves_the_callers_lock_timeout(app, engine):
    with engine.begin() as conn:
        conn.execute(sa.text("SET LOCAL lock_timeout = '7s'"))

        app.invoke("ship", dedupe_key="once", session=conn)
        app.emit("paid", dedupe_key="once", session=conn)

        assert conn.scalar(sa.text("SHOW lock_timeout")) == "7s"


def test_completions_that_concern_nobody_else_settle_in_one_statement(app, engine, puppeteer):
    alone, parent, awaited, subscriber, waiter = (puppeteer.running() for _ in range(5))
    parent.spawn()
    waiter.suspend_on(awaited)
    subscriber.prepare_to_suspend("paid")
    endings = [each.completion() for each in (alone, parent, awaited, subscriber)]

    with engine.begin() as conn:
        assert sorted(settle_standalone(conn, endings).left) == [2, 3]


def test_calls_on_the_context(app, drain, trips, key, monkeypatch):
    # A step that follows another within this time needs no check of its own.
    monkeypatch.setattr("durable.runtime.replay.clearance._FRESH", 60)

    @app.task
    def measure(ctx):
        for _ in range(TRIES):
            ctx.emit(key(), "paid")
        calls = {
            "step": lambda: ctx.step(key(), int),
            "transaction": lambda: ctx.transaction(key(), lambda session: None),
            "invoke": lambda: ctx.invoke(key(), "ship"),
            "invoke, new key": lambda: ctx.invoke(key(), "ship", dedupe_key=key()),
            "emit": lambda: ctx.emit(key(), "shipped"),
            "emit, new key": lambda: ctx.emit(key(), "shipped", dedupe_key=key()),
            "wait_for_event, in a loop": lambda: ctx.wait_for_event(key(), "paid"),
            "wait_for_result, ended": lambda: ctx.wait_for_result(key(), ended),
            "subscribe": lambda: ctx.subscribe(key(), "paid"),
            "cancel": lambda: ctx.cancel(key(), doomed.pop()),
            "now": lambda: ctx.now(key()),
            "patched": lambda: ctx.patched(key()),
            "set_progress": lambda: ctx.set_progress(1),
        }
        return {name: trips(partial(to_its_commit, ctx, call)) for name, call in calls.items()}

    def to_its_commit(ctx, call):
        call()
        ctx._run.drive(catch_up(ctx._run))

    ended = app.invoke(app.task(lambda ctx: None, name="ended"))
    doomed = app.invoke_many("ship", [None] * TRIES)
    drain()
    measured = app.invoke(measure)
    drain()

    assert measured.result(0) == {
        "step": 1,
        "transaction": 5,
        "invoke": 4,
        "invoke, new key": 9,
        "emit": 4,
        "emit, new key": 9,
        "wait_for_event, in a loop": 6,
        "wait_for_result, ended": 7,
        "subscribe": 4,
        "cancel": 10,
        "now": 1,
        "patched": 1,
        "set_progress": 4,
    }
