"""Retention: removing what has expired and nobody needs, a small batch at a time."""

from collections.abc import Callable, Collection, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from durable.models import Status
from durable.services.events import terms
from durable.services.executions.remove import remove_if_due
from durable.services.executions.wake import HAS_TIMER
from durable.services.leases import RESERVED_PREFIX
from durable.services.locks import remove_unlocked
from durable.services.retention import follow_changes, restamp
from durable.services.runs.generations import SPENT
from durable.services.scans import Begin
from durable.sql.expressions import (
    FIRST_ID,
    LEASE_NOW,
    NOW,
    ONE,
    Column,
    Query,
    Timestamp,
    among,
    found,
    inline,
    interval,
    looked_up,
    packed_ids,
    parameter,
    seconds,
    unindexed,
)
from durable.sql.tables import (
    events,
    executions,
    firings,
    leases,
    receipts,
    retention_changes,
    starts,
    subscriptions,
    throttles,
)

BATCH = 500
_e, _v = executions.c, events.c


def _event_is_expendable() -> sa.ColumnElement[bool]:
    # Until it has completed, a retry may have the recipient read any of its events again.
    may_be_read = sa.select(ONE).where(
        _e.id == _v.recipient_id, _e.status != inline(Status.COMPLETED)
    )
    its_receipt = (receipts.c.execution_id == _v.recipient_id) & (receipts.c.event_id == _v.id)
    is_spent = sa.select(ONE).where(its_receipt, receipts.c.key == inline(SPENT))
    return sa.and_(
        unindexed(_v.delivered),
        _v.tags.is_not(None),
        ~found(may_be_read) | found(is_spent),
        ~found(sa.select(ONE).where(firings.c.event_id == _v.id)),
    )


def _remove_events() -> Query:
    removed = (
        remove_unlocked(events, among(_v.id), _event_is_expendable())
        .returning(_v.id, _v.name, _v.tags, _v.recipient_id, _v.emitted_at)
        .cte("removed")
    )
    unlisted = terms.unlisting(removed).cte("unlisted")
    its_receipt = (
        looked_up(receipts.c.execution_id, removed.c.recipient_id),
        looked_up(receipts.c.event_id, removed.c.id),
    )
    spent = sa.delete(receipts).where(*its_receipt).cte("spent")
    return sa.select(sa.func.count()).select_from(removed).add_cte(unlisted, spent)


def _page(table: sa.Table, age: Column, *conditions: Column) -> Query:
    """Paged by key, so that rows which must be kept are passed only once."""
    cursor = sa.tuple_(parameter("at", Timestamp), parameter("id", sa.Uuid))
    return (
        sa.select(age, table.c.id)
        .where(*conditions, sa.tuple_(age, table.c.id) > cursor)
        .order_by(age, table.c.id)
        .limit(inline(BATCH))
    )


def _looked_back_to() -> Query:
    """The earliest time from which an open execution may read. Each part reads one index."""
    kinds = (_e.ready, HAS_TIMER, _e.worker_id.is_not(None), _e.after_id.is_not(None))
    invoked = sa.select(sa.func.min(_e.events_since)).where(unindexed(_e.ended_at.is_(None)))
    s = subscriptions.c
    parts = [
        *map(invoked.where, kinds),
        sa.select(sa.func.min(s.since)).where(s.event.is_not(None)),
    ]
    earliest = sa.func.least(*(part.scalar_subquery() for part in parts), NOW, type_=Timestamp)
    return sa.select(earliest)


