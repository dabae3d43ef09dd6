"""Counting the open executions of each queue."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from zoneinfo import ZoneInfoNotFoundError

import sqlalchemy as sa

from durable.models import Status
from durable.services.executions.wake import HAS_TIMER
from durable.services.queries.executions import HAS_LIVE_WORKER, IS_BLOCKED, IS_DUE, IS_IN_TURN
from durable.services.queries.overview import list_workers
from durable.services.runs.allowance import read_allowances, registered_limits
from durable.sql.expressions import (
    NOW,
    Column,
    Query,
    as_text,
    inline,
    now,
)
from durable.sql.tables import executions, permits, queues, tasks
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
    delayed: int = 0  # pending but not yet due: a delay, a backoff, or another's turn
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


def _open_counts() -> sa.Executable:
    """Each part reads one partial index, so history costs nothing.

    The indexes do not say which are blocked, so those are counted again, to be taken off.
    """

    def part(kind: Column, *where: Column, task: Column | None = None, sign: int = 1) -> Query:
        kind, keys = kind.label("kind"), [_e.queue] if task is None else [_e.queue, task]
        count, oldest = sa.func.count() * inline(sign), sa.func.min(_e.run_at)
        its_task = sa.null() if task is None else task
        rows = sa.select(_e.queue, as_text(its_task), kind, count, oldest)
        return rows.where(*where).group_by(*keys, kind)

    ready, delayed = inline("ready"), inline("delayed")
    early = sa.case((_e.status == inline(Status.PENDING), delayed), else_=inline("waiting"))
    claimed = sa.case((HAS_LIVE_WORKER, inline("running")), else_=inline("lost"))
    return sa.union_all(
        part(as_text(ready), _e.ready, task=_e.task),
        part(as_text(ready), HAS_TIMER, IS_DUE),
        part(early, HAS_TIMER, _e.run_at > NOW),
        part(early, HAS_TIMER, _e.run_at.is_(None)),
        part(as_text(delayed), IS_IN_TURN),
        part(claimed, _e.worker_id.is_not(None)),
        part(as_text(inline("blocked")), IS_BLOCKED),
        part(as_text(ready), IS_BLOCKED, _e.ready, task=_e.task, sign=-1),
        part(sa.case((HAS_TIMER & IS_DUE, ready), else_=delayed), IS_BLOCKED, ~_e.ready, sign=-1),
    )


_OPEN_COUNTS = _open_counts()
_AWAITING_PERMITS = (
    sa.select(_e.queue, sa.func.count(_e.id.distinct()))
    .join_from(
        permits, executions, (_e.id == permits.c.execution_id) & (_e.step_key == permits.c.wait_key)
    )
    .where(permits.c.offered_at.is_(None), _e.status == inline(Status.WAITING))
    .group_by(_e.queue)
)


def _held_by_task_limits(conn: sa.Connection) -> Counter[str | None]:
    t = tasks.c
    is_limited = (
        sa.func.num_nonnulls(t.concurrency, t.group_concurrency, t.rate_count, t.window_opens) > 0
    )
    limited = {
        row.name: registered_limits(row) for row in conn.execute(sa.select(tasks).where(is_limited))
    }
    held: Counter[str | None] = Counter()
    if not limited:
        return held
    allowances, moment = read_allowances(conn, limited), now(conn)
    by_group = [name for name, limits in limited.items() if limits.group_concurrency]
    group = sa.case((_e.task.in_(by_group), _e.group)).label("limited_group")
    alike = (_e.queue, _e.task, group, _e.resuming)
    ready = sa.select(*alike, sa.func.count()).where(_e.ready, _e.task.in_(list(limited)))
    for queue, task, its_group, resuming, count in conn.execute(ready.group_by(*alike)):
        with suppress(ZoneInfoNotFoundError):  # then its workers alone know
            if (window := limited[task].window) and not window.is_open(moment):
                allowances[task].slots = 0
        held[queue] += count - allowances[task].takes_of(count, its_group, resuming)
    return held


def queue_stats(session: SessionLike) -> dict[str | None, QueueStats]:
    """Every queue that is registered or has open executions, by name."""
    counts: dict[str | None, Counter[str]] = defaultdict(Counter)
    by_task: dict[str | None, Counter[str]] = defaultdict(Counter)
    due_since: dict[str | None, list[datetime]] = defaultdict(list)
    with joined(session) as conn:
        paused = {row.name: row.paused for row in conn.execute(sa.select(queues))}
        for name, task, kind, count, oldest in conn.execute(_OPEN_COUNTS):
            counts[name]["ready" if kind == "lost" else kind] += count
            if task is not None:
                by_task[name][task] += count
            if kind == "ready" and count > 0:
                due_since[name].append(oldest)
        held, moment = _held_by_task_limits(conn), now(conn)
        awaiting = {name: count for name, count in conn.execute(_AWAITING_PERMITS)}  # noqa: C416
        alive = [worker for worker in list_workers(conn) if worker.alive]

    def stats_of(name: str | None) -> QueueStats:
        its, is_paused = counts[name], paused.get(name, False)
        serving = [worker for worker in alive if name in worker.queues]
        served = {task for worker in serving for task in worker.tasks}
        strays = {task: n for task, n in by_task[name].items() if n and task not in served}
        limited = min(held[name], its["ready"])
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
