"""Servers, roles and drivers that are set up otherwise than ours would be."""

import json
import os
from contextlib import closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

import psycopg
import pytest
import sqlalchemy as sa
from psycopg.rows import dict_row
from psycopg.types.json import set_json_loads
from psycopg.types.string import TextBinaryLoader, TextLoader
from sqlalchemy.orm import Session

from benchmarks.support import pgbouncer
from durable import (
    ConfigurationError,
    DatabaseUnavailable,
    Durable,
    ExecutionNotFound,
    SchemaError,
    Worker,
    services,
)
from durable.db.pool import Timeouts
from durable.db.urls import parse_url
from durable.models import Execution
from durable.sql.contention import apply_settings
from tests.db.workload import TEXT, assert_works
from tests.support.projects import ROOT, libpq_variables, python

ODD_SETTINGS = [
    "TimeZone = 'Europe/Berlin'",
    "DateStyle = 'SQL, DMY'",
    "IntervalStyle = iso_8601",
    "client_encoding = LATIN1",
    "search_path = ''",
    "standard_conforming_strings = off",
    "extra_float_digits = -15",
    "default_transaction_isolation = 'repeatable read'",
]
SETTINGS = sa.text("SELECT name, setting FROM pg_settings")
# In Berlin it is 02:45, and in 15 minutes it will be 02:00 again.
BEFORE_THE_CHANGE = datetime(2037, 10, 25, 0, 45, tzinfo=UTC)


@pytest.fixture
def odd_server(set_default):
    for setting in ODD_SETTINGS:
        set_default(setting)


def test_everything_works_under_odd_settings(odd_server, app, engine):
    assert_works(app, engine)


@pytest.mark.skipif(not pgbouncer.PROGRAM and not os.environ.get("CI"), reason="needs pgbouncer")
def test_behind_a_pooler_too_and_its_other_clients_see_no_change(odd_server, url):
    with pgbouncer.pgbouncer(url, 3) as bounced, closing(Durable(bounced)) as app:
        engine = sa.create_engine(parse_url(bounced), poolclass=sa.NullPool)

        def of_each_server_connection():
            with engine.connect() as a, engine.connect() as b, engine.connect() as c:
                return [conn.execute(SETTINGS).all() for conn in (a, b, c)]

        before = of_each_server_connection()
        assert_works(app, engine)
        app.close()
        assert of_each_server_connection() == before


def test_migrations_work_under_odd_settings(odd_server, url):
    with closing(Durable(url, schema="jobs")) as app:
        app.migrate()
        assert app.invoke("task", TEXT).created


def test_a_callers_connection_is_left_as_it_was(odd_server, app, engine):
    with engine.connect() as conn:
        raw = conn.connection.dbapi_connection
        before = conn.execute(SETTINGS).all(), set(vars(raw))
        assert app.cancel(app.invoke("task", TEXT, session=conn), session=conn)
        with pytest.raises(ExecutionNotFound):
            app.get_execution("0" * 32, session=conn)
        assert (conn.execute(SETTINGS).all(), set(vars(raw))) == before


ON_DJANGOS_CONNECTION = """
import os
from datetime import UTC

import django
from django.conf import settings
from django.db import connection, transaction

database = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
settings.configure(
    DATABASES={"default": database},
    INSTALLED_APPS=["durable.integrations.django"],
    TIME_ZONE="Europe/Berlin",
    USE_TZ=False,
)
django.setup()
from durable.integrations.django import app

with transaction.atomic(), connection.cursor() as cursor:
    before = cursor.execute("SELECT name, setting FROM pg_settings").fetchall()
    execution = app.get_execution(app.invoke("task", "€", meta={"n": 0.1}))
    assert (execution.payload, execution.meta, execution.run_at.tzinfo) == ("€", {"n": 0.1}, UTC)
    assert app.cancel(execution.id)
    assert cursor.execute("SELECT name, setting FROM pg_settings").fetchall() == before
    transaction.set_rollback(True)
print(app.list_executions())
"""


@pytest.mark.slow
def test_djangos_connection_works_under_odd_settings_and_keeps_them(odd_server, url):
    assert python("-c", ON_DJANGOS_CONNECTION, cwd=ROOT, **libpq_variables(url)).strip() == "[]"


def test_an_invoke_is_one_statement_on_a_callers_connection(set_default, app, engine):
    for setting in ODD_SETTINGS[:3]:
        set_default(setting)
    with engine.connect() as conn:
        app.invoke("task", session=conn)  # the first checks the schema
        sent = []
        sa.event.listen(conn, "before_cursor_execute", lambda *args: sent.append(args[2]))
        app.invoke("task", session=conn)
    assert len(sent) == 1


