"""A call on the app in a handler's body takes effect once, however often the handler replays."""

import itertools
from contextlib import suppress
from contextvars import Context

import psycopg
import pytest
import sqlalchemy as sa
from psycopg.rows import dict_row
from sqlalchemy.orm import Session

from durable import Call, Retry, StepFailed
from durable.models import Event
from durable.testing import drain
from tests.support.barriers import eventually
from tests.support.cards import Cards

pytestmark = pytest.mark.both_drivers(slow=True)


def payloads(app, task="mail"):
    return sorted(each.payload for each in app.list_executions(task=task))


def naps(ctx):
    ctx.sleep("first", "1h")
    ctx.sleep("second", "1h")


def test_each_call_is_made_once_and_gives_the_same_answer_on_every_replay(app, engine):
    victim, answers = app.invoke("victim"), []

    @app.task
    def workflow(ctx):
        started = [app.invoke("mail", 1), app.invoke("mail", 1), *app.invoke_many("mail", [2, 3])]
        answers.append((started, app.emit("news"), app.cancel(victim)))
        app.pause_queue("reports")
        ctx.step("resume", app.resume_queue, "reports")
        for month in range(2):
            app.invoke("mail", 4)
            ctx.sleep(f"month {month}", "1h")
        app.invoke("mail", 1)

    handle = app.invoke(workflow)
    drain(app, skip_ahead=True)

    handle.result(0)
    assert payloads(app) == [1, 1, 1, 2, 3, 4, 4]
    assert answers == [answers[0]] * 3
    assert not app.queue_stats()["reports"].paused
    with engine.connect() as conn:
        assert conn.scalars(sa.select(Event.id)).all() == [answers[0][1]]


def test_a_call_that_differs_on_a_replay_is_refused_before_it_is_made(app):
    numbers = itertools.count()

    @app.task
    def workflow(ctx):
        app.invoke("mail", next(numbers))
        naps(ctx)

    handle = app.invoke(workflow)
    drain(app, skip_ahead="3h")

    assert "with other arguments than before" in app.get_execution(handle).blocked_reason
    assert payloads(app) == [0]


def test_a_call_that_a_replay_leaves_out_does_not_stand_in_for_a_later_one(app):
    @app.task
    def workflow(ctx):
        if not payloads(app):
            app.invoke("mail", 1)
        naps(ctx)
        app.invoke("mail", 1)

    app.invoke(workflow)
    drain(app, skip_ahead=True)

    assert payloads(app) == [1, 1]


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


@pytest.mark.plain_only("its middleware is plain")
def test_nothing_is_stored_for_a_dedupe_key_a_middleware_or_a_handler_with_no_keyed_call(app):
    runs = itertools.count()

    @app.middleware
    def audit(ctx, call_next):
        app.invoke("audit", next(runs))
        return call_next()

    @app.task
    def keyed(ctx):
        app.invoke("mail", 0, dedupe_key="welcome")
        naps(ctx)

    @app.task(retry=Retry(attempts=2, delay=0))
    def simple(ctx):
        app.invoke("mail", ctx.attempt)
        assert ctx.attempt == 2

    handles = app.invoke(keyed), app.invoke(simple)
    drain(app, skip_ahead=True)

    assert [len(app.get_execution(handle).steps) for handle in handles] == [2, 0]
    assert (payloads(app), payloads(app, "audit")) == ([0, 1, 2], [0, 1, 2, 3, 4])


def test_a_batch_that_calls_and_then_sleeps_is_refused(app):
    @app.batch_task(size=1)
    def bulk(ctx, items):
        app.invoke("mail", 1)
        naps(ctx)

    handle = app.invoke(bulk, 1)
    drain(app, skip_ahead=True)

    assert "give the call a dedupe_key" in app.get_execution(handle).error
    assert payloads(app) == [1]


