"""The parts of supervision that need no supervisor: blame, takeover, stalls, forks and faults."""

import os
import sys
import time
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from werkzeug.test import Client

from durable import ExecutionFailed, Retry, Worker, WorkerFailed
from durable.cli import main
from durable.cli.supervisor.freezes import TimedRun, Usage, suspects
from durable.dashboard import create_dashboard
from durable.runtime.worker import cell_worker, job_pool, lookahead, stalls
from durable.runtime.worker.takeover import DeadWorker
from durable.services import list_workers
from durable.services.workers.rescue import MAX_LOSSES
from tests.support.barriers import eventually
from tests.support.workers import in_its_cell

ONCE = Retry(attempts=1)
IDLE, WANTS_THE_GIL, COMPUTES = Usage(0, 0), Usage(2, 200), Usage(90, 0)


def broken(*args):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("usage", "blamed", "is_sure"),
    [
        ({1: WANTS_THE_GIL, 2: COMPUTES, 3: IDLE}, [2], True),
        ({1: WANTS_THE_GIL, 2: IDLE, 3: IDLE, 4: COMPUTES}, [], True),  # 4 has no timeout
        ({1: WANTS_THE_GIL, 2: IDLE, 3: WANTS_THE_GIL}, [2], False),  # 2 sleeps with the GIL
        ({}, [1, 2, 3], False),  # the system does not tell
    ],
)
def test_the_thread_that_holds_the_gil_is_told_from_its_neighbours(usage, blamed, is_sure):
    runs = [TimedRun(thread, thread, "parse", 0, "1s", []) for thread in (1, 2, 3)]
    found, certainty = suspects(runs, dict.fromkeys(usage, IDLE), usage)
    assert ([run.ident for run in found], certainty) == (blamed, is_sure)


@pytest.fixture
def kill(app):
    """Settles the claims of a worker that is held at the gate, as if it had been killed."""

    def kill(*culprits, token=None):
        worker_id = app.get_execution(culprits[0]).worker_id
        timeouts = {
            (each.id, token or each.claim_token): TimeoutError("too long")
            for each in map(app.get_execution, culprits)
        }
        successor = Worker(app)
        successor._prepare = lambda worker: worker.take_over(DeadWorker(worker_id, timeouts))
        app.pause_queue("default")
        successor._new_lifecycle().only_prepare([app.schema])

    return kill


def test_a_killed_runs_attempts_are_read_from_the_database(app, gate, start_worker, kill):
    def handler(ctx):
        if ctx.attempt == 1:
            raise OSError
        gate.pass_through()

    handles = [
        app.invoke(app.task(handler, name=f"try {n}", timeout="1h", retry=Retry(n, delay=0)))
        for n in (2, 3, 4)
    ]
    start_worker(lease="1h")
    eventually(lambda: all(app.get_execution(each).runs == 2 for each in handles))
    kill(*handles[:2])
    assert [
        (each.status, each.attempts, each.losses, each.error_type)
        for each in map(app.get_execution, handles)
    ] == [
        ("failed", 2, 0, "TimeoutError"),
        ("pending", 2, 0, "TimeoutError"),
        ("pending", 1, 0, "OSError"),
    ]
    gate.open()


def test_a_timeout_of_an_earlier_claim_is_not_charged_to_a_later_one(app, gate, start_worker, kill):
    handle = app.invoke(app.task(lambda ctx: gate.pass_through(), name="slow", retry=ONCE))
    start_worker(lease="1h")
    gate.await_arrival()
    kill(handle, token=1)
    assert (app.get_execution(handle).status, app.get_execution(handle).attempts) == ("pending", 0)
    gate.open()


def test_a_killed_last_try_ends_rather_than_backs_off(app, gate, start_worker, kill):
    undo = app.task(lambda ctx, result: None, name="undo")

    @app.task(timeout="1h", retry=Retry(attempts=9, delay="1h"))
    def pay(ctx):
        ctx.step("charge", gate.pass_through, compensate=undo)

    handle = app.invoke(pay)
    start_worker(lease="1h")
    gate.await_arrival()
    app.cancel(handle)
    kill(handle)
    assert app.get_execution(handle).last_try
    app.resume_queue("default")
    start_worker(lease="1h")
    eventually(lambda: app.get_execution(handle).worker_id)
    kill(handle)
    assert app.get_execution(handle).status == "cancelled"
    gate.open()


