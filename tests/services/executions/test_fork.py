"""A fork runs the later steps of a completed execution again, and owns none of the earlier ones."""

import asyncio
from contextlib import closing, suppress
from datetime import timedelta

import pytest
from pydantic import SecretStr

from durable import (
    Call,
    Durable,
    ExecutionBusy,
    ExecutionFailed,
    NotRetryable,
    PermanentError,
    Retry,
    StepFailed,
    WaitTimeout,
    Worker,
)
from durable.runtime.worker.maintenance import pruner
from durable.sql.contention import PATIENCE


@pytest.fixture
def did():
    return []


@pytest.fixture
def faults():
    return set()


@pytest.fixture
def order(app, did, faults):
    refund = app.task(lambda charge: did.append(f"refund {charge}"), name="refund")
    pack = app.task(lambda: did.append("pack"), name="pack")

    @app.task(remove_on_complete="1d")
    def order(ctx, number):
        def act(name):
            if name in faults:
                raise PermanentError("no")
            did.append(name)
            return ctx.idempotency_key

        ctx.publish("begun")
        charge = ctx.step("charge", act, "charge", compensate=refund)
        child = ctx.invoke("pack", pack, cancel_with_parent=True)
        ctx.emit("tell", "packed")
        ctx.publish("packed")
        mail = ctx.step("mail", act, "mail")
        ctx.publish("mailed")
        return [number, ctx.meta, charge, str(child.id), mail]

    return order


@pytest.fixture
def original(app, drain, order, did):
    handle = app.invoke(order, 7, meta={"shop": "a"}, dedupe_key="order", priority=3)
    drain()
    did.clear()
    return handle


@pytest.mark.both_drivers
def test_only_the_later_steps_run_again_under_keys_of_its_own(app, drain, original, did):
    before = app.get_execution(original)
    fork = app.fork(original, "mail")
    assert app.check() == []
    drain()
    assert did == ["mail"]
    assert fork.result(0)[:-1] == original.result(0)[:-1]
    assert fork.result(0)[-1] != original.result(0)[-1]
    row, after = app.get_execution(fork), app.get_execution(original)
    assert (row.forked_from, row.dedupe_key, row.priority) == (original.id, None, 3)
    assert (after.ended_at, after.holds_key, len(after.steps)) == (before.ended_at, True, 4)
    assert [item.value for item in app.stream(fork)] == ["begun", "packed", "mailed"]
    assert f"a fork of execution {original.id}" in app.explain(fork)
    assert f"forked as execution {fork.id}" in app.explain(original)


def test_its_failure_undoes_nothing_of_the_originals_and_it_can_be_retried(
    app, drain, original, did, faults
):
    faults.add("mail")
    fork = app.fork(original, "mail")
    drain()
    assert (did, app.get_execution(fork).status) == ([], "failed")
    with pytest.raises(NotRetryable, match="'charge' is its original's"):
        app.retry(fork, from_step="charge")
    faults.clear()
    app.retry(fork)
    drain()
    assert did == ["mail"]
    with pytest.raises(NotRetryable, match="'charge' is its original's"):
        app.fork(fork, "charge")


def test_refusals(app, drain, order, original):
    with pytest.raises(NotRetryable, match="'charge' has a compensation"):
        app.fork(original, "charge")
    with pytest.raises(NotRetryable, match=r"has no step 'mial'. Its steps: 'charge'"):
        app.fork(original, "mial")
    with pytest.raises(NotRetryable, match="fork it"):
        app.retry(original)
    fork = app.fork(original, "mail")
    with pytest.raises(NotRetryable, match=r"forked before.*both would run"):
        app.fork(original, "mail")
    with pytest.raises(NotRetryable, match="it is pending"):
        app.fork(fork, "mail")
    assert len(app.list_executions(task=order)) == 2


def test_no_call_compensation_or_charging_child_runs_twice(app, drain):
    refund = app.task(lambda ctx, charge: ctx.step("pay", str), name="refund")
    pay = app.task(lambda ctx: ctx.step("charge", str, compensate=refund), name="pay")
    add = app.entity("account", dict).task(lambda ctx: ctx.step("note", str), name="add")

    @app.task
    def order(ctx):
        ctx.step("first", str)
        ctx.invoke_and_wait("pay", pay)
        ctx.map("all", refund, [1])

    @app.task
    def failing(ctx):
        ctx.step("charge", str, compensate=refund)
        raise PermanentError("no")

    parent, call, failed = app.invoke(order), app.invoke(add, entity_id=1), app.invoke(failing)
    drain()
    [undoing] = app.list_executions(parent=failed)
    for execution, key, why in [
        (parent, "first", "its effects would be repeated"),
        (parent, "all/results", "Fork from 'all'"),
        (call, "note", "a call to an entity"),
        (undoing, "pay", "undo its step twice"),
        (failed, "charge", "Retry it instead"),
    ]:
        with pytest.raises(NotRetryable, match=why):
            app.fork(execution, key)


