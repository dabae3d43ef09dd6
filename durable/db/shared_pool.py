"""One pool's connections, lent for another schema."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from durable.db.compiled import Rows
from durable.db.pool import Pool, Timeouts
from durable.models import SCHEMA

_SLOW = 0.2  # seconds, after which a borrower no longer keeps the others waiting


class SharedPool(Pool):
    def __init__(self, lender: Pool, schema: str) -> None:
        vars(self).update(vars(lender))
        self._schema = schema
        self.engine = lender.engine.execution_options(schema_translate_map={SCHEMA: schema})

    def close(self) -> None:
        """That is left to the lender."""


class Gate:
    """Lets a few threads in at a time, not counting those that are slow to leave.

    So a crowd shares a few connections, and those that hang cannot lock the rest out.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._inside: dict[int, float] = {}  # when each thread stops counting, soonest first
        self._changed = threading.Condition(threading.Lock())

    @contextmanager
    def passing(self) -> Iterator[None]:
        if (thread := threading.get_ident()) in self._inside:
            yield
            return
        with self._changed:
            while len(self._inside) >= self._size:
                oldest, until = next(iter(self._inside.items()))
                if (left := until - time.monotonic()) > 0:
                    self._changed.wait(left)
                else:
                    del self._inside[oldest]
            self._inside[thread] = time.monotonic() + _SLOW
        try:
            yield
        finally:
            with self._changed:
                self._inside.pop(thread, None)
                self._changed.notify()


class GatedPool(SharedPool):
    """For a lender with no limit of its own."""

    def __init__(self, lender: Pool, schema: str, gate: Gate) -> None:
        super().__init__(lender, schema)
        self._gate = gate

    @contextmanager
    def statement(self) -> Iterator[sa.Connection]:
        with self._gate.passing(), super().statement() as conn:
            yield conn

    def execute(self, statement: Any, parameters: Mapping[str, Any], /) -> Rows:
        with self._gate.passing():
            return super().execute(statement, parameters)

    @contextmanager
    def transaction(self, timeouts: Timeouts | None = None) -> Iterator[sa.Connection]:
        with self._gate.passing(), super().transaction(timeouts) as conn:
            yield conn
