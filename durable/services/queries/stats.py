"""Counting the open executions of each queue."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from durable.models import Status
from durable.services.executions.wake import HAS_TIMER
from durable.services.queries.executions import IS_BLOCKED
from durable.sql.expressions import (
    NOW,
    as_text,
    inline,
)
from durable.sql.tables import executions, queues
from durable.sql.transaction import SessionLike, joined

_e = executions.c


@dataclass(frozen=True)
class QueueStats:
    """A queue's open executions. `name` is None for those whose task is not yet registered.

    - `ready`: due, and waiting for a worker or held by a limit.
    - `delayed`: not yet due, as after a delay or a failure.
    - `blocked`: waiting for code that suits them.
    - `running`, `waiting`: with that status.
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
    in_order = sorted(fields, key=lambda name: name or "")
    return {name: QueueStats(name, **fields[name]) for name in in_order}
