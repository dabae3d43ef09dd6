"""How long things are to be kept, when declarations differ or change: the longest prevails."""

import math
from collections.abc import Iterable, Mapping
from datetime import timedelta
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from durable.models import Status
from durable.sql.expressions import (
    FIRST_ID,
    NOW,
    Column,
    Query,
    among,
    among_names,
    inline,
    interval,
    lateral,
    looked_up,
    materialized,
    now,
    packed_ids,
    parameter,
    skip_locked,
    subselect,
    unindexed,
)
from durable.sql.routing import IS_STRAY, ITS_QUEUE
from durable.sql.tables import (
    event_retentions,
    executions,
    retention_changes,
    tasks,
    worker_retentions,
    workers,
)
from durable.tasks import Declared, EndPolicy

PAGE = 2000  # executions that one transaction goes through after a change
# An app whose workers have not run with an `event_retention` for this long has given it up.
COUNTS_FOR = timedelta(days=7)
_RENEW_AFTER = timedelta(hours=1)
_LENGTHS = ("remove_on_complete", "remove_on_fail")
_e, _v, _c = executions.c, event_retentions.c, retention_changes.c


def longest(lengths: Iterable[timedelta | None]) -> timedelta | None:
    """None is for ever, and so is no length at all."""
    return max(lengths, key=lambda each: timedelta.max if each is None else each, default=None)


def event_retentions_in_use(
    conn: sa.Connection, within: timedelta = COUNTS_FOR
) -> set[timedelta | None]:
    seen = conn.scalars(sa.select(_v.seconds).where(NOW - _v.seen_at < within))
    return {None if math.isinf(each) else timedelta(seconds=each) for each in seen}


def declare_event_retention(conn: sa.Connection, ours: timedelta | None) -> timedelta | None:
    """Record a worker's setting, and return the one that prevails."""
    if ours not in event_retentions_in_use(conn, _RENEW_AFTER):
        length = math.inf if ours is None else ours.total_seconds()
        row = insert(event_retentions).values(seconds=length, seen_at=now(conn))
        seen = {"seen_at": row.excluded.seen_at}
        conn.execute(row.on_conflict_do_update(event_retentions.primary_key, set_=seen))
    return longest({ours, *event_retentions_in_use(conn)})


def declare_for_worker(
    conn: sa.Connection, worker_id: UUID, policy: Mapping[str, EndPolicy]
) -> None:
    rows = [
        {"worker_id": worker_id, "task": task} | lengths
        for task, its in policy.items()
        if (lengths := {name: getattr(its, name) for name in _LENGTHS}) != dict.fromkeys(_LENGTHS)
    ]
    if rows:
        conn.execute(insert(worker_retentions).on_conflict_do_nothing(), rows)


def prevailing(conn: sa.Connection, task: str, ours: EndPolicy) -> dict[str, timedelta | None]:
    """During a deploy, the old code must not undo a longer retention by registering again."""
    w = worker_retentions.c
    theirs = conn.execute(
        sa.select(*(w[name] for name in _LENGTHS))
        .outerjoin_from(
            workers, worker_retentions, (w.worker_id == workers.c.id) & (w.task == task)
        )
        .where(workers.c.tasks.contains([task]))
    ).all()
    return {name: longest(getattr(each, name) for each in (ours, *theirs)) for name in _LENGTHS}


def note_change(
    conn: sa.Connection, task: str, before: Mapping[str, object], after: Mapping[str, object]
) -> None:
    """If a task's row has a new retention, have its history follow."""
    if any(before.get(name) != after[name] for name in _LENGTHS):
        follow_from_the_start(conn, task)


def follow_from_the_start(conn: sa.Connection, task: str) -> None:
    """Have the task's executions restamped with its retention and its queue, in the background."""
    row = insert(retention_changes).values(task=task, after_id=FIRST_ID)
    from_the_start = {"after_id": row.excluded.after_id}
    conn.execute(row.on_conflict_do_update(retention_changes.primary_key, set_=from_the_start))


def _declared_removal() -> Column:
    t = tasks.c
    keep = sa.case(
        (_e.status == inline(Status.COMPLETED), t.remove_on_complete), else_=t.remove_on_fail
    )
    its_task = t.name == _e.task
    declared = sa.select(_e.ended_at + interval(sa.cast(sa.extract("epoch", keep), sa.Double)))
    is_registered = sa.exists().where(its_task).correlate(executions)
    return sa.case(
        (
            ~_e.discarded & is_registered,
            declared.where(its_task).correlate(executions).scalar_subquery(),
        ),
        else_=_e.remove_at,
    )


DUE_AT = _declared_removal()
"""What an ended execution's `remove_at` should be. The column is an index to it, and may lag."""


def _restamp() -> Query:
    is_stale = unindexed(_e.ended_at.is_not(None)) & _e.remove_at.is_distinct_from(DUE_AT)
    stale = materialized(sa.select(_e.id).where(among(_e.id), is_stale | IS_STRAY), "stale")
    held = lateral(skip_locked(sa.select(_e.id).where(_e.id == stale.c.id)))
    free = materialized(sa.select(held).outerjoin_from(stale, held, sa.true()), "free")
    restamped = (
        sa.update(executions)
        .where(looked_up(_e.id, free.c.id))
        .values(remove_at=subselect(DUE_AT), queue=ITS_QUEUE)
    )
    return sa.select(sa.func.count()).where(free.c.id.is_(None)).add_cte(restamped.cte("restamped"))


_RESTAMP = _restamp()
_after = parameter("id", sa.Uuid)
_PAGE = sa.select(_e.id, _e.task).where(_e.id > _after).order_by(_e.id).limit(inline(PAGE))
_CHANGES = sa.select(retention_changes).with_for_update(skip_locked=True)
_these = among_names(_c.task, "tasks")
_ADVANCE = sa.update(retention_changes).where(_these, _c.after_id < _after).values(after_id=_after)
_FINISH = sa.delete(retention_changes).where(_these)


def restamp(conn: sa.Connection, ids: Iterable[UUID]) -> bool:
    """Bring `remove_at` and `queue` up to date. Returns False if one that needs it was busy."""
    return not conn.scalar(_RESTAMP, packed_ids(ids))


def follow_changes(conn: sa.Connection) -> bool:
    """Restamp a page of the history of the tasks that changed. Returns whether to go on."""
    changes = {change.task: change.after_id for change in conn.execute(_CHANGES)}
    if not changes:
        return False
    page = conn.execute(_PAGE, {"p_id": min(changes.values())}).all()
    if not restamp(conn, (row.id for row in page if row.task in changes)):
        return False
    if len(page) < PAGE:
        conn.execute(_FINISH, {"p_tasks": list(changes)})
        return False
    conn.execute(_ADVANCE, {"p_tasks": list(changes), "p_id": page[-1].id})
    return True


# A trigger or schedule that no worker declares fires nothing. Its row outlasts any deploy.
FORGET_AFTER = timedelta(days=1)
_FORGET_UNSERVED_AFTER = timedelta(days=30)


def is_abandoned(table: sa.Table, declared: Declared) -> sa.ColumnElement[bool]:
    """No worker has declared this trigger or schedule for longer than a deploy takes."""
    unseen_for = NOW - table.c.seen_at
    dropped_from_code = table.c.task.in_(list(declared)) & (unseen_for > FORGET_AFTER)
    return dropped_from_code | (unseen_for > _FORGET_UNSERVED_AFTER)
