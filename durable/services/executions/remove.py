"""Removing ended executions that are due to go, and that nothing needs."""

from collections.abc import Collection
from uuid import UUID

import sqlalchemy as sa

from durable.models import STARTS_CHILDREN, UNSUCCESSFUL, Role, Status, StepKind
from durable.models.execution import KEPT, is_owed
from durable.services import retention
from durable.sql.expressions import (
    NOW,
    ONE,
    Query,
    among,
    found,
    inline,
    insert_from,
    lateral,
    looked_up,
    materialized,
    outcome_of,
    packed_ids,
    unindexed,
)
from durable.sql.tables import executions, steps, subscriptions

_e = executions.c
_is_child = _e.role.in_([inline(Role.CHILD), inline(Role.LINKED)]).is_(True)


def _is_needed_by_its_parent() -> sa.ColumnElement[bool]:
    parent = executions.alias("parent")
    is_recent = (_e.ended_at < parent.c.needs_children_since).is_not(True)
    return found(
        sa.select(ONE)
        .where(parent.c.id == _e.parent_id, unindexed(parent.c.ended_at.is_(None)), is_recent)
        .correlate_except(parent)
    )


def _execution_is_expendable() -> sa.ColumnElement[bool]:
    followup = executions.alias("followup").c
    # A compensation that failed or was cancelled is the only sign that something is still owed.
    is_not_undone = found(
        sa.select(ONE).where(
            followup.parent_id == _e.id,
            unindexed(is_owed(followup) & (followup.ended_at.is_(None) | ~_e.discarded)),
        )
    )
    return sa.and_(
        unindexed(_e.ended_at.is_not(None) & (retention.DUE_AT <= NOW)),
        ~(_is_child & _is_needed_by_its_parent()),
        _e.discarded | is_owed(_e).is_not(True),
        ~is_not_undone,
    )


def _keep_outcomes(expendable: sa.CTE) -> sa.Insert:
    """A parent that is retried may yet ask for the outcome of a child that has been removed."""
    parent, s = executions.alias("parent").c, steps.c
    may_be_retried = unindexed(parent.status.in_(map(inline, UNSUCCESSFUL)))
    its_parent = sa.select(parent.id).where(parent.id == expendable.c.parent_id, may_be_retried)
    # The foreign key would wait for this lock, if the parent were being removed.
    held = lateral(its_parent.with_for_update(read=True, key_share=True, skip_locked=True))
    starts_others = s.kind.in_(map(inline, (*STARTS_CHILDREN, StepKind.INVOKE_AND_WAIT)))
    # An unsuccessful one is not removed before its own steps are undone, but its children's may be
    # left standing, and nothing will lead to them any more.
    stands = s.compensate.is_not(None) & (_e.status == inline(Status.COMPLETED))
    has_effects = found(sa.select(ONE).where(s.execution_id == _e.id, stands | starts_others))
    values = {
        "execution_id": held.c.id,
        "key": inline(KEPT),
        "source_id": _e.id,
        **{name: _e[name] for name in ("task", "status", "ended_at")},
        "outcome": outcome_of(executions),
        "tags": sa.case((has_effects, sa.func.jsonb_build_object())),
    }
    rows = sa.select(*values.values()).join_from(expendable, held, sa.true())
    rows = rows.join(executions, looked_up(_e.id, expendable.c.id)).where(_is_child)
    return insert_from(subscriptions, values, rows)


def _lock_expendable() -> Query:
    due = sa.select(_e.id, _e.parent_id).where(among(_e.id), _execution_is_expendable())
    held = materialized(due.with_for_update(skip_locked=True, of=executions), "expendable")
    return sa.select(held.c.id).add_cte(_keep_outcomes(held).cte("kept"))


_LOCK_EXPENDABLE, _REMOVE = _lock_expendable(), sa.delete(executions).where(among(_e.id))


def remove_if_due(conn: sa.Connection, ids: Collection[UUID]) -> int:
    held = conn.scalars(_LOCK_EXPENDABLE, packed_ids(ids)).all() if ids else ()
    return conn.execute(_REMOVE, packed_ids(held)).rowcount if held else 0