@pytest.mark.filterwarnings("ignore:.* is blocked")
@pytest.mark.parametrize("fault", ["a key used twice", "a result that cannot be stored"])
def test_a_call_is_not_repeated_by_each_try_of_a_blocked_execution(app, engine, fault):
    is_mended = []

    @app.task
    def workflow(ctx):
        ctx.step("charge", int)
        app.invoke("mail", 1)
        with Session(engine) as session, session.begin():
            app.invoke("mail", 1, session=session)
        if is_mended:
            app.invoke("mail", 2)
            return naps(ctx)
        return ctx.step("charge", int) if fault == "a key used twice" else object()

    handle = app.invoke(workflow)
    for _ in range(3):
        drain(app)
    blocked = app.get_execution(handle)
    assert (bool(blocked.blocked_reason), blocked.runs) == (True, 3)
    is_mended.append(True)
    drain(app, skip_ahead=True)

    assert (handle.result(0), payloads(app)) == (None, [1, 1, 2])


@pytest.mark.parametrize("call", ["invoke", "emit"])
@pytest.mark.parametrize("last_try", ["succeeds", "fails"])
@pytest.mark.parametrize("is_a_branch", [False, True])
def test_no_call_follows_a_last_try(app, engine, is_a_branch, last_try, call):
    tries, refunded = [], []
    refund = app.task(lambda _: refunded.append(1), name="refund")

    def charge():
        tries.append(1)
        if len(tries) == 1 or last_try == "fails":
            raise TimeoutError

    @app.task(retry=Retry(delay="1h"))
    def workflow(ctx):
        app.invoke("mail", 1, dedupe_key="ordered")
        with suppress(StepFailed):
            if is_a_branch:
                ctx.parallel("charges", [Call(charge, compensate=refund)])
            else:
                ctx.step("charge", charge, compensate=refund)
        getattr(app, call)("mail", 2, dedupe_key="shipped")

    handle = app.invoke(workflow)
    drain(app)
    app.cancel(handle)
    drain(app)

    assert (len(tries), len(refunded), payloads(app)) == (2, last_try == "succeeds", [1])
    with engine.connect() as conn:
        assert conn.scalars(sa.select(Event.id)).all() == []


@pytest.mark.filterwarnings("ignore:.* is blocked")
def test_a_call_that_reported_a_mistake_does_not_block_the_mended_code(app):
    is_mended = []

    @app.task
    def workflow(ctx):
        ctx.step("charge", int)
        try:
            app.invoke("mail", 2 if is_mended else object())
        except Exception:
            app.invoke("mail", 1)
            raise

    handle = app.invoke(workflow)
    drain(app)
    is_mended.append(True)
    drain(app)

    assert (handle.result(0), payloads(app)) == (None, [1, 2])


def test_a_task_with_no_steps_loses_no_call_to_a_pause(app):
    unsent = [1, 2, 3, 4]

    @app.task
    def sweep(ctx):
        while unsent:
            app.invoke("mail", 0)
            if unsent.pop() == 3:
                Context().run(app.pause, handle)
                eventually(ctx.checkpoint)

    handle = app.invoke(sweep)
    drain(app)
    assert unsent == [1, 2]
    app.resume(handle)
    drain(app)

    assert payloads(app) == [0] * 4


def test_a_last_try_leads_on_to_the_next_step_in_doubt_and_no_further(app):
    keys, cards = ["second"], Cards(app)

    @app.task(retry=Retry(delay="1h"), strict_replay=False)
    def workflow(ctx):
        for key in keys:
            ctx.step(key, cards.charge, key, compensate=cards.refund)
        app.invoke("mail", 1, dedupe_key="shipped")

    handle = app.invoke(workflow)
    drain(app)
    keys.insert(0, "first")  # as by a deploy
    app.retry(handle)
    drain(app)
    app.cancel(handle)
    drain(app)

    assert (sorted(cards.refunded), payloads(app)) == (["first", "second"], [])
