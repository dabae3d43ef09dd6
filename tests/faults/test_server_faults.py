"""The server's trouble is not charged to the user's function, and the function's own is."""

from contextlib import closing

import psycopg
import pytest
import sqlalchemy as sa

from durable import Call, Durable, PermanentError, Retry, Worker
from durable.db.faults import ServerFault, server_fault
from durable.db.urls import parse_url
from durable.runtime.replay.run import MAX_RERUNS

ONCE = Retry(attempts=1)


@pytest.fixture
def run_sql(engine):
    def run_sql(statement):
        with engine.begin() as conn:
            conn.exec_driver_sql(statement)

    return run_sql


@pytest.fixture
def full(url, run_sql):
    """An engine whose role has no room for a connection, until `make_room`."""
    role = f"full_{parse_url(url).database}"
    run_sql(f"CREATE ROLE {role} LOGIN CONNECTION LIMIT 0")
    engine = sa.create_engine(parse_url(url).set(username=role))
    engine.make_room = lambda: run_sql(f"ALTER ROLE {role} CONNECTION LIMIT 5")
    yield engine
    engine.dispose()
    run_sql(f"DROP ROLE {role}")


@pytest.fixture
def rounds(drain, clock):
    def rounds(count):
        for _ in range(count):
            drain()
            clock.advance("1m")

    return rounds


@pytest.mark.parametrize(
    "where",
    [
        lambda ctx, query: query(),
        lambda ctx, query: ctx.step("read", query),
        lambda ctx, query: ctx.step("read", query, timeout="1m"),
        lambda ctx, query: ctx.transaction("read", lambda session: query()),
        lambda ctx, query: ctx.parallel("all", [Call(query), Call(query)])[0],
    ],
    ids=["body", "step", "timed step", "transaction", "branches"],
)
@pytest.mark.slow
def test_work_waits_for_a_connection_and_spends_no_attempt(app, rounds, full, where):
    def query():
        with full.connect() as conn:
            return conn.scalar(sa.select(7))

    handle = app.invoke(app.task(lambda ctx: where(ctx, query), name="job", retry=ONCE))
    rounds(MAX_RERUNS + 2)
    assert "too many connections for role" in app.explain(handle)
    full.make_room()
    rounds(1)
    assert handle.result(0) == 7


def test_a_step_that_waited_for_one_is_in_doubt_and_keeps_its_last_try(app, rounds, full):
    refunds = []
    app.task(lambda ctx, charge: refunds.append(charge), name="refund")

    @app.task(retry=ONCE)
    def pay(ctx):
        ctx.step("charge", lambda: full.connect().close() or "charge-7", compensate="refund")

    handle = app.invoke(pay)
    rounds(1)
    app.cancel(handle, reason="changed their mind")
    rounds(2)
    full.make_room()
    rounds(1)
    assert (app.get_execution(handle).error, refunds) == ("changed their mind", ["charge-7"])


def test_a_step_waits_for_a_connection_of_its_engines_pool(app, url, rounds):
    engine = sa.create_engine(parse_url(url), pool_size=1, max_overflow=0, pool_timeout=0.01)

    @app.task(retry=ONCE)
    def job(ctx):
        return ctx.step("read", lambda: engine.connect().close())

    handle = app.invoke(job)
    with engine.connect():
        rounds(2)
    rounds(1)
    engine.dispose()
    assert app.get_execution(handle).status == "completed"


@pytest.mark.slow
@pytest.mark.parametrize("unless", [(), (sa.exc.TimeoutError,)])
def test_a_function_that_exhausts_its_own_pool_fails_in_the_end(app, url, rounds, unless):
    engine = sa.create_engine(parse_url(url), pool_size=1, max_overflow=0, pool_timeout=0.01)

    def needs_two():
        with engine.connect(), engine.connect():
            pass

    task = app.task(lambda ctx: ctx.step("a", needs_two), name="a", retry=Retry(1, unless=unless))
    handle = app.invoke(task)
    rounds(MAX_RERUNS + 1)
    engine.dispose()
    execution = app.get_execution(handle)
    assert (execution.status, execution.runs) == ("failed", 1 if unless else MAX_RERUNS + 1)


