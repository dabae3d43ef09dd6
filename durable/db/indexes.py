"""A revision's `indexes`. The catalogue says which are still to be built, so nothing else must."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import sqlalchemy as sa

from durable.db.pool import Pool
from durable.sql.contention import is_contended, pauses

CONNECTIONS = 3  # one builds, one keeps other builders out, and one watches
REPORT_EVERY = 2.0  # seconds

_PRESENT = sa.text("""
    SELECT relname, indisvalid FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
    WHERE relnamespace = to_regnamespace(quote_ident(:schema))
""")
_UNDER_WAY = sa.text("""
    SELECT phase, current_locker_pid AS awaited,
        coalesce(100 * tuples_done / nullif(tuples_total, 0),
            100 * blocks_done / nullif(blocks_total, 0)) AS percent
    FROM pg_stat_progress_create_index
    WHERE datname = current_database() AND relid = to_regclass(:table)
""")


class Index(NamedTuple):
    schema: str
    name: str
    definition: str  # what follows ON, without the schema
    replaces: str | None = None  # the index that is dropped once this one is there

    @property
    def table(self) -> str:
        return self.definition.split()[0]


def lacking(conn: sa.Connection, schema: str, wanted: Iterable[Index]) -> list[Index]:
    """Those that are missing, or whose build has been interrupted."""
    is_valid = {it.relname: it.indisvalid for it in conn.execute(_PRESENT, {"schema": schema})}
    return [it for it in wanted if not is_valid.get(it.name) or it.replaces in is_valid]


def build(conn: sa.Connection, index: Index, how: str = "") -> None:
    schema, name, definition, replaces = index
    if lacking(conn, schema, [index._replace(replaces=None)]):
        conn.execute(sa.text(f'DROP INDEX {how} IF EXISTS "{schema}".{name}'))
        conn.execute(sa.text(f'CREATE INDEX {how} {name} ON "{schema}".{definition}'))
    if replaces:
        conn.execute(sa.text(f'DROP INDEX {how} IF EXISTS "{schema}".{replaces}'))


def build_concurrently(pool: Pool, index: Index, report: Callable[[str], object]) -> None:
    """It holds up no query, so it waits for other transactions for as long as they take."""
    report(f'Building the index {index.name}. The new release can already use "{index.schema}".')
    waits = pauses(0.05, 1)
    with _watched(pool, index, report):
        while not _try_to_build(pool, index):
            time.sleep(next(waits))


def _try_to_build(pool: Pool, index: Index) -> bool:
    """A build waits for every older transaction, so a rival must not wait for it inside one."""
    key = sa.func.hashtextextended(f"durable indexes {index.schema}", 0)
    # The lock is a transaction's, since a session's would leak through PgBouncer.
    with pool.transaction() as guard:
        if not guard.scalar(sa.select(sa.func.pg_try_advisory_xact_lock(key))):
            return False
        if _under_way(guard, index):  # the server goes on with a build whose client was killed
            return False
        if not lacking(guard, index.schema, [index]):
            return True
        # This also ends the last query's snapshot, which the build would wait for.
        guard.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        try:
            with _autocommitting(pool) as conn:
                build(conn, index, "CONCURRENTLY")
        except sa.exc.DBAPIError as error:
            if not is_contended(error):
                raise
            return False
    return True


@contextmanager
def _autocommitting(pool: Pool) -> Iterator[sa.Connection]:
    with pool.statement() as conn:
        conn.commit()  # on Citus and behind a pooler, even that has begun a transaction
        raw: Any = conn.connection.dbapi_connection
        raw.autocommit = True
        yield conn


def _under_way(conn: sa.Connection, index: Index) -> sa.Row[Any] | None:
    return conn.execute(_UNDER_WAY, {"table": f'"{index.schema}".{index.table}'}).first()


@contextmanager
def _watched(pool: Pool, index: Index, report: Callable[[str], object]) -> Iterator[None]:
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(REPORT_EVERY):
            # The build itself says so if the database has gone away.
            with suppress(sa.exc.DBAPIError), pool.statement() as conn:
                report(f"Building the index {index.name}: {_described(_under_way(conn, index))}")

    watcher = threading.Thread(target=watch, name="durable-index", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _described(build: sa.Row[Any] | None) -> str:
    if build is None:  # as on Citus, where another node does the work
        return "still under way"
    if build.awaited:
        return f"waiting for the transaction of server process {build.awaited} to end"
    return str(build.phase) + (f", {build.percent}%" if build.percent is not None else "")
