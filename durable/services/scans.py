"""Searching a whole table where no index helps, without a long statement or an old snapshot."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import sqlalchemy as sa

from durable.sql.expressions import Query, Row

Begin = Callable[[], AbstractContextManager[sa.Connection]]
STRETCH = 20_000  # rows that one statement reads


def scan(begin: Begin, table: sa.Table, query: Query) -> Iterator[Row]:
    """The rows of a query on `table`, which is read a stretch of its primary key at a time."""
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
