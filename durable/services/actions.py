"""What operators do from the command line and the dashboard, and to which executions.

Children inherit `meta`, so an order number matches a whole tree where its root is meant.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from hashlib import sha256
from typing import Any, Literal, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import aggregate_order_by

from durable.errors import (
    ExecutionBusy,
    ExecutionNotFound,
    InvalidValue,
    NotAwaited,
    NotRetryable,
    QueueNotFound,
)
from durable.models import OPEN, Execution, Role, Status
from durable.models.execution import is_owed, is_paused, was_paused, was_replaced
from durable.services.events.emit import new_event, publish
from durable.services.executions.cancel import cancel, cancellation
from durable.services.executions.fence import Verdict
from durable.services.executions.finish import POLL, end
from durable.services.executions.fork import fork
from durable.services.executions.lock import exists, lock_one
from durable.services.executions.pause import pause, resume
from durable.services.executions.remove import remove_if_due
from durable.services.executions.retry import backing_off_among, retry
from durable.services.queries.executions import (
    IS_BLOCKED,
    IS_REPLACED,
    Filters,
    conditions,
    parse_status,
    with_whole_id,
)
from durable.services.queries.explain.wording import nearest
from durable.services.queries.remedies import awaited_events
from durable.services.queries.stats import queue_stats
from durable.services.queues import pause_queue, resume_queue
from durable.services.scans import Begin, in_batches
from durable.sql.contention import INDEX_PLANS, retry_while_busy, table_settings
from durable.sql.expressions import (
    NOW,
    Column,
    Query,
    Row,
    among,
    inline,
    interval,
    materialized,
    packed_ids,
    skip_locked,
    unindexed,
)
from durable.sql.tables import events, executions
from durable.values.display import as_plain_json

_e = executions.c

TOO_LATE_TO_CANCEL = "it has already ended, or been told to stop"
ALREADY_RETRIED = "it has been retried already"
ALREADY_TRIED = "it has been tried since"
NOT_PAUSED = "it is not paused"
_CANCELS_A_COMMIT = 200
_STATES: tuple[Literal["paused", "backing_off"], ...] = ("paused", "backing_off")

Outcomes = Iterator[tuple[UUID, str | None]]
"""Each execution, with why nothing was done to it, or None."""


class Action(NamedTuple):
    name: str
    done: str
    suits: tuple[Status, ...]
    by_default: tuple[Status, ...]  # those that a search finds when it names no status
    finds_compensations: bool
    needs: Literal["paused", "unpaused", "backing off", None] = None

    def narrowed(self, filters: Filters) -> Filters:
        """A search for those of its matches that it acts on."""
        narrow: Filters = {"status": self.statuses_for(filters), "dismissed": False}
        if self.needs:
            narrow["paused"] = self.needs == "paused"
        if self.needs == "backing off":
            narrow["backing_off"] = True
        if any(filters.get(name) not in (None, narrow[name]) for name in _STATES if name in narrow):
            narrow["status"] = []  # the search rules out what the action needs
        return filters | narrow

    def _has_what_it_needs(self, execution: Execution | Row, backing_off: Container[UUID]) -> bool:
        if self.needs == "backing off" and execution.id not in backing_off:
            return False
        return self.needs is None or was_paused(execution) == (self.needs == "paused")

    def statuses_for(self, filters: Filters) -> list[Status]:
        """Those that it acts on among a search's matches. Raises InvalidValue for any other."""
        suits, by_default = self.suits, self.by_default
        if filters.get("blocked") or filters.get("counted_as") == "blocked":
            suits = by_default = (Status.PENDING,)  # every action suits a blocked execution
        given = filters.get("status") or by_default
        statuses = [parse_status(each) for each in ([given] if isinstance(given, str) else given)]
        if unsuited := set(statuses) - set(suits):
            raise InvalidValue(
                f"cannot {self.name} a {min(unsuited)} execution: "
                f"--status takes {' or '.join(suits)}"
            )
        return statuses

    def finds(self, filters: Filters, execution: Execution, backing_off: Container[UUID]) -> bool:
        """Whether it would take this one of a search's matches, given `backing_off_among` them."""
        try:
            is_found = execution.status in self.statuses_for(filters) and not execution.is_dismissed
        except InvalidValue:
            return False
        is_found = is_found and not was_replaced(execution)
        is_found = is_found and self._has_what_it_needs(execution, backing_off)
        return is_found and (self.finds_compensations or execution.role != Role.COMPENSATION)

    def is_offered(self, execution: Execution | Row, backing_off: Container[UUID] = ()) -> bool:
        is_blocked = execution.status == Status.PENDING and execution.blocked_reason
        suits = bool(is_blocked or execution.status in self.suits) and not execution.stop_status
        return suits and self._has_what_it_needs(execution, backing_off)


