"""Compiling each of our Core statements once in a process."""

from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import sqlalchemy as sa
from psycopg.rows import tuple_row
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from durable.db.liveness import Raw
from durable.models import SCHEMA
from durable.sql.cursors import RawCursor

_ANY_SCHEMA = "durable_any_schema"
_MOST_STATEMENTS = 1500
_DIALECT = PGDialect_psycopg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]


class _StatementCache(dict[Any, Any]):
    """For all of our engines, whose dialects are alike. Compiling is most of a worker's start."""

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(_without_dialect(key), default)

    def __setitem__(self, key: Any, value: Any) -> None:
        if len(self) >= _MOST_STATEMENTS:
            self.clear()
        super().__setitem__(_without_dialect(key), value)


def _without_dialect(key: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([part for part in key if not isinstance(part, sa.Dialect)])


STATEMENT_CACHE = _StatementCache()


class Rows(list[Any]):
    def all(self) -> "Rows":
        return self


class Compiled:
    """A statement that runs straight on the driver, so it suits only what psycopg adapts itself."""

    def __init__(self, statement: sa.ClauseElement, schema: str) -> None:
        compiled = _for_any_schema(statement)
        self._text = compiled.string.replace(_ANY_SCHEMA, f'"{schema}"').encode()
        self._defaults = [(name, compiled.binds[name].value) for name in compiled.positiontup]

    def run(self, raw: Raw, parameters: Mapping[str, Any], *, binary: bool = False) -> Rows:
        values = [parameters.get(name, default) for name, default in self._defaults]
        cursor = RawCursor(raw, row_factory=tuple_row).execute(self._text, values, binary=binary)
        return Rows(() if cursor.rownumber is None else cursor.fetchall())


@cache
def _for_any_schema(statement: sa.ClauseElement) -> Any:
    return statement.compile(
        dialect=_DIALECT, schema_translate_map={SCHEMA: _ANY_SCHEMA}, render_schema_translate=True
    )


compiled = lru_cache(2000)(Compiled)  # a process may use thousands of schemas


class OnDriver:
    """Runs statements in the open transaction of a connection whose settings are not ours."""

    def __init__(self, raw: Raw, schema: str) -> None:
        self._raw, self._schema = raw, schema

    def execute(self, statement: Any, parameters: Mapping[str, Any], /) -> Rows:
        return compiled(statement, self._schema).run(self._raw, parameters, binary=True)
