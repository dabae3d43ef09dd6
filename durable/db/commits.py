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

from durable.sql.transaction import connection_of, owner_of

T = TypeVar("T")

# A rollback to a savepoint takes the setting back to the last write that is left.
_MARK = "SELECT pg_current_xact_id()::text, set_config('durable.last_write', '{number}', true)"
_QUESTION = """
    SELECT pg_xact_status('{xid}'), CASE WHEN pg_current_xact_id_if_assigned() = '{xid}'
        THEN '0' || current_setting('durable.last_write', true) END
"""
_numbers = itertools.count(1)


class Fate(Enum):
    OPEN = auto()
    COMMITTED = auto()
    ROLLED_BACK = auto()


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
    number = next(_numbers)
    xid = conn.exec_driver_sql(_MARK.format(number=number)).one()[0]
    if not (isinstance(raw.wait, _Watch) and raw.wait.xid == xid):
        raw.wait = _Watch(raw, xid)
    raw.wait.writes[number] = write = Write(raw)
    return write


class _Watch:
    """Stands in for a connection's `wait`, plain or async, while it has open writes."""

    def __init__(self, raw: Any, xid: str) -> None:
        self.xid, self.writes = xid, dict[int, Write]()
        self._raw, self._wait = raw, raw.wait

    def __call__(self, exchange: PQGen[T], *args: Any, **kwargs: Any) -> Any:
        return self._wait(self._watched(exchange), *args, **kwargs)

    def _watched(self, exchange: PQGen[T]) -> PQGen[T]:
        try:
            result = yield from exchange
        except psycopg.Error:  # a commit that fails ends the transaction too
            with suppress(psycopg.Error):
                yield from self._look()
            raise
        yield from self._look()
        return result

    def _look(self) -> PQGen[None]:
        pgconn = self._raw.pgconn
        if self.writes and not pgconn.pipeline_status:
            if pgconn.transaction_status == TransactionStatus.INTRANS:
                yield from self._ask()
            elif pgconn.transaction_status == TransactionStatus.IDLE:
                with suppress(psycopg.Error):  # or a commit that was made would seem to fail
                    yield from self._ask()
        if not self.writes and self._raw.wait is self:
            self._raw.wait = self._wait

    def _ask(self) -> PQGen[None]:
        self._raw.pgconn.send_query(_QUESTION.format(xid=self.xid).encode())
        answer = (yield from execute(self._raw.pgconn))[-1]
        if answer.status != ExecStatus.TUPLES_OK:
            raise error_from_result(answer)
        status, last = answer.get_value(0, 0), answer.get_value(0, 1)
        for number in [*self.writes]:
            if status == b"committed":
                self.writes.pop(number).end(Fate.COMMITTED)
            elif status == b"aborted" or (last and number > int(last)):
                self.writes.pop(number).end(Fate.ROLLED_BACK)
