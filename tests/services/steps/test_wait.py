"""Waiting for other executions, inside a handler and from outside."""

import logging
from uuid import uuid4

import pytest
import sqlalchemy as sa

from durable import (
    ExecutionCancelled,
    ExecutionFailed,
    ExecutionNotFound,
    PermanentError,
    WaitTimeout,
    Worker,
)
from durable.models import Execution, Subscription
from tests.support.barriers import backend_pid, blocked_by, eventually

pytestmark = pytest.mark.both_drivers(slow=True)


@pytest.fixture
def target(app):
    """It runs on a queue of its own, so that a test decides when."""

    @app.task(queue="targets")
    def target(ctx, outcome):
        if outcome == "fail":
            raise PermanentError("no")
        return outcome

    return target


def caught(wait):
    try:
        return wait()
    except (WaitTimeout, ExecutionFailed, ExecutionCancelled, ExecutionNotFound) as error:
        return type(error).__name__


WAITS = {
    "result": lambda ctx, start: ctx.wait_for_result("w", start(), timeout="1h"),
    "all": lambda ctx, start: ctx.wait_for_all("w", [start()], timeout="1h")[0],
    "race": lambda ctx, start: ctx.wait_for_any(
        "w", {"event": ctx.subscribe("s", "silent"), "target": start()}, timeout="1h"
    ).result(),
    "child": lambda ctx, start: ctx.invoke_and_wait("w", "target", start.ending, timeout="1h"),
}


@pytest.mark.parametrize("way", WAITS)
@pytest.mark.parametrize(
    ("ending", "in_time"),
    [("done", "done"), ("fail", "ExecutionFailed"), ("cancel", "ExecutionCancelled")],
)
@pytest.mark.parametrize("is_late", [False, True])
def test_a_deadline_is_compared_with_when_the_target_ended(
    app, drain, clock, target, way, ending, in_time, is_late
):
    @app.task
    def waiter(ctx):
        def start():
            return ctx.invoke("start", target, ending)

        start.ending = ending
        return caught(lambda: WAITS[way](ctx, start))

    handle = app.invoke(waiter)
    drain(queues="default")
    clock.advance("2h" if is_late else "30m")
    if ending == "cancel":
        app.cancel(*app.list_executions(task=target))
    else:
        drain(queues="targets")
    clock.advance("1d")
    drain(queues="default")

    assert handle.result(0) == ("WaitTimeout" if is_late else in_time)


@pytest.mark.parametrize(("late_by", "expected"), [(0, "done"), (1, "WaitTimeout")])
def test_the_deadline_is_inclusive(app, engine, drain, clock, target, late_by, expected):
    @app.task
    def waiter(ctx):
        return caught(lambda: ctx.wait_for_result("w", awaited, timeout="1h"))

    awaited, handle = app.invoke(target, "done"), app.invoke(waiter)
    drain(queues="default")
    drain(queues="targets")
    [step] = app.get_execution(handle).steps
    with engine.begin() as conn:
        ended_at = step.deadline + late_by * step.deadline.resolution
        conn.execute(sa.update(Subscription).values(ended_at=ended_at))
    clock.advance("1d")
    drain()

    assert handle.result(0) == expected


@pytest.mark.parametrize(
    ("late_by", "step_status", "expected"),
    [(0, "completed", "done"), (1, "waiting", "WaitTimeout")],
)
def test_the_deadline_is_inclusive_when_a_childs_ending_decides_the_wait(
    app, engine, drain, target, late_by, step_status, expected, clock
):
    @app.task
    def waiter(ctx):
        return caught(lambda: ctx.invoke_and_wait("w", target, "done", timeout="1h"))

    handle = app.invoke(waiter)
    drain(queues="default")
    [step] = app.get_execution(handle).steps
    # The ending compares its own stamp, so that has to be exact as it is written.
    with engine.begin() as conn:
        conn.exec_driver_sql(f"""
            CREATE FUNCTION restamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                NEW.ended_at = '{step.deadline + late_by * step.deadline.resolution}';
                RETURN NEW;
            END $$
        """)
        conn.exec_driver_sql("""
            CREATE TRIGGER restamp BEFORE UPDATE ON durable.executions FOR EACH ROW
            WHEN (NEW.task = 'target' AND NEW.ended_at IS NOT NULL) EXECUTE FUNCTION restamp()
        """)
    drain(queues="targets")
    assert app.get_execution(handle).steps[0].status == step_status
    clock.advance("1d")
    drain()

    assert handle.result(0) == expected


