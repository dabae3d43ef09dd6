"""Counting the open executions of each queue."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta

import sqlalchemy as sa

from durable.models import Status
from durable.services.executions.wake import HAS_TIMER
from durable.services.queries.executions import HAS_LIVE_WORKER, IS_BLOCKED, IS_DUE, IS_IN_TURN
from durable.services.queries.limits import held_by_task_limits
from durable.services.queries.overview import list_workers
from durable.sql.expressions import NOW, Column, Query, as_text, inline, now
from durable.sql.tables import executions, permits, queues
from durable.sql.transaction import SessionLike, joined

_e = executions.c


@dataclass(frozen=True)
class QueueStats:
    """A queue's open executions. `name` is None for those whose task is not yet registered.

    - `ready`: the backlog. They are due, and wait for a worker or are held by a limit. That
      includes a timer that no worker has fired, and a run whose worker is lost.
    - `delayed`: not yet due, as after a delay or a failure.
    - `blocked`: waiting for code that suits them.
    - `running`, `waiting`: with that status, unless they count as `ready`.
    - `startable`: those of `ready` that more workers could start now. Scale on this.
    - `limited`: held by a task's limit or window, or waiting for a shared limit.
    - `oldest_wait`: for how long the oldest ready one has been due.
    - `workers`: the live workers that serve it.
    - `unserved`: those of `ready` that no live worker could take. Their tasks are in
      `unserved_tasks`, which may lack some if the queue has no worker at all.
    """

    name: str | None
    paused: bool = False
    ready: int = 0  # due, and waiting for a worker or held by a limit
    delayed: int = 0  # pending but not yet due: a delay, a backoff, or a predecessor
    running: int = 0
    waiting: int = 0
    oldest_wait: timedelta | None = None  # for how long the oldest ready one has been due
    blocked: int = 0  # pending until the deployed code suits them
    startable: int = 0
    limited: int = 0
    workers: int = 0
    unserved: int = 0
    unserved_tasks: tuple[str, ...] = ()

    @property
    def pending(self) -> int:
        """How many are ready, delayed or blocked."""
        return self.ready + self.delayed + self.blocked

    @property
    def open(self) -> int:
        """How many have not ended."""
        return self.pending + self.running + self.waiting

    @property
    def status(self) -> str:
        """One of "paused", "no worker" and "open"."""
        if self.paused:
            return "paused"
        return "no worker" if self.unserved or (self.open and not self.workers) else "open"


def _count(kind: Column, *where: Column, by: Column | None = None, sign: int = 1) -> Query:
    """For each queue and, if they are ready, each task. `by` is what `kind` depends on."""
    task = _e.task if by is _e.task else sa.null()
    count, oldest = sa.func.count() * inline(sign), sa.func.min(_e.run_at)
    rows = sa.select(_e.queue, as_text(task), kind, count, oldest).where(*where)
    return rows.group_by(_e.queue, *([] if by is None else [by]))


_ready, _delayed = inline("ready"), inline("delayed")
_early = sa.case((_e.status == inline(Status.PENDING), _delayed), else_=inline("waiting"))
_is_claimed, _is_overdue = _e.worker_id.is_not(None), HAS_TIMER & IS_DUE
# Each part reads one partial index, so history costs nothing. The indexes do not say which are
# blocked, so those are counted again, to be taken off.
_UNCLAIMED = sa.union_all(
    _count(_ready, _e.ready, by=_e.task),
    _count(_ready, _is_overdue),
    _count(_early, HAS_TIMER, _e.run_at > NOW, by=_e.status),
    _count(_early, HAS_TIMER, _e.run_at.is_(None), by=_e.status),
    _count(_delayed, IS_IN_TURN),
    _count(inline("blocked"), IS_BLOCKED),
    _count(_ready, IS_BLOCKED, _e.ready, by=_e.task, sign=-1),
    _count(_ready, IS_BLOCKED, _is_overdue, sign=-1),
    _count(_delayed, IS_BLOCKED, ~_e.ready, _is_overdue.is_not(True), sign=-1),
)
# Apart, since its lookups would stop the server from reading the others in parallel.
_CLAIMED = sa.union_all(
    _count(inline("running"), _is_claimed, HAS_LIVE_WORKER),
    _count(inline("lost"), _is_claimed, ~HAS_LIVE_WORKER),
)
_AWAITING_PERMITS = (
    sa.select(_e.queue, sa.func.count(_e.id.distinct()))
    .join_from(
        permits, executions, (_e.id == permits.c.execution_id) & (_e.step_key == permits.c.wait_key)
    )
    .where(permits.c.offered_at.is_(None), _e.status == inline(Status.WAITING))
    .group_by(_e.queue)
)


def queue_stats(session: SessionLike) -> dict[str | None, QueueStats]:
    """Every queue that is registered or has open executions, by name."""
    counts: dict[str | None, Counter[str]] = defaultdict(Counter)
    by_task: dict[str | None, Counter[str]] = defaultdict(Counter)
    due_since: dict[str | None, list[datetime]] = defaultdict(list)
    with joined(session) as conn:
        paused = {row.name: row.paused for row in conn.execute(sa.select(queues))}
        for name, task, kind, count, oldest in (*conn.execute(_UNCLAIMED), *conn.execute(_CLAIMED)):
            counts[name]["ready" if kind == "lost" else kind] += count
            if task is not None:
                by_task[name][task] += count
            if kind == "ready" and count > 0:
                due_since[name].append(oldest)
        for each in held_by_task_limits(conn):
            counts[each.queue]["held"] += each.executions
        moment = now(conn)
        awaiting = {name: count for name, count in conn.execute(_AWAITING_PERMITS)}  # noqa: C416
        alive = [worker for worker in list_workers(conn) if worker.alive]

    def stats_of(name: str | None) -> QueueStats:
        its, is_paused = counts[name], paused.get(name, False)
        serving = [worker for worker in alive if name in worker.queues]
        served = {task for worker in serving for task in worker.tasks}
        strays = {task: n for task, n in by_task[name].items() if n and task not in served}
        limited = min(its["held"], its["ready"])
        return QueueStats(
            name,
            is_paused,
            ready=its["ready"],
            delayed=its["delayed"],
            running=its["running"],
            waiting=its["waiting"],
            oldest_wait=moment - min(due_since[name]) if its["ready"] and due_since[name] else None,
            blocked=its["blocked"],
            startable=0 if is_paused else its["ready"] - limited,
            limited=limited + awaiting.get(name, 0),
            workers=len(serving),
            unserved=sum(strays.values()) if serving else its["ready"],
            unserved_tasks=tuple(sorted(strays)),
        )

    return {name: stats_of(name) for name in sorted({*paused, *counts}, key=lambda it: it or "")}
