"""Steps and sleeps: stored once, found by key, and replayed."""

from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta, timezone

import pytest
from pydantic import BaseModel

from durable import Durable, PermanentError, Worker

pytestmark = pytest.mark.both_drivers


def test_a_step_is_committed_before_it_returns(app, drain):
    @app.task
    def workflow(ctx):
        ctx.step("first", lambda: "stored")
        return [
            (s.key, s.status.value, s.result) for s in app.get_execution(ctx.execution_id).steps
        ]

    handle = app.invoke(workflow)
    drain()

    assert handle.result(0) == [("first", "completed", "stored")]


@pytest.mark.parametrize("call", ["step", "transaction"])
def test_a_step_records_how_long_it_took_even_if_it_fails(app, drain, call):
    def decline(*_):
        raise PermanentError

    @app.task
    def workflow(ctx):
        getattr(ctx, call)("works", lambda *_: None)
        getattr(ctx, call)("fails", decline)

    handle = app.invoke(workflow)
    drain()

    took = [step.ended_at - step.started_at for step in app.get_execution(handle).steps]
    assert len(took) == 2
    assert all(timedelta(0) < each < timedelta(minutes=1) for each in took)


def test_steps_of_many_executions_that_commit_together_stay_apart(app, drain):
    @app.task
    def workflow(ctx, n):
        return [ctx.step(f"s{i}", lambda i=i: (n, i)) for i in range(3)]

    handles = app.invoke_many(workflow, range(100))
    drain()

    for n, execution in enumerate(reversed(app.list_executions())):
        assert execution.id == handles[n].id
        assert execution.result == [s.result for s in execution.steps] == [(n, i) for i in range(3)]


@pytest.mark.parametrize("length", ["1m", timedelta(minutes=1)])
def test_a_sleep_is_due_after_its_duration(app, drain, clock, length):
    handle = app.invoke(app.task(lambda ctx: ctx.sleep("nap", length), name="nap"))
    drain()

    execution = app.get_execution(handle)
    assert execution.status == "waiting"
    assert execution.run_at - execution.steps[0].started_at == timedelta(minutes=1)
    clock.advance("30s")
    drain()
    assert app.get_execution(handle).status == "waiting"
    clock.advance("30s")
    drain()
    assert app.get_execution(handle).status == "completed"


def test_sleep_until_keeps_its_first_moment_and_a_past_one_does_not_suspend(app, drain, clock):
    @app.task
    def workflow(ctx):
        ctx.sleep_until("past", clock.now() - timedelta(hours=1))
        ctx.sleep("none", 0)
        ctx.sleep_until("future", clock.now() + timedelta(hours=1))

    handle = app.invoke(workflow)
    drain()
    clock.advance("1h")
    drain()

    execution = app.get_execution(handle)
    assert (execution.status, execution.runs) == ("completed", 2)


def test_a_suspension_cannot_be_swallowed(app, drain, clock):
    happened = []

    @app.task
    def workflow(ctx):
        try:
            ctx.sleep("first", "1m")
        except Exception:
            happened.append("except Exception")
        try:
            ctx.sleep("second", "1m")
        except:  # noqa: E722
            ctx.step("alarm", happened.append, "bare except")
        try:
            ctx.sleep("third", "1m")
        finally:
            ctx.step("tidy", happened.append, "finally")
        with suppress(BaseException):
            ctx.sleep("fourth", "1m")
        return "done"

    handle = app.invoke(workflow)
    for expected in ([], [], [], ["finally"]):
        drain()
        assert (app.get_execution(handle).status, happened) == ("waiting", expected)
        clock.advance("1m")
    drain()

    assert (handle.result(0), happened) == ("done", ["finally"])


def deploy(url, handler, *others, **options):
    """Drain with a release of the code in which the task "workflow" is this handler."""
    with closing(Durable(url)) as release:
        release.task(handler, name="workflow", **options)
        for other in others:
            release.task(other)
        Worker(release).drain()


def test_without_strict_replay_a_deploy_may_add_drop_and_reorder_steps(app, url, clock):
    def before(ctx):
        for key in "abc":
            ctx.step(key, str, f"old {key}")
        ctx.sleep("nap", "1m")

    def after(ctx):
        values = [ctx.step(key, str, f"new {key}") for key in "cda"]
        ctx.sleep("nap", "1h")
        return values

    handle = app.invoke("workflow")
    deploy(url, before)
    clock.advance("1m")
    deploy(url, after, strict_replay=False)

    assert handle.result(0) == ["old c", "new d", "old a"]


class Charge(BaseModel):
    id: int


class ChargeWithFee(Charge):
    fee: int


def with_a_new_field(ctx):
    ctx.step("charge", dict, returns=ChargeWithFee)


def with_the_key_reused(ctx):
    ctx.sleep("charge", "1s")


@pytest.mark.parametrize("bad_release", [with_a_new_field, with_the_key_reused])
def test_a_deploy_that_cannot_read_a_step_spends_nothing(app, url, clock, bad_release):
    refunds = []

    def refund(ctx, charge):
        refunds.append(charge)

    def good_release(ctx):
        charge = ctx.step("charge", lambda: Charge(id=7), returns=Charge, compensate="refund")
        ctx.sleep("nap", "1m")
        return charge.id

    handle = app.invoke("workflow")
    deploy(url, good_release, refund)
    for _ in range(4):
        clock.advance("1h")
        deploy(url, bad_release, refund)

    execution = app.get_execution(handle)
    assert (execution.status, execution.attempts, refunds) == ("pending", 0, [])
    assert 'step "charge"' in execution.blocked_reason
    deploy(url, good_release, refund)
    assert (handle.result(0), refunds) == (7, [])


def test_a_task_that_no_worker_knows_waits_for_one_that_does(app, url, drain):
    app.task(lambda ctx: None, name="other")
    handles = [app.invoke("workflow"), app.invoke("workflow", queue="default")]
    drain()

    for execution in map(app.get_execution, handles):
        assert (execution.status, execution.attempts, execution.runs) == ("pending", 0, 0)
    deploy(url, lambda ctx: "ran")
    assert [handle.result(0) for handle in handles] == ["ran", "ran"]


def test_an_execution_holds_a_limited_number_of_steps(app, drain, monkeypatch):
    monkeypatch.setattr("durable.runtime.replay.keyed.MAX_STEPS", 5)
    handle = app.invoke(app.task(lambda ctx: [ctx.step(str(n), int) for n in range(9)], name="x"))
    drain()

    execution = app.get_execution(handle)
    assert (execution.status, len(execution.steps)) == ("pending", 5)
    assert "at most 5 steps" in execution.blocked_reason


@pytest.mark.parametrize("zone", ["Pacific/Auckland", "America/Los_Angeles"])
def test_the_ends_of_time_work_in_any_server_time_zone(app, engine, drain, zone):
    with engine.begin() as conn:
        conn.exec_driver_sql(f"ALTER DATABASE {engine.url.database} SET timezone = '{zone}'")
    never = datetime.max.replace(tzinfo=timezone(timedelta(hours=-23)))
    sleeper = app.task(lambda ctx: ctx.sleep_until("nap", never), name="sleeper")
    handle = app.invoke(sleeper, run_at=datetime.min.replace(tzinfo=UTC))
    drain()

    assert app.get_execution(handle).run_at.year > 9000


def test_an_annotation_meant_only_for_a_type_checker_is_left_aside(app, drain):
    @app.task
    def workflow(ctx) -> "pytest.not_imported.Receipt":
        return (1, 2)

    handle = app.invoke(workflow)
    drain()

    assert handle.result(0) == (1, 2)
