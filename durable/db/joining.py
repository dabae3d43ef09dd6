"""Joining the transaction of async code, with a call that takes a blocking `session=`.

A call that is cancelled may be half made. So its connection is invalidated, as SQLAlchemy does
for a cancelled statement, and the transaction can then only be rolled back.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import psycopg
import sqlalchemy as sa
from psycopg.pq import TransactionStatus
from sqlalchemy.orm import Session

from durable.db.on_loop import acquire, line_for
from durable.db.step_transaction import StepTransaction
from durable.db.views import call_on_view
from durable.errors import UsageError
from durable.sql.transaction import connection_of, require_psycopg

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession

T = TypeVar("T")


async def in_session(call: Callable[..., T], session: "AsyncSession | AsyncConnection") -> T:
    owner = await session.run_sync(lambda owner: owner)
    async with line_for(owner):
        return await _join(call, owner, await session.run_sync(_begun), session.run_sync)


async def in_step(call: Callable[..., T], step: StepTransaction) -> T:
    async def run_sync(fn: Callable[[object], None]) -> None:
        fn(step.session)

    async with line_for(step.session):
        return await _join(call, step.session, step.connection(), run_sync)


def _begun(owner: Session | sa.Connection) -> sa.Connection:
    conn = connection_of(owner)
    require_psycopg(conn.dialect, may_be_async=True)
    if not conn.in_transaction():
        conn.begin()  # or its `commit` would do nothing
    return conn


async def _join(
    call: Callable[..., T],
    owner: Session | sa.Connection,
    conn: sa.Connection,
    run_sync: Callable[[Callable[[object], None]], Awaitable[None]],
) -> T:
    driver: Any = conn.connection.driver_connection
    raw, transaction = driver.connection, conn.get_transaction()  # psycopg's own, if it is wrapped
    lock, is_a_steps = raw.lock, isinstance(raw, psycopg.Connection)
    await (acquire(lock) if is_a_steps else lock.acquire())  # the owner's statements wait meanwhile
    try:
        is_idle = raw.info.transaction_status == TransactionStatus.IDLE
        if not (transaction and transaction.is_active) or (is_a_steps and is_idle):
            raise UsageError(
                "the transaction that this call was to join has ended: await the call before any "
                "commit or rollback, and before the function of a ctx.transaction returns"
            )
        return await call_on_view(lambda view: call(session=view), raw, conn.engine, owner)
    except asyncio.CancelledError:
        await run_sync(lambda _: conn.invalidate())
        raise
    finally:
        lock.release()
