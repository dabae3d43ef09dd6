"""An app's dead letter hears once of each final failure that has no other."""

from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal

import pytest

from durable import ConfigurationError, Durable, PermanentError, Retry, Worker
from durable.runtime.worker.job import Job
from durable.services.workers import rescue
from durable.testing import drain
from tests.support.barriers import eventually


@dataclass
class Charge:
    amount: Decimal


@pytest.fixture
def app(url):
    with closing(Durable(url, dead_letter="report")) as app:
        yield app


def fails(ctx, payload=None):
    raise PermanentError("no")


def letters(app, task="report"):
    return sorted(each.origin["dead_letter"]["task"] for each in app.list_executions(task=task))


@pytest.mark.parametrize("report", [lambda ctx: "told", lambda ctx, payload: "told"])
def test_it_takes_any_payload_and_failed_compensations(app, report):
    app.task(report, name="report")
    app.task(fails, name="refund")
    app.task(fails, name="special", dead_letter="elsewhere")

    @app.task
    def order(ctx, charge: Charge):
        ctx.step("charge", lambda: charge, compensate="refund")
        fails(ctx)

    app.invoke(order, Charge(Decimal(5)))
    app.invoke("special")
    anything = app.task(fails, name="anything")
    app.invoke(anything)
    app.invoke_many(anything, [None, (b"\0", {1})])
    drain(app)

    assert letters(app) == ["anything"] * 3 + ["order", "refund"]
    assert {each.result for each in app.list_executions(task="report")} == {"told"}
    assert letters(app, "elsewhere") == ["special"]


def test_its_own_failure_sends_nothing(app):
    app.task(fails, name="report")
    app.invoke(app.task(fails, name="order"))
    drain(app)

    assert [each.status for each in app.list_executions()] == ["failed"] * 2


def test_nothing_that_it_starts_comes_back_to_it(app):
    for name in ("order", "child", "refund", "invoked", "fallback"):
        app.task(fails, name=name)
    app.task(fails, name="triggered", on_event="reported")

    @app.task(dead_letter="fallback")
    def report(ctx):
        if len(letters(app)) == 1:  # so that a loop would end, and show below
            ctx.step("a", lambda: app.invoke("invoked").id, compensate="refund")
            ctx.invoke("b", "child")
            ctx.emit("c", "reported")
            fails(ctx)

    app.invoke("order")
    drain(app)

    assert letters(app) == ["order"]
    assert [each.status for each in app.list_executions()] == ["failed"] * 7


def test_a_timeout_sends_one(app, gate, start_worker, monkeypatch):
    app.invoke(app.task(name="slow", timeout="1h", retry=Retry(1))(lambda ctx: gate.pass_through()))
    start_worker()
    gate.await_arrival()
    monkeypatch.setattr(Job, "is_overdue", lambda job, grace=0: True)

    assert eventually(lambda: letters(app)) == ["slow"]


def test_a_lost_worker_sends_one(app, engine, puppeteer, monkeypatch):
    monkeypatch.setattr(rescue, "MAX_LOSSES", 1)
    lost = app.get_execution(puppeteer.running().id)
    app.task(fails, name=lost.task)
    drain(app)  # which registers the task
    with engine.begin() as conn:
        conn.exec_driver_sql("DELETE FROM durable.leases")
        rescue.recover(conn, lost.worker_id, None)

    assert (app.get_execution(lost.id).error, letters(app)) == ("worker lost", [lost.task])


def test_it_may_be_set_once_after_the_tasks(url):
    with closing(Durable(url)) as app:
        order = app.task(fails, name="order")
        app.dead_letter = app.task(name="report")(lambda ctx: None)
        app.invoke(order)
        drain(app)

        assert letters(app) == ["order"]
        with pytest.raises(ConfigurationError, match='already "report"'):
            app.dead_letter = "another"


def test_a_worker_warns_of_a_dead_letter_that_nobody_declares(url, caplog):
    app = Durable(url, dead_letter="report_falure")
    app.task(lambda ctx: None, name="report_failure")
    Worker(app).drain()
    assert "no worker has declared the dead letter 'report_falure'" in caplog.text
