"""Running our Alembic revisions on any connection, even inside a host's own migration."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext, MigrationStep
from alembic.script import ScriptDirectory
from psycopg import errors

from durable.db import fills, indexes
from durable.db.database import Database
from durable.db.pool import Pool, Timeouts
from durable.db.schemas import schema_name
from durable.db.tries import Tries, gave_up
from durable.errors import DurableError, SchemaError
from durable.models import SCHEMA
from durable.models.settings import VERSION_TABLE
from durable.sql.contention import local_settings
from durable.sql.fitness import read_only, require_utf8

log = logging.getLogger("durable")
T = TypeVar("T")
Report = Callable[[str], object]

# Everything queues behind a migration that waits for a lock, so it gives up soon.
LOCK_TIMEOUT = "5s"
TURN_TIMEOUT = "10min"  # only other migrations queue behind this wait
KEEPS_TRYING_FOR = "1min"  # in a transaction of our own, which holds nothing between its tries

_NAME_IS_TAKEN = tuple(
    each.sqlstate
    for each in (errors.DuplicateTable, errors.DuplicateObject, errors.DuplicateFunction)
)


class _Stage(NamedTuple):
    """What one transaction has done, and what it has left for others."""

    applied: Sequence[str] = ()
    is_last: bool = True
    place: fills.Place | None = None
    unbuilt: Sequence[indexes.Index] = ()


@cache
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


def upgrade(conn: sa.Connection, revision: str = "head", *, schema: str = SCHEMA) -> list[str]:
    """Bring our schema up to `revision`, in the caller's transaction. Returns those applied."""
    known = _revisions()
    target = known[-1] if revision == "head" else _one_of(known, revision)
    whole = partial(_advance, target=target, is_alone=False)
    return list(_migrate(conn, schema, whole, LOCK_TIMEOUT).applied)


def upgrade_alone(
    database: Database,
    report: Report | None = None,
    begin: Callable[[], AbstractContextManager[sa.Connection]] | None = None,
) -> list[str]:
    """Bring it up to date in transactions that hold nothing else: one, unless a table is large."""
    schema, report = database.schema, report or log.info
    pool = database.new_pool(size=indexes.CONNECTIONS, timeouts=Timeouts.for_migrations())
    report_place = _fill_reporter(pool, schema, report)
    some = partial(_advance, target=_revisions()[-1], is_alone=True)
    applied: list[str] = []
    stage = _Stage(is_last=False)
    with closing(pool), _explained(schema):
        while not stage.is_last:
            with (begin or pool.transaction)() as conn:
                stage = _migrate(conn, schema, some, KEEPS_TRYING_FOR, report)
            applied += stage.applied
            if stage.place:
                report_place(stage.place)
        for index in stage.unbuilt:
            indexes.build_concurrently(pool, index, report)
    return applied


def downgrade(conn: sa.Connection, revision: str, *, schema: str = SCHEMA) -> list[str]:
    """Take our schema back to `revision`, or to "base" for no tables. Returns those undone."""
    known = _revisions()
    target = "" if revision == "base" else _one_of(known, revision)

    def attempt(tries: Tries) -> list[str]:
        if (reached := _reached(conn, schema)) > known[-1]:
            raise SchemaError(
                f"the schema is at revision {reached}, which this release cannot undo: "
                "downgrade with the release that applied it"
            )
        planned = [each for each in known if target < each <= reached]
        run = _runner(tries, MigrationStep.downgrade_from_script)
        tries.lock(_locks_of(planned))
        for each in reversed(planned):
            if _declared(each, "fills"):
                fills.store_place(conn, schema, None)
            run(each)
        return planned[::-1]

    return _migrate(conn, schema, attempt, LOCK_TIMEOUT)


def complete(conn: sa.Connection, schema: str, *, is_just_applied: bool) -> None:
    """For Alembic's own commands, which know nothing of a revision's fills and indexes."""
    if (reached := _reached(conn, schema)) in _revisions():
        if is_just_applied:
            _fill(Tries(conn, schema, LOCK_TIMEOUT), reached, None, is_alone=False)
        upgrade(conn, reached, schema=schema)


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


def _declared(revision: str, what: str) -> Any:
    """A revision's `locks`, `fills`, `indexes` or `replaces`."""
    return getattr(scripts().get_revision(revision).module, what, {})


def _locks_of(revisions: Iterable[str]) -> list[str]:
    return [table for each in revisions for table in _declared(each, "locks")]


def _indexes_of(revisions: Iterable[str], schema: str) -> Iterator[indexes.Index]:
    for each in revisions:
        for name, definition in _declared(each, "indexes").items():
            yield indexes.Index(schema, name, definition, _declared(each, "replaces").get(name))


def _reached(conn: sa.Connection, schema: str) -> str:
    if not sa.inspect(conn).has_table(VERSION_TABLE, schema):
        return ""
    versions = sa.table(VERSION_TABLE, sa.column("version_num"), schema=schema)
    return conn.scalar(sa.select(versions)) or ""


