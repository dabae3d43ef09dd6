import math
import threading
import time
from collections import Counter
from contextlib import closing

import pytest
import sqlalchemy as sa

from durable import DatabaseUnavailable, Durable, Retry, SchemaError, Worker, WorkerFailed
from durable.db import gate as gates
from durable.runtime.worker import (
    cell_worker,
    connections,
    dispatcher,
    job_pool,
    lifecycle,
    stalls,
)
from durable.runtime.worker.quarantine import SUSPECT_LOSSES
from durable.runtime.worker.workload import Workload
from tests.support.barriers import PATIENCE, Gate, eventually
from tests.support.cells import SCHEMAS, locked, rename, url  # noqa: F401

pytestmark = pytest.mark.both_drivers(slow=True)

SOON = f"{PATIENCE}s"


class Turnstile:
    """A task whose runs end one at a time, when the test says."""

    def __init__(self, app):
        self.inside, self.most = [], 0
        self._lock, self._is_open = threading.Lock(), False
        self.task = app.task(self._run, name="held")

    def _run(self, ctx):
        with self._lock:
            if self._is_open:
                return
            self.inside.append((ctx.schema, leave := threading.Event()))
            self.most = max(self.most, len(self.inside))
        assert leave.wait(PATIENCE)

    def holds(self, **counts):
        eventually(lambda: Counter(schema for schema, _ in self.inside) == Counter(counts), counts)

    def let_out(self, schema):
        with self._lock:
            first = next(each for each in self.inside if each[0] == schema)
            self.inside.remove(first)
        first[1].set()

    def open(self):
        with self._lock:
            self._is_open = True
            for _, leave in self.inside:
                leave.set()


@pytest.fixture
def turnstile(app, start_worker, monkeypatch):
    monkeypatch.setattr(Workload, "starts_soon", lambda self: 0)  # however soon the test is done
    monkeypatch.setattr(job_pool, "RESERVED_FOR", PATIENCE)  # however slow a claim is
    yield (turnstile := Turnstile(app))
    turnstile.open()


@pytest.fixture
def echo(app):
    return app.task(lambda ctx: ctx.step("where", lambda: ctx.schema), name="echo")


def served(worker):
    return sorted(each.schema for each in worker._lifecycle.workers)


def refused(worker):
    wanting = {k: v for it in worker._lifecycle._pools for k, v in it._wanting.copy().items()}
    return sorted(each.cell for each, until in wanting.items() if until == math.inf)


def test_free_threads_go_to_the_cell_that_has_fewest(app, turnstile, start_worker):
    north, south = map(app.using, SCHEMAS)
    worker = start_worker(schemas=SCHEMAS, concurrency=4)
    north.invoke_many(turnstile.task, [None] * 30)
    turnstile.holds(north=4)  # an idle cell keeps none back
    eventually(lambda: refused(worker) == SCHEMAS)  # so no claim of the south is under way

    south.invoke_many(turnstile.task, [None] * 30)
    for count in (1, 2):
        eventually(lambda: refused(worker) == SCHEMAS)
        turnstile.let_out("north")
        turnstile.holds(north=4 - count, south=count)
    for schema in SCHEMAS:
        eventually(lambda: refused(worker) == SCHEMAS)
        turnstile.let_out(schema)
        turnstile.holds(north=2, south=2)
    assert turnstile.most == 4
    eventually(
        lambda: len(south.list_executions(status="running")) == 2
    )  # others may take the rest


def test_more_cells_than_threads_are_served_in_rotation(app, turnstile, start_worker):
    schemas, order = ["durable", *SCHEMAS], []
    for schema in schemas:
        app.using(schema).invoke_many(turnstile.task, [None] * 5)
    worker = start_worker(schemas=schemas, concurrency=1)
    for _ in range(6):
        eventually(lambda: turnstile.inside and refused(worker) == schemas)
        order.append(turnstile.inside[0][0])
        turnstile.let_out(order[-1])
    assert set(order[:4]) == set(order[2:]) == set(schemas)


def test_a_cell_whose_claims_fail_keeps_no_thread_back(app, turnstile, start_worker, monkeypatch):
    claim, failures = dispatcher.claim, []

    def on_a_dead_server(pool, *args):
        if pool._schema == "north":
            failures.append(1)
            raise DatabaseUnavailable
        return claim(pool, *args)

    monkeypatch.setattr(dispatcher, "claim", on_a_dead_server)
    start_worker(schemas=SCHEMAS, concurrency=4)
    eventually(lambda: failures)
    app.using("south").invoke_many(turnstile.task, [None] * 5)
    turnstile.holds(south=4)


