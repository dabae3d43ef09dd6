"""Removing ended executions that are due to go, and that nothing needs."""

from collections.abc import Collection
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from durable.models import Role, Status
from durable.services import retention
from durable.sql.expressions import (
    NOW,
    ONE,
    Column,
    among,
    found,
    inline,
    looked_up,
    materialized,
    packed_ids,
    unindexed,
)
from durable.sql.tables import executions

_e = executions.c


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
    is_child = _e.role.in_([inline(Role.CHILD), inline(Role.LINKED)]).is_(True)

    # A compensation that failed or was cancelled is the only sign that something is still owed.
    def is_owed(row: Any) -> Any:
        return (row.role == inline(Role.COMPENSATION)) & (row.status != inline(Status.COMPLETED))

    is_not_undone = found(
        sa.select(ONE).where(
            followup.parent_id == _e.id,
            unindexed(is_owed(followup) & (followup.ended_at.is_(None) | ~_e.discarded)),
        )
    )
    return sa.and_(
        unindexed(_e.ended_at.is_not(None) & (retention.DUE_AT <= NOW)),
        ~(is_child & _is_needed_by_its_parent()),
        _e.discarded | is_owed(_e).is_not(True),
        ~is_not_undone,
    )


def remove_unlocked(table: sa.Table, *conditions: Column) -> sa.Delete:
    free = sa.select(*table.primary_key).where(*conditions)
    held = materialized(free.with_for_update(skip_locked=True, of=table), "expendable").c
    return sa.delete(table).where(*(looked_up(key, held[key.name]) for key in table.primary_key))


_REMOVE_EXECUTIONS = remove_unlocked(executions, among(_e.id), _execution_is_expendable())


def remove_if_due(conn: sa.Connection, ids: Collection[UUID]) -> int:
    return conn.execute(_REMOVE_EXECUTIONS, packed_ids(ids)).rowcount if ids else 0
