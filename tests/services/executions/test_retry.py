"""`app.retry` reruns what failed or was cancelled, keeping what had finished."""

import pytest
import sqlalchemy as sa

from durable import ExecutionBusy, NotRetryable, PermanentError, Retry, StepFailed, testing
from durable.models import Execution
from durable.runtime.worker.maintenance import pruner
from durable.services.queries.failures import failure_groups
from durable.sql.contention import PATIENCE

pytestmark = pytest.mark.both_drivers(slow=True)


def prune(app):
    pruner.prune(app.database.pool, None)


class Supplier:
    def __init__(self):
        self.calls, self.is_up = [], False

    def call(self, what):
        self.calls.append(what)
        if what == "flaky" and not self.is_up:
            raise PermanentError("down")
        return what


@pytest.fixture
def supplier():
    return Supplier()


def test_only_the_failure_that_ended_the_run_is_forgotten(app, drain, supplier):
    @app.task
    def workflow(ctx):
        ctx.step("a", supplier.call, "a")
        with pytest.raises(StepFailed):
            ctx.step("handled", lambda: supplier.call("handled") / 0, retry=Retry(attempts=1))
        return ctx.step("b", supplier.call, "flaky")

    handle = app.invoke(workflow)
    drain()
    supplier.is_up = True
    app.retry(handle)
    drain()

    assert (handle.result(0), supplier.calls) == ("flaky", ["a", "handled", "flaky", "flaky"])


def test_from_step_redoes_that_step_and_the_later_ones(app, drain, supplier):
    @app.task
    def workflow(ctx):
        return [ctx.step(key, supplier.call, key) for key in ("a", "b", "flaky")]

    handle = app.invoke(workflow)
    drain()
    with pytest.raises(NotRetryable, match="Its steps: 'a', 'b', 'flaky'"):
        app.retry(handle, from_step="c")
    app.retry(handle, from_step="b")
    drain()

    assert supplier.calls == ["a", "b", "flaky", "b", "flaky"]


def test_a_timed_out_race_waits_afresh_on_its_subscriptions(app, drain, clock):
    @app.task
    def workflow(ctx):
        return ctx.wait_for_any("race", {"p": ctx.subscribe("s", "paid")}, timeout="1h").result()

    handle = app.invoke(workflow)
    drain()
    clock.advance("1h")
    drain()
    app.retry(handle)
    drain()
    assert app.get_execution(handle).status == "waiting"
    app.emit("paid", 7)
    drain()

    assert handle.result(0) == 7


@pytest.mark.parametrize("ending", ["cancel", "timeout", "the child's failure"])
def test_the_children_that_the_ending_closed_carry_on(app, drain, clock, supplier, ending):
    @app.task
    def child(ctx, name):
        ctx.step("a", supplier.call, name)
        ctx.sleep("nap", "2h" if name == "sibling" or ending != "the child's failure" else 0)
        return ctx.step("b", supplier.call, "flaky")

    @app.task
    def parent(ctx):
        sibling = ctx.invoke("sibling", child, "sibling", cancel_with_parent=True)
        awaited = ctx.invoke_and_wait("awaited", child, "awaited", timeout="90m")
        return awaited, ctx.wait_for_result("w", sibling)

    handle = app.invoke(parent)
    drain()
    if ending == "cancel":
        app.cancel(handle)
    clock.advance("100m")
    drain()
    assert app.list_executions(status=["pending", "waiting"]) == []
    supplier.is_up = True
    app.retry(handle)
    drain()
    clock.advance("2h" if ending == "the child's failure" else "1h")
    drain()

    assert handle.result(0) == ("flaky", "flaky")
    assert len(app.list_executions(parent=handle)) == 2
    assert (supplier.calls.count("awaited"), supplier.calls.count("sibling")) == (1, 1)