def test_a_flood_of_quick_work_does_not_hold_up_another_cell(app, start_worker):
    done, seen = [], []

    @app.task
    def flood(ctx):
        done.append(None)
        if len(done) == 200:
            app.using("south").invoke(quiet)

    quiet = app.task(lambda ctx: seen.append(len(done)), name="quiet")
    app.using("north").invoke_many(flood, [None] * 8000)
    start_worker(schemas=SCHEMAS, concurrency=2)
    assert eventually(lambda: seen)[0] < 8000


def test_each_cell_is_notified_on_one_connection(app, engine, echo, start_worker):
    worker = start_worker(schemas=SCHEMAS, poll_interval="1h")
    for each in worker._lifecycle.workers:
        eventually(lambda each=each: each._dispatchers[0]._repoll > 0.1)
        each._dispatchers[0]._poll_at = time.monotonic() + 3600
    assert [app.using(schema).invoke(echo).result(SOON) for schema in SCHEMAS] == SCHEMAS
    with engine.connect() as conn:
        listeners = "datname = current_database() AND query LIKE 'LISTEN%'"
        assert conn.scalar(sa.text(f"SELECT count(*) FROM pg_stat_activity WHERE {listeners}")) == 1


@pytest.mark.parametrize("table", ["steps", "leases", "executions"])
def test_runs_that_wait_for_a_locked_cell_leave_their_threads_to_the_others(
    app, engine, gate, echo, start_worker, table
):
    @app.task
    def pay(ctx):
        ctx.transaction("pay", lambda session: gate.pass_through())
        return ctx.attempt

    start_worker(schemas=SCHEMAS, concurrency=2)
    handles = app.using("north").invoke_many(pay, [None] * 4)
    gate.await_arrival(2)
    with locked(engine, f"north.{table}"):
        gate.open()
        assert app.using("south").invoke(echo).result(SOON) == "south"
    assert [each.result(SOON) for each in handles] == [1] * 4


def test_a_large_result_that_waits_for_a_locked_cell_leaves_its_thread_too(
    app, engine, gate, echo, start_worker
):
    @app.task
    def report(ctx):
        gate.pass_through()
        ctx.invoke("child", echo)
        return "x" * 20_000

    start_worker(schemas=SCHEMAS, concurrency=1)
    handle = app.using("north").invoke(report)
    gate.await_arrival()
    with locked(engine, "north.steps"):
        gate.open()
        assert app.using("south").invoke(echo).result(SOON) == "south"
    assert len(handle.result(SOON)) == 20_000


def test_a_cell_that_hangs_once_it_is_no_longer_listed_leaves_its_threads(
    app, engine, gate, echo, start_worker, caplog, monkeypatch
):
    monkeypatch.setattr(lifecycle, "LIST_EVERY", 0.01)
    caplog.set_level("INFO", "durable")
    listed = ["north", "south"]
    pay = app.task(lambda ctx: ctx.step("charge", gate.pass_through), name="pay")
    start_worker(schemas=listed.copy, concurrency=1, shutdown_timeout="1h")
    app.using("north").invoke(pay)
    gate.await_arrival()
    listed.remove("north")
    eventually(lambda: "no longer listed" in caplog.text)

    with locked(engine, "north.steps"):
        gate.open()
        assert app.using("south").invoke(echo).result(SOON) == "south"


def test_a_cell_that_vanishes_is_left_and_joined_again(
    app, engine, gate, echo, start_worker, caplog, monkeypatch
):
    monkeypatch.setattr(cell_worker, "_FLUSH", 0.2)
    charges = []

    @app.task
    def pay(ctx):
        ctx.step("charge", charges.append, 1)
        ctx.step("ship", gate.pass_through)
        return ctx.attempt

    worker = start_worker(schemas=SCHEMAS, concurrency=1, lease="1h")
    handle = app.using("north").invoke(pay)
    gate.await_arrival()
    rename(engine, "north", "elsewhere")
    assert app.using("south").invoke(echo).result(SOON) == "south"
    eventually(lambda: "durable migrate --schema north" in caplog.text)
    assert served(worker) == ["south"]
    rename(engine, "elsewhere", "north")
    gate.open()
    assert (handle.result(SOON), charges) == (1, [1])
    assert {each.schema for each in caplog.records if each.levelname == "ERROR"} == {"north"}
    assert "[north] the cell is not served" in caplog.text


