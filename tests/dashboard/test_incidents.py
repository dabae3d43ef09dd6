"""The figures tell the truth, and an incident can be handled from the pages."""

import re
from contextlib import closing
from datetime import timedelta
from uuid import uuid4

import pytest
import sqlalchemy as sa

from durable import Durable, PermanentError, Retry, services
from durable.dashboard import bulk, create_dashboard
from durable.services.workers import rescue
from tests.dashboard.conftest import Operator, submit
from tests.dashboard.reading import count_of
from tests.dashboard.scenes import LONG_QUEUE, add_worker, incident

TROUBLES = "section[@class='card troubles failed']//li"


def test_each_figure_opens_what_it_counted_and_overdue_work_is_backlog(
    app, engine, operator, make, clock
):
    live = add_worker(engine, tasks=["task"])
    soon, later = (clock.now() + timedelta(hours=hours) for hours in (1, 48))
    for fields in (
        {"task": "stray"},
        {"run_at": soon},
        {"waiting": True, "run_at": soon},
        {"running": True},  # its worker is gone
        {"running": True, "worker_id": live.id},
        {"run_at": later},
        {"waiting": True, "run_at": later},
        {"waiting": True},
        {"blocked_reason": "it diverged"},
        {"blocked_reason": "it diverged", "run_at": soon},
        {"queue": None, "task": "typo"},
        {"queue": "idle", "run_at": soon},
        {"failed": True},
    ):
        make(**fields)
    clock.advance("23h50m")

    stats, hour, day = app.queue_stats()["default"], operator.get("/"), operator.get("/?period=day")

    assert (stats.ready, stats.running, stats.delayed, stats.waiting, stats.blocked) == (
        4,
        1,
        1,
        2,
        2,
    )
    assert (stats.workers, stats.unserved, stats.unserved_tasks) == (1, 1, ("stray",))
    assert ("Failed in 1h 0" in hour.text, "Failed in 1d 1" in day.text) == (True, True)
    figures = {
        link.get("href"): int(re.search(r"\d+$", "".join(link.itertext()).strip())[0])
        for page in (hour, day)
        for path in (".//a[@class='card tile']", ".//td[@class='figure']/a")
        for link in page.root.iterfind(path)
        if link.get("href").startswith("/executions")
    }
    assert len(figures) >= 15
    assert {href: count_of(operator.get(href)) for href in figures} == figures
    assert hour.texts(TROUBLES) == [
        'No worker has declared "typo", and 1 execution is due.',
        'No live worker of queue "default" has "stray", and 1 execution is due.',
        'No live worker serves queue "idle", where 1 execution is due.',
        "The deployed code cannot run 2 blocked executions.",
    ]
    assert [count_of(operator.get(hour.link(it))) for it in hour.texts(TROUBLES)] == [1, 1, 1, 2]


def test_a_late_worker_is_marked_and_a_lost_one_stays_for_a_day(engine, operator, clock):
    def statuses():
        return [row["Status"] for row in operator.get("/workers").rows]

    add_worker(engine)
    assert "Nothing needs attention" in operator.get("/").text
    add_worker(engine, expires_in=timedelta(minutes=2))
    dead = add_worker(engine, expires_in=timedelta(minutes=-1), pid=7)
    assert statuses() == ["alive", "late", "lost"]

    with engine.begin() as conn:
        conn.execute(sa.text("UPDATE durable.leases SET ttl = '1ms' WHERE expires_at < now()"))
        rescue.recover(conn, dead.id, None)
    late, lost = operator.get("/").texts(TROUBLES)
    assert ("late with" in late, lost.startswith("Worker 7 on localhost was lost")) == (True, True)
    clock.advance("23h")
    assert (statuses(), len(operator.get("/").texts(TROUBLES))) == (["alive", "late", "lost"], 1)
    clock.advance("1h")
    assert statuses() == ["alive", "late"]


