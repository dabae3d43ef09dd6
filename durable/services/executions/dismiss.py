"""Recording that an operator has undone a step by hand, so that its compensation must not run."""

from uuid import UUID

import sqlalchemy as sa

from durable.errors import ExecutionNotFound, NotDismissable
from durable.models import UNSUCCESSFUL, Role
from durable.services.executions.lock import lock_one
from durable.sql.contention import retry_while_busy
from durable.sql.expressions import inline, parameter
from durable.sql.tables import executions
from durable.sql.transaction import SessionLike, joined
from durable.values import names
from durable.values.names import ExecutionRef

_e = executions.c
_is_child = _e.role.in_([Role.CHILD, Role.LINKED])
_mark = sa.func.jsonb_build_object(inline("dismissed"), _e.runs)
_DISMISS = (
    sa.update(executions)
    .where(_e.id == parameter("id", sa.Uuid))
    .values(origin=sa.func.coalesce(_e.origin.op("||")(_mark), _mark))
)


def dismiss(session: SessionLike, compensation: ExecutionRef) -> None:
    """Say that the step of a failed or cancelled compensation has been settled by hand.

    It then counts as having run. Raises NotDismissable.
    """
    execution_id = names.execution_id(compensation)
    with joined(session) as conn:
        retry_while_busy(conn, lambda: _dismiss(conn, execution_id))


def _dismiss(conn: sa.Connection, execution_id: UUID) -> None:
    if (row := lock_one(conn, execution_id)) is None:
        raise ExecutionNotFound(execution_id)
    if row.role != Role.COMPENSATION:
        raise NotDismissable(
            f"execution {execution_id} is no compensation: give the id of the compensation that "
            "failed, which `durable list --owed` shows"
        )
    if row.status not in UNSUCCESSFUL:
        then = "it has undone its step" if row.ended_at else "cancel it first"
        raise NotDismissable(f"compensation {execution_id} is {row.status}: {then}")
    # Its children too, or a bulk retry would run the one that was to make the refund.
    pending = [row]
    while pending:
        if not (each := pending.pop()).ended_at:
            raise NotDismissable(
                f"execution {each.id}, which compensation {execution_id} started, may yet undo "
                "the step: dismiss it once that has ended"
            )
        if each.status in UNSUCCESSFUL:
            conn.execute(_DISMISS, {"p_id": each.id})
        its = sa.select(_e.id).where(_e.parent_id == each.id, _is_child)
        pending += filter(None, (lock_one(conn, child) for child in conn.scalars(its).all()))
