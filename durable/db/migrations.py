"""Running our Alembic revisions on any connection, even inside a host's own migration."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext, MigrationStep
from alembic.script import ScriptDirectory
from psycopg import errors

from durable.db.pool import timeout_setting
from durable.db.schemas import schema_name
from durable.errors import DurableError, SchemaError
from durable.models import SCHEMA
from durable.models.settings import VERSION_TABLE
from durable.sql.contention import local_settings, pauses
from durable.sql.fitness import read_only, require_utf8
from durable.values.durations import duration

# Everything queues behind a migration that waits for a lock, so it gives up soon.
LOCK_TIMEOUT = "5s"
TURN_TIMEOUT = "10min"  # only other migrations queue behind this wait
KEEPS_TRYING_FOR = "1min"  # in a transaction of our own, which holds nothing between its tries
_FIRST_WAIT, _LONGEST_WAIT = 0.2, 1.5  # seconds that one try waits for a busy table

_CONTENDED = (errors.LockNotAvailable.sqlstate, errors.DeadlockDetected.sqlstate)
_NAME_IS_TAKEN = tuple(
    each.sqlstate
    for each in (errors.DuplicateTable, errors.DuplicateObject, errors.DuplicateFunction)
)
_DEADLOCK_TIMEOUT = sa.select(
    sa.extract("epoch", sa.cast(sa.func.current_setting("deadlock_timeout"), sa.Interval))
)


def scripts() -> ScriptDirectory:
    package = Path(__file__).resolve().parent.parent
    in_wheel = package / "_migrations"
    return ScriptDirectory(in_wheel if in_wheel.is_dir() else package.parent / "alembic")


def prepare(conn: sa.Connection, schema: str) -> None:
    """Wait for others that are migrating, and make sure that the schema exists."""
    lock = sa.func.hashtextextended(f"durable migrations {schema_name(schema)}", 0)
    with _waiting_at_most(conn, TURN_TIMEOUT, "another migration to end"):
        conn.execute(sa.select(sa.func.pg_advisory_xact_lock(lock)))
    # IF NOT EXISTS would need CREATE on the database even when the schema is there.
    if not sa.inspect(conn).has_schema(schema):
        with _waiting_at_most(conn, LOCK_TIMEOUT, "a transaction that is creating the schema"):
            conn.execute(sa.schema.CreateSchema(schema))


def upgrade(
    conn: sa.Connection, revision: str = "head", *, schema: str = SCHEMA, is_alone: bool = False
) -> list[str]:
    """Bring our schema up to `revision`, in the caller's transaction. Returns those applied.

    `is_alone` says that the transaction holds nothing else, so it may keep trying for longer.
    """
    known = _revisions()
    target = known[-1] if revision == "head" else _one_of(known, revision)

    def plan(reached: str) -> list[str]:
        require_utf8(conn)
        # Revisions are numbered, so a schema newer than this release needs no step.
        return [each for each in known if reached < each <= target]

    patience = KEEPS_TRYING_FOR if is_alone else LOCK_TIMEOUT
    return _migrate(conn, schema, plan, MigrationStep.upgrade_from_script, patience)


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

    return _migrate(conn, schema, plan, MigrationStep.downgrade_from_script, LOCK_TIMEOUT)


def upgrade_each(schemas: Iterable[str], upgrade_one: Callable[[str], list[str]]) -> list[str]:
    """One cell's trouble leaves no other behind. It is raised once they have all been tried."""
    applied: set[str] = set()
    failures: dict[str, Exception] = {}
    for schema in schemas:
        try:
            applied.update(upgrade_one(schema))
        except (SchemaError, sa.exc.DBAPIError) as error:
            failures[schema] = error
    if failures:
        first = next(iter(failures.values()))
        first.add_note(f"Not migrated: {', '.join(failures)}")
        raise first
    return sorted(applied)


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
    conn: sa.Connection,
    schema: str,
    plan: Callable[[str], list[str]],
    step: Callable[..., Any],
    patience: str,
) -> list[str]:
    if conn.dialect.name != "postgresql":
        raise SchemaError(f"durable needs PostgreSQL, and this database is {conn.dialect.name}")
    if getattr(conn.connection.dbapi_connection, "autocommit", False):
        raise SchemaError(
            "durable's revisions must run in a transaction, and this connection autocommits: "
            "move the call out of autocommit_block(), or leave out isolation_level=AUTOCOMMIT"
        )
    directory = scripts()

    def attempt(wait: float) -> list[str]:
        planned: list[str] = []

        def steps(current: Sequence[str], _: MigrationContext) -> list[Any]:
            planned.extend(plan(max(current, default="")))
            if current and planned:
                modules = (directory.get_revision(each).module for each in sorted(planned))
                _lock(conn, schema, [it for m in modules for it in getattr(m, "locks", ())], wait)
            return [step(directory.revision_map, directory.get_revision(each)) for each in planned]

        options = {"fn": steps, "version_table": VERSION_TABLE, "version_table_schema": schema}
        context = MigrationContext.configure(conn, opts=options)
        with conn.begin_nested(), local_settings(conn, {"lock_timeout": LOCK_TIMEOUT}):
            # Not through alembic.command, which would clear the `op` of a host's migration.
            context.run_migrations(op=Operations(context), schema=schema)
        return planned

    try:
        prepare(conn, schema)
        return _keep_trying(attempt, patience)
    except sa.exc.DBAPIError as error:
        if explained := _explain(_report(error), schema):
            raise explained from None
        raise


