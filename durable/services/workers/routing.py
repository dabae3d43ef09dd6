"""Choosing a task's queue while several releases run, and noting the queues that it has left."""

from collections import defaultdict

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from durable.services import retention
from durable.services.leases import is_live
from durable.sql.expressions import ONE, found, inline, lateral, parameter, skip_locked
from durable.sql.routing import MOVES, ready_in, ready_pairs
from durable.sql.tables import executions, tasks, workers
from durable.tasks import Declared

# So many of a backlog are looked at regularly. One that was given its queue may be very long.
_FRONT = inline(100)
_e, _t, _w = executions.c, tasks.c, workers.c

_theirs = _w.task_queues.op("->>", return_type=sa.Text)(_t.name)
# Every worker comes to the same answer, so two releases never move work back and forth. One that
# serves the queue goes first, or the work would wait there while its old queue still has workers.
_PREVAILING = (
    sa.select(_theirs)
    .where(_theirs.is_not(None), is_live(_w.lease_name))
    .order_by((_theirs == sa.any_(_w.queues)).desc(), _w.started_at.desc(), _w.id)
    .limit(ONE)
    .correlate(tasks)
    .scalar_subquery()
)
_its = _t.name == parameter("task")
_CHOOSE = sa.select(_PREVAILING).select_from(tasks).where(_its)
_OUTVOTED = skip_locked(
    sa.select(_t.name, _PREVAILING).where(_t.former_queues.is_not(None), _t.queue != _PREVAILING)
)
_queue = sa.cast(parameter("queue"), sa.Text)
_others = sa.func.array_remove(_t.former_queues, _queue, type_=ARRAY(sa.Text))
_MOVE = (
    sa.update(tasks)
    .where(_its, _t.queue != _queue)
    .values(queue=_queue, former_queues=sa.func.array_append(_others, _t.queue))
)
_NOTE_OTHER = (
    sa.update(tasks)
    .where(_its, _t.queue != _queue, (_queue == sa.any_(_t.former_queues)).is_not(True))
    .values(former_queues=sa.func.array_append(_t.former_queues, _queue))
)


def _callers_queues() -> sa.Executable:
    pairs = ready_pairs(routed=True)
    front = ready_in(pairs.c.queue, pairs.c.task, _e.queue_given).limit(_FRONT).subquery()
    its = lateral(sa.select(_t.queue).where(_t.name == pairs.c.task))
    return (
        sa.select(pairs.c.task, pairs.c.queue)
        .outerjoin_from(pairs, its, sa.true())
        .where(its.c.queue.is_distinct_from(pairs.c.queue))
        .where(found(sa.select(ONE).where(~front.c.queue_given)))
    )


def _has_strays() -> sa.ColumnElement[bool]:
    unrouted = sa.select(ONE).where(_e.ready, _e.queue.is_(None)).order_by(_e.queue, _e.task)
    front = lateral(ready_in(MOVES.c.former, MOVES.c.name, _e.queue_given).limit(_FRONT))
    left_behind = sa.select(ONE).join_from(MOVES, front, front.c.queue_given.is_not(True))
    return found(unrouted) | found(left_behind)


_CALLERS_QUEUES, HAS_STRAYS = _callers_queues(), _has_strays()


def callers_queues(conn: sa.Connection) -> dict[str, list[str]]:
    """By task, the other queues where its ready executions are, though they were given none.

    Until a worker has registered a task, each caller goes by the queue in its own release.
    """
    queues = defaultdict(list)
    for task, queue in conn.execute(_CALLERS_QUEUES):
        queues[task].append(queue)
    return queues


def queues_after_deploy(conn: sa.Connection, declared: Declared) -> set[str]:
    """Those that would be served if the live workers restarted with this code, and their options.

    A task that stays in its queue is taken to have workers, though none may be running now.
    """
    live = conn.execute(sa.select(workers).where(is_live(_w.lease_name))).all()
    served = {name for each in live if each.queues_given is not False for name in each.queues}
    for name, task in declared.items():
        having = [each for each in live if name in (each.task_queues or ())]
        is_moving = any(each.task_queues[name] != task.queue for each in having)
        if not (is_moving and all(each.queues_given for each in having)):
            served.add(task.queue)
    return served


def note_other(conn: sa.Connection, task: str, queue: str) -> None:
    """Some release has the task in this queue."""
    _change(conn, _NOTE_OTHER, task, queue)


def propose(conn: sa.Connection, task: str, queue: str) -> None:
    """A worker declares another queue than the task has."""
    _change(conn, _MOVE, task, conn.scalar(_CHOOSE, {"p_task": task}) or queue)
    note_other(conn, task, queue)


def choose_again(conn: sa.Connection) -> None:
    """A worker has come or gone. A task whose row is busy is left for the next registration."""
    for task, queue in conn.execute(_OUTVOTED).all():
        _change(conn, _MOVE, task, queue)


def _change(conn: sa.Connection, update: sa.Update, task: str, queue: str) -> None:
    if conn.execute(update, {"p_task": task, "p_queue": queue}).rowcount:
        retention.follow_from_the_start(conn, task)
