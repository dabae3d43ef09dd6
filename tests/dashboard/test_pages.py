"""What each page shows, and what its buttons do."""

import re
import uuid
from contextlib import closing
from datetime import timedelta
from decimal import Decimal

import pytest
import sqlalchemy as sa
from flask import Flask
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from durable import Durable, Retry, Worker
from durable.dashboard import create_dashboard
from durable.dashboard.pages import PAGE_SIZE
from durable.db.pool import Timeouts
from durable.integrations.flask import FlaskDurable
from durable.services.queries import charts
from durable.services.queries.excerpts import LONGEST_VALUE, STEPS_A_PAGE
from tests.dashboard.conftest import Operator
from tests.support.barriers import eventually

TIMELINE = "section[@class='card timeline']/details/summary"


def operator_of(app):
    return Operator(create_dashboard(app, authorize=lambda request: True))


@pytest.fixture
def divide(app):
    @app.task(queue="sums", retry=Retry(attempts=1))
    def divide(ctx, by):
        return ctx.step("divide", lambda: Decimal(1 / by))

    return divide


@pytest.mark.parametrize(
    ("path", "says"),
    [
        ("/", "No queues yet"),
        ("/executions", "No executions"),
        ("/failures", "No failures"),
        ("/workers", "No worker is running"),
        ("/schedules", "No schedules"),
        ("/limits", "No limits"),
    ],
)
def test_an_empty_page_says_so(operator, path, says):
    assert says in operator.get(path).text


def test_queues_show_their_backlog_and_its_oldest_wait(app, operator, clock):
    app.invoke_many("mail", [1, 2, 3], queue="outbox")
    app.invoke("mail", queue="outbox", delay="1d")
    app.invoke("undeclared")
    clock.advance("2h")

    stray, outbox = operator.get("/").rows

    assert (stray["Queue"], stray["Backlog"]) == ("No queue: no worker has declared the task", "1")
    assert outbox["Queue"] == "outbox no worker"
    assert (outbox["Backlog"], outbox["Delayed"], outbox["Oldest wait"]) == ("3", "1", "2h")


def test_the_chart_counts_what_ended_in_its_period(app, operator, divide, drain, clock):
    app.invoke(divide, 1)
    drain()
    clock.advance("3h")
    app.invoke_many(divide, [0, 1, 2])
    drain()

    hour, day = operator.get("/"), operator.get("/", period="day")

    assert "Completed in 1h 2 Failed in 1h 1" in hour.text
    assert "Completed in 1d 3 Failed in 1d 1" in day.text
    assert (hour.rows[0]["Ended in 1h"], day.rows[0]["Ended in 1d"]) == ("3", "4")
    bars = [title.partition("UTC: ")[2] for title in day.texts("svg/svg/title")]
    assert len(bars) == 48
    assert "1 completed" in bars[-9:-5]


def test_a_busy_chart_covers_less_time_and_still_counts_all_of_it(
    app, engine, operator, divide, drain, clock, monkeypatch
):
    monkeypatch.setattr(charts, "MOST_ENDINGS", 2)
    for pause in ("20m", "5m"):
        app.invoke_many(divide, [1, 2])
        drain()
        clock.advance(pause)

    with engine.connect() as conn:
        throughput = charts.throughput(conn, timedelta(hours=1))

    assert timedelta(minutes=24) < throughput.span < timedelta(minutes=27)
    assert throughput.totals == {"completed": 2}
    assert "too many to chart the whole hour" in operator.get("/").text


def test_a_queue_is_paused_and_resumed(app, operator, divide, drain):
    handle = app.invoke(divide, 1)

    paused = operator.post(*operator.get("/").actions("Pause"))
    drain()
    assert paused.rows[0]["Queue"] == "sums paused"
    assert app.get_execution(handle).status == "pending"

    operator.post(*paused.actions("Resume"))
    drain()
    assert app.get_execution(handle).status == "completed"


def test_the_list_is_searched_and_filtered(app, operator):
    order = app.invoke("fulfil", queue="orders", dedupe_key="order-1042", meta={"order": 1042})
    app.cancel(app.invoke("mail", queue="outbox", meta={"order": 7}))

    def tasks(**query):
        return [row["Task"] for row in operator.get("/executions", **query).rows]

    for text in ("1042", " #1042 ", "order=1042", "order-1042", str(order.id).upper()):
        assert tasks(q=text) == ["fulfil"], text
    assert tasks(q="", status="", task="") == ["mail", "fulfil"]
    assert tasks(status=" Canceled") == tasks(task="mail") == tasks(queue="outbox") == ["mail"]
    assert "Nothing matches" in operator.get("/executions", q="1042", task="mail").text


