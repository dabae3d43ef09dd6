"""Hosts' engines, pools, hooks and Sessions."""

import threading
import uuid

import psycopg
import psycopg_pool
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Session

from durable import ConfigurationError, DatabaseUnavailable, Retry, WaitTimeout, Worker, models
from durable.db.connect import exclusive_connection
from tests.db.workload import assert_works
from tests.support.barriers import PATIENCE, backend_pid, eventually


def state_of(raw):
    changed = "SELECT name FROM pg_settings WHERE source = 'session'"
    with raw.transaction():
        on_server = raw.execute(f"{changed} UNION ALL SELECT pg_listening_channels()").fetchall()
    return raw.autocommit, raw.isolation_level, raw.prepare_threshold, raw.cursor_factory, on_server


UNTOUCHED = (False, None, 5, psycopg.Cursor, [])


@pytest.fixture
def hosts_pool(url, cleanup):

    def make(**options):
        options |= {"min_size": 2, "close_returns": True, "timeout": PATIENCE, "open": False}
        return cleanup.enter_context(psycopg_pool.ConnectionPool(url, **options))

    return make


@pytest.mark.parametrize("through", ["creator", "hook"])
def test_a_pool_under_the_engine_keeps_its_connections_as_they_were(
    hosts_pool, new_engine, new_app, through
):
    pool = hosts_pool()
    if through == "creator":
        engine = new_engine(creator=pool.getconn, poolclass=sa.NullPool)
    else:
        engine = new_engine(poolclass=sa.NullPool)
        sa.event.listen(engine, "do_connect", lambda *_: pool.getconn())
    app = new_app(engine)
    assert_works(app, engine)

    with pool.connection() as first, pool.connection() as second:
        assert state_of(first) == state_of(second) == UNTOUCHED
    assert pool.get_stats()["connections_num"] == 2  # none was lost and replaced


def test_a_copied_connection_has_the_role_of_the_pools(hosts_pool, engine, new_engine, new_app):
    role = f"role_{uuid.uuid4().hex}"
    with engine.begin() as conn:
        conn.execute(sa.text(f"CREATE ROLE {role}"))

    def assume_role(raw):
        raw.execute(f"SET ROLE {role}")
        raw.commit()

    pool = hosts_pool(configure=assume_role)
    app = new_app(new_engine(creator=pool.getconn, poolclass=sa.NullPool))
    with app.database.connect() as ours:
        assert ours.execute("SELECT current_user").fetchall() == [(role,)]


@pytest.mark.parametrize("poolclass", [sa.StaticPool, sa.SingletonThreadPool, sa.AssertionPool])
def test_a_pool_of_one_connection_does_not_share_it_with_us(new_engine, new_app, poolclass):
    engine = new_engine(poolclass=poolclass)
    app = new_app(engine)
    task = app.task(lambda ctx: ctx.step("s", lambda: 1), name="task")
    with engine.connect() as conn:
        app.invoke(task, session=conn)  # never committed
        app.invoke(task)
        Worker(app).drain()
        conn.rollback()
        assert state_of(conn.connection.dbapi_connection) == UNTOUCHED
    assert [each.status for each in app.list_executions()] == ["completed"]


def test_a_creator_of_one_connection_does_not_share_it_with_us(url, cleanup, new_engine, new_app):
    only = cleanup.enter_context(psycopg.connect(url))
    engine = new_engine(creator=lambda: only, poolclass=sa.StaticPool)
    app = new_app(engine)
    task = app.task(lambda ctx: 1, name="task")
    with engine.connect() as conn:
        app.invoke(task, session=conn)  # never committed
        app.invoke(task)
        Worker(app).drain()
        app.close()
    assert state_of(only) == UNTOUCHED
    assert [each.status for each in app.list_executions()] == ["completed"]


@pytest.mark.parametrize("poolclass", [sa.StaticPool, sa.SingletonThreadPool, sa.QueuePool])
def test_an_exclusive_connection_is_nobody_elses(new_engine, poolclass):
    engine = new_engine(poolclass=poolclass)
    with exclusive_connection(engine) as first, exclusive_connection(engine) as second:
        first.execution_options(isolation_level="READ COMMITTED")
        with engine.connect() as hosts:
            assert len({backend_pid(each) for each in (first, second, hosts)}) == 3


def test_steps_on_a_static_pool_do_not_share_a_transaction(new_engine, new_app):
    app, together = new_app(new_engine(poolclass=sa.StaticPool)), threading.Barrier(2)

    def meet(session):
        together.wait(PATIENCE)
        return backend_pid(session.connection())

    task = app.task(lambda ctx: ctx.transaction("meet", meet), name="task")
    handles = app.invoke(task), app.invoke(task)
    Worker(app).drain()
    assert len({each.result(timeout=0) for each in handles}) == 2


def test_a_step_waits_for_a_hook_that_fails_and_spends_no_attempt(new_engine, new_app):
    hosts, failures = new_engine(), []
    app = new_app(hosts)
    app.list_executions()  # so that the hook below comes after ours, and sees our bounds

    @sa.event.listens_for(hosts, "do_connect")
    def fetch_token(dialect, record, args, params):
        if "keepalives" not in params and not failures:  # the step's, and not one of ours
            failures.append(True)
            raise ConnectionError("the token service is away")

    once = Retry(attempts=1)
    task = app.task(lambda ctx: ctx.transaction("s", lambda _: 1), name="task", retry=once)
    handle = app.invoke(task)
    Worker(app).drain()
    assert (handle.result(timeout=0), failures) == (1, [True])