def test_a_worker_starts_and_stops_without_the_cells_that_it_cannot_use(
    app, engine, echo, start_worker, monkeypatch
):
    monkeypatch.setattr(lifecycle, "_STRAGGLERS", 0)
    with locked(engine, "north.settings"):
        start_worker(schemas=SCHEMAS).stop()
        worker = start_worker(schemas=[*SCHEMAS, "east"])
        assert app.using("south").invoke(echo).result(SOON) == "south"
        assert served(worker) == ["south"]
    app.using("east").migrate()
    for schema in ("north", "east"):
        assert app.using(schema).invoke(echo).result(SOON) == schema


def test_a_worker_that_can_use_no_cell_says_why(app, echo, tmp_path):
    with pytest.raises(SchemaError, match="durable migrate --schema east"):
        Worker(app, schemas=["east", "west"]).start()
    with closing(Durable(f"postgresql:///none?host={tmp_path}")) as away:
        away.task(lambda ctx: None, name="any")
        with pytest.raises(DatabaseUnavailable):
            Worker(away, schemas=SCHEMAS).start()


def test_a_drain_follows_work_from_cell_to_cell_and_admits_what_it_missed(app):
    hops = []

    @app.task
    def hop(ctx, left: int):
        hops.append(ctx.schema)
        if left:
            app.using(SCHEMAS[left % 2]).invoke(hop, left - 1)

    app.using("south").invoke(hop, 4)
    with pytest.raises(WorkerFailed, match=r"Not drained: east$"):
        Worker(app, schemas=["east", *SCHEMAS]).drain()
    assert hops == ["south", "north", "south", "north", "south"]


def test_a_drain_follows_work_from_a_run_that_began_before_it(
    app, gate, echo, start_worker, monkeypatch
):
    @app.task
    def refer(ctx):
        gate.pass_through()
        app.using("north").invoke(echo)

    def drain_cell(self, drain=cell_worker.CellWorker.drain):
        drained.append(self.schema)
        if self.schema == "south":
            gate.open()
        drain(self)

    drained = []
    app.using("south").invoke(refer)
    worker = start_worker(schemas=SCHEMAS)
    gate.await_arrival()
    monkeypatch.setattr(cell_worker.CellWorker, "drain", drain_cell)
    worker.drain()
    assert drained[:3] == ["north", "south", "north"]
    assert [each.status for each in app.using("north").list_executions()] == ["completed"]


@pytest.mark.parametrize("schemas", ["east", ["east", "west"]])
def test_a_start_that_fails_logs_no_error_and_leaves_no_thread(app, echo, caplog, schemas):
    before = set(threading.enumerate())
    with pytest.raises(SchemaError, match="durable migrate --schema east"):
        Worker(app, schemas=schemas).start()
    eventually(lambda: set(threading.enumerate()) <= before)
    assert not caplog.records


@pytest.mark.parametrize("schemas", [None, SCHEMAS])
def test_the_function_that_gives_the_engine_is_called_on_the_thread_that_starts(engine, schemas):
    def give():
        callers.append(threading.current_thread())
        return engine

    callers = []
    with closing(Durable(give, schemas=schemas)) as app:
        app.task(lambda ctx: None, name="any")
        Worker(app).drain()
    assert callers == [threading.current_thread()]


def test_more_cells_than_pools_each_keep_to_their_own_tables(app, echo, monkeypatch):
    monkeypatch.setattr(connections, "_MOST_POOLS", 1)
    schemas = [*SCHEMAS, "durable"]
    handles = [app.using(schema).invoke(echo) for schema in schemas]
    Worker(app, schemas=schemas).drain()
    assert [each.result(0) for each in handles] == schemas


def test_a_worker_follows_a_function_that_lists_the_cells(
    app, echo, start_worker, monkeypatch, caplog
):
    monkeypatch.setattr(lifecycle, "LIST_EVERY", 0.01)
    listed = []
    worker = start_worker(schemas=lambda: listed)
    listed += SCHEMAS
    assert app.using("north").invoke(echo).result(SOON) == "north"
    eventually(lambda: served(worker) == SCHEMAS)
    listed[:] = ["no name"]
    eventually(lambda: "listing the schemas failed" in caplog.text)
    assert served(worker) == SCHEMAS
    listed[:] = ["no name", "south"]
    eventually(lambda: served(worker) == ["south"])
    assert app.using("south").invoke(echo).result(SOON) == "south"