def _advance(tries: Tries, *, target: str, is_alone: bool) -> _Stage:
    """If the transaction `is_alone`, it stops short of whatever takes long on a large table."""
    conn, schema = tries.conn, tries.schema
    require_utf8(conn)
    reached, applied = _reached(conn, schema), []
    if reached > target:  # revisions are numbered, so a schema newer than this release needs none
        return _Stage()
    if reached and _declared(reached, "fills") and (start := fills.stored_place(conn, schema)):
        place = _fill(tries, reached, start, is_alone=is_alone)
        applied = [] if place else [reached]
        if is_alone:
            return _Stage(applied, is_last=False, place=place)

    wanted = [each for each in _revisions() if each <= target]
    planned = [each for each in wanted if each > reached]
    lacking = indexes.lacking(conn, schema, _indexes_of(wanted, schema))
    unbuilt = [it for it in lacking if is_alone and fills.is_large(conn, schema, it.table)]
    built_here = [it for it in lacking if it not in unbuilt]
    run = _runner(tries, MigrationStep.upgrade_from_script)
    if reached:
        tries.lock([*_locks_of(planned), *(it.table for it in built_here)])
    for each in planned:
        run(each)
        if place := _fill(tries, each, None, is_alone=is_alone):
            return _Stage(applied, is_last=False, place=place)
        applied.append(each)
    for index in built_here:
        indexes.build(conn, index)
    return _Stage(applied, unbuilt=unbuilt)


def _runner(tries: Tries, step: Callable[..., MigrationStep]) -> Callable[[str], None]:
    """Runs one revision at a time. They share a context, as Alembic logs each that is made."""
    steps: list[MigrationStep] = []
    table = {"version_table": VERSION_TABLE, "version_table_schema": tries.schema}
    context = MigrationContext.configure(tries.conn, opts={"fn": lambda *_: steps, **table})

    def run(revision: str) -> None:
        steps[:] = [step(scripts().revision_map, scripts().get_revision(revision))]
        # One that lists no locks has to wait for its tables as it comes to them.
        with tries.giving_way() if _declared(revision, "locks") else nullcontext():
            # Not through alembic.command, which would clear the `op` of a host's migration.
            context.run_migrations(op=Operations(context), schema=tries.schema)

    return run


def _fill(
    tries: Tries, revision: str, start: fills.Place | None, *, is_alone: bool
) -> fills.Place | None:
    """Returns the place to go on from, unless it has reached the end."""
    if not (statements := _declared(revision, "fills")):
        return None
    conn, schema = tries.conn, tries.schema
    batches = fills.batches(conn, schema, statements, start or fills.Place(next(iter(statements))))
    with tries.giving_way():
        place = next((each for each in batches if is_alone), None)
    fills.store_place(conn, schema, place)
    return place


def _fill_reporter(pool: Pool, schema: str, report: Report) -> Callable[[fills.Place], None]:
    due: dict[str, float] = {}

    @cache
    def total(table: str) -> int:
        with pool.statement() as conn:
            return fills.count_rows(conn, schema, table)

    def report_place(place: fills.Place) -> None:
        if time.monotonic() >= due.get(place.table, 0):
            report(f"Going through {place.table}: {place.rows:,} of {total(place.table):,} rows")
            due[place.table] = time.monotonic() + indexes.REPORT_EVERY

    return report_place


def _migrate(
    conn: sa.Connection,
    schema: str,
    attempt: Callable[[Tries], T],
    patience: str,
    report: Report = log.info,
) -> T:
    """Wait for other migrations, and then call `attempt` until it gets its locks."""
    if conn.dialect.name != "postgresql":
        raise SchemaError(f"durable needs PostgreSQL, and this database is {conn.dialect.name}")
    if getattr(conn.connection.dbapi_connection, "autocommit", False):
        raise SchemaError(
            "durable's revisions must run in a transaction, and this connection autocommits: "
            "move the call out of autocommit_block(), or leave out isolation_level=AUTOCOMMIT"
        )
    tries = Tries(conn, schema, patience)

    def bounded() -> T:
        with local_settings(conn, {"lock_timeout": LOCK_TIMEOUT}):
            return attempt(tries)

    with _explained(schema):
        prepare(conn, schema)
        return tries.repeat(bounded, report)


@contextmanager
def _explained(schema: str) -> Iterator[None]:
    try:
        yield
    except sa.exc.DBAPIError as error:
        if explained := _explain(_diagnostic(error), schema):
            raise explained from None
        raise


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


@contextmanager
def _waiting_at_most(conn: sa.Connection, timeout: str, what: str) -> Iterator[None]:
    try:
        with local_settings(conn, {"lock_timeout": timeout}):
            yield
    except sa.exc.DBAPIError as error:
        if _diagnostic(error).sqlstate == errors.LockNotAvailable.sqlstate:
            raise gave_up(timeout, what) from None
        raise


def _diagnostic(error: sa.exc.DBAPIError) -> errors.Diagnostic:
    """A host may migrate on psycopg2, whose errors are other classes with the same `diag`."""
    return getattr(error.orig, "diag", errors.Diagnostic(None))
