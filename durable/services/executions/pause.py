"""Holding an execution and its linked children before their next step, and letting them go on.

A pause is a block that no timer and no deploy lifts. Whatever wakes an execution takes no notice of
it: a paused one that is claimed is handed back unrun, and its release sets it aside.
"""

from uuid import UUID

import sqlalchemy as sa

from durable.errors import ExecutionNotFound
from durable.models import Role
from durable.models.execution import UNTIL_RESUMED
from durable.services.executions import maps
from durable.services.executions.finish import POLL
from durable.services.executions.lock import exists, lock_affected, lock_ids
from durable.sql.contention import Busy, retry_while_busy
from durable.sql.expressions import (
    NOW,
    Query,
    Timestamp,
    among,
    inline,
    lateral,
    now,
    packed_ids,
    parameter,
    subselect,
    unindexed,
)
from durable.sql.tables import executions
from durable.sql.transaction import SessionLike, joined
from durable.values import names
from durable.values.names import ExecutionRef

_e = executions.c
SET_ASIDE = sa.cast(inline(UNTIL_RESUMED.isoformat()), Timestamp)

_PAUSE = (
    sa.update(executions)
    .where(among(_e.id), unindexed(_e.paused_at.is_(None)))
    .values(paused_at=parameter("at", Timestamp), ready=sa.false())
    .values(run_at=sa.case((_e.ready, SET_ASIDE), else_=_e.run_at))
    .returning(_e.id)
)
_is_set_aside = _e.run_at.is_not_distinct_from(SET_ASIDE)
_RESUME = (
    sa.update(executions)
    .where(among(_e.id))
    .values(paused_at=sa.null(), ready=_e.ready | _is_set_aside)
    .values(run_at=subselect(sa.case((_is_set_aside, NOW), else_=_e.run_at)))
)
_PAUSED_AT = sa.select(_e.paused_at).where(_e.id == parameter("id", sa.Uuid))


def _held_together() -> Query:
    """One pause gives its whole tree one time. It leads through those that have completed since."""
    columns = (
        _e.id,
        _e.paused_at,
        (_e.ended_at.is_(None) & _e.stop_status.is_(None)).label("is_open"),
    )
    root = sa.select(*columns).where(
        _e.id == parameter("id", sa.Uuid), unindexed(_e.paused_at.is_not(None))
    )
    tree = root.cte("held", recursive=True)
    is_held_with_it = (_e.role == inline(Role.LINKED)) & (_e.paused_at == tree.c.paused_at)
    child = lateral(sa.select(*columns).where(_e.parent_id == tree.c.id, is_held_with_it))
    tree = tree.union_all(sa.select(child).join_from(tree, child, sa.true()))
    return sa.select(tree.c.id).where(tree.c.is_open)


_HELD_TOGETHER = _held_together()


def pause(session: SessionLike, execution: ExecutionRef) -> bool:
    """Hold an execution and its linked children before their next step.

    Returns False if they were all paused already, or it has ended or been told to stop. Raises
    ExecutionNotFound.
    """
    execution_id = names.execution_id(execution)
    with joined(session) as conn:
        if retry_while_busy(conn, lambda: try_pause(conn, execution_id)):
            return True
        return _unchanged(conn, execution_id)


def resume(session: SessionLike, execution: ExecutionRef) -> bool:
    """Let an execution go on, with the linked children that were paused with it.

    Returns False if none of them is paused. Raises ExecutionNotFound.
    """
    execution_id = names.execution_id(execution)
    with joined(session) as conn:
        if retry_while_busy(conn, lambda: try_resume(conn, execution_id)):
            return True
        return _unchanged(conn, execution_id)


def _unchanged(conn: sa.Connection, execution_id: UUID) -> bool:
    if not exists(conn, execution_id):
        raise ExecutionNotFound(execution_id)
    return False


def try_pause(conn: sa.Connection, execution_id: UUID) -> list[UUID]:
    """Returns those that it has paused. Raises Busy."""
    root = {"n": 0, "id": execution_id, "token": None, "cascades": True}
    sets, deferred = lock_affected(conn, [root], POLL)
    if deferred:
        raise Busy(f"execution {execution_id}, or one that is linked to it or waits for it,")
    tree = [row for row in sets.get(0, ()) if row.depth >= 0 and not row.ended_at]
    if not (ids := [row.id for row in tree if not row.stop_status]) or execution_id not in ids:
        return []
    at = conn.scalar(_PAUSED_AT, {"p_id": execution_id}) or now(conn)
    return list(conn.scalars(_PAUSE, packed_ids(ids) | {"p_at": at}))


def held_together(conn: sa.Connection, execution_id: UUID) -> set[UUID]:
    """Those that resuming this one would let go on."""
    return set(conn.scalars(_HELD_TOGETHER, {"p_id": execution_id}))


def try_resume(conn: sa.Connection, execution_id: UUID) -> list[UUID]:
    """Returns those that it has resumed. Raises Busy."""
    locked: set[UUID] = set()
    while new := (held := held_together(conn, execution_id)) - locked:
        if busy := new - lock_ids(conn, new):
            raise Busy(f"execution {min(busy)}")
        locked |= new
    if held:
        conn.execute(_RESUME, packed_ids(held))
        maps.start_next(conn, held)
    return sorted(held)
