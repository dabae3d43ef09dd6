"""The schemas that an app lives in. Each is a cell."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from durable.errors import ConfigurationError
from durable.models import SCHEMA

GivenSchemas = Iterable[str] | str | Callable[[], Iterable[str]] | None

log = logging.getLogger("durable")


def schema_name(schema: str) -> str:
    if not isinstance(schema, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,54}", schema):
        raise ConfigurationError(
            f"schema={schema!r} must be up to 55 letters, digits, underscores and hyphens, all "
            "ASCII, and begin with a letter or an underscore"
        )
    if schema.startswith("pg_"):
        raise ConfigurationError(f'schema={schema!r} begins with "pg_", which PostgreSQL reserves')
    return schema


def _split(given: Iterable[str] | str) -> list[str]:
    if not isinstance(given, Iterable):
        raise ConfigurationError(
            f"schemas takes a list of names, or a function that gives one, not {given!r}"
        )
    return [part.strip() for part in given.split(",")] if isinstance(given, str) else list(given)


class Schemas:
    """`implied` is where a call goes if it names no cell. Among several there may be none."""

    def __init__(self, default: str | None = None, listed: GivenSchemas = None) -> None:
        if default is None and listed is None:
            default = SCHEMA
        self.default = None if default is None else schema_name(default)
        self.implied = self.default
        self.may_change = callable(listed)
        self._listed = listed if callable(listed) else list(map(schema_name, _split(listed or ())))
        self._reported: set[str] = set()
        if not (self.default or self._listed):
            raise ConfigurationError("schemas is empty: name a schema, or leave it out")

    def names(self) -> list[str]:
        listed = self._usable(self._listed()) if callable(self._listed) else self._listed
        return list(dict.fromkeys([self.default, *listed] if self.default else listed))

    def _usable(self, given: Iterable[str] | str) -> list[str]:
        """A function lists tenants' names. One that no cell can have must not stop the others."""
        usable, errors = [], []
        for each in _split(given):
            try:
                usable.append(schema_name(each))
            except ConfigurationError as error:
                errors.append(error)
        if errors and not (usable or self.default):
            raise errors[0]
        for why in sorted(set(map(str, errors)) - self._reported):
            self._reported.add(why)
            log.error("a listed cell is left out: %s", why)
        return usable

    @contextmanager
    def unimplied(self) -> Iterator[None]:
        self.implied = None
        try:
            yield
        finally:
            self.implied = self.default

    @property
    def only(self) -> str | None:
        """The one schema, if there can never be another."""
        return None if self.may_change or len(names := self.names()) > 1 else names[0]
