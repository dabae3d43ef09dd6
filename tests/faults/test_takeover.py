"""A worker dies or freezes, and another carries on."""

import os
import signal
from datetime import timedelta

import pytest
import sqlalchemy as sa

from durable import Durable, ExecutionFailed, Status
from durable.db.urls import parse_url
from durable.models import Execution, LeaseRecord, WorkerRecord
from durable.runtime.worker.writer import Writer
from durable.services.workers import rescue
from tests.faults import shop as shops
from tests.faults.shop import bury, claimed, pids, reservations, scalars, take_over
from tests.support.barriers import PATIENCE, eventually
from tests.support.workers import in_its_cell

pytestmark = pytest.mark.both_drivers(slow=True)

SOON = timedelta(seconds=PATIENCE)


def test_another_worker_finishes_a_killed_workflow_and_repeats_no_finished_step(
    shop, engine, journal, spawn
):
    first = spawn("ship", lease="2s")
    order = shop.invoke("fulfil")
    eventually(lambda: journal.read("ship"))
    first.kill()
    second = spawn(lease="2s")

    assert order.result(SOON) == [first.pid, first.pid, second.pid]
    assert pids(journal, "reserve") == pids(journal, "charge") == [first.pid]
    assert scalars(engine, sa.select(reservations)) == [first.pid]
    assert shop.get_execution(order).attempts == 0
    assert scalars(engine, sa.select(WorkerRecord.pid)) == [second.pid]


def test_a_kill_inside_a_transactional_step_leaves_none_of_its_writes(
    shop, engine, journal, spawn, start_worker
):
    first, order = spawn("reserve"), shop.invoke("fulfil")
    eventually(lambda: journal.read("reserve"))
    bury(engine, first)
    start_worker(shop)
    assert order.result(SOON) == [os.getpid()] * 3
    assert scalars(engine, sa.select(reservations)) == [os.getpid()]


def pausing_in_its_sweep(url, journal, pauses):
    def pause(conn, worker_id):
        journal.note("sweep")
        eventually(lambda: journal.read("go"), timeout=100)

    rescue.forget_worker = pause  # the claims have been freed by then, but not committed
    return shops.build(url, journal, pauses)


def test_a_worker_killed_in_its_sweep_leaves_the_claims_to_the_next(
    shop, engine, journal, spawn, start_worker
):
    first, order = spawn("charge"), shop.invoke("fulfil")
    eventually(lambda: journal.read("charge"))
    bury(engine, first)
    sweeper = spawn(build=pausing_in_its_sweep)
    eventually(lambda: journal.read("sweep"))
    bury(engine, sweeper)
    start_worker(shop)
    assert order.result(SOON) == [first.pid, os.getpid(), os.getpid()]


def test_a_kill_between_two_tries_of_a_step_loses_neither_the_retry_nor_its_count(
    shop, clock, journal, spawn, start_worker
):
    first, order = spawn(), shop.invoke("stumble")
    eventually(lambda: shop.get_execution(order).attempts == 1)
    first.kill()
    clock.advance("1h")
    start_worker(shop)
    order.result(SOON)
    assert pids(journal, "try") == [first.pid, os.getpid()]
    assert pids(journal, "charge") == [first.pid]


def test_a_limited_task_moves_on_when_the_holder_of_its_slot_is_killed(
    shop, engine, journal, spawn, start_worker
):
    holder = spawn("exclusive")
    queued = shop.invoke_many("exclusive", [None] * 3)
    eventually(lambda: journal.read("exclusive"))
    holder.kill()
    start_worker(shop)
    shop.invoke("fulfil").result(SOON)  # the new worker has looked, and left the slot alone
    assert pids(journal, "exclusive") == [holder.pid]
    bury(engine, holder)
    assert [each.result(SOON) for each in queued] == [os.getpid()] * 3


@pytest.mark.slow
def test_a_step_of_several_leases_runs_once_while_handlers_hold_the_whole_pool(
    url, engine, gate, start_worker
):
    host = sa.create_engine(parse_url(url), pool_size=4, max_overflow=0)
    app, calls = Durable(host), []

    @app.task
    def slow(ctx, number):
        def hold_a_connection(session):
            calls.append(number)
            gate.pass_through()

        ctx.transaction("hold", hold_a_connection)

    handles = app.invoke_many(slow, range(4))
    start_worker(app, lease="1s", concurrency=4)
    gate.await_arrival(4)
    start_worker(app, lease="1s")
    assert host.pool.checkedout() == 4
    soonest_expiry = sa.select(sa.func.min(LeaseRecord.expires_at))
    [first] = scalars(engine, soonest_expiry)
    eventually(lambda: scalars(engine, soonest_expiry)[0] > first + timedelta(seconds=3))
    gate.open()
    for handle in handles:
        handle.result(SOON)
    assert sorted(calls) == [0, 1, 2, 3]
    host.dispose()