CANCEL = Action("cancel", "cancelled", OPEN, OPEN, finds_compensations=False)
RETRY = Action(
    "retry",
    "retried",
    (Status.FAILED, Status.CANCELLED),
    (Status.FAILED,),
    finds_compensations=True,
)
_IDLE = (Status.PENDING, Status.WAITING)
TRY_NOW = RETRY._replace(suits=_IDLE, by_default=_IDLE, needs="backing off")
PAUSE = Action("pause", "paused", OPEN, OPEN, finds_compensations=False, needs="unpaused")
RESUME = Action("resume", "resumed", OPEN, OPEN, finds_compensations=True, needs="paused")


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


def _matching(conn: sa.Connection, filters: Filters) -> Query:
    flags = _e.ended_at.is_(None).label("is_open"), IS_BLOCKED.label("is_blocked")
    rows = sa.select(_e.id, _e.parent_id, _e.role, _e.paused_at, *flags)
    return rows.where(*conditions(with_whole_id(conn, filters)))


def roots(conn: sa.Connection, text: str, *, with_survivors: bool = False) -> list[UUID]:
    """The top of each tree that matches. Survivors are open children of a parent that ended."""
    if execution_id := by_id(conn, text):
        return [execution_id]
    unordered = conn.execute(_matching(conn, {"search": text}))
    found = {row.id: row for row in sorted(unordered, key=lambda row: row.id)}

    def survives(row: Row) -> bool:
        is_orphan = row.is_open and not found[row.parent_id].is_open
        return bool(is_orphan and row.role != Role.COMPENSATION)

    return [
        row.id
        for row in found.values()
        if row.parent_id not in found or (with_survivors and survives(row))
    ]


def targets(
    conn: sa.Connection, action: Action, searches: Sequence[Filters], limit: int | None = None
) -> tuple[list[UUID], int]:
    """What any of the searches finds, and how many matches it has read, up to `limit` for each.

    They come oldest first, which puts a parent before its children. It leaves out the linked
    children that follow their parent, and for a cancel or a pause, compensations. What has been
    replaced is no match.
    """
    if not searches:
        return [], 0
    is_spent = IS_REPLACED & _e.ended_at.is_not(None)
    parts = [_matching(conn, action.narrowed(it)).where(~is_spent) for it in searches]
    parts = [part.order_by(_e.id).limit(limit) if limit else part for part in parts]
    found = materialized(sa.select(sa.union(*parts).subquery()), "found")
    f, parent = found.c, found.alias("parent")
    follows: Column = (f.role == inline(Role.LINKED)) & parent.c.id.is_not(None)
    if action.needs == "paused":
        follows &= f.paused_at == parent.c.paused_at
    elif action.needs == "backing off":
        follows = sa.false()
    elif action.needs is None:
        follows &= ~f.is_blocked
    is_kept: Column = follows.is_not(True)
    if not action.finds_compensations:
        is_kept &= f.role.is_distinct_from(inline(Role.COMPENSATION))
    ids = sa.func.array_agg(aggregate_order_by(f.id, f.id)).filter(is_kept)
    with_parents = found.outerjoin(parent, parent.c.id == f.parent_id)
    kept, read = conn.execute(sa.select(ids, sa.func.count()).select_from(with_parents)).one()
    return list(kept or ()), read


def cancel_each(begin: Begin, ids: Sequence[UUID], reason: str | None) -> Outcomes:
    """It commits as it goes, and leaves those that are busy for last."""
    busy = []
    for batch in in_batches(ids, _CANCELS_A_COMMIT):
        with begin() as conn:
            verdicts = cancel_many(conn, batch, reason)
        for each, verdict in zip(batch, verdicts, strict=True):
            if verdict == Verdict.BUSY:
                busy.append(each)
            else:
                yield each, None if verdict == Verdict.OK else TOO_LATE_TO_CANCEL
    yield from _each(begin, busy, partial(cancel, reason=reason), TOO_LATE_TO_CANCEL)


def refusal(execution_id: UUID, why: str) -> str:
    is_named = str(execution_id) in why
    return f"Skipped: {why}" if is_named else f"Skipped execution {execution_id}: {why}"


def cancelled_among(conn: sa.Connection, ids: Iterable[UUID]) -> set[UUID]:
    """Those that are cancelled, or will be once they have stopped."""
    outcome = sa.func.coalesce(_e.stop_status, _e.status)
    theirs = sa.select(_e.id).where(among(_e.id), outcome == Status.CANCELLED)
    return set(conn.scalars(theirs, packed_ids(ids)))


def paused_among(conn: sa.Connection, ids: Iterable[UUID]) -> set[UUID]:
    return set(conn.scalars(sa.select(_e.id).where(among(_e.id), is_paused(_e)), packed_ids(ids)))


def runs_of(conn: sa.Connection, ids: Sequence[UUID]) -> list[int]:
    """In the order of `ids`, for `try_now_each`."""
    rows = conn.execute(sa.select(_e.id, _e.runs).where(among(_e.id)), packed_ids(ids))
    runs = {row.id: row.runs for row in rows}
    return [runs.get(each, 0) for each in ids]


def retry_each(
    begin: Begin,
    ids: Iterable[UUID],
    from_step: str | None = None,
    seen_at: datetime | None = None,
    force: bool = False,
) -> Outcomes:
    """It commits as it goes."""
    for each in ids:
        why = None
        try:
            with begin() as conn:
                if not retry_once(conn, each, from_step, seen_at, force):
                    why = ALREADY_RETRIED
        except (NotRetryable, ExecutionBusy, ExecutionNotFound) as error:
            why = str(error)
        yield each, why