def _keep_trying(attempt: Callable[[float], list[str]], patience: str) -> list[str]:
    give_up = time.monotonic() + duration(patience, "patience").total_seconds()
    waits = pauses(_FIRST_WAIT, _LONGEST_WAIT)
    while True:
        try:
            return attempt(wait := min(next(waits), give_up - time.monotonic()))
        except sa.exc.DBAPIError as error:
            if _report(error).sqlstate not in _CONTENDED:
                raise
        # The application has been queueing behind this try, and needs time to catch up.
        if time.monotonic() + (pause := 2 * wait) >= give_up:
            raise _gave_up(patience, "a table that a long transaction holds")
        time.sleep(pause)


def _lock(conn: sa.Connection, schema: str, tables: Sequence[str], wait: float) -> None:
    """Take all that the revisions will alter, without making a deadlock's victim of a caller.

    PostgreSQL looks for a deadlock once a statement has waited for `deadlock_timeout`, and fails
    that statement. So we wait while holding a table only until anyone can have waited half as long.
    """
    existing = sa.inspect(conn).get_table_names(schema)
    names = [f'"{schema}".{table}' for table in dict.fromkeys(tables) if table in existing]
    if not names:
        return
    # This holds up no query. It makes autovacuum give way, which takes longer than we wait below.
    conn.exec_driver_sql(f"LOCK TABLE {', '.join(names)} IN SHARE UPDATE EXCLUSIVE MODE")
    is_safe_for = float(conn.execute(_DEADLOCK_TIMEOUT).scalar_one()) / 2
    safe_until = time.monotonic() + is_safe_for
    for name in names:
        with local_settings(conn, {"lock_timeout": timeout_setting(wait)}):
            conn.exec_driver_sql(f"LOCK TABLE {name}" + " NOWAIT" * (wait <= 0))
        wait = safe_until - time.monotonic()


def _explain(report: errors.Diagnostic, schema: str) -> DurableError | None:
    if report.sqlstate == errors.InsufficientPrivilege.sqlstate:
        return SchemaError(
            f"{report.message_primary}: migrate as the role that owns the schema. If there "
            f'is none yet, have an administrator run CREATE SCHEMA "{schema}" '
            "AUTHORIZATION <this role>"
        )
    if report.sqlstate in _NAME_IS_TAKEN:
        return SchemaError(
            f'{report.message_primary} in schema "{schema}", so nothing was changed: give durable '
            "a schema of its own, with schema= or --schema. If this is a copy of durable's tables, "
            f"copy their rows too, with that of {VERSION_TABLE}"
        )
    return read_only() if report.sqlstate == errors.ReadOnlySqlTransaction.sqlstate else None


def _gave_up(timeout: str, what: str) -> SchemaError:
    return SchemaError(
        f"the migration waited {timeout} for {what}, and changed nothing: "
        "end that transaction and migrate again"
    )


@contextmanager
def _waiting_at_most(conn: sa.Connection, timeout: str, what: str) -> Iterator[None]:
    try:
        with local_settings(conn, {"lock_timeout": timeout}):
            yield
    except sa.exc.DBAPIError as error:
        if _report(error).sqlstate == errors.LockNotAvailable.sqlstate:
            raise _gave_up(timeout, what) from None
        raise


def _report(error: sa.exc.DBAPIError) -> errors.Diagnostic:
    """A host may migrate on psycopg2, whose errors are other classes with the same `diag`."""
    return getattr(error.orig, "diag", errors.Diagnostic(None))
