"""A compensable step whose outcome was never stored is undone all the same, or shown."""

from contextlib import closing

import pytest

from durable import NotRetryable, PermanentError, Retry
from tests.support.barriers import eventually
from tests.support.by_hand import HandWorker


class Bank:
    """Each call of `charge` meets the next of `faults`, after its effect."""

    def __init__(self, app):
        self.calls, self.refunds, self.shipped, self.faults = 0, [], [], []
        self.worker = HandWorker(app)
        app.task(lambda ctx, charge: self.refunds.append(charge), name="refund")
        app.task(lambda ctx, payload=None: self.shipped.append("dead letter"), name="alarm")
        app.task(self.pay, name="pay", retry=Retry(attempts=1), dead_letter="alarm")
        app.task(self.pay, name="pay patiently", retry=Retry(attempts=2))

    def pay(self, ctx):
        ctx.step("reserve", lambda: "stock", compensate="refund")
        ctx.step("charge", self.charge, ctx, compensate="refund")
        ctx.step("ship", self.shipped.append, "parcel")

    def charge(self, ctx):
        self.calls += 1
        return (self.faults.pop(0)(ctx) if self.faults else None) or "charge-7"


def decline(ctx):
    raise ConnectionError("the bank is down")


@pytest.fixture
def bank(app, drain):
    bank = Bank(app)
    drain()
    with closing(bank.worker):
        yield bank


def interrupted(app, bank, *faults, task="pay", **options):
    bank.faults = list(faults)
    handle = app.invoke(task, **options)
    bank.worker.run(handle.id)
    return handle


def test_a_cancel_after_a_lost_worker_learns_the_result_and_undoes_it(app, drain, bank):
    handle = interrupted(app, bank, bank.worker.lose)
    assert [step.status for step in app.get_execution(handle).steps] == ["completed", "started"]
    assert (app.cancel(handle, reason="changed their mind"), app.cancel(handle)) == (True, False)
    assert 'only to learn whether step "charge" took effect' in app.explain(handle)
    drain()

    execution = app.get_execution(handle)
    assert (execution.status, execution.error) == ("cancelled", "changed their mind")
    assert (bank.calls, bank.refunds, bank.shipped) == (2, ["charge-7", "stock"], [])


def test_so_does_a_timeout_which_keeps_its_error_and_sends_one_dead_letter(app, drain, bank):
    handle = interrupted(app, bank, bank.worker.time_out)
    drain()

    execution = app.get_execution(handle)
    assert (execution.status, execution.error_type, execution.attempts) == (
        "failed",
        "TimeoutError",
        1,
    )
    assert (bank.refunds, bank.shipped) == (["charge-7", "stock"], ["dead letter"])


def test_so_does_a_supersede_before_its_successor_starts(app, drain, bank):
    interrupted(app, bank, bank.worker.lose, dedupe_key="order")
    app.invoke("pay", dedupe_key="order", supersede=True)
    bank.faults = [lambda ctx: None, lambda ctx: bank.shipped.append(list(bank.refunds))]
    drain()

    assert bank.shipped == [["charge-7", "stock"], "parcel"]


def test_so_does_a_parents_cancel_and_dropping_the_queue(app, drain, bank):
    parent = app.task(lambda ctx: ctx.invoke_and_wait("child", "pay"), name="parent")
    handle = app.invoke(parent)
    bank.worker.run(handle.id)
    bank.faults = [bank.worker.lose]
    bank.worker.run(app.list_executions(parent=handle)[0].id)
    app.cancel(handle)
    with pytest.raises(NotRetryable, match="still stopping"):
        app.retry(handle)
    app.drop_queue("default", force=True)
    drain()

    assert (bank.refunds, app.list_executions(task="pay")) == (["charge-7", "stock"], [])


def test_a_step_that_a_checkpoint_cut_short_is_in_doubt_too(app, drain, bank):
    interrupted(app, bank, lambda ctx: app.cancel(ctx.execution_id) and eventually(ctx.checkpoint))
    drain()

    assert (bank.calls, bank.refunds) == (2, ["charge-7", "stock"])


def test_a_cancel_does_not_start_a_step_that_failed_or_never_began(app, drain, bank):
    backing_off = interrupted(app, bank, decline, task="pay patiently")
    assert app.cancel(backing_off)
    assert app.cancel(app.invoke("pay"))
    drain()

    assert (bank.calls, bank.refunds) == (1, ["stock"])


def test_a_later_failure_does_not_lift_the_doubt(app, drain, bank):
    handle = interrupted(app, bank, bank.worker.lose, decline, task="pay patiently")
    bank.worker.run(handle.id)
    app.cancel(handle)
    drain()

    assert (bank.calls, bank.refunds) == (3, ["charge-7", "stock"])


@pytest.mark.parametrize(
    "last_try",
    [
        lambda bank: decline,
        lambda bank: bank.worker.time_out,
        lambda bank: lambda ctx: Retry(delay=5),
    ],
    ids=["raises", "times out", "is blocked"],
)
def test_a_last_try_that_fails_is_shown_as_a_failed_compensation(app, drain, bank, last_try):
    handle = interrupted(app, bank, bank.worker.lose, lambda ctx: last_try(bank)(ctx) and None)
    app.cancel(handle)
    bank.worker.run(handle.id)
    drain()

    assert app.get_execution(handle).status == "cancelled"
    assert (bank.calls, bank.refunds) == (2, ["stock"])
    [owed] = app.list_executions(parent=handle, status="failed")
    assert (owed.role, owed.origin["compensates"]) == ("compensation", "charge")
    assert "may have taken effect" in app.explain(handle)
    with pytest.raises(NotRetryable, match="by hand"):
        app.retry(owed)


def test_a_retry_keeps_the_doubt(app, drain, bank):
    handle = interrupted(app, bank, bank.worker.lose, decline)
    bank.worker.run(handle.id)
    app.retry(handle)
    assert app.list_executions(parent=handle, task="refund") == []
    app.cancel(handle)
    drain()

    assert bank.refunds == ["charge-7", "stock"]


def test_marks_do_not_renew_a_steps_attempts(app, drain, clock, bank):
    handle = interrupted(app, bank, decline, decline, decline, task="pay patiently")
    clock.advance("1m")
    drain()

    assert (app.get_execution(handle).status, bank.calls) == ("failed", 2)
    assert [each.status for each in app.list_executions(parent=handle)] == ["completed"]


def test_an_unstorable_result_has_happened_and_no_handler_can_hide_it(app, drain, bank):
    class Receipt:
        def __repr__(self):
            return "<receipt 7>"

    @app.task
    def dunning(ctx):
        for n in range(4):
            try:
                return ctx.step(f"charge-{n}", bank.charge, ctx, compensate="refund")
            except Exception:
                continue
        raise PermanentError("unpaid")

    handle = interrupted(app, bank, lambda ctx: Receipt(), task=dunning)
    drain()
    assert (bank.calls, bank.refunds) == (1, [])
    assert 'step "charge-0" took effect' in app.get_execution(handle).error
    [owed] = app.list_executions(parent=handle, status="failed")
    assert (owed.payload, "<receipt 7>" in owed.error) == ("<receipt 7>", True)

    with pytest.raises(NotRetryable, match="from_step='charge-0'"):
        app.retry(handle)
    app.retry(handle, from_step="charge-0")
    drain()
    assert (handle.result(0), app.get_execution(owed).status) == ("charge-7", "failed")
