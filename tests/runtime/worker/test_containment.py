"""One row that the server refuses, or Python cannot read, is set aside and the rest go on."""

from contextlib import suppress

import pytest
import sqlalchemy as sa

from durable import Call, Invocation, WaitTimeout
from durable.db.pool import Timeouts
from durable.runtime.replay import branches
from durable.runtime.worker import connections, containment
from durable.runtime.worker.maintenance import chores
from tests.support.barriers import eventually

pytestmark = pytest.mark.both_drivers(slow=True)

REFUSE = "RAISE EXCEPTION 'not this one'"
HANG = "PERFORM pg_sleep(60)"
POISON = "NEW.priority = 1"
ITS_STEP = "NEW.key = 'poison'"


@pytest.fixture
def sql(engine):
    def run(statement, **values):
        with engine.begin() as conn:
            conn.execute(sa.text(statement), values)

    return run


@pytest.fixture
def trap(sql):
    """Makes the server refuse some writes. Returns a function that lifts that."""

    def set_trap(table, condition, action=REFUSE):
        sql(f"""
            CREATE FUNCTION trap() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN {action}; RETURN NEW; END $$
        """)
        sql(f"""
            CREATE TRIGGER trap BEFORE INSERT OR UPDATE ON durable.{table}
            FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION trap()
        """)
        return lambda: sql("DROP FUNCTION trap CASCADE")

    return set_trap


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connections, "_SHORTEST_STATEMENT", 1)
    monkeypatch.setattr(containment, "BRIEF", Timeouts(statement=0.5))


def among_others(app, task, **options):
    """Returns the poisoned one, and the others."""
    handles = app.invoke_many(
        task,
        [Invocation(f"k{n}") for n in range(4)] + [Invocation("poison", priority=1)],
        **options,
    )
    return handles[-1], handles[:-1]


def statuses(app, handles):
    return {app.get_execution(handle).status for handle in handles}


def assert_blocked(app, handle, *words):
    execution = app.get_execution(handle)
    assert (execution.status, execution.attempts) == ("pending", 0)
    assert all(word in execution.blocked_reason for word in words), execution.blocked_reason


def workflow(ctx, key):
    ctx.step(key, len, key)
    return key


def waiter(ctx, key):
    ctx.wait_for_event(key, "go")


def looker(ctx, key):
    with suppress(WaitTimeout):
        ctx.wait_for_event(key, "go", timeout="0s")


def emitter(ctx, key):
    try:
        ctx.emit(key, "went", dedupe_key=str(ctx.execution_id))
    except Exception:
        return "hidden"


def sleeper(ctx, key):
    ctx.sleep(key, "0s" if key != "poison" else "1h")


@pytest.mark.parametrize(
    ("handler", "table", "condition", "what"),
    [
        (workflow, "executions", f"{POISON} AND NEW.status = 'running'", "claiming it"),
        (workflow, "steps", ITS_STEP, 'saving step "poison"'),
        (workflow, "executions", f"{POISON} AND NEW.status = 'completed'", "how its run ended"),
        (waiter, "steps", ITS_STEP, 'saving step "poison"'),
        (looker, "steps", ITS_STEP, 'deciding wait "poison"'),
        (emitter, "steps", ITS_STEP, "a write for it"),
        (sleeper, "steps", ITS_STEP, "failed"),
    ],
    ids=["claim", "step", "ending", "parking", "wait", "emit", "sleep"],
)
def test_a_refused_write_blocks_only_its_execution_until_that_is_mended(
    app, drain, clock, trap, handler, table, condition, what
):
    poisoned, others = among_others(app, app.task(handler))
    app.emit("go")
    lift = trap(table, condition)
    drain()
    assert statuses(app, others) == {"completed"}
    assert_blocked(app, poisoned, what, "not this one")

    lift()
    drain()
    clock.advance("2h")
    drain()
    assert statuses(app, [poisoned]) == {"completed"}


