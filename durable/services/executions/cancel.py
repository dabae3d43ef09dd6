"""Cancelling an execution and its linked tree."""

import sqlalchemy as sa

from durable.errors import ExecutionNotFound, InvalidValue
from durable.models import Status
from durable.services.executions.finish import Ending, end_or_raise
from durable.services.executions.lock import exists
from durable.sql.contention import retry_while_busy
from durable.sql.transaction import SessionLike, joined
from durable.values import names
from durable.values.failures import Failure
from durable.values.names import ExecutionRef

DEFAULT_REASON = "Cancelled by user"
PARENT_TIMED_OUT = "Cancelled: parent timed out"


def cancellation(execution: ExecutionRef, reason: str | None) -> Ending:
    if not isinstance(reason, str | None):
        raise InvalidValue(f"reason must be a string, not {type(reason).__name__}: use str(...)")
    failure = Failure(names.storable_text(reason or DEFAULT_REASON))
    return Ending(names.execution_id(execution), Status.CANCELLED, failure=failure)


def cancel(session: SessionLike, execution: ExecutionRef, *, reason: str | None = None) -> bool:
    """Cancel an execution and its linked children, in the session's transaction.

    Returns False if it had already ended or been told to stop. Raises ExecutionNotFound.
    """
    ending = cancellation(execution, reason)
    with joined(session) as conn:
        if retry_while_busy(conn, lambda: try_cancel(conn, ending)):
            return True
        if not exists(conn, ending.id):
            raise ExecutionNotFound(ending.id)
    return False


def try_cancel(conn: sa.Connection, ending: Ending) -> bool:
    """Raises Busy."""
    return end_or_raise(conn, [ending])[0]
