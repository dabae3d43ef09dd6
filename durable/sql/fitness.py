"""Whether a schema suits this release, and whether this role may use it."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa
from psycopg.errors import InsufficientPrivilege, ReadOnlySqlTransaction
from sqlalchemy.dialects.postgresql import OID

from durable.errors import ConfigurationError, DatabaseUnavailable, SchemaError
from durable.models import SCHEMA, Base
from durable.models.settings import REVISION, VERSION_TABLE
from durable.sql.expressions import Column, among_names, at_the_cell, inline, parameter
from durable.sql.tables import settings

SUITS_WORKERS = at_the_cell(settings.c.oldest_supported) <= inline(REVISION)

_versions = sa.Table(
    VERSION_TABLE,
    sa.MetaData(),
    sa.Column("version_num", sa.Text),
    sa.Column("oldest_caller", sa.Text),  # as `oldest_supported` is for workers
    sa.Column("filling", sa.Text),  # set while `version_num` has rows left to fill
    schema=SCHEMA,
).c
_ONLY_READ = [VERSION_TABLE, settings.name]
_WRITTEN = [table.name for table in Base.metadata.tables.values() if table is not settings]
_WRITES = ("INSERT", "UPDATE", "DELETE")

# From the catalogue, as naming a table in a schema that is closed to this role is an error.
_tables = sa.table("pg_class", *map(sa.column, ("oid", "relname", "relnamespace"))).c
_schema = sa.cast(sa.func.to_regnamespace(sa.func.quote_ident(parameter("schema"))), OID)


def _may(*privileges: str) -> Column:
    each = (sa.func.has_table_privilege(_tables.oid, inline(it)) for it in privileges)
    return sa.and_(sa.func.has_schema_privilege(_tables.relnamespace, inline("USAGE")), *each)


_GRANTS = sa.select(_tables.relname, _may("SELECT").label("reads"), _may(*_WRITES).label("writes"))
_GRANTS = _GRANTS.where(_tables.relnamespace == _schema, among_names(_tables.relname, "tables"))


def require_utf8(conn: sa.Connection) -> None:
    encoding = conn.scalar(sa.select(sa.func.current_setting(inline("server_encoding"))))
    if encoding != "UTF8":
        raise ConfigurationError(
            f"the database's encoding is {encoding}, and durable needs UTF8 to store any text: "
            "use a database made with CREATE DATABASE ... ENCODING 'UTF8' TEMPLATE template0"
        )


def check_schema(conn: sa.Connection, schema: str) -> None:
    """Refuse a schema that this release cannot call, without aborting the transaction."""
    require_utf8(conn)
    command = "durable migrate" + (f" --schema {schema}" if schema != SCHEMA else "")
    found = conn.execute(_GRANTS, {"p_schema": schema, "p_tables": _ONLY_READ}).all()
    is_installed = VERSION_TABLE in (table.relname for table in found)
    if is_installed and not all(table.reads for table in found):
        raise _lacks_grants(conn, schema, "read durable's tables")
    revision = conn.scalar(sa.select(_versions.version_num)) if is_installed else None
    if revision is None:
        raise SchemaError(
            f'the database has no durable tables in schema "{schema}": '
            f"run `{command}`, or call app.migrate()"
        )
    if revision < REVISION:
        raise SchemaError(
            f"the database's schema is at revision {revision}, and this release needs "
            f"{REVISION}: run `{command}`, or call app.migrate()"
        )
    oldest, filling = conn.execute(sa.select(_versions.oldest_caller, _versions.filling)).one()
    if filling and revision == REVISION:
        raise SchemaError(
            f"the migration to revision {revision} has not finished: wait for it, or if it was "
            f"interrupted, run `{command}` again"
        )
    if oldest > REVISION:
        raise SchemaError(
            f"the database's schema is at revision {revision}, which no longer suits a release "
            f"built for {REVISION}: deploy the release that migrated it, or a later one"
        )


def check_worker_revision(conn: sa.Connection) -> None:
    if not conn.scalar(sa.select(SUITS_WORKERS)):
        raise SchemaError(
            f"the database's schema no longer suits the workers of a release built for revision "
            f"{REVISION}: deploy the release that migrated it, or a later one"
        )


def check_worker_grants(conn: sa.Connection, schema: str) -> None:
    """A worker that lacked one would find out in the middle of some execution's work."""
    found = conn.execute(_GRANTS, {"p_schema": schema, "p_tables": _WRITTEN})
    if lacking := [table.relname for table in found if not (table.reads and table.writes)]:
        raise _lacks_grants(conn, schema, f'read and write the table "{min(lacking)}"')


def _lacks_grants(conn: sa.Connection, schema: str, what: str) -> SchemaError:
    role = conn.scalar(sa.select(sa.func.quote_ident(sa.func.current_user())))
    return SchemaError(f"role {role} may not {what}: {_grants(schema, role)}")


def _grants(schema: str, role: str) -> str:
    return (
        f'have the owner run GRANT USAGE ON SCHEMA "{schema}" TO {role}; GRANT SELECT, '
        f'{", ".join(_WRITES)} ON ALL TABLES IN SCHEMA "{schema}" TO {role}'
    )


@contextmanager
def explaining_refusals(schema: str) -> Iterator[None]:
    """A role or a session that may only read passes `check_schema`, and is refused at a write."""
    try:
        yield
    except sa.exc.DBAPIError as error:
        if isinstance(error.orig, InsufficientPrivilege):
            said = error.orig.diag.message_primary
            raise SchemaError(f"{said}: {_grants(schema, '<this role>')}") from error
        if isinstance(error.orig, ReadOnlySqlTransaction):
            raise read_only() from error
        raise


def read_only() -> DatabaseUnavailable:
    """Not a mistake of configuration, since a failover also looks like this for a while."""
    return DatabaseUnavailable(
        "durable cannot write in a read-only session: connect to the primary, and do not set "
        "READ ONLY or default_transaction_read_only"
    )
