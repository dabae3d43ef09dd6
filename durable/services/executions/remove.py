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
from durable.sql.tables import events, executions

_e, _v = executions.c, events.c


def _is_open(execution_id: Column) -> sa.ColumnElement[bool]:
    other = executions.alias()
    return found(
        sa.select(ONE)
        .where(other.c.id == execution_id, unindexed(other.c.ended_at.is_(None)))
        .correlate_except(other)
    )


def _execution_is_expendable() -> sa.ColumnElement[bool]:
    followup = executions.alias("sequel").c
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
        ~(is_child & _is_open(_e.parent_id)),
        _e.discarded | is_owed(_e).is_not(True),
        ~is_not_undone,
    )


def remove_unlocked(table: sa.Table, *conditions: Column) -> sa.Delete:
    free = sa.select(table.c.id).where(*conditions).with_for_update(skip_locked=True, of=table)
    return sa.delete(table).where(looked_up(table.c.id, materialized(free, "expendable").c.id))


_REMOVE_EXECUTIONS = remove_unlocked(executions, among(_e.id), _execution_is_expendable())


def remove_if_due(conn: sa.Connection, ids: Collection[UUID]) -> int:
    return conn.execute(_REMOVE_EXECUTIONS, packed_ids(ids)).rowcount if ids else 0
