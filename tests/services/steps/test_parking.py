"""A first wait for an event suspends before it looks, and resumes with its event loaded."""

import pytest
import sqlalchemy as sa

from durable.models import Subscription
from durable.models.event import Receipt
from durable.runtime.worker import write_kinds
from durable.services.events.deliver import deliver_events
from durable.services.runs.outcomes import Park

pytestmark = pytest.mark.both_drivers(slow=True)


@pytest.fixture
def waiter(app):
    return app.task(lambda ctx, match=None: ctx.wait_for_event("w", "paid", match=match), name="w")


@pytest.fixture
def evaluated(monkeypatch):
    """The keys of the waits for which a handler's thread was held."""
    keys, evaluate = [], write_kinds.evaluate_waits

    def noted(conn, waits, poll):
        keys.extend(wait.key for wait in waits)
        return evaluate(conn, waits, poll)

    monkeypatch.setattr(write_kinds, "evaluate_waits", noted)
    return keys


@pytest.mark.parametrize("is_early", [True, False])
def test_the_usual_wait_holds_no_thread(app, engine, drain, waiter, evaluated, is_early):
    handle = app.invoke(waiter, {"order": 7})
    if not is_early:
        drain()
    app.emit("paid", {"order": 6})
    event = app.emit("paid", {"order": 7})
    drain()

    assert (handle.result(0), evaluated) == ({"order": 7}, [])
    with engine.connect() as conn:
        assert conn.execute(sa.select(Receipt.event_id, Receipt.key)).all() == [(event, "w")]
        assert not conn.execute(sa.select(Subscription)).all()


def test_an_event_delivered_just_before_the_suspension_is_not_missed(
    app, drain, waiter, monkeypatch
):
    settle, sent = write_kinds.settle, []

    def after_a_delivery(conn, outcomes, poll):
        if isinstance(getattr(outcomes[0], "transition", None), Park) and not sent:
            sent.append(app.emit("paid", 1))
            with app.database.pool.transaction() as other:
                deliver_events(other)
        return settle(conn, outcomes, poll)

    monkeypatch.setattr(write_kinds, "settle", after_a_delivery)
    handle = app.invoke(waiter)
    drain()

    assert sent
    assert handle.result(0) == 1


def test_an_event_that_was_there_already_costs_no_place_in_the_queue(app, drain, waiter):
    handle = app.invoke(waiter)
    place = app.get_execution(handle).run_at
    app.emit("paid", 1)
    drain()

    assert (handle.result(0), app.get_execution(handle).run_at) == (1, place)


def test_a_deploy_that_narrows_the_match_is_not_offered_the_wrong_event(app, drain):
    match = {"order": 7}
    handle = app.invoke(
        app.task(lambda ctx: ctx.wait_for_event("w", "paid", match=match), name="w")
    )
    drain()
    match["tenant"] = "ours"
    app.emit("paid", {"order": 7, "tenant": "theirs"})
    drain()
    app.emit("paid", {"order": 7, "tenant": "ours"})
    drain()

    assert handle.result(0) == match


def test_a_large_payload_is_left_to_the_handlers_thread(app, drain, waiter, evaluated):
    handle = app.invoke(waiter)
    app.emit("paid", "x" * 100_000)
    drain()

    assert (len(handle.result(0)), evaluated) == (100_000, ["w"])


def test_a_loop_is_not_replayed_for_each_event(app, drain):
    @app.task
    def listen(ctx):
        return [ctx.wait_for_event(f"w{n}", "paid") for n in range(10)]

    handle = app.invoke(listen)
    for n in range(10):
        app.emit("paid", n)
    drain()

    assert (handle.result(0), app.get_execution(handle).runs) == (list(range(10)), 2)


def test_an_event_that_a_new_wait_has_taken_is_not_given_to_the_old_one_too(app, drain):
    keys = ["old"]

    @app.task(strict_replay=False)
    def listen(ctx):
        return [ctx.wait_for_event(key, "paid") for key in keys]

    handle = app.invoke(listen)
    drain()
    keys.insert(0, "new")
    app.emit("paid", 1)
    app.emit("paid", 2)
    drain()

    assert handle.result(0) == [1, 2]
