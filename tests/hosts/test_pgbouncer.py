import logging
import os
from contextlib import closing

import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from benchmarks.support import pgbouncer
from durable import Durable, Worker
from durable.db import fills, migrations
from durable.db.urls import parse_url
from tests.support.projects import ROOT, libpq_variables, python
from tests.upgrade import large

SERVER_CONNECTIONS = 3  # far fewer than the clients, so that each keeps getting another


@pytest.fixture
def bounced(empty_url):
    if not pgbouncer.PROGRAM and not os.environ.get("CI"):
        pytest.skip("pgbouncer is not installed")
    with pgbouncer.pgbouncer(empty_url, SERVER_CONNECTIONS) as url:
        yield url


@pytest.fixture
def hosts_engine(bounced):
    """With psycopg's defaults, which prepare statements."""
    engine = sa.create_engine(parse_url(bounced))
    yield engine
    engine.dispose()


@pytest.mark.parametrize("source", ["bounced", "hosts_engine"])
def test_two_workers_run_workflows_by_polling_alone(request, source, bounced, hosts_engine, caplog):
    app = Durable(request.getfixturevalue(source))

    @app.task
    def double(ctx, n):
        return ctx.transaction("double", lambda session: n * 2)

    @app.task
    def order(ctx, n):
        doubled = ctx.invoke_and_wait("child", double, ctx.step("read", lambda: n))
        ctx.sleep("pause", "1ms")
        return doubled + ctx.wait_for_event("paid", "paid", match={"n": n})["n"]

    with closing(app):
        app.migrate()
        with Worker(app), Worker(app), app.lease("report"):
            handles = []
            for n in range(20):
                with Session(hosts_engine) as session, session.begin():
                    handles.append(app.invoke(order, n, dedupe_key=str(n), session=session))
                    app.emit("paid", {"n": n}, session=session)
            assert app.cancel(app.invoke(order, -1))
            assert [each.result(timeout="60s") for each in handles] == [n * 3 for n in range(20)]

    assert [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING] == []
    assert leftovers(bounced) == [(0, 0, 0)] * SERVER_CONNECTIONS


def test_large_tables_are_migrated_and_nothing_is_left_behind(bounced, empty_url, monkeypatch):
    monkeypatch.setattr(fills, "BATCH", 10)
    direct = sa.create_engine(parse_url(empty_url), poolclass=sa.NullPool)
    with direct.begin() as conn:
        migrations.upgrade(conn, "0007")
        large.store_starts(conn)
    with closing(Durable(bounced)) as app:
        app.migrate()
    large.assert_is_migrated(direct)
    assert leftovers(bounced) == [(0, 0, 0)] * SERVER_CONNECTIONS


def leftovers(url):
    """For each server connection: the settings, prepared statements and listens left on it."""
    query = """
        SELECT (SELECT count(*) FROM pg_settings WHERE source = 'session' AND setting <> reset_val),
               (SELECT count(*) FROM pg_prepared_statements),
               (SELECT count(*) FROM pg_listening_channels())
    """
    clients = [psycopg.connect(url) for _ in range(SERVER_CONNECTIONS)]
    try:
        return [client.execute(query).fetchone() for client in clients]  # each holds its own
    finally:
        for client in clients:
            client.close()


@pytest.mark.slow
def test_django_gives_no_thread_a_setting_that_other_clients_would_get(bounced):
    script = """if True:
        from django.db import connection, transaction
        from durable import Worker
        from durable.integrations.django import app

        def send(statement):
            connection.cursor().execute(statement)

        @app.task
        def report(ctx, enter):
            transaction.set_autocommit(False)
            send(enter)
            ctx.step("timed", send, "SELECT 1", timeout="30s")

        app.migrate()
        handles = app.invoke_many(report, ["SELECT 1", "SET LOCAL app.tenant = 'acme'"])
        Worker(app, concurrency=1).drain()
        print(*(app.get_execution(each).error for each in handles), sep="\\n")
    """
    shell = ("-m", "django", "shell", "--settings=settings", "-c", script)
    site = ROOT / "tests/integrations/django_site"
    *_, unchanged, local = python(*shell, cwd=site, **libpq_variables(bounced)).splitlines()
    assert (unchanged, "the settings of a transaction on the pooler" in local) == ("None", True)
