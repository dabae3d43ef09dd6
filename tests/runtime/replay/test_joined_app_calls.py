"""A body's call that joins a transaction counts as made only if that commits."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context

import psycopg
import pytest
import sqlalchemy as sa
from psycopg.rows import dict_row
from sqlalchemy.orm import Session

from durable import Retry
from durable.runtime import caller
from durable.testing import drain
from tests.support.app_calls import naps, payloads

pytestmark = pytest.mark.both_drivers(slow=True)


@pytest.mark.parametrize("commits_first", [True, False])
def test_a_call_in_a_session_counts_only_once_that_has_committed(app, engine, commits_first):
    @app.task
    def workflow(ctx):
        with Session(engine) as session:
            app.invoke("mail", 1, session=session)
            if commits_first:
                session.commit()
            naps(ctx)
            session.commit()

    app.invoke(workflow)
    drain(app, skip_ahead=True)

    assert payloads(app) == [1]


def roll_back(conn, call):
    call()
    conn.rollback()


def roll_back_its_savepoint(conn, call):
    outer = conn.begin_nested()
    with conn.begin_nested():
        call()
    outer.rollback()
    conn.commit()


def commit_after_an_error(conn, call):
    call()
    with suppress(sa.exc.DataError):
        conn.execute(sa.text("SELECT 1 / 0"))
    conn.commit()


def fail_to_commit(conn, call):
    call()
    conn.execute(sa.text("CREATE TEMP TABLE pair (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)"))
    conn.execute(sa.text("INSERT INTO pair VALUES (1), (1)"))
    with pytest.raises(sa.exc.IntegrityError):
        conn.commit()
    conn.rollback()


def fail_to_open_a_savepoint(conn, call):
    with suppress(sa.exc.InternalError), conn.begin_nested():
        call()
        with suppress(sa.exc.DataError):
            conn.execute(sa.text("SELECT 1 / 0"))
        with conn.begin_nested():
            conn.execute(sa.text("SELECT 1"))
    conn.commit()


def driver_of(conn):
    return (conn.connection() if isinstance(conn, Session) else conn).connection.driver_connection


def roll_back_in_sql(conn, call):
    call()
    conn.execute(sa.text("ROLLBACK"))
    conn.commit()


def roll_back_its_savepoint_in_sql(conn, call):
    conn.execute(sa.text("SAVEPOINT mine"))
    call()
    conn.execute(sa.text("ROLLBACK TO mine"))
    conn.commit()


def roll_back_on_the_driver(conn, call):
    call()
    driver_of(conn).rollback()
    conn.commit()


def roll_back_its_savepoint_on_the_driver(conn, call):
    conn.execute(sa.text("SELECT 1"))
    with driver_of(conn).transaction(force_rollback=True):
        call()
    conn.commit()


def roll_back_its_savepoint_in_a_pipeline(conn, call):
    conn.execute(sa.text("SAVEPOINT mine"))
    call()
    with driver_of(conn).pipeline():
        driver_of(conn).execute("ROLLBACK TO mine")
    conn.commit()


def roll_back_a_failure_in_a_pipeline(conn, call):
    call()
    driver = driver_of(conn)
    with suppress(psycopg.DataError):
        driver.execute("SELECT 1 / 0")
    with driver.pipeline():
        driver.rollback()
        driver.execute("SELECT 1")
        driver.commit()
    conn.commit()


def lose_the_connection(conn, call):
    call()
    conn.invalidate()
    conn.rollback()


def commit(conn, call):
    """With all that might pass for a rollback."""
    call()
    with suppress(sa.exc.DataError), conn.begin_nested():
        conn.execute(sa.text("SELECT 1 / 0"))
    conn.commit()
    for mistake in (sa.select(sa.literal("maybe", sa.Boolean)), sa.text("SELECT 1 / 0")):
        with suppress(sa.exc.StatementError):
            conn.execute(mistake)
    conn.rollback()


@pytest.mark.parametrize("connect", [Session, sa.Connection])
@pytest.mark.parametrize(
    "undo",
    [
        roll_back,
        roll_back_its_savepoint,
        commit_after_an_error,
        fail_to_commit,
        fail_to_open_a_savepoint,
        roll_back_in_sql,
        roll_back_its_savepoint_in_sql,
        roll_back_on_the_driver,
        roll_back_its_savepoint_on_the_driver,
        roll_back_its_savepoint_in_a_pipeline,
        roll_back_a_failure_in_a_pipeline,
        lose_the_connection,
    ],
)
def test_a_call_that_was_rolled_back_is_made_by_the_replay_that_commits(app, engine, connect, undo):
    handles = []

    @app.task
    def workflow(ctx):
        with connect(engine) as conn:
            end = commit if handles else undo
            end(conn, lambda: handles.append(app.invoke("mail", 1, session=conn)))
        naps(ctx)

    handle = app.invoke(workflow)
    drain(app, skip_ahead=True)

    assert handle.result(0) is None
    assert [each.id for each in app.list_executions(task="mail")] == [handles[1].id]
    assert handles[2:] == [handles[1]]


@pytest.mark.parametrize("connect", [Session, sa.Connection])
@pytest.mark.parametrize(
    ("undo", "rollbacks"),
    [(roll_back, (1, 1, 1)), (roll_back_in_sql, (1, 0, 2)), (lose_the_connection, (0, 1, 0))],
)
def test_a_transaction_that_is_tried_again_makes_its_call_once(
    app, engine, connect, undo, rollbacks
):
    committed = []

    @app.task
    def workflow(ctx):
        with connect(engine) as conn:
            for _ in range(rollbacks[ctx.run_number - 1]):
                undo(conn, lambda: app.invoke("mail", 1, session=conn))
            commit(conn, lambda: committed.append(app.invoke("mail", 1, session=conn).id))
        naps(ctx)

    app.invoke(workflow)
    drain(app, skip_ahead=True)

    assert [each.id for each in app.list_executions(task="mail")] * 3 == committed


@pytest.mark.every_case
@pytest.mark.parametrize("fault", ["a full pool", "a lost connection"])
@pytest.mark.parametrize("run_number", [1, 2])
def test_a_call_that_raises_may_be_tried_again_in_any_run(app, engine, run_number, fault):
    own = sa.create_engine(engine.url, pool_size=1, max_overflow=0, pool_timeout=0.01)
    caught = []

    @app.task
    def workflow(ctx):
        if ctx.run_number == run_number:
            held = own.connect()
            if fault == "a lost connection":
                pid = driver_of(held).info.backend_pid
                held.close()
                with engine.connect() as conn:
                    conn.execute(sa.select(sa.func.pg_terminate_backend(pid, 5000)))
        for _ in range(2):
            try:
                with Session(own) as session, session.begin():
                    app.invoke("mail", 1, session=session)
                    ctx.step("inside", int)
                break
            except (sa.exc.TimeoutError, sa.exc.OperationalError):
                caught.append(ctx.run_number)
                held.close()
        naps(ctx)

    handle = app.invoke(workflow)
    drain(app, skip_ahead=True)
    own.dispose()

    assert (handle.result(0), payloads(app), caught) == (None, [1], [run_number])


@pytest.mark.every_case
@pytest.mark.parametrize("leaves_by", ["a sleep", "a wait", "a step's backoff", "an error"])
def test_a_call_counts_if_it_commits_after_the_runs_last_keyed_call(app, engine, leaves_by):
    def stumble(run_number):
        if run_number % 2:
            raise TimeoutError

    @app.task(retry=Retry(delay="1h"))
    def workflow(ctx):
        for month in ("May", "June"):
            run_number = ctx.run_number if month == "May" else ctx.run_number - 1
            with Session(engine) as session:
                try:
                    app.invoke("mail", 1, session=session)
                    if leaves_by == "a sleep":
                        ctx.sleep(month, "1h")
                    elif leaves_by == "a wait":
                        with suppress(TimeoutError):
                            ctx.wait_for_event(month, "paid", timeout="1h")
                    elif leaves_by == "a step's backoff":
                        ctx.step(month, stumble, run_number)
                    else:
                        ctx.step(month, int)
                        stumble(run_number == 1)
                finally:
                    session.commit()

    handle = app.invoke(workflow)
    drain(app, skip_ahead="1d")

    assert (handle.result(0), app.get_execution(handle).runs) == (None, 3)
    assert payloads(app) == [1, 1]


def mail_around_a_sleep(app, ctx, engine, key="within"):
    with Session(engine) as session:
        try:
            app.invoke("mail", 1, session=session)
            ctx.sleep(key, "1h")
        finally:
            session.commit()


@pytest.mark.parametrize(("from_step", "mails"), [("before", 2), ("within", 1), ("after", 1)])
def test_a_call_that_commits_late_keeps_its_place_among_the_steps(app, engine, from_step, mails):
    is_mended = False

    @app.task(retry=Retry(attempts=1))
    def workflow(ctx):
        ctx.step("before", int)
        mail_around_a_sleep(app, ctx, engine)
        ctx.step("after", int)
        assert is_mended

    handle = app.invoke(workflow)
    drain(app, skip_ahead=True)
    is_mended = True
    app.retry(handle, from_step=from_step)
    drain(app, skip_ahead=True)

    assert (handle.result(0), payloads(app)) == (None, [1] * mails)


def test_like_calls_are_replayed_in_the_order_of_their_runs(app, engine):
    """As text, the key of the ninth run's record comes after the tenth's."""

    @app.task(retry=Retry(delay=0))
    def workflow(ctx):
        for number in range(8):
            ctx.sleep(f"sleep {number}", "1m")
        app.invoke("mail", 1)
        ctx.patched("takes no position")
        if ctx.run_number == 9:
            raise TimeoutError
        mail_around_a_sleep(app, ctx, engine)
        app.invoke("mail", 1)
        naps(ctx)

    handle = app.invoke(workflow)
    drain(app, skip_ahead="1d")

    assert (handle.result(0), payloads(app)) == (None, [1, 1, 1])


@pytest.mark.parametrize("deploy", ["adds a guard", "removes a step"])
def test_a_call_that_commits_late_keeps_its_place_through_a_deploy(app, engine, deploy):
    @app.task
    def workflow(ctx):
        change = deploy if ctx.run_number > 1 else None
        if change == "adds a guard":
            ctx.patched("audit")
        if change == "removes a step":
            ctx.sleep("within", "1h")
        else:
            ctx.step("before", int)
            mail_around_a_sleep(app, ctx, engine)
        app.invoke("mail", 1)
        naps(ctx)

    handle = app.invoke(workflow)
    drain(app, skip_ahead=True)

    assert (handle.result(0), payloads(app)) == (None, [1, 1])


def test_a_fork_records_its_calls_beside_those_that_it_copied(app, engine):
    @app.task
    def workflow(ctx):
        mail_around_a_sleep(app, ctx, engine, "first")
        ctx.step("between", int)
        mail_around_a_sleep(app, ctx, engine, "second")

    original = app.invoke(workflow)
    drain(app, skip_ahead=True)
    fork = app.fork(original, "between")
    drain(app, skip_ahead=True)

    assert (fork.result(0), payloads(app)) == (None, [1, 1, 1])


def test_a_retry_may_send_other_rows_than_the_transaction_that_committed_late(app, engine):
    outbox = [1]

    @app.task(retry=Retry(delay=0))
    def workflow(ctx):
        with Session(engine) as session, session.begin():
            app.invoke("mail", outbox.pop(), session=session)
            ctx.step("inside", int)
        if ctx.attempt == 1:
            outbox.append(2)
            raise TimeoutError

    handle = app.invoke(workflow)
    drain(app)

    assert (handle.result(0), payloads(app)) == (None, [1, 2])


def test_two_threads_share_one_record_and_replay_a_call_each(app, engine, monkeypatch):
    own, both = sa.create_engine(engine.url, poolclass=sa.NullPool), threading.Barrier(2)
    sa.event.listen(own, "begin", lambda conn: both.wait(30))
    load = caller._earlier_calls
    monkeypatch.setattr(caller, "_earlier_calls", lambda run: (load(run), both.wait(30))[0])

    def send(commits):
        with Session(own) as session:
            app.invoke("mail", 1, session=session)
            if commits:
                session.commit()

    @app.task(retry=Retry(attempts=1))
    def workflow(ctx):
        with ThreadPoolExecutor(2) as pool:
            sent = [pool.submit(copy_context().run, send, it) for it in (True, ctx.run_number > 1)]
        for each in sent:
            each.result()
        ctx.sleep("nap", "1h")

    handle = app.invoke(workflow)
    drain(app, skip_ahead=True)

    assert (handle.result(0), payloads(app)) == (None, [1, 1])


@pytest.mark.every_case
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_retry_repeats_only_the_call_that_no_keyed_call_has_followed(app, engine, by_hand):
    @app.task(retry=Retry(attempts=1 if by_hand else 2, delay=0))
    def workflow(ctx):
        with Session(engine) as session, session.begin():
            app.invoke("mail", 1, session=session)
            ctx.step("inside", int)
            app.invoke("mail", 2, session=session)
        if ctx.run_number == 1:
            raise TimeoutError

    handle = app.invoke(workflow)
    if by_hand:
        drain(app)
        app.retry(handle)
    drain(app, skip_ahead=True)

    assert (handle.result(0), payloads(app)) == (None, [1, 2, 2])


def test_a_script_that_commits_and_then_fails_is_not_taken_for_a_rollback(app, engine):
    @app.task
    def workflow(ctx):
        with engine.connect() as conn:
            app.invoke("mail", 1, session=conn)
            with pytest.raises(sa.exc.DataError):
                conn.exec_driver_sql("COMMIT; BEGIN; SELECT 1 / 0")
            conn.rollback()
        naps(ctx)

    handle = app.invoke(workflow)
    drain(app, skip_ahead=True)

    assert (handle.result(0), payloads(app)) == (None, [1])


def test_a_call_leaves_its_transaction_no_snapshot(app, engine):
    """One would hold up every CREATE INDEX CONCURRENTLY, and rule out COPY FREEZE."""

    @app.task
    def workflow(ctx):
        with engine.connect() as conn, engine.connect() as other:
            app.invoke("mail", 1, session=conn)
            held = sa.text("SELECT backend_xmin FROM pg_stat_activity WHERE pid = :pid")
            return other.scalar(held, {"pid": conn.scalar(sa.select(sa.func.pg_backend_pid()))})

    handle = app.invoke(workflow)
    drain(app)

    assert handle.result(0) is None


def test_a_listener_of_the_hosts_hides_no_failed_commit(app, engine):
    own = sa.create_engine(engine.url, poolclass=sa.NullPool)

    @sa.event.listens_for(own, "handle_error")
    def translate(context):
        raise context.sqlalchemy_exception

    @app.task
    def workflow(ctx):
        with Session(own) as session:
            end = fail_to_commit if ctx.run_number == 1 else commit
            end(session, lambda: app.invoke("mail", 1, session=session))
        naps(ctx)

    app.invoke(workflow)
    drain(app, skip_ahead=True)

    assert payloads(app) == [1]


@pytest.mark.parametrize("then", ["nothing", "a statement", "a keyed call"])
@pytest.mark.parametrize("how", ["on the driver", "COMMIT", "COMMIT AND CHAIN"])
def test_a_commit_by_hand_is_not_taken_for_a_rollback(app, engine, how, then):
    @app.task
    def workflow(ctx):
        with engine.connect() as conn:
            app.invoke("mail", 1, session=conn)
            conn.connection.commit() if how == "on the driver" else conn.execute(sa.text(how))
            if then == "a statement":
                conn.execute(sa.text("SELECT 1"))
            elif then == "a keyed call":
                ctx.sleep("within", "1h")
        naps(ctx)

    handle = app.invoke(workflow)
    drain(app, skip_ahead=True)

    assert (handle.result(0), payloads(app)) == (None, [1])


def test_only_the_calls_after_a_savepoint_are_undone_with_it(app, engine):
    waits = []

    @app.task
    def workflow(ctx):
        with engine.connect() as conn:
            waits.append(driver_of(conn).wait)
            app.invoke("mail", 1, session=conn)
            conn.execute(sa.text("RESET ALL"))
            savepoint = conn.begin_nested()
            app.invoke("mail", 2, session=conn)
            savepoint.rollback() if ctx.run_number == 1 else savepoint.commit()
            app.invoke("mail", 3, session=conn)
            conn.commit()
            assert driver_of(conn).wait == waits[-1]
        naps(ctx)

    handle = app.invoke(workflow)
    drain(app, skip_ahead=True)

    assert (handle.result(0), payloads(app)) == (None, [1, 2, 3])


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_an_ordinary_ending_is_followed_by_no_question(app, engine, ending):
    """Behind a pooler, one would wait for another server connection."""

    @app.task
    def workflow(ctx):
        with engine.connect() as conn, engine.connect() as other:
            app.invoke("mail", 1, session=conn)
            getattr(conn, ending)()
            last = sa.text("SELECT query FROM pg_stat_activity WHERE pid = :pid")
            return other.scalar(last, {"pid": driver_of(conn).info.backend_pid})

    handle = app.invoke(workflow)
    drain(app)

    assert handle.result(0) in (ending.upper(), "DEALLOCATE ALL")


@pytest.mark.parametrize(
    ("name", "factory"), [("row_factory", dict_row), ("cursor_factory", psycopg.RawCursor)]
)
def test_a_hosts_factories_hide_no_commit(app, engine, name, factory):
    @app.task
    def workflow(ctx):
        with engine.connect() as conn:
            setattr(driver_of(conn), name, factory)
            app.invoke("mail", 1, session=conn)
            conn.commit()
            conn.invalidate()
        naps(ctx)

    handle = app.invoke(workflow)
    drain(app, skip_ahead=True)

    assert (handle.result(0), payloads(app)) == (None, [1])


def test_a_fetch_that_fails_after_the_commit_takes_nothing_back(app, engine):
    @app.task
    def workflow(ctx):
        with Session(engine) as session:
            numbers = sa.select(sa.func.generate_series(1, 50))
            rows = session.execute(numbers.execution_options(yield_per=2))
            app.invoke("mail", 1, session=session)
            session.commit()
            with pytest.raises(sa.exc.DBAPIError):
                rows.all()
        naps(ctx)

    handle = app.invoke(workflow)
    drain(app, skip_ahead=True)

    assert (handle.result(0), payloads(app)) == (None, [1])


def test_a_check_goes_on_past_a_call_that_was_rolled_back(app, engine):
    victim, keys = app.invoke(app.task(naps)), ["nap"]

    @app.task
    def workflow(ctx):
        with Session(engine) as session:
            roll_back(session, lambda: app.cancel(victim, session=session))
        ctx.sleep(keys[-1], "1h")

    app.invoke(workflow)
    drain(app)
    assert app.check() == []
    keys.append("renamed")
    assert [problem.cause for problem in app.check()] == ["divergence"]


def test_a_call_that_is_rolled_back_is_not_taken_for_a_changed_one(app, engine):
    @app.task
    def workflow(ctx):
        for month in range(2):
            with Session(engine) as session:
                roll_back(session, lambda: app.invoke("mail", -month - 1, session=session))  # noqa: B023
            app.invoke("mail", month)
            ctx.sleep(f"month {month}", "1h")

    handle = app.invoke(workflow)
    drain(app, skip_ahead=True)

    assert (handle.result(0), payloads(app)) == (None, [0, 1])
