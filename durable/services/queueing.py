"""Pausing, measuring and dropping queues."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from durable.errors import QueueNotEmpty
from durable.models import Role, Status
from durable.services.cancelling import cancellation
from durable.services.contention import Busy, patiently, without_waiting
from durable.services.ending import end_or_raise
from durable.services.joining import SessionLike, joined
from durable.services.locking import lock_ids
from durable.services.pruning import BATCH, Transactions, remove_if_due
from durable.services.reading import IS_BLOCKED
from durable.services.sql import (
    NOW,
    ONE,
    Column,
    Query,
    among,
    as_text,
    each,
    executions,
    inline,
    packed_ids,
    queues,
    unindexed,
)
from durable.services.waking import HAS_TIMER
from durable.values import names

_e = executions.c


@dataclass(frozen=True)
class QueueStats:
    """A queue's open executions. `name` is None for those whose task is not yet registered."""

    name: str | None
    paused: bool = False
    ready: int = 0  # due, and waiting for a worker or held by a limit
    delayed: int = 0  # pending but not yet due: a delay, a backoff, or another's turn
    running: int = 0
    waiting: int = 0
    oldest_wait: timedelta | None = None  # for how long the oldest ready one has been due
    blocked: int = 0  # pending until the deployed code suits them

    @property
    def pending(self) -> int:
        return self.ready + self.delayed + self.blocked


def pause_queue(session: SessionLike, name: str) -> None:
    """Workers stop claiming from it. What is running goes on until it ends or waits."""
    _set_paused(session, name, True)


def resume_queue(session: SessionLike, name: str) -> None:
    _set_paused(session, name, False)


def _set_paused(session: SessionLike, name: str, paused: bool) -> None:
    row = insert(queues).values(name=names.name(name, "a queue's name"), paused=paused)

    def attempt() -> None:
        with without_waiting(conn, f'queue "{name}"'):
            conn.execute(row.on_conflict_do_update(queues.primary_key, set_={"paused": paused}))

    with joined(session) as conn:
        patiently(conn, attempt)


def _open_counts() -> sa.Executable:
    """By queue and status. Each part reads one partial index, so history costs nothing."""
    count, oldest_wait = sa.func.count(), NOW - sa.func.min(_e.run_at)
    ready = sa.select(_e.queue, inline("ready"), count, oldest_wait).where(_e.ready)
    others = sa.select(_e.queue, as_text(_e.status), count, sa.null()).group_by(_e.queue, _e.status)
    is_in_line = _e.after_id.is_not(None) & (_e.status == inline(Status.PENDING))
    kinds = (HAS_TIMER, _e.worker_id.is_not(None), is_in_line)
    return sa.union_all(ready.group_by(_e.queue), *map(others.where, kinds))


_OPEN_COUNTS = _open_counts()
_BLOCKED_COUNTS = (
    sa.select(_e.queue, _e.ready, sa.func.count()).where(IS_BLOCKED).group_by(_e.queue, _e.ready)
)


def queue_stats(session: SessionLike) -> dict[str | None, QueueStats]:
    """Every queue that is registered or has open executions, by name."""
    fields: dict[str | None, dict[str, Any]] = defaultdict(dict)
    with joined(session) as conn:
        for name, paused in conn.execute(sa.select(queues)):
            fields[name]["paused"] = paused
        for name, kind, count, oldest_wait in conn.execute(_OPEN_COUNTS):
            field = "delayed" if kind == Status.PENDING else kind
            fields[name][field] = fields[name].get(field, 0) + count
            if kind == "ready":
                fields[name]["oldest_wait"] = oldest_wait
        for name, is_ready, count in conn.execute(_BLOCKED_COUNTS):
            counted_as = "ready" if is_ready else "delayed"
            fields[name][counted_as] = max(fields[name].get(counted_as, 0) - count, 0)
            fields[name]["blocked"] = fields[name].get("blocked", 0) + count
    in_order = sorted(fields, key=lambda name: name or "")
    return {name: QueueStats(name, **fields[name]) for name in in_order}


def drop_queue(session: SessionLike, name: str, *, force: bool = False) -> int:
    """Remove a queue and its executions, in the session's transaction. Returns how many."""
    with joined(session) as conn:
        return drop_in_batches(lambda: joined(conn), name, force)


def drop_in_batches(begin: Transactions, name: str, force: bool) -> int:
    """With `force`, open executions are cancelled, but compensations and their children run on."""
    in_queue: Column = _e.queue == names.name(name, "a queue's name")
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
            removed += patiently(conn, lambda: _drop(conn, name, ids))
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
    parent = each(sa.select(*kin).where(_e.id == line.c.parent_id))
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
