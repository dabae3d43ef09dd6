"""What an action on one execution would run again or undo, to be said before it is taken."""

from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models import NOTES, STARTS_CHILDREN, UNSUCCESSFUL, Role, StepKind
from durable.services.executions.rewind import steps_to_forget
from durable.services.queries.executions import IS_REPLACED
from durable.sql.expressions import Query, Row
from durable.sql.tables import executions, steps

_MOST_NAMED = 20
_e, _s = executions.c, steps.c


class Some(NamedTuple):
    first: list[str]
    total: int


class Rerun(NamedTuple):
    steps: Some  # the stored ones that run again
    starts_children: bool  # in the place of those that these steps had started
    unsuccessful_children: int  # linked ones, which run again if it needs them
    called_off: Some  # compensations that have yet to start


def of_retry(conn: sa.Connection, execution: Row, from_step: str | None = None) -> Rerun:
    """For an execution that has ended, and whose retry would not be refused."""
    again = [it for it in steps_to_forget(conn, execution, from_step) if it[0].kind not in NOTES]
    starters = (*STARTS_CHILDREN, StepKind.INVOKE_AND_WAIT)
    its = _e.parent_id == execution.id
    unsuccessful = sa.select(sa.func.count()).where(
        its, _e.role == Role.LINKED, _e.status.in_(UNSUCCESSFUL), ~IS_REPLACED
    )
    unstarted = sa.select(_e.task, _e.origin["compensates"].astext).order_by(_e.id)
    unstarted = unstarted.where(
        its, _e.role == Role.COMPENSATION, _e.runs == 0, _e.ended_at.is_(None)
    )
    return Rerun(
        Some([step.key for step, _ in again[:_MOST_NAMED]], len(again)),
        any(is_asked and step.kind in starters for step, is_asked in again),
        conn.execute(unsuccessful).scalar_one(),
        _compensations(conn, unstarted),
    )


def of_ending(conn: sa.Connection, execution_id: UUID) -> Some:
    """The compensations that a cancel or a failure would start for its own steps."""
    its = sa.select(_s.compensate, _s.key).order_by(_s.position.desc())
    its = its.where(_s.execution_id == execution_id, _s.compensate.is_not(None))
    return _compensations(conn, its)


def _compensations(conn: sa.Connection, tasks_and_steps: Query) -> Some:
    first = tasks_and_steps.add_columns(sa.func.count().over()).limit(_MOST_NAMED)
    rows = conn.execute(first).all()
    return Some([f"{task} for step “{key}”" for task, key, _ in rows], rows[0][2] if rows else 0)
