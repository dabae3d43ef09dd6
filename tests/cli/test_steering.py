import json
from uuid import UUID

import pytest
from sqlalchemy.orm import Session

from durable import PermanentError
from durable.services import actions
from tests.support.billing import Billing


def statuses(app, *handles):
    return [app.get_execution(each).status for each in handles]


@pytest.fixture
def flaky(app):
    """Fails until it is mended."""
    calls = []

    def call(step):
        calls.append(step)
        if step == "second" and "mended" not in calls:
            raise PermanentError("down")

    @app.task
    def flaky(ctx, payload=None):
        ctx.step("first", call, "first")
        ctx.step("second", call, "second")

    return calls


def test_invoke_passes_its_options_on(cli, app):
    options = ["-q", "fast", "--priority", -3, "--delay", "1 hour", "--dedupe-key", "k"]
    started = cli("invoke", "mail", '{"to": "x"}', *options, "-m", "order=7", "-m", "zip=007")
    execution = app.get_execution(started.stdout)
    assert (execution.payload, execution.meta) == ({"to": "x"}, {"order": 7, "zip": "007"})
    assert (execution.queue, execution.priority) == ("fast", -3)
    assert (execution.run_at - execution.created_at).total_seconds() == 3600
    again = cli.json("invoke", "mail", "-", "--dedupe-key", "k", input="1")
    assert again == {"id": str(execution.id), "created": False}


def test_waiting_for_an_invocation_exits_as_it_ended(cli, app, start_worker, flaky):
    app.task(lambda ctx, n: [n * 2], name="double")
    start_worker()
    assert json.loads(cli("invoke", "double", 21, "--wait").stdout) == [42]
    assert "PermanentError: down" in cli("invoke", "flaky", "--wait", code=1).stderr
    misspelt = cli("invoke", "duoble", "--timeout", "0", code=5).stderr
    assert 'the nearest known name is "double"' in misspelt


def test_emit_reaches_the_execution_that_an_order_number_names(cli, app, drain):
    wait = app.task(lambda ctx: ctx.wait_for_event("go", "approved"), name="wait")
    other, addressed = (app.invoke(wait, meta={"order": n}) for n in (1, 2))
    event = cli.json("emit", "approved", '"yes"', "--to", "2", "--dedupe-key", "k")
    again = cli("emit", "approved", "--to", "2", "--dedupe-key", "k")
    assert UUID(again.stdout.strip()) == UUID(event["id"])
    drain()
    assert (addressed.result(0), statuses(app, other)) == ("yes", ["waiting"])


def test_an_id_is_cancelled_unasked_and_alone(cli, app):
    target = app.invoke("mail")
    bystander = app.invoke("mail", meta={"caused_by": str(target)})
    assert cli("cancel", target, "--reason", "Duplicate").stdout == "Cancelled 1 execution.\n"
    assert app.get_execution(target).error == "Duplicate"
    assert "it has already ended" in cli("cancel", target, code=1).stderr
    assert statuses(app, bystander) == ["pending"]


def test_a_bulk_cancel_counts_asks_and_shows_progress(cli, app):
    app.invoke_many("mail", range(250))
    spared = app.invoke("bill")
    assert "Would cancel 250 executions." in cli("cancel", "-t", "mail", "--dry-run").stdout
    for answer in ("n\n", ""):
        refusal = cli("cancel", "-t", "mail", input=answer, code=1).stderr
        assert "Cancel 250 executions?" in refusal
        assert "--yes" in refusal
    assert app.list_executions(status="cancelled") == []

    done = cli("cancel", "-t", "mail", input="y\n")
    assert done.stdout.endswith("Cancelled 250 executions.\n")
    assert "250/250" in done.stderr
    assert [each.id for each in app.list_executions(status="pending")] == [spared.id]


def test_only_what_was_counted_is_cancelled(cli, app, monkeypatch):
    counted, late = app.invoke("mail"), []
    monkeypatch.setattr("click.confirm", lambda *_, **__: not late.append(app.invoke("mail")))
    cli("cancel", "--all")
    assert statuses(app, counted, *late) == ["cancelled", "pending"]


