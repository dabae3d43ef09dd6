"""What Citus does not pass on by itself still holds on the node that has the cell."""

import queue
from contextlib import closing
from datetime import timedelta

import psycopg
import pytest
import sqlalchemy as sa

from durable import ExecutionBusy, LeaseHeld
from durable.db.notifier import Listener
from durable.db.pool import Timeouts
from durable.runtime.worker.connections import worker_pool
from durable.services import leases
from durable.services.events.deliver import deliver_events
from durable.services.executions.lock import lock_ids
from durable.services.steps.wait import evaluate_waits
from durable.sql.contention import INDEX_PLANS, PATIENCE
from durable.sql.tables import queues
from tests.citus.cluster import ask, node_of
from tests.support.barriers import eventually


def at_the_cell(conn, *names):
    """These settings, as the cell's node has them."""
    shown = ", ".join(f"current_setting('{name}')" for name in names)
    return tuple(conn.exec_driver_sql(f"SELECT {shown} FROM durable.settings").one())


def test_a_workers_planner_settings_reach_the_cell(app, url):
    with closing(worker_pool(app, timedelta(minutes=1))) as pool, pool.statement() as conn:
        assert at_the_cell(conn, "port") == (str(node_of(url)[1]),)
        assert at_the_cell(conn, *INDEX_PLANS) == tuple(INDEX_PLANS.values())


def test_a_caller_keeps_its_own_settings_there(app, engine):
    names = ("lock_timeout", *INDEX_PLANS)
    with engine.begin() as conn:
        before = at_the_cell(conn, *names)
        app.invoke("job", session=conn, dedupe_key="a")
        app.invoke("job", session=conn, dedupe_key="b", throttle="1m")
        app.emit("paid", session=conn, dedupe_key="a")
        assert at_the_cell(conn, *names) == before


@pytest.mark.parametrize("options", [{}, {"throttle": "1m"}])
def test_a_keyed_call_does_not_wait_for_a_rival_there(app, engine, options):
    with engine.begin() as rival, engine.begin() as conn:
        app.invoke("job", session=rival, dedupe_key="a", **options)
        conn.execution_options(**{PATIENCE: 0.1})
        conn.exec_driver_sql("SET LOCAL statement_timeout = '20s'")
        with pytest.raises(ExecutionBusy):
            app.invoke("job", session=conn, dedupe_key="a", **options)


def test_a_statement_that_times_out_stops_there_too(app, engine, own_url):
    waiting = """SELECT pid FROM pg_stat_activity
                 WHERE datname = current_database() AND wait_event = 'transactionid'"""
    add = sa.insert(queues).values(name="mail")
    with engine.connect() as rival:
        rival.execute(add)
        with (
            pytest.raises(sa.exc.OperationalError, match="statement timeout"),
            app.database.pool.transaction(Timeouts(statement=0.5)) as conn,
        ):
            conn.execute(add)
        eventually(lambda: not ask(own_url, waiting))
    assert ask(own_url, "SELECT name FROM durable.queues") == []


def test_the_cell_frees_an_idle_transactions_locks_without_the_coordinator(app, engine):
    ids = {app.invoke("job").id}

    def is_free():
        with engine.begin() as conn:
            return lock_ids(conn, ids)

    def freeze():
        with app.database.pool.transaction(Timeouts(idle=0.5)) as conn:
            # As if the coordinator's machine had gone silent.
            conn.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            assert lock_ids(conn, ids)
            eventually(is_free)
            lock_ids(conn, ids)

    with pytest.raises(sa.exc.DBAPIError):
        freeze()


def test_our_isolation_level_holds_whatever_the_nodes_prefer(cluster, url, new_app, new_engine):
    for node in cluster.nodes:
        with psycopg.connect(cluster.on_node(url, node), autocommit=True) as conn:
            conn.execute("SET citus.enable_ddl_propagation = off")
            name = conn.info.dbname
            conn.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    pool = new_app(url).database.pool
    for begin in (pool.statement, pool.transaction):
        with begin() as conn:
            assert at_the_cell(conn, "transaction_isolation") == ("read committed",)
    with pool.snapshot() as conn:
        assert at_the_cell(conn, "transaction_isolation") == ("repeatable read",)


def test_a_callers_stricter_level_gives_a_serialization_error(app, url, new_engine):
    handle = app.invoke("job")
    with new_engine(url, isolation_level="REPEATABLE READ").connect() as conn:
        at_the_cell(conn, "port")
        ask(url, "UPDATE durable.executions SET has_dependents = true")
        with pytest.raises(sa.exc.OperationalError, match="could not serialize"):
            app.cancel(handle, session=conn)


def test_an_advisory_lock_holds_through_every_node(cluster, url, engine, new_engine):
    with engine.begin() as holder:
        leases.lock(holder, "reaper")
        for node in cluster.nodes:
            with new_engine(cluster.on_node(url, node)).begin() as conn:
                assert not leases.try_lock(conn, "reaper")
                assert leases.try_lock(conn, "another")


def test_a_lease_has_one_holder_and_rising_tokens_through_every_node(cluster, url, new_app):
    apps = [new_app(cluster.on_node(url, node)) for node in cluster.nodes]
    tokens = []
    for app in apps * 2:
        with app.lease("reaper") as lease:
            lease.renew()
            tokens.append(lease.token)
            for rival in apps:
                with pytest.raises(LeaseHeld):
                    rival.lease("reaper").acquire()
    assert tokens == sorted(set(tokens))


@pytest.mark.parametrize("where", ["url", "own_url"])
def test_an_invoke_is_heard_on_the_coordinator_and_on_the_cells_node(
    request, app, new_app, threads, where
):
    heard = queue.SimpleQueue()
    listener = Listener(new_app(request.getfixturevalue(where)).database.connect, threads.submit)
    listener.listen("durable", heard.put)
    try:
        heard.get(timeout=30)  # it is listening
        app.invoke("job", queue="mail")
        assert heard.get(timeout=10) == "mail"
    finally:
        listener.stop()


def test_a_look_and_a_delivery_are_stamped_by_the_same_nodes_clock(app, engine, puppeteer):
    """Were the look's clock ahead, delivery would think that it had seen the event."""

    def sent_on(work):
        sent = []
        with engine.begin() as conn:
            raw = conn.connection.dbapi_connection
            raw.add_notice_handler(lambda notice: sent.append(notice.message_primary))
            conn.exec_driver_sql("SET LOCAL citus.log_remote_commands = on")
            work(conn)
        return " ".join(sent)

    wait = puppeteer.running().wait("paid")
    assert "transaction_timestamp()" in sent_on(lambda conn: evaluate_waits(conn, [wait]))
    app.emit("paid")
    assert "statement_timestamp()" in sent_on(deliver_events)
