"""The transaction of a transactional step, on the host's engine."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import sqlalchemy as sa
from psycopg.errors import ReadOnlySqlTransaction
from sqlalchemy.orm import Session

from durable.db import urls
from durable.errors import UsageError

SessionOn = Callable[[sa.Connection], AbstractContextManager[Session]]


class TransactionLost(Exception):
    """A step's transaction lost its connection, or never got one. It may have committed."""


def step_session(conn: sa.Connection) -> Session:
    # In a savepoint, so that the step's own commit() and rollback() stay inside ours.
    return Session(conn, join_transaction_mode="create_savepoint", expire_on_commit=False)


@contextmanager
def step_transaction(
    engine: sa.Engine, session_on: SessionOn = step_session
) -> Iterator[tuple[Session, Callable[[], sa.Connection]]]:
    """A Session for a step, and a call that flushes it and gives the connection under it."""
    try:
        conn = engine.connect()
    except (sa.exc.OperationalError, sa.exc.TimeoutError) as error:
        raise TransactionLost(urls.without_password(str(error), engine.url)) from error
    raw: Any = conn.connection.dbapi_connection
    with conn:
        if raw.autocommit:
            conn.execution_options(isolation_level="READ COMMITTED")
        try:
            outer = conn.begin()

            def flushed() -> sa.Connection:
                if not outer.is_active:
                    raise UsageError(
                        "a transactional step must not end its own connection's transaction"
                    )
                session.commit()
                return conn

            with session_on(conn) as session:
                yield session, flushed
            outer.commit()
        except Exception as error:
            if isinstance(getattr(error, "orig", None), ReadOnlySqlTransaction):
                conn.invalidate()  # it leads to a standby: connect afresh
            if raw.closed:
                raise TransactionLost("the connection was lost") from error
            raise