def test_a_busy_execution_waits_until_the_rest_are_cancelled(cli, app, engine, monkeypatch):
    busy, free = app.invoke_many("mail", [1, 2])
    cancel_many = actions.cancel_many

    def then_let_go(*args):
        verdicts = cancel_many(*args)
        holder.rollback()
        return verdicts

    with Session(engine) as holder:
        app.cancel(busy, session=holder)
        monkeypatch.setattr(actions, "cancel_many", then_let_go)
        assert cli.json("cancel", "--all", "-y")["cancelled"] == [str(free), str(busy)]


def test_an_order_number_neither_cancels_a_refund_nor_ships_a_refunded_order(cli, app, drain):
    refund = app.task(lambda ctx, charge: ctx.sleep("bank", "1d"), name="refund")

    @app.task
    def fulfil(ctx):
        ctx.step("charge", int, compensate=refund)
        ctx.invoke_and_wait("ship", "ship")

    order = app.invoke(fulfil, meta={"order": 1042})
    drain()
    assert cli.json("cancel", "1042", "-y") == {"cancelled": [str(order)], "skipped": []}
    drain()
    assert "nothing to cancel" in cli("cancel", "1042", "-y", code=1).stderr
    refusal = cli("retry", "1042", "--status", "cancelled", "-y", code=1).stderr
    assert "compensations have started" in refusal
    found = {each.task: each.status for each in app.list_executions()}
    assert found == {"fulfil": "cancelled", "ship": "cancelled", "refund": "waiting"}


def test_a_bulk_retry_leaves_what_was_cancelled_on_purpose(cli, app, drain, flaky):
    *failed, cancelled = app.invoke_many("flaky", [1, 2, 3], queue="default")
    app.cancel(cancelled)
    drain()
    flaky[:] = ["mended"]
    assert "Retry 2 executions?" in cli("retry", "--task", "flaky", input="y\n").stderr
    drain()
    assert statuses(app, *failed, cancelled) == ["completed", "completed", "cancelled"]
    assert flaky == ["mended", "second", "second"]
    assert cli("retry", "--task", "flaky").stdout == "Retried 0 executions.\n"


def test_retry_can_go_back_to_a_step(cli, app, drain, flaky):
    handle = app.invoke("flaky")
    drain()
    flaky[:] = ["mended"]
    assert "Its steps: 'first'" in cli("retry", handle, "--from-step", "frist", code=1).stderr
    cli("retry", handle, "--from-step", "first")
    drain()
    assert flaky == ["mended", "first", "second"]


def test_prune_removes_only_what_it_is_sure_of(cli, app, drain, clock):
    brief = app.task(lambda ctx: None, name="brief", remove_on_complete="1d")
    kept = app.task(lambda ctx: None, name="kept")

    @app.task
    def parent(ctx):
        ctx.invoke_and_wait("child", kept)
        ctx.sleep("nap", "1000d")

    app.emit("audited")
    for task in (brief, kept, parent):
        app.invoke(task)
    app.emit("still in the parent's reach")
    drain()
    clock.advance("100d")
    assert cli("prune").stdout == "Removed 1 execution and 0 events.\n"
    assert "kept for ever" in cli("prune", "--event-retention", "99d", input="n\n", code=1).stderr
    assert cli.json("prune", "--event-retention", "99d", "-y")["events"] == 1

    assert "Remove 2 executions" in cli("prune", "--older-than", "90d", input="n\n", code=1).stderr
    assert cli.json("prune", "--older-than", "101d", "-y")["executions"] == 0
    assert cli.json("prune", "--older-than", "90d", "-y")["executions"] == 1
    assert [each.task for each in app.list_executions()] == ["kept", "parent"]


def test_retry_is_forced_past_a_changed_state(app, cli, drain):
    billing = Billing(app)
    renewal = app.invoke("plan.renew", entity_id="a")
    app.invoke("plan.add_seat", entity_id="a")
    drain()
    billing.is_mended = True

    assert "--force" in cli("retry", renewal.id, code=1).stderr
    cli("retry", renewal.id, "--force")
    drain()

    assert (renewal.result(0), len(billing.charges)) == (None, 1)
