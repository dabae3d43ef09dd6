"""Reopening a failed or cancelled execution, with the children that its ending closed."""

from uuid import UUID

import sqlalchemy as sa

from durable.errors import ExecutionNotFound, NotRetryable
from durable.models import Cause, Role, Status, StepKind, StepStatus
from durable.services.cancelling import cancellation
from durable.services.contention import Busy, patiently
from durable.services.ending import end_or_raise
from durable.services.joining import SessionLike, joined
from durable.services.locking import exists, lock_one
from durable.services.sql import NOW, Row, executions, receipts, steps
from durable.values import names
from durable.values.failures import Failure
from durable.values.names import ExecutionRef

_e, _s = executions.c, steps.c


def retry(session: SessionLike, execution: ExecutionRef, *, from_step: str | None = None) -> None:
    """Run it again, keeping finished steps; `from_step` forgets that step and all later ones."""
    execution_id = names.execution_id(execution)
    from_step = names.optional_name(from_step, "from_step")
    with joined(session) as conn:
        patiently(conn, lambda: _retry(conn, execution_id, from_step))


def _retry(conn: sa.Connection, execution_id: UUID, from_step: str | None) -> None:
    root = lock_one(conn, execution_id)
    if root is None:
        raise ExecutionNotFound(execution_id)
    if objection := _objection(conn, root):
        raise NotRetryable(f"execution {execution_id} cannot be retried: {objection}")
    if root.role == Role.LINKED:
        _rejoin_parent(conn, root)
    to_reopen = _reopen(conn, root, from_step)
    while to_reopen:
        to_reopen += _reopen(conn, to_reopen.pop(), None)


def _objection(conn: sa.Connection, row: Row) -> str | None:
    if row.status not in (Status.FAILED, Status.CANCELLED):
        return f"it is {row.status}, and only a failed or cancelled one can be"
    if row.stop_cause == Cause.SUPERSEDE:
        return "it was superseded. Retry the execution that took its key"
    if row.after_id and _is_open(conn, row.after_id):
        return f"it must follow execution {row.after_id}. Retry it once that has ended"
    owed = sa.select(sa.func.count(_s.compensate)).where(_s.execution_id == row.id)
    unstarted = [each for each in _compensations(conn, row.id) if not each.runs]
    if len(unstarted) < conn.execute(owed).scalar_one():
        return "its compensations have started, so its steps are undone. Invoke it afresh"
    return None


def _is_open(conn: sa.Connection, execution_id: UUID) -> bool:
    return bool(conn.scalar(sa.select(_e.ended_at.is_(None)).where(_e.id == execution_id)))


def _children(
    conn: sa.Connection, parent_id: UUID, *conditions: sa.ColumnElement[bool]
) -> list[Row]:
    ids = conn.scalars(sa.select(_e.id).where(_e.parent_id == parent_id, *conditions)).all()
    return [row for each in ids if (row := lock_one(conn, each))]


def _compensations(conn: sa.Connection, execution_id: UUID) -> list[Row]:
    return _children(conn, execution_id, _e.role == Role.COMPENSATION)


def _rejoin_parent(conn: sa.Connection, child: Row) -> None:
    """An open child may stay linked only to a parent that can still cancel it."""
    parent = lock_one(conn, child.parent_id)
    if parent is None or parent.ended_at or parent.stop_status:
        conn.execute(sa.update(executions).where(_e.id == child.id).values(role=Role.CHILD))
    else:
        conn.execute(sa.update(executions).where(_e.id == parent.id).values(entangled=True))


