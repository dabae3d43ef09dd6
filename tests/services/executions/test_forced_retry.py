"""Retrying a call whose entity's state has changed, and advice that says what it repeats."""

import pytest

from durable import ExecutionFailed, NotRetryable, PermanentError
from tests.support.billing import Billing


@pytest.fixture
def billing(app):
    return Billing(app)


@pytest.fixture
def renewal(app, billing, drain):
    renewal = app.invoke("plan.renew", entity_id="a")
    drain()
    billing.is_mended = True
    return renewal


def test_a_forced_call_keeps_its_charge_and_the_other_calls_changes(app, billing, renewal, drain):
    app.invoke("plan.add_seat", entity_id="a")
    drain()
    advice = r"retry\(force=True\).*from_step='charge'\. That repeats the effects of 'charge'$"
    with pytest.raises(NotRetryable, match=advice):
        app.retry(renewal)

    app.invoke("plan.add_seat", entity_id="a")  # ahead of it in the line
    app.retry(renewal, force=True)
    drain()

    state = app.get_state("plan", "a")
    assert (state.seats, state.paid, len(billing.charges)) == (3, [10], 1)


def test_force_keeps_the_defaults_that_the_steps_saw(app, billing, renewal, drain):
    app.retry(renewal, force=True)
    drain()

    assert billing.charges == [app.get_state("plan", "a").token]


def test_a_retry_that_is_overtaken_in_line_names_force(app, billing, renewal, drain):
    app.invoke("plan.add_seat", entity_id="a")
    app.retry(renewal)
    drain()
    with pytest.raises(ExecutionFailed, match=r"retry\(force=True\)"):
        renewal.result(0)

    app.retry(renewal, force=True)
    drain()

    assert (app.get_state("plan", "a").paid, len(billing.charges)) == ([10], 1)


def test_force_reaches_the_call_that_a_parent_awaits(app, billing, drain):
    monthly = app.task(
        lambda ctx: ctx.invoke_and_wait("pay", "plan.renew", entity_id="a"), name="m"
    )
    parent = app.invoke(monthly)
    drain()
    app.invoke("plan.add_seat", entity_id="a")
    drain()
    billing.is_mended = True
    with pytest.raises(NotRetryable, match=r"force=True.*repeats whatever.*from_step='pay'"):
        app.retry(parent)

    app.retry(parent, force=True)
    drain()

    assert (parent.result(0), len(billing.charges)) == (None, 1)


def test_force_does_not_keep_a_charge_that_was_refunded(app, billing, drain):
    app.task(lambda ctx, amount: None, name="refund")
    renewal = app.invoke("plan.renew", "refund", entity_id="a")
    drain()

    with pytest.raises(NotRetryable, match="compensations have started"):
        app.retry(renewal, force=True)


def test_the_advice_to_start_afresh_names_what_nothing_undoes(app, drain):
    app.task(lambda ctx, _: None, name="release")

    @app.task
    def order(ctx):
        ctx.step("reserve", lambda: 1, compensate="release")
        ctx.now("when")
        ctx.step("charge", lambda: 2)
        raise PermanentError

    handle = app.invoke(order)
    drain()

    with pytest.raises(NotRetryable, match=r"afresh\. That repeats the effects of 'charge'$"):
        app.retry(handle)
