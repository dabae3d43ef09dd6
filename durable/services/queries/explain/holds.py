"""What keeps an execution that is due from being claimed."""

from datetime import datetime
from zoneinfo import ZoneInfoNotFoundError

import sqlalchemy as sa

from durable.services.queries.explain.wording import nearest, quoted
from durable.services.queries.overview import WorkerInfo, task_names
from durable.services.runs.allowance import Full, gathers_until, read_allowances
from durable.sql.expressions import Row
from durable.sql.tables import executions, queues, tasks
from durable.tasks import Batching, Limits
from durable.values.calendar import Window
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
    limits = _limits_of(task)
    return (
        _outside_window(limits, now)
        or _at_limit(conn, row, limits, now)
        or _gathering(conn, row, limits, queue, now)
        or _behind_others(conn, row, queue, able)
    )


def _limits_of(task: Row) -> Limits:
    """As the task was last registered."""
    window = Window(task.window_opens, task.window_closes, task.window_timezone)
    return Limits(
        task.concurrency,
        task.group_concurrency,
        task.rate_count and (task.rate_count, task.rate_period),
        None if task.window_opens is None else window,
        task.batch_size and Batching(task.batch_size, task.batch_wait),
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
