"""Our schema in a host's own Alembic history. Importing this hides it from autogenerate."""

from collections.abc import Callable, Mapping
from typing import Any

import sqlalchemy as sa
from alembic import context, op
from alembic.autogenerate.api import AutogenContext
from alembic.util import CommandError

from durable.db import migrations
from durable.db.schemas import GivenSchemas, Schemas
from durable.models import SCHEMA, Base
from durable.models.settings import VERSION_TABLE

__all__ = ["downgrade", "include_name", "name_filter", "upgrade"]

NameFilter = Callable[[str | None, str, Mapping[Any, str | None]], bool]

_TABLES = {VERSION_TABLE, *(table.name for table in Base.metadata.tables.values())}


def upgrade(revision: str, *, schema: str | None = None, schemas: GivenSchemas = None) -> None:
    """In a host's revision: bring our schema up to `revision`, in the host's transaction.

    `schema` and `schemas` are as for `Durable`.
    """
    for each in Schemas(schema, schemas).names():
        migrations.upgrade(_hosts_connection(), revision, schema=each)


def downgrade(revision: str, *, schema: str | None = None, schemas: GivenSchemas = None) -> None:
    """In a host's revision: take our schema back to `revision`, or to "base" for no tables."""
    for each in Schemas(schema, schemas).names():
        migrations.downgrade(_hosts_connection(), revision, schema=each)


def name_filter(schema: str, *more: str) -> NameFilter:
    """An `include_name` for env.py that keeps autogenerate off our tables in these schemas."""
    ours = Schemas(schema, more).names()

    def include(name: str | None, kind: str, parents: Mapping[Any, str | None]) -> bool:
        if kind != "table" or name not in _TABLES:
            return True
        # Alembic leaves the default schema unnamed. It is ours for a role named like ours.
        return (
            parents["schema_name"] or context.get_bind().dialect.default_schema_name
        ) not in ours

    return include


include_name = name_filter(SCHEMA)


_run_hosts_filters = AutogenContext.run_name_filters


def _run_name_filters(
    self: AutogenContext, name: str | None, type_: Any, parent_names: Any
) -> bool:
    """Hides our tables, in any schema that has our version table, unless the host declares them."""
    if type_ == "table" and name in _TABLES:
        schema = parent_names["schema_name"]
        is_declared = (f"{schema}.{name}" if schema else name) in self.table_key_to_table
        if not is_declared and self.inspector.has_table(VERSION_TABLE, schema):
            return False
    return _run_hosts_filters(self, name, type_, parent_names)


# Alembic takes filters only from env.py. Its comparators run after it has logged each "removal".
AutogenContext.run_name_filters = _run_name_filters  # type: ignore[method-assign]


def _hosts_connection() -> sa.Connection:
    if op.get_context().as_sql:
        raise CommandError(
            "durable's revisions look at the database, so --sql cannot write them out: "
            "run this revision online"
        )
    return op.get_bind()