def test_a_refused_query_for_one_branch_does_not_lose_anothers_result(
    app, start_worker, gate, monkeypatch
):
    bank = app.limit("bank", rate=(1, "1h"))
    monkeypatch.setattr(branches, "offered_steps", lambda conn, _: conn.exec_driver_sql("SELECT x"))
    runs = []

    @app.task
    def order(ctx):
        runs.append(ctx._run)
        ctx.parallel("all", [gate.pass_through, Call(int, limit=bank), Call(str, limit=bank)])

    handle = app.invoke(order)
    start_worker()
    eventually(lambda: runs and runs[0].is_over)
    gate.open()

    eventually(lambda: app.get_execution(handle).is_blocked)
    assert "all/0" in [step.key for step in app.get_execution(handle).steps]


def test_a_refused_step_is_neither_undone_nor_repeated(app, start_worker, clock, trap):
    calls = []
    refund = app.task(lambda ctx, paid: calls.append("refund"), name="refund")

    @app.task
    def order(ctx):
        ctx.step("charge", calls.append, "charge", compensate=refund)
        ctx.step("poison", calls.append, "ship")

    trap("steps", ITS_STEP)
    handle, worker = app.invoke(order), start_worker()
    worker.drain()
    clock.advance("5h")
    worker.drain()

    assert calls == ["charge", "ship"]
    assert_blocked(app, handle)


@pytest.mark.parametrize("options", [{"concurrency": 2}, {"group_concurrency": 1}, {"size": 5}])
def test_a_refused_claim_of_limited_work_blocks_only_its_execution(app, drain, trap, options):
    declare = app.batch_task(wait="0s", **options) if "size" in options else app.task(**options)
    poisoned, others = among_others(app, declare(lambda ctx, payload: None), group="g")
    trap("executions", f"{POISON} AND NEW.status = 'running'")
    drain()

    assert statuses(app, others) == {"completed"}
    assert_blocked(app, poisoned, "claiming it")


def test_a_refused_timer_blocks_only_its_execution(app, drain, clock, trap):
    poisoned, others = among_others(app, app.task(workflow), delay="1m")
    trap("executions", f"{POISON} AND NEW.ready")
    clock.advance("1m")
    drain()
    drain()  # a worker that starts tries it again

    assert statuses(app, others) == {"completed"}
    assert_blocked(app, poisoned, "waking it")


def test_refused_routing_blocks_only_its_execution(app, drain, trap):
    poisoned, others = among_others(app, "workflow")
    app.task(workflow)
    trap("executions", f"{POISON} AND NEW.queue IS NOT NULL")
    drain()

    assert statuses(app, others) == {"completed"}
    assert_blocked(app, poisoned, "giving it a queue")


@pytest.mark.parametrize("options", [{}, {"delay": "1ms"}], ids=["claim", "timer"])
def test_a_row_that_refuses_every_write_is_passed_over(app, start_worker, trap, caplog, options):
    poisoned, others = among_others(app, app.task(workflow), **options)
    trap("executions", POISON)
    start_worker()

    assert [each.result("30s") for each in others] == ["k0", "k1", "k2", "k3"]
    assert app.invoke("workflow", "later", **options).result("30s") == "later"
    assert f"{poisoned.id} is stuck" in caplog.text


def test_a_refused_takeover_blocks_only_its_execution(app, engine, puppeteer, drain, trap):
    app.task(lambda ctx: None, name="puppet", queue="stage")
    others, poisoned = [puppeteer.running().id for _ in range(3)], puppeteer.running(priority=1).id
    trap("executions", f"{POISON} AND NEW.ready")
    drain()  # the puppeteer holds no worker's lease, so it counts as lost

    assert statuses(app, others) == {"completed"}
    assert_blocked(app, poisoned, "lost worker")


