"""Finding out whether a write in a caller's transaction was committed.

A framework, a statement or the driver may each end the transaction, or undo a part of it. All of
them pass through psycopg's `wait`, so the server is asked after each exchange until it has ended.
"""

import itertools
from contextlib import suppress
from enum import Enum, auto
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from psycopg.abc import PQGen
from psycopg.errors import error_from_result
from psycopg.generators import execute
from psycopg.pq import ExecStatus, TransactionStatus

from durable.db.step_transaction import ask
from durable.sql.transaction import connection_of, owner_of

T = TypeVar("T")

# A rollback to a savepoint takes the setting back to the last write that is left. RESET ALL empties
# it too, but leaves the lock that came with the first write, and the setting is then put back.
_LOCK = 0x64757261  # "dura"; our other advisory locks have one key, and so never meet it
_MARK = """
    SELECT pg_current_xact_id()::text, set_config('durable.last_write', '{number}', true),
        pg_try_advisory_xact_lock_shared({lock}, 0)
"""
_QUESTION = """
    SELECT pg_xact_status('{xid}'), CASE
        WHEN pg_current_xact_id_if_assigned() IS DISTINCT FROM '{xid}' THEN NULL
        WHEN current_setting('durable.last_write') <> '' THEN current_setting('durable.last_write')
        WHEN EXISTS (
            SELECT FROM pg_catalog.pg_locks
            WHERE (locktype, pid, classid, objsubid) = ('advisory', pg_backend_pid(), {lock}, 2)
        )
        THEN set_config('durable.last_write', '{last}', true)
        ELSE '0'
    END
"""
_numbers = itertools.count(1)


class Fate(Enum):
    OPEN = auto()
    COMMITTED = auto()
    ROLLED_BACK = auto()


# These need no question, which behind a pooler would wait for another server connection.
_ENDINGS = {"_commit_gen": Fate.COMMITTED, "_rollback_gen": Fate.ROLLED_BACK}


class Write:
    """With no connection, it has committed by itself."""

    def __init__(self, raw: psycopg.BaseConnection[Any] | None = None) -> None:
        self._raw, self._fate = raw, Fate.OPEN if raw else Fate.COMMITTED

    @property
    def fate(self) -> Fate:
        return Fate.ROLLED_BACK if self._raw and self._raw.closed else self._fate

    def end(self, fate: Fate) -> None:
        self._raw, self._fate = None, fate


def follow(conn: sa.Connection) -> Write:
    """A write that is made on this connection now."""
    lent: Any = connection_of(owner_of(conn)).connection.driver_connection
    raw = lent.connection  # psycopg's own, even if `lent` wraps it
    if raw.autocommit and raw.info.transaction_status == TransactionStatus.IDLE:
        return Write()
    if not conn.in_transaction():
        conn.begin()
    ours: Any = conn.connection.driver_connection  # for an async owner, a view
    number = next(_numbers)
    try:
        xid = ask(ours.connection, _MARK.format(number=number, lock=_LOCK))[0]
    except psycopg.Error as error:  # on a replay this stands for the call, and must fail like it
        raise sa.exc.DBAPIError.instance(
            None, None, error, psycopg.Error, connection_invalidated=raw.closed
        ) from error
    if not (isinstance(raw.wait, _Watch) and raw.wait.xid == xid):
        raw.wait = _Watch(raw, xid)
    raw.wait.writes[number] = write = Write(raw)
    return write


class _Watch:
    """Stands in for a connection's `wait`, plain or async, while it has open writes."""

    def __init__(self, raw: Any, xid: str) -> None:
        self.xid, self.writes = xid, dict[int, Write]()
        self._raw, self._wait = raw, raw.wait
        self._is_current = True  # until it has ended, or is prepared for a two-phase commit
        self._was_in_a_pipeline = False  # where nothing can be asked

    def __call__(self, exchange: PQGen[T], *args: Any, **kwargs: Any) -> Any:
        return self._wait(self._watched(exchange), *args, **kwargs)

    def _watched(self, exchange: PQGen[T]) -> PQGen[T]:
        if self._was_in_a_pipeline:
            yield from self._look()
        has_failed = self._raw.pgconn.transaction_status == TransactionStatus.INERROR
        try:
            result = yield from exchange
        except psycopg.Error:  # a commit that fails ends the transaction too
            with suppress(psycopg.Error):
                yield from self._look()
            raise
        if fate := _ENDINGS.get(getattr(exchange, "__name__", "")):
            # Nothing was asked after a failure, and the SQL that failed may have committed first.
            if self._is_current and not has_failed:
                self._end(fate)
            self._is_current = False
        yield from self._look()
        return result

    def _look(self) -> PQGen[None]:
        pgconn = self._raw.pgconn
        self._was_in_a_pipeline = bool(pgconn.pipeline_status)
        if self.writes and not self._was_in_a_pipeline:
            if pgconn.transaction_status == TransactionStatus.INTRANS:
                yield from self._ask()
            elif pgconn.transaction_status == TransactionStatus.IDLE:
                with suppress(psycopg.Error):  # or a commit that was made would seem to fail
                    yield from self._ask()
        if not self.writes and self._raw.wait is self:
            self._raw.wait = self._wait

    def _ask(self) -> PQGen[None]:
        question = _QUESTION.format(xid=self.xid, lock=_LOCK, last=self._last)
        self._raw.pgconn.send_query(question.encode())
        answer = (yield from execute(self._raw.pgconn))[-1]
        if answer.status != ExecStatus.TUPLES_OK:
            raise error_from_result(answer)
        status, last_left = answer.get_value(0, 0), answer.get_value(0, 1)
        self._is_current = last_left is not None
        if last_left is not None:
            self._end(Fate.ROLLED_BACK, after=int(last_left))
        elif status != b"in progress":
            self._end(Fate.COMMITTED if status == b"committed" else Fate.ROLLED_BACK)

    @property
    def _last(self) -> int:
        return next(reversed(self.writes), 0)

    def _end(self, fate: Fate, after: int = 0) -> None:
        while self._last > after:
            self.writes.popitem()[1].end(fate)