@pytest.mark.slow
def test_an_incident_is_read_and_handled(app, operator, drain):
    scene = incident(app)

    # A search finds the order before its 80 parcels, and pages on without a repeat.
    for typed in ("order 1042", "Order=1042", "ORDER: #1042", 'skus=["a1", "b2"]', "skus=b2"):
        first = operator.get("/executions", q=typed)
        assert (first.rows[0]["Task"], count_of(first)) == ("fulfil", 81), typed
    assert len({row["Id"] for row in first.rows + operator.get(first.link("Older")).rows}) == 81
    assert operator.get("/executions", q=first.rows[0]["Id"]).rows == first.rows[:1]
    for typed in ("ticket 1042", 'skus=["a1", "c3"]', "0123abcd"):
        assert operator.get("/executions", q=typed).rows == []

    # The one parcel in trouble comes first.
    order = operator.open(scene.order)
    assert "ZeroDivisionError" in order.texts("div[@class='explanation waiting']/p")[1]
    assert "retrying" in order.texts("ul[@class='tree']//ul/li")[0]
    assert '"refund" for "charge"' in order.text
    assert (
        "both wait_for_all 1 of 1 did not complete resell failed"
        in operator.open(scene.gather).text
    )

    # What has been undone is not offered, and a refund is not cancelled unwarned.
    undone = operator.open(scene.undone)
    assert (undone.actions("Retry execution"), undone.link("Retry from here…")) == ([], None)
    assert "It cannot be retried: its compensations have started" in undone.text
    refused = operator.get(f"/executions/{scene.undone.id}/redo", from_step="charge")
    assert (refused.actions("Retry from this step"), "cannot be done" in refused.text) == ([], True)
    assert "step “charge” of its parent is not undone" in operator.open(scene.slow_refund).text
    assert (
        'Steps "quote", "pay" will run again'
        in operator.get(operator.open(scene.charges[0]).link("Retry from here…")).text
    )
    assert app.get_execution(scene.charges[0]).status == "failed"

    # A failed refund is a trouble until it is dismissed, and then nothing runs it.
    owed = "1 compensation failed, so something has not been undone."
    assert operator.get("/").link(owed)
    operator.post(*operator.open(scene.failed_refund).actions("Dismiss failure"))
    assert not operator.get("/").link(owed)
    dismissed = operator.open(scene.failed_refund)
    assert dismissed.actions("Retry execution") == dismissed.actions("Dismiss failure") == []
    listed = operator.get("/executions", q=str(scene.failed_refund.id))
    assert "dismissed" in listed.texts("span")

    # The awaited event is sent once, and only if it fits.
    approval = operator.open(scene.approval)
    [send] = approval.actions("Send event")
    assert approval.texts("textarea") == [""]
    assert 'for event "approved" matching {"order": 7}' in approval.texts("summary")[-1]
    for wrong, says in (("{", "not JSON"), ('{"order": "7"}', "would not wake it"), ("", "Type")):
        assert says in operator.post(send, payload=wrong).text
    assert operator.post(send, payload='{"order": 7, "by": "me"}').status == 200
    drain(queues=["orders", "bank"])
    assert scene.approval.result(0) == {"order": 7, "by": "me"}
    assert operator.post(send, payload='{"order": 7, "by": "me"}').text.startswith(
        "approve completed"
    )
    assert operator.post(send, payload='{"order": 7}').status == 409

    # One group holds the bank's failures, whatever their numbers.
    failures = operator.get("/failures")
    assert (failures.rows[0]["Task"], failures.rows[0]["Count"]) == ("charge", "3")
    assert [row["Count"] for row in failures.rows if row["Task"] == "resell"] == ["1", "1"]
    assert count_of(operator.get(failures.link("3"))) == 3
    question = operator.get(failures.link("Retry…"))
    assert "Retried 3 executions." in submit(operator, question, "Retry 3 executions").text
    assert len(app.list_executions(task="charge", counted_as="ready")) == 3
    assert operator.post("/pause?queue=" + LONG_QUEUE[:-1]).status == 404


def test_a_day_of_failures_is_listed_with_its_count_and_times(operator, make, clock):
    day = clock.now().replace(hour=12, minute=0, second=0) - timedelta(days=3)
    for days in (0, 1, 1, 2):
        make(failed=True, created_at=day, ended_at=day + timedelta(days=days))
    its = {
        "since": f"{day + timedelta(days=1):%Y/%m/%d}",
        "until": f" {day + timedelta(days=2):%F} ",
    }

    page = operator.get("/executions", status="failed", **its)

    assert count_of(page) == 2
    assert page.rows[0]["Ended, UTC"] == f"{day + timedelta(days=1):%F} 12:00:00"
    assert operator.get(page.link("Group by error")).rows[0]["Count"] == "2"
    assert count_of(operator.get("/executions", time="created", **its)) == 0


def test_a_bulk_action_takes_what_it_counted_in_several_requests(app, operator, make, monkeypatch):
    monkeypatch.setattr(bulk, "_SECONDS_A_REQUEST", 0)
    counted = app.invoke_many("mail", range(203))
    refund = make(task="mail", parent_id=uuid4(), role="compensation", origin={"compensates": "a"})
    question = operator.get(operator.get("/executions", task="mail").link("Cancel these…"))
    late = app.invoke("mail")

    halfway = submit(operator, question, "Cancel 203 executions")
    assert "Cancelled 200 executions so far." in halfway.text
    for says in ("203 executions.", "200 executions. 3 executions had been cancelled already."):
        assert f"Cancelled {says}" in submit(operator, halfway, "Go on with the other 3").text

    assert len(app.list_executions(status="cancelled", limit=999)) == len(counted)
    assert {each.id for each in app.list_executions(status="pending")} == {refund.id, late.id}
    assert operator.post("/bulk/cancel", ids="abcd").status == 400
    most = bulk._packed([uuid4() for _ in range(bulk._MOST_ASKED)])
    assert "and skipped 10 so far" in operator.post("/bulk/retry", ids=most).text


