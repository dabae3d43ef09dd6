"""A compensation that an operator has settled by hand counts as having run."""

import pytest

from durable import NotDismissable, NotRetryable, PermanentError, Retry
from durable.runtime.worker.maintenance import pruner


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def order(app, refunds):
    """Its payload says what goes wrong. Every refund fails until `refunds` has an entry."""

    @app.task
    def pay_out(ctx):
        if not refunds:
            raise PermanentError("the bank is down")
        refunds.append("by the task")

    @app.task(remove_on_fail="1d")
    def refund(ctx, charge):
        ctx.invoke_and_wait("pay out", pay_out)

    @app.task(retry=Retry(attempts=1), remove_on_fail="7d")
    def order(ctx, trouble):
        ctx.step("charge", lambda: 1 / (trouble != "lost reply"), compensate=refund)
        raise PermanentError("out of stock")

    return order


@pytest.mark.parametrize("trouble", ["failed refund", "lost reply"])
def test_nothing_runs_it_or_what_it_undoes_again(app, drain, clock, order, refunds, trouble):
    handle = app.invoke(order, trouble)
    drain()
    [owed] = app.list_executions(owed=True)
    refunds.append("by hand")
    app.dismiss(owed)
    app.dismiss(owed)

    assert app.list_executions(owed=True) == []
    assert app.get_execution(owed).is_dismissed
    assert "counts as settled by hand" in app.explain(owed)
    assert "falls to" not in app.explain(handle)
    for each in app.list_executions(status="failed"):
        with pytest.raises(NotRetryable, match="dismissed"):
            app.retry(each)

    # Retention takes it for one that has run, and that does not make its step undoubted.
    clock.advance("2d")
    pruner.prune(app.database.pool, None)
    assert app.list_executions(task="refund") == []
    with pytest.raises(NotRetryable, match="undone"):
        app.retry(handle)
    drain()
    assert refunds == ["by hand"]


def test_not_while_a_child_of_it_may_yet_make_the_refund(app, drain, order, refunds):
    app.invoke(order, "failed refund")
    drain()
    [owed] = app.list_executions(owed=True)
    [child] = app.list_executions(parent=owed)
    app.retry(child)
    with pytest.raises(NotDismissable, match="may yet undo the step"):
        app.dismiss(owed)
    assert not app.get_execution(owed).is_dismissed


def test_only_a_compensation_that_has_not_run_and_will_not_can_be(app, drain, order):
    handle = app.invoke(order, "failed refund")
    drain()
    [owed] = app.list_executions(owed=True)
    with pytest.raises(NotDismissable, match="is no compensation"):
        app.dismiss(handle)
    app.retry(owed)
    with pytest.raises(NotDismissable, match="is pending: cancel it first"):
        app.dismiss(owed)

    app.cancel(owed)
    app.dismiss(owed)
    assert app.get_execution(owed).is_dismissed
