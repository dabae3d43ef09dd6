"""A prebuilt Core statement, compiled once to run straight on the driver."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from durable.db.liveness import Raw
from durable.models import SCHEMA
from durable.sql.cursors import RawCursor

_DIALECT = PGDialect_psycopg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]


class Rows(list[Any]):
    def all(self) -> "Rows":
        return self


class Compiled:
    """It skips SQLAlchemy's type conversions, so it suits only what psycopg adapts by itself."""

    def __init__(self, statement: sa.ClauseElement, schema: str) -> None:
        compiled: Any = statement.compile(
            dialect=_DIALECT, schema_translate_map={SCHEMA: schema}, render_schema_translate=True
        )
        self._text = compiled.string.encode()
        self._defaults = [(name, compiled.binds[name].value) for name in compiled.positiontup]

    def run(self, raw: Raw, parameters: Mapping[str, Any]) -> Rows:
        values = [parameters.get(name, default) for name, default in self._defaults]
        cursor = RawCursor(raw).execute(self._text, values)
        return Rows(() if cursor.rownumber is None else cursor.fetchall())


compiled = cache(Compiled)