def test_a_creator_of_new_connections_makes_ours_too(url, new_engine, new_app):
    made = []
    app = new_app(new_engine(creator=lambda: made.append(psycopg.connect(url)) or made[-1]))
    with app.database.connect() as first, app.database.connect() as second:
        assert [each for each in made if not each.closed] == [first, second]


def test_a_hook_added_late_is_used_and_our_bounds_stay_ours(new_engine, new_app):
    engine = new_engine()
    app = new_app(engine)
    app.list_executions()

    @sa.event.listens_for(engine, "do_connect")
    def name_it(dialect, record, args, params):
        params["application_name"] = "late"

    with app.database.connect() as ours, engine.connect() as conn:
        theirs = conn.connection.dbapi_connection.info.get_parameters()
        assert ours.info.get_parameters()["application_name"] == theirs["application_name"]
        assert ours.info.get_parameters()["keepalives_idle"] == "10"
        assert "keepalives_idle" not in theirs


def test_our_first_call_does_not_fail_a_thread_that_is_in_a_hook(
    new_engine, new_app, gate, threads
):
    engine = new_engine()

    @sa.event.listens_for(engine, "do_connect")
    def fetch_a_token(*_):
        if threading.current_thread() is not threading.main_thread():
            gate.pass_through()

    app, theirs = new_app(engine), threads.submit(engine.connect)
    gate.await_arrival()
    assert app.list_executions() == []
    gate.open()
    with theirs.result() as conn:
        assert conn.scalar(sa.select(1)) == 1


def test_the_host_waits_while_our_first_connection_sets_up_its_dialect(
    new_engine, new_app, gate, threads, monkeypatch
):
    engine = new_engine()
    app, initialize = new_app(engine), engine.dialect.initialize
    monkeypatch.setattr(
        engine.dialect, "initialize", lambda it: gate.pass_through() or initialize(it)
    )

    def server_version():
        with engine.connect():
            return engine.dialect.server_version_info

    ours = threads.submit(app.list_executions)
    gate.await_arrival()
    theirs = threads.submit(server_version)
    with pytest.raises(TimeoutError):
        theirs.result(0.3)
    gate.open()
    assert (ours.result(), theirs.result() > (13,)) == ([], True)


def test_a_hosts_connect_hook_may_call_the_app(new_engine, new_app):
    engine, found = new_engine(), []
    app = new_app(engine)

    @sa.event.listens_for(engine, "connect", once=True)
    def look(*_):
        found.append(app.list_executions())

    engine.connect().close()
    assert found == [[]]


def test_a_worker_rides_out_a_hook_that_fails(engine, new_engine, new_app, start_worker):
    hosts, failing, failures = new_engine(), threading.Event(), []

    @sa.event.listens_for(hosts, "do_connect")
    def fetch_token(*_):
        if failing.is_set():
            failures.append(threading.current_thread().name)
            raise ConnectionError("the token service is away")

    app = new_app(hosts)
    task = app.task(lambda ctx: ctx.step("s", lambda: 1), name="task")
    worker = start_worker(app, lease="2s")
    failing.set()
    with engine.connect() as conn:
        conn.exec_driver_sql(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
    with pytest.raises(DatabaseUnavailable, match="ConnectionError: the token service is away"):
        app.invoke(task)
    eventually(lambda: len(set(failures)) >= 4)  # this thread, and three of the worker's
    failing.clear()

    assert app.invoke(task).result(timeout="20s") == 1
    worker.stop()  # which raises if it had ended


class Base(DeclarativeBase):
    pass


def test_a_session_that_routes_is_joined_on_its_primary(app, engine, new_engine):
    replica = new_engine(execution_options={"postgresql_readonly": True})

    class Routing(Session):
        def get_bind(self, mapper=None, clause=None):
            assert not issubclass(mapper.class_, Base)
            return (
                engine if self._flushing or isinstance(clause, sa.Update | sa.Delete) else replica
            )

    with Routing() as session:
        app.invoke("task", session=session)
        assert app.list_executions() == []
        session.commit()
    assert len(app.list_executions()) == 1


def test_a_session_bound_by_class_is_joined_unless_that_is_ambiguous(app, engine, new_engine):
    assert_works(app, engine, binds={Base: engine})

    other = sa.Table("other", sa.MetaData())
    binds = {Base: engine, other: new_engine()}
    with Session(binds=binds) as session, pytest.raises(ConfigurationError, match="to its binds="):
        app.invoke("task", session=session)
    with Session(binds=binds | {models.Base: engine}) as session:
        assert app.invoke("task", session=session).created


@pytest.mark.parametrize("options", [{"stream_results": True}, {"yield_per": 10}])
def test_an_engine_that_streams_goes_on_streaming(new_engine, new_app, options):
    engine = new_engine(execution_options=options)
    app = new_app(engine)
    with engine.begin() as conn:
        handle = app.invoke("task", dedupe_key="once", session=conn)
        assert app.cancel(handle, session=conn)
        assert app.get_execution(handle, session=conn).status == "cancelled"
        assert conn.get_execution_options() == options
    assert app.get_execution(handle).status == "cancelled"
    stepped = app.invoke(app.task(lambda ctx: ctx.transaction("s", lambda _: 1), name="stepped"))
    Worker(app).drain()
    assert stepped.result(timeout=0) == 1


def test_waiting_for_a_result_starts_no_thread_for_each_look(app, monkeypatch):
    handle, started, start = app.invoke("later", delay="1h"), [], threading.Thread.start
    app.close()  # so that the notifier is not using the only connection
    monkeypatch.setattr(threading.Thread, "start", lambda it: (started.append(it), start(it)))
    with pytest.raises(WaitTimeout):
        handle.result("200ms")
    assert [it.name for it in started] == ["durable-watcher", "durable-connect"]
