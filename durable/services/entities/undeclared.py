"""Failing a call that no worker has the task for, so that it does not hold its line for ever.

Until then it keeps its place, since a rolling deploy may merely have sent it early. Only a worker
that has the entity judges this, so no call fails while all of the entity's workers are down.
"""

from collections.abc import Collection, Iterable
from datetime import timedelta
from uuid import UUID

import sqlalchemy as sa

from durable.models import Role, Status
from durable.services.executions.fence import Verdict
from durable.services.executions.finish import POLL, Ending, end
from durable.services.executions.lock import lock_ids
from durable.services.executions.wake import NOT_SKIPPED, skipping
from durable.services.leases import is_live
from durable.sql.expressions import (
    NOW,
    ONE,
    ZERO,
    Column,
    Query,
    among,
    among_names,
    found,
    inline,
    interval,
    lateral,
    packed_ids,
    skip_locked,
    unindexed,
)
from durable.sql.routing import ready_in, ready_pairs
from durable.sql.tables import executions, tasks, workers
from durable.tasks import Declared
from durable.values.failures import Failure

UNKNOWN_FOR = timedelta(hours=1)  # a name that no code is known to have is probably misspelt
MISSING_FOR = timedelta(days=1)  # the task is in some release, which may be on its way
_BATCH = inline(200)
_FRONT = inline(10_000)  # of a backlog that may be long, and have nothing to do with entities
_e, _t = executions.c, tasks.c
_is_compensation = _e.role == inline(Role.COMPENSATION)


def _gives_up_at() -> Column:
    def after(start: Column, length: timedelta) -> Column:
        return start + interval(inline(int(length.total_seconds())))

    due = sa.func.coalesce(_e.line_at, _e.run_at)
    its_task = sa.select(_t.dropped_at).where(_t.name == _e.task).correlate(executions)
    dropped_at = its_task.scalar_subquery()
    # One that has begun may have steps to finish or to undo, so it waits for its code.
    # So does a compensation, unless no release has had its task.
    has_begun = (_e.runs > ZERO) | (_is_compensation & found(its_task))
    return sa.case(
        (_e.entity.is_(None) | _e.ended_at.is_not(None) | has_begun, sa.null()),
        (dropped_at.is_not(None), after(sa.func.greatest(due, dropped_at), MISSING_FOR)),
        (found(its_task), sa.null()),
        (_e.payload_checked, after(due, MISSING_FOR)),
        else_=after(due, UNKNOWN_FOR),
    )


GIVES_UP_AT = _gives_up_at()
"""When a call fails, unless a worker declares its task first. NULL for any other execution."""
_is_overdue = GIVES_UP_AT <= NOW


def _is_lacking(task: Column) -> sa.ColumnElement[bool]:
    entity = sa.func.split_part(task, inline("."), ONE)
    return among_names(entity, "entities") & ~among_names(task, "tasks")


def _overdue_holders(pairs: sa.CTE, queue: Column | None) -> Query:
    is_declared = sa.select(ONE).where(_t.name == pairs.c.task, _t.dropped_at.is_(None))
    ready = ready_in(queue, pairs.c.task, _e.entity, _e.entity_id).where(
        _is_lacking(pairs.c.task), ~found(is_declared.correlate(pairs)), _is_overdue
    )
    holder = lateral(ready.limit(_BATCH))
    return sa.select(holder).join_from(pairs, holder, sa.true())


def _unknown_compensations(pairs: sa.CTE) -> Query:
    """They keep their call's turn, and their task may have any name."""
    ready = ready_in(None, pairs.c.task, _e.entity, _e.entity_id, _is_compensation.label("undoes"))
    front = lateral(ready.limit(_FRONT))
    is_ours = among_names(front.c.entity, "entities") & front.c.undoes
    return sa.select(front.c.entity, front.c.entity_id).join_from(pairs, front, is_ours)


def _overdue() -> Query:
    """With the like calls further back in their lines, or each would hold up the line anew."""
    routed, unrouted = ready_pairs(routed=True), ready_pairs(routed=False)
    holder = sa.union_all(
        _overdue_holders(routed, routed.c.queue),
        _overdue_holders(unrouted, None),
        _unknown_compensations(unrouted),
    ).subquery()
    its_line = (_e.entity == holder.c.entity) & (_e.entity_id == holder.c.entity_id)
    call = lateral(
        sa.select(_e.id).where(its_line, _e.ended_at.is_(None), _is_overdue, NOT_SKIPPED)
    )
    return sa.select(call).join_from(holder, call, sa.true()).limit(_BATCH)


_OVERDUE = _overdue()
_STILL_OVERDUE = sa.select(_e.id, _e.task).where(among(_e.id), unindexed(_is_overdue))
_its_workers = sa.select(ONE).where(
    _t.name == sa.any_(workers.c.tasks), is_live(workers.c.lease_name)
)
_dropped = sa.select(_t.name).where(
    _is_lacking(_t.name), _t.dropped_at.is_(None), ~found(_its_workers.correlate(tasks))
)
_NOTE_DROPPED = (
    sa.update(tasks)
    .where(_t.name.in_(skip_locked(_dropped).correlate(None)))
    .values(dropped_at=NOW)
)


def overdue_calls(conn: sa.Connection, declared: Declared, skipped: Iterable[UUID]) -> list[UUID]:
    """Of this worker's entities. It first notes which of their tasks no worker has any more."""
    entities = {task.entity.name for task in declared.values() if task.entity}
    ours = {"p_entities": list(entities), "p_tasks": list(declared)}
    conn.execute(_NOTE_DROPPED, ours)
    return sorted(set(conn.scalars(_OVERDUE, ours | skipping(skipped))))


def fail_calls(conn: sa.Connection, ids: Collection[UUID]) -> int:
    """Returns how many have failed. Busy ones are left for later."""
    still = conn.execute(_STILL_OVERDUE, packed_ids(lock_ids(conn, ids))).all()
    endings = [Ending(id_, Status.FAILED, failure=_no_such_task(task)) for id_, task in still]
    return end(conn, endings, POLL / 10).count(Verdict.OK)


def _no_such_task(task: str) -> Failure:
    return Failure(
        f'no worker has task "{task}", so this call has left its line. '
        "If the name is right, retry it once a worker declares that task"
    )
