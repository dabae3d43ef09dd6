"""Locking every row that meets a condition, with no wait."""

import sqlalchemy as sa

from durable.sql.contention import Busy
from durable.sql.expressions import Column


def lock_all(conn: sa.Connection, table: sa.Table, condition: Column) -> None:
    """Strongly enough to delete them. Raises Busy."""
    keys = sa.select(*table.primary_key).where(condition)
    held = set(conn.execute(keys.with_for_update(skip_locked=True)))
    if not held.issuperset(conn.execute(keys).all()):
        raise Busy(f"a row of {table.name}")
