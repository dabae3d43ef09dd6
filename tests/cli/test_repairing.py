"""Pausing, hurrying and forking from the command line, and what each command says it will do."""

import asyncio
from datetime import timedelta

import pytest
import sqlalchemy as sa

from durable import PermanentError, Retry
from durable.sql.tables import permits
from tests.support.barriers import eventually


@pytest.fixture
def faults():
    return {}


@pytest.fixture
def order(app, faults):
    refund = app.task(lambda charge: None, name="refund")

    def act(name):
        if name in faults:
            raise faults[name]

    @app.task(retry=Retry(attempts=3, delay="1h", max_delay="1h"))
    def ship(ctx):
        ctx.step("label", act, "label")

    @app.task
    def order(ctx):
        ctx.step("charge", str, compensate=refund)
        ctx.invoke_and_wait("ship", ship)
        ctx.step("mail", act, "mail")

    return order


def test_pausing_hurrying_and_resuming_in_bulk(app, drain, cli, order, faults):
    faults["label"] = ConnectionError()
    first, second = (app.invoke(order, meta={"order": n}, deadline="1d") for n in (1, 2))
    drain()
    asked = cli("pause", "order=1", input="n\n", code=1).stderr
    assert "1 linked child will be paused too" in asked
    assert "1 execution will still fail, and be undone, at a deadline" in asked
    assert cli.json("list", "--paused") == []

    done = cli("pause", "order=1", "--yes")
    assert done.stdout == "Paused 1 execution.\n"
    assert "That included 1 linked child." in done.stderr
    assert "paused already" in cli("pause", first.id, code=1).stderr
    assert [each["is_paused"] for each in cli.json("list", "--paused")] == [True, True]
    assert "ship paused" in cli("show", first.id).stdout
    assert cli.json("pause", "--all", "--dry-run") == {"matched": [str(second.id)]}
    assert cli.json("pause", "--paused", "--dry-run") == {"matched": []}
    assert "no match is paused" in cli("resume", "order=2", code=1).stderr

    faults.clear()
    hurried = cli("retry", "--backing-off", "--yes")
    assert hurried.stdout == "Retried 1 execution.\n"
    assert "counts as an attempt" in hurried.stderr
    drain()
    assert [app.get_execution(each).status for each in (first, second)] == ["waiting", "completed"]

    assert cli.json("resume", "--all", "--yes") == {"resumed": [str(first.id)], "skipped": []}
    [child] = app.list_executions(parent=first)
    assert "backoff was cut short" in cli("retry", child.id).stderr
    drain()
    assert app.get_execution(first).status == "completed"


def test_cancel_and_retry_say_what_is_undone_and_what_runs_again(app, drain, cli, order, faults):
    faults["label"] = ConnectionError()
    handle = app.invoke(order)
    drain()
    said = cli("cancel", handle.id).stderr
    assert '1 step will be undone, by "refund" for "charge".' in said
    assert "1 linked child will be cancelled too." in said

    said = cli("retry", handle.id, "--dry-run").stderr
    assert "1 linked child will be retried too." in said
    assert '1 compensation will be called off: "refund" for "charge".' in said
    assert app.get_execution(handle).status == "cancelled"
    said = cli("retry", handle.id, "--from-step", "charge", "--dry-run").stderr
    assert "cannot be retried" in said
    assert "That called off 1 compensation." in cli("retry", handle.id).stderr


def test_a_bulk_retry_says_what_it_means(app, drain, cli, order, faults):
    faults["label"] = PermanentError("no")
    app.invoke_many(order, [None, None])
    drain()
    assert "The step that failed runs again" in cli("retry", "--all", "--dry-run").stderr


def test_a_fork_names_its_steps_and_asks(app, drain, cli, order):
    handle = app.invoke(order, meta={"order": 1})
    drain()
    assert "has a compensation" in cli("fork", "order=1", "--from-step", "charge", code=1).stderr
    asked = cli("fork", "order=1", "--from-step", "ship", input="n\n", code=1).stderr
    assert 'Steps "ship", "mail" will run again' in asked
    assert cli("fork", handle.id, "--from-step", "ship", "--dry-run").stdout.startswith("Would")
    assert cli.json("show", handle.id)["forks"] == []

    fork = cli.json("fork", handle.id, "--from-step", "mail", "--yes")["id"]
    assert cli.json("show", handle.id)["forks"] == [fork]
    assert cli.json("show", fork)["forked_from"] == str(handle.id)


def test_events_that_it_has_not_read_are_shown(app, drain, cli):
    handle = app.invoke(app.task(lambda ctx: ctx.wait_for_event("wait", "approved"), name="ask"))
    app.emit("aproved", {"by": "Ann"}, to=handle)
    app.emit("to all")
    drain()
    assert 'It has not read event "aproved", sent to it at' in cli("explain", handle.id).stdout

    for name in ("approved", "approved"):
        app.emit(name, to=handle)
    drain()
    assert ", or 1 sent since." in app.explain(handle)
    unread = cli.json("show", handle.id)["unread_events"]
    assert [(it["name"], it["payload"]) for it in unread] == [
        ("aproved", {"by": "Ann"}),
        ("approved", None),
    ]
    assert '{"by": "Ann"}' in cli("show", handle.id).stdout


def test_one_that_is_set_aside_is_due_at_no_time(app, cli, order):
    handle = app.invoke(order)
    app.pause(handle)
    assert cli.json("show", handle.id)["run_at"] is None
    app.cancel(handle)
    assert [each["run_at"] for each in cli.json("list")] == [None]


def test_overlapping_steps_that_wait_and_back_off_are_both_shown(app, drain, clock, cli):
    full = app.limit("bank", rate=(1, "1d"))

    @app.task(retry=Retry(attempts=3, delay="1h", max_delay="1h"))
    async def order(ctx):
        await ctx.step("first", str, limit=full)
        await asyncio.gather(ctx.step("lim", str, limit=full), ctx.step("bad", lambda: 1 / 0))

    handle = app.invoke(order)
    drain()
    waiting, backing_off = app.explain(handle).splitlines()
    assert 'is waiting at step "lim" for limit "bank"' in waiting
    assert backing_off.startswith('Its step "bad" is backing off until')
    assert "after 1 failed attempt (ZeroDivisionError" in backing_off
    assert "\nlim " in cli("show", handle.id).stdout
    assert cli.json("show", handle.id)["step_key"] is None

    assert "backoff was cut short" in cli("retry", handle.id).stderr
    drain()
    assert "after 2 failed attempts" in app.explain(handle)

    clock.advance(timedelta(hours=2))
    assert 'Its step "bad" has been due a retry since' in app.explain(handle)
    with app.database.pool.transaction() as conn:  # as an offer does, before it wakes
        conn.execute(sa.update(permits).values(offered_at=sa.func.now()))
    assert "overlapping" not in cli("show", handle.id).stdout


def test_status_tells_of_a_pause_and_does_not_fail_for_it(app, cli, order, start_worker):
    app.pause(handle := app.invoke(order))
    start_worker()
    eventually(lambda: app.queue_stats()["default"].workers)
    assert cli("status").stderr == "1 execution is paused. See `durable list --paused`.\n"
    app.cancel(handle)
    assert cli("status").stderr == ""
