"""Signals, shutdown, and the death of one of the worker's own threads."""

import os
import random
import signal
import threading
import time
from collections import Counter
from datetime import timedelta

import pytest
import sqlalchemy as sa

from durable import Status, Worker, WorkerFailed
from durable.db.lease import Lease
from durable.db.notifier import Listener
from durable.models import Execution, LeaseRecord, WorkerRecord
from durable.runtime.worker import cell_worker, dispatcher, lookahead, thread_pool, write_kinds
from durable.runtime.worker.lifecycle import Lifecycle
from durable.runtime.worker.maintenance import loop, pruner
from durable.runtime.worker.workload import Workload
from tests.faults import shop as shops
from tests.faults.shop import await_serving, claimed, pids, scalars
from tests.support.barriers import PATIENCE, eventually

SOON = timedelta(seconds=PATIENCE)


def assert_nothing_is_held_or_spent(engine):
    assert claimed(engine) == []
    assert set(scalars(engine, sa.select(Execution.attempts + Execution.losses))) <= {0}
    assert scalars(engine, sa.select(WorkerRecord.id)) == []
    assert scalars(engine, sa.select(LeaseRecord.name)) == []


def announcing_its_stop(url, journal, pauses):
    hand_back = Workload.hand_back

    def announce(handlers):
        if handlers.writer.stopping.is_set():
            journal.note("stopping")
        hand_back(handlers)

    Workload.hand_back = announce
    return shops.build(url, journal, pauses)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_step_finish_and_hands_the_rest_back(
    shop, engine, journal, spawn, start_worker, number
):
    worker, order = spawn("charge", build=announcing_its_stop), shop.invoke("fulfil")
    eventually(lambda: journal.read("charge"))
    worker.signal(number)
    eventually(lambda: journal.read("stopping"))
    latecomer = shop.invoke("fulfil")
    journal.note("go")

    assert worker.wait() == 0
    assert_nothing_is_held_or_spent(engine)
    assert shop.get_execution(latecomer).started_at is None
    start_worker(shop)
    assert order.result(SOON) == [worker.pid, worker.pid, os.getpid()]


def test_a_step_that_outlasts_the_shutdown_timeout_is_handed_back(shop, engine, journal, spawn):
    worker, order = spawn("charge", shutdown_timeout="10ms"), shop.invoke("fulfil")
    eventually(lambda: journal.read("charge"))
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert_nothing_is_held_or_spent(engine)
    assert shop.get_execution(order).status == Status.PENDING


def test_a_second_signal_exits_at_once(shop, engine, journal, spawn):
    worker = spawn("charge", build=announcing_its_stop, shutdown_timeout="1h")
    order = shop.invoke("fulfil")
    eventually(lambda: journal.read("charge"))
    worker.signal(signal.SIGTERM)
    eventually(lambda: journal.read("stopping"))
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 128 + signal.SIGTERM
    assert claimed(engine) == [order.id]  # until its lease runs out


def signalled_as_it_starts(url, journal, pauses):
    start = Lifecycle.start
    Lifecycle.start = lambda self: os.kill(os.getpid(), signal.SIGTERM) or start(self)
    return shops.build(url, journal, pauses)


def test_a_signal_during_the_start_is_not_lost(engine, spawn):
    assert spawn(build=signalled_as_it_starts).wait() == 0
    assert_nothing_is_held_or_spent(engine)


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_sigterm_at_fifty_random_moments_costs_nothing(shop, engine, journal, spawn):
    moments, steps = random.Random(0), 4
    for number in range(50):
        shop.invoke_many("plod", [steps] * 3)
        done = len(journal.read("plod"))
        await_serving(engine, worker := spawn(concurrency=4))
        if number % 2:  # or a slow machine would stop every worker before its first step
            eventually(lambda done=done: len(journal.read("plod")) > done)
        time.sleep(moments.uniform(0, 0.15))
        worker.signal(signal.SIGTERM)
        assert worker.wait() == 0
        assert_nothing_is_held_or_spent(engine)

    with Worker(shop, poll_interval="50ms"):
        eventually(lambda: set(scalars(engine, sa.select(Execution.status))) == {"completed"})
    runs = Counter(journal.read("plod"))
    assert (len(runs), set(runs.values())) == (50 * 3 * steps, {1})


@pytest.mark.slow
def test_a_worker_stops_in_time_while_the_database_is_unreachable(
    shop, engine, proxy, journal, spawn
):
    worker = spawn("charge", via=proxy.url, shutdown_timeout="10ms", build=in_a_hurry)
    shop.invoke("fulfil")
    eventually(lambda: journal.read("charge"))
    proxy.silence()
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


def in_a_hurry(url, journal, pauses):
    cell_worker._FLUSH = 0.1
    return shops.build(url, journal, pauses)


def test_a_process_that_a_step_forks_can_be_terminated(shop, spawn):
    worker = spawn("child")
    shop.invoke("fork_and_terminate").result(SOON)
    assert shop.invoke("fulfil").result(SOON) == [worker.pid] * 3


def test_a_handler_can_stop_its_own_worker(app):
    @app.task
    def last(ctx):
        worker.stop()
        return "goodbye"

    handle, worker = app.invoke(last), Worker(app, shutdown_timeout="1h")
    worker.run()
    assert handle.result(0) == "goodbye"


def test_a_stopped_worker_leaves_no_thread_and_can_start_again(shop):
    before, worker = set(threading.enumerate()), Worker(shop)
    cleaned = []
    shop.hooks.thread_ended.append(lambda: cleaned.append(threading.current_thread().name))
    for times in (1, 2):
        with worker:
            shop.invoke("fulfil").result(SOON)
        assert cleaned == ["durable-handler"] * times
        eventually(lambda: set(threading.enumerate()) <= before)


def broken(*args, **kwargs):
    raise ZeroDivisionError("a bug")


@pytest.mark.parametrize(
    ("thread", "owner", "function"),
    [
        ("heartbeat", Lease, "renew"),
        ("maintenance", loop, "poll_work"),
        ("claiming", dispatcher, "claim"),
        ("saving steps", lookahead, "save_steps"),
        ("settling", write_kinds, "settle"),
        ("listening", Listener, "_relay"),
        ("pruning", pruner, "keep_pruning"),
        ("handler", Workload, "_settle"),
        ("supervising", thread_pool.ThreadPool, "fail_overdue"),
    ],
)
def test_the_death_of_any_of_its_threads_stops_the_worker_with_the_reason(
    shop, monkeypatch, thread, owner, function
):
    monkeypatch.setattr(cell_worker, "_FLUSH", 0.2)
    monkeypatch.setattr(owner, function, broken)
    shop.invoke("fulfil")
    with pytest.raises(WorkerFailed, match=f"its {thread} thread died.*a bug") as raised:
        Worker(shop, lease="2s").run()
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def unable_to_save(url, journal, pauses):
    lookahead.save_steps = broken
    return in_a_hurry(url, journal, pauses)


def test_a_process_whose_thread_dies_says_why_and_exits_and_another_takes_its_work(
    shop, journal, spawn, start_worker
):
    worker, order = spawn(build=unable_to_save), shop.invoke("fulfil")
    assert worker.wait() == 1
    assert "its saving steps thread died" in worker.log.read_text()
    start_worker(shop)
    assert order.result(SOON) == [os.getpid()] * 3
    assert pids(journal, "charge") == [os.getpid()]
