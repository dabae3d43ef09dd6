"""What keeps an execution that is due from being claimed."""

from datetime import datetime
from zoneinfo import ZoneInfoNotFoundError

import sqlalchemy as sa

from durable.limits import Limit
from durable.services.entities.undeclared import GIVES_UP_AT
from durable.services.limits.allowance import Allowance
from durable.services.permits.room import count_ahead, read_rooms
from durable.services.queries.explain.wording import limit_name, nearest, quoted
from durable.services.queries.overview import WorkerInfo, task_names
from durable.services.runs.room import TaskRoom, gathers_until, read_task_rooms, registered_limits
from durable.sql.contention import INDEX_PLANS, table_settings
from durable.sql.expressions import Row, count_of
from durable.sql.routing import ITS_QUEUE
from durable.sql.tables import executions, permits, queues, tasks
from durable.sql.tables import limits as limit_records
from durable.tasks import Limits
from durable.values.display import counted, stamp
from durable.values.durations import spell

_MOST_COUNTED = 10_000
_e = executions.c


def why_held(conn: sa.Connection, row: Row, workers: list[WorkerInfo], now: datetime) -> str | None:
    """The first obstacle that an operator would have to clear, or None."""
    queue, fails_at = conn.execute(sa.select(ITS_QUEUE, GIVES_UP_AT).where(_e.id == row.id)).one()
    gives_up = (
        f"; it may hold its line until {stamp(fails_at, now)}, and then fails" if fails_at else ""
    )
    task = conn.execute(sa.select(tasks).where(tasks.c.name == row.task)).first()
    if task is None:
        hint = nearest(row.task, task_names(conn))
        return f"no worker has ever declared task {quoted(row.task)}{hint}{gives_up}"
    if conn.scalar(sa.select(queues.c.paused).where(queues.c.name == queue)):
        return f"queue {quoted(queue)} is paused"
    limits = registered_limits(task)
    room = read_task_rooms(conn, {row.task: limits})[row.task]
    full = room.obstacle(row.group, row.resuming)
    if full and full.limit.concurrency == 0:  # as with a paused queue, no worker would help
        return _at_limit(full, now)
    alive = [worker for worker in workers if worker.alive]
    able = [worker for worker in alive if queue in worker.queues and row.task in worker.tasks]
    if not able:
        return _unserved(conn, row.task, queue, alive) + gives_up
    return (
        _outside_window(limits, now)
        or (full and _at_limit(full, now))
        or _gathering(conn, row, limits, room, queue, now)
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


def _at_limit(full: Allowance, now: datetime) -> str:
    whose = "its task" if full.limit.key is None else f"group {quoted(full.limit.key)}"
    return f"{whose} is {_standing(full, ' limit', now)}"


def _standing(full: Allowance, noun: str, now: datetime) -> str:
    limit = full.limit
    if limit.concurrency == 0:
        return "paused by a setting (see `durable limits`)"
    if full.slots <= 0:
        return f"at its concurrency{noun} of {limit.concurrency}"
    assert limit.rate is not None
    assert full.next_start_at is not None
    rate = f"{counted(limit.rate[0], 'start')} in {spell(limit.rate[1])}"
    return f"at its rate{noun} of {rate} until {stamp(full.next_start_at, now)}"


def _gathering(
    conn: sa.Connection, row: Row, limits: Limits, room: TaskRoom, queue: str, now: datetime
) -> str | None:
    if (batching := limits.batching) is None or row.resuming:
        return None
    ready = sa.select(_e.run_at, _e.resuming, _e.group).filter_by(
        ready=True, queue=queue, task=row.task
    )
    members = room.in_groups_with_room(conn.execute(ready.limit(_MOST_COUNTED)).all())
    if (until := gathers_until(batching, members, now)) is None:
        return None
    size = f"{len(members):,} of {batching.size:,}"
    return f"its batch has {size} members, and gathers until {stamp(until, now)}"


def _behind_others(conn: sa.Connection, row: Row, queue: str, able: list[WorkerInfo]) -> str | None:
    loads = [worker.loads[row.task in worker.async_tasks] for worker in able]
    if any(running < most for running, most in loads):
        return None
    lack = "room for another async run" if row.task in able[-1].async_tasks else "free thread"
    busy = f"the workers of queue {quoted(queue)} have no {lack}"
    if not row.ready:
        return busy
    is_ahead = sa.tuple_(-_e.priority, _e.run_at, _e.id) < (-row.priority, row.run_at, row.id)
    ahead = conn.scalar(
        count_of(sa.select(_e.id).where(_e.ready, _e.queue == queue, is_ahead), _MOST_COUNTED)
    )
    if not ahead:
        return f"{busy}; it is next in line"
    at_least = "at least " if ahead == _MOST_COUNTED else ""
    return f"{busy}, with {at_least}{counted(ahead, 'execution')} ahead of it"


def why_limited(conn: sa.Connection, row: Row, now: datetime) -> str | None:
    """For an execution that waits for a shared limit: which one, and how it stands."""
    p = permits.c
    its = sa.select(p.id.label("ticket"), p.step_key, limit_records).join_from(
        permits, limit_records, limit_records.c.id == p.limit_id
    )
    its = its.where(p.execution_id == row.id, p.wait_key == row.step_key, p.offered_at.is_(None))
    if (first := conn.execute(its.order_by(p.id).limit(1)).first()) is None:
        return None
    limit = Limit(first.name, None, None, first.key)
    with table_settings(conn, INDEX_PLANS):  # or the server would spend a second compiling these
        allowance = read_rooms(conn, [limit])[limit.id].allowance
        ahead = count_ahead(conn, limit.id, first.ticket, _MOST_COUNTED)
    text = f"at step {quoted(first.step_key)} for {limit_name(limit.name, limit.key)}"
    if allowance.room() <= 0:
        text += f", which is {_standing(allowance, '', now)}"
    at_least = "at least " if ahead == _MOST_COUNTED else ""
    return f"{text}, with {at_least}{counted(ahead, 'step')} ahead of it" if ahead else text
