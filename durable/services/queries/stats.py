"""Counting the open executions of each queue."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from zoneinfo import ZoneInfoNotFoundError

import sqlalchemy as sa

from durable.models import Status
from durable.services.executions.wake import HAS_TIMER
from durable.services.queries.executions import IS_BLOCKED
from durable.services.runs.allowance import read_allowances, registered_limits
from durable.sql.expressions import (
    NOW,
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

    - `ready`: due, and waiting for a worker or held by a limit.
    - `delayed`: not yet due, as after a delay or a failure.
    - `blocked`: waiting for code that suits them.
    - `running`, `waiting`: with that status.
    - `startable`: those of `ready` that more workers could start now. Scale on this.
    - `limited`: held by a task's limit or window, or waiting for a shared limit.
    - `oldest_wait`: for how long the oldest ready one has been due.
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

    @property
    def pending(self) -> int:
        """How many are ready, delayed or blocked."""
        return self.ready + self.delayed + self.blocked


def _open_counts() -> sa.Executable:
    """By queue and status. Each part reads one partial index, so history costs nothing."""
    count, oldest_wait = sa.func.count(), NOW - sa.func.min(_e.run_at)
    ready = sa.select(_e.queue, inline("ready"), count, oldest_wait).where(_e.ready)
    others = sa.select(_e.queue, as_text(_e.status), count, sa.null()).group_by(_e.queue, _e.status)
    is_in_line = _e.after_id.is_not(None) & (_e.status == inline(Status.PENDING))
    kinds = (HAS_TIMER, _e.worker_id.is_not(None), is_in_line)
    return sa.union_all(ready.group_by(_e.queue), *map(others.where, kinds))


_OPEN_COUNTS = _open_counts()
_BLOCKED_COUNTS = (
    sa.select(_e.queue, _e.ready, sa.func.count()).where(IS_BLOCKED).group_by(_e.queue, _e.ready)
)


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
    fields: dict[str | None, dict[str, Any]] = defaultdict(dict)
    with joined(session) as conn:
        for name, paused in conn.execute(sa.select(queues)):
            fields[name]["paused"] = paused
        for name, kind, count, oldest_wait in conn.execute(_OPEN_COUNTS):
            field = "delayed" if kind == Status.PENDING else kind
            fields[name][field] = fields[name].get(field, 0) + count
            if kind == "ready":
                fields[name]["oldest_wait"] = oldest_wait
        for name, is_ready, count in conn.execute(_BLOCKED_COUNTS):
            counted_as = "ready" if is_ready else "delayed"
            fields[name][counted_as] = max(fields[name].get(counted_as, 0) - count, 0)
            fields[name]["blocked"] = fields[name].get("blocked", 0) + count
        held = _held_by_task_limits(conn)
        for name, its in fields.items():
            its["limited"] = min(held[name], its.get("ready", 0))
            its["startable"] = 0 if its.get("paused") else its.get("ready", 0) - its["limited"]
        for name, count in conn.execute(_AWAITING_PERMITS):
            fields[name]["limited"] = fields[name].get("limited", 0) + count
    in_order = sorted(fields, key=lambda name: name or "")
    return {name: QueueStats(name, **fields[name]) for name in in_order}
