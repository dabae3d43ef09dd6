"""Removing what a survey found, a batch at a time.

Each row goes before the one that led to it, so that after a crash the same call finds the rest.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from durable.models import UNSUCCESSFUL, Cause
from durable.services.entities.lines import hold_lines
from durable.services.erasure.survey import Member, Survey, one_of
from durable.services.events import terms
from durable.services.locks import lock_all, remove_unlocked
from durable.services.permits.room import IS_OFFER
from durable.services.scans import Begin, in_batches, scan
from durable.sql.contention import Busy, retry_while_busy
from durable.sql.expressions import ONE, Column
from durable.sql.tables import (
    entities,
    events,
    executions,
    firings,
    limits,
    open_turns,
    permits,
    receipts,
    schedules,
    throttles,
)

REASON = "Cancelled: erased"
BATCH = 200
_MOST_ROWS = 50_000  # steps and stream items, past which a batch takes no further execution
_e, _v = executions.c, events.c


class Outdated(Exception):
    """An execution has been retried or invoked since the survey."""


def _commit(begin: Begin, change: Callable[..., None], *arguments: Any) -> None:
    with begin() as conn:
        retry_while_busy(conn, partial(change, conn, *arguments))


def freeze(begin: Begin, survey: Survey) -> None:
    """Have `retry` refuse them: a tree that has lost some rows must never run again.

    Raises Outdated.
    """
    for ids in in_batches(survey.met(executions), BATCH):
        _commit(begin, _freeze, ids, survey.members)


def _freeze(conn: sa.Connection, ids: list[UUID], members: dict[UUID, Member]) -> None:
    _hold(conn, ids, members)
    may_be_retried = sa.update(executions).where(_e.id.in_(ids), _e.status.in_(UNSUCCESSFUL))
    conn.execute(may_be_retried.values(stop_cause=Cause.REPLACED))


def _hold(conn: sa.Connection, ids: list[UUID], members: dict[UUID, Member]) -> None:
    """Lock them, and see that they are as they were."""
    lock_all(conn, executions, _e.id.in_(ids))
    for id_, ended_at in conn.execute(sa.select(_e.id, _e.ended_at).where(_e.id.in_(ids))).all():
        if id_ not in members or ended_at != members[id_].ended_at:
            raise Outdated


def remove(begin: Begin, survey: Survey, removed: Callable[[list[UUID]], None]) -> None:
    """`removed` hears of each batch of executions or events that has gone. Raises Outdated."""
    if survey.subject.entity:  # first, or they would keep adding calls
        _commit(begin, _remove_timers, *survey.subject.entity)
    throttle = sa.tuple_(throttles.c.task, throttles.c.key, throttles.c.execution_id)
    for batch in in_batches(survey.throttles, BATCH):
        _commit(begin, _delete, throttles, throttle.in_(batch))
    for table, run in groupby(reversed(survey.trail), survey.trail.get):
        for ids in _weighed(list(run), survey.members):
            if table is events:
                _commit(begin, _remove_events, ids)
            else:
                _commit(begin, _remove_executions, ids, survey.members)
            removed(ids)
    _remove_receipts(begin, survey)
    if survey.subject.entity:
        _commit(begin, _remove_state, *survey.subject.entity)


def _weighed(ids: list[UUID], members: dict[UUID, Member]) -> Iterator[list[UUID]]:
    batch: list[UUID] = []
    rows = 0
    for id_ in ids:
        batch.append(id_)
        rows += each.steps + each.stream_items if (each := members.get(id_)) else 0
        if len(batch) == BATCH or rows >= _MOST_ROWS:
            yield batch
            batch, rows = [], 0
    if batch:
        yield batch


def _delete(conn: sa.Connection, table: sa.Table, condition: Column) -> None:
    lock_all(conn, table, condition)
    conn.execute(sa.delete(table).where(condition))


def _remove_executions(conn: sa.Connection, ids: list[UUID], members: dict[UUID, Member]) -> None:
    _hold(conn, ids, members)
    theirs = permits.c.execution_id.in_(ids)
    lock_all(conn, permits, theirs)  # a chore deletes dead ones without their execution's lock
    allowances = set(conn.scalars(sa.select(permits.c.limit_id).where(theirs)))
    gone = sa.delete(executions).where(_e.id.in_(ids)).returning(_e.entity, _e.entity_id)
    if lines := {(entity, id_) for entity, id_ in conn.execute(gone) if entity}:
        _remove_open_turns(conn, lines)
    if allowances:
        # An allowance holds its key. Whoever adds a ticket writes its row, so lock, then look.
        lock_all(conn, limits, these := limits.c.id.in_(allowances))
        has_line = sa.exists().where(
            permits.c.limit_id == limits.c.id, permits.c.offered_at.is_(None)
        )
        has_offer = sa.exists().where(permits.c.limit_id == limits.c.id, IS_OFFER)
        conn.execute(sa.delete(limits).where(these, ~has_line, ~has_offer))


def _open_calls(entity: Column | str, entity_id: Column | str) -> sa.Exists:
    its = (_e.entity == entity, _e.entity_id == entity_id, _e.ended_at.is_(None))
    return sa.select(ONE).where(*its).exists()


def _remove_open_turns(conn: sa.Connection, lines: set[tuple[str, str]]) -> None:
    """Of the lines that are empty. A worker has any that is locked, and is about to delete it."""
    t = open_turns.c
    these = sa.tuple_(t.entity, t.entity_id).in_(lines)
    conn.execute(remove_unlocked(open_turns, these, ~_open_calls(t.entity, t.entity_id)))


def _remove_events(conn: sa.Connection, ids: list[UUID]) -> None:
    lock_all(conn, events, _v.id.in_(ids))
    _delete(conn, firings, firings.c.event_id.in_(ids))
    gone = (
        sa.delete(events)
        .where(_v.id.in_(ids))
        .returning(_v.id, _v.name, _v.tags, _v.recipient_id, _v.emitted_at)
        .cte("removed")
    )
    conn.execute(terms.unlisting(gone).add_cte(gone))


def _remove_receipts(begin: Begin, survey: Survey) -> None:
    """Those of other executions. Last, since without its receipt an event would be read again."""
    if not (event_ids := survey.met(events)):
        return
    r = receipts.c
    query = sa.select(r.execution_id, r.event_id).where(one_of(r.event_id, event_ids))
    for keys in in_batches(map(tuple, scan(begin, receipts, query)), BATCH):
        _commit(begin, _remove_receipts_by_key, keys)


def _remove_receipts_by_key(conn: sa.Connection, keys: list[tuple[UUID, UUID]]) -> None:
    lock_all(conn, executions, _e.id.in_({reader for reader, _ in keys}))
    _delete(conn, receipts, sa.tuple_(receipts.c.execution_id, receipts.c.event_id).in_(keys))


def _remove_timers(conn: sa.Connection, entity: str, entity_id: str) -> None:
    _delete(conn, schedules, (schedules.c.entity == entity) & (schedules.c.entity_id == entity_id))


def _remove_state(conn: sa.Connection, entity: str, entity_id: str) -> None:
    # Under the lock that gives turns, so that no call can start from the state and write it back.
    if not hold_lines(conn):
        raise Busy("the entity's line")
    _remove_timers(conn, entity, entity_id)  # before we look, as one may be firing
    if conn.scalar(sa.select(_open_calls(entity, entity_id))):
        raise Outdated
    _delete(conn, entities, (entities.c.name == entity) & (entities.c.id == entity_id))
    _remove_open_turns(conn, {(entity, entity_id)})