@pytest.mark.parametrize(("point", "done_before"), [("reserve", 0), ("charge", 1)])
def test_a_thawed_worker_writes_nothing_starts_no_step_and_goes_back_to_work(
    shop, engine, journal, spawn, start_worker, point, done_before
):
    frozen, order = spawn(point, lease="2s", concurrency=1), shop.invoke("fulfil")
    eventually(lambda: journal.read(point))
    frozen.signal(signal.SIGSTOP)
    successor = start_worker(shop)
    doers = [frozen.pid] * done_before + [os.getpid()] * (3 - done_before)
    assert order.result(SOON) == doers
    successor.stop()

    journal.note("go")
    frozen.signal(signal.SIGCONT)
    # It has one thread, so the stale run is over by the time that this one is.
    assert shop.invoke("fulfil").result(SOON) == [frozen.pid] * 3
    assert pids(journal, "ship") == [os.getpid(), frozen.pid]
    assert [step.result for step in shop.get_execution(order).steps] == doers
    assert scalars(engine, sa.select(reservations)) == [doers[0], frozen.pid]


def test_a_worker_frozen_while_it_holds_an_executions_row_cannot_block_the_takeover(
    shop, engine, journal, spawn, start_worker
):
    frozen = spawn(build=freezing_before_its_commit, lease="2s")
    order = shop.invoke("fulfil")
    eventually(lambda: journal.read("fenced"))
    start_worker(shop)
    assert order.result(SOON) == [os.getpid()] * 3
    frozen.signal(signal.SIGCONT)
    shops.await_serving(engine, frozen)
    assert scalars(engine, sa.select(reservations)) == [os.getpid()]


def freezing_before_its_commit(url, journal, pauses):
    app = shops.build(url, journal, pauses)

    @sa.event.listens_for(app.database.engine, "commit")
    def freeze(conn):
        journal.note("fenced")
        signal.raise_signal(signal.SIGSTOP)

    return app


@pytest.mark.plain_only("it holds the thread that asks")
def test_an_answer_from_before_a_takeover_starts_no_step(
    app, engine, gate, start_worker, monkeypatch
):
    calls, save = [], Writer.commit

    def delay_the_first_answer(store, write):
        saved = save(store, write)
        if not delayed:
            delayed.append(store.lease)
            gate.pass_through()
        return saved

    @app.task
    def charge(ctx):
        ctx.step("charge", calls.append, ctx.execution_id)

    delayed = []
    monkeypatch.setattr(Writer, "commit", delay_the_first_answer)
    order = app.invoke(charge)
    stale = start_worker(lease="2s", concurrency=1)
    gate.await_arrival()
    [lease], [worker_id] = delayed, scalars(engine, sa.select(WorkerRecord.id))
    token = lease.token
    with engine.begin() as conn:
        assert take_over(conn, worker_id) == 1
    start_worker()
    order.result(SOON)
    eventually(lambda: lease.token > token and lease.is_proved)
    # The chores would soon tell the run that it is gone. The step must not depend on that.
    for job in in_its_cell(stale)._dispatchers[0].workload.jobs:
        monkeypatch.setattr(job.runs[0].guard, "gone", False)
    gate.open()
    eventually(lambda: not in_its_cell(stale)._dispatchers[0].workload.jobs)
    assert calls == [order.id]


def test_a_running_step_is_told_that_its_claim_was_taken_over(app, engine, gate, start_worker):
    told = []

    @app.task
    def watch(ctx):
        if not told:
            gate.pass_through()
            told.append(ctx.cancel_event.wait(PATIENCE))

    order = app.invoke(watch)
    start_worker(lease="2s", concurrency=1)
    gate.await_arrival()
    with engine.begin() as conn:
        assert take_over(conn, conn.scalar(sa.select(WorkerRecord.id))) == 1
    gate.open()
    order.result(SOON)
    assert told == [True]


@pytest.mark.slow
def test_a_task_that_kills_its_worker_fails_and_its_neighbours_complete(
    shop, engine, journal, spawn
):
    neighbours = shop.invoke_many("neighbour", [None] * 4)
    culprit = shop.invoke("poison")
    for _ in range(rescue.MAX_LOSSES):
        worker = spawn()
        assert worker.wait() == 9
        journal.note("crashed")
        bury(engine, worker)
    assert max(scalars(engine, sa.select(Execution.losses).where(Execution.task != "poison"))) >= 3

    survivor = spawn()
    with pytest.raises(ExecutionFailed, match="worker lost"):
        culprit.result(SOON)
    for neighbour in neighbours:
        neighbour.result(SOON)
    assert len(journal.read("poison")) == 5
    assert (survivor.exit_code, claimed(engine)) == (None, [])
    assert shop.get_execution(culprit).status == Status.FAILED
