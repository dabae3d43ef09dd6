"""`ainvoke` and the other awaited calls, alone and in the transactions of async code."""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import (
    AsyncSession,
    async_scoped_session,
    async_sessionmaker,
    create_async_engine,
)
from sqlalchemy.orm import Session

from durable import ConfigurationError, Durable, ExecutionNotFound, UsageError, services
from durable.db import joining
from durable.db.async_sessions import lent_session
from durable.db.urls import parse_url
from tests.support.loops import until_blocked
from tests.support.projects import ROOT, python

NAMES = ("invoke", "invoke_many", "emit", "cancel", "get_execution", "get_state")


@pytest.fixture
def host(url):
    return create_async_engine(parse_url(url), poolclass=sa.NullPool)


@pytest.fixture
def stored(sql):
    return lambda: sql("SELECT count(*) FROM durable.executions WHERE task = 'ship'")


@pytest.fixture
def locked(url, app):
    """A rival that keeps every invoke waiting, until it rolls back."""
    app.invoke("warm")
    with psycopg.connect(url) as rival:
        rival.execute("LOCK durable.executions")
        yield rival


@pytest.fixture(params=["session", "scoped", "connection"])
def open_one(request, host):
    async def open_one():
        if request.param == "connection":
            return await host.connect()
        make = async_sessionmaker(host)
        is_scoped = request.param == "scoped"
        return async_scoped_session(make, asyncio.current_task) if is_scoped else make()

    return open_one


@pytest.mark.parametrize("name", NAMES)
def test_each_takes_what_its_twin_does(name):
    def shape(method):
        return [
            (it.name, it.kind, it.default) for it in inspect.signature(method).parameters.values()
        ]

    assert shape(getattr(Durable, f"a{name}")) == shape(getattr(Durable, name))


@pytest.mark.parametrize("is_joined", [False, True])
def test_each_does_what_its_twin_does(app, host, sql, is_joined):
    async def main():
        async with AsyncSession(host) as session, session.begin():
            given = {"session": session if is_joined else None}
            first = await app.ainvoke("ship", arguments={"n": 1}, priority=3, **given)
            many = await app.ainvoke_many("ship", [1, 2], dedupe_key="a", **given)
            event = await app.aemit("paid", 5, to=first, dedupe_key="e", **given)
            assert await app.aemit("paid", 5, to=first, dedupe_key="e", **given) == event
            assert await app.acancel(first, reason="late", **given)
            assert await app.aget_state("cart", "ada", **given) is None
            with pytest.raises(ExecutionNotFound):
                await app.aget_execution(event, **given)
            return [it.created for it in many], await app.aget_execution(first, **given)

    created, first = asyncio.run(main())
    assert (created, first.status, first.priority) == ([True, False], "cancelled", 3)
    assert sql("SELECT count(*) FROM durable.events") == 1


def test_it_needs_none_of_the_loops_threads_and_keeps_the_context(app, locked, sql):
    who, release = ContextVar("who"), threading.Event()
    app.hooks.trace_carrier = lambda: {"who": who.get()}

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        slow = loop.run_in_executor(None, release.wait, 30)
        who.set("ada")
        call = asyncio.create_task(app.ainvoke("ship"))
        await until_blocked(sql)
        locked.rollback()
        execution = await app.aget_execution(await call)
        release.set()
        return execution.origin["trace"], await slow

    assert asyncio.run(main()) == ({"who": "ada"}, True)


def test_it_commits_and_rolls_back_with_the_caller(app, open_one, stored, monkeypatch):
    hints = []
    monkeypatch.setattr(app.database.notifier, "notify", hints.append)

    async def main():
        session = await open_one()
        await app.ainvoke("ship", queue="fast", session=session)
        assert (stored(), hints) == (0, [])
        await session.commit()
        assert (stored(), hints) == (1, [{"fast"}])
        await app.ainvoke("ship", session=session)
        await session.rollback()
        await session.close()

    asyncio.run(main())
    assert stored() == 1


def test_it_begins_the_callers_kind_of_transaction_and_leaves_its_connection_as_it_was(app, host):
    notices = []

    async def main():
        async with host.execution_options(isolation_level="SERIALIZABLE").connect() as conn:
            raw = (await conn.get_raw_connection()).driver_connection
            raw.add_notice_handler(lambda notice: notices.append(notice.message_primary))
            for n in range(8):  # enough for both sides to prepare their statements
                await app.ainvoke("ship", session=conn)
                assert await conn.scalar(sa.select(sa.literal(n))) == n
            await conn.execute(sa.text("DO $$ BEGIN RAISE NOTICE 'hello'; END $$"))
            return await conn.scalar(sa.text("SHOW transaction_isolation"))

    assert (asyncio.run(main()), notices) == ("serializable", ["hello"])


def test_its_savepoints_do_not_hide_the_callers(app, host, stored):
    async def main():
        async with host.begin() as conn:
            savepoint = await conn.begin_nested()
            await app.ainvoke("ship", session=conn)
            await joining.in_session(lambda session: session.begin_nested().rollback(), conn)
            await savepoint.rollback()

    asyncio.run(main())
    assert stored() == 0


def test_on_an_autocommit_connection_it_commits_by_itself(app, host, stored):
    async def main():
        async with host.execution_options(isolation_level="AUTOCOMMIT").connect() as conn:
            await app.ainvoke("ship", dedupe_key="a", session=conn)
            return stored()

    assert asyncio.run(main()) == 1


def test_calls_that_are_gathered_on_one_session_go_in_order(app, host, stored):
    async def main():
        async with AsyncSession(host) as session, session.begin():
            calls = [app.ainvoke("ship", dedupe_key=f"{n // 2}", session=session) for n in range(6)]
            return [handle.created for handle in await asyncio.gather(*calls)]

    assert (asyncio.run(main()), stored()) == ([True, False] * 3, 3)


