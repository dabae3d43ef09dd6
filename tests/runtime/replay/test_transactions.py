"""`ctx.transaction`: the host's writes and the step are one commit."""

import threading
from contextlib import closing, suppress

import pytest
import sqlalchemy as sa

from durable import Durable, ExecutionFailed, PermanentError, Retry, Worker, services
from durable.db.liveness import is_readable
from durable.db.urls import parse_url
from durable.models import Event
from durable.runtime.replay import transactions
from tests.support.shop import Order

pytestmark = pytest.mark.both_drivers(slow=True)

ONCE, THRICE = Retry(attempts=1), Retry(attempts=3, delay=0)


def test_the_writes_and_the_step_appear_together_and_once(app, drain, clock, orders):
    seen_inside = []

    def reserve(session, ctx):
        session.add(Order(id=1))
        session.commit()
        seen_inside.append((orders(), app.get_execution(ctx.execution_id).steps))
        return session.get(Order, 1).state

    @app.task
    def workflow(ctx):
        state = ctx.transaction("reserve", reserve, ctx)
        ctx.sleep("nap", "1m")
        return state

    handle = app.invoke(workflow)
    drain()
    clock.advance("1m")
    drain()

    assert (handle.result(0), orders(), seen_inside) == ("new", {1: "new"}, [({}, [])])


def raises(session):
    raise PermanentError("no stock")


def breaks_a_constraint(session):
    session.add(Order(id=1))


@pytest.mark.filterwarnings("ignore:New instance")
@pytest.mark.parametrize("then", [raises, breaks_a_constraint, lambda session: session])
@pytest.mark.parametrize("isolation", ["READ COMMITTED", "AUTOCOMMIT", "SERIALIZABLE"])
def test_a_failure_after_a_habitual_commit_undoes_the_writes(url, orders, then, isolation):
    def reserve(session):
        session.add(Order(id=1))
        session.commit()
        return then(session)

    engine = sa.create_engine(parse_url(url), isolation_level=isolation, poolclass=sa.NullPool)
    with closing(Durable(engine)) as app:

        @app.task(retry=Retry(attempts=1))
        def workflow(ctx):
            ctx.transaction("reserve", reserve)

        handle = app.invoke(workflow)
        Worker(app).drain()

        assert (app.get_execution(handle).status, orders()) == ("failed", {})


def test_a_step_may_roll_back_to_a_savepoint(app, drain, orders):
    def reserve(session):
        with session.begin():
            session.add(Order(id=1))
        with suppress(KeyError), session.begin_nested():
            app.invoke("undone")
            session.add(Order(id=2))
            session.flush()
            raise KeyError
        session.add(Order(id=3))
        session.close()

    once(app, reserve)
    drain()

    assert (orders(), app.list_executions(task="undone")) == ({1: "new", 3: "new"}, [])


def once(app, fn, retry=ONCE, **options):
    """Invoke a task whose only step is a transaction."""
    declare = app.task(name="workflow", retry=retry, **options)
    return app.invoke(declare(lambda ctx: ctx.transaction("reserve", fn)))


def send(statement):
    return lambda session: session.execute(sa.text(statement))


def commits_until_it_works(session):
    with suppress(sa.exc.DBAPIError):
        send("COMMIT")(session)
    send("INSERT INTO orders VALUES (3, 'new')")(session)
    send("COMMIT")(session)


@pytest.mark.parametrize(
    "ends",
    [
        lambda session: session.rollback(),
        lambda session: session.connection().commit(),
        lambda session: session.connection().connection.commit(),
        *map(send, ["COMMIT", "SELECT 1; end", "ROLLBACK", "ROLLBACK AND CHAIN"]),
        commits_until_it_works,
    ],
)
def test_a_function_that_ends_its_transaction_is_refused_and_keeps_nothing(
    app, drain, orders, ends
):
    calls = []

    def reserve(session):
        calls.append(send("INSERT INTO orders VALUES (1, 'new')")(session))
        ends(session)
        session.add(Order(id=2))
        session.commit()

    handle = once(app, reserve, THRICE)
    drain()

    with pytest.raises(ExecutionFailed, match=r"UsageError.*ended its own transaction"):
        handle.result(0)
    assert (len(calls), orders()) == (1, {})


def test_a_function_may_roll_back_and_raise(app, drain, orders):
    def reserve(session):
        session.add(Order(id=1))
        session.flush()
        session.rollback()
        raise PermanentError(f"{session.query(Order).count()} in stock")

    handle = once(app, reserve)
    drain()

    assert app.get_execution(handle).error == "PermanentError: 0 in stock"


