"""A task's `timeout=`, and the threads that it leaves stuck."""

import threading
from datetime import timedelta

import pytest
import sqlalchemy as sa

from durable import ExecutionFailed, Retry, Status
from durable.runtime.worker.job import Job
from tests.faults.shop import claimed, reservations, scalars
from tests.support.barriers import PATIENCE

pytestmark = pytest.mark.both_drivers(slow=True)

SOON = timedelta(seconds=PATIENCE)
ONCE = Retry(attempts=1)


@pytest.fixture
def overrun(monkeypatch):
    """Called by a handler, it makes that run two hours old."""
    late, is_overdue = set(), Job.is_overdue

    def judge(job, grace=0):
        if job.started_at and job.thread in late:
            late.remove(job.thread)
            job.started_at -= 7200
        return is_overdue(job, grace)

    monkeypatch.setattr(Job, "is_overdue", judge)
    return lambda: late.add(threading.current_thread())


def handler_threads():
    return [thread for thread in threading.enumerate() if thread.name == "durable-handler"]


@pytest.mark.plain_only("it is about threads")
def test_a_run_past_its_timeout_fails_and_shows_where_it_was(app, start_worker):
    told = threading.Event()

    def call_the_bank(ctx):
        if ctx.cancel_event.wait(PATIENCE):
            told.set()

    @app.task(timeout="1s", retry=ONCE)
    def slow(ctx):
        call_the_bank(ctx)
        return "too late"

    start_worker()
    with pytest.raises(ExecutionFailed, match="longer than its timeout of 1s"):
        (handle := app.invoke(slow)).result(SOON)
    assert told.wait(PATIENCE)
    execution = app.get_execution(handle)
    assert (execution.error_type, execution.result) == ("TimeoutError", None)
    assert "in call_the_bank" in execution.traceback


@pytest.mark.plain_only("it is about threads")
def test_a_timed_out_run_is_fenced_off_and_its_retry_keeps_finished_steps(
    shop, engine, gate, start_worker, overrun
):
    calls, stuck = [], []

    @shop.task(timeout="1h", retry=Retry(delay=0))
    def order(ctx):
        def reserve(session, attempt):
            session.execute(sa.insert(reservations).values(pid=attempt))
            if attempt == 1:
                stuck.append(threading.current_thread())
                overrun()
                gate.pass_through()

        ctx.step("before", calls.append, "before")
        ctx.transaction("reserve", reserve, ctx.attempt)
        ctx.step("after", calls.append, "after")

    start_worker(shop, concurrency=1)  # so the retry needs a replacement thread
    shop.invoke(order).result(SOON)
    gate.open()
    stuck[0].join(PATIENCE)
    assert not stuck[0].is_alive()
    assert calls == ["before", "after"]
    assert scalars(engine, sa.select(reservations)) == [2]


def test_time_spent_suspended_is_not_part_of_a_run(app, clock, drain):
    @app.task(timeout="1m", retry=ONCE)
    def patient(ctx):
        ctx.sleep("a day", "1d")

    handle = app.invoke(patient)
    drain()
    clock.advance("1d")
    drain()
    assert app.get_execution(handle).status == Status.COMPLETED


@pytest.mark.plain_only("it is about threads")
def test_a_timeout_fails_every_member_of_a_batch(app, gate, start_worker, overrun):
    @app.batch_task(size=3, wait="1h", timeout="1h", retry=ONCE)
    def bulk(ctx, payloads):
        overrun()
        gate.pass_through()

    handles = app.invoke_many(bulk, range(3))
    start_worker()
    for handle in handles:
        with pytest.raises(ExecutionFailed, match="timeout"):
            handle.result(SOON)


@pytest.mark.plain_only("it is about threads")
def test_threads_that_return_after_a_timeout_neither_pile_up_nor_stop_the_worker(
    app, start_worker, overrun
):
    @app.task(timeout="1h", retry=ONCE)
    def obedient(ctx):
        threads.append(threading.current_thread())
        overrun()
        ctx.cancel_event.wait(PATIENCE)

    threads, before = [], set(handler_threads())
    worker = start_worker(concurrency=2)
    for _ in range(5):
        with pytest.raises(ExecutionFailed, match="timeout"):
            app.invoke(obedient).result(SOON)
        threads[-1].join(PATIENCE)
    assert 1 <= len(set(handler_threads()) - before) <= 2
    worker.stop()
    assert set(handler_threads()) <= before


def test_a_worker_with_too_many_stuck_threads_says_so_and_exits(shop, engine, spawn):
    worker = spawn(concurrency=3)
    for handle in shop.invoke_many("hang", [None] * 2):
        with pytest.raises(ExecutionFailed, match="timeout"):
            handle.result(SOON)
    assert shop.invoke("fulfil").result(SOON) == [worker.pid] * 3

    shop.invoke("hang")
    assert worker.wait() == 1
    assert "3 threads are stuck" in worker.log.read_text()
    assert claimed(engine) == []
