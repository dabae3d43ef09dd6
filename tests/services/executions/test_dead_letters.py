"""A failure for good hands its payload to another task."""

from decimal import Decimal

import sqlalchemy as sa

from durable import Retry, Worker
from durable.models import Execution
from durable.tasks import EndPolicy


def test_each_final_failure_sends_one_letter_among_several_workers(app, start_worker, threads):
    @app.task(queue="graveyard")
    def bury(ctx, amount: Decimal):
        about = ctx.dead_letter
        return amount, about.id, about.task, about.error, about.error_type, ctx.meta

    @app.task(retry=Retry(attempts=2, delay=0), dead_letter=bury, remove_on_fail=0)
    def charge(ctx, amount: Decimal):
        raise KeyError("card")

    handles = app.invoke_many(charge, map(Decimal, range(30)), meta={"tenant": 1})
    list(threads.map(Worker.drain, [start_worker() for _ in range(3)]))

    assert sorted(letter.result for letter in app.list_executions()) == [
        (n, handle.id, "charge", "KeyError: 'card'", "KeyError", {"tenant": 1})
        for n, handle in enumerate(handles)
    ]


def test_the_letter_is_sent_in_the_transaction_that_fails(engine, puppeteer):
    failing = puppeteer.running()
    letters = sa.select(sa.func.count()).where(Execution.task == "bury")
    with engine.connect() as conn:
        puppeteer.settle(failing.failure(EndPolicy(dead_letter="bury")), conn=conn)
        assert conn.scalar(letters) == 1
        conn.rollback()
        assert conn.scalar(letters) == 0


def test_a_cancellation_sends_none(app, drain):
    @app.task(dead_letter="bury")
    def charge(ctx):
        app.cancel(ctx.execution_id)
        ctx.step("a", lambda: 1 / 0, retry=Retry(attempts=1))

    app.invoke(charge)
    app.cancel(app.invoke(charge))
    drain()

    assert [execution.status for execution in app.list_executions()] == ["cancelled"] * 2
