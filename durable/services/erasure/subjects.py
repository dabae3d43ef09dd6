"""What an erasure was asked for."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.errors import InvalidValue
from durable.sql.expressions import Column
from durable.sql.tables import executions
from durable.values import names

_e = executions.c


class Subject(NamedTuple):
    """One of its fields is set."""

    meta: dict[str, list[Any]] | None = None  # the values that each key may have
    execution: UUID | None = None
    entity: tuple[str, str] | None = None

    @property
    def is_root(self) -> Column:
        """True of the executions that it names outright."""
        if self.entity:
            return (_e.entity == self.entity[0]) & (_e.entity_id == self.entity[1])
        return self.has_its_meta(_e.meta) if self.meta else _e.id == self.execution

    def has_its_meta(self, meta: Column) -> Column:
        def has(key: str, value: Any) -> Column:
            # Containment uses the index, but by itself an empty list would match every list.
            return meta.contains({key: value}) & (meta[key] == sa.literal(value, meta.type))

        if not self.meta:
            return sa.false()
        return sa.and_(*(sa.or_(*(has(k, v) for v in values)) for k, values in self.meta.items()))


def with_meta(meta: Mapping[str, Any]) -> Subject:
    if not (fields := names.meta(meta)):
        raise InvalidValue('an empty meta would match everything: give a field, like {"user": 7}')
    for key, value in fields.items():
        if value is None or (isinstance(value, str) and not value.strip()):
            raise InvalidValue(f'meta["{key}"] is {value!r}, which names nobody: give an id')
    return Subject(meta={key: _spellings(value) for key, value in fields.items()})


def _spellings(value: Any) -> list[Any]:
    """An id is 7 in one caller and "7" in the next, and missing one would go unnoticed."""
    if isinstance(value, int):
        return [value, json.dumps(value)]
    with suppress(ValueError, TypeError, RecursionError):
        typed = json.loads(value)
        if isinstance(typed, int | float) and json.dumps(typed, allow_nan=False) == value:
            return [value, typed]
    with suppress(ValueError, AttributeError):
        if str(UUID(value)) == value.lower():
            return [value, value.lower()]
    return [value]
