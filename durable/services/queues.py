"""Pausing and dropping queues."""

from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from durable.errors import QueueNotEmpty
from durable.models import Role
from durable.services.executions.cancel import cancellation
from durable.services.executions.finish import end_or_raise
from durable.services.executions.lock import lock_ids
from durable.services.executions.remove import remove_if_due
from durable.services.prune import BATCH
from durable.services.scans import Begin
from durable.sql.contention import Busy, retry_while_busy, when_free
from durable.sql.expressions import (
    NOW,
    ONE,
    Column,
    Query,
    among,
    inline,
    lateral,
    packed_ids,
    unindexed,
)
from durable.sql.routing import IS_STRAY
from durable.sql.tables import executions, queues
from durable.sql.transaction import SessionLike, joined
from durable.values import names

_e = executions.c


def pause_queue(session: SessionLike, name: str) -> None:
    """Workers stop claiming from it. What is running goes on until it ends or waits."""
    _set_paused(session, name, True)


def resume_queue(session: SessionLike, name: str) -> None:
    """Let workers take from a paused queue again."""
    _set_paused(session, name, False)


def _set_paused(session: SessionLike, name: str, paused: bool) -> None:
    row = insert(queues).values(name=names.name(name, "a queue's name"), paused=paused)
    upsert = row.on_conflict_do_update(queues.primary_key, set_={"paused": paused})
    with joined(session) as conn:
        when_free(conn, f'queue "{name}"', lambda: conn.execute(upsert))


def drop_queue(session: SessionLike, name: str, *, force: bool = False) -> int:
    """Remove a queue and its executions, in the session's transaction. Returns how many."""
    with joined(session) as conn:
        return drop_in_batches(lambda: joined(conn), name, force)


def drop_in_batches(begin: Begin, name: str, force: bool) -> int:
    """With `force`, open executions are cancelled, but compensations and their children run on."""
    # What is still on its way out of the queue, after its task, is no longer the queue's.
    in_queue: Column = (_e.queue == names.name(name, "a queue's name")) & ~IS_STRAY
    is_open = in_queue & _e.ended_at.is_(None)
    with begin() as conn:
        if not force and (count := conn.scalar(sa.select(sa.func.count()).where(is_open))):
            raise QueueNotEmpty(
                f'queue "{name}" has {count} open executions: let them end, or pass force=True '
                "to cancel them"
            )
    if not force:
        in_queue &= _e.ended_at.is_not(None)
    removed, last = 0, UUID(int=0)
    # Ids grow, so this one pass also meets the children that running executions start meanwhile.
    page = sa.select(_e.id).where(in_queue).order_by(_e.id).limit(BATCH)
    while True:
        with begin() as conn:
            if not (ids := list(conn.scalars(page.where(_e.id > last)))):
                break
            removed += retry_while_busy(conn, lambda: _drop(conn, name, ids))
            last = ids[-1]
    with begin() as conn:
        unused = ~sa.select(ONE).where(is_open).exists()
        conn.execute(sa.delete(queues).where(queues.c.name == name, unused))
    return removed


def _undoing() -> Query:
    """Those of the ids that are open, and are a compensation or descend from one."""
    kin = (_e.parent_id, _e.role)
    walk = sa.select(_e.id, *kin).where(among(_e.id), unindexed(_e.ended_at.is_(None)))
    line = walk.cte("line", recursive=True)
    parent = lateral(sa.select(*kin).where(_e.id == line.c.parent_id))
    line = line.union_all(sa.select(line.c.id, parent).join_from(line, parent, sa.true()))
    return sa.select(line.c.id).where(line.c.role == inline(Role.COMPENSATION))


_UNDOING = _undoing()


def _drop(conn: sa.Connection, name: str, ids: list[UUID]) -> int:
    spared = set(conn.scalars(_UNDOING, packed_ids(ids)))
    ids = [id_ for id_ in ids if id_ not in spared]
    reason = f'Cancelled: queue "{name}" was dropped'
    end_or_raise(conn, [cancellation(id_, reason) for id_ in ids])
    stored = list(conn.scalars(sa.select(_e.id).where(among(_e.id)), packed_ids(ids)))
    if len(lock_ids(conn, stored)) < len(stored):
        raise Busy(f'an execution of queue "{name}"')
    # One that is still stopping, or that an open parent needs, is removed once it may be.
    discard = sa.update(executions).where(among(_e.id)).values(remove_at=NOW, discarded=True)
    conn.execute(discard, packed_ids(ids))
    remove_if_due(conn, stored)
    return len(ids)
