"""A paused execution starts nothing until it is resumed, and loses nothing meanwhile."""

import asyncio
from datetime import timedelta
from uuid import uuid4

import pytest
import sqlalchemy as sa

from durable import (
    Call,
    ExecutionNotFound,
    NotRetryable,
    PermanentError,
    Retry,
    WaitTimeout,
    services,
)
from durable.services import reset
from durable.services.executions.fence import Verdict
from durable.services.executions.pause import try_pause, try_resume
from durable.services.runs.outcomes import Lost, Release
from durable.sql.contention import Busy
from tests.support.barriers import eventually
from tests.support.interleaving import every_interleaving

HOUR = timedelta(hours=1)


@pytest.fixture
def did():
    return []


@pytest.fixture
def work(app, did):
    @app.task
    def work(ctx, name):
        did.append(name)

    return work


def status(app, execution):
    row = app.get_execution(execution)
    return "paused" if row.is_paused else row.status


def test_it_does_not_start_whatever_time_passes_or_worker_starts(app, drain, clock, work, did):
    now, later = app.invoke(work, "now"), app.invoke(work, "later", delay="1h")
    assert [app.pause(now), app.pause(later), app.pause(now)] == [True, True, False]
    clock.advance(2 * HOUR)
    drain()
    drain()
    assert did == []
    assert [each.runs for each in app.list_executions(paused=True)] == [0, 0]
    assert "starts when it is resumed" in app.explain(later)
    assert app.queue_stats()["default"].ready == 0
    with app.database.pool.transaction() as conn:
        assert (reset.next_timer(conn), reset.is_any_pausing(conn)) == (None, False)
    with pytest.raises(WaitTimeout, match="has been paused since"):
        now.result(0)

    assert [app.resume(now), app.resume(later), app.resume(now)] == [True, True, False]
    drain()
    assert sorted(did) == ["later", "now"]
    assert [app.pause(now), app.resume(now)] == [False, False]
    for verb in (app.pause, app.resume):
        with pytest.raises(ExecutionNotFound):
            verb(uuid4())


def test_resuming_cuts_no_sleep_short(app, drain, clock):
    handle = app.invoke(app.task(lambda ctx: ctx.sleep("nap", "1h"), name="nap"))
    drain()
    app.pause(handle)
    assert "; it is sleeping" in app.explain(handle)
    app.resume(handle)
    drain()
    assert app.get_execution(handle).runs == 1
    clock.advance(HOUR)
    drain()
    assert status(app, handle) == "completed"


NEXT = {
    "step": lambda ctx, act: ctx.step("next", act, "next", compensate="work"),
    "transaction": lambda ctx, act: ctx.transaction("next", lambda session: act("next")),
    "parallel": lambda ctx, act: ctx.parallel("next", [Call(act, "next")]),
    "invoke": lambda ctx, act: ctx.invoke("next", "work", "next"),
    "keyed invoke": lambda ctx, act: ctx.invoke("next", "work", "next", dedupe_key="k"),
    "invoke and wait": lambda ctx, act: ctx.invoke_and_wait("next", "work", "next"),
    "map": lambda ctx, act: ctx.map("next", "work", ["next"], concurrency=1),
    "emit": lambda ctx, act: ctx.emit("next", "go"),
}


@pytest.mark.both_drivers
@pytest.mark.parametrize("call", NEXT)
def test_a_run_that_has_not_heard_of_it_starts_nothing(app, drain, engine, work, did, call):
    app.task(lambda ctx, event: did.append("next"), name="listen", on_event="go")

    @app.task
    def order(ctx):
        if not did:
            did.append("body")
            with engine.begin() as conn:
                services.pause(conn, ctx.execution_id)
        NEXT[call](ctx, did.append)

    handle = app.invoke(order)
    drain()
    row = app.get_execution(handle)
    assert (did, row.is_paused, row.attempts) == (["body"], True, 0)
    assert [step.kind for step in row.steps] in ([], ["parallel"])
    app.resume(handle)
    drain()
    assert (did, status(app, handle)) == (["body", "next"], "completed")


