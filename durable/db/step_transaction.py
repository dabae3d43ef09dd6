"""What a transactional step needs of its host, and what keeps its transaction in one piece."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, NoReturn

import psycopg
import sqlalchemy as sa
from psycopg import sql
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from sqlalchemy.orm import Session

from durable.db.faults import causes
from durable.errors import UsageError

_NO_COMMIT = "a ctx.transaction must not COMMIT"
# COMMIT runs a held cursor's query, and this one fails. So the server itself refuses any commit
# until we close the cursor, however it is sent.
_ARM = (
    "SELECT current_setting('transaction_read_only')::bool, {locks};"
    f"DECLARE durable_step NO SCROLL CURSOR WITH HOLD FOR SELECT current_setting('{_NO_COMMIT}')"
)
_LIFT = "CLOSE durable_step"
# A write that Citus sends on to another node leaves only a table's lock on this one.
_HAS_WRITTEN = """
    SELECT pg_current_xact_id_if_assigned() IS NOT NULL
        OR to_regclass('pg_catalog.pg_dist_schema') IS NOT NULL AND EXISTS (
            SELECT FROM pg_locks WHERE pid = pg_backend_pid()
                AND mode IN ('RowShareLock', 'RowExclusiveLock')
                AND relation >= 16384 AND relation NOT IN (
                    SELECT oid FROM pg_class WHERE relnamespace = 'pg_catalog'::regnamespace))
"""


class TransactionLost(Exception):
    """A step's transaction lost its connection, or never got one that it could write on."""


class StepTransaction(NamedTuple):
    """What a host yields. It commits when the block ends, and rolls back on an exception."""

    session: Session
    connection: Callable[[], sa.Connection]  # for our own statements, at this point of the step
    flush: Callable[[], None]


class Guard:
    """Lets nobody but us commit a step's transaction, and notices if it was rolled back."""

    raw: psycopg.Connection[Any]  # the host sets it as soon as it has a connection

    def __init__(self, key: str, *locks: int) -> None:
        self._key = key
        self._locks = ", ".join(f"pg_advisory_xact_lock_shared({each:d})" for each in locks)
        self._is_armed = self._has_ended = False

    @property
    def is_lost(self) -> bool:
        """A pool may also close a sound connection, as NullPool does with every one."""
        return hasattr(self, "raw") and self.raw.broken

    def arm(self) -> None:
        """Call it first in the transaction. A takeover or a timeout finds it by its locks."""
        self._is_armed = True
        if ask(self.raw, _ARM.format(locks=self._locks))[0]:
            self.raw.pgconn.finish()  # it leads to a standby, so the host must connect afresh
            raise TransactionLost("its connection is read-only")

    def before_statement(self, *_: object) -> None:
        """If the function has ended the transaction, its next one must not commit either."""
        if self._is_armed and self.raw.info.transaction_status == TransactionStatus.IDLE:
            self._has_ended = True
            self.arm()

    def roll_back(self, *_: object) -> None:
        self._has_ended = True
        if not self.raw.closed:
            self.raw.rollback()

    def lift(self, settings: Mapping[str, str]) -> None:
        """Allow the commit, under these settings."""
        self._is_armed = False
        if self._has_ended and not self.raw.closed:
            self.refuse()
        try:
            # Not on the host's cursor, or our settings would pass for the function's own.
            psycopg.Cursor(self.raw).execute(_lifting(*settings.items()), prepare=False)
        except psycopg.errors.InvalidCursorName:
            self.refuse()

    def has_stopped(self, error: BaseException) -> bool:
        """This is the error of a commit that the server refused."""
        return any(_NO_COMMIT in (each.diag.message_primary or "") for each in driver_errors(error))

    def refuse(self) -> NoReturn:
        raise UsageError(
            f'the function of ctx.transaction("{self._key}") ended its own transaction, so none of '
            "its writes were kept: leave COMMIT to the step, raise an exception to undo it all, "
            "and undo a part with session.begin_nested() or an inner atomic()"
        )


@cache
def _lifting(*settings: tuple[str, str]) -> bytes:
    local = (sql.SQL("; SET LOCAL {} = {}").format(sql.Identifier(n), v) for n, v in settings)
    return sql.Composed([sql.SQL(_LIFT), *local]).as_bytes()


def driver_errors(error: BaseException | None) -> Iterator[psycopg.Error]:
    """What the server said, under the wrappers of SQLAlchemy, Django or the function."""
    return (each for each in causes(error) if isinstance(each, psycopg.Error))


def holds_writes(raw: psycopg.Connection[Any]) -> bool:
    """It is in a sound transaction that has changed or locked a row."""
    is_open = raw.info.transaction_status == TransactionStatus.INTRANS
    return is_open and bool(ask(raw, _HAS_WRITTEN)[0])


def ask(raw: psycopg.Connection[Any], query: str, *values: object) -> tuple[Any, ...]:
    """One row, unseen by the host's listeners and untouched by its cursor and row factories."""
    with psycopg.Cursor(raw, row_factory=tuple_row) as cursor:
        return cursor.execute(query.encode(), values or None, prepare=False).fetchall()[0]
