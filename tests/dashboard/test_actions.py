"""An action says what it will do and what it did, and a refusal keeps what was typed."""

from datetime import timedelta

import pytest

from durable import PermanentError
from durable.errors import ExecutionBusy
from durable.services import actions
from tests.dashboard.conftest import submit
from tests.dashboard.reading import count_of
from tests.dashboard.scenes import add_worker

NOTICE = "p[@id='notice']"


def test_retrying_an_outage_leaves_the_declined_cards(app, operator, make):
    for number in range(5):
        status = 503 if number < 3 else 402
        make(failed=True, error=f"Refused: HTTP {status} for {'abcde'[number]}@example.com")

    failures = operator.get("/failures")
    assert [(row["Count"], row["Error"][9:17]) for row in failures.rows] == [
        ("3", "HTTP 503"),
        ("2", "HTTP 402"),
    ]
    by_text = operator.get("/failures", error="B@example.com")
    assert count_of(operator.get(by_text.link("1"))) == 1
    question = operator.get(failures.link("Retry…"))
    assert submit(operator, question, "Retry 3 executions").texts("h1") == ["Retried 3 executions."]
    assert [each.error[9:17] for each in app.list_executions(status="failed")] == ["HTTP 402"] * 2


@pytest.mark.parametrize(("verb", "done"), [("Retry", "retried"), ("Cancel", "cancelled")])
def test_a_second_answer_says_that_nothing_was_left(operator, make, verb, done):
    one, _ = (make(failed=verb == "Retry", task=task) for task in ("one", "many"))
    question = operator.get(f"/bulk/{verb.lower()}", task="many")
    first, second = (submit(operator, question, f"{verb} 1 execution") for _ in "ab")
    assert first.text.startswith(f"{done.capitalize()} 1 execution.")
    assert second.text.startswith(
        f"Nothing was left to {verb.lower()}. 1 execution had been {done}"
    )

    [action] = operator.open(one).actions(f"{verb} execution")
    first, second = (operator.post(action).texts(NOTICE) for _ in "ab")
    assert first[0].startswith(f"It was {done}")
    assert second == [f"It had been {done} already, so nothing more was done."]
    assert operator.open(one).texts(NOTICE) == []


@pytest.mark.parametrize(
    ("step", "says", "calls"),
    [
        ("all/results", "1 linked child will be retried too", "abb"),
        ("all", "started anew, even those that completed", "aabb"),
    ],
)
def test_a_retry_from_a_map_does_as_it_said(app, operator, drain, step, says, calls):
    called = []

    @app.task
    def child(ctx, name):
        called.append(name)
        if name == "b":
            raise PermanentError("no")

    handle = app.invoke(app.task(lambda ctx: ctx.map("all", child, ["a", "b"]), name="parent"))
    drain()
    question = operator.get(f"/executions/{handle.id}/redo", from_step=step)
    assert says in question.text
    answer = operator.post(*question.actions("Retry from this step"))
    assert answer.texts(NOTICE)[0].startswith(f"It was retried from step “{step}”.")
    drain()

    assert "".join(sorted(called)) == calls
    failures = operator.get("/failures", task="child")
    assert [row["Count"] for row in failures.rows] == ["1"]
    assert count_of(operator.get(failures.link("1"))) == 1
    badges = operator.get("/executions", task="child", status="failed").texts("td/span")
    assert badges.count("replaced") == (step == "all")


def test_what_is_undone_or_called_off_is_named(app, operator, drain):
    refund = app.task(lambda ctx, _: None, name="refund", queue="bank")

    @app.task
    def order(ctx):
        ctx.step("charge", int, compensate=refund)
        ctx.wait_for_event("paid", "paid")

    handle = app.invoke(order)
    drain()
    page = operator.open(handle)
    assert 'will be undone, by "refund" for "charge"' in page.text
    cancelled = operator.post(*page.actions("Cancel execution"))
    assert "1 step will now be undone." in cancelled.texts(NOTICE)[0]
    assert 'Step "paid" will run again' in cancelled.text
    assert 'will be called off: "refund" for "charge"' in cancelled.text


def test_a_refused_reason_stays_in_its_form(app, operator, monkeypatch):
    def busy(*_):
        raise ExecutionBusy("it is busy")

    handle, reason = app.invoke("mail"), '"Rang" <twice>'
    question = operator.get("/bulk/cancel", task="mail")
    [action] = question.actions("Cancel 1 execution")
    ids = question.root.find(".//input[@name='ids']").get("value")
    with monkeypatch.context() as patch:
        patch.setattr(actions, "cancel_each", busy)
        refused = operator.post(action, ids=ids, reason=reason)

    fields = {it.get("name"): it.get("value") for it in refused.root.iterfind(".//main//input")}
    assert (refused.status, fields) == (409, {"ids": ids, "reason": reason})
    operator.post(*refused.actions("Try to cancel again"), **fields)
    assert app.get_execution(handle).error == reason


def test_days_are_taken_by_name(operator, make, clock):
    midnight = clock.now().replace(hour=0, minute=0, second=0, microsecond=0)
    for hours in (-25, -23, -2, 0):
        make(failed=True, ended_at=midnight + timedelta(hours=hours))

    def count(**times):
        return count_of(operator.get("/executions", **times))

    assert count(since=" Yesterday ") == 3
    assert count(since="yesterday", until="today") == 2
    assert count(since="yesterday at 9:30", until="now") == 2
    assert operator.get("/executions", since="yesterday 25:00").status == 400


def test_fetching_an_actions_address_leads_to_its_question_and_changes_nothing(app, operator, make):
    failed, pending = make(failed=True), app.invoke("mail", queue="q")
    for action, question in {
        f"/executions/{pending.id}/cancel": f"/executions/{pending.id}",
        f"/executions/{failed.id}/retry?seen=x": f"/executions/{failed.id}",
        f"/executions/{failed.id}/retry?from_step=a": f"/executions/{failed.id}/redo?from_step=a",
        "/bulk/cancel?seen=x&task=mail": "/bulk/cancel?task=mail",
        "/pause?queue=q": "/",
        "/schedules/run?name=n": "/schedules",
        "/limit/reset?name=mail": "/limit?name=mail",
    }.items():
        assert operator.client.get(action).location == f"{question}#again"
    assert "was not carried out" in operator.get("/").texts(NOTICE)[0]
    assert [app.get_execution(it.id).status for it in (failed, pending)] == ["failed", "pending"]
    assert not app.queue_stats()["q"].paused


def test_a_silent_workers_load_is_not_shown_as_current(engine, operator, make):
    for minutes in (5, 2, -1):
        worker = add_worker(engine, concurrency=4, expires_in=timedelta(minutes=minutes))
        make(running=True, worker_id=worker.id)

    assert {row["Status"]: row["Running"] for row in operator.get("/workers").rows} == {
        "alive": "1 of 4",
        "late": "unknown",
        "lost": "\N{EN DASH}",
    }
