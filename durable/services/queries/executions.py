"""Reading executions. What these return is detached, and stays readable after the call."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple, TypedDict, Unpack
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import Session, selectinload

from durable.errors import ConfigurationError, ExecutionNotFound, InvalidValue
from durable.models import Execution, Status
from durable.models.execution import is_backing_off, is_dismissed, is_owed, is_paused, is_replaced
from durable.services.executions.retry import BACKS_OFF_BESIDE_A_LIMIT
from durable.services.executions.wake import HAS_TIMER
from durable.services.queries.causes import error_excerpt, error_group
from durable.services.queries.search import error_holds, has_field, is_found_by, spelled_out
from durable.services.workers.rescue import lease_of
from durable.sql.contention import table_settings
from durable.sql.expressions import (
    LEASE_NOW,
    NOW,
    ONE,
    Column,
    Query,
    found,
    inline,
    lateral,
    materialized,
    parameter,
)
from durable.sql.tables import executions, leases, permits
from durable.sql.transaction import SessionLike, joined
from durable.tasks import TaskRef, task_name
from durable.values import names
from durable.values.durations import moment
from durable.values.names import EntityId, ExecutionRef

_e = executions.c
_WITH_DETAILS = (selectinload(Execution.steps), selectinload(Execution.subscriptions))
_RECENT, _MOST_SORTED = 20_000, 100_000
MOST_COUNTED = 25_000
_MOST_COUNTED_SLOWLY = 5_000  # where each row's meta or error has to be taken apart
_LOOKUPS = (  # the filters that an index serves
    *("search", "fields", "meta", "dedupe_key", "parent", "entity_id", "blocked", "owed"),
    *("counted_as", "error_group", "ended_since", "ended_until", "paused", "backing_off"),
)
# Implied by each status, and spelled as the partial indexes are, so that history is not read.
_INDEXED_STATUSES = {
    Status.PENDING: sa.or_(_e.ready, HAS_TIMER, _e.after_id.is_not(None)),
    Status.RUNNING: _e.worker_id.is_not(None),
    Status.WAITING: HAS_TIMER,
}
# The reason stays on the row while the execution is tried again.
IS_BLOCKED = _e.blocked_reason.is_not(None) & (_e.status == inline(Status.PENDING))
IS_REPLACED = is_replaced(_e)
# What has been settled by hand, or taken over by another execution, needs nothing more.
IS_FAILURE = (_e.status == inline(Status.FAILED)) & ~is_dismissed(_e) & ~IS_REPLACED
IS_FAILING = sa.or_(
    (_e.status == inline(Status.FAILED)) & ~IS_REPLACED,
    _e.ended_at.is_(None) & ((_e.attempts > inline(0)) | IS_BLOCKED),
)
IS_OWED = is_owed(_e) & (_e.status == inline(Status.FAILED))
# Found from the lines of the limits, so that no other waiting execution is read.
_its = sa.select(_e.id).where(_e.id == permits.c.execution_id, BACKS_OFF_BESIDE_A_LIMIT)
_line = lateral(_its.correlate(permits))
_beside_a_limit = sa.select(_line).join_from(permits, _line, sa.true()).correlate(None)
IS_BACKING_OFF = (_INDEXED_STATUSES[Status.PENDING] & is_backing_off(_e)) | (
    _e.id == sa.any_(sa.func.array(_beside_a_limit.scalar_subquery()))
)
_its_lease = (leases.c.name == lease_of(_e.worker_id)) & (leases.c.expires_at > LEASE_NOW)
HAS_LIVE_WORKER = found(sa.select(ONE).where(_its_lease).correlate(executions))
IS_DUE = _e.run_at <= NOW
IS_IN_TURN = _e.after_id.is_not(None) & (_e.status == inline(Status.PENDING))
_is_claimed, _is_early = _e.worker_id.is_not(None), HAS_TIMER & IS_DUE.is_not(True)
_COUNTED_AS = {
    "ready": sa.or_(_e.ready, HAS_TIMER & IS_DUE, _is_claimed & ~HAS_LIVE_WORKER) & ~IS_BLOCKED,
    "delayed": ((_is_early & (_e.status == inline(Status.PENDING))) | IS_IN_TURN) & ~IS_BLOCKED,
    "blocked": IS_BLOCKED,
    "running": _is_claimed & HAS_LIVE_WORKER,
    "waiting": _is_early & (_e.status == inline(Status.WAITING)),
}
_TASK = sa.select(_e.task).where(_e.id == parameter("id", sa.Uuid))
_ANY_IS_BLOCKED = sa.select(
    found(sa.select(ONE).where(IS_BLOCKED)) | found(sa.select(ONE).where(is_paused(_e)))
)


class Filters(TypedDict, total=False):
    status: str | Iterable[str] | None
    task: TaskRef | None
    queue: str | None
    search: str | None  # an id, a dedupe key, `key=value` in meta, or a value under any meta key
    fields: Mapping[str, str] | None  # as `meta`, with values as typed: "7" also finds 7
    parent: ExecutionRef | None
    dedupe_key: str | None
    meta: Mapping[str, Any] | None  # these fields have these values
    since: datetime | None  # created at or after
    until: datetime | None  # created before
    ended_since: datetime | None
    ended_until: datetime | None
    blocked: bool | None
    paused: bool | None
    backing_off: bool | None  # its last try failed or snoozed, and the next has not begun
    counted_as: str | None  # a count of QueueStats: ready, delayed, blocked, running or waiting
    unrouted: bool | None  # it has no queue, as no worker has declared its task
    owed: bool | None  # a compensation that failed, and that no operator has dismissed
    dismissed: bool | None  # a compensation whose step an operator has undone by hand
    error: str | None  # a part of its error's text, in any case
    error_group: str | None  # as `durable failures` gives it
    entity: str | None  # calls to this kind of entity, and their compensations
    entity_id: EntityId | None


@contextmanager
def reading(session: SessionLike) -> Iterator[Session]:
    """A Session of our own on the caller's transaction, so that theirs caches nothing stale."""
    with joined(session) as conn:
        if not conn.in_transaction():
            conn.begin()
        with Session(conn, join_transaction_mode="rollback_only") as reader:
            yield reader


