"""The database goes away, drops connections or falls silent."""

import os
import socket
import time
from contextlib import closing
from datetime import timedelta
from functools import partial
from itertools import pairwise

import psycopg
import pytest
import sqlalchemy as sa

from durable import DatabaseUnavailable, Durable, Retry
from durable.db.urls import parse_url
from durable.models import Event, Execution, LeaseRecord
from durable.runtime.worker import connections
from durable.runtime.worker.maintenance import loop
from tests.faults import shop as shops
from tests.faults.processes import WorkerProcess
from tests.faults.shop import await_serving, claimed, pids, reservations, scalars
from tests.support.barriers import PATIENCE, eventually

SOON = timedelta(seconds=PATIENCE)


@pytest.fixture
def remote(proxy, journal, shop):
    """The shop, as seen from behind the proxy."""
    with closing(shops.build(proxy.url, journal)) as app:
        yield app


@pytest.mark.slow
def test_the_same_workers_carry_on_after_an_outage_longer_than_a_lease(
    own_server, journal, tmp_path
):
    server, lease = own_server, 3
    with closing(shops.build(server.url, journal)) as shop:
        shop.migrate()
        shops.metadata.create_all(engine := shop.database.engine)
        build = partial(shops.build, server.url, journal, ["charge"])
        workers = [WorkerProcess(build, tmp_path / "log", lease=f"{lease}s") for _ in range(2)]
        try:
            ids = {await_serving(engine, worker) for worker in workers}
            order = shop.invoke("fulfil")
            [owner] = eventually(lambda: pids(journal, "charge"))

            server.stop("immediate")
            with pytest.raises(DatabaseUnavailable):
                shop.invoke("fulfil")
            time.sleep(lease * 1.1)  # leases follow the real clock
            server.start()
            live = sa.select(LeaseRecord.name).where(LeaseRecord.expires_at > sa.func.now())
            eventually(lambda: len(scalars(engine, live)) == 2)
            journal.note("go")

            assert order.result(SOON) == [owner] * 3
            assert pids(journal, "charge") == [owner], "the step under way was taken over"
            assert shop.invoke("fulfil").result(SOON)[0] in [worker.pid for worker in workers]
            assert {await_serving(engine, worker) for worker in workers} == ids
        finally:
            for worker in workers:
                worker.kill()