def _reopen(conn: sa.Connection, row: Row, from_step: str | None) -> list[Row]:
    """Reopen one locked execution, and return its children that are to follow."""
    if compensations := [each.id for each in _compensations(conn, row.id)]:
        end_or_raise(conn, [cancellation(each, "Cancelled: retried") for each in compensations])
        conn.execute(sa.delete(executions).where(_e.id.in_(compensations)))
    cleared = (
        "ended_at",
        "remove_at",
        "stop_cause",
        "step_key",
        "after_id",
        "last_error",
        "cancelled_children",
        *Failure._fields,
    )
    conn.execute(
        sa.update(executions)
        .where(_e.id == row.id)
        .values(status=Status.PENDING, ready=True, resuming=False, run_at=NOW, attempts=0, losses=0)
        .values(dict.fromkeys(cleared))
    )
    children = {
        child.id: child
        for child in _children(conn, row.id, _e.role == Role.LINKED, _e.stop_cause == Cause.PARENT)
    }
    forgotten, dropped = [], set()
    for step, is_redone in _steps_to_forget(conn, row, from_step):
        if not is_redone:
            _refuse_unknown_outcome(conn, row, step)
        child = _linked_child(conn, step)
        if child and not is_redone and _can_be_awaited_again(conn, child):
            children[child.id] = child
            _wait_again(conn, row.id, step.key)
        else:
            forgotten.append(step.key)
            dropped.update(_started_by(step))
    conn.execute(sa.delete(steps).where(_s.execution_id == row.id, _s.key.in_(forgotten)))
    its_receipts = (receipts.c.execution_id == row.id) & receipts.c.key.in_(forgotten)
    conn.execute(sa.update(receipts).where(its_receipts).values(key=None))

    if stopping := [child.id for child in children.values() if child.stop_status]:
        raise Busy(f"execution {stopping[0]}, which is still stopping,")
    return [
        child
        for child in children.values()
        if child.id not in dropped and not _objection(conn, child)
    ]


def _steps_to_forget(
    conn: sa.Connection, row: Row, from_step: str | None
) -> list[tuple[Row, bool]]:
    """Each with whether the caller asked for it to be redone."""
    columns = (_s.key, _s.kind, _s.status, _s.detail, _s.position)
    started = sa.case((_s.kind.in_([StepKind.INVOKE, StepKind.INVOKE_MANY]), _s.result))
    stored = conn.execute(
        sa.select(*columns, started.label("started"))
        .where(_s.execution_id == row.id)
        .order_by(_s.position)
    ).all()
    keys = [step.key for step in stored]
    if from_step is not None and from_step not in keys:
        known = ", ".join(map(repr, keys[:20])) or "none"
        raise NotRetryable(f"execution {row.id} has no step {from_step!r}. Its steps: {known}")
    first_redone = len(keys) if from_step is None else keys.index(from_step)
    return [
        (step, index >= first_redone)
        for index, step in enumerate(stored)
        if index >= first_redone or step.status == StepStatus.WAITING or step.key == row.step_key
    ]


def _started_by(step: Row) -> list[UUID]:
    """The children that a step started. Forgetting it starts new ones in their place."""
    if step.kind == StepKind.INVOKE_AND_WAIT and "execution" in (step.detail or {}):
        return [UUID(step.detail["execution"])]
    return [UUID(child) for child, _ in step.started or ()]


def _refuse_unknown_outcome(conn: sa.Connection, parent: Row, step: Row) -> None:
    was_told = step.status not in (StepStatus.WAITING, StepStatus.TIMED_OUT)
    if not was_told and not all(exists(conn, child) for child in _started_by(step)):
        raise NotRetryable(
            f"execution {parent.id} cannot be retried: the child of step {step.key!r} has been "
            f"removed, and may have completed. To run it again, pass from_step={step.key!r}"
        )


def _linked_child(conn: sa.Connection, step: Row) -> Row | None:
    if step.kind == StepKind.INVOKE_AND_WAIT and (step.detail or {}).get("linked"):
        return lock_one(conn, UUID(step.detail["execution"]))
    return None


def _can_be_awaited_again(conn: sa.Connection, child: Row) -> bool:
    return child.status not in (Status.FAILED, Status.CANCELLED) or not _objection(conn, child)


def _wait_again(conn: sa.Connection, execution_id: UUID, key: str) -> None:
    conn.execute(
        sa.update(steps)
        .where(_s.execution_id == execution_id, _s.key == key)
        .values(status=StepStatus.WAITING, result=None, ended_at=None, started_at=NOW)
        .values(deadline=NOW + (_s.deadline - _s.started_at))
    )
