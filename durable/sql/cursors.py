"""Cursors for our statements, which no factory, adapter or date style of the host's affects."""

import json
from datetime import UTC, datetime, timedelta
from typing import Any

import psycopg
from psycopg import postgres
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Loader
from psycopg.pq import Format
from psycopg.rows import tuple_row
from psycopg.types.array import register_all_arrays
from psycopg.types.json import set_json_dumps, set_json_loads

_EPOCH = datetime(2000, 1, 1, tzinfo=UTC)  # PostgreSQL's


class _UtcLoader(Loader):
    format = Format.BINARY

    def load(self, data: Buffer) -> datetime:
        return _EPOCH + timedelta(microseconds=int.from_bytes(data, signed=True))


def _default_adapters() -> AdaptersMap:
    """Made afresh, since a host may have changed psycopg's global ones."""
    adapters = AdaptersMap(types=postgres.types)
    postgres.register_default_adapters(adapters)
    register_all_arrays(adapters)
    set_json_dumps(json.dumps, adapters)
    set_json_loads(json.loads, adapters)
    adapters.register_loader("timestamptz", _UtcLoader)
    return adapters


_ADAPTERS = _default_adapters()


class Cursor(psycopg.Cursor[Any]):
    @property
    def adapters(self) -> AdaptersMap:
        return _ADAPTERS


class RawCursor(Cursor, psycopg.RawCursor[Any]):
    """Takes PostgreSQL's own `$1` placeholders."""


def binary_cursor(raw: psycopg.Connection[Any]) -> Cursor:
    """For a connection whose settings are not ours. They shape only results sent as text."""
    cursor = Cursor(raw, row_factory=tuple_row)
    cursor.format = Format.BINARY
    return cursor