def test_compensations_are_called_off_only_if_none_has_started(app, drain, supplier):
    app.task(lambda ctx, what: supplier.call(f"undo {what}"), name="undo", queue="undoing")

    @app.task
    def workflow(ctx, name):
        ctx.step("a", str, name, compensate="undo")
        ctx.step("b", supplier.call, "flaky")

    in_time, too_late = app.invoke_many(workflow, ["in time", "too late"])
    drain(queues="default")
    supplier.is_up = True
    app.retry(in_time)
    drain()

    with pytest.raises(NotRetryable, match="compensations have started"):
        app.retry(too_late)
    assert app.get_execution(in_time).status == "completed"
    assert [call for call in supplier.calls if call != "flaky"] == ["undo too late"]


def test_an_open_completed_or_superseded_execution_is_refused(app, drain):
    sleeper = app.task(lambda ctx, length: ctx.sleep("nap", length), name="sleeper")
    completed, superseded = app.invoke(sleeper, 0), app.invoke(sleeper, "1d", dedupe_key="k")
    drain()
    pending = app.invoke(sleeper, 0, dedupe_key="k", supersede=True)

    for handle, why in [(completed, "completed"), (superseded, "superseded"), (pending, "pending")]:
        with pytest.raises(NotRetryable, match=why):
            app.retry(handle)


def test_a_removed_child_that_may_have_completed_is_not_rerun_unasked(app, drain, clock, supplier):
    app.task(lambda ctx: supplier.call("charge"), name="charge", queue="q", remove_on_complete=0)

    @app.task
    def parent(ctx):
        ctx.invoke_and_wait("pay", "charge", timeout="1h")

    handle = app.invoke(parent)
    drain(queues="default")
    clock.advance("2h")
    drain(queues="q")
    drain()

    with pytest.raises(NotRetryable, match="from_step='pay'"):
        app.retry(handle)
    app.retry(handle, from_step="pay")
    drain()
    assert supplier.calls == ["charge", "charge"]


@pytest.fixture
def shop(app, supplier):
    """A child that charges, sleeps for its payload, and ships. Refunds have their own queue."""
    app.task(lambda ctx, what: supplier.call("refund"), name="refund", queue="refunds")

    @app.task
    def order(ctx, nap):
        ctx.step("charge", supplier.call, "charge", compensate="refund")
        ctx.sleep("nap", nap)
        return ctx.step("ship", supplier.call, "flaky" if nap == 0 else "ship")

    return order


def test_a_step_is_not_forgotten_while_its_effect_stands(app, drain, supplier, shop):
    handle = app.invoke(shop, 0)
    drain(queues="default")
    with pytest.raises(NotRetryable, match="'charge' would take effect a second time"):
        app.retry(handle, from_step="charge")
    drain()

    assert supplier.calls == ["charge", "flaky", "refund"]


@pytest.mark.parametrize(("nap", "why"), [("1s", "has completed"), ("1d", "both would run")])
def test_nor_is_one_whose_child_stands(app, drain, clock, supplier, shop, nap, why):
    @app.task
    def parent(ctx):
        ctx.invoke("child", shop, nap)
        raise PermanentError

    handle = app.invoke(parent)
    drain()
    clock.advance("1m")
    drain()

    with pytest.raises(NotRetryable, match=why):
        app.retry(handle, from_step="child")


def test_a_child_that_was_replaced_gives_up_its_key_and_stays_ended(app, drain, supplier, shop):
    parent = app.task(lambda ctx: ctx.invoke_and_wait("a", shop, 0, dedupe_key="k"), name="parent")
    handle = app.invoke(parent)
    drain(queues="default")
    [first] = app.list_executions(task=shop)
    supplier.is_up = True
    app.retry(handle, from_step="a")
    with pytest.raises(NotRetryable, match="superseded"):
        app.retry(first)
    drain()

    assert (handle.result(0), supplier.calls.count("refund")) == ("flaky", 1)


