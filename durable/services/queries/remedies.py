"""What an operator could do to one execution, so that nothing is shown that would be refused."""

from collections.abc import Sequence
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.errors import ExecutionBusy, NotRetryable
from durable.models import Role, Status, StepKind
from durable.models.execution import is_owed
from durable.services.executions import objections
from durable.services.executions.maps import MAP_WAIT
from durable.services.executions.retry import retry
from durable.services.executions.rewind import COPIED
from durable.sql.contention import PATIENCE, Busy
from durable.sql.expressions import Row, inline
from durable.sql.tables import executions, subscriptions

_MOST_CHECKED = 10  # steps. Those before them are taken to be like the earliest that was checked
_MOST_CHILDREN = 10  # with more, a rehearsal would take too long for a page
_e, _w = executions.c, subscriptions.c


class PossibleRetry(NamedTuple):
    refusal: str | None  # of a plain retry
    from_steps: set[str]
    can_force: bool = False


def may_write(conn: sa.Connection, schema: str) -> bool:
    """False for a read-only role, or on a standby."""
    is_granted = sa.func.has_table_privilege(f'"{schema}".executions', inline("UPDATE"))
    is_writable = sa.func.current_setting(inline("transaction_read_only")) == inline("off")
    return bool(conn.scalar(sa.select(sa.and_(is_granted, is_writable))))


def possible_retry(conn: sa.Connection, execution: Row, keys: Sequence[str]) -> PossibleRetry:
    """For an execution that failed or was cancelled, and some of its steps in order."""
    objection = _refusal(conn, execution, None, rehearse=False)
    refusal = objection or why_not_retryable(conn, execution, None)
    from_steps, is_refused = set(), False
    for index, key in enumerate(reversed(keys)):
        if index < _MOST_CHECKED or key == keys[0]:
            is_refused = bool(_refusal(conn, execution, key, rehearse=refusal != objection))
        if not is_refused:
            from_steps.add(key)
    can_force = bool(refusal) and not why_not_retryable(conn, execution, None, force=True)
    return PossibleRetry(refusal, from_steps, can_force)


def why_not_retryable(
    conn: sa.Connection, execution: Row, from_step: str | None, force: bool = False
) -> str | None:
    children = sa.select(_e.id).where(_e.parent_id == execution.id).offset(_MOST_CHILDREN)
    return _refusal(conn, execution, from_step, force, rehearse=not conn.scalar(children.limit(1)))


def _refusal(
    conn: sa.Connection, row: Row, from_step: str | None, force: bool = False, *, rehearse: bool
) -> str | None:
    """Only a rehearsal, which is a retry that is rolled back, finds what the children object to."""
    patience = conn.get_execution_options().get(PATIENCE, 5.0)
    savepoint = conn.begin_nested()
    try:
        if not rehearse:
            objection = objections.to_reopening(conn, row, from_step, force)
            return objection.advising() if objection else None
        retry(conn.execution_options(**{PATIENCE: 0}), row.id, from_step=from_step, force=force)
    except NotRetryable as refusal:
        return str(refusal).removeprefix(f"execution {row.id} cannot be retried: ")
    except (Busy, ExecutionBusy):
        pass
    finally:
        savepoint.rollback()
        conn.execution_options(**{PATIENCE: patience})
    return None


def possible_forks(execution: Row, steps: Sequence[Row]) -> set[str]:
    """Among some of its steps in order. What its children or forks object to is not looked up."""
    keys: set[str] = set()
    is_apart = execution.entity or execution.role == Role.COMPENSATION
    if execution.status != Status.COMPLETED or is_apart:
        return keys
    for step in reversed(steps):
        if step.compensate or COPIED in (step.detail or ()):
            break
        if not (step.kind == StepKind.WAIT_FOR_ALL and step.key.endswith(MAP_WAIT)):
            keys.add(step.key)
    return keys


def may_dismiss(conn: sa.Connection, execution_id: UUID) -> bool:
    its = is_owed(_e) & _e.ended_at.is_not(None)
    return bool(conn.scalar(sa.select(its).where(_e.id == execution_id)))


def awaited_events(conn: sa.Connection, execution_id: UUID) -> list[Row]:
    """The `key`, `event`, `match` and `tags` of each event that would end its present wait."""
    its = sa.select(_w.key, _w.event, _w.match, _w.tags).join_from(
        executions, subscriptions, (_w.execution_id == _e.id) & (_w.wait_key == _e.step_key)
    )
    its = its.where(_e.id == execution_id, _e.status == Status.WAITING, _w.event.is_not(None))
    return list(conn.execute(its.order_by(_w.key)))
