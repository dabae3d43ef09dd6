"""`ctx.map` and `ctx.as_completed`."""

from contextlib import suppress
from datetime import UTC, datetime

import pytest

from durable import ExecutionFailed, ExecutionNotFound, PermanentError, Retry, WaitTimeout
from durable.services.executions.options import new_id
from durable.testing import drain as skip
from tests.support.barriers import PATIENCE
from tests.support.invariants import broken_invariants

pytestmark = pytest.mark.both_drivers(slow=True)

OPEN = ["pending", "running", "waiting"]


@pytest.fixture
def broken():
    return set()


@pytest.fixture
def child(app, broken):
    @app.task
    def child(ctx, n: int) -> tuple[int]:
        ctx.wait_for_event("go", "go", match={"n": n}, since=datetime(2000, 1, 1, tzinfo=UTC))
        if n in broken:
            raise PermanentError(n)
        return (n,)

    return child


@pytest.fixture
def let_go(app, drain, engine):
    def let_go(*numbers):
        for n in numbers:
            app.emit("go", {"n": n})
        drain()
        with engine.connect() as conn:
            assert broken_invariants(conn) == {}
        return sorted(each.payload for each in app.list_executions(task="child", status="waiting"))

    return let_go


def test_a_map_keeps_that_many_open_and_its_parent_runs_twice(app, child, let_go):
    handle = app.invoke(
        app.task(lambda ctx: ctx.map("m", child, range(7), concurrency=3), name="map")
    )
    assert let_go() == [0, 1, 2]
    assert "7 of 7 executions (4 not yet started)" in app.explain(handle)
    assert let_go(1, 2) == [0, 3, 4]
    assert len(app.list_executions(parent=handle, status=OPEN)) == 3
    assert let_go(0, 3, 4, 5, 6) == []
    assert (handle.result(0), app.get_execution(handle).runs) == ([(n,) for n in range(7)], 2)


def test_a_map_without_a_concurrency_or_a_payload_works_too(app, child, let_go, broken):
    @app.task
    def job(ctx):
        assert ctx.map("none", child, [], concurrency=2) == []
        outcomes = ctx.map("all", child, [1, 2], return_exceptions=True, priority=3)
        return [type(each).__name__ for each in outcomes]

    broken.add(1)
    handle = app.invoke(job)
    assert let_go() == [1, 2]
    let_go(1, 2)
    assert handle.result(0) == ["ExecutionFailed", "tuple"]


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
def test_a_stopped_map_starts_no_more_and_a_retry_carries_on(app, child, let_go, clock, ending):
    handle = app.invoke(
        app.task(lambda ctx: ctx.map("m", child, range(5), concurrency=2, timeout="1h"), name="map")
    )
    assert let_go(0) == [1, 2]
    app.cancel(handle) if ending == "cancel" else clock.advance("2h")
    assert let_go() == []
    assert sorted(each.status for each in app.list_executions(task=child)) == [
        "cancelled",
        "cancelled",
        "completed",
    ]
    app.retry(handle)
    assert let_go() == [1, 2]
    let_go(1, 2, 3, 4)
    assert handle.result(0) == [(n,) for n in range(5)]


def test_a_retry_runs_the_failed_children_within_the_concurrency(app, broken, drain, clock):
    def check(n):
        if n in broken:
            raise PermanentError

    @app.task
    def child(ctx, n):
        ctx.step("check", check, n)
        ctx.sleep("nap", "1h")
        return n

    broken.update(range(1, 5))
    handle = app.invoke(
        app.task(lambda ctx: ctx.map("m", child, range(5), concurrency=2), name="map")
    )
    skip(app, skip_ahead=True)
    broken.clear()
    app.retry(handle)
    drain()
    assert len(app.list_executions(task=child, status="waiting")) == 2
    skip(app, skip_ahead=True)
    assert handle.result(0) == list(range(5))


def test_a_mistake_in_a_map_starts_no_child(app, child, drain):
    mistakes = {"takes no dedupe_key": {"dedupe_key": "k"}, "unit": {"timeout": 5}}
    job = app.task(
        lambda ctx, options: ctx.map("m", child, [1], concurrency=1, **options), name="map"
    )
    handles = app.invoke_many(job, list(mistakes.values()))
    drain()
    assert [
        cause in app.get_execution(it).error for cause, it in zip(mistakes, handles, strict=True)
    ] == [True] * 2
    assert app.list_executions(task=child) == []


