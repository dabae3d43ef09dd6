"""Calls on the app from async code, which Django runs apart from its connections' threads."""

import asyncio
from contextlib import suppress

import pytest
import sqlalchemy as sa
from asgiref.sync import async_to_sync, sync_to_async
from django.db import transaction
from notes.models import Note
from orm import notes

from durable import UsageError
from durable.db.async_sessions import lent_session
from durable.integrations.django import app
from durable.models import Execution

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("durable_app")]


def committed():
    with app.database.pool.transaction() as conn:
        return conn.scalar(sa.select(sa.func.count()).where(Execution.task == "ship"))


@async_to_sync
async def view():
    await Note.objects.acreate(text="ordered")
    await app.ainvoke("ship")
    return committed()


def test_an_awaited_call_commits_by_itself():
    assert view() == 1


def test_an_awaited_call_joins_the_atomic_around_async_to_sync():
    """Django's TestCase runs an async test in the same way."""
    with suppress(KeyError), transaction.atomic():
        assert view() == 0
        raise KeyError
    assert (notes(), committed()) == ([], 0)
    with transaction.atomic():
        assert view() == 0
    assert (notes(), committed()) == (["ordered"], 1)


def test_a_plain_call_is_refused_unless_it_is_on_djangos_thread():
    async def careless():
        with pytest.raises(UsageError, match=r"await app\.ainvoke.*sync_to_async"):
            app.invoke("ship")
        await sync_to_async(app.invoke)("ship")

    async_to_sync(careless)()
    assert committed() == 1


def test_an_atomic_around_asyncio_run_is_refused():
    with transaction.atomic(), pytest.raises(UsageError, match="start the loop with async_to_sync"):
        asyncio.run(app.ainvoke("ship"))
    assert committed() == 0


@pytest.mark.parametrize("ending", ["return", "raise", "rollback"])
def test_a_lent_session_and_the_async_orm_share_a_step(perform, ending):
    async def write(conn):
        async with lent_session(conn) as session:
            await Note.objects.acreate(text="orm")
            assert (await session.execute(sa.text("SELECT details FROM notes_note"))).one() == ({},)
            await asyncio.gather(app.ainvoke("ship"), app.ainvoke("ship", session=session))
            if ending == "raise":
                raise KeyError
            if ending == "rollback":
                await session.rollback()

    def handler(ctx):
        ctx.transaction("write", lambda session: asyncio.run(write(session.connection())))

    error = perform(handler, attempts=1).error or ""
    assert {"return": "", "raise": "KeyError", "rollback": "its own transaction"}[ending] in error
    assert (notes(), committed()) == ((["orm"], 2) if ending == "return" else ([], 0))