def test_a_fault_of_the_process_stops_every_cell(app, echo, monkeypatch):
    claim = dispatcher.claim

    def broken(pool, *args):
        return 1 / 0 if pool._schema == "north" else claim(pool, *args)

    worker = Worker(app, schemas=SCHEMAS).start()
    monkeypatch.setattr(dispatcher, "claim", broken)
    assert worker._lifecycle.ended.wait(PATIENCE)
    with pytest.raises(WorkerFailed, match="its claiming thread died"):
        worker.stop()
    assert served(worker) == []


@pytest.mark.plain_only("it is about threads")
def test_a_stop_hands_back_the_work_of_every_cell_and_ends_its_threads(app, turnstile):
    before, ended = set(threading.enumerate()), []
    app.hooks.thread_ended.append(lambda: ended.append(1))
    handles = [app.using(schema).invoke(turnstile.task) for schema in SCHEMAS]
    with Worker(app, schemas=SCHEMAS, shutdown_timeout=0):
        turnstile.holds(north=1, south=1)
    for handle in handles:
        assert app.using(handle.schema).get_execution(handle).status == "pending"
    turnstile.open()
    eventually(lambda: set(threading.enumerate()) <= before)
    assert len(ended) >= 2


def test_a_run_that_times_out_gives_its_thread_to_any_cell(app, gate, echo, start_worker):
    hang = app.task(lambda ctx: gate.pass_through(), name="hang", timeout="50ms", retry=Retry(1))
    start_worker(schemas=SCHEMAS, concurrency=1)
    app.using("north").invoke(hang)
    gate.await_arrival()
    assert app.using("south").invoke(echo).result(SOON) == "south"


def test_an_execution_that_kills_workers_runs_with_no_other_cells_work(
    app, engine, turnstile, start_worker
):
    north, south = map(app.using, SCHEMAS)
    worker = start_worker(schemas=SCHEMAS)
    south.invoke(turnstile.task)
    turnstile.holds(south=1)
    with engine.begin() as conn:
        north.invoke(turnstile.task, session=conn)
        conn.execute(sa.text(f"UPDATE north.executions SET losses = {SUSPECT_LOSSES}, runs = 3"))
    eventually(lambda: worker._lifecycle._thread_pool.isolated)
    south.invoke(turnstile.task)
    turnstile.let_out("south")
    turnstile.holds(north=1)
    turnstile.let_out("north")
    turnstile.holds(south=1)
    assert turnstile.most == 1


@pytest.mark.plain_only("it is about threads")
def test_threads_that_are_stuck_count_together(app, turnstile, start_worker, monkeypatch):
    monkeypatch.setattr(stalls, "STUCK_AFTER", 0.2)
    for schema in SCHEMAS:
        app.using(schema).invoke(turnstile.task)
    worker = start_worker(schemas=SCHEMAS, concurrency=2, lease="1h")
    eventually(lambda: not worker._lifecycle.can_claim)
    turnstile.open()
    eventually(lambda: worker._lifecycle.can_claim)


def test_a_handlers_log_names_its_cell(app, drain, caplog):
    @app.task
    def speak(ctx):
        ctx.logger.warning("%d%% done", 50)

    app.invoke(speak)
    app.using("north").invoke(speak)
    drain()
    drain(schemas="north")
    assert caplog.messages == ["50% done", "[north] 50% done"]


def test_a_gate_holds_a_crowd_back_but_not_behind_one_that_hangs(threads, monkeypatch):
    def visit(held=None):
        with gate.passing(), gate.passing():
            return held and held.pass_through()

    for slow, gets_by in ((PATIENCE, False), (0.01, True)):
        monkeypatch.setattr(gates, "_SLOW", slow)
        gate, held = gates.Gate(1), Gate()
        threads.submit(visit, held)
        held.await_arrival()
        second = threads.submit(visit)
        eventually(second.done if gets_by else lambda gate=gate: gate._changed._waiters)
        assert second.done() == gets_by
        held.open()
        second.result(PATIENCE)
