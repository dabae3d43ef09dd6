"""Holding, hurrying and forking from the pages."""

import pytest

from durable import Call, PermanentError, Retry
from durable.dashboard import bulk, create_dashboard
from durable.services.queries import forecasts
from tests.dashboard.conftest import Operator, submit
from tests.dashboard.reading import count_of

NOTICE = "p[@id='notice']"


@pytest.fixture
def calls():
    return []


@pytest.fixture
def flaky(app, calls):
    @app.task(retry=Retry(attempts=5, delay="1h", max_delay="1h"))
    def flaky(ctx):
        calls.append(ctx.execution_id)
        raise ConnectionError

    return flaky


@pytest.fixture
def order(app, calls):
    refund = app.task(lambda charge: None, name="refund")

    @app.task
    def order(ctx):
        ctx.step("charge", calls.append, "charge", compensate=refund)
        ctx.step("<b>pdf", calls.append, "pdf")
        ctx.step("mail", calls.append, "mail")

    return order


def notice(page):
    return "".join(page.texts(NOTICE))


def test_a_tree_is_paused_found_and_resumed(app, operator, drain, flaky, calls, clock):
    handle = app.invoke(app.task(lambda ctx: ctx.invoke_and_wait("it", flaky), name="parent"))
    drain()
    app.invoke("other", queue="elsewhere")
    page = operator.open(handle)
    assert "1 linked child will be paused too." in page.text
    assert page.actions("Resume execution") == []

    first, second = (operator.post(*page.actions("Pause execution")) for _ in "ab")
    assert notice(first) == "It was paused. That included 1 linked child."
    assert notice(second) == "It had been paused already, so nothing more was done."
    clock.advance("2h")
    drain()
    [child] = app.list_executions(parent=handle)
    assert count_of(operator.get(operator.get("/").link("2 executions are paused."))) == 2
    listed, held = operator.get("/executions", status="Paused"), operator.open(child)
    assert [row["Status"].split()[0] for row in listed.rows] == ["paused"] * 2
    assert listed.texts("header//a[@class='button']") == ["Resume these…", "Cancel these…"]
    assert f"with its parent …{str(handle.id)[-8:]}" in held.text
    assert held.actions("Try execution now") == held.actions("Pause execution") == []
    for shown in (listed, held, operator.open(handle), operator.get("/")):
        assert "9999-01-01" not in shown.html
    assert len(calls) == 1

    assert "1 linked child will go on too." in first.text
    resumed, again = (operator.post(*first.actions("Resume execution")) for _ in "ab")
    assert notice(resumed) == "It was resumed. That included 1 linked child."
    assert "nothing more was done" in notice(again)
    drain()
    assert len(calls) == 2
    app.cancel(handle)
    assert operator.post(*page.actions("Pause execution")).status == 409


def test_a_second_click_spends_no_attempt(app, operator, drain, flaky, calls):
    handle = app.invoke(flaky)
    assert operator.open(handle).actions("Try execution now") == []
    drain()
    page = operator.open(handle)
    [action] = page.actions("Try execution now")
    assert "It counts as an attempt" in page.text

    for says in ("was cut short", "nothing more was done"):
        assert says in notice(operator.post(action))
        drain()
        assert len(calls) == 2
    assert operator.post(action + "x").status == 400


def test_backoffs_are_cut_short_in_bulk_once(app, operator, drain, flaky, calls, monkeypatch):
    monkeypatch.setattr(bulk, "_SECONDS_A_REQUEST", 0)
    *_, last = app.invoke_many(flaky, [None] * 12)
    drain()
    app.retry(last)  # so that they differ in their runs
    drain()
    listed = operator.get("/executions", status="backing off")
    question = operator.get(listed.link("Try these now…"))
    calls.clear()

    for says in ("Hurried 12 executions.", "Nothing was left to try now."):
        halfway = submit(operator, question, "Try 12 executions now")
        assert submit(operator, halfway, "Go on with the other 2").texts("h1") == [says]
        drain()
        assert len(calls) == 12
    for runs in ("", "x", "1 1"):
        assert operator.post("/bulk/try_now", ids=bulk._packed([last.id]), runs=runs).status == 400


