"""One cheap question that tells a worker which chores have work."""

from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from durable.services.entities import lines
from durable.services.events.deliver import HAS_UNDELIVERED
from durable.services.events.index import UNINDEXED
from durable.services.events.triggers import FIRINGS_FOR_TASKS
from durable.services.executions.deadlines import NEXT_DEADLINE
from durable.services.executions.wake import NEXT_TIMER, SOON
from durable.services.permits.changes import CHANGED
from durable.services.permits.grant import NEXT_CHECK
from durable.services.runs.lanes import lanes_of, open_lanes
from durable.services.schedules.firing import BLOCKED_SCHEDULES, NEXT_TICK
from durable.services.workers.rescue import DEAD_WORKERS
from durable.services.workers.routing import HAS_STRAYS
from durable.sql.expressions import NOW, ONE, among_names, found
from durable.sql.floors import NO_FLOORS, Floors, packed_floors
from durable.sql.tables import executions, firings
from durable.tasks import NO_LIMITS, Declared

_e = executions.c


class PendingWork(NamedTuple):
    now: datetime
    next_timer: datetime | None
    has_events: bool
    has_firings: bool
    has_strays: bool
    next_tick: datetime | None
    has_blocked_schedules: bool
    has_dead_workers: bool
    has_lines: bool
    has_unindexed_events: bool
    next_deadline: datetime | None
    next_limit_check: datetime | None


_PENDING_WORK = sa.select(
    NOW,
    NEXT_TIMER.scalar_subquery(),
    HAS_UNDELIVERED,
    found(FIRINGS_FOR_TASKS),
    HAS_STRAYS,
    NEXT_TICK.scalar_subquery(),
    found(BLOCKED_SCHEDULES),
    found(DEAD_WORKERS),
    lines.HAS_WORK,
    found(UNINDEXED),
    NEXT_DEADLINE.where(_e.deadline <= SOON).scalar_subquery(),
    NEXT_CHECK.scalar_subquery(),
)
_is_served = among_names(_e.task, "served") & among_names(_e.queue, "queues")
_ACTIVITY = sa.select(
    found(sa.select(ONE).where(_e.worker_id.is_not(None), _is_served)),
    sa.or_(
        found(sa.select(ONE).select_from(open_lanes(unless_set=True))),
        HAS_UNDELIVERED,
        found(sa.select(ONE).where(among_names(firings.c.task, "triggered"))),
        lines.HAS_WORK,
        found(UNINDEXED),
        found(CHANGED),
        *(at.scalar_subquery() <= NOW for at in (NEXT_TIMER, NEXT_TICK, NEXT_DEADLINE, NEXT_CHECK)),
    ),
)


def poll_work(
    conn: sa.Connection,
    triggered_tasks: list[str],
    connected_for: float | None,
    floors: Floors = NO_FLOORS,
) -> PendingWork:
    asked = {"p_tasks": triggered_tasks, "p_connected": connected_for} | packed_floors(floors)
    return PendingWork._make(conn.execute(_PENDING_WORK, asked).one())


def activity(conn: sa.Connection, queues: list[str], served: Declared) -> tuple[bool, bool]:
    """In one snapshot: whether any of this is running, and whether any is due and has no limit."""
    asked = {
        "p_queues": queues,
        "p_served": list(served),
        **lanes_of(queues, [name for name, task in served.items() if task.limits == NO_LIMITS]),
        "p_triggered": [name for name, task in served.items() if task.trigger],
    }
    is_running, is_due = conn.execute(_ACTIVITY, asked).one()
    return is_running, bool(is_due)