@pytest.fixture
def gather(app, child):
    @app.task
    def gather(ctx, options):
        children = ctx.invoke_many("start", child, range(4), cancel_with_parent=True)
        seen = []
        for handle, outcome in ctx.as_completed("each", children, **options):
            seen.append("failed" if isinstance(outcome, ExecutionFailed) else outcome[0])
            # By its place, so that another order on a replay would show.
            assert ctx.step(f"note {len(seen)}", str, handle) == str(handle)
            ctx.sleep(f"pause {len(seen)}", 0)
        return seen

    return gather


def test_as_completed_follows_the_endings_on_every_replay(app, gather, let_go, broken):
    broken.add(0)
    handle = app.invoke(gather, {"return_exceptions": True})
    let_go(2)
    assert "is waiting at step" in app.explain(handle)
    assert len(app.get_execution(handle).subscriptions) == 3
    for n in (3, 0, 1):
        let_go(n)
    assert handle.result(0) == [2, 3, "failed", 1]


def test_a_failure_ends_the_loop_and_a_retry_keeps_the_order_so_far(app, gather, let_go, broken):
    broken.add(1)
    handle = app.invoke(gather, {})
    let_go(3)
    let_go(1)
    assert [each.status for each in app.list_executions(parent=handle)].count("cancelled") == 2
    broken.clear()
    app.retry(handle)
    for n in ((), (0,), (2,)):
        let_go(*n)
    assert handle.result(0) == [3, 1, 0, 2]


def test_a_timeout_gives_what_came_in_time_and_an_unknown_execution_is_an_error(
    app, child, let_go, clock
):
    early, late = app.invoke_many(child, [0, 1])

    @app.task(queue="held")
    def job(ctx):
        seen = []
        try:
            for _, result in ctx.as_completed("each", [late, early.id, early], timeout="1h"):
                seen.append(result)
        except WaitTimeout:
            with pytest.raises(ExecutionNotFound):
                list(ctx.as_completed("unknown", [new_id()]))
            return seen

    handle = app.invoke(job)
    let_go()
    app.pause_queue("held")
    let_go(0)
    clock.advance("2h")
    let_go(1)
    app.resume_queue("held")
    let_go()
    assert handle.result(0) == [(0,), (0,)]


def test_a_retry_leaves_the_children_of_a_timeout_that_was_handled(app, child, let_go, clock):
    @app.task
    def job(ctx):
        with suppress(WaitTimeout):
            ctx.map("m", child, range(2), timeout="1h")
        ctx.sleep("the other way", "1h")

    handle = app.invoke(job)
    assert let_go() == [0, 1]
    clock.advance("1h")
    assert let_go() == []
    app.cancel(handle)
    app.retry(handle)
    assert let_go() == []


def test_a_child_that_is_retried_alone_counts_against_its_map(app, child, let_go, broken):
    broken.add(0)
    app.invoke(app.task(lambda ctx: ctx.map("m", child, range(6), concurrency=2), name="map"))
    assert let_go(0) == [1, 2]
    [failed] = app.list_executions(status="failed")
    app.retry(failed, from_step="go")
    with app.database.engine.begin() as conn:  # so that it waits again
        conn.exec_driver_sql("DELETE FROM durable.events")
    assert let_go(1) == [0, 2]
    assert let_go(2) == [0, 3]


@pytest.mark.slow
def test_a_retry_gives_as_completed_its_time_anew(app, gather, let_go, clock):
    handle = app.invoke(gather, {"timeout": "1h"})
    let_go(2)
    clock.advance("2h")
    let_go()
    assert app.get_execution(handle).error_type == "durable.errors.WaitTimeout"
    app.retry(handle)
    assert let_go() == [0, 1, 3]
    clock.advance("59m")
    let_go(3)
    clock.advance("2m")
    let_go()
    assert app.get_execution(handle).error_type == "durable.errors.WaitTimeout"
    assert "note 2" in [step.key for step in app.get_execution(handle).steps]


def test_a_retried_child_that_is_in_doubt_and_awaits_its_place_can_be_cancelled(app, drain):
    undone, is_mended = [], []
    undo = app.task(lambda ctx, n: undone.append(n), name="undo")

    @app.task
    def child(ctx, n):
        def charge():
            if not is_mended:
                ctx.cancel_event.wait(PATIENCE)
            return n

        timeout = None if is_mended else "10ms"
        ctx.step("charge", charge, timeout=timeout, retry=Retry(attempts=1), compensate=undo)

    job = app.task(lambda ctx: ctx.map("m", child, range(2), concurrency=1), name="map")
    handle = app.invoke(job)
    drain()
    is_mended.append(True)
    app.retry(handle)
    assert app.cancel(handle)
    drain()
    assert sorted(undone) == [0, 1]
