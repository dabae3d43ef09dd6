"""What a worker holds is bounded in bytes, and what it does follows the work."""

import random
from collections import Counter
from contextlib import closing
from datetime import timedelta

import pytest
import sqlalchemy as sa

from durable import InvalidValue, Invocation
from durable.runtime.worker import group_commit, intake
from durable.runtime.worker.connections import worker_pool
from durable.runtime.worker.write_kinds import Outcomes
from durable.services.runs import load
from durable.services.runs.admission import Limiter
from durable.services.runs.claim import DEFERRED, claim
from durable.services.workers.register import register_tasks
from tests.support.barriers import eventually

KB = 1024


@pytest.fixture
def pool(app):
    with closing(worker_pool(app, timedelta(minutes=1))) as pool:
        yield pool


def noise(size, seed=0):
    """Text that does not compress."""
    return random.Random(seed).randbytes(size // 2).hex()


def test_a_claim_carries_no_large_value_and_loading_stops_at_its_budget(app, pool, puppeteer):
    payloads = ["small", "x" * 100 * KB, noise(100 * KB), "y" * 100 * KB, "z" * 100 * KB]
    app.invoke_many("job", payloads, queue="q", meta={"tenant": 1})
    claims = claim(pool, puppeteer.claimant._replace(queues=["q"]), 1, ["job"], 10)
    assert [each.payload for each in claims] == ['"small"', *[DEFERRED] * 4]

    loaded = load.load_claims(pool, claims[1:], budget=150 * KB)
    assert [each.claim.payload[1:-1] for each in loaded] == payloads[1:3]
    assert [each.claim.meta for each in loaded] == [{"tenant": 1}] * 2
    assert load.load_claims(pool, [claims[1]._replace(token=2)]) == [None]


def test_large_payloads_behind_quick_work_are_not_all_held_at_once(app, drain, monkeypatch):
    monkeypatch.setattr(load, "BUDGET", 100 * KB)
    held, most, jobs = set(), [], intake.Intake.jobs

    def watch(*arguments):
        made, surplus = jobs(*arguments)
        held.update(job.runs[0].claim.id for job in made if len(job.runs[0].claim.payload) > KB)
        most.append(len(held))
        return made, surplus

    monkeypatch.setattr(intake.Intake, "jobs", watch)
    monkeypatch.setattr(intake.Workload, "starts_soon", lambda self: 500)

    @app.task
    def measure(ctx, text):
        held.discard(ctx.execution_id)
        return len(text)

    handles = app.invoke_many(measure, ["x"] * 50 + ["x" * 60 * KB] * 30)
    drain(concurrency=2)

    assert Counter(each.result("0s") for each in handles) == {1: 50, 60 * KB: 30}
    assert 0 < max(most) <= 6  # two threads, and the budget for what waits


def test_a_batch_is_cut_to_the_budget(app, drain, monkeypatch):
    monkeypatch.setattr(load, "BUDGET", 100 * KB)
    sizes = []
    task = app.batch_task(size=10, wait="0s")(lambda ctx, texts: sizes.append(len(texts)))
    app.invoke_many(task, ["x" * 40 * KB] * 10)
    drain()

    assert (sum(sizes), max(sizes)) == (10, 3)


def test_large_step_results_are_fetched_as_the_replay_reaches_them(app, drain, clock, puppeteer):
    calls = []

    def make(n):
        calls.append(n)
        return noise(200 * KB, n)

    @app.task
    def hoard(ctx):
        results = [ctx.step(f"s{n}", make, n) for n in range(3)] + [ctx.step("small", abs, -1)]
        ctx.sleep("nap", "1m")
        return results == [noise(200 * KB, n) for n in range(3)] + [1]

    handle = app.invoke(hoard)
    drain()
    clock.advance("1m")
    with puppeteer.engine.connect() as conn:
        conn.exec_driver_sql("UPDATE durable.executions SET status = 'pending', ready = true")
        [loaded] = load.load_claims(conn, claim(conn, puppeteer.claimant, 1, [], 1, [handle.id]))
    assert (len(loaded.steps), sum(len(s.result) for s in loaded.steps.values())) == (5, 5)
    drain()

    assert (handle.result("0s"), calls) == (True, [0, 1, 2])


def test_large_results_wait_for_those_before_them_to_settle(app, start_worker, gate, monkeypatch):
    monkeypatch.setattr(group_commit, "MAX_WEIGHT", 100 * KB)
    monkeypatch.setattr(intake.Workload, "starts_soon", lambda self: 500)
    made, settle, at_first = [], Outcomes.commit, []

    def slowly(kind, outcomes, *rest):
        if not at_first:
            eventually(lambda: len(made) >= 3)
            gate.pass_through()
            at_first.append(len(made))
        return settle(kind, outcomes, *rest)

    monkeypatch.setattr(Outcomes, "commit", slowly)
    task = app.task(lambda ctx: made.append(1) or "x" * 60 * KB, name="large")
    handles = app.invoke_many(task, [None] * 30)
    start_worker(concurrency=1)
    gate.await_arrival()
    app.list_executions()  # time enough for the thread to run ahead, if it could
    gate.open()

    assert {len(each.result("30s")) for each in handles} == {60 * KB}
    assert at_first == [3]


def backlog(app, engine, count):
    tasks = [app.task(lambda ctx: None, name=f"t{n:03}", concurrency=1) for n in range(count)]
    with engine.begin() as conn:
        register_tasks(conn, [], app.tasks)
    return tasks


def test_admitting_and_claiming_read_only_the_tasks_that_are_next(app, engine, pool, puppeteer):
    for task in (tasks := backlog(app, engine, 150)):
        app.invoke_many(task, [None] * 2)
    gate = Limiter(["default"], {task.name: task.limits for task in tasks})
    claimant = puppeteer.claimant._replace(queues=["default"])
    lookups = sa.text("SELECT idx_scan FROM pg_stat_xact_user_tables WHERE relname = 'executions'")
    with pool.transaction() as conn:
        gate.admit(conn, 4)
        gate._line._good_until = float("inf")
        before = conn.scalar(lookups)
        claims = claim(conn, claimant, 1, ["other"], 4, gate.admit(conn, 4).singles)
        assert len(claims) == 4
        assert conn.scalar(lookups) - before < 100


def test_many_limited_tasks_all_run_and_the_urgent_one_first(app, engine, drain):
    ran = []
    for n in range(40):
        task = app.task(lambda ctx, n: ran.append(n), name=f"t{n}", concurrency=1)
        app.invoke_many(task, [n, Invocation(-1, priority=9) if n == 33 else n])
    drain(concurrency=1)

    assert (ran[0], len(ran)) == (-1, 80)


@pytest.mark.parametrize("seed", range(3))
def test_a_claim_finds_exactly_the_wanted_queues_and_tasks(app, pool, puppeteer, seed):
    rng, names = random.Random(seed), ["a", "B", "a b", "ab", "é", "z", "\x01", "a\x01"]
    rows = {
        app.invoke(task, queue=queue).id: (queue, task)
        for queue in rng.sample(names, 4)
        for task in rng.sample(names, 5)
    }
    with pool.transaction() as conn:
        conn.exec_driver_sql("UPDATE durable.executions SET resuming = ascii(task) = 97")
    for _ in range(20):
        queues, tasks = (rng.sample(names, rng.randrange(9)) for _ in range(2))
        with pool.transaction() as conn:
            claims = claim(conn, puppeteer.claimant._replace(queues=queues), 1, tasks, 100)
            conn.rollback()
        wanted = {id_ for id_, (queue, task) in rows.items() if queue in queues and task in tasks}
        assert {each.id for each in claims} == wanted


@pytest.mark.parametrize("limit", [{}, {"concurrency": 1}], ids=["unlimited", "limited"])
@pytest.mark.parametrize("priority", [100, -1])
def test_batches_and_lone_executions_run_in_order_of_priority(app, drain, limit, priority):
    ran = []
    batched = app.batch_task(size=2, wait="0s", name="b")(lambda ctx, ns: ran.append("batch"))
    app.invoke_many(batched, range(16))
    app.invoke(app.task(lambda ctx: ran.append("lone"), name="l", **limit), priority=priority)
    drain(concurrency=1)

    assert (len(ran), ran[0]) == (9, "lone" if priority > 0 else "batch")


@pytest.mark.parametrize("option", ["throttle", "debounce"])
@pytest.mark.parametrize(
    "differs", [{"payload": "acme"}, {"group": "acme"}, {"meta": {"of": "acme"}}]
)
def test_calls_that_may_differ_are_merged_only_under_a_key(app, option, differs):
    given = {option: "1m", **differs}
    with pytest.raises(InvalidValue, match=f"{option}= would merge.*dedupe_key"):
        app.invoke("sync", **given)
    with pytest.raises(InvalidValue, match="dedupe_key"):
        app.invoke_many("sync", [Invocation(**{"payload": None} | given)])

    acme, again, other = (app.invoke("sync", dedupe_key=key, **given) for key in "aab")
    assert acme == again != other
    assert app.invoke("sync", **{option: "1m"}) == app.invoke("sync", **{option: "1m"})


def test_a_queue_is_not_blank_and_stray_spaces_do_not_make_another(app, drain):
    task = app.task(lambda ctx: "ran", name="t", queue="mail")
    with pytest.raises(InvalidValue, match="blank"):
        app.invoke(task, queue="  ")
    handle = app.invoke(task, queue=" mail\n")
    drain()

    assert handle.result("0s") == "ran"