@pytest.mark.slow
def test_a_cancel_ends_a_step_that_never_gets_a_connection(app, rounds, full):
    task = app.task(lambda ctx: ctx.step("a", full.connect, compensate="refund"), name="pay")
    handle = app.invoke(task)
    rounds(1)
    app.cancel(handle)
    rounds(MAX_RERUNS + 1)
    assert app.get_execution(handle).status == "cancelled"
    assert len(app.list_executions(owed=True)) == 1


def test_a_server_that_is_down_spends_no_attempt(app, url, rounds, tmp_path):
    places = [{"host": str(tmp_path)}, {}]

    def read():
        psycopg.connect(url, **places.pop(0)).close()

    handle = app.invoke(app.task(lambda ctx: ctx.step("read", read), name="job", retry=ONCE))
    rounds(2)
    assert (app.get_execution(handle).status, places) == ("completed", [])


@pytest.mark.parametrize(
    "message",
    [
        "sorry, too many clients already",
        "remaining connection slots are reserved for non-replication superuser connections",
        "remaining connection slots are reserved for roles with the SUPERUSER attribute",
        'too many connections for database "shop"',
    ],
)
def test_a_full_server_is_known_by_each_of_its_wordings(message):
    error = psycopg.OperationalError(f"connection failed: FATAL:  {message}")
    assert server_fault(error) is ServerFault.NO_CONNECTION
    assert server_fault(ValueError(message)) is None
    (verdict := PermanentError()).__cause__ = error
    assert server_fault(verdict) is None


def refuse_inserts(run_sql, table, code):
    run_sql(f"""
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN RAISE 'could not extend file' USING ERRCODE = '{code}'; END $$;
        CREATE TRIGGER refuse BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION refuse()
    """)


@pytest.fixture
def book(run_sql):
    run_sql("CREATE TABLE entries (cents int CHECK (cents > 0))")

    def book(ctx, cents):
        insert = sa.text("INSERT INTO entries VALUES (:cents) RETURNING cents")
        return ctx.transaction("book", lambda session: session.scalar(insert, {"cents": cents}))

    return book


@pytest.mark.parametrize(
    ("table", "code", "times"),
    [
        ("durable.steps", "disk_full", MAX_RERUNS + 2),
        ("durable.steps", "insufficient_privilege", 2),
        ("entries", "disk_full", 2),
    ],
)
def test_a_transaction_that_the_server_cannot_store_spends_no_attempt(
    app, engine, run_sql, rounds, book, table, code, times
):
    handle = app.invoke(app.task(book, retry=ONCE), 5)
    refuse_inserts(run_sql, table, code)
    rounds(times)
    assert "could not extend file" in app.explain(handle)
    run_sql("DROP FUNCTION refuse CASCADE")
    rounds(1)

    assert handle.result(0) == 5
    with engine.connect() as conn:
        assert conn.scalar(sa.text("SELECT count(*) FROM entries")) == 1


@pytest.mark.slow
def test_a_function_that_fills_the_disk_every_time_fails_in_the_end(app, run_sql, rounds, book):
    handle = app.invoke(app.task(book, retry=ONCE), 5)
    refuse_inserts(run_sql, "entries", "disk_full")
    rounds(MAX_RERUNS + 1)
    assert "DiskFull" in app.get_execution(handle).error


@pytest.mark.parametrize(
    "pool", [{"poolclass": sa.NullPool}, {"pool_size": 1}], ids=["no pool", "overflow"]
)
def test_a_connection_that_its_pool_closes_is_not_taken_for_a_lost_one(url, book, pool):
    engine = sa.create_engine(parse_url(url), **pool)
    with closing(Durable(engine)) as app:

        @app.task(retry=ONCE)
        def job(ctx):
            def overdraw(session):
                engine.connect().close()  # which fills a pool of one
                session.execute(sa.text("INSERT INTO entries VALUES (-1)"))

            ctx.transaction("book", overdraw)

        handle = app.invoke(job)
        Worker(app).drain()
        execution = app.get_execution(handle)
    engine.dispose()
    assert (execution.runs, "CheckViolation" in execution.error) == (1, True)