def test_a_second_click_does_not_retry_what_has_failed_again(app, operator, drain, threads):
    calls = []

    @app.task
    def charge(ctx):
        ctx.step("pay", calls.append, 1)
        raise PermanentError("no")

    handle = app.invoke(charge)
    drain()
    question = operator.get(operator.open(handle).link("Retry from here…"))
    [retry] = question.actions("Retry from this step")

    assert [page.status for page in threads.map(operator.post, [retry] * 2)] == [200, 200]
    drain()
    assert operator.post(retry).status == 200
    assert (app.get_execution(handle).status, calls) == ("failed", [1, 1])


@pytest.mark.slow
def test_a_retry_that_a_child_rules_out_is_not_offered(app, operator, drain):
    undo = app.task(lambda ctx, _: None, name="undo")

    @app.task
    def child(ctx):
        ctx.step("charge", int, compensate=undo)
        ctx.sleep("nap", "1d")

    @app.task
    def parent(ctx):
        ctx.invoke("start", child, cancel_with_parent=True)
        ctx.sleep("nap", "1d")

    handle = app.invoke(parent)
    drain()
    app.cancel(handle)
    drain()

    page = operator.open(handle)
    assert (page.actions("Retry execution"), "it needs its child" in page.text) == ([], True)
    assert page.texts("a[@class='button']") == ["Retry from here…"]
    assert page.link("Retry from here…").endswith("from_step=start")
    assert app.get_execution(handle).status == "cancelled"


@pytest.mark.slow
def test_who_may_only_look_is_offered_nothing(app, url, engine, make):
    role = f"reader_{uuid4().hex}"
    with engine.begin() as conn:
        conn.execute(sa.text(f"CREATE ROLE {role} IN ROLE pg_read_all_data"))
    pending, failed = app.invoke("mail", queue="outbox"), make(failed=True)
    app.schedule("nightly", "mail", cron="@daily")
    as_reader = sa.create_engine(engine.url, connect_args={"options": f"-c role={role}"})
    paths = ["/", "/executions?task=mail", "/failures", "/schedules"]
    paths += [f"/executions/{each.id}" for each in (pending, failed)]

    def offers(site):
        pages = [Operator(site).get(path) for path in paths]
        return [bool(re.search(r'method="post"|/bulk/', page.html)) for page in pages]

    with closing(Durable(as_reader)) as reader:
        by_the_database = create_dashboard(reader, lambda request: True)
        assert offers(by_the_database) == [False] * 6
        assert Operator(by_the_database).post(f"/executions/{pending.id}/cancel").status == 403
    as_reader.dispose()
    assert offers(create_dashboard(app, lambda request: request.method == "GET")) == [False] * 6
    only_retries = create_dashboard(app, lambda it: it.method == "GET" or "retry" in it.path)
    assert offers(only_retries) == [False, False, True, False, False, True]


@pytest.mark.slow
def test_a_schedule_shows_its_last_run_and_is_steered(app, engine, operator, drain, clock):
    def row():
        return operator.get("/schedules").rows[0]

    app.schedule(
        "nightly",
        app.task(lambda ctx: 1 / 0, name="report", retry=Retry(attempts=1)),
        cron="@yearly",
    )
    [run] = operator.get("/schedules").actions("Run now")
    assert operator.post(run).text.startswith("report pending")
    operator.post(run)
    clock.advance("2m")
    assert (row()["Status"], len(app.list_executions())) == ("not started", 1)
    drain()

    page = operator.get("/schedules")
    assert (row()["Status"], row()["Last run"][:6]) == ("failed", "failed")
    assert count_of(operator.get(page.link("History"))) == 1
    assert operator.get("/").link('Schedule "nightly" failed in its last run.')
    paused = operator.post(*page.actions("Pause"))
    assert (paused.rows[0]["Status"], paused.rows[0]["Next tick"]) == ("paused", "\N{EN DASH}")
    assert operator.post(*paused.actions("Resume")).rows[0]["Status"] == "failed"
    assert operator.post("/schedules/pause?name=nope").status == 404
    with engine.connect() as conn:
        assert not services.list_schedules(conn)[0].paused