@pytest.mark.parametrize(("after", "expected"), [("30m", 7), ("2h", "WaitTimeout")])
def test_an_outcome_outlives_the_removal_of_its_execution(app, drain, clock, after, expected):
    fleeting = app.invoke(app.task(lambda ctx: 7, name="f", queue="targets", remove_on_complete=0))

    @app.task
    def waiter(ctx):
        return caught(lambda: ctx.wait_for_result("w", fleeting, timeout="1h"))

    handle = app.invoke(waiter)
    drain(queues="default")
    clock.advance(after)
    drain(queues="targets")
    assert app.list_executions(task="f") == []
    drain()

    assert handle.result(0) == expected


def test_an_unknown_id_is_not_found_on_every_replay(app, drain, clock):
    seen = []

    @app.task
    def waiter(ctx):
        seen.append(caught(lambda: ctx.wait_for_result("w", uuid4())))
        ctx.sleep("nap", "1m")

    app.invoke(waiter)
    drain()
    clock.advance("1m")
    drain()

    assert seen == ["ExecutionNotFound"] * 2


def test_a_target_that_has_ended_resolves_without_suspending(app, drain, target):
    ended = app.invoke(target, "done")
    drain()
    handle = app.invoke(app.task(lambda ctx: ctx.wait_for_result("w", ended, timeout=0), name="w"))
    drain()

    assert (handle.result(0), app.get_execution(handle).runs) == ("done", 1)


def test_a_caught_child_timeout_is_raised_again_and_the_next_child_runs(app, drain, clock, target):
    timeouts = []

    @app.task
    def parent(ctx):
        try:
            ctx.invoke_and_wait("first", target, "slow", timeout="1m")
        except WaitTimeout as timeout:
            timeouts.append(str(timeout))
        second = ctx.invoke_and_wait("second", target, "quick")
        ctx.sleep("nap", "1m")
        return second

    handle = app.invoke(parent)
    for queues in ("default", "default", None, None):
        drain(queues=queues)
        clock.advance("1m")

    assert handle.result(0) == "quick"
    assert timeouts == ['invoke_and_wait "first" timed out after 1m'] * 3
    children = app.list_executions(parent=handle)
    assert [(c.payload, c.status) for c in children] == [
        ("quick", "completed"),
        ("slow", "cancelled"),
    ]
    assert [s.status for s in app.get_execution(handle).steps][:2] == ["timed_out", "completed"]


@pytest.mark.parametrize("result", [{"status": "timed_out"}, None, (1, b"2")])
def test_a_childs_result_is_never_mistaken_for_a_status(app, drain, target, result):
    @app.task
    def parent(ctx):
        handle = ctx.invoke("start", target, result)
        return [ctx.invoke_and_wait("one", target, result), *ctx.wait_for_all("all", [handle])]

    handle = app.invoke(parent)
    drain()

    assert handle.result(0) == [result, result]


def test_no_time_to_wait_means_a_timeout_at_once(app, drain, target):
    @app.task
    def parent(ctx):
        return caught(lambda: ctx.invoke_and_wait("w", target, "done", timeout=0))

    handle = app.invoke(parent)
    with pytest.raises(TimeoutError, match="within 0s"):
        app.wait_for_result(handle, timeout=0)
    drain()

    [child] = app.list_executions(parent=handle)
    assert (handle.result(0), child.status, child.runs) == ("WaitTimeout", "cancelled", 0)


def test_gathering_gives_results_in_order_or_the_first_failure(app, drain, target):
    @app.task
    def parent(ctx):
        children = ctx.invoke_many("start", target, ["a", "fail", "b"])
        kept = ctx.wait_for_all("kept", [*children, children[0]], return_exceptions=True)
        assert kept[1].execution_id == children[1].id
        raised = caught(lambda: ctx.wait_for_all("raised", children))
        return kept[0], kept[1].error, kept[2:], raised, ctx.wait_for_all("none", [])

    handle = app.invoke(parent)
    drain()

    assert handle.result(0) == ("a", "PermanentError: no", ["b", "a"], "ExecutionFailed", [])