def test_calls_on_the_app_join_the_step(app, engine, drain):
    victim, tries = app.invoke("victim"), []

    def reserve(session):
        app.invoke("plain")
        services.invoke(session, "service")
        app.emit("reserved")
        app.schedule(f"try {len(tries)}", "report", cron="0 0 1 1 *")
        tries.append(app.cancel(victim))
        if len(tries) < 3:
            raise KeyError

    handle = once(app, reserve, THRICE)
    drain()

    handle.result(0)
    assert tries == [True] * 3
    assert [len(app.list_executions(task=name)) for name in ("plain", "service")] == [1, 1]
    with engine.connect() as conn:
        assert conn.scalars(sa.select(Event.name)).all() == ["reserved"]
        assert [each.name for each in services.list_schedules(conn)] == ["try 2"]


@pytest.mark.parametrize("code", ["serialization_failure", "deadlock_detected"])
@pytest.mark.parametrize(("conflicts", "status"), [(3, "completed"), (4, "failed")])
def test_a_conflict_is_rerun_at_once_within_a_bound(
    app, drain, orders, monkeypatch, code, conflicts, status
):
    monkeypatch.setattr(transactions, "MAX_RERUNS_IN_CONFLICT", 3)
    calls = []

    def reserve(session):
        calls.append(session.add(Order(id=1)))
        if len(calls) <= conflicts:
            send(f"DO $$ BEGIN RAISE {code}; END $$")(session)

    handle = once(app, reserve)
    drain()

    assert (app.get_execution(handle).status, len(calls)) == (status, 4)
    assert len(orders()) == (status == "completed")


def test_serializable_steps_on_one_row_all_count(url, orders):
    engine = sa.create_engine(parse_url(url), isolation_level="SERIALIZABLE")
    with closing(Durable(engine)) as app:
        with engine.begin() as conn:
            conn.execute(sa.insert(Order).values(id=1, state=""))
        all_have_read, calls = threading.Barrier(4, timeout=30), []

        def count(session):
            session.get(Order, 1).state += "x"
            calls.append(None)
            if len(calls) <= 4:
                all_have_read.wait()

        once(app, count)
        app.invoke_many("workflow", [None] * 3)
        Worker(app).drain()
    engine.dispose()

    assert orders() == {1: "xxxx"}


def test_a_step_that_always_outlasts_the_idle_timeout_fails_and_says_so(app, drain):
    calls = []

    def dawdle(session):
        calls.append(send("SET idle_in_transaction_session_timeout = 1")(session))
        assert is_readable(session.connection().connection.dbapi_connection, 30)

    handle = once(app, dawdle)
    drain()

    with pytest.raises(ExecutionFailed, match=r"11 times in a row.*idle_in_transaction"):
        handle.result(0)
    assert len(calls) == 11


def test_an_outage_of_any_length_spends_nothing(url, clock, orders, start_worker):
    engine = sa.create_engine(parse_url(url))

    def as_standby(conn):
        conn.exec_driver_sql("SET default_transaction_read_only = on")
        conn.commit()

    with closing(Durable(engine)) as app:
        sa.event.listen(engine, "engine_connect", as_standby)
        handle = once(app, lambda session: session.add(Order(id=1)))
        with Worker(app) as worker:
            for _ in range(transactions.MAX_RERUNS + 2):
                worker.drain()
                clock.advance("1s")
            worker.drain()
            waiting = app.get_execution(handle)
            assert (waiting.attempts, waiting.reruns, waiting.blocked_reason) == (0, 0, None)
            assert "read-only" in waiting.error
            sa.event.remove(engine, "engine_connect", as_standby)
            clock.advance("1s")
            worker.drain()
    engine.dispose()

    assert orders() == {1: "new"}


def test_handlers_that_hold_the_hosts_whole_pool_still_save_steps(url):
    engine = sa.create_engine(parse_url(url), pool_size=16, max_overflow=0)
    all_held = threading.Barrier(16, timeout=30)
    with closing(Durable(engine)) as app:

        @app.task
        def workflow(ctx, n):
            with engine.connect():
                all_held.wait()
                saved = ctx.step("save", int, n)
                all_held.wait()
            return saved

        handles = app.invoke_many(workflow, range(16))
        Worker(app).drain()

        assert [handle.result(0) for handle in handles] == list(range(16))
    engine.dispose()


def test_a_connection_to_a_demoted_primary_spends_no_attempt(app, drain, clock, orders):
    with app.database.engine.begin() as pooled:
        pooled.exec_driver_sql("SET default_transaction_read_only = on")

    @app.task(retry=Retry(attempts=1))
    def workflow(ctx):
        ctx.transaction("reserve", lambda session: session.add(Order(id=1)))

    handle = app.invoke(workflow)
    drain()

    assert (handle.result(0), orders()) == (None, {1: "new"})