@pytest.mark.both_drivers
@pytest.mark.parametrize("is_parallel", [False, True])
def test_running_steps_finish_undisturbed(app, start_worker, gate, did, is_parallel):
    @app.task
    def order(ctx):
        def slow(name):
            gate.pass_through()
            ctx.checkpoint()
            ctx.publish(name)
            did.append((name, ctx.cancelled))

        if is_parallel:
            ctx.parallel("all", [Call(slow, name) for name in "abc"], concurrency=2)
        else:
            for name in "abc":
                ctx.step(name, slow, name)

    handle = app.invoke(order)
    start_worker()
    gate.await_arrival(1 + is_parallel)
    app.pause(handle)
    assert "stops before its next step" in app.explain(handle)
    gate.open()
    eventually(lambda: status(app, handle) == "paused" and not app.get_execution(handle).worker_id)
    assert sorted(did) == [("a", False), ("b", False)][: 1 + is_parallel]
    app.resume(handle)
    handle.result("30s")
    assert sorted(did) == [(name, False) for name in "abc"]


def test_an_overlapping_step_finishes_though_another_is_held(app, start_worker, gate, did):
    @app.task
    async def order(ctx):
        async def slow():
            await asyncio.to_thread(gate.pass_through)
            did.append("slow")

        async def chain():
            await ctx.step("first", gate.await_arrival)
            await ctx.step("pause", app.pause, ctx.execution_id)
            await ctx.step("held", did.append, "held")

        await asyncio.gather(ctx.step("slow", slow), chain())

    handle = app.invoke(order)
    start_worker()
    eventually(lambda: "pause" in [step.key for step in app.get_execution(handle).steps])
    gate.open()
    eventually(lambda: not app.get_execution(handle).worker_id)
    assert did == ["slow"]
    app.resume(handle)
    handle.result("30s")
    assert did == ["slow", "held"]


@pytest.mark.parametrize(("sent_after", "outcome"), [(0, "yes"), (2, "too late")])
def test_a_wait_is_decided_by_what_came_first_meanwhile(app, drain, clock, sent_after, outcome):
    @app.task
    def order(ctx):
        try:
            return ctx.wait_for_event("approval", "approved", timeout="1h")
        except WaitTimeout:
            return "too late"

    handle = app.invoke(order)
    drain()
    app.pause(handle)
    clock.advance(sent_after * HOUR)
    app.emit("approved", "yes", to=handle)
    clock.advance(3 * HOUR)
    drain()
    assert status(app, handle) == "paused"
    app.resume(handle)
    drain()
    assert handle.result(0) == outcome
    assert ('never read event "approved"' in app.explain(handle)) == (outcome == "too late")


def test_linked_children_are_held_and_one_paused_apart_stays_so(app, drain, clock, work, did):
    @app.task
    def order(ctx):
        ctx.invoke("free", work, "free", delay="1h")
        for name in ("linked", "apart"):
            ctx.invoke(name, work, name, delay="1h", cancel_with_parent=True)
        ctx.sleep("nap", "1d")

    handle = app.invoke(order)
    drain()
    children = {each.payload: each for each in app.list_executions(parent=handle)}
    app.pause(children["apart"])
    app.pause(handle)
    clock.advance(HOUR)
    drain()
    assert did == ["free"]
    assert f"with its parent {handle.id}" in app.explain(children["linked"])
    app.resume(handle)
    drain()
    assert (did, status(app, children["apart"])) == (["free", "linked"], "paused")


def test_a_parent_that_completes_under_a_pause_still_resumes_its_child(app, drain, work, did):
    @app.task
    def order(ctx):
        ctx.invoke("child", work, "child", cancel_with_parent=True, delay="1h")
        ctx.step("last", app.pause, ctx.execution_id)

    handle = app.invoke(order)
    drain()
    [child] = app.list_executions(paused=True)
    assert status(app, handle) == "completed"
    assert app.resume(handle)
    assert status(app, child) == "pending"


