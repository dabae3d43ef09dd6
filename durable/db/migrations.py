"""Running our Alembic revisions on any connection, even inside a host's own migration."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext, MigrationStep
from alembic.script import ScriptDirectory
from psycopg.errors import Diagnostic, InsufficientPrivilege, LockNotAvailable

from durable.db.schemas import schema_name
from durable.errors import SchemaError
from durable.models import SCHEMA
from durable.models.settings import VERSION_TABLE
from durable.sql.contention import local_settings
from durable.sql.transaction import require_utf8

# Everything queues behind a migration that waits for a lock, so it gives up soon.
LOCK_TIMEOUT = "5s"
TURN_TIMEOUT = "10min"  # only other migrations queue behind this wait


def scripts() -> ScriptDirectory:
    package = Path(__file__).resolve().parent.parent
    in_wheel = package / "_migrations"
    return ScriptDirectory(in_wheel if in_wheel.is_dir() else package.parent / "alembic")


def prepare(conn: sa.Connection, schema: str) -> None:
    """Take our turn among those migrating, and make sure that the schema exists."""
    turn = sa.func.hashtextextended(f"durable migrations {schema_name(schema)}", 0)
    with _waiting_at_most(conn, TURN_TIMEOUT, "another migration to end"):
        conn.execute(sa.select(sa.func.pg_advisory_xact_lock(turn)))
    # IF NOT EXISTS would need CREATE on the database even when the schema is there.
    if not sa.inspect(conn).has_schema(schema):
        with _waiting_at_most(conn, LOCK_TIMEOUT, "a transaction that is creating the schema"):
            conn.execute(sa.schema.CreateSchema(schema))


def upgrade(conn: sa.Connection, revision: str = "head", *, schema: str = SCHEMA) -> list[str]:
    """Bring our schema up to `revision`, in the caller's transaction. Returns those applied."""
    known = _revisions()
    target = known[-1] if revision == "head" else _one_of(known, revision)

    def plan(reached: str) -> list[str]:
        require_utf8(conn)
        # Revisions are numbered, so a schema newer than this release needs no step.
        return [each for each in known if reached < each <= target]

    return _migrate(conn, schema, plan, MigrationStep.upgrade_from_script)


def downgrade(conn: sa.Connection, revision: str, *, schema: str = SCHEMA) -> list[str]:
    """Take our schema back to `revision`, or to "base" for no tables. Returns those undone."""
    known = _revisions()
    target = "" if revision == "base" else _one_of(known, revision)

    def plan(reached: str) -> list[str]:
        if reached > known[-1]:
            raise SchemaError(
                f"the schema is at revision {reached}, which this release cannot undo: "
                "downgrade with the release that applied it"
            )
        return [each for each in reversed(known) if target < each <= reached]

    return _migrate(conn, schema, plan, MigrationStep.downgrade_from_script)


def migrated_schemas(conn: sa.Connection) -> list[str]:
    """Those that have our version table."""
    tables = sa.table("pg_tables", sa.column("schemaname"), sa.column("tablename")).c
    return sorted(
        conn.scalars(sa.select(tables.schemaname).where(tables.tablename == VERSION_TABLE))
    )


def _revisions() -> list[str]:
    return sorted(script.revision for script in scripts().walk_revisions())


def _one_of(known: list[str], revision: str) -> str:
    if revision not in known:
        raise SchemaError(f"there is no revision {revision!r}: this release has {', '.join(known)}")
    return revision


def _migrate(
    conn: sa.Connection, schema: str, plan: Callable[[str], list[str]], step: Callable[..., Any]
) -> list[str]:
    if conn.dialect.name != "postgresql":
        raise SchemaError(f"durable needs PostgreSQL, and this database is {conn.dialect.name}")
    if getattr(conn.connection.dbapi_connection, "autocommit", False):
        raise SchemaError(
            "durable's revisions must run in a transaction, and this connection autocommits: "
            "move the call out of autocommit_block(), or leave out isolation_level=AUTOCOMMIT"
        )
    directory = scripts()
    planned: list[str] = []

    def steps(current: Sequence[str], _: MigrationContext) -> list[Any]:
        planned.extend(plan(max(current, default="")))
        return [step(directory.revision_map, directory.get_revision(each)) for each in planned]

    try:
        prepare(conn, schema)
        options = {"fn": steps, "version_table": VERSION_TABLE, "version_table_schema": schema}
        context = MigrationContext.configure(conn, opts=options)
        with _waiting_at_most(conn, LOCK_TIMEOUT, "a table that a long transaction holds"):
            # Not through alembic.command, which would clear the `op` of a host's migration.
            context.run_migrations(op=Operations(context), schema=schema)
    except sa.exc.DBAPIError as error:
        if (report := _report(error)).sqlstate == InsufficientPrivilege.sqlstate:
            raise SchemaError(
                f"{report.message_primary}: migrate as the role that owns the schema. If there "
                f'is none yet, have an administrator run CREATE SCHEMA "{schema}" '
                "AUTHORIZATION <this role>"
            ) from None
        raise
    return planned


@contextmanager
def _waiting_at_most(conn: sa.Connection, timeout: str, what: str) -> Iterator[None]:
    try:
        with local_settings(conn, {"lock_timeout": timeout}):
            yield
    except sa.exc.DBAPIError as error:
        if _report(error).sqlstate == LockNotAvailable.sqlstate:
            raise SchemaError(
                f"the migration waited {timeout} for {what}, and changed nothing: "
                "end that transaction and migrate again"
            ) from None
        raise


def _report(error: sa.exc.DBAPIError) -> Diagnostic:
    """A host may migrate on psycopg2, whose errors are other classes with the same `diag`."""
    return getattr(error.orig, "diag", Diagnostic(None))