@pytest.mark.slow
def test_a_backoff_beside_a_wait_for_a_limit_is_found_and_hurried(app, operator, drain, calls):
    bank = app.limit("bank", rate=(1, "1d"))

    @app.task(retry=Retry(attempts=5, delay="1h", max_delay="1h"))
    def order(ctx, divisor):
        ctx.step("first", str, limit=bank.per(str(divisor)))
        limited = Call(str, limit=bank.per(str(divisor)))
        ctx.parallel("both", [limited, Call(lambda: calls.append(divisor) or 1 / divisor)])

    handle, sound = app.invoke_many(order, [0, 1])
    drain()
    assert [each.status for each in app.list_executions()] == ["waiting"] * 2
    for is_so, found in ((True, handle), (False, sound)):
        assert [each.id for each in app.list_executions(backing_off=is_so)] == [found.id]
    assert operator.open(sound).actions("Try execution now") == []

    [action] = operator.open(handle).actions("Try execution now")
    for _ in range(2):
        operator.post(action)
        drain()
        assert calls.count(0) == 2
    question = operator.get(operator.get("/executions", task="order").link("Try these now…"))
    submit(operator, question, "Try 1 execution now")
    drain()
    assert calls.count(0) == 3


def test_pausing_and_resuming_in_bulk(app, operator):
    *_, ended = app.invoke_many("mail", range(3))
    for verb, done, count in (("Pause", "Paused", 3), ("Resume", "Resumed", 2)):
        question = operator.get(operator.get("/executions", task="mail").link(f"{verb} these…"))
        assert "is undone." in question.text
        app.cancel(ended)
        first, second = (submit(operator, question, f"{verb} {count} executions") for _ in "ab")
        assert first.texts("h1") == [f"{done} 2 executions{', and skipped 1' * (count == 3)}."]
        assert f"2 executions had been {done.lower()} already." in second.text
        assert count_of(operator.get("/executions", status="paused")) == 2 * (verb == "Pause")


@pytest.mark.slow
def test_a_fork_is_made_once_and_each_names_the_other(app, operator, drain, order, calls, threads):
    handle = app.invoke(order)
    drain()
    page = operator.open(handle)
    assert page.texts("a[@class='button']") == ["Fork from here…"] * 2
    question = operator.get(page.link("Fork from here…"))
    assert 'Steps "<b>pdf", "mail" will run again in a new execution' in question.text
    [action] = question.actions("Fork from this step")
    assert operator.client.get(action).location == page.link("Fork from here…") + "#again"

    assert [it.status for it in threads.map(operator.post, [action] * 2)] == [200, 200]
    drain()
    late = operator.post(action)
    drain()

    assert "perhaps from another step, so nothing more was done." in notice(late)
    assert calls == ["charge", "pdf", "mail", "pdf", "mail"]
    fork, _ = app.list_executions()
    assert f"Forked from …{str(handle.id)[-8:]}" in late.text
    assert f"Forked as …{str(fork.id)[-8:]}" in operator.open(handle).text
    asked_anew = operator.get(page.link("Fork from here…"))
    assert "new fork" in notice(operator.post(*asked_anew.actions("Fork from this step")))


@pytest.mark.parametrize(("step", "why"), [("charge", "has a compensation"), ("x", "has no step")])
def test_a_refused_fork_says_why(app, operator, drain, order, step, why):
    handle = app.invoke(order)
    drain()
    question = operator.get(f"/executions/{handle.id}/redo", from_step=step)
    answer = operator.post(f"/executions/{handle.id}/fork?from_step={step}")

    assert (question.actions("Fork from this step"), why in question.text) == ([], True)
    assert (answer.status, why in answer.text, len(app.list_executions())) == (409, True, 1)