def test_the_callers_statement_waits_for_a_call(app, host, locked, sql):
    async def main():
        async with AsyncSession(host) as session:
            call = asyncio.create_task(app.ainvoke("ship", session=session))
            await until_blocked(sql)
            asyncio.get_running_loop().call_soon(locked.rollback)
            seen = await session.scalar(sa.text("SELECT count(*) FROM durable.executions"))
            return seen, (await call).created

    assert asyncio.run(main()) == (2, True)


def test_a_call_behind_a_commit_is_refused(app, host, stored):
    async def main():
        async with host.connect() as conn:
            await conn.execute(sa.select(1))
            with pytest.raises(UsageError, match="await the call before any commit"):
                await asyncio.gather(conn.commit(), app.ainvoke("ship", session=conn))

    asyncio.run(main())
    assert stored() == 0


@pytest.mark.parametrize("cancels", [1, 3])
def test_a_cancelled_call_leaves_a_transaction_that_cannot_commit(
    app, host, locked, sql, stored, cancels
):
    async def main():
        async with AsyncSession(host) as session:
            call = asyncio.create_task(app.ainvoke("ship", session=session))
            await until_blocked(sql)
            for _ in range(cancels):
                call.cancel()
                await asyncio.sleep(0)
            with pytest.raises(asyncio.CancelledError):
                await call
            locked.rollback()
            with pytest.raises(sa.exc.PendingRollbackError):
                await session.commit()
            await session.rollback()
            await app.ainvoke("ship", session=session)
            await session.commit()

    asyncio.run(main())
    assert stored() == 1


@pytest.mark.parametrize("fails", [False, True])
def test_in_a_transactional_step_it_joins_the_step(app, drain, stored, fails):
    seen = []

    async def write(conn):
        await app.ainvoke("ship")
        async with lent_session(conn) as session:
            await asyncio.gather(
                app.ainvoke("ship"),
                app.ainvoke("ship", session=session),
                app.ainvoke("ship", session=await session.connection()),
                session.execute(sa.select(1)),
            )
            app.invoke("ship")
            count = sa.text("SELECT count(*) FROM durable.executions WHERE task = 'ship'")
            seen.append((await session.scalar(count), stored()))
        if fails:
            raise KeyError

    @app.task
    def order(ctx):
        ctx.transaction("write", lambda session: asyncio.run(write(session.connection())))

    app.invoke(order)
    drain()
    assert (seen, stored()) == ([(5, 0)], 0 if fails else 5)


def test_a_step_cannot_commit_a_call_that_was_cancelled(app, drain, url, sql):
    async def write():
        with psycopg.connect(url) as rival:
            await app.ainvoke("ship")
            rival.execute("LOCK durable.events")
            call = asyncio.create_task(app.aemit("paid"))
            await until_blocked(sql)
            call.cancel()
            await asyncio.wait([call])
            cancelled.append(call.cancelled())

    @app.task
    def order(ctx):
        ctx.transaction("write", lambda session: asyncio.run(write()))

    cancelled, handle = [], app.invoke(order)
    drain()
    assert cancelled == [True]
    assert [it.id for it in app.list_executions()] == [handle.id]


def test_a_replay_does_not_repeat_the_calls_of_a_handlers_body(app, host, drain, clock, stored):
    ids = []

    async def start():
        async with AsyncSession(host) as session, session.begin():
            calls = [app.ainvoke("ship", n, session=it) for n in (1, 2) for it in (None, session)]
            ids.append([handle.id for handle in await asyncio.gather(*calls)])

    @app.task
    def order(ctx):
        asyncio.run(start())
        ctx.sleep("nap", "1h")

    app.invoke(order)
    drain()
    clock.advance("1h")
    drain()
    assert (ids[0], stored()) == (ids[1], 4)


def test_the_wrong_kind_of_session_is_refused_with_the_fix(app, host, engine, url, open_one):
    async def main():
        session = await open_one()
        with pytest.raises(ConfigurationError, match=r"await app\.ainvoke"):
            app.invoke("ship", session=session)
        with pytest.raises(ConfigurationError, match="on a thread, with a Session"):
            services.list_executions(session)
        await session.close()
        async with AsyncSession(host) as session:
            with pytest.raises(ConfigurationError, match=r"await app\.ainvoke"):
                await session.run_sync(lambda inner: app.invoke("ship", session=inner))
        with pytest.raises(ConfigurationError, match=r"got Session\. A plain Session goes to"):
            await app.ainvoke("ship", session=Session(engine))

    asyncio.run(main())


def test_asyncpg_is_refused_with_the_fix(app, url):
    other = create_async_engine(
        parse_url(url).set(drivername="postgresql+asyncpg"), poolclass=sa.NullPool
    )

    async def main():
        async with AsyncSession(other) as session:
            await app.ainvoke("ship", session=session)

    for use in (lambda: asyncio.run(main()), lambda: Durable(other)):
        with pytest.raises(ConfigurationError, match=r"uses asyncpg: .* postgresql\+psycopg://"):
            use()


@pytest.mark.slow
def test_without_a_session_it_needs_no_greenlet_and_survives_a_fork(url, stored):
    script = f"""
import asyncio, os, sys
sys.modules["greenlet"] = sys.modules["sqlalchemy.ext.asyncio"] = None
from durable import Durable
app = Durable({url!r})
asyncio.run(app.ainvoke("ship"))
child = os.fork()
asyncio.run(asyncio.wait_for(app.ainvoke("ship"), 20))
os.wait() if child else os._exit(0)
"""
    python("-c", script, cwd=ROOT)
    assert stored() == 3
