"""What keeps an execution that is due from being claimed."""

from datetime import datetime
from zoneinfo import ZoneInfoNotFoundError

import sqlalchemy as sa

from durable.services.explaining.wording import nearest, quoted
from durable.services.inspecting import WorkerInfo, task_names
from durable.services.sql import Row, executions, queues, starts, tasks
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
    return (
        _outside_window(task, now)
        or _at_limit(conn, row, task)
        or _at_rate(conn, row, task, now)
        or _gathering(conn, row, task, queue, now)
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


def _outside_window(task: Row, now: datetime) -> str | None:
    if task.window_opens is None:
        return None
    window = Window(task.window_opens, task.window_closes, task.window_timezone)
    only = f"its task runs only in the window from {window}"
    try:
        return None if window.is_open(now) else only
    except ZoneInfoNotFoundError:
        return f"{only}, a time zone that this machine lacks"


def _at_limit(conn: sa.Connection, row: Row, task: Row) -> str | None:
    running = (_e.worker_id.is_not(None), _e.task == row.task)
    if (most := task.concurrency) and _count(conn, *running) >= most:
        return f"its task is at its concurrency limit of {most}"
    most = row.group and task.group_concurrency
    if most and _count(conn, *running, _e.group == row.group) >= most:
        return f"group {quoted(row.group)} is at its concurrency limit of {most}"
    return None


def _at_rate(conn: sa.Connection, row: Row, task: Row, now: datetime) -> str | None:
    if task.rate_count is None or row.resuming:
        return None
    recent = sa.select(sa.func.sum(starts.c.count), sa.func.min(starts.c.started_at)).where(
        starts.c.task == row.task, starts.c.started_at > now - task.rate_period
    )
    started, first = conn.execute(recent).one()
    if (started or 0) < task.rate_count:
        return None
    limit = f"{counted(task.rate_count, 'start')} in {spell(task.rate_period)}"
    return f"its task is at its rate limit of {limit} until {stamp(first + task.rate_period, now)}"


def _gathering(conn: sa.Connection, row: Row, task: Row, queue: str, now: datetime) -> str | None:
    if task.batch_size is None or row.resuming:
        return None
    members = sa.select(sa.func.count(), sa.func.min(_e.run_at), sa.func.bool_or(_e.resuming))
    members = members.where(_e.ready, _e.queue == queue, _e.task == row.task)
    count, oldest, any_resumes = conn.execute(members).one()
    if not 0 < count < task.batch_size or any_resumes or oldest + task.batch_wait <= now:
        return None
    until = stamp(oldest + task.batch_wait, now)
    return f"its batch has {count:,} of {task.batch_size:,} members, and gathers until {until}"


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