def test_a_map_starts_no_more_children_and_a_retried_one_is_held(app, drain, did):
    @app.task
    def item(ctx, n):
        did.append(n)
        if did == [0]:
            app.pause(handle)
            raise PermanentError("not now")

    handle = app.invoke(
        app.task(lambda ctx: ctx.map("all", item, [0, 1], concurrency=1), name="many")
    )
    drain()
    [first] = app.list_executions(parent=handle)
    app.retry(first)
    drain()
    assert (did, status(app, first)) == ([0], "paused")
    app.resume(handle)
    drain()
    assert (did, status(app, handle)) == ([0, 0, 1], "completed")


def test_resuming_starts_the_next_child_of_a_map(app, drain, did):
    @app.task
    def item(ctx, n):
        did.append(n)
        if n == 0:
            app.pause(handle)

    handle = app.invoke(
        app.task(lambda ctx: ctx.map("all", item, [0, 1], concurrency=1), name="many")
    )
    drain()
    assert len(app.list_executions(parent=handle)) == 1
    app.resume(handle)
    drain()
    assert (did, status(app, handle)) == ([0, 1], "completed")


def test_it_keeps_no_permit_from_others(app, drain, clock, did):
    bank = app.limit("bank", rate=(1, "1h"))
    pay = app.task(lambda ctx, n: ctx.step("pay", did.append, n, limit=bank), name="pay")
    handles = [(app.invoke(pay, n), drain())[0] for n in range(3)]
    app.pause(handles[1])
    clock.advance(HOUR)
    drain()
    assert did == [0, 2]
    app.resume(handles[1])
    clock.advance(HOUR)
    drain()
    assert did == [0, 2, 1]


def test_a_call_keeps_its_place_in_its_line(app, drain, did):
    account = app.entity("account", dict)
    add = account.task(lambda ctx, n: did.append(n), name="add")
    calls = [app.invoke(add, n, entity_id=7) for n in range(3)]
    app.pause(calls[1])
    drain()
    assert did == [0]
    assert "has been paused" in app.explain(calls[2])
    app.resume(calls[1])
    drain()
    assert did == [0, 1, 2]


def test_a_batch_goes_without_it(app, drain, clock, did):
    @app.batch_task(size=3, wait="1s")
    def send(ctx, payloads):
        did.append(sorted(payloads))

    handles = app.invoke_many(send, [0, 1, 2], delay="1m")
    app.pause(handles[1])
    clock.advance(HOUR)
    drain()
    app.resume(handles[1])
    clock.advance(HOUR)
    drain()
    assert did == [[0, 2], [1]]


@pytest.mark.parametrize("how", ["cancel", "deadline", "supersede"])
def test_it_still_ends_with_a_last_try_and_is_undone(app, drain, clock, work, did, how):
    def charge():
        did.append("charge")
        if len(did) == 1:
            raise TimeoutError
        return "refund"

    @app.task(retry=Retry(attempts=3, delay="1d", max_delay="1d"))
    def order(ctx, charges):
        if charges:
            ctx.step("charge", charge, compensate=work)

    handle = app.invoke(order, True, deadline="1h", dedupe_key="order")
    drain()
    app.pause(handle)
    with pytest.raises(NotRetryable, match="Resume it first"):
        app.retry(handle)
    if how == "cancel":
        app.cancel(handle)
    elif how == "deadline":
        clock.advance(HOUR)
    else:
        app.invoke(order, False, dedupe_key="order", supersede=True)
    drain()
    assert did == ["charge", "charge", "refund"]
    assert app.list_executions(status=["pending", "waiting"]) == []


def test_a_retry_after_its_end_is_not_paused(app, drain, work, did):
    handle = app.invoke(work, "once")
    app.pause(handle)
    app.cancel(handle)
    app.retry(handle)
    drain()
    assert did == ["once"]


