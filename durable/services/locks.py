"""Locking or deleting the rows that meet a condition, with no wait."""

import sqlalchemy as sa

from durable.sql.contention import Busy
from durable.sql.expressions import Column, inline, looked_up, materialized


def lock_all(conn: sa.Connection, table: sa.Table, condition: Column) -> None:
    """Strongly enough to delete them. Raises Busy."""
    keys = sa.select(*table.primary_key).where(condition)
    held = set(conn.execute(keys.with_for_update(skip_locked=True)))
    if not held.issuperset(conn.execute(keys).all()):
        raise Busy(f"a row of {table.name}")


def remove_unlocked(table: sa.Table, *conditions: Column, most: int | None = None) -> sa.Delete:
    """Passes over the rows that another transaction holds."""
    free = sa.select(*table.primary_key).where(*conditions).limit(most and inline(most))
    held = materialized(free.with_for_update(skip_locked=True, of=table), "expendable").c
    return sa.delete(table).where(*(looked_up(key, held[key.name]) for key in table.primary_key))