def get_execution(session: SessionLike, execution: ExecutionRef) -> Execution:
    """The execution, with its `steps` and `subscriptions`. Raises ExecutionNotFound."""
    execution_id = names.execution_id(execution)
    with reading(session) as reader:
        if (stored := reader.get(Execution, execution_id, options=_WITH_DETAILS)) is None:
            raise ExecutionNotFound(execution_id)
        return stored


def list_executions(
    session: SessionLike,
    *,
    limit: int = 100,
    after: ExecutionRef | None = None,
    **filters: Unpack[Filters],
) -> list[Execution]:
    """A page of executions, newest first. For the next page, pass the last one as `after`."""
    with reading(session) as reader:
        page = newest(reader, with_whole_id(reader.connection(), filters), limit, after)
        return list(reader.scalars(page.options(*_WITH_DETAILS)))


def newest(
    reader: Session,
    filters: Filters,
    limit: int,
    after: ExecutionRef | None = None,
    also: Sequence[Column] = (),
) -> Query:
    """The statement for a page of `Execution`s."""
    if (statuses := _statuses(filters)) is not None:
        filters = filters | {"status": statuses}  # an iterator can be read only once
    limit, where = names.whole_number(limit, "limit"), [*conditions(filters), *also]
    older = [] if after is None else [_e.id < names.execution_id(after)]
    if where:
        conn, ids = reader.connection(), sa.select(_e.id).where(*older)
        page = _page_of_long_history(conn, ids, where, limit, _is_indexed(filters))
        if page is not None:
            where = [_e.id == sa.any_(sa.literal(list(page), ARRAY(sa.Uuid)))]
    return sa.select(Execution).where(*where, *older).order_by(_e.id.desc()).limit(limit)


def with_whole_id(conn: sa.Connection, filters: Filters) -> Filters:
    """If it searches for the short id that a page shows."""
    text = filters.get("search")
    return filters | {"search": spelled_out(conn, text)} if text else filters


class Census(NamedTuple):
    matches: int
    is_more: bool  # it stopped counting there
    page: list[UUID]  # the newest of those counted


def census(conn: sa.Connection, filters: Filters, limit: int, after: ExecutionRef | None) -> Census:
    """One pass counts the matches and, unless there are too many, finds a page of them."""
    is_slow = any(filters.get(name) for name in ("search", "fields", "error", "error_group"))
    # With no index, stopping sooner would mean reading the table again for the page.
    where = conditions(filters)
    most = _MOST_SORTED if where and not _is_indexed(filters) else MOST_COUNTED
    most = _MOST_COUNTED_SLOWLY if is_slow else most
    some = materialized(sa.select(_e.id).where(*where).limit(inline(most + 1)), "some")
    older = [] if after is None else [some.c.id < names.execution_id(after)]
    page = sa.select(some.c.id).where(*older).order_by(some.c.id.desc()).limit(limit)
    count = sa.select(sa.func.count()).select_from(some).scalar_subquery()
    with table_settings(conn, {"enable_seqscan": "off" if _is_indexed(filters) else "on"}):
        matches, ids = conn.execute(sa.select(count, sa.func.array(page.scalar_subquery()))).one()
    return Census(min(matches, most), matches > most, ids)


def _page_of_long_history(
    conn: sa.Connection, ids: Query, where: Sequence[Column], limit: int, is_indexed: bool
) -> Sequence[UUID] | None:
    """None where walking back from the newest is quick: a short history, or very many matches.

    The planner takes matches to be spread evenly, and would walk the whole history for ones
    that are rare or old. So walk only the recent rows, then collect the matches and sort them.
    """
    walk = _RECENT if is_indexed else 5 * _RECENT  # with no index, collecting reads every row
    floor = conn.scalar(ids.order_by(_e.id.desc()).offset(inline(walk)).limit(ONE))
    if floor is None:
        return None
    matches = ids.where(*where)
    recent = conn.scalars(matches.where(_e.id > floor).order_by(_e.id.desc()).limit(limit)).all()
    if len(recent) == limit:
        return recent
    some = matches.limit(inline(_MOST_SORTED)).subquery("matches")
    page = sa.select(some.c.id, sa.func.count().over()).order_by(some.c.id.desc()).limit(limit)
    with table_settings(conn, {"enable_seqscan": "off" if is_indexed else "on"}):
        rows = conn.execute(page).all()
    return None if rows and rows[0][1] == _MOST_SORTED else [row.id for row in rows]