@pytest.mark.slow
def test_one_thread_serves_parents_that_each_gather_many_children(app, drain):
    double = app.task(lambda ctx, n: 2 * n, name="double")

    @app.task
    def parent(ctx):
        return sum(ctx.wait_for_all("all", ctx.invoke_many("start", double, range(200))))

    handles = app.invoke_many(parent, [None] * 30)
    drain(concurrency=1)

    for execution in map(app.get_execution, handles):
        assert (execution.result, execution.subscriptions) == (199 * 200, [])
        assert execution.runs <= 2


def test_children_inherit_meta_and_start_once(app, drain, clock):
    child = app.task(lambda ctx: ctx.meta, name="child")

    @app.task
    def parent(ctx):
        ctx.invoke("plain", child)
        ctx.invoke("more", child, meta={"part": 2}, dedupe_key="k")
        ctx.sleep("nap", "1m")

    handle = app.invoke(parent, meta={"order": 7})
    drain()
    clock.advance("1m")
    drain()

    results = [child.result for child in app.list_executions(parent=handle)]
    assert results == [{"order": 7, "part": 2}, {"order": 7}]


@pytest.mark.parametrize(
    ("remove", "expected"),
    [
        (lambda app: app.invoke("target", "new", dedupe_key="k", supersede=True), "Failed"),
        (lambda app: app.drop_queue("targets", force=True), "Cancelled"),
    ],
    ids=["superseded", "dropped"],
)
def test_a_waiter_wakes_when_its_target_is_done_away_with(app, drain, remove, expected):
    sleeper = app.task(lambda ctx, _: ctx.sleep("nap", "1d"), name="target", queue="targets")
    awaited = app.invoke(sleeper, "old", dedupe_key="k")
    handle = app.invoke(
        app.task(lambda ctx: caught(lambda: ctx.wait_for_result("w", awaited)), name="w")
    )
    drain()
    remove(app)
    drain()

    assert handle.result(0) == f"Execution{expected}"


def test_a_waiter_wakes_when_its_target_is_unscheduled(app, drain, clock, target):
    @app.task
    def waiter(ctx, awaited):
        return caught(lambda: ctx.wait_for_result("w", awaited))

    app.schedule("nightly", target, "done", cron="@daily")
    clock.advance("1d")
    drain(queues="default")
    handle = app.invoke(waiter, app.list_executions(task=target)[0].id)
    drain(queues="default")
    app.unschedule("nightly")
    drain()

    assert handle.result(0) == "ExecutionCancelled"


def test_waiting_from_outside_returns_after_the_end(app, threads, target):
    done, failed, cancelled = app.invoke_many(target, ["done", "fail", "never"])
    waits = [threads.submit(handle.result) for handle in (done, failed, cancelled)]
    eventually(lambda: all(wait.running() for wait in waits))
    eventually(lambda: app.database.pool.engine.pool.checkedout() == 0, "a pause between looks")
    app.cancel(cancelled, reason="changed my mind")
    Worker(app).drain()

    assert waits[0].result(30) == "done"
    assert waits[1].exception(30).error == "PermanentError: no"
    assert waits[2].exception(30).reason == "changed my mind"
    with pytest.raises(ExecutionNotFound):
        app.wait_for_result(uuid4())


def test_waiting_from_outside_keeps_its_timeout_when_the_read_is_blocked(
    app, engine, target, caplog
):
    handle = app.invoke(target, "done")
    with engine.connect() as holder:
        holder.execute(sa.text(f"LOCK TABLE {Execution.__table__} IN ACCESS EXCLUSIVE MODE"))
        with pytest.raises(TimeoutError, match="100ms"):
            app.wait_for_result(handle, timeout="100ms")
        assert blocked_by(engine, backend_pid(holder)) == []

    assert app.get_execution(handle).status == "pending"
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


def test_gathering_more_than_a_value_may_hold_fails_and_names_the_fix(app, drain):
    large = app.task(lambda ctx: "x" * 6 * 2**20, name="large")

    @app.task
    def parent(ctx):
        ctx.wait_for_all("all", ctx.invoke_many("start", large, [None] * 3))

    handle = app.invoke(parent)
    drain()

    with pytest.raises(ExecutionFailed, match="wait for fewer at a time"):
        handle.result(0)
