"""An AsyncEngine as an app's source."""

import asyncio
import json
from functools import partial

import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from durable import ConfigurationError, DatabaseUnavailable, Worker
from durable.db.urls import parse_url


@pytest.fixture
def new_host(url):
    return partial(create_async_engine, parse_url(url))


def in_a_step(app, fn):
    @app.task
    def work(ctx):
        return ctx.transaction("work", fn)

    handle = app.invoke(work)
    Worker(app).drain()
    return handle.result(timeout="5s")


def settings(conn, *names):
    return [conn.scalar(sa.select(sa.func.current_setting(name, True))) for name in names]


def test_our_connections_are_made_as_the_hosts_are_and_leave_its_pool_alone(new_host, new_app):
    host = new_host(connect_args={"application_name": "shop"})
    app, names = new_app(lambda: host), ("application_name", "app.token", "app.region")

    @sa.event.listens_for(host.sync_engine, "do_connect")
    def add_token(dialect, record, args, params):
        params["options"] = "-c app.token=fresh"

    @sa.event.listens_for(host.sync_engine, "connect")
    def set_region(adapted, record):
        adapted.run_async(lambda raw: raw.execute("SET app.region = 'eu'"))

    with app.database.pool.transaction() as conn:
        assert settings(conn, *names) == ["shop", "fresh", "eu"]
        assert conn.connection.dbapi_connection.info.get_parameters()["keepalives_idle"] == "10"
    assert in_a_step(app, lambda session: settings(session, *names)) == ["shop", "fresh", "eu"]
    assert (host.pool.checkedin(), host.pool.checkedout()) == (0, 0)


def test_a_step_hears_the_async_engines_listeners(new_host, new_app):
    host, checkouts, errors = new_host(), [], []
    sa.event.listen(host.sync_engine, "connect", lambda raw, entry: entry.info.update(mark=1))
    sa.event.listen(
        host.sync_engine, "checkout", lambda _, it, __: checkouts.append(it.info["mark"])
    )
    engine = new_app(host).database.engine
    sa.event.listen(host.sync_engine, "handle_error", errors.append)

    @sa.event.listens_for(host.sync_engine, "begin")
    def set_tenant(conn):
        conn.exec_driver_sql("SET LOCAL app.tenant = 'a'")

    for _ in range(2):
        with engine.connect() as conn, pytest.raises(sa.exc.DataError):
            conn.scalar(sa.text("SELECT 1 / 0"))
    assert (checkouts, len(errors)) == ([1, 1], 2)
    assert in_a_step(new_app(host), lambda session: settings(session, "app.tenant")) == ["a"]


@pytest.mark.parametrize("is_an_option", [False, True])
def test_a_step_has_the_async_engines_options(new_host, new_app, sql, is_an_option):
    sql("CREATE SCHEMA tenant; CREATE TABLE tenant.notes (body jsonb)")
    notes = sa.Table("notes", sa.MetaData(), sa.Column("body", JSONB))
    strict = {"isolation_level": "SERIALIZABLE"}
    host = new_host(
        json_serializer=partial(json.dumps, default=sorted),
        json_deserializer=partial(json.loads, parse_int=str),
        **({} if is_an_option else strict),
    ).execution_options(schema_translate_map={None: "tenant"}, **(strict if is_an_option else {}))

    def write(session):
        body = session.scalar(notes.insert().values(body={2, 1}).returning(notes.c.body))
        return [body, *settings(session, "transaction_isolation")]

    assert in_a_step(new_app(host), write) == [["1", "2"], "serializable"]


def test_it_first_connects_from_inside_the_hosts_loop(new_host, new_app):
    host = new_host()
    app = new_app(host)

    async def main():
        app.invoke("ship")
        async with AsyncSession(host) as session, session.begin():
            await app.ainvoke("ship", session=session)
        await host.dispose()

    asyncio.run(main())
    assert len(app.list_executions()) == 2


def test_a_hook_that_fails_is_named(new_host, new_app):
    host = new_host()
    sa.event.listen(host.sync_engine, "do_connect", lambda *_: {}["token"])
    with pytest.raises(DatabaseUnavailable, match="KeyError: 'token'"):
        new_app(host).invoke("ship")


def test_an_async_creator_is_refused_with_the_fix(new_host, new_app, url):
    host = new_host(async_creator=partial(psycopg.AsyncConnection.connect, url))
    with pytest.raises(ConfigurationError, match="a URL or a plain Engine"):
        new_app(host).invoke("ship")
