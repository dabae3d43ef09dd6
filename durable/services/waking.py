"""Making executions claimable: by an outcome, by a timer, or by a task's registration."""

import sqlalchemy as sa

from durable.models import Status
from durable.services.sql import (
    NOW,
    ONE,
    ZERO,
    Query,
    each,
    executions,
    inline,
    lock_free,
    looked_up,
    stage,
    tasks,
    unindexed,
)

BATCH = 1000
_e = executions.c

HAS_TIMER = sa.and_(
    ~_e.ready,
    _e.status.in_([inline(Status.PENDING), inline(Status.WAITING)]),
    _e.after_id.is_(None),
)


def count_down(arrivals: sa.FromClause) -> sa.Update:
    """Count each (`execution_id`, `wait_key`) against that wait, and wake those satisfied.

    The caller holds the waiters' locks. One that is still running finds the count at zero
    when it suspends.
    """
    counts = stage(
        sa.select(arrivals.c.execution_id, arrivals.c.wait_key, sa.func.count().label("arrived"))
        .group_by(arrivals.c.execution_id, arrivals.c.wait_key),
        "arrival_counts",
    )  # fmt: skip
    wakes = (_e.status == inline(Status.WAITING)) & (_e.awaiting <= counts.c.arrived)
    return (
        sa.update(executions)
        .where(
            looked_up(_e.id, counts.c.execution_id),
            _e.step_key == counts.c.wait_key,
            _e.awaiting > ZERO,
        )
        .values(
            awaiting=sa.func.greatest(_e.awaiting - counts.c.arrived, ZERO),
            status=sa.case((wakes, inline(Status.PENDING)), else_=_e.status),
            ready=_e.ready | wakes,
            run_at=sa.case((wakes, NOW), else_=_e.run_at),
        )
    )


def _fire_timers() -> sa.Update:
    timers = sa.select(_e.id).where(HAS_TIMER, _e.run_at <= NOW).order_by(_e.run_at)
    due = stage(lock_free(timers.limit(inline(BATCH))), "due")
    return (
        sa.update(executions)
        .where(looked_up(_e.id, due.c.id))
        .values(status=inline(Status.PENDING), ready=sa.true())
    )


def _routable() -> Query:
    stray = executions.alias("stray")
    strays = sa.select(stray.c.id).where(
        stray.c.ready, stray.c.queue.is_(None), stray.c.task == tasks.c.name
    )
    of_task = each(lock_free(strays.limit(inline(BATCH))))
    return sa.select(of_task.c.id, tasks.c.queue).join_from(tasks, of_task, sa.true())


def _route() -> sa.Update:
    routable = stage(_routable().limit(inline(BATCH)), "routable")
    return (
        sa.update(executions).where(looked_up(_e.id, routable.c.id)).values(queue=routable.c.queue)
    )


def _retry_blocked() -> sa.Update:
    theirs = sa.select(_e.id).where(
        _e.blocked_reason.is_not(None),
        _e.task == sa.any_(sa.bindparam("p_tasks", type_=sa.ARRAY(sa.Text))),
        unindexed(HAS_TIMER),
    )
    blocked = stage(lock_free(theirs), "blocked")
    return (
        sa.update(executions)
        .where(looked_up(_e.id, blocked.c.id))
        .values(ready=sa.true(), run_at=NOW)
    )


_FIRE_TIMERS, _ROUTE, _RETRY_BLOCKED = _fire_timers(), _route(), _retry_blocked()
NEXT_TIMER = (
    sa.select(_e.run_at).where(HAS_TIMER, _e.run_at.is_not(None)).order_by(_e.run_at).limit(ONE)
)


def fire_timers(conn: sa.Connection) -> int:
    """Ready a batch of those whose sleep, delay, backoff or deadline has come."""
    return conn.execute(_FIRE_TIMERS).rowcount


def route(conn: sa.Connection) -> int:
    """Give a queue to a batch of those that were invoked by name before their task was known."""
    return conn.execute(_ROUTE).rowcount


def retry_blocked(conn: sa.Connection, task_names: list[str]) -> None:
    """A new worker may have the code that the last one lacked."""
    conn.execute(_RETRY_BLOCKED, {"p_tasks": task_names})
