"""A retry during a backoff tries now."""

import pytest

from durable import Call, NotRetryable, Retry, Snooze
from durable.services import actions

SLOWLY = Retry(attempts=3, delay="1h", max_delay="1h")


@pytest.mark.both_drivers
@pytest.mark.parametrize("where", ["handler", "step", "branch", "snooze"])
def test_it_is_tried_at_once_under_the_same_key(app, drain, where):
    keys = []

    @app.task(retry=SLOWLY)
    def order(ctx):
        def charge():
            keys.append(None if where == "handler" else ctx.idempotency_key)
            if len(keys) == 1:
                raise Snooze("1h") if where == "snooze" else ConnectionError

        if where == "handler":
            charge()
        elif where == "branch":
            ctx.parallel("all", [Call(charge)])
        else:
            ctx.step("charge", charge)

    handle = app.invoke(order)
    drain()
    assert [each.id for each in app.list_executions(backing_off=True)] == [handle.id]
    with pytest.raises(NotRetryable, match="backing off, and has not ended"):
        app.retry(handle, from_step="charge")
    app.retry(handle)
    drain()
    assert keys == [keys[0]] * 2
    assert app.get_execution(handle).status == "completed"


def test_no_sleep_or_delay_is_cut_short(app, drain):
    nap = app.task(lambda ctx: ctx.sleep("nap", "1h"), name="nap")
    handles = app.invoke(nap), app.invoke(nap, delay="1h")
    drain()
    assert app.list_executions(backing_off=True) == []
    for handle in handles:
        with pytest.raises(NotRetryable, match="or one that is backing off"):
            app.retry(handle)


def test_a_second_click_spends_no_attempt_and_reopens_nothing(app, drain):
    handle = app.invoke(app.task(lambda: 1 / 0, name="divide", retry=SLOWLY))

    def click(runs):
        [(_, why)] = actions.try_now_each(app.database.writing, [handle.id], runs)
        drain()
        return why, app.get_execution(handle).runs

    drain()
    assert [click(1), click(1)] == [(None, 2), ("it has been tried since", 2)]
    assert [click(2), click(None)] == [(None, 3), ("it has been tried since", 3)]
    assert app.get_execution(handle).status == "failed"
