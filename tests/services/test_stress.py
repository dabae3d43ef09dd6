"""Random trees under random interference. STRESS_TREES and STRESS_SEED make a longer run."""

import os
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from uuid import UUID

import pytest
import sqlalchemy as sa

from durable import (
    ExecutionCancelled,
    ExecutionFailed,
    ExecutionNotFound,
    NotRetryable,
    PermanentError,
    Retry,
    WaitTimeout,
    Worker,
)
from durable.models import OPEN, Execution, Subscription
from durable.models.execution import KEPT
from durable.services.runs.outcomes import Lost, Release
from durable.services.runs.settle import settle
from durable.sql.contention import PATIENCE
from tests.support.invariants import broken_invariants

TREES = int(os.environ.get("STRESS_TREES", "56"))
SEED = int(os.environ.get("STRESS_SEED", "1"))
CALLERS, WORKERS, LIMIT = 8, 3, 3
TASKS = ("plain", "limited", "fleeting")
COUNTERS = ("a", "b", "c")
UNSUCCESSFUL = (ExecutionCancelled, ExecutionFailed, ExecutionNotFound, WaitTimeout)


@dataclass
class Counted:
    total: int = 0
    calls: list[UUID] = field(default_factory=list)


def add(ctx, amount):
    """It changes the state first, so that any trace of an unsuccessful call would show."""
    ctx.state.total += amount
    ctx.state.calls.append(ctx.execution_id)
    ctx.step("note", int, compensate="counter.undo" if amount % 3 == 0 else None)
    if amount % 4 == 0:
        ctx.sleep("nap", "10ms")
    if amount % 5 == 0 and ctx.run_number <= 2:
        raise (PermanentError if amount % 2 else ConnectionError)()
    return ctx.state.total


def undo(ctx, _):
    ctx.state.total += 1
    ctx.state.calls.append(ctx.execution_id)
    return ctx.state.total


def node(ctx, plan):
    """Its moves come from its seed, so every replay makes the same ones."""
    seed, depth, stranger = plan
    rng, children = random.Random(seed), []

    def child():
        return rng.choice(TASKS), (rng.getrandbits(32), depth - 1, stranger)

    for key in map(str, range(rng.randint(1, 4))):
        move, timeout = rng.randrange(10), rng.choice([None, None, 0, "30ms"])
        with suppress(*UNSUCCESSFUL if rng.random() < 0.7 else ()):
            if move <= 1 and depth:
                children.append(ctx.invoke(key, *child(), cancel_with_parent=rng.random() < 0.8))
            elif move <= 3 and depth:
                ctx.invoke_and_wait(key, *child(), timeout=timeout)
            elif move == 4:
                ctx.wait_for_all(key, children, timeout=timeout)
            elif move == 5:
                branches = {"event": ctx.subscribe(f"s{key}", "ping", match={"n": seed % 4})}
                ctx.wait_for_any(key, branches | {str(c): c for c in children}, timeout="200ms")
            elif move == 6 and stranger:
                ctx.wait_for_result(key, stranger, timeout=timeout)
            elif move == 7 and children:
                ctx.cancel(key, rng.choice(children))
            elif move == 8:
                amount, counter = rng.randrange(100), rng.choice(COUNTERS)
                ctx.invoke_and_wait(key, "counter.add", amount, entity_id=counter, timeout=timeout)
            else:
                ctx.step(key, int, compensate="sequel" if rng.random() < 0.3 else None)
    if rng.random() < 0.2:
        raise rng.choice([PermanentError, ConnectionError])


def lose_a_claim(engine, rng):
    """As the rescuer does for a dead worker, though this one's handler goes on unaware."""
    e = Execution
    running = sa.select(e.id, e.claim_token).where(e.status == "running", e.losses == 0)
    with engine.begin() as conn:
        if claims := conn.execute(running).all():
            settle(conn, [Release(*rng.choice(claims), Lost())])