@pytest.mark.parametrize("verb", ["retry", "fork"])
def test_what_a_replaced_child_started_is_replaced_with_it(app, engine, drain, supplier, verb):
    leaf = app.task(lambda ctx: ctx.step("buy", supplier.call, "flaky"), name="leaf")
    keyed = app.task(lambda ctx: ctx.invoke("leaf", leaf).id, name="keyed")

    @app.task
    def child(ctx):
        ctx.invoke("keyed", keyed, dedupe_key="once")  # found again, so its leaf is not replaced
        ctx.invoke_and_wait("leaf", leaf)

    @app.task
    def parent(ctx):
        children = ctx.invoke_many("child", child, [None])
        ctx.wait_for_all("all", children, return_exceptions=verb == "fork")

    handle = app.invoke(parent)
    drain()
    [old], [kept] = (
        app.list_executions(task=leaf, parent=app.list_executions(task=each)[0])
        for each in (child, keyed)
    )
    supplier.is_up = True
    with engine.connect() as rival, engine.connect() as conn:
        app.retry(old, session=rival)  # and rolled back
        impatient = conn.execution_options(**{PATIENCE: 0})
        with pytest.raises(ExecutionBusy):
            getattr(app, verb)(handle, from_step="child", session=impatient)
    getattr(app, verb)(handle, from_step="child")
    drain()

    with pytest.raises(NotRetryable, match="taken over its work"):
        app.retry(old)
    with engine.connect() as conn:
        assert [(it.task, it.count) for it in failure_groups(conn, {}).groups] == [("leaf", 1)]
    app.retry(kept)


def gathering(app, shop, naps, wait=lambda ctx, children: ctx.wait_for_all("all", children)):
    @app.task
    def parent(ctx):
        return wait(ctx, ctx.invoke_many("children", shop, naps, cancel_with_parent=True))

    return app.invoke(parent)


def test_a_wait_that_is_still_open_gets_the_outcome_of_a_retry(app, drain, clock, supplier, shop):
    handle = gathering(app, shop, [0, "1h"])
    drain(queues="default")
    supplier.is_up = True
    app.retry(app.list_executions(status="failed")[0])
    drain()
    clock.advance("1h")
    drain()

    assert (handle.result(0), "refund" in supplier.calls) == (["flaky", "ship"], False)


@pytest.mark.parametrize(
    "wait",
    [
        lambda ctx, children: ctx.wait_for_all("w", children)[0],
        lambda ctx, children: ctx.wait_for_result("w", children[0]),
        lambda ctx, children: ctx.wait_for_any("w", {"first": children[0]}).result(),
    ],
)
def test_a_linked_child_that_failed_its_parent_runs_again(app, drain, supplier, shop, wait):
    handle = gathering(app, shop, [0], wait)
    drain(queues="default")
    supplier.is_up = True
    app.retry(handle)
    drain()

    assert (handle.result(0), supplier.calls) == ("flaky", ["charge", "flaky", "flaky"])


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_parent_does_not_go_on_without_a_child_that_it_cancelled(
    app, engine, drain, shop, is_removed
):
    handle = gathering(app, shop, ["1d"], lambda ctx, children: ctx.sleep("nap", "1h"))
    drain()
    app.cancel(handle)
    drain()
    [child] = app.list_executions(task=shop)
    if is_removed:
        with engine.begin() as conn:
            conn.execute(sa.delete(Execution).filter_by(id=child.id))

    with pytest.raises(NotRetryable, match=f"child .*{child.id}"):
        app.retry(handle)
    assert app.get_execution(handle).status == "cancelled"


def test_one_whose_key_was_taken_is_refused_by_its_holders_name(app, drain, shop):
    first = app.invoke(shop, "1d", dedupe_key="k")
    app.cancel(first)
    second = app.invoke(shop, "1s", dedupe_key="k", supersede=True)

    with pytest.raises(NotRetryable, match=str(second)):
        app.retry(first)