def _is_indexed(filters: Filters) -> bool:
    statuses = _statuses(filters)
    is_open = statuses is not None and statuses <= _INDEXED_STATUSES.keys()
    return is_open or any(filters.get(name) for name in _LOOKUPS)


def _statuses(filters: Filters) -> set[Status] | None:
    if (status := filters.get("status")) is None:
        return None
    return set(map(parse_status, [status] if isinstance(status, str) else status))


def conditions(filters: Filters) -> list[sa.ColumnElement[bool]]:
    if unknown := filters.keys() - Filters.__annotations__.keys():
        known = ", ".join(Filters.__annotations__)
        raise ConfigurationError(f"{min(unknown)}= is not a filter: use {known}")
    where: list[sa.ColumnElement[bool]] = []
    if (statuses := _statuses(filters)) is not None:
        where.append(sa.or_(sa.false(), *map(_has_status, sorted(statuses))))
    if (text := filters.get("search")) is not None:
        where.append(is_found_by(text))
    where += [has_field(*field) for field in (filters.get("fields") or {}).items()]
    if (task := filters.get("task")) is not None:
        where.append(_e.task == task_name(task))
    if (queue := filters.get("queue")) is not None:
        where.append(_e.queue == names.name(queue, "queue"))
    if (key := filters.get("dedupe_key")) is not None:
        where.append(_e.dedupe_key == names.name(key, "dedupe_key"))
    if (entity := filters.get("entity")) is not None:
        where.append(_e.entity == names.name(getattr(entity, "name", entity), "entity"))
    if (entity_id := filters.get("entity_id")) is not None:
        where.append(_e.entity_id == names.entity_id(entity_id))
    if (parent := filters.get("parent")) is not None:
        where.append(_e.parent_id == names.execution_id(parent))
    if meta := names.meta(filters.get("meta")):
        where.append(_e.meta.contains(meta))
    if (is_blocked := filters.get("blocked")) is not None:
        where.append(IS_BLOCKED if is_blocked else ~IS_BLOCKED)
    if (paused := filters.get("paused")) is not None:
        where.append(is_paused(_e) if paused else ~is_paused(_e))
    if (backing_off := filters.get("backing_off")) is not None:
        where.append(IS_BACKING_OFF if backing_off else ~IS_BACKING_OFF)
    if (count := filters.get("counted_as")) is not None:
        if (is_counted := _COUNTED_AS.get(str(count).strip().lower())) is None:
            raise InvalidValue(
                f"{count!r} is not one of a queue's counts: use {', '.join(_COUNTED_AS)}"
            )
        where.append(is_counted)
    if (is_unrouted := filters.get("unrouted")) is not None:
        where.append(_e.queue.is_(None) if is_unrouted else _e.queue.is_not(None))
    if (owed := filters.get("owed")) is not None:
        where.append(IS_OWED if owed else IS_OWED.is_not(True))
    if (dismissed := filters.get("dismissed")) is not None:
        where.append(is_dismissed(_e) if dismissed else ~is_dismissed(_e))
    if (part := filters.get("error")) is not None:
        where.append(error_holds(part))
    if (group := filters.get("error_group")) is not None:
        wanted = names.name(group, "error_group").strip().lower()
        where += [IS_FAILURE, error_group(_e.task, error_excerpt(_e.error)) == wanted]
    where += _within(_e.created_at, "", filters.get("since"), filters.get("until"))
    where += _within(_e.ended_at, "ended_", filters.get("ended_since"), filters.get("ended_until"))
    return where


def _within(
    column: Column, prefix: str, since: datetime | None, until: datetime | None
) -> Iterator[sa.ColumnElement[bool]]:
    if since is not None:
        yield column >= moment(since, f"{prefix}since")
    if until is not None:
        yield column < moment(until, f"{prefix}until")


def _has_status(status: Status) -> sa.ColumnElement[bool]:
    return sa.and_(_e.status == inline(status), _INDEXED_STATUSES.get(status, sa.true()))


def parse_status(text: str) -> Status:
    try:
        return Status(str(text).strip().lower().replace("canceled", "cancelled"))
    except ValueError:
        raise InvalidValue(f"{text!r} is not a status: use {', '.join(Status)}") from None


def read_task(conn: sa.Connection, execution_id: UUID) -> str:
    if (task := conn.scalar(_TASK, {"p_id": execution_id})) is None:
        raise ExecutionNotFound(execution_id)
    return str(task)


def any_is_blocked(conn: sa.Connection) -> bool:
    """Or paused."""
    return bool(conn.scalar(_ANY_IS_BLOCKED))