def test_older_pages_keep_the_filters_and_miss_nothing(app, operator):
    app.invoke("other")
    wanted = app.invoke_many("mail", range(PAGE_SIZE + 1), meta={"run": 1})

    first = operator.get("/executions", task="mail")
    second = operator.get(first.link("Older"))

    shown = [row["Id"] for row in first.rows + second.rows]
    assert shown == [f"…{str(handle.id)[-8:]}" for handle in reversed(wanted)]
    assert second.link("Older") is None


def test_an_execution_shows_its_explanation_steps_waits_and_children(app, operator, drain, clock):
    @app.task
    def ship(ctx):
        ctx.wait_for_event("collected", "parcel.collected", timeout="2d")

    @app.task
    def fulfil(ctx, order):
        ctx.step("charge", lambda: {"charge": "ch_1"})
        ctx.sleep("cool off", "1h")
        ctx.invoke_and_wait("shipping", ship)

    order = app.invoke(fulfil, {"total": Decimal("9.50")})
    drain()
    clock.advance("1h")
    drain()
    clock.advance("3h")

    page = operator.open(order)

    _, charge, *waits = page.texts(TIMELINE)
    assert charge.startswith("charge ")
    assert waits == ["cool off sleep 1h", "shipping invoke_and_wait ship waiting 3h"]
    bars = [(bar.get("x"), bar.get("width")) for bar in page.root.iterfind(f".//{TIMELINE}//rect")]
    assert [round(float(share[:-1]) / 25) for share in sum(bars[2:], ())] == [0, 1, 1, 3]
    assert 'for event "parcel.collected"' in page.texts("div[@class='explanation waiting']")[0]
    assert page.texts("pre") == ["{'charge': 'ch_1'}", "{'total': Decimal('9.50')}"]
    assert "ship linked child waiting" in page.texts("ul[@class='tree']")[0]
    assert operator.get(page.link("ship")).link(f"…{str(order.id)[-8:]}").endswith(str(order.id))


def test_an_id_of_the_users_own_is_not_taken_for_an_execution(app, operator, drain):
    match = {"order": str(uuid.uuid4())}
    wait = app.task(name="wait")(lambda ctx: ctx.wait_for_event("paid", "paid", match=match))
    handle = app.invoke(wait)
    drain()

    assert match["order"] in operator.open(handle).texts("div[@class='explanation waiting']")[0]


def test_a_typed_value_that_looks_like_a_tagged_one_is_shown(app, operator, drain):
    @app.task
    def echo(ctx, form: dict[str, str]) -> dict[str, str]:
        return form

    handle = app.invoke(echo, {"$durable": "Decimal", "value": "many"})
    drain()

    assert [("many" in text) for text in operator.open(handle).texts("pre")] == [True, True]
    assert operator.get("/executions").rows[0]["Status"] == "completed"


def test_a_sleep_is_shown_as_going_on_until_it_is_over_or_abandoned(app, operator, drain, clock):
    handle = app.invoke(app.task(name="remind")(lambda ctx: ctx.sleep("nap", "30d")))
    drain()
    clock.advance("2d")
    assert operator.open(handle).texts(TIMELINE)[-1] == "nap sleep waiting 2d"

    app.cancel(handle)
    clock.advance("2d")
    assert operator.open(handle).texts(TIMELINE)[-1] == "nap sleep abandoned 2d"


def test_a_step_that_is_backing_off_is_on_the_timeline_with_its_error(app, operator, drain):
    @app.task(retry=Retry(delay="1h"))
    def fulfil(ctx):
        ctx.step("charge", lambda: 1 / 0)

    handle = app.invoke(fulfil)
    drain()

    page = operator.open(handle)
    assert page.texts(TIMELINE)[-1].startswith("charge 1 failed attempt retrying")
    assert page.texts("details//pre") == ["ZeroDivisionError: division by zero"]


