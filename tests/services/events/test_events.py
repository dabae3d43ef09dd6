"""Events: looked back for, matched, read once each and in order, and raced."""

from datetime import timedelta
from uuid import UUID

import pytest
import sqlalchemy as sa
from pydantic import BaseModel

from durable import Retry, WaitTimeout
from durable.models import Event, Subscription

pytestmark = pytest.mark.both_drivers


def or_timeout(ctx, key, event="paid", **options):
    try:
        return ctx.wait_for_event(key, event, **{"timeout": "1h"} | options)
    except WaitTimeout:
        return "timeout"


@pytest.fixture
def waiter(app):
    return app.task(lambda ctx, match=None: or_timeout(ctx, "w", match=match), name="waiter")


def test_an_event_wakes_everyone_that_it_matches_and_nobody_else(app, drain, waiter):
    matches = [None, {"order": 7}, {"order": 7.0, "ok": True}, {"order": "7"}, {"missing": None}]
    handles = app.invoke_many(waiter, matches)
    drain()
    app.emit("paid", {"order": 7, "ok": True})
    app.emit("unpaid", {"order": "7"})
    drain()

    executions = [app.get_execution(handle) for handle in handles]
    assert [e.result for e in executions[:3]] == [{"order": 7, "ok": True}] * 3
    assert [(e.status, e.runs) for e in executions[3:]] == [("waiting", 1)] * 2


class Payment(BaseModel):
    charge: UUID


def test_a_model_is_matched_by_its_fields_and_read_back_by_its_type(app, drain):
    @app.task
    def waiter(ctx) -> Payment:
        return ctx.wait_for_event("w", "paid", match={"charge": UUID(int=7)}, returns=Payment)

    handle = app.invoke(waiter)
    app.emit("paid", Payment(charge=UUID(int=6)))
    app.emit("paid", Payment(charge=UUID(int=7)))
    drain()

    assert handle.result(0) == Payment(charge=UUID(int=7))


def test_an_addressed_event_reaches_only_its_recipient(app, drain, waiter):
    recipient, bystander = app.invoke_many(waiter, [None, None])
    drain()
    app.emit("paid", "yours", to=recipient)
    latecomer = app.invoke(waiter)
    drain()

    assert recipient.result(0) == "yours"
    assert {app.get_execution(h).status for h in (bystander, latecomer)} == {"waiting"}


def test_a_wait_looks_back_to_the_start_of_the_invoking_transaction(app, engine, drain, waiter):
    app.emit("paid", "too early")
    with engine.begin() as conn:
        conn.execute(sa.select(1))
        app.emit("paid", "the webhook beat the invoke")
        handle = app.invoke(waiter, session=conn)
    drain()

    assert handle.result(0) == "the webhook beat the invoke"


def test_since_looks_further_back(app, drain, clock):
    for payload in ("old", "recent"):
        app.emit("paid", payload)
        clock.advance("1d")
    since = clock.now() - timedelta(hours=36)
    handle = app.invoke(app.task(lambda ctx: or_timeout(ctx, "w", since=since), name="waiter"))
    drain()

    assert handle.result(0) == "recent"


def test_an_event_that_commits_after_the_wait_began_is_delivered(app, engine, drain):
    handle = app.invoke(app.task(lambda ctx: [or_timeout(ctx, key) for key in "ab"], name="w"))
    with engine.begin() as conn:
        app.emit("paid", "emitted first", session=conn)
        app.emit("paid", "committed first")
        drain()
    drain()

    assert handle.result(0) == ["committed first", "emitted first"]


def test_a_rolled_back_event_never_happened(app, engine, drain, waiter):
    handle = app.invoke(waiter)
    with engine.connect() as conn:
        app.emit("paid", session=conn)
    drain()

    assert app.get_execution(handle).status == "waiting"


@pytest.mark.parametrize(("late_by", "expected"), [(0, None), (1, "timeout")])
def test_an_event_counts_up_to_and_at_the_deadline(
    app, engine, drain, clock, waiter, late_by, expected
):
    handle = app.invoke(waiter)
    drain()
    app.emit("paid", None)
    deadline = app.get_execution(handle).steps[0].deadline
    with engine.begin() as conn:
        conn.execute(sa.update(Event).values(emitted_at=deadline + late_by * deadline.resolution))
    clock.advance("1d")
    drain()

    assert handle.result(0) == expected


def test_a_timeout_stays_one_and_the_late_event_serves_the_next_wait(app, engine, drain, clock):
    handle = app.invoke(app.task(lambda ctx: [or_timeout(ctx, key) for key in "abcde"], name="w"))
    drain()
    with engine.begin() as conn:
        app.emit("paid", "uncommitted at the deadline", session=conn)
        clock.advance("1h")
        drain()
    for _ in range(4):
        drain()
        clock.advance("1h")

    assert handle.result(0) == ["timeout", "uncommitted at the deadline", *["timeout"] * 3]