def test_a_step_in_doubt_is_neither_repeated_nor_reported_again(app, drain):
    refund = app.task(lambda charge: None, name="refund")

    @app.task
    def order(ctx):
        with suppress(StepFailed, ZeroDivisionError):
            ctx.step("charge", lambda: 1 / 0, compensate=refund, retry=Retry(attempts=1))
        ctx.step("mail", str)

    original = app.invoke(order)
    drain()
    with pytest.raises(NotRetryable, match="has a compensation"):
        app.fork(original, "charge")
    fork = app.fork(original, "mail")
    drain()
    assert app.get_execution(fork).status == "completed"
    assert [each.parent_id for each in app.list_executions(owed=True)] == [original.id]


def test_it_reads_again_only_the_events_that_its_later_steps_took(app, drain):
    @app.task
    def tally(ctx):
        return [ctx.wait_for_event(key, "vote") for key in ("first", "second")]

    original = app.invoke(tally)
    for vote in "abc":
        app.emit("vote", vote)
    drain()
    fork = app.fork(original, "second")
    drain()
    assert fork.result(0) == original.result(0) == ["a", "b"]


def test_it_forks_from_a_branch_or_an_overlapping_step(app, drain, did):
    @app.task
    def branching(ctx):
        ctx.parallel("all", {name: Call(did.append, name) for name in "ab"})

    @app.task
    async def overlapping(ctx):
        await asyncio.gather(*(ctx.step(name, did.append, name) for name in "cd"))
        await ctx.step("e", did.append, "e")

    originals = app.invoke(branching), app.invoke(overlapping)
    drain()
    did.clear()
    forks = app.fork(originals[0], "all/b"), app.fork(originals[1], "d")
    drain()
    assert sorted(did) == ["b", "d", "e"]
    assert [app.get_execution(each).status for each in forks] == ["completed"] * 2


def test_it_outlives_its_original(app, drain, clock, original, did):
    fork = app.fork(original, "mail")
    clock.advance(timedelta(days=2))
    pruner.prune(app.database.pool, None)
    assert [each.id for each in app.list_executions(task="order")] == [fork.id]
    drain()
    assert did == ["mail"]


def test_erasing_it_spares_the_original_and_erasing_that_takes_it_too(app, drain, original):
    fork = app.fork(original, "mail")
    drain()
    erased = app.erase(fork)
    assert (erased.executions, erased.events) == (1, 0)
    app.fork(original, "mail")
    drain()
    app.erase(original)
    assert app.list_executions() == []


def test_one_fork_is_made_at_a_time_in_its_callers_transaction(app, engine, original):
    with engine.connect() as conn, engine.connect() as rival:
        app.fork(original, "mail", session=conn)
        with pytest.raises(ExecutionBusy):
            app.fork(original, "mail", session=rival.execution_options(**{PATIENCE: 0}))
    assert len(app.list_executions(task="order")) == 1


def test_its_secrets_stay_encrypted_and_readable(url):
    with closing(Durable(url, secret_keys=["k" * 43 + "="])) as app:

        @app.task
        def login(ctx, password: SecretStr):
            token = ctx.step("token", lambda: SecretStr("t0ken"))
            return ctx.step(
                "use", lambda: len(password.get_secret_value() + token.get_secret_value())
            )

        original = app.invoke(login, SecretStr("hunter2"))
        Worker(app).drain()
        fork = app.fork(original, "use")
        Worker(app).drain()
        row = app.get_execution(fork)
        assert fork.result(0) == 12
        assert "hunter2" not in str(row.payload)
        assert "t0ken" not in str(row.steps[0].result)


@pytest.fixture
def checkout(app, did, faults):
    """It charges only once `faults` has lost "skip", as after a fix."""
    refund = app.task(lambda charge: None, name="refund")

    def check():
        if "check" in faults:
            raise PermanentError("no")

    @app.task
    def checkout(ctx):
        ctx.step("check", check)
        if "skip" not in faults:
            ctx.step("charge", did.append, "charge", compensate=refund)

    return checkout


def test_a_failed_fork_is_not_retried_once_another_has_its_work(app, drain, checkout, did, faults):
    faults.add("skip")
    original = app.invoke(checkout)
    drain()
    faults.symmetric_difference_update({"skip", "check"})
    failed = app.fork(original, "check")
    drain()
    faults.clear()
    app.fork(original, "check")
    with pytest.raises(NotRetryable, match="taken over its work"):
        app.retry(failed)
    drain()
    assert did == ["charge"]


