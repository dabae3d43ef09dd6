"""Finding out whether a write in a caller's transaction was committed."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

import sqlalchemy as sa
from psycopg.pq import TransactionStatus


class Fate(Enum):
    OPEN = auto()
    COMMITTED = auto()
    ROLLED_BACK = auto()
    UNTOLD = auto()  # its framework does not say


@dataclass
class Write:
    fate: Fate = Fate.OPEN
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
        if not sa.event.contains(conn.engine, "handle_error", _failed):
            sa.event.listen(conn.engine, "handle_error", _failed)
    _writes[conn].append(write := Write())
    return write


def _committing(conn: sa.Connection, *_: object) -> None:
    raw: Any = None if conn.invalidated else conn.connection.driver_connection
    # After an error that was caught, the server rolls back instead, and nothing is raised.
    is_sound = raw and raw.info.transaction_status != TransactionStatus.INERROR
    for write in _writes[conn]:
        write.end(Fate.COMMITTED if is_sound else Fate.ROLLED_BACK)


def _failed(context: sa.engine.ExceptionContext) -> None:
    """SQLAlchemy tells of a commit before it is made, so an error may yet follow."""
    for write in _writes.get(context.connection, ()) if context.connection else ():
        if write.fate is Fate.COMMITTED:
            write.fate = Fate.ROLLED_BACK


def _rolling_back(conn: sa.Connection, *_: object) -> None:
    for write in _writes[conn]:
        write.end(Fate.ROLLED_BACK)


def _opening_savepoint(conn: sa.Connection, *_: object) -> None:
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