def test_an_error_that_escapes_a_run_is_its_own_failure(app, drain, monkeypatch):
    handle = app.invoke(app.task(lambda ctx: None, name="odd", retry=Retry(2, delay=0)))
    monkeypatch.setattr(job_pool, "execute", broken)
    app.hooks.run_ended.append(broken)
    drain()
    with pytest.raises(ExecutionFailed, match="ZeroDivisionError was raised"):
        handle.result(0)
    assert app.get_execution(handle).attempts == 2


def test_an_execution_that_kills_a_workers_thread_is_counted_until_it_fails(app, monkeypatch):
    handle = app.invoke(app.task(lambda ctx: ctx.step("save", int), name="poison"))
    monkeypatch.setattr(cell_worker, "_FLUSH", 0.5)
    monkeypatch.setattr(lookahead, "save_steps", broken)
    for _ in range(MAX_LOSSES):
        with pytest.raises(WorkerFailed):
            Worker(app, shutdown_timeout=0).drain()
    assert app.get_execution(handle).error == "worker lost"


def test_a_worker_whose_threads_are_all_stuck_says_where(
    app, url, engine, gate, start_worker, monkeypatch, caplog
):
    def places():
        with engine.connect() as conn:
            return list_workers(conn)[0].stuck_at

    def call_the_bank():
        gate.pass_through()

    pay = app.task(lambda ctx: ctx.step("<b>\x1b", call_the_bank), name="pay")
    monkeypatch.setattr(stalls, "STUCK_AFTER", 0.3)
    watch = in_its_cell(start_worker(concurrency=2, lease="1h"))._stalls
    app.invoke(pay)
    gate.await_arrival()
    [job] = watch._job_pools[0].workloads[0].jobs
    job.started_at = job.runs[0].verified_at = job.runs[0].active_at = job.started_at - 1
    assert watch._stuck_jobs() == []  # a thread is free

    app.invoke(pay)
    eventually(lambda: "2 threads" in "".join(places() or ()))
    listed = CliRunner().invoke(main, ["workers", "--database-url", url]).output
    page = Client(create_dashboard(app, authorize=lambda request: True)).get("/workers").text
    for said in (caplog.text, listed, page):
        assert "stuck" in said
        assert "in call_the_bank" in said or "in pass_through" in said
    assert "\x1b" not in listed + caplog.text
    assert "<b>" not in page
    gate.open()
    eventually(lambda: places() is None)


@pytest.mark.parametrize(
    ("handler", "stuck"),
    [
        (lambda ctx, look: ctx.step("s", lambda: [look(), ctx.set_progress(1), look()]), [1, 0]),
        (lambda ctx, look: ctx.step("s", lambda: [look(), ctx.publish(1), look()]), [1, 0]),
        (
            lambda ctx, look: ctx.transaction("s", lambda _: [look(), ctx.set_progress(1), look()]),
            [1, 0],
        ),
        (lambda ctx, look: [look(), ctx.emit("tell", "news") and None, look()], [1, 0]),
        (lambda ctx, look: ctx.step("s", lambda: [look(), None, look()], timeout="1h"), [0, 0]),
        (lambda ctx, look: ctx.step("s", lambda: [look(), None, look()]), [1, 1]),
    ],
)
def test_a_run_that_shows_signs_of_life_or_has_time_left_is_not_stuck(
    app, start_worker, monkeypatch, handler, stuck
):
    began = []

    def look():
        """From a moment that is just too long after the first look."""
        began.append(time.monotonic())
        later = SimpleNamespace(monotonic=lambda: began[0] + stalls.STUCK_AFTER)
        monkeypatch.setattr(stalls, "time", later)
        return len(watch._stuck_jobs())

    task = app.task(lambda ctx: handler(ctx, look), name="long")
    watch = in_its_cell(start_worker(concurrency=1))._stalls
    watch._heartbeat = SimpleNamespace(connected_for=None)
    assert app.invoke(task).result("30s")[::2] == stuck


def test_a_handlers_forked_child_takes_no_other_work(app, drain, tmp_path):
    @app.task
    def fork(ctx):
        if not (child := os.fork()):
            sys.exit()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    @app.task
    def sign(ctx):
        (tmp_path / str(os.getpid())).touch()

    app.invoke_many(sign, [None] * 50)  # so that the worker claims ahead
    handle = app.invoke(fork)
    app.invoke_many(sign, [None] * 50)
    drain(concurrency=1)
    assert handle.result(0) == 0
    assert [each.name for each in tmp_path.iterdir()] == [str(os.getpid())]