def check_the_counters(app, counters, sent, retried):
    for counter in COUNTERS:
        state = app.get_state(counters, counter) or Counted()
        its = sa.select(Execution.id, Execution.payload, Execution.task, Execution.result).where(
            Execution.entity_id == counter, Execution.status == "completed"
        )
        with app.database.engine.connect() as conn:
            completed = {row.id: row for row in conn.execute(its)}
        assert sorted(state.calls) == sorted(completed)
        total = 0
        for call in map(completed.get, state.calls):
            total += call.payload if call.task == "counter.add" else 1
            assert call.result == total
        assert state.total == total
        for calls in sent:
            in_order = [id_ for id_ in calls if id_ in completed and id_ not in retried]
            assert [id_ for id_ in state.calls if id_ in in_order] == in_order


@pytest.mark.timeout(120 + TREES)
@pytest.mark.slow
def test_random_trees_keep_the_invariants(app, engine, start_worker, threads, caplog):
    app.task(lambda ctx, payload: None, name="sequel")
    shared = {"retry": Retry(attempts=2, delay=0), "dead_letter": "sequel"}
    app.task(node, name="plain", **shared)
    app.task(node, name="limited", concurrency=LIMIT, **shared)
    app.task(node, name="fleeting", remove_on_complete=0, remove_on_fail=0, **shared)
    counters = app.entity("counter", Counted)
    counters.task(add, **shared)
    counters.task(undo)
    workers = [start_worker(concurrency=8) for _ in range(WORKERS)]
    roots, sent, retried = [], [[] for _ in range(CALLERS)], set()

    # Callers may pick the same execution, and among so many threads a retry can take seconds.
    patient = engine.execution_options(**{PATIENCE: 30})

    def check():
        with engine.connect() as conn:
            assert broken_invariants(conn) == {}
        assert [each.getMessage() for each in caplog.records if "is blocked" in each.msg] == []
        assert len(app.list_executions(task="limited", status="running")) <= LIMIT

    def interfere(caller):
        rng = random.Random(f"{SEED} {caller}")
        for turn in range(TREES // CALLERS):
            # Only older trees are awaited, and never a key's holder, so no cycle can form.
            plan = (rng.getrandbits(32), 3, rng.choice(roots[-20:]).id if roots else None)
            if rng.random() < 0.3:
                app.invoke(rng.choice(TASKS), plan, dedupe_key=rng.choice("abc"), supersede=True)
            else:
                roots.append(app.invoke(rng.choice(TASKS), plan))
            app.emit("ping", {"n": rng.randrange(4)})
            sent[caller].append(
                app.invoke("counter.add", rng.randrange(100), entity_id=rng.choice(COUNTERS)).id
            )
            if rng.random() < 0.3:
                lose_a_claim(engine, rng)
            if rng.random() < 0.3:
                begun = app.list_executions(status=OPEN, task="counter.add")
                ended = app.list_executions(
                    status=["cancelled", "failed"], task="counter.add", limit=5
                )
            else:
                begun = app.list_executions(status=["running", "waiting"], task=rng.choice(TASKS))
                ended = app.list_executions(status="cancelled", task="plain", limit=5)
            with suppress(ExecutionNotFound, NotRetryable), patient.begin() as conn:
                if begun and rng.random() < 0.5:
                    app.cancel(rng.choice(begun), session=conn)
                elif ended and rng.random() < 0.5:
                    retried.add((chosen := rng.choice(ended)).id)
                    app.retry(chosen, session=conn)
            if turn % 4 == 0:
                check()

    list(threads.map(interfere, range(CALLERS)))
    while app.list_executions(status=OPEN, limit=1):
        list(threads.map(Worker.drain, workers))
        check()

    with engine.connect() as conn:
        assert conn.execute(sa.select(Subscription).where(Subscription.key != KEPT)).all() == []
        endings = conn.execute(sa.select(Execution.status, Execution.error_type)).all()
        errors = set(conn.scalars(sa.select(Execution.error)))
    check_the_counters(app, counters, sent, retried)
    print(Counter(status.value for status, _ in endings))
    expected = {None, "ConnectionError", "durable.errors.PermanentError"}
    expected |= {f"durable.errors.{error.__name__}" for error in UNSUCCESSFUL}
    assert {error_type for _, error_type in endings} <= expected
    assert {"Cancelled by user", "Cancelled: parent timed out"} <= errors