@pytest.fixture
def repeated_hour(set_default, clock):
    set_default("TimeZone = 'Europe/Berlin'")
    clock.move_to(BEFORE_THE_CHANGE)


def test_timers_keep_time_in_the_hour_that_repeats(repeated_hour, app, clock, drain):
    waiter = app.task(lambda ctx: ctx.wait_for_event("w", "paid", timeout="30m"), name="waiter")
    sleeper = app.task(lambda ctx: ctx.sleep("s", "30m"), name="sleeper")
    handles = app.invoke(waiter), app.invoke(sleeper)

    def statuses():
        drain()
        return [app.get_execution(each).status for each in handles]

    assert statuses() == ["waiting", "waiting"]
    clock.advance("29m")
    assert statuses() == ["waiting", "waiting"]
    clock.advance("2m")
    app.emit("paid", "too late")
    assert statuses() == ["failed", "completed"]


def test_a_hosts_own_query_on_the_models_reads_utc(repeated_hour, app, engine):
    app.invoke("task", delay="30m")
    with Session(engine) as session:
        soon = Execution.run_at < Execution.created_at + timedelta(minutes=31)
        execution = session.scalars(sa.select(Execution).where(soon)).one()
    assert execution.run_at - execution.created_at == timedelta(minutes=30)


def test_a_hosts_factories_and_adapters_are_its_own(new_engine, new_app):
    engine = new_engine(json_deserializer=partial(json.loads, parse_float=Decimal))

    @sa.event.listens_for(engine, "connect")
    def customise(raw, record):
        raw.row_factory, raw.cursor_factory = dict_row, psycopg.ClientCursor
        for name in ("uuid", "timestamptz", "interval"):
            raw.adapters.register_loader(name, TextLoader)
            raw.adapters.register_loader(name, TextBinaryLoader)

    app = new_app(engine)
    assert_works(app, engine)
    with engine.connect() as conn:
        app.invoke("task", session=conn)
        row = conn.connection.cursor().execute("SELECT interval '1s' AS length").fetchone()
        assert row == {"length": "00:00:01"}


def test_psycopgs_global_json_loader_is_not_ours(app):
    set_json_loads(partial(json.loads, parse_float=Decimal))
    try:
        assert app.get_execution(app.invoke("task", meta={"n": 0.1})).meta == {"n": 0.1}
    finally:
        set_json_loads(json.loads)


def test_a_database_made_read_only_is_obeyed_until_it_is_writable_again(set_default, app):
    set_default("default_transaction_read_only = on")
    assert app.list_executions() == []
    with pytest.raises(DatabaseUnavailable, match="read-only"):
        app.invoke("task")
    set_default("default_transaction_read_only = off")
    assert app.invoke("task").created


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_a_database_that_cannot_hold_all_text_is_refused(postgres, encoding):
    with psycopg.connect(postgres.url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE narrow ENCODING {encoding} LOCALE 'C' TEMPLATE template0")
    try:
        with closing(Durable(postgres.url_for("narrow"))) as app:
            task = app.task(lambda ctx: None, name="task")
            for use in (app.migrate, Worker(app).start, lambda: app.invoke(task)):
                with pytest.raises(ConfigurationError, match=f"encoding is {encoding}.*UTF8"):
                    use()
    finally:
        postgres.drop_database("narrow")


@pytest.mark.parametrize("seconds", [0, 0.0001, 30 * 86_400, float("inf")])
def test_any_bound_is_a_timeout_that_the_server_takes(engine, seconds):
    with engine.begin() as conn:
        name = "idle_in_transaction_session_timeout"
        value = Timeouts(idle=seconds).settings()[name]
        assert value != "0"
        apply_settings(conn, {"lock_timeout": value})  # the same range, and harmless here


def test_a_lease_may_be_longer_than_any_timeout(app, drain):
    handle = app.invoke(app.task(lambda ctx: ctx.step("s", lambda: 1), name="task"))
    drain(lease="30d")
    with app.lease("report", ttl="30d"):
        assert handle.result(timeout=0) == 1


def test_a_later_schema_is_used_until_it_says_otherwise(url, engine, new_app, new_engine):
    with engine.begin() as conn:
        conn.execute(sa.text("UPDATE durable.durable_version SET version_num = '9999'"))
    assert new_app(url).invoke("task").created

    with engine.begin() as conn:
        conn.execute(sa.text("UPDATE durable.durable_version SET oldest_caller = '9999'"))
    app = new_app(url)
    app.task(lambda ctx: None, name="task")
    with new_engine().connect() as conn:
        for use in (app.list_executions, Worker(app).start, lambda: services.invoke(conn, "task")):
            with pytest.raises(SchemaError, match="deploy the release that"):
                use()