def try_now_each(begin: Begin, ids: Iterable[UUID], runs: int | None = None) -> Outcomes:
    """Unlike a retry, it reopens none that has failed meanwhile.

    Give the `runs` that the operator saw, and a second click spends no further attempt.
    """

    def try_now(conn: sa.Connection, execution_id: UUID) -> bool:
        row = retry_while_busy(conn, lambda: lock_one(conn, execution_id))
        if row and not (backing_off_among(conn, [row.id]) and runs in (None, row.runs)):
            return False
        retry(conn, execution_id)
        return True

    return _each(begin, ids, try_now, ALREADY_TRIED)


def pause_each(begin: Begin, ids: Iterable[UUID]) -> Outcomes:
    return _each(begin, ids, pause, "it is paused already, has ended, or has been told to stop")


def resume_each(begin: Begin, ids: Iterable[UUID]) -> Outcomes:
    return _each(begin, ids, resume, NOT_PAUSED)


def _each(
    begin: Begin, ids: Iterable[UUID], act: Callable[[sa.Connection, UUID], bool], if_not: str
) -> Outcomes:
    """It commits as it goes."""
    for each in ids:
        try:
            with begin() as conn:
                why = None if act(conn, each) else if_not
        except (NotRetryable, ExecutionBusy, ExecutionNotFound) as error:
            why = str(error)
        yield each, why


def retry_once(
    conn: sa.Connection,
    execution_id: UUID,
    from_step: str | None,
    seen_at: datetime | None,
    force: bool,
) -> bool:
    """False if it has run on since the operator saw it, as it has after the first of two clicks."""
    if seen_at and (row := retry_while_busy(conn, lambda: lock_one(conn, execution_id))):
        has_run_on = row.ended_at > seen_at if row.ended_at else not RETRY.is_offered(row)
        if has_run_on:
            return False
    retry(conn, execution_id, from_step=from_step, force=force)
    return True


def fork_once(
    conn: sa.Connection, execution_id: UUID, from_step: str, seen_at: datetime | None
) -> tuple[UUID, bool]:
    """The fork, and whether it is new. One made since the operator looked is not made again."""
    if seen_at and retry_while_busy(conn, lambda: lock_one(conn, execution_id)):
        since = sa.select(_e.id).where(_e.forked_from == execution_id, _e.created_at > seen_at)
        if made := conn.scalar(since.order_by(_e.id).limit(1)):
            return made, False
    return fork(conn, execution_id, from_step), True


def send_awaited(
    conn: sa.Connection, execution_id: UUID, key: str, payload: Any, seen_at: datetime | None
) -> bool:
    """Send it the event that its subscription `key` awaits. A repeat does nothing, and is False."""
    once = f"operator:{sha256(repr((key, payload, seen_at)).encode()).hexdigest()}"
    sent = sa.exists().where(events.c.recipient_id == execution_id, events.c.dedupe_key == once)
    if conn.scalar(sa.select(sent)):
        return False
    awaited = next((it for it in awaited_events(conn, execution_id) if it.key == key), None)
    if awaited is None:
        raise NotAwaited("it is not waiting for that event now, so nothing was sent")
    event = new_event(awaited.event, payload, execution_id, once if seen_at else None, None)
    if not awaited.tags.items() <= event["tags"].items():
        raise InvalidValue(
            f"that payload would not wake it, so nothing was sent: it must have the fields "
            f"{as_plain_json(awaited.match)}"
        )
    publish(conn, event)
    return True


def cancel_many(conn: sa.Connection, ids: Sequence[UUID], reason: str | None) -> list[Verdict]:
    """OK where this call cancelled it, BUSY where it was deferred, and otherwise GONE."""
    with table_settings(conn, INDEX_PLANS):
        return end(conn, [cancellation(each, reason) for each in ids], POLL)


def _ended_before(age: timedelta) -> sa.ColumnElement[bool]:
    return _e.ended_at < NOW - interval(sa.literal(age.total_seconds()))


def ended_before(conn: sa.Connection, age: timedelta) -> dict[UUID, bool]:
    """Each with whether it is a compensation that is still owed."""
    rows = conn.execute(
        sa.select(_e.id, is_owed(_e).is_(True).label("is_owed")).where(_ended_before(age))
    )
    return {row.id: row.is_owed for row in rows}


def expire(conn: sa.Connection, ids: Sequence[UUID], age: timedelta) -> int:
    """Remove those still this old, and return how many. One that is needed goes when it may."""
    old = sa.select(_e.id).where(among(_e.id), unindexed(_ended_before(age)))
    free = materialized(skip_locked(old), "free")
    expired = sa.update(executions).where(_e.id == free.c.id).values(remove_at=NOW, discarded=True)
    with table_settings(conn, INDEX_PLANS):
        return remove_if_due(conn, conn.scalars(expired.returning(_e.id), packed_ids(ids)).all())
