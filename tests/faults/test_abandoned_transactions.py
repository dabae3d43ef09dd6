"""A transactional step that has lost its claim does not keep its row locks."""

import os
import signal
from datetime import timedelta

import sqlalchemy as sa

from durable import Retry
from durable.runtime.worker.job import Job
from durable.services.workers import rescue
from tests.faults.shop import reservations, scalars
from tests.support.barriers import PATIENCE, eventually
from tests.support.shop import Order

SOON = timedelta(seconds=PATIENCE)


def test_a_takeover_ends_the_transaction_of_a_frozen_worker(
    shop, engine, journal, spawn, start_worker
):
    frozen, order = spawn("reserve", lease="1s", concurrency=1), shop.invoke("fulfil")
    eventually(lambda: journal.read("reserve"))
    frozen.signal(signal.SIGSTOP)
    start_worker(shop)
    order.result(SOON)

    with engine.begin() as conn:
        conn.exec_driver_sql("SET LOCAL lock_timeout = '10s'")
        conn.exec_driver_sql(f"LOCK {reservations.name}")
    assert scalars(engine, sa.select(reservations)) == [os.getpid()]


def test_a_timeout_ends_the_transaction_of_a_stuck_run(
    app, orders, gate, start_worker, monkeypatch
):
    def reserve(session, attempt):
        session.add(Order(id=1, state=f"try {attempt}"))
        session.flush()
        if attempt == 1:
            gate.pass_through()

    @app.task(timeout="1h", retry=Retry(attempts=2, delay=0))
    def order(ctx):
        ctx.transaction("reserve", reserve, ctx.attempt)

    handle = app.invoke(order)
    start_worker()
    gate.await_arrival()
    monkeypatch.setattr(Job, "is_overdue", lambda job, grace=0: not job.runs[0].journal.attempts)

    handle.result("20s")
    assert orders() == {1: "try 2"}


def test_only_that_claims_transaction_is_ended_even_under_an_assumed_role(engine, puppeteer):
    claim = puppeteer.running().id, 7
    with engine.connect() as stale, engine.connect() as newer, engine.connect() as sweeper:
        for conn, token in ((stale, 7), (newer, 8)):
            lock = rescue.transaction_lock(claim[0], token)
            conn.exec_driver_sql(f"SELECT pg_advisory_xact_lock_shared({lock})")
        sweeper.exec_driver_sql("SET LOCAL ROLE pg_monitor")
        rescue.end_transactions(sweeper, [claim])

        assert sweeper.scalar(sa.select(sa.func.current_user())) == "pg_monitor"
        held = sa.text("""SELECT pid FROM pg_locks JOIN pg_database d ON d.oid = database
                          WHERE locktype = 'advisory' AND datname = current_database()""")
        survivor = newer.scalar(sa.select(sa.func.pg_backend_pid()))
        eventually(lambda: sweeper.scalars(held).all() == [survivor])
        stale.invalidate()
