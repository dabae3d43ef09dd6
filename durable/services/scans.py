"""Going through many rows a few at a time, so as to hold no long statement or old snapshot."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, TypeVar

import sqlalchemy as sa

from durable.sql.expressions import Query, Row

T = TypeVar("T")

Begin = Callable[[], AbstractContextManager[sa.Connection]]
"""Opens one transaction for each batch, such as `engine.begin`."""
STRETCH = 20_000  # rows that one statement reads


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
