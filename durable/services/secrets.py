"""Encrypting the stored secrets anew under the first key, so that older keys can be dropped."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import partial

import sqlalchemy as sa

from durable.errors import ConfigurationError
from durable.models.base import Base, Value
from durable.services.locks import lock_all
from durable.services.scans import Begin, in_batches, scan
from durable.sql.contention import retry_while_busy
from durable.sql.expressions import Column, Row, as_json, as_text
from durable.sql.tables import executions, map_items
from durable.values.display import counted
from durable.values.encoding import secrets
from durable.values.encoding.keys import KEYS_VARIABLE, Keys

_BATCH = 20  # rows, each of which may hold 16 MiB
_MOST_PASSES = 4


def rotate_secrets(begin: Begin, keys: Keys) -> int:
    """Returns how many values it changed. Each batch commits, so it may be run again."""
    if not keys.fernets():
        raise ConfigurationError(f"there is no key: give the app secret_keys=, or {KEYS_VARIABLE}")
    changed = 0
    # An old value may be copied to a table that a pass has left, so the last pass changes nothing.
    for _ in range(_MOST_PASSES):
        counts = _one_pass(begin, keys)
        changed += counts["changed"]
        if counts["changed"]:
            continue
        if unreadable := counts["unreadable"]:
            raise ConfigurationError(
                f"no key fits {counted(unreadable, 'stored secret')}, and the others are done: "
                "add the key that encrypted them, or erase what holds them"
            )
        return changed
    raise ConfigurationError(
        "secrets are still being stored under an old key: put the new key first in every process"
    )


def _one_pass(begin: Begin, keys: Keys) -> Counter[str]:
    counts: Counter[str] = Counter()
    for table in Base.metadata.sorted_tables:
        columns = [c for c in table.c if isinstance(c.type, Value) or c is map_items.c.invocation]
        if not columns:
            continue
        holds_one = sa.or_(*(sa.func.strpos(as_text(c), secrets.PREFIX) > 0 for c in columns))
        holders = scan(begin, table, sa.select(*table.primary_key).where(holds_one))
        for rows in in_batches(holders, _BATCH):
            with begin() as conn:
                counts += retry_while_busy(conn, partial(_rotate, conn, table, columns, rows, keys))
    return counts


def _rotate(
    conn: sa.Connection, table: sa.Table, columns: Sequence[Column], rows: list[Row], keys: Keys
) -> Counter[str]:
    key = sa.tuple_(*table.primary_key)
    these = key.in_(list(map(tuple, rows)))
    if "execution_id" in table.c:  # only the holder of an execution's lock changes its rows
        lock_all(conn, executions, executions.c.id.in_({row.execution_id for row in rows}))
    else:
        lock_all(conn, table, these)
    counts: Counter[str] = Counter()
    for column in columns:
        stored = sa.select(as_text(column), *table.primary_key).where(these, column.is_not(None))
        for text, *its_key in conn.execute(stored).all():
            renewed, unfit = secrets.rotated(text, keys)
            if unfit:  # a user's own text may look like a secret
                payload = json.loads(text)["payload"] if table is map_items else text
                counts["unreadable"] += len(unfit.intersection(secrets.held_in(payload or "")))
            counts["changed"] += renewed != text
            if renewed != text:
                value: Column = sa.literal(renewed, sa.Text)
                value = as_json(value) if isinstance(column.type, Value) else value
                conn.execute(sa.update(table).where(key == tuple(its_key)).values({column: value}))
    return counts