def test_a_deploy_does_not_resume_one_that_is_also_blocked(app, drain, did):
    keys = ["old"]

    @app.task
    def order(ctx):
        ctx.step(keys[0], str)
        ctx.wait_for_event("wait", "go")
        did.append("done")

    handle = app.invoke(order)
    drain()
    keys[0] = "new"
    app.emit("go")
    drain()
    assert app.get_execution(handle).is_blocked
    app.pause(handle)
    keys[0] = "old"
    drain()
    assert did == []
    assert "unless it is still blocked" in app.explain(handle)
    app.resume(handle)
    drain()
    assert did == ["done"]


def test_it_holds_though_an_older_caller_makes_it_ready(app, engine, drain, work, did):
    handle = app.invoke(work, "held")
    app.pause(handle)
    with engine.begin() as conn:
        conn.execute(sa.text("UPDATE durable.executions SET ready = true, run_at = now()"))
    drain()
    assert (did, app.get_execution(handle).ready) == ([], False)


def test_it_is_part_of_a_callers_transaction(app, engine, drain, work, did):
    with engine.begin() as conn:
        held = app.invoke(work, "held", session=conn)
        app.pause(held, session=conn)
    free = app.invoke(work, "free")
    with engine.connect() as conn:
        app.pause(free, session=conn)
        app.resume(held, session=conn)
        conn.rollback()
    drain()
    assert did == ["free"]


def acts(engine, verb, execution):
    def act():
        try:
            with engine.begin() as conn:
                return verb(conn, execution.id)
        except Busy:
            return Verdict.BUSY

    return [act]


def test_a_child_that_is_started_meanwhile_is_held_or_refused(app, engine, puppeteer, monkeypatch):
    monkeypatch.setattr("durable.services.executions.pause.POLL", 0)

    def set_up():
        parent = puppeteer.running()

        def check():
            assert all(each.is_paused for each in app.list_executions(parent=parent.id))

        return acts(engine, try_pause, parent), [lambda: parent.spawn()[0]], check

    every_interleaving(engine, set_up)


def test_a_resume_is_not_lost_while_a_lost_workers_claim_is_released(app, engine, puppeteer):
    def set_up():
        run = puppeteer.running()
        app.pause(run.id)

        def check():
            row = app.get_execution(run.id)
            assert (row.ready, row.is_paused) == (True, False)

        lost = Release(run.id, run.token, Lost())
        return acts(engine, try_resume, run), [lambda: puppeteer.settle(lost)], check

    every_interleaving(engine, set_up)


def test_a_run_that_has_not_heard_of_it_spends_no_rate(app, drain, engine, did):
    bank = app.limit("bank", rate=(1, "1h"))

    @app.task
    def pay(ctx, name):
        if name == "held":
            with engine.begin() as conn:
                services.pause(conn, ctx.execution_id)
        ctx.step("pay", did.append, name, limit=bank)

    for name in ("held", "free"):
        app.invoke(pay, name)
        drain()
    assert did == ["free"]


@pytest.mark.parametrize("held", ["step", "invoke"])
@pytest.mark.parametrize("ending", ["completed", "failed"])
def test_holding_one_call_does_not_cut_another_step_short(
    app, start_worker, gate, engine, work, did, held, ending
):
    runs = []

    @app.task
    async def order(ctx):
        def slow():
            gate.pass_through()
            ctx.checkpoint()
            ctx.publish("half way")
            did.append("slow")
            if ending == "failed":
                raise PermanentError("declined")

        async def chain():
            await ctx.step("first", gate.await_arrival)
            if not runs:
                with engine.begin() as conn:
                    services.pause(conn, ctx.execution_id)
                runs.append(ctx._run)
            await (ctx.step("held", str) if held == "step" else ctx.invoke("held", work, "held"))

        await asyncio.gather(ctx.step("slow", slow), chain(), return_exceptions=True)

    handle = app.invoke(order)
    start_worker()
    eventually(lambda: runs and runs[0].outcome)
    gate.open()
    eventually(lambda: not app.get_execution(handle).worker_id)
    stored = {step.key: step.status for step in app.get_execution(handle).steps}
    assert (did, stored) == (["slow"], {"first": "completed", "slow": ending})
    app.resume(handle)
    handle.result("30s")
    assert did.count("slow") == 1
