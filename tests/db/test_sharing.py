"""Calls that a process makes at the same moment share a commit, and a look for their results."""

import threading
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from durable import ExecutionCancelled, ExecutionNotFound, WaitTimeout
from durable.db import sharing, watcher
from tests.support.barriers import PATIENCE, backend_pid, blocked_by, eventually

HOLD = """
    CREATE FUNCTION durable.hold() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        IF NEW.task = 'refused' THEN RAISE 'no such work' USING ERRCODE = 'check_violation'; END IF;
        IF NEW.task = 'fatal' THEN PERFORM pg_terminate_backend(pg_backend_pid()); END IF;
        IF NEW.task = 'first' THEN PERFORM pg_advisory_xact_lock(1); END IF;
        RETURN NEW;
    END $$;
    CREATE TRIGGER hold BEFORE INSERT ON durable.executions
    FOR EACH ROW EXECUTE FUNCTION durable.hold()
"""


@pytest.fixture
def behind_a_commit(app, engine, threads, monkeypatch):
    """The calls that are started in its block find another's commit under way."""
    monkeypatch.setattr(sharing, "_PATIENCE", PATIENCE)
    monkeypatch.setattr(sharing, "_IDLE_EXIT", PATIENCE)
    with engine.begin() as conn:
        conn.exec_driver_sql(HOLD)

    @contextmanager
    def behind(gathered):
        with engine.begin() as conn:
            conn.exec_driver_sql("SELECT pg_advisory_xact_lock(1)")
            first = threads.submit(app.invoke, "first")
            eventually(lambda: blocked_by(engine, backend_pid(conn)))
            yield
            eventually(lambda: len(app.database.commits._gathered) == gathered)
        assert first.result(PATIENCE).created

    return behind


def commits_of(engine, task):
    query = sa.text(
        "SELECT count(DISTINCT xmin::text), count(*) FROM durable.executions WHERE task = :t"
    )
    with engine.connect() as conn:
        return tuple(conn.execute(query, {"t": task}).one())


def test_those_that_come_meanwhile_commit_together(app, engine, threads, behind_a_commit):
    with behind_a_commit(12):
        calls = [threads.submit(app.invoke, "ship", n) for n in range(10)]
        events = [threads.submit(app.emit, "paid", n) for n in range(2)]

    assert [app.get_execution(call.result()).payload for call in calls] == list(range(10))
    assert commits_of(engine, "ship") == (1, 10)
    assert len({each.result() for each in events}) == 2


def test_of_those_with_one_key_one_creates_it(app, engine, threads, behind_a_commit):
    held = app.invoke("ship", dedupe_key="held")
    with behind_a_commit(6):
        keys = ["a", "a", "a", "b", "held", "held"]
        calls = [threads.submit(app.invoke, "ship", dedupe_key=key) for key in keys]
    handles = [call.result() for call in calls]

    assert len(set(handles[:3])) == 1 == sum(each.created for each in handles[:3])
    assert [each.created for each in handles[3:]] == [True, False, False]
    assert handles[4:] == [held, held]
    assert commits_of(engine, "ship") == (2, 3)


def test_one_that_is_refused_fails_alone(app, engine, threads, behind_a_commit):
    with behind_a_commit(4):
        bad, *good = [threads.submit(app.invoke, task) for task in ["refused"] + ["ship"] * 3]

    with pytest.raises(sa.exc.IntegrityError, match="no such work"):
        bad.result()
    assert all(each.result().created for each in good)
    assert commits_of(engine, "ship")[1] == 3


def test_none_is_sent_again_after_a_lost_connection(app, engine, threads, behind_a_commit):
    with behind_a_commit(2):
        calls = [threads.submit(app.invoke, task) for task in ("fatal", "ship")]

    assert [type(each.exception()) for each in calls] == [sa.exc.OperationalError] * 2
    assert commits_of(engine, "ship") == (0, 0)
    assert app.invoke("ship").created


def test_an_exit_on_the_sharing_thread_reaches_its_callers(app, threads, behind_a_commit):
    def leave(conn, members):
        raise SystemExit("no token")

    with behind_a_commit(1):
        call = threads.submit(app.database.commits.together, leave, [{"payload": None}])

    assert isinstance(call.exception(PATIENCE), SystemExit)
    assert app.invoke("ship").created


def test_a_commit_that_hangs_holds_others_up_only_briefly(
    app, engine, behind_a_commit, monkeypatch
):
    with behind_a_commit(1):
        monkeypatch.setattr(sharing, "_PATIENCE", 0.01)
        app.invoke("ship")
        assert commits_of(engine, "ship") == (1, 1)
    app.invoke("after")
    assert commits_of(engine, "ship") == (1, 1)


def test_results_are_looked_for_together_and_each_gets_its_own(app, drain, threads, monkeypatch):
    def counted(conn, places):
        rounds.append((len(places), threading.current_thread().name))
        return read_news(conn, places)

    rounds, read_news = [], watcher.read_news
    monkeypatch.setattr(watcher, "read_news", counted)
    double = app.task(lambda ctx, n: 2 * n, name="double")
    handles = app.invoke_many(double, range(20))
    doomed, unserved = app.invoke("unserved"), app.invoke("unserved")
    results = [threads.submit(each.result) for each in (*handles, doomed)]
    eventually(lambda: (21, "durable-watcher") in rounds)
    with pytest.raises(ExecutionNotFound):
        app.wait_for_result("0" * 32)
    with pytest.raises(WaitTimeout):
        unserved.result(0)
    app.cancel(doomed)
    drain()

    assert [each.result(PATIENCE) for each in results[:20]] == list(range(0, 40, 2))
    assert isinstance(results[20].exception(PATIENCE), ExecutionCancelled)