def test_every_way_that_a_wait_can_end_badly_is_shown(app, operator, divide, drain):
    @app.task
    def careful(ctx):
        failing, cancelled = ctx.invoke("a", divide, 0), ctx.invoke("b", "nobody")
        ctx.cancel("stop b", cancelled, reason="not needed")
        for key, target in {"failed": failing, "stopped": cancelled, "gone": uuid.uuid4()}.items():
            with pytest.raises(Exception, match="execution"):
                ctx.wait_for_result(key, target)
        ctx.wait_for_any("race", {"paid": ctx.subscribe("paid", "paid")}, timeout=0)

    handle = app.invoke(careful)
    drain()

    page = operator.open(handle)
    assert app.get_execution(handle).status == "completed"
    assert 'race wait_for_any for event "paid" timed out' in page.text
    assert "gone wait_for_result failed" in page.text
    assert "not needed" in page.texts("pre")
    assert any("division by zero" in text for text in page.texts("pre"))


def test_long_histories_and_large_values_are_shown_in_part(app, operator, drain):
    @app.task
    def export(ctx, text):
        for number in range(STEPS_A_PAGE + 2):
            ctx.step(f"page-{number}", int)
        ctx.invoke_many("parts", "part", range(100))

    handle = app.invoke(export, "x" * 40 * LONGEST_VALUE)
    drain()

    latest = operator.open(handle)
    earlier = operator.get(latest.link("3 earlier steps"))

    assert len(latest.html) < 10 * LONGEST_VALUE
    assert "xxx [cut short" in latest.text
    labels = [text.split()[0] for text in earlier.texts(TIMELINE) + latest.texts(TIMELINE)]
    assert labels == ["queued", *(f"page-{n}" for n in range(STEPS_A_PAGE + 2)), "parts"]
    assert {row["Task"] for row in operator.get(latest.link("41 more")).rows} == {"part child"}


def test_cancelling_records_the_reason_and_a_second_click_shows_the_outcome(app, operator):
    handle = app.invoke("fulfil")
    [cancel] = operator.open(handle).actions("Cancel execution")

    cancelled, again = operator.post(cancel, reason=" fraud "), operator.post(cancel)

    assert app.get_execution(handle).error == "fraud"
    assert cancelled.actions("Cancel execution") == []
    assert (again.status, again.text.startswith("fulfil cancelled")) == (200, True)


@pytest.mark.parametrize(
    ("button", "calls"),
    [
        ("Retry execution", ["first", "second", "second"]),
        ("Retry from this step", ["first", "second"] * 2),
    ],
)
def test_a_failure_shows_its_traceback_and_is_retried(app, operator, drain, button, calls):
    called = []

    def second():
        called.append("second")
        return 1 / (len(called) - 2)

    @app.task(retry=Retry(attempts=1))
    def fulfil(ctx):
        ctx.step("first\r\n", called.append, "first")
        ctx.step("second", second)
        return "shipped"

    handle = app.invoke(fulfil)
    drain()
    failed = operator.open(handle)
    assert "Traceback Traceback (most recent call last)" in failed.text

    retry = (
        failed.actions(button) or operator.get(failed.link("Retry from here…")).actions(button)
    )[0]
    operator.post(retry)
    drain()

    assert called == calls
    assert "Result 'shipped'" in operator.open(handle).text
    assert operator.post(retry).text.startswith("fulfil completed")  # as after a second click
    refused = operator.post(f"/executions/{handle.id}/retry")
    assert (refused.status, "it is completed" in refused.text) == (409, True)


def test_a_worker_and_what_it_runs_are_listed(app, operator, start_worker, gate):
    handle = app.invoke(app.task(name="slow", queue="q")(lambda ctx: gate.pass_through()))
    start_worker(concurrency=3)
    gate.await_arrival()

    [worker] = operator.get("/workers").rows
    [queue] = operator.get("/").rows
    stopping = operator.post(f"/executions/{handle.id}/cancel")
    gate.open()

    assert (worker["Status"], worker["Queues"], worker["Running"]) == ("alive", "q", "1 of 3")
    assert (queue["Workers"], queue["Running"]) == ("1", "1")
    assert stopping.text.startswith("slow stopping")
    eventually(lambda: operator.open(handle).text.startswith("slow cancelled"))