_event_cutoff = NOW - interval(parameter("retention", sa.Double))
_is_old, _is_broadcast = _v.emitted_at <= _event_cutoff, _v.recipient_id.is_(None)
_is_out_of_reach = _v.emitted_at < parameter("looked_back_to", Timestamp)
_EXPIRED_EXECUTIONS = _page(executions, _e.remove_at, _e.remove_at <= NOW)
_EXPIRED_BROADCASTS = _page(events, _v.emitted_at, _is_old, _is_broadcast, _is_out_of_reach)
_EXPIRED_ADDRESSED = _page(events, _v.emitted_at, _is_old, ~_is_broadcast)
_REMOVE_EVENTS, _LOOKED_BACK_TO = _remove_events(), _looked_back_to()
# Left by a holder that died. A worker's is removed by the recovery of its claims.
_is_abandoned = (leases.c.expires_at <= LEASE_NOW) & ~sa.func.starts_with(
    leases.c.name, inline(RESERVED_PREFIX), type_=sa.Boolean
)
_REMOVE_LAPSED = {
    throttles.name: remove_unlocked(throttles, throttles.c.until <= NOW, most=BATCH),
    starts.name: remove_unlocked(starts, starts.c.counts_until <= NOW, most=BATCH),
    leases.name: remove_unlocked(leases, _is_abandoned, most=BATCH),
}


def _oldest(age: Column, *conditions: Column) -> Column:
    ages = sa.select(age).where(age.is_not(None), *conditions)
    return ages.order_by(age).limit(ONE).scalar_subquery()


_ANYTHING_EXPIRED = sa.select(
    (_oldest(_e.remove_at) <= NOW)
    | (_oldest(_v.emitted_at, _is_broadcast) <= _event_cutoff)
    | (_oldest(_v.emitted_at, ~_is_broadcast) <= _event_cutoff)
    | (_oldest(throttles.c.until) <= NOW)
    | (_oldest(starts.c.counts_until) <= NOW)
    | sa.select(ONE).where(_is_abandoned).exists()
    | sa.select(retention_changes).exists()
)


def anything_expired(conn: sa.Connection, event_retention: timedelta | None) -> bool:
    return bool(conn.scalar(_ANYTHING_EXPIRED, {"p_retention": seconds(event_retention)}))


def prune_batches(begin: Begin, event_retention: timedelta | None) -> Iterator[tuple[str, int]]:
    """Each step of the iterator commits one batch, and yields its table and how many it removed."""
    while True:
        with begin() as conn:
            if not follow_changes(conn):
                break
        yield executions.name, 0
    yield from _prune(begin, executions, _EXPIRED_EXECUTIONS, _remove_or_restamp)
    if event_retention is not None:
        yield from _prune_events(begin, event_retention)
    for table, remove in _REMOVE_LAPSED.items():
        removed = BATCH
        while removed == BATCH:
            with begin() as conn:
                removed = conn.execute(remove).rowcount
            yield table, removed


def _remove_or_restamp(conn: sa.Connection, ids: Collection[UUID]) -> int:
    if (removed := remove_if_due(conn, ids)) < len(ids):
        restamp(conn, ids)  # a worker with the old code may have ended one
    return removed


def _prune_events(begin: Begin, retention: timedelta) -> Iterator[tuple[str, int]]:
    def remove(conn: sa.Connection, ids: Collection[UUID]) -> int:
        return int(conn.execute(_REMOVE_EVENTS, packed_ids(ids)).scalar_one())

    age = seconds(retention)
    yield from _prune(begin, events, _EXPIRED_ADDRESSED, remove, p_retention=age)
    with begin() as conn:
        reach = conn.scalar(_LOOKED_BACK_TO)
    yield from _prune(
        begin, events, _EXPIRED_BROADCASTS, remove, p_retention=age, p_looked_back_to=reach
    )


def _prune(
    begin: Begin,
    table: sa.Table,
    page: Query,
    remove: Callable[[sa.Connection, Collection[UUID]], int],
    **parameters: Any,
) -> Iterator[tuple[str, int]]:
    at, last = datetime(1, 1, 2, tzinfo=UTC), FIRST_ID
    while True:
        with begin() as conn:
            expired = conn.execute(page, {"p_at": at, "p_id": last, **parameters}).all()
            if not expired:
                return
            removed = remove(conn, [row.id for row in expired])
        yield table.name, removed
        at, last = expired[-1]
