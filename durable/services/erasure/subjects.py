"""What an erasure was asked for."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.errors import InvalidValue
from durable.sql.expressions import Column, Row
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


class Owner:
    """What marks a subject's work, to tell from it what that work started for someone else."""

    def __init__(self, subject: Subject) -> None:
        self._is_given = subject.meta is not None
        self._meta = dict(subject.meta or {})
        self._entities = {subject.entity} if subject.entity else set()

    def learn(self, root: Row) -> None:
        """An execution or an entity is known by the marks of the executions that it names."""
        if self._is_given:
            return
        for key, value in (root.meta or {}).items():
            if value is not None and value not in (known := self._meta.setdefault(key, [])):
                known += _spellings(value)
        if root.entity:
            self._entities.add((root.entity, root.entity_id))

    def is_anothers_meta(self, meta: dict[str, Any] | None) -> bool:
        return any(
            value is not None and value not in self._meta.get(key, [value])
            for key, value in (meta or {}).items()
        )

    def is_anothers(self, execution: Row) -> bool:
        if self.is_anothers_meta(execution.meta):
            return True
        called = execution.entity, execution.entity_id
        if self._is_given or not execution.entity or called in self._entities:
            return False
        is_a_peer = any(name == execution.entity for name, _ in self._entities)
        return is_a_peer or not (execution.meta or {}).keys() <= self._meta.keys()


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
