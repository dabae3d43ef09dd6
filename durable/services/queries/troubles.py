"""What is wrong now, for the dashboard's first page and `durable status`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

import sqlalchemy as sa

from durable.models.execution import is_paused
from durable.services.queries.executions import IS_OWED, Filters
from durable.services.queries.explain.wording import quoted, worker_name
from durable.services.queries.overview import list_workers
from durable.services.queries.schedules import TROUBLES, standings
from durable.services.queries.stats import QueueStats
from durable.sql import expressions
from durable.sql.expressions import ONE, count_of, unindexed
from durable.sql.tables import executions, schedules
from durable.values.display import counted, relative

_MOST_NAMED = 5  # of each kind
_MOST_PAUSES = 5_000  # that are counted
_LOSS_MATTERS_FOR = timedelta(hours=1)


@dataclass(frozen=True)
class Trouble:
    about: Literal["executions", "workers", "schedules"]
    text: str
    filters: Filters = field(default_factory=Filters)  # that list the executions


def troubles(conn: sa.Connection, queues: Iterable[QueueStats]) -> list[Trouble]:
    stats, found = list(queues), []
    for about, its in (
        ("queues that nobody serves", unserved(stats)),
        ("workers", _workers(conn, stats, expressions.now(conn))),
        ("executions", _executions(conn, stats)),
    ):
        first = list(its)
        found += first[:_MOST_NAMED]
        if rest := first[_MOST_NAMED:]:
            found.append(Trouble(rest[0].about, f"And {len(rest):,} more {about}."))
    return [*found, *_schedules(conn), *_timers(conn)]


def pauses(conn: sa.Connection) -> str | None:
    """No trouble, since someone meant it. But nothing ends a pause, and no count shows one."""
    count = conn.scalar(count_of(sa.select(ONE).where(is_paused(executions.c)), _MOST_PAUSES))
    if not count:
        return None
    some = "At least " * (count == _MOST_PAUSES) + counted(count, "execution")
    return f"{some} {'is' if count == 1 else 'are'} paused."


def unserved(queues: Iterable[QueueStats]) -> Iterator[Trouble]:
    for queue in queues:
        if queue.paused or not queue.unserved:
            continue
        its: Filters = {"counted_as": "ready", "queue": queue.name}
        due = f"{counted(queue.unserved, 'execution')} {'is' if queue.unserved == 1 else 'are'} due"
        tasks = ", ".join(map(quoted, queue.unserved_tasks[:_MOST_NAMED]))
        tasks += " and others" * (len(queue.unserved_tasks) > _MOST_NAMED)
        if queue.name is None:
            text = f"No worker has declared {tasks or 'a task'}, and {due}."
            its = {"counted_as": "ready", "unrouted": True}
        elif not queue.workers:
            text = f"No live worker serves queue {quoted(queue.name)}, where {due}."
        else:
            text = f"No live worker of queue {quoted(queue.name)} has {tasks}, and {due}."
            if len(queue.unserved_tasks) == 1:
                its["task"] = queue.unserved_tasks[0]
        yield Trouble("executions", text, its)


def _workers(conn: sa.Connection, queues: list[QueueStats], now: datetime) -> Iterator[Trouble]:
    workers = list_workers(conn)
    if not any(worker.alive for worker in workers) and any(queue.open for queue in queues):
        yield Trouble(
            "workers", "No worker is running, so no timer fires and no event is delivered."
        )
    for worker in workers:
        name = f"W{worker_name(worker)[1:]}"
        if worker.lost_at:
            if now - worker.lost_at < _LOSS_MATTERS_FOR:
                yield Trouble("workers", f"{name} was lost {relative(worker.lost_at, now)}.")
        elif not worker.alive:
            yield Trouble("workers", f"{name} is lost, and none has taken over from it.")
        elif worker.status == "stuck":
            yield Trouble("workers", f"{name} is stuck.")
        elif worker.is_late:
            yield Trouble("workers", f"{name} is late with its heartbeat.")


def _executions(conn: sa.Connection, queues: list[QueueStats]) -> Iterator[Trouble]:
    if blocked := sum(queue.blocked for queue in queues):
        text = f"The deployed code cannot run {counted(blocked, 'blocked execution')}."
        yield Trouble("executions", text, {"counted_as": "blocked"})
    if owed := conn.scalar(sa.select(sa.func.count()).where(IS_OWED)):
        text = f"{counted(owed, 'compensation')} failed, so something has not been undone."
        yield Trouble("executions", text, {"owed": True})


def _timers(conn: sa.Connection) -> Iterator[Trouble]:
    s = schedules.c
    blocked = sa.select(s.timer, s.entity, s.entity_id, s.blocked_reason).order_by(s.next_at)
    blocked = blocked.where(s.blocked_reason.is_not(None), unindexed(s.entity.is_not(None)))
    if it := conn.execute(blocked.limit(1)).first():
        timer = f"{quoted(it.timer)} of {it.entity} {quoted(it.entity_id)}"
        yield Trouble("workers", f"A timer cannot be fired, {timer}: {it.blocked_reason}.")


def _schedules(conn: sa.Connection) -> list[Trouble]:
    first = standings(conn, _MOST_NAMED + 1, troubled=True)
    texts = [f"Schedule {quoted(it.schedule.name)} {TROUBLES[it.health]}." for it in first]
    if len(first) > _MOST_NAMED:
        texts[-1] = "And more schedules."
    return [Trouble("schedules", text) for text in texts]