def test_a_cancel_keeps_the_failure_that_was_being_retried(app, drain, clock):
    child = app.task(
        lambda ctx: ctx.step("call", lambda: 1 / 0), name="child", retry=Retry(delay="1h")
    )
    app.invoke(app.task(lambda ctx: ctx.invoke_and_wait("a", child, timeout="1m"), name="parent"))
    drain()
    clock.advance("1m")
    drain()

    [ended] = app.list_executions(task=child)
    assert (ended.status, ended.error) == ("cancelled", "Cancelled: parent timed out")
    assert (ended.step_key, ended.error_type) == ("call", "ZeroDivisionError")
    assert ended.last_error in ended.traceback
    assert 'had been failing in step "call": ZeroDivisionError' in app.explain(ended)


def test_a_step_that_ends_after_a_cancel_is_not_taken_for_the_failure(app, drain, clock, supplier):
    def call(ctx):
        supplier.call("charge")
        assert ctx.attempt > 1
        return app.cancel(ctx.execution_id)

    handle = app.invoke(app.task(lambda ctx: ctx.step("charge", call, ctx), name="workflow"))
    drain()
    clock.advance("1m")
    drain()
    app.retry(handle)
    drain()

    assert (handle.result(0), supplier.calls) == (True, ["charge", "charge"])


def test_a_failed_child_that_has_been_removed_is_not_run_again_unasked(app, drain, supplier):
    @app.task(remove_on_fail=0)
    def pay(ctx):
        ctx.step("charge", supplier.call, "charge")
        ctx.step("receipt", supplier.call, "flaky")

    handle = app.invoke(app.task(lambda ctx: ctx.invoke_and_wait("pay", pay), name="parent"))
    drain()
    prune(app)
    assert app.list_executions(task=pay) == []

    with pytest.raises(NotRetryable, match=r"has been removed.*from_step='pay'"):
        app.retry(handle)


def test_a_child_that_has_been_undone_is_replaced_only_if_asked(app, drain, supplier, shop):
    keys = []

    @app.task
    def child(ctx):
        ctx.step("charge", lambda: keys.append(ctx.idempotency_key), compensate="refund")
        ctx.step("tip", supplier.call, "flaky")  # which may have been paid, and is not undone

    handle = app.invoke(app.task(lambda ctx: ctx.invoke_and_wait("pay", child), name="parent"))
    drain()
    supplier.is_up = True
    with pytest.raises(NotRetryable, match=r"cannot run again.*from_step='pay'"):
        app.retry(handle)
    app.retry(handle, from_step="pay")
    drain()

    assert app.get_execution(handle).status == "completed"
    assert len(set(keys)) == 2, "the provider would answer with the charge that it has refunded"


def test_a_maps_unstarted_children_are_not_taken_for_removed_ones(app, drain, shop):
    @app.task
    def parent(ctx):
        ctx.map("all", shop, ctx.step("list", lambda: ["1h"] * 3), concurrency=1)

    handle = app.invoke(parent)
    drain()
    app.cancel(handle)
    drain()
    app.retry(handle, from_step="list")
    assert app.get_execution(handle).steps == []


