"""Reading the database's clock, and moving it in tests. Leases do not follow."""

from datetime import datetime, timedelta

import sqlalchemy as sa

from durable.sql import expressions, tables
from durable.sql.expressions import interval
from durable.sql.transaction import SessionLike, joined


def now(session: SessionLike) -> datetime:
    with joined(session) as conn:
        return expressions.now(conn)


def advance(session: SessionLike, by: timedelta) -> None:
    offset = tables.settings.c.clock_offset + interval(sa.literal(by.total_seconds()))
    with joined(session) as conn:
        conn.execute(sa.update(tables.settings).values(clock_offset=offset))