def test_killed_idle_connections_cost_neither_a_call_nor_an_attempt(shop, engine, start_worker):
    others = """FROM pg_stat_activity WHERE datname = current_database()
                AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
    start_worker(shop)
    shop.invoke("fulfil").result(SOON)
    scalars(engine, sa.text(f"SELECT pg_terminate_backend(pid, 30000) {others}"))
    assert shop.invoke("fulfil").result(SOON) == [os.getpid()] * 3


def test_a_worker_leaves_a_server_that_has_turned_read_only(shop, url, postgres, start_worker):
    def fail_over(read_only):
        change = f"ALTER DATABASE {name} SET default_transaction_read_only = {read_only}"
        admin.execute(change)

    def refusals():
        return postgres.log_file.read_text().count("in a read-only transaction")

    name, earlier = sa.make_url(url).database, refusals()
    start_worker(shop)
    with psycopg.connect(postgres.url, autocommit=True) as admin:
        fail_over(read_only=True)
        admin.execute(
            "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE datname = %s",
            [name],
        )
        eventually(lambda: refusals() > earlier)
        fail_over(read_only=False)  # for new sessions only
    assert shop.invoke("exclusive").result(SOON) == os.getpid()


def test_a_transactional_step_that_loses_its_connection_spends_no_attempt(
    app, engine, start_worker
):
    attempts = []

    @app.task(retry=Retry(attempts=1))
    def reserve(ctx):
        def write(session):
            attempts.append(ctx.attempt)
            if len(attempts) == 1:
                session.execute(sa.select(sa.func.pg_terminate_backend(sa.func.pg_backend_pid())))

        ctx.transaction("reserve", write)

    start_worker()
    app.invoke(reserve).result(SOON)
    assert attempts == [1, 1]


@pytest.mark.parametrize(
    "write", ["claim", "step", "transaction", "spawn", "event", "sleep", "result"]
)
def test_a_lost_reply_strands_nothing_and_repeats_nothing(
    shop, remote, engine, proxy, start_worker, write
):
    calls = []

    def note(what):
        calls.append(what)
        return what

    def reserve(session):
        session.execute(sa.insert(reservations).values(pid=1))
        return note("in the transaction")

    @remote.task
    def child(ctx, payload):
        ctx.step("child", note, "child")

    @remote.task
    def parent(ctx, payload):
        ctx.step("step", note, "in the step")
        ctx.transaction("transaction", reserve)
        ctx.wait_for_result("wait", ctx.invoke("spawn", child, "in the spawn"))
        ctx.emit("emit", "news", "in the event")
        ctx.sleep("in the sleep", "10ms")
        return note("in the result")

    proxy.lose_reply(f"in the {write}".encode())
    order = shop.invoke("parent", "in the claim")
    worker = start_worker(remote, lease="1h")  # so that no takeover can come to the rescue
    assert order.result(SOON) == "in the result"
    worker.stop()

    assert proxy.replies_lost == 1
    assert calls == ["in the step", "in the transaction", "child", "in the result"]
    assert scalars(engine, sa.select(reservations)) == [1]
    assert scalars(engine, sa.select(Event.name)) == ["news"]
    assert scalars(engine, sa.select(Execution.attempts + Execution.losses)) == [0, 0]
    assert claimed(engine) == []


def test_a_worker_stops_looking_for_a_lost_claim_at_every_round(
    shop, remote, proxy, start_worker, monkeypatch
):
    rounds, poll_work, held_by = [], loop.poll_work, loop.held_by
    monkeypatch.setattr(loop, "poll_work", lambda *it: rounds.append("poll") or poll_work(*it))
    monkeypatch.setattr(loop, "held_by", lambda *it: rounds.append("look") or held_by(*it))
    remote.task(lambda ctx, payload: payload, name="echo")
    proxy.lose_reply(b"in the claim")
    order = shop.invoke("echo", "in the claim")
    start_worker(remote, lease="1s")

    assert (order.result(SOON), proxy.replies_lost) == ("in the claim", 1)
    rounds.clear()
    eventually(lambda: ("poll", "poll") in pairwise(rounds.copy()))


def test_a_worker_cut_off_by_silence_starts_no_step_and_works_again_afterwards(
    shop, proxy, journal, spawn, start_worker
):
    cut_off = spawn("charge", via=proxy.url, lease="2s", concurrency=1)
    order = shop.invoke("fulfil")
    eventually(lambda: journal.read("charge"))
    proxy.silence()
    journal.note("go")
    successor = start_worker(shop)
    assert order.result(SOON) == [cut_off.pid, os.getpid(), os.getpid()]
    successor.stop()

    proxy.resume()  # the stale save arrives now
    assert shop.invoke("fulfil").result(SOON) == [cut_off.pid] * 3
    assert pids(journal, "ship") == [os.getpid(), cut_off.pid]
    assert shop.get_execution(order).steps[1].result == os.getpid()


@pytest.mark.slow
def test_a_worker_replaces_connections_that_stay_silent_for_good(
    shop, remote, proxy, start_worker, monkeypatch
):
    monkeypatch.setattr(connections, "_SHORTEST_STATEMENT", 1)
    start_worker(remote, lease="2s")
    shop.invoke("exclusive").result(SOON)
    proxy.strand()
    assert shop.invoke("exclusive").result(SOON) == os.getpid()
    proxy.cut()


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="these options are Linux's")
def test_network_bounds_reach_the_socket_unless_the_url_sets_its_own(proxy):
    host = sa.create_engine(parse_url(f"{proxy.url}&keepalives_idle=7"))
    with (
        closing(Durable(host)) as app,
        closing(app.database.connect()) as raw,
        socket.socket(fileno=os.dup(raw.fileno())) as twin,
    ):
        names = ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT", "TCP_USER_TIMEOUT")
        found = [twin.getsockopt(socket.IPPROTO_TCP, getattr(socket, name)) for name in names]
        assert found == [7, 5, 3, 25_000]
        assert raw.info.get_parameters()["connect_timeout"] == "5"