@pytest.mark.parametrize("charging", ["original", "fork"])
def test_a_fork_of_a_fork_counts_as_one_of_the_original(app, drain, checkout, faults, charging):
    faults.add("skip")
    family = {"original": app.invoke(checkout)}
    drain()
    family["fork"] = app.fork(family["original"], "check")
    drain()
    faults.clear()
    app.fork(family.pop(charging), "check")
    [other] = family.values()
    with pytest.raises(NotRetryable, match="both would run"):
        app.fork(other, "check")
    drain()
    with pytest.raises(NotRetryable, match="its effects would be repeated"):
        app.fork(other, "check")


@pytest.mark.parametrize("key", [None, "pay"])
def test_a_failed_child_gives_way_to_the_forks(app, drain, checkout, did, faults, key):
    @app.task
    def order(ctx):
        with suppress(ExecutionFailed):
            ctx.invoke_and_wait("pay", checkout, dedupe_key=key)

    faults.add("check")
    original = app.invoke(order)
    drain()
    [failed] = app.list_executions(parent=original)
    faults.clear()
    app.fork(original, "pay")
    drain()
    assert did == ["charge"]
    with pytest.raises(NotRetryable, match="it was superseded"):
        app.retry(failed)


WAITS = {
    "one": lambda ctx, child: ctx.wait_for_result("wait", child),
    "all": lambda ctx, child: ctx.wait_for_all("wait", [child])[0],
    "any": lambda ctx, child: ctx.wait_for_any("wait", {"child": child}).result(),
    "each": lambda ctx, child: 5 * len(list(ctx.as_completed("wait", [child]))),
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("removed", ["before the fork", "before it runs"])
def test_it_waits_again_for_a_child_that_is_removed(app, drain, clock, did, wait, removed):
    quote = app.task(lambda: did.append("quote") or 5, name="quote", remove_on_complete="1d")

    @app.task(remove_on_complete="30d")
    def order(ctx):
        child = ctx.invoke("start", quote)
        ctx.step("mail", did.append, "mail")
        return WAITS[wait](ctx, child)

    original = app.invoke(order)
    drain()
    did.clear()
    clock.advance(timedelta(days=2))
    if removed == "before the fork":
        pruner.prune(app.database.pool, None)
        with pytest.raises(NotRetryable, match=r"has been removed. Fork from 'start'"):
            app.fork(original, "mail")
    fork = app.fork(original, "start" if removed == "before the fork" else "mail")
    pruner.prune(app.database.pool, None)
    drain()
    assert fork.result(0) == 5
    assert sorted(did) == ["mail", "quote"][: 1 + (removed == "before the fork")]


@pytest.mark.parametrize("verb", ["fork", "retry"])
def test_a_child_is_not_replaced_once_its_fork_has_charged(app, drain, checkout, faults, verb):
    @app.task
    def order(ctx):
        ctx.invoke_and_wait("pay", checkout)
        if verb == "retry":
            raise PermanentError("no")

    faults.add("skip")
    parent = app.invoke(order)
    drain()
    faults.clear()
    app.fork(*app.list_executions(parent=parent), "check")
    drain()
    with pytest.raises(NotRetryable, match="its effects would be repeated"):
        getattr(app, verb)(parent, from_step="pay")


@pytest.mark.parametrize(
    "wait",
    [
        lambda ctx, slow: ctx.wait_for_any("wait", {"a": slow, "b": ctx.invoke("b", "quick")}),
        lambda ctx, slow: ctx.wait_for_result("wait", slow, timeout="1m"),
        lambda ctx, slow: ctx.wait_for_all("wait", [slow], timeout="1m"),
    ],
)
def test_a_removed_child_that_came_too_late_is_missed_too(app, drain, clock, wait):
    app.task(lambda: None, name="quick")
    slow = app.task(lambda ctx: ctx.sleep("nap", "1h"), name="slow", remove_on_complete=0)

    @app.task
    def parent(ctx):
        child = ctx.invoke("start", slow)
        with suppress(WaitTimeout):
            wait(ctx, child)
        ctx.wait_for_any("other", {"it": ctx.invoke("another", "quick")})

    handle = app.invoke(parent)
    for _ in range(3):
        drain()
        clock.advance("1h")
    pruner.prune(app.database.pool, None)
    assert app.list_executions(task=slow) == []

    with pytest.raises(NotRetryable, match=r"has been removed. Fork from 'start'"):
        app.fork(handle, "wait")
    fork = app.fork(handle, "other")
    drain()
    assert app.get_execution(fork).status == "completed"
