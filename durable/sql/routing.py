"""Which queue an execution belongs in, and a quick way through the ready ones."""

import sqlalchemy as sa

from durable.models import Status
from durable.sql.expressions import ONE, Column, Query, found, inline, unindexed
from durable.sql.tables import executions, tasks

_e = executions.c


_its = tasks.alias("its_task").c
_registered = sa.select(_its.queue).where(_its.name == _e.task).correlate(executions)
# Release 0.2.0 does not say whether `queue=` was given, so go by the queues that the task has had.
_has_had_it = _e.queue == sa.any_(sa.func.array_append(_its.former_queues, _its.queue))
_follows = _e.queue.is_(None) | sa.func.coalesce(~_e.queue_given, _has_had_it)
_is_unfinished = unindexed(_e.status != inline(Status.COMPLETED))

KEPT_QUEUE = sa.case(
    (sa.func.coalesce(_e.queue_given, ~found(_registered.where(_has_had_it))), _e.queue)
)
"""NULL for an execution that follows its task."""
ITS_QUEUE = sa.func.coalesce(
    _registered.where(_follows, _is_unfinished).scalar_subquery(), _e.queue
)
"""What an execution's `queue` should be. The column lags while its task is moving."""
IS_STRAY = _e.queue.is_distinct_from(ITS_QUEUE)
MOVES = (
    sa.select(tasks.c.name, sa.func.unnest(tasks.c.former_queues).label("former"))
    .where(tasks.c.former_queues.is_not(None))
    .order_by(tasks.c.name)
    .subquery("moves")
)


def ready_pairs(*, routed: bool) -> sa.CTE:
    """Each `queue` and `task` that has ready executions, either with a queue or with none.

    It hops through the ready index, so the size of a backlog costs nothing.
    """
    has_queue = _e.queue.is_not(None) if routed else _e.queue.is_(None)
    first = sa.select(_e.queue, _e.task).where(_e.ready, has_queue)
    first = first.order_by(_e.queue, _e.task).limit(ONE)
    walk = sa.select(first.subquery()).cte(f"{'un' * (not routed)}routed_pairs", recursive=True)
    is_later = (
        sa.tuple_(_e.queue, _e.task) > sa.tuple_(*walk.c) if routed else _e.task > walk.c.task
    )
    following = first.where(is_later).lateral()
    return walk.union_all(sa.select(following).join_from(walk, following, sa.true()))


def ready_in(queue: Column | None, task: Column, *columns: Column) -> Query:
    """To be run for each row of an outer query. A queue of None is that of the unrouted."""
    ready = sa.select(*columns).where(_e.ready, _e.queue == queue, _e.task == task)
    return ready.correlate_except(executions)