@pytest.mark.parametrize(
    ("table", "condition"),
    [("steps", ITS_STEP), ("executions", f"{POISON} AND NEW.ready")],
    ids=["step", "timer"],
)
@pytest.mark.slow
def test_a_write_that_never_ends_blocks_only_its_execution(
    app, start_worker, trap, impatient, table, condition
):
    poisoned, others = among_others(app, app.task(workflow), delay="1ms")
    trap(table, condition, HANG)
    start_worker(lease="2s")

    assert len({each.result("30s") for each in others}) == 4
    eventually(lambda: app.get_execution(poisoned).blocked_reason)
    assert_blocked(app, poisoned, "statement timeout")


def test_a_locked_table_is_no_executions_fault(app, engine, start_worker, gate, impatient, caplog):
    calls = []
    task = app.task(lambda ctx: ctx.step("s", lambda: calls.append(gate.pass_through())), name="t")
    handle = app.invoke(task)
    start_worker(lease="2s")
    gate.await_arrival()
    with engine.begin() as migration:
        migration.exec_driver_sql("LOCK durable.steps IN SHARE MODE")
        gate.open()
        eventually(lambda: "failed while saving steps" in caplog.text)

    handle.result("30s")
    assert (len(calls), "is blocked" in caplog.text) == (1, False)


HUGE_NUMBER = """('{"n": 1' || repeat('0', 5000) || '}')::jsonb"""


@pytest.mark.parametrize(
    "change",
    [f"origin = {HUGE_NUMBER}", f"meta = {HUGE_NUMBER}, runs = 1", f"meta = {HUGE_NUMBER}"],
    ids=["origin", "resumed", "meta"],
)
def test_a_row_that_python_cannot_read_blocks_only_its_execution(app, engine, sql, drain, change):
    _, others = among_others(app, app.task(workflow))
    sql(f"UPDATE durable.executions SET {change} WHERE priority = 1")
    drain()

    assert statuses(app, others) == {"completed"}
    with engine.connect() as conn:
        its = "SELECT status, blocked_reason FROM durable.executions WHERE priority = 1"
        status, why = conn.exec_driver_sql(its).one()
    assert (status, why.startswith("claiming it failed: ValueError")) == ("pending", True)


@pytest.mark.parametrize("moment", ["infinity", "-infinity"])
def test_a_time_that_python_cannot_hold_stops_nothing(app, sql, drain, clock, moment):
    _, others = among_others(app, app.task(workflow), delay="1m")
    sql("UPDATE durable.executions SET run_at = :moment WHERE priority = 1", moment=moment)
    clock.advance("1m")
    drain()

    assert statuses(app, others) == {"completed"}


def test_a_chore_that_keeps_failing_stops_no_other(app, start_worker, monkeypatch, caplog):
    def broken(*_):
        raise KeyError("a bug")

    app.task(workflow)
    app.emit("go")
    with monkeypatch.context() as patch:
        patch.setattr(chores, "deliver_events", broken)
        start_worker()
        assert app.invoke("workflow", "on time", delay="50ms").result("30s") == "on time"
        eventually(lambda: "delivering events failed: KeyError" in caplog.text)


def test_the_longest_names_run_after_a_delay(app, drain, clock):
    task, queue, group = (
        "".join(chr(0x20000 + (n * step) % 40_000) for n in range(255))
        for step in (7919, 613, 3571)
    )
    app.task(workflow, name=task, queue=queue, group_concurrency=1)
    handles = app.invoke_many(task, ["a", "b"], queue=queue, group=group, delay="1m")
    clock.advance("1m")
    drain()

    assert statuses(app, handles) == {"completed"}


def test_a_lease_of_a_month_suits_the_servers_settings(app, drain):
    task = app.task(lambda ctx: ctx.transaction("t", lambda session: 1), name="t")
    handle = app.invoke(task)
    drain(lease="30d")

    assert handle.result("0s") == 1


def test_a_probe_fails_while_an_index_is_being_built(app, engine):
    with engine.begin() as conn:
        conn.exec_driver_sql("LOCK TABLE durable.executions IN SHARE MODE")

        with pytest.raises(sa.exc.OperationalError, match="statement timeout"):
            containment.probe(app.database.pool, Timeouts(statement=0.05))