def test_who_may_only_look_is_offered_no_repair(app, drain, order, flaky):
    done, backing_off, paused = (app.invoke(each) for each in (order, flaky, flaky))
    drain()
    app.pause(paused)
    viewer = Operator(create_dashboard(app, lambda request: request.method == "GET"))

    pages = [viewer.open(each) for each in (done, backing_off, paused)]
    pages.append(viewer.get("/executions", task="flaky"))
    assert [it for it in pages if 'method="post"' in it.html or "…</a></p>" in it.html] == []
    assert "/bulk/" not in pages[-1].html
    assert "not allowed" in viewer.get(f"/executions/{done.id}/redo", from_step="mail").text


def test_unread_events_are_shown_as_text(app, operator, drain):
    handle = app.invoke(app.task(lambda ctx: ctx.wait_for_event("wait", "approved"), name="ask"))
    app.emit("approved", "taken", to=handle)
    other = app.invoke("never", queue="elsewhere")
    app.emit("<i>aproved", {"by": "<b>Ann"}, to=handle)
    for _ in range(21):
        app.emit("nudge", to=handle)
    drain()

    page = operator.open(handle)
    [events] = page.texts("dl[@class='stream']")
    assert events.startswith("<i>aproved {'by': '<b>Ann'}")
    assert (events.endswith("at least 2 more"), "taken" in events) == (True, False)
    assert "Unread events" not in operator.open(other).text


def test_a_retry_that_is_too_large_to_rehearse_names_its_steps(app, operator, drain, monkeypatch):
    monkeypatch.setattr(forecasts, "_MOST_CHILDREN", 1)

    @app.task
    def child(ctx, number):
        raise PermanentError("no")

    handle = app.invoke(app.task(lambda ctx: ctx.map("all", child, [1, 2]), name="parent"))
    drain()

    assert "2 linked children did not complete" in operator.open(handle).text
    question = operator.get(f"/executions/{handle.id}/redo", from_step="all")
    assert 'Steps "all", "all/results" will run again' in question.text
    assert "started anew, even those that completed" in question.text


@pytest.mark.parametrize(
    ("most", "deadlines"), [(2, "2 executions will still fail"), (1, "Any that has a deadline")]
)
def test_a_large_question_counts_children_and_steps_too(
    app, operator, drain, monkeypatch, most, deadlines
):
    monkeypatch.setattr(forecasts, "_MOST_REREAD", most)
    refund = app.task(lambda charge: None, name="refund")

    @app.task
    def child(ctx):
        ctx.step("reserve", int, compensate=refund)
        ctx.sleep("nap", "1h")

    @app.task
    def parent(ctx):
        ctx.step("charge", int, compensate=refund)
        ctx.invoke_and_wait("it", child)

    for _ in range(2):
        app.invoke(parent, deadline="1d")
    drain()

    cancel, pause = (operator.get(f"/bulk/{it}", task="parent").text for it in ("cancel", "pause"))
    assert '4 steps will be undone, by "refund" for "charge", "reserve".' in cancel
    assert "2 linked children will be cancelled too." in cancel
    assert f"2 linked children will be paused too. {deadlines}" in pause


@pytest.fixture
def failed_tree(app, drain, calls):
    """Its child fails only the first time."""

    @app.task
    def child(ctx):
        calls.append("child")
        if len(calls) == 1:
            raise PermanentError("no")

    handle = app.invoke(app.task(lambda ctx: ctx.invoke_and_wait("it", child), name="parent"))
    drain()
    return handle


def test_what_was_replaced_is_not_counted_for_a_retry(app, operator, drain, failed_tree):
    app.retry(failed_tree, from_step="it")
    drain()

    listed = operator.get("/executions", status="failed")
    assert (count_of(listed), "Retry these" in listed.text) == (1, False)
    assert "Nothing to retry" in operator.get("/bulk/retry", status="failed").text


@pytest.mark.slow
def test_a_retry_of_a_child_says_that_its_parent_stays_failed(app, operator, failed_tree):
    [child], warning = app.list_executions(task="child"), "will run for a parent that has ended"

    assert warning in operator.open(child).text
    assert warning in operator.get("/bulk/retry", task="child").text
    assert warning not in operator.open(failed_tree).text
    assert warning not in operator.get("/bulk/retry", status="failed").text
