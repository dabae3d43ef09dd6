"""What keeps an execution that is due from being claimed."""

from datetime import datetime
from zoneinfo import ZoneInfoNotFoundError

import sqlalchemy as sa

from durable.services.permits.grant import as_limit
from durable.services.permits.room import read_rooms
from durable.services.queries.explain.wording import limit_name, nearest, quoted
from durable.services.queries.overview import WorkerInfo, task_names
from durable.services.runs.allowance import Full, gathers_until, read_allowances, registered_limits
from durable.sql.expressions import Row
from durable.sql.tables import executions, permits, queues, tasks
from durable.sql.tables import limits as limit_records
from durable.tasks import Limits
from durable.values.display import counted, stamp
from durable.values.durations import spell

_MOST_COUNTED = 10_000
_e = executions.c


def why_held(conn: sa.Connection, row: Row, workers: list[WorkerInfo], now: datetime) -> str | None:
    """The first obstacle that an operator would have to clear, or None."""
    task = conn.execute(sa.select(tasks).where(tasks.c.name == row.task)).first()
    if task is None:
        hint = nearest(row.task, task_names(conn))
        return f"no worker has ever declared task {quoted(row.task)}{hint}"
    queue = row.queue or task.queue
    if conn.scalar(sa.select(queues.c.paused).where(queues.c.name == queue)):
        return f"queue {quoted(queue)} is paused"
    alive = [worker for worker in workers if worker.alive]
    able = [worker for worker in alive if queue in worker.queues and row.task in worker.tasks]
    if not able:
        return _unserved(conn, row.task, queue, alive)
    limits = registered_limits(task)
    return (
        _outside_window(limits, now)
        or _at_limit(conn, row, limits, now)
        or _gathering(conn, row, limits, queue, now)
        or _behind_others(conn, row, queue, able)
    )


def _unserved(conn: sa.Connection, task: str, queue: str, alive: list[WorkerInfo]) -> str:
    if serving := [worker for worker in alive if queue in worker.queues]:
        hint = nearest(task, {name for worker in serving for name in worker.tasks})
        return f"no live worker of queue {quoted(queue)} has task {quoted(task)}{hint}"
    known = {*conn.scalars(sa.select(tasks.c.queue).distinct())}
    known.update(name for worker in alive for name in worker.queues)
    hint = "" if queue in known else nearest(queue, known)
    return f"no live worker serves queue {quoted(queue)}{hint}"


def _outside_window(limits: Limits, now: datetime) -> str | None:
    if (window := limits.window) is None:
        return None
    only = f"its task runs only in the window from {window}"
    try:
        return None if window.is_open(now) else only
    except ZoneInfoNotFoundError:
        return f"{only}, a time zone that this machine lacks"


def _at_limit(conn: sa.Connection, row: Row, limits: Limits, now: datetime) -> str | None:
    allowance = read_allowances(conn, {row.task: limits})[row.task]
    match allowance.obstacle(row):
        case Full.CONCURRENCY:
            return f"its task is at its concurrency limit of {limits.concurrency}"
        case Full.GROUP:
            most = limits.group_concurrency
            return f"group {quoted(row.group)} is at its concurrency limit of {most}"
        case Full.RATE:
            assert limits.rate is not None
            assert allowance.next_start_at is not None
            rate = f"{counted(limits.rate[0], 'start')} in {spell(limits.rate[1])}"
            until = stamp(allowance.next_start_at, now)
            return f"its task is at its rate limit of {rate} until {until}"
    return None


def _gathering(
    conn: sa.Connection, row: Row, limits: Limits, queue: str, now: datetime
) -> str | None:
    if (batching := limits.batching) is None or row.resuming:
        return None
    ready = sa.select(_e.run_at, _e.resuming).where(
        _e.ready, _e.queue == queue, _e.task == row.task
    )
    members = conn.execute(ready.limit(batching.size)).all()
    if (until := gathers_until(batching, members, now)) is None:
        return None
    size = f"{len(members):,} of {batching.size:,}"
    return f"its batch has {size} members, and gathers until {stamp(until, now)}"


def _behind_others(conn: sa.Connection, row: Row, queue: str, able: list[WorkerInfo]) -> str | None:
    if any(worker.running < worker.concurrency for worker in able):
        return None
    busy = f"the workers of queue {quoted(queue)} have no free thread"
    if not row.ready:
        return busy
    is_ahead = sa.tuple_(-_e.priority, _e.run_at, _e.id) < (-row.priority, row.run_at, row.id)
    ahead = _count(conn, _e.ready, _e.queue == queue, is_ahead, most=_MOST_COUNTED)
    if not ahead:
        return f"{busy}; it is next in line"
    at_least = "at least " if ahead == _MOST_COUNTED else ""
    return f"{busy}, with {at_least}{counted(ahead, 'execution')} ahead of it"


def _count(conn: sa.Connection, *where: sa.ColumnElement[bool], most: int | None = None) -> int:
    rows = sa.select(_e.id).where(*where).limit(most).subquery()
    return conn.execute(sa.select(sa.func.count()).select_from(rows)).scalar_one()


def why_limited(conn: sa.Connection, row: Row, now: datetime) -> str | None:
    """For an execution that waits for a shared limit: which one, and how it stands."""
    p = permits.c
    its = sa.select(p.id.label("ticket"), p.step_key, limit_records).join_from(
        permits, limit_records, limit_records.c.id == p.limit_id
    )
    its = its.where(p.execution_id == row.id, p.wait_key == row.step_key, p.offered_at.is_(None))
    if (first := conn.execute(its.order_by(p.id).limit(1)).first()) is None:
        return None
    room = read_rooms(conn, [limit := as_limit(first)])[limit.id]
    text = f"at step {quoted(first.step_key)} for {limit_name(limit.name, limit.key)}"
    if room.slots <= 0:
        text += f", which is at its concurrency of {limit.concurrency}"
    elif limit.rate and room.starts <= 0 and room.next_start_at:
        rate = f"{counted(limit.rate[0], 'start')} in {spell(limit.rate[1])}"
        text += f", which is at its rate of {rate} until {stamp(room.next_start_at, now)}"
    earlier = sa.select(p.id).where(
        p.limit_id == limit.id, p.offered_at.is_(None), p.id < first.ticket
    )
    ahead = conn.execute(
        sa.select(sa.func.count()).select_from(earlier.limit(_MOST_COUNTED).subquery())
    ).scalar_one()
    at_least = "at least " if ahead == _MOST_COUNTED else ""
    return f"{text}, with {at_least}{counted(ahead, 'step')} ahead of it" if ahead else text
