"""What operators do from the command line and the dashboard, and to which executions.

Children inherit `meta`, so an order number matches a whole tree where its root is meant.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.errors import QueueNotFound
from durable.models import OPEN, Execution, Role, Status
from durable.services.executions.cancel import cancellation
from durable.services.executions.fence import Verdict
from durable.services.executions.finish import POLL, end
from durable.services.executions.lock import exists
from durable.services.executions.remove import remove_if_due
from durable.services.queries.executions import IS_BLOCKED, Filters, conditions
from durable.services.queries.explain.wording import nearest
from durable.services.queries.stats import queue_stats
from durable.services.queues import pause_queue, resume_queue
from durable.sql.contention import INDEX_PLANS, local_settings
from durable.sql.expressions import (
    NOW,
    Row,
    among,
    interval,
    materialized,
    packed_ids,
    skip_locked,
    unindexed,
)
from durable.sql.tables import executions

_e = executions.c

TOO_LATE_TO_CANCEL = "it has already ended, or been told to stop"


class Action(NamedTuple):
    name: str
    done: str
    suits: tuple[Status, ...]
    by_default: tuple[Status, ...]  # those that a search finds when it names no status
    finds_compensations: bool

    def for_blocked(self) -> "Action":
        """Every action suits a blocked execution."""
        return self._replace(suits=(Status.PENDING,), by_default=(Status.PENDING,))

    def is_offered(self, execution: Execution | Row) -> bool:
        is_blocked = execution.status == Status.PENDING and execution.blocked_reason
        return bool(is_blocked or execution.status in self.suits) and not execution.stop_status


CANCEL = Action("cancel", "cancelled", OPEN, OPEN, finds_compensations=False)
RETRY = Action(
    "retry",
    "retried",
    (Status.FAILED, Status.CANCELLED),
    (Status.FAILED,),
    finds_compensations=True,
)


def set_paused(conn: sa.Connection, name: str, paused: bool, declared: Iterable[str] = ()) -> None:
    """Unlike `pause_queue`, it refuses an unknown name: pausing that would stop nothing."""
    known = {*filter(None, queue_stats(conn)), *declared}
    if name not in known:
        raise QueueNotFound(f'there is no queue "{name}"{nearest(name, known)}')
    (pause_queue if paused else resume_queue)(conn, name)


def by_id(conn: sa.Connection, text: str) -> UUID | None:
    """The execution whose id this is. Any other UUID may still be a key or a value in meta."""
    with suppress(ValueError):
        if exists(conn, execution_id := UUID(text.strip())):
            return execution_id
    return None


def _matches(conn: sa.Connection, searches: Sequence[Filters]) -> dict[UUID, Row]:
    """Oldest first, which puts a parent before its children."""
    columns = (
        _e.id,
        _e.parent_id,
        _e.role,
        _e.ended_at.is_(None).label("is_open"),
        IS_BLOCKED.label("is_blocked"),
    )
    found = {
        row.id: row
        for filters in searches
        for row in conn.execute(sa.select(*columns).where(*conditions(filters)))
    }
    return dict(sorted(found.items()))


def roots(conn: sa.Connection, text: str, *, with_survivors: bool = False) -> list[UUID]:
    """The top of each tree that matches. Survivors are open children of a parent that ended."""
    if execution_id := by_id(conn, text):
        return [execution_id]
    found = _matches(conn, [{"search": text}])

    def survives(row: Row) -> bool:
        is_orphan = row.is_open and not found[row.parent_id].is_open
        return bool(is_orphan and row.role != Role.COMPENSATION)

    return [
        row.id
        for row in found.values()
        if row.parent_id not in found or (with_survivors and survives(row))
    ]


def targets(conn: sa.Connection, searches: Sequence[Filters], *, compensations: bool) -> list[UUID]:
    """What any of the searches finds, less the linked children that follow their parent."""
    found = _matches(conn, searches)
    return [
        row.id
        for row in found.values()
        if not (row.role == Role.LINKED and row.parent_id in found and not row.is_blocked)
        and (compensations or row.role != Role.COMPENSATION)
    ]


def cancel_many(conn: sa.Connection, ids: Sequence[UUID], reason: str | None) -> list[Verdict]:
    """OK where this call cancelled it, BUSY where it was deferred, and otherwise GONE."""
    with local_settings(conn, INDEX_PLANS):
        return end(conn, [cancellation(each, reason) for each in ids], POLL)


def _ended_before(age: timedelta) -> sa.ColumnElement[bool]:
    return _e.ended_at < NOW - interval(sa.literal(age.total_seconds()))


def ended_before(conn: sa.Connection, age: timedelta) -> list[UUID]:
    return list(conn.scalars(sa.select(_e.id).where(_ended_before(age))))


def expire(conn: sa.Connection, ids: Sequence[UUID], age: timedelta) -> int:
    """Remove those still this old, and return how many. One that is needed goes when it may."""
    old = sa.select(_e.id).where(among(_e.id), unindexed(_ended_before(age)))
    free = materialized(skip_locked(old), "free")
    expired = sa.update(executions).where(_e.id == free.c.id).values(remove_at=NOW, discarded=True)
    with local_settings(conn, INDEX_PLANS):
        return remove_if_due(conn, conn.scalars(expired.returning(_e.id), packed_ids(ids)).all())