def test_a_schedule_that_nobody_fires_is_overdue(app, operator, clock):
    app.schedule("nightly", "report", cron="0 3 * * *", timezone="Europe/Paris")
    [row] = operator.get("/schedules").rows
    assert (row["Task"], row["Ticks"]) == ("report", "0 3 * * * Europe/Paris, catch up latest")
    assert re.search("03:00:00 CES?T in ", row["Next tick"])

    clock.advance("2d")
    assert operator.get("/schedules").rows[0]["Status"] == "overdue"


def test_a_wrong_address_gets_a_page_that_says_what_is_wrong(app, operator):
    handle = app.invoke("fulfil")
    for path, status, says in [
        (f"/executions/{uuid.uuid4()}", 404, "does not exist"),
        ("/executions/1042", 404, "search box"),
        ("/executions?status=stuck", 400, "use pending, running"),
        ("/executions?after=x", 400, "is not an execution"),
        ("/executions?task=%00", 400, "NUL"),
        ("/executions?q=%00%ff%22%5C=", 200, "Nothing matches"),
        (f"/executions/{handle.id}?before=99999999999", 400, "whole number"),
        (f"/executions/{handle.id}?before=0", 200, "queued"),
        ("/executions?error=%00%5C(", 200, "Nothing matches"),
        ("/executions?since=soon", 400, "write the year first"),
        ("/executions?since=2027-03-01&until=2027-03-01", 400, "end it on the next"),
        ("/executions?since=1h&time=x", 400, "ended or created"),
        ("/executions?counted_as=x", 400, "use ready"),
        ("/bulk/cancel", 400, "filter the list first"),
        ("/bulk/cancel?status=failed", 400, "annot cancel a failed"),
        ("/schedules?start=%00", 200, "No schedules"),
        ("/?period=year", 400, "hour or day"),
    ]:
        page = operator.get(path)
        assert (page.status, says in page.text) == (status, True), path


def test_a_database_without_the_schema_gets_a_page_that_says_so(empty_url):
    with closing(Durable(empty_url)) as app:
        page = operator_of(app).get("/")

    assert (page.status, "migrate" in page.text) == (503, True)


def test_a_locked_table_gets_a_page_that_says_so_and_no_endless_wait(engine, operator, monkeypatch):
    operator.get("/")
    with engine.begin() as rival, monkeypatch.context() as patch:
        patch.setattr("durable.dashboard.visits._TIMEOUTS", Timeouts(statement=0.1))
        rival.execute(sa.text("LOCK durable.executions"))
        page = operator.get("/")

    assert (page.status, "did not answer" in page.text) == (503, True)
    assert operator.get("/").status == 200


def test_an_app_with_its_own_schema_is_read_and_steered_there(url):
    with closing(Durable(url, schema="jobs")) as app:
        app.migrate()
        handle, operator = app.invoke("fulfil", queue="orders"), operator_of(app)

        assert operator.get("/").rows[0]["Backlog"] == "1"
        assert operator.post(f"/executions/{handle.id}/cancel").text.startswith("fulfil cancelled")


def test_mounted_in_a_flask_host_every_address_stays_under_the_prefix(url):
    host = Flask("shop")
    host.config["DURABLE_DATABASE_URL"] = url
    with closing(FlaskDurable(host)) as app:
        dashboard = create_dashboard(app, authorize=lambda request: True)
        host.wsgi_app = DispatcherMiddleware(host.wsgi_app, {"/ops/durable": dashboard})
        handle = app.invoke(app.task(name="nap")(lambda ctx: ctx.sleep("nap", "1d")), meta={"n": 1})
        Worker(app).drain()
        operator = Operator(host)

        pages = [operator.get(f"/ops/durable/{path}") for path in ("", "executions", "workers")]
        pages.append(operator.post(f"/ops/durable/executions/{handle.id}/cancel"))

    assert pages[-1].text.startswith("nap cancelled")
    addresses = [
        element.get(attribute)
        for page in pages
        for attribute in ("href", "src", "action")
        for element in page.root.iterfind(f".//*[@{attribute}]")
    ]
    assert len(addresses) > 40
    assert [each for each in addresses if not each.startswith("/ops/durable/")] == []


def test_arguments_are_shown_by_name(app, operator):
    send = app.task(lambda address: None, name="send")
    named, plain = operator.open(send.invoke("<b>")), operator.open(app.invoke(send, "<b>"))

    assert "Arguments {'address': '<b>'}" in named.text
    assert "Payload '<b>'" in plain.text
