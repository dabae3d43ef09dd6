"""A standby may have a run's claim and lack its last steps. Here those are deleted by hand."""

import pytest
import sqlalchemy as sa

from durable import PermanentError
from durable.models import Execution, Step, Subscription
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
