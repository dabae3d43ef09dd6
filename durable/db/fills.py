"""A revision's `fills`: statements that go through a whole table, one batch at a time."""

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from durable.models.settings import VERSION_TABLE
from durable.sql.contention import INDEX_PLANS, local_settings

BATCH = 5000  # rows. A table with fewer counts as small

# One statement, so that the place which it returns is exactly where the fill has got to.
_FILL_A_BATCH = """
    WITH batch AS MATERIALIZED (
        SELECT * FROM "{schema}".{table} WHERE {is_next} ORDER BY {key} LIMIT {size}
    ), filled AS ({statement})
    SELECT count(*) OVER (), {key} FROM batch ORDER BY {backwards} LIMIT 1
"""


class Place(NamedTuple):
    """It is stored in the commit of each batch, so every row is filled once, whoever goes on."""

    table: str
    rows: int = 0
    last_key: tuple[str, ...] = ()


def batches(
    conn: sa.Connection, schema: str, fills: Mapping[str, str], start: Place
) -> Iterator[Place]:
    """Fill from `start` on, and pause after each whole batch."""
    tables = list(fills)
    for table in tables[tables.index(start.table) :]:
        place = start if table == start.table else Place(table)
        while further := _fill_a_batch(conn, schema, fills[table], place):
            yield (place := further)


def _fill_a_batch(conn: sa.Connection, schema: str, statement: str, place: Place) -> Place | None:
    """None if that was the table's last."""
    columns = sa.inspect(conn).get_pk_constraint(place.table, schema)["constrained_columns"]
    key = ", ".join(f'"{column}"' for column in columns)
    after = {f"after_{n}": value for n, value in enumerate(place.last_key)}
    filling = _FILL_A_BATCH.format(
        schema=schema,
        table=place.table,
        is_next=f"({key}) > ({', '.join(f':{name}' for name in after)})" if after else "true",
        key=key,
        backwards=", ".join(f'"{column}" DESC' for column in columns),
        size=BATCH,
        statement=statement.format(schema=f'"{schema}"'),
    )
    with local_settings(conn, INDEX_PLANS):  # or each batch may read the whole table
        count, *last_key = conn.execute(sa.text(filling), after).first() or (0,)
    if count < BATCH:
        return None
    return Place(place.table, place.rows + count, tuple(map(str, last_key)))


def stored_place(conn: sa.Connection, schema: str) -> Place | None:
    stored = conn.scalar(sa.select(_versions(schema).c.filling))
    return Place(*json.loads(stored)) if stored else None


def store_place(conn: sa.Connection, schema: str, place: Place | None) -> None:
    conn.execute(sa.update(_versions(schema)).values(filling=place and json.dumps(place)))


def _versions(schema: str) -> sa.TableClause:
    return sa.table(VERSION_TABLE, sa.column("filling", sa.Text), schema=schema)


def count_rows(conn: sa.Connection, schema: str, table: str, most: int | None = None) -> int:
    rows = sa.select(sa.true()).select_from(sa.table(table, schema=schema)).limit(most).subquery()
    return conn.execute(sa.select(sa.func.count()).select_from(rows)).scalar_one()


def is_large(conn: sa.Connection, schema: str, table: str) -> bool:
    exists = sa.inspect(conn).has_table(table, schema)
    return exists and count_rows(conn, schema, table, BATCH) == BATCH
