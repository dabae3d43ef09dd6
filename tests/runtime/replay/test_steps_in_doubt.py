"""A compensable step whose outcome was never stored is undone all the same, or shown."""

from contextlib import closing

import pytest

from durable import Call, NotRetryable, PermanentError, Retry, RetryAfter, StepFailed
from tests.support.barriers import eventually
from tests.support.by_hand import HandWorker

pytestmark = pytest.mark.both_drivers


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


def raising(error):
    def fault(ctx):
        raise error

    return fault


def notices(app):
    return [each.origin["compensates"] for each in app.list_executions(owed=True)]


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


def test_a_cancel_does_not_start_a_step_that_had_no_effect_or_never_began(app, drain, bank):
    backing_off = interrupted(app, bank, raising(RetryAfter("1m")), task="pay patiently")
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
    assert (bank.refunds, notices(app)) == (["stock"], ["charge"])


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


@pytest.mark.parametrize("when", ["at once", "in its own last try"])
@pytest.mark.parametrize("step", [1, -1], ids=["before it", "after it"])
def test_an_unstorable_branch_leaves_another_its_last_try(app, drain, bank, when, step):
    faults = [] if when == "at once" else [TimeoutError]

    def reserve():
        if faults:
            raise faults.pop()
        eventually(lambda: bank.calls)
        return object()

    @app.task(retry=Retry(delay="1h"))
    def pay_once(ctx):
        calls = [Call(reserve, compensate="refund"), Call(bank.charge, ctx, compensate="refund")]
        try:
            ctx.parallel("all", calls[::step], concurrency=2 if when == "at once" else 1)
        except Exception:
            bank.shipped.append("paid another way")

    handle = interrupted(app, bank, raising(TimeoutError()), task=pay_once)
    app.cancel(handle)  # too late if it has failed
    drain()

    assert app.get_execution(handle).status == ("failed" if when == "at once" else "cancelled")
    assert (bank.calls, bank.refunds, bank.shipped) == (2, ["charge-7"], [])
    [owed] = app.list_executions(owed=True)
    assert "its result could not be stored" in owed.error


@pytest.mark.parametrize("is_branch", [False, True])
def test_a_cancel_in_the_backoff_after_an_error_learns_the_result(app, drain, bank, is_branch):
    @app.task
    def pay_once(ctx):
        if is_branch:
            return ctx.parallel("all", [Call(bank.charge, ctx, compensate="refund")])
        return ctx.step("charge", bank.charge, ctx, compensate="refund")

    handle = interrupted(app, bank, raising(TimeoutError()), task=pay_once)
    assert "is backing off" in app.explain(handle)
    app.cancel(handle)
    drain()

    assert app.get_execution(handle).status == "cancelled"
    assert (bank.calls, bank.refunds, notices(app)) == (2, ["charge-7"], [])


@pytest.mark.parametrize(
    ("errors", "is_owed"),
    [
        ([TimeoutError(), TimeoutError()], True),
        ([TimeoutError(), PermanentError("declined")], True),
        ([TimeoutError(), RetryAfter(0)], True),
        ([RetryAfter(0), TimeoutError()], True),
        ([ExceptionGroup("both", [PermanentError(), TimeoutError()])], True),
        ([PermanentError("declined")], False),
        ([KeyError("no such card")], False),
        ([RetryAfter(0), RetryAfter(0)], False),
    ],
)
def test_an_error_clears_only_its_own_try(app, drain, bank, errors, is_owed):
    policy = Retry(attempts=2, delay=0, unless=(KeyError,))
    task = app.task(bank.pay, name="pay at once", retry=policy)
    handle = interrupted(app, bank, *map(raising, errors), task=task)
    drain()

    assert (app.get_execution(handle).status, bank.calls) == ("failed", len(errors))
    assert (bank.refunds, notices(app)) == (["stock"], ["charge"] * is_owed)


def test_a_transaction_that_raises_is_not_in_doubt(app, drain, bank):
    @app.task(retry=Retry(attempts=1))
    def debit(ctx):
        ctx.transaction("debit", decline, compensate="refund")

    handle = app.invoke(debit)
    drain()
    assert (app.get_execution(handle).status, notices(app)) == ("failed", [])


@pytest.mark.parametrize("ending", ["completes", "continues", "is retried", "is cancelled"])
def test_a_doubt_is_shown_however_the_execution_ends(app, drain, clock, bank, ending):
    @app.task(retry=Retry(attempts=1), remove_on_complete=0)
    def pay_somehow(ctx, is_paid=False):
        if is_paid:
            return ctx.sleep("nap", "1h")
        with pytest.raises(StepFailed):
            ctx.step("card", bank.charge, ctx, compensate="refund")
        ctx.step("invoice", str, "invoice-1", compensate="refund")
        ctx.sleep("nap", "1m")
        if ending == "continues":
            ctx.continue_as_new(True)

    handle = interrupted(app, bank, decline, task=pay_somehow)
    if ending in ("is retried", "is cancelled"):
        app.cancel(handle)
    if ending == "is retried":
        app.retry(handle)
    clock.advance("1m")
    drain()
    if ending == "continues":  # the notice is about a step that no retry can reach any more
        app.cancel(handle)
        app.retry(handle)
        drain()
        clock.advance("1h")
        drain()

    is_undone = ending == "is cancelled"
    assert app.get_execution(handle).status == ("cancelled" if is_undone else "completed")
    assert (bank.calls, bank.refunds, notices(app)) == (1, ["invoice-1"] * is_undone, ["card"])
    assert 'step "card" may have taken effect' in app.explain(handle)


@pytest.mark.parametrize("deploy", ["drops the step", "drops its compensation"])
def test_a_deploy_does_not_lift_a_doubt(app, drain, clock, bank, deploy):
    deployed = []

    @app.task(retry=Retry(attempts=2))
    def pay_once(ctx):
        if "drops the step" not in deployed:
            ctx.step("charge", bank.charge, ctx, compensate=None if deployed else "refund")

    interrupted(app, bank, decline, decline, task=pay_once)
    deployed.append(deploy)
    clock.advance("1m")
    drain()
    assert notices(app) == ["charge"]


def test_a_retry_withdraws_the_notice_and_tries_again_under_the_same_key(app, drain, bank):
    keys = []

    def note_key(ctx):
        keys.append(ctx.idempotency_key)

    handle = interrupted(app, bank, lambda ctx: note_key(ctx) or decline(ctx), note_key)
    assert notices(app) == ["charge"]
    app.retry(handle)
    assert notices(app) == []
    drain()

    assert (app.get_execution(handle).status, bank.refunds, notices(app)) == ("completed", [], [])
    assert keys == [keys[0]] * 2
