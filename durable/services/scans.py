"""Going through many rows a few at a time, so as to hold no long statement or old snapshot."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, TypeVar

import sqlalchemy as sa

from durable.sql.expressions import ZERO, Column, Query, Row, as_text, size_before

T = TypeVar("T")

Begin = Callable[[], AbstractContextManager[sa.Connection]]
"""Opens one transaction for each batch, such as `engine.begin`."""
STRETCH = 20_000  # rows that one statement reads
PAGE, PAGE_BYTES = 1000, 8 * 1024 * 1024


def in_batches(items: Iterable[T], size: int = 1000) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


def scan(begin: Begin, table: sa.Table, query: Query) -> Iterator[Row]:
    """The rows of a query that no index helps. It reads a stretch of `table` at a time."""
    key = sa.tuple_(*table.primary_key)
    stretch_end = sa.select(*table.primary_key).order_by(*table.primary_key).offset(STRETCH - 1)
    after: list[Any] = []
    while True:
        with begin() as conn:
            end = conn.execute(stretch_end.where(*after).limit(1)).first()
            until = [key <= tuple(end)] if end else []
            rows = conn.execute(query.where(*after, *until)).all()
        yield from rows
        if end is None:
            return
        after = [key > tuple(end)]


def pages(
    begin: Begin, query: Query, key: Sequence[Column], value: Column
) -> Iterator[Sequence[Row]]:
    """A query's rows in the order of a unique `key`, each with the text of a `value` that may be
    large. A page is bounded in rows and in bytes, and is read in a transaction of its own."""
    size = sa.func.coalesce(sa.func.pg_column_size(value), ZERO)
    before = size_before(size, *key)
    places = [column.label(f"place_{index}") for index, column in enumerate(key)]
    query = query.add_columns(before, value.label("stored"), *places)
    after: list[Column] = []
    while True:
        page = query.where(*after).order_by(*key).limit(PAGE).subquery().c
        fitting = sa.select(as_text(page.stored).label("text"))
        fitting = fitting.add_columns(*(column for column in page if column is not page.stored))
        fitting = fitting.where(page.before < PAGE_BYTES).order_by(*list(page)[-len(key) :])
        with begin() as conn:
            rows = conn.execute(fitting).all()
        if not rows:
            return
        yield rows
        after = [sa.tuple_(*key) > tuple(rows[-1][-len(key) :])]
