"""A run's first step goes by a check that was made with the step before it, but only if fresh."""

import pytest
import sqlalchemy as sa

from durable import ExecutionCancelled
from durable.models import StepKind
from durable.runtime.replay import clearance, guard
from durable.runtime.worker.workload import Workload
from durable.runtime.worker.writer import Writer
from durable.services.steps.save import StepWrite, VerifyClaim
from tests.support.barriers import eventually
from tests.support.workers import in_its_cell


@pytest.fixture(autouse=True)
def claims_far_ahead(monkeypatch):
    monkeypatch.setattr(Workload, "starts_soon", lambda self: 100)


@pytest.fixture
def always_fresh(monkeypatch):
    monkeypatch.setattr(clearance, "_FRESH", 60)


def test_no_run_of_a_backlog_needs_a_trip_to_check_its_claim(
    app, start_worker, always_fresh, monkeypatch
):
    asked, commit = [], Writer.commit
    monkeypatch.setattr(Writer, "commit", lambda me, it: asked.append(type(it)) or commit(me, it))
    task = app.task(lambda ctx, number: ctx.step("double", lambda: 2 * number), name="double")
    handles = app.invoke_many(task, range(20))

    start_worker(concurrency=1)

    assert [each.result("30s") for each in handles] == list(range(0, 40, 2))
    assert set(asked) == {StepWrite}


def held_in_a_step(ctx, gate):
    ctx.step("one", int)
    ctx.step("two", gate.pass_through)


def held_in_a_commit_hook(ctx, gate):
    def after_commit(session):
        neighbours = {"key": "another run's", "kind": StepKind.STEP, "position": 9}
        ctx._run.writer.commit(StepWrite(ctx._run.fence, neighbours))
        gate.pass_through()

    ctx.transaction("one", lambda session: sa.event.listen(session, "after_commit", after_commit))


def held_before_a_check_of_its_own(ctx, gate):
    ctx.step("one", int)
    gate.pass_through()
    ctx._run.writer.commit(VerifyClaim(ctx._run.fence))


def held_after_its_steps(ctx, gate):
    ctx.step("one", int)
    gate.pass_through()


@pytest.mark.parametrize(
    ("ahead", "fresh_for"),
    [
        (held_in_a_step, 60),
        (held_after_its_steps, clearance._FRESH),
        (held_in_a_commit_hook, clearance._FRESH),
        (held_before_a_check_of_its_own, 60),
    ],
)
def test_a_run_that_is_cancelled_after_its_check_starts_no_step(
    app, start_worker, gate, monkeypatch, ahead, fresh_for
):
    monkeypatch.setattr(clearance, "_FRESH", fresh_for)
    charges = []
    first = app.invoke(app.task(lambda ctx: ahead(ctx, gate), name="ahead"), priority=1)
    second = app.invoke(app.task(lambda ctx: ctx.step("charge", charges.append, 1), name="next"))
    worker = start_worker(concurrency=1)
    gate.await_arrival()
    eventually(lambda: in_its_cell(worker)._writer.lines[0][0].runs[0].guard.checked)

    assert app.cancel(second)
    gate.open()

    first.result("30s")
    with pytest.raises(ExecutionCancelled):
        second.result("30s")
    assert charges == []


def test_work_that_is_handed_back_is_forgotten(app, start_worker, gate, monkeypatch):
    app.invoke_many(app.task(lambda ctx: gate.pass_through(), name="slow"), [None] * 5)
    waiting = in_its_cell(start_worker(concurrency=1))._writer.lines[0]
    gate.await_arrival()
    assert len(waiting) == 4

    monkeypatch.setattr(Workload, "starts_soon", lambda self: 0)

    eventually(lambda: not waiting)
    gate.open()


@pytest.mark.parametrize("stop", ["cancel", "pause"])
def test_a_replayed_sleep_does_not_make_an_old_check_fresh(
    app, drain, clock, start_worker, gate, always_fresh, monkeypatch, stop
):
    monkeypatch.setattr(guard, "_MOST_QUEUED", 600)
    charges, is_replay = [], False

    @app.task
    async def renew(ctx):
        if is_replay:
            gate.pass_through()
            ctx._run.guard.verified_at -= 61  # as if the replay had taken that long
        await ctx.sleep("a month", "30d")
        await ctx.step("charge", charges.append, 1)

    handle = app.invoke(renew)
    drain(), clock.advance("31d")
    is_replay = True
    start_worker()
    gate.await_arrival()

    assert getattr(app, stop)(handle)
    gate.open()

    eventually(lambda: app.get_execution(handle).status != "running")
    assert charges == []
