"""The AsyncSession that a step lends to an `async def` function."""

import asyncio
import gc

import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from durable import UsageError
from durable.db.async_sessions import lent_session
from durable.db.sessions import on_engine
from durable.db.step_transaction import Guard
from tests.support.loops import LOCK, until_blocked


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)


@pytest.fixture
def notes(engine, sql):
    Base.metadata.create_all(engine)
    return lambda: sql("SELECT array(SELECT id FROM notes ORDER BY id)")


@pytest.fixture
def step(engine, notes):
    def run(fn, on=engine, session=None):
        async def call(conn):
            async with lent_session(conn) as session:
                return await fn(session)

        guard = Guard("write", 1)
        with on_engine(on, guard, session) as transaction:
            result = asyncio.run(call(transaction.connection()))
            guard.lift({})
            transaction.connection().execute(sa.insert(Note).values(id=99))  # the step's record
        return result

    return run


def test_the_function_works_in_the_steps_transaction(step, notes):
    async def write(session):
        session.add(note := Note(id=1))
        await session.commit()
        conn = await session.connection()
        await conn.execute(sa.insert(Note), [{"id": 2}, {"id": 3}])
        plain = (await session.execute(sa.text("SELECT count(*) FROM notes"))).scalar_one()
        streamed = [it async for it in await session.stream_scalars(sa.select(Note.id))]
        session.add(Note(id=4))
        return plain, streamed, sa.inspect(note).expired, notes()

    assert step(write) == (3, [1, 2, 3], False, [])
    assert notes() == [1, 2, 3, 4, 99]


def test_an_error_undoes_it_all(step, notes):
    async def write(session):
        async with session, session.begin():
            session.add(Note(id=1))
        await session.commit()
        raise KeyError

    with pytest.raises(KeyError):
        step(write)
    assert notes() == []


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_nothing_commits_if_a_call_was_never_awaited(step, notes):
    async def replace(session):
        session.add(old := Note(id=1))
        await session.flush()
        session.delete(old)
        await session.execute(sa.insert(Note).values(id=2))

    with pytest.raises(UsageError, match=r"session.delete\(\) was never awaited"):
        step(replace)

    gc.collect()  # while its warning is ignored
    assert notes() == []


def test_begin_is_a_savepoint(step, notes):
    async def write(session):
        await session.execute(sa.insert(Note).values(id=1))
        with pytest.raises(sa.exc.IntegrityError):
            async with session.begin():
                session.add_all([Note(id=2), Note(id=1)])
        await session.begin_nested()  # left open
        session.add(Note(id=3))

    step(write)
    assert notes() == [1, 3, 99]


@pytest.mark.parametrize("then", ["SELECT 1", "COMMIT"])
def test_nothing_commits_after_a_rollback(step, notes, then):
    async def write(session):
        await session.execute(sa.insert(Note).values(id=1))
        await session.rollback()
        await session.execute(sa.insert(Note).values(id=2))
        await session.execute(sa.text(then))

    with pytest.raises((UsageError, sa.exc.DBAPIError), match=r"own transaction|must not COMMIT"):
        step(write)
    assert notes() == []


def test_the_hosts_options_and_listeners_apply(step, engine, notes, sql):
    sql("CREATE SCHEMA tenant; CREATE TABLE tenant.notes (id int)")
    tenant, heard = engine.execution_options(schema_translate_map={None: "tenant"}), []
    sa.event.listen(tenant, "before_cursor_execute", lambda *args: heard.append(args[2].split()[2]))

    def count(_):
        heard.append(sql("SELECT count(*) FROM tenant.notes"))

    async def write(session):
        sa.event.listen(session.sync_session, "after_commit", count)
        session.add(Note(id=1))
        await session.commit()

    step(write, tenant)
    assert (heard, notes()) == (["tenant.notes", "tenant.notes", 2], [])


def test_a_hosts_session_still_reaches_a_second_database(step, engine):
    other = sa.create_engine("sqlite://")
    Base.metadata.create_all(other)

    async def read(session):
        return (await session.execute(sa.select(Note.__table__))).all()

    with Session(engine, binds={Note: other}) as session:
        assert (step(read, session=session), session.expire_on_commit) == ([], True)
    other.dispose()


def test_a_setting_does_not_outlast_the_step(step, engine):
    step(lambda session: session.execute(sa.text("SET app.tenant = 'a'")))
    with engine.connect() as conn:
        assert not conn.scalar(sa.text("SELECT current_setting('app.tenant', true)"))


def test_a_statement_that_waits_frees_the_loop(step, sql):
    async def read(session):
        both = asyncio.gather(session.execute(LOCK), session.scalar(sa.select(2)))
        await until_blocked(sql)
        with pytest.raises(UsageError, match="await this one too"):
            session.sync_session.execute(sa.select(3))
        sql("SELECT pg_advisory_unlock(7)")
        return (await both)[1]

    sql("SELECT pg_advisory_lock(7)")
    assert step(read) == 2


@pytest.mark.parametrize("cancels", [1, 3])
def test_nothing_commits_after_a_statement_is_cancelled(step, notes, sql, cancels):
    async def write(session):
        await session.execute(sa.insert(Note).values(id=1))
        waiting = asyncio.create_task(session.execute(LOCK))
        await until_blocked(sql)
        for _ in range(cancels):
            waiting.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([waiting])

    sql("SELECT pg_advisory_lock(7)")
    with pytest.raises(psycopg.OperationalError, match="closed"):
        step(write)
    assert notes() == []


def test_a_task_that_is_left_behind_loses_the_session(step, notes, sql):
    refused = []

    async def straggle(session):
        await session.execute(LOCK)
        with pytest.raises(UsageError, match="await all that it starts"):
            await session.execute(sa.insert(Note).values(id=1))
        refused.append(True)

    async def write(session):
        task = asyncio.create_task(straggle(session))
        await until_blocked(sql)
        asyncio.get_running_loop().call_soon(sql, "SELECT pg_advisory_unlock(7)")
        return task

    sql("SELECT pg_advisory_lock(7)")
    step(write)
    assert (refused, notes()) == ([True], [99])