def test_a_loop_reads_each_event_once_and_in_order(app, drain):
    handle = app.invoke(app.task(lambda ctx: [or_timeout(ctx, str(n)) for n in range(6)], name="w"))
    for n in range(6):
        for payload in (n, "a repeat"):
            app.emit("paid", payload, to=handle if n % 2 else None, dedupe_key=str(n))
        if n == 2:
            drain()
    drain()

    assert handle.result(0) == list(range(6))


def test_concurrent_emits_of_one_key_make_one_event(app, threads):
    assert len(set(threads.map(lambda _: app.emit("paid", dedupe_key="k"), range(16)))) == 1


def test_the_earlier_event_wins_a_race_and_the_loser_is_kept(app, engine, drain, clock):
    winners = []

    @app.task
    def racer(ctx):
        branches = {name: ctx.subscribe(name, name) for name in ("paid", "disputed")}
        winner = ctx.wait_for_any("race", branches)
        winners.append((winner.key, winner.result()))
        ctx.sleep("nap", "1m")
        return or_timeout(ctx, "later")

    handle = app.invoke(racer)
    drain()
    app.emit("disputed", 1)
    app.emit("paid", 2)
    drain()
    assert app.get_execution(handle).subscriptions == []
    clock.advance("1m")
    drain()

    assert (winners, handle.result(0)) == ([("disputed", 1)] * 2, 2)


def test_an_execution_can_be_raced_again_and_an_ending_leaves_no_subscription(app, engine, drain):
    child = app.task(lambda ctx: "done", name="child", queue="later")

    @app.task
    def racer(ctx):
        ctx.subscribe("unused", "silent")
        handle = ctx.invoke("child", child)
        first = ctx.wait_for_any("first", {"child": handle}, timeout=0)
        with pytest.raises(WaitTimeout):
            first.result()
        return first.key, ctx.wait_for_any("second", {"child": handle}).result()

    handle = app.invoke(racer)
    drain(queues="default")
    drain()

    assert handle.result(0) == ("timeout", "done")
    with engine.connect() as conn:
        assert conn.execute(sa.select(Subscription)).all() == []


def races_a_closed_subscription(ctx):
    branches = {"paid": ctx.subscribe("paid", "paid")}
    ctx.wait_for_any("earlier", branches, timeout=0)
    ctx.wait_for_any("race", branches)


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (lambda ctx: ctx.wait_for_any("race", {}), 'wait_for_any "race" has no open branch'),
        (races_a_closed_subscription, 'wait_for_any "race" has no open branch'),
        (lambda ctx: ctx.wait_for_any("r", {"timeout": ctx.subscribe("s", "e")}), "rename it"),
    ],
)
def test_a_race_that_cannot_be_won_is_refused_at_once(app, drain, handler, message):
    handle = app.invoke(app.task(handler, name="racer"))
    drain()

    execution = app.get_execution(handle)
    assert execution.status == ("pending" if execution.steps else "failed")
    assert message in (execution.blocked_reason or execution.error)


@pytest.mark.parametrize("pause", ["sleep", "backoff"])
def test_what_arrives_during_a_pause_is_kept_and_does_not_cut_it_short(app, drain, clock, pause):
    child = app.task(lambda ctx: "result", name="child")

    def fail_first(attempt):
        assert attempt > 1

    @app.task(retry=Retry(delay="1h"))
    def waiter(ctx):
        paid, handle = ctx.subscribe("paid", "paid"), ctx.invoke("child", child)
        ctx.sleep("nap", "1h") if pause == "sleep" else ctx.step("flaky", fail_first, ctx.attempt)
        return ctx.wait_for_any("a", {"paid": paid}).result(), ctx.wait_for_result("b", handle)

    handle = app.invoke(waiter)
    drain()
    app.emit("paid", "event")
    drain()
    assert app.get_execution(handle).runs == 1
    clock.advance("1h")
    drain()

    assert handle.result(0) == ("event", "result")


def test_a_handler_emits_once_however_often_it_replays(app, engine, drain, clock):
    @app.task
    def emitter(ctx):
        event_id = ctx.emit("tell", "paid", 7)
        ctx.sleep("nap", "1m")
        return event_id

    handle = app.invoke(emitter)
    drain()
    clock.advance("1m")
    drain()

    with engine.connect() as conn:
        assert conn.scalars(sa.select(Event.id)).all() == [handle.result(0)]


def test_each_matching_event_starts_one_execution_among_several_workers(app, start_worker):
    @app.task(on_event="paid", match={"big": True})
    def audit(ctx, payment):
        pass

    workers = [start_worker() for _ in range(3)]
    for n in range(60):
        app.emit("paid", {"n": n, "big": n % 2 == 0})
    for worker in workers:
        worker.drain()

    started = app.list_executions(status="completed")
    assert sorted(execution.payload["n"] for execution in started) == list(range(0, 60, 2))