WAITS = {
    "one": lambda ctx, children: [ctx.wait_for_result("w", children[0]), 4],
    "all": lambda ctx, children: ctx.wait_for_all("w", children),
    "any": lambda ctx, children: [ctx.wait_for_any("w", {"it": children[0]}).result(), 4],
    "each": lambda ctx, children: sorted(it for _, it in ctx.as_completed("w", children)),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_retried_parent_gets_the_results_of_children_that_were_removed(
    app, drain, supplier, wait
):
    double = app.task(lambda ctx, n: supplier.call(2 * n), name="double", remove_on_complete=0)

    @app.task
    def parent(ctx):
        children = ctx.invoke_many("children", double, [1, 2])
        ctx.step("between", supplier.call, "flaky")
        return WAITS[wait](ctx, children)

    handle = app.invoke(parent)
    for is_up in (False, True):  # they outlast a second failure too
        drain()
        prune(app)
        assert app.list_executions(task=double) == []
        supplier.is_up = is_up
        app.retry(handle)
    drain()

    assert (handle.result(0), supplier.calls.count(2)) == ([2, 4], 1)
    assert app.get_execution(handle).subscriptions == []


@pytest.mark.parametrize("concurrency", [None, 1])
@pytest.mark.parametrize("from_step", [None, "all/results"])
def test_a_maps_failed_child_runs_again_and_the_others_do_not(
    app, drain, supplier, from_step, concurrency
):
    child = app.task(lambda ctx, what: supplier.call(what), name="child", remove_on_complete=0)

    @app.task
    def parent(ctx):
        return ctx.map("all", child, ["a", "flaky", "c"], concurrency=concurrency)

    handle = app.invoke(parent)
    drain()
    prune(app)
    supplier.is_up = True
    app.retry(handle, from_step=from_step)
    drain()

    assert handle.result(0) == ["a", "flaky", "c"]
    assert sorted(supplier.calls) == ["a", "c", "flaky", "flaky"]


@pytest.mark.parametrize("from_step", ["look up", "pay"])
@pytest.mark.parametrize("compensate", [None, "refund"])
def test_removing_a_child_does_not_make_its_effect_repeatable(
    app, drain, supplier, shop, compensate, from_step
):
    @app.task(remove_on_complete=0)
    def child(ctx):
        ctx.step("charge", supplier.call, "charge", compensate=compensate)

    @app.task
    def parent(ctx):
        ctx.step("look up", int)
        ctx.invoke_and_wait("pay", child)
        raise PermanentError

    handle = app.invoke(parent)
    drain()
    prune(app)
    if compensate:
        with pytest.raises(NotRetryable, match="its effects would be repeated"):
            app.retry(handle, from_step=from_step)
    else:
        app.retry(handle, from_step=from_step)
    drain()
    assert supplier.calls == ["charge"] * (1 if compensate else 2)


def test_removing_a_failed_child_does_not_hide_what_its_own_child_did(app, drain, supplier, shop):
    @app.task(remove_on_fail=0)
    def middle(ctx):
        ctx.invoke_and_wait("order", shop, "0s")
        raise PermanentError

    handle = app.invoke(app.task(lambda ctx: ctx.invoke_and_wait("pay", middle), name="parent"))
    drain()
    prune(app)
    assert (app.list_executions(task=middle), supplier.calls) == ([], ["charge", "ship"])

    with pytest.raises(NotRetryable, match="its effects would be repeated"):
        app.retry(handle, from_step="pay")


@pytest.mark.parametrize("is_in_doubt", [True, False])
def test_nothing_is_started_anew_while_a_refund_is_owed(app, drain, supplier, is_in_doubt):
    app.task(lambda ctx, what: supplier.call("flaky"), name="refund")

    @app.task(retry=Retry(attempts=1))
    def child(ctx):
        ctx.step("charge", lambda: 1 / (not is_in_doubt), compensate="refund")
        raise PermanentError

    handle = app.invoke(app.task(lambda ctx: ctx.invoke_and_wait("pay", child), name="parent"))
    drain()
    [owed] = app.list_executions(owed=True)
    with pytest.raises(NotRetryable, match=f"compensation {owed.id} has not undone its step"):
        app.retry(handle, from_step="pay")
    if not is_in_doubt:
        with pytest.raises(NotRetryable, match=f"Do not invoke it afresh.*{owed.id}"):
            app.retry(owed.parent_id)

    app.dismiss(owed)
    with pytest.raises(NotRetryable, match=r"Invoke it afresh$"):
        app.retry(owed.parent_id)
    app.retry(handle, from_step="pay")
    drain()
    assert len(app.list_executions(task=child)) == 2


def test_a_refusal_does_not_advise_repeating_what_a_childs_siblings_did(app, drain, shop):
    handle = app.invoke(app.task(lambda ctx: ctx.map("all", shop, ["1h", 0]), name="parent"))
    testing.drain(app, skip_ahead=True)

    with pytest.raises(NotRetryable, match=r"its steps are undone\. Invoke only that child"):
        app.retry(handle)
