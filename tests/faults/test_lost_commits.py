"""A standby may have a run's claim and lack its last steps. Here those are deleted by hand."""

import threading

import pytest
import sqlalchemy as sa

from durable import PermanentError, Retry
from durable.models import Execution, Step, Subscription
from durable.runtime.replay import writes
from durable.runtime.replay.outbox import Outbox
from durable.sql.tables import stream_items
from tests.support.barriers import PATIENCE, Gate, eventually
from tests.support.shop import Order


def fail(ctx):
    raise PermanentError


NEXT_MOVES = {
    "a step": lambda ctx: ctx.step("credit", int),
    "a transaction": lambda ctx: ctx.transaction("credit", lambda s: s.add(Order(id=2))),
    "a sleep": lambda ctx: ctx.sleep("nap", "1h"),
    "a child": lambda ctx: ctx.invoke("child", "other"),
    "an awaited child": lambda ctx: ctx.invoke_and_wait("child", "other"),
    "an emit": lambda ctx: ctx.emit("tell", "debited"),
    "a wait": lambda ctx: ctx.wait_for_event("paid", "paid"),
    "completing": lambda ctx: None,
    "failing": fail,
}


@pytest.mark.parametrize("move", NEXT_MOVES)
def test_a_run_replays_rather_than_go_on_over_a_lost_step(app, engine, drain, orders, move):
    runs = []

    @app.task
    def transfer(ctx):
        runs.append(sorted(step.key for step in app.get_execution(ctx.execution_id).steps))
        ctx.transaction("debit", lambda session: session.add(Order(id=1)))
        if len(runs) == 1:
            with engine.begin() as conn:
                conn.execute(sa.delete(Step))
                conn.execute(sa.delete(Order))
        NEXT_MOVES[move](ctx)

    handle = app.invoke(transfer)
    drain()

    execution = app.get_execution(handle)
    assert (runs, execution.steps[0].key, 1 in orders()) == ([[], []], "debit", True)


def test_a_run_does_not_suspend_on_a_wait_that_was_lost(app, engine, puppeteer):
    waiter = puppeteer.running()
    waiter.prepare_to_suspend("paid")
    with engine.begin() as conn:
        conn.execute(sa.delete(Step))
        conn.execute(sa.delete(Subscription))
        conn.execute(sa.update(Execution).values(awaiting=None, step_key=None))
    puppeteer.settle(waiter.suspension())

    assert app.get_execution(waiter.id).ready


def lose(engine, *statements):
    with engine.begin() as conn:
        for statement in statements:
            conn.execute(statement)


def lose_connection(session):
    session.execute(sa.text("SELECT pg_terminate_backend(pg_backend_pid())"))


@pytest.mark.parametrize("trouble", ["a backoff", "a rerun"])
def test_a_step_that_fails_beyond_a_lost_one_does_not_block_the_replay(app, engine, drain, trouble):
    debits = []

    def credit(session):
        if len(debits) == 1:
            lose(engine, sa.delete(Step))
            if trouble == "a rerun":
                lose_connection(session)
            raise ConnectionError

    @app.task(retry=Retry(attempts=2, delay="1ms"))
    def transfer(ctx):
        ctx.step("debit", debits.append, True)
        ctx.transaction("credit", credit)

    handle = app.invoke(transfer)
    drain()

    execution = app.get_execution(handle)
    assert (execution.status, execution.blocked_reason, len(debits)) == ("completed", None, 2)


def test_a_run_does_not_go_on_over_a_lost_answer_of_patched(app, engine, drain):
    answers = []

    @app.task
    def bill(ctx):
        answers.append(ctx.patched("fee"))
        if len(answers) == 1:
            lose(engine, sa.delete(Step))
        ctx.step("fee" if answers[-1] else "no fee", int)
        ctx.sleep("a month", "30d")

    handle = app.invoke(bill)
    drain()

    assert [step.kind for step in app.get_execution(handle).steps] == ["patched", "step", "sleep"]


@pytest.mark.parametrize("move", ["an item", "a step", "failing", "completing"])
def test_a_run_does_not_go_on_over_lost_stream_items(app, engine, drain, move):
    runs = []

    @app.task
    def tell(ctx):
        runs.append(True)
        ctx.publish("once")
        if len(runs) == 1:
            eventually(lambda: app.get_execution(ctx.execution_id).stream_length)
            emptied = sa.update(Execution).values(stream_length=None, stream_mark=None)
            lose(engine, sa.delete(stream_items), emptied)
        ctx.publish("upon") if move == "an item" else NEXT_MOVES[move](ctx)

    handle = app.invoke(tell)
    drain()

    told = [item.value for item in app.stream(handle)]
    assert told == (["once", "upon"] if move == "an item" else ["once"])


@pytest.mark.both_drivers
@pytest.mark.parametrize("show", ["publish", "set_progress"])
def test_nothing_is_shown_of_a_step_that_was_lost(app, engine, drain, show):
    quotes = iter([100, 120])

    def quote(ctx):
        ctx.publish("asking")
        return next(quotes)

    @app.task
    def tell(ctx):
        price = ctx.step("quote", quote, ctx)
        if price == 100:
            lose(engine, sa.delete(Step))
        getattr(ctx, show)(price)
        return price

    handle = app.invoke(tell)
    drain()

    shown = [item.value for item in app.stream(handle)], app.get_execution(handle).progress
    assert handle.result(0) == 120
    assert shown == ((["asking", 120], None) if show == "publish" else (["asking"], 120))


def test_a_thread_that_was_overtaken_shows_nothing_of_a_lost_step(app, engine, drain, monkeypatch):
    quotes, gate, catch_up = iter([100, 120]), Gate(), writes.catch_up

    async def catch_up_slowly(run):
        if threading.current_thread().name == "ticker":
            gate.pass_through()
        await catch_up(run)

    is_lost, take = threading.Event(), Outbox.take
    monkeypatch.setattr(writes, "catch_up", catch_up_slowly)
    monkeypatch.setattr(Outbox, "take", lambda it: is_lost.wait(PATIENCE) and take(it))

    @app.task
    def tell(ctx):
        ticker = threading.Thread(target=ctx.publish, args=("tick",), name="ticker")
        ticker.start()
        gate.await_arrival()
        price = ctx.step("quote", next, quotes)
        ctx.publish(price)
        gate.open()
        ticker.join()
        if price == 100:
            lose(engine, sa.delete(Step))
            is_lost.set()
        return price

    handle = app.invoke(tell)
    drain()

    prices = [item.value for item in app.stream(handle) if item.value != "tick"]
    assert (handle.result(0), prices) == (120, [120])


def test_a_worker_frees_a_claim_whose_end_was_lost(app, engine, start_worker):
    claims = []
    held = (Execution.status, Execution.worker_id, Execution.claim_token, Execution.ended_at)

    @app.task
    def pay(ctx):
        ctx.step("charge", int)
        with engine.connect() as conn:
            claims.append(conn.execute(sa.select(*held)).one()._asdict())
        return len(claims)

    start_worker(lease="2s")
    handle = app.invoke(pay)
    assert handle.result(timeout="30s") == 1
    lose(engine, sa.update(Execution).values(result=sa.null(), **claims[0]))

    assert handle.result(timeout="30s") == 2
    assert app.get_execution(handle).losses == 0
