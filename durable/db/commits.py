"""Finding out whether a write in a caller's transaction was committed."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

import sqlalchemy as sa
from psycopg.pq import TransactionStatus
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg


class Fate(Enum):
    OPEN = auto()
    COMMITTED = auto()
    ROLLED_BACK = auto()
    UNTOLD = auto()  # its framework does not say


@dataclass
class Write:
    fate: Fate = Fate.OPEN
    is_sent: bool = True  # a replayed one may leave the connection idle
    savepoints: int = 0  # those that came after it, and are still open

    def end(self, fate: Fate) -> None:
        if self.fate is Fate.OPEN:
            self.fate = fate


_writes: WeakKeyDictionary[sa.Connection, list[Write]] = WeakKeyDictionary()  # of one transaction


def follow(conn: sa.Connection) -> Write:
    """A write that is made on this connection now."""
    raw: Any = conn.connection.dbapi_connection
    if raw.autocommit:
        return Write(Fate.COMMITTED)
    if not conn.in_transaction():
        conn.begin()
    if conn not in _writes:
        _writes[conn] = []
        for name, listener in _LISTENERS.items():
            sa.event.listen(conn, name, listener)
    _writes[conn].append(write := Write(is_sent=_status(conn) == TransactionStatus.INTRANS))
    return write


def _status(conn: sa.Connection) -> TransactionStatus:
    raw: Any = None if conn.closed or conn.invalidated else conn.connection.driver_connection
    return TransactionStatus(raw.info.transaction_status) if raw else TransactionStatus.UNKNOWN


def _committing(conn: sa.Connection, *_: object) -> None:
    # After an error that was caught, the server rolls back instead, and nothing is raised.
    is_sound = _status(conn) not in (TransactionStatus.INERROR, TransactionStatus.UNKNOWN)
    for write in _writes[conn]:
        write.end(Fate.COMMITTED if is_sound else Fate.ROLLED_BACK)


# On the class, so that it comes before any listener of the host's, which may raise.
@sa.event.listens_for(PGDialect_psycopg, "handle_error")
def _failed(context: sa.engine.ExceptionContext) -> None:
    """SQLAlchemy tells of a commit before it is made, so an error may yet follow."""
    if (conn := context.connection) and context.statement is None and conn.in_transaction():
        for write in _writes.get(conn, ()):
            if write.fate is Fate.COMMITTED:
                write.fate = Fate.ROLLED_BACK


def _rolling_back(conn: sa.Connection, *_: object) -> None:
    has_ended = _status(conn) == TransactionStatus.IDLE  # by hand, or on the driver
    for write in _writes[conn]:
        write.end(Fate.UNTOLD if has_ended and write.is_sent else Fate.ROLLED_BACK)


def _opening_savepoint(conn: sa.Connection, *_: object) -> None:
    if _status(conn) != TransactionStatus.INERROR:  # or the server will refuse it
        for write in _writes[conn]:
            write.savepoints += 1


def _releasing_savepoint(conn: sa.Connection, *_: object) -> None:
    for write in _writes[conn]:
        write.savepoints = max(write.savepoints - 1, 0)


def _rolling_back_savepoint(conn: sa.Connection, *_: object) -> None:
    for write in _writes[conn]:
        if not write.savepoints:
            write.end(Fate.ROLLED_BACK)
    _releasing_savepoint(conn)


_LISTENERS: dict[str, Any] = {
    **dict.fromkeys(("begin", "begin_twophase"), lambda conn, *_: _writes[conn].clear()),
    **dict.fromkeys(("commit", "commit_twophase"), _committing),
    **dict.fromkeys(("rollback", "rollback_twophase"), _rolling_back),
    "savepoint": _opening_savepoint,
    "release_savepoint": _releasing_savepoint,
    "rollback_savepoint": _rolling_back_savepoint,
}
