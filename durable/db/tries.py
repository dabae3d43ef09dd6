"""How a migration gets its locks on a busy database. Every query queues behind one that waits for a
table, so it waits briefly, lets go of everything, and tries again."""

import random
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TypeVar

import sqlalchemy as sa

from durable.db.pool import timeout_setting
from durable.errors import SchemaError
from durable.sql import citus
from durable.sql.contention import is_contended, local_settings, pauses
from durable.values.durations import duration

T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT = 0.2, 0.8  # seconds that one try waits for a table, give or take half
_DEADLOCK_TIMEOUT = sa.select(
    sa.extract("epoch", sa.cast(sa.func.current_setting("deadlock_timeout"), sa.Interval))
)


class Tries:
    def __init__(self, conn: sa.Connection, schema: str, patience: str) -> None:
        self.conn, self.schema, self._patience = conn, schema, patience
        self._wait = 0.0
        self._refused: list[str] = []  # the tables that a try failed to get, the latest first

    def repeat(self, attempt: Callable[[], T], report: Callable[[str], object]) -> T:
        """Each try is a savepoint, which is undone after a lock timeout or a deadlock."""
        give_up = time.monotonic() + duration(self._patience, "patience").total_seconds()
        waits = pauses(_FIRST_WAIT, _LONGEST_WAIT)
        is_reported = False
        while True:
            began = time.monotonic()
            self._wait = min(next(waits), give_up - began)
            try:
                with self.conn.begin_nested():
                    return attempt()
            except sa.exc.DBAPIError as error:
                if not (is_contended(error) or _was_refused_by_a_node(error)):
                    raise
            # The application has been queueing behind this try, and needs time to catch up.
            if time.monotonic() + (pause := 2 * (time.monotonic() - began)) >= give_up:
                raise gave_up(self._patience, "a table that a long transaction holds")
            if not is_reported:
                report(f"A table is busy, so the migration keeps trying for {self._patience}.")
                is_reported = True
            time.sleep(pause)

    def lock(self, tables: Iterable[str]) -> None:
        """Take those of these tables that exist.

        A transaction that holds a later table while it queues for an earlier one defeats the try.
        A busy site always has such transactions, so the next try begins with the table they held.
        """
        conn, wait = self.conn, self._wait
        existing = sa.inspect(conn).get_table_names(self.schema)
        wanted = [f'"{self.schema}".{table}' for table in tables if table in existing]
        names = [name for name in dict.fromkeys([*self._refused, *wanted]) if name in wanted]
        if not names:
            return
        # This holds up no query. It makes autovacuum give way, which takes longer than `wait`.
        conn.exec_driver_sql(f"LOCK TABLE {', '.join(names)} IN SHARE UPDATE EXCLUSIVE MODE")
        safe_until = time.monotonic() + (safe := self._safe_wait())
        # A defeated try only wastes its wait, so most are brief. A few outlast slow transactions.
        brief = safe / 50 ** random.random()
        for name in names:
            self._refused.insert(0, name)
            with local_settings(conn, {"lock_timeout": timeout_setting(wait)}):
                conn.exec_driver_sql(f"LOCK TABLE {name}" + " NOWAIT" * (wait <= 0))
            del self._refused[0]
            wait = min(brief, safe_until - time.monotonic())

    def giving_way(self) -> AbstractContextManager[None]:
        """For statements that may wait for one lock while the try holds others."""
        return local_settings(self.conn, {"lock_timeout": timeout_setting(self._safe_wait())})

    def _safe_wait(self) -> float:
        """How long we may wait while holding a lock, without making a deadlock's victim of anyone.

        PostgreSQL looks for a deadlock once a statement has waited for `deadlock_timeout`, and
        fails that statement. So we give way when one can have waited for us half as long.
        """
        return min(float(self.conn.execute(_DEADLOCK_TIMEOUT).scalar_one()) / 2, _LONGEST_WAIT)


def _was_refused_by_a_node(error: sa.exc.DBAPIError) -> bool:
    """Citus locks a table on every node, and reports a timeout there as a lost connection."""
    return str(error.statement).startswith("LOCK TABLE") and citus.has_lost_a_node(error.orig)


def gave_up(timeout: str, what: str) -> SchemaError:
    return SchemaError(
        f"the migration waited {timeout} for {what}: end that transaction and migrate again"
    )
