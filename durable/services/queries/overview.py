"""What an operator looks at: search results, trees, workers and schedules.

The executions here are detached and come without their steps; `get_execution` has those. With
`brief`, they also lack their payload, result and traceback.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Unpack
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import defer

from durable.errors import ExecutionNotFound
from durable.models import Execution, Schedule
from durable.services.queries.executions import (
    IS_FAILING,
    Census,
    Filters,
    census,
    newest,
    reading,
    with_whole_id,
)
from durable.services.queries.search import is_found_by
from durable.services.workers.losses import IS_RECENT, LAST_RENEWAL, WITH_LEASES
from durable.sql.expressions import LEASE_NOW, ONE, Column, among, found, packed_ids
from durable.sql.tables import executions, leases, lost_workers, tasks, workers
from durable.sql.transaction import SessionLike, joined
from durable.values import names
from durable.values.names import ExecutionRef

_e, _w = executions.c, workers.c
BRIEF = tuple(
    defer(column, raiseload=True)
    for column in (Execution.payload, Execution.result, Execution.traceback)
)


@dataclass
class Tree:
    execution: Execution
    children: list["Tree"] = field(default_factory=list)  # those in trouble, then the oldest
    omitted: int = 0  # its children that the limit left out


@dataclass(frozen=True)
class WorkerInfo:
    id: UUID
    host: str
    pid: int
    queues: list[str]
    tasks: list[str]
    concurrency: int
    started_at: datetime
    seen_at: datetime | None  # when it last renewed its lease
    alive: bool
    running: int
    stuck_at: list[str] | None  # where its threads are, if all have been stuck for minutes
    is_late: bool = False  # it has missed two heartbeats
    async_tasks: list[str] = field(default_factory=list)  # among its `tasks`
    async_concurrency: int | None = None
    running_async: int = 0  # of those that are `running`
    lost_at: datetime | None = None  # when another took over from it

    @property
    def loads(self) -> dict[bool, tuple[int, int]]:
        """How many it is running and how many it may, by whether they are async."""
        plain = {False: (self.running - self.running_async, self.concurrency)}
        if not self.async_tasks:
            return plain
        awaited = {True: (self.running_async, self.async_concurrency or 0)}
        return plain | awaited if len(self.async_tasks) < len(self.tasks) else awaited

    @property
    def is_silent(self) -> bool:
        """What it had claimed is still on record, but it may be running none of that."""
        return self.is_late or not self.alive

    @property
    def status(self) -> str:
        if not self.alive:
            return "lost"
        return "late" if self.is_late else "stuck" if self.stuck_at else "alive"


def find_executions(
    session: SessionLike,
    text: str | None,
    limit: int = 100,
    *,
    after: ExecutionRef | None = None,
    brief: bool = False,
    **filters: Unpack[Filters],
) -> list[Execution]:
    """By id, dedupe key, `key=value` in meta, or a value under any meta key.

    Children inherit `meta`, so the tops of the trees come first. Each part is newest first.
    """
    with reading(session) as reader:
        filters = with_whole_id(reader.connection(), filters | {"search": text})
        if not isinstance(statuses := filters.get("status"), str | None):
            filters["status"] = list(statuses)  # an iterator can be read only once

        def page(most: int, after: ExecutionRef | None, *also: Column) -> list[Execution]:
            wanted = newest(reader, filters, most, after, also)
            return list(reader.scalars(wanted.options(*BRIEF if brief else ())))

        if (text := filters.get("search")) is None:
            return page(limit, after)
        parent = executions.alias("parent")
        its_parent = sa.select(ONE).where(parent.c.id == _e.parent_id, is_found_by(text, parent))
        is_below = _e.parent_id.is_not(None) & found(its_parent.correlate(executions))
        if after is None:
            if len(few := page(limit, None)) < limit:
                ids = {each.id for each in few}
                return sorted(few, key=lambda each: each.parent_id in ids)
        elif reader.scalar(sa.select(_e.id).where(_e.id == names.execution_id(after), is_below)):
            return page(limit, after, is_below)
        tops = page(limit, after, ~is_below)
        return tops if len(tops) == limit else tops + page(limit - len(tops), None, is_below)


def counted_page(
    conn: sa.Connection, filters: Filters, limit: int, after: ExecutionRef | None
) -> tuple[list[Execution], Census]:
    """A brief page as `find_executions` gives it, and how many match in all."""
    counted = census(conn, filters := with_whole_id(conn, filters), limit, after)
    text = filters.get("search")
    if counted.is_more or (text and counted.matches > 1):
        return find_executions(conn, text, limit, after=after, brief=True, **filters), counted
    return executions_by_id(conn, counted.page), counted


def executions_by_id(session: SessionLike, ids: Iterable[UUID]) -> list[Execution]:
    """Newest first, and brief."""
    wanted = sa.select(Execution).options(*BRIEF).where(among(_e.id)).order_by(_e.id.desc())
    with reading(session) as reader:
        return list(reader.scalars(wanted, packed_ids(ids)))


def execution_tree(
    session: SessionLike, execution: ExecutionRef, limit: int = 200, *, brief: bool = False
) -> Tree:
    """It and its descendants, nearest first, up to `limit` in all. Raises ExecutionNotFound."""
    root_id, room = names.execution_id(execution), names.whole_number(limit, "limit") - 1
    is_child, options = among(_e.parent_id), BRIEF if brief else ()
    count = sa.select(_e.parent_id, sa.func.count()).where(is_child).group_by(_e.parent_id)
    with reading(session) as reader:
        if (stored := reader.get(Execution, root_id, options=options)) is None:
            raise ExecutionNotFound(root_id)
        root = Tree(stored)
        level = {root_id: root}
        while level:
            parents, level, ids = level, {}, packed_ids(level)
            first = sa.select(Execution).where(is_child)
            first = first.order_by(IS_FAILING.desc(), _e.parent_id, _e.id).limit(room)
            for child in reader.scalars(first.options(*options), ids):
                assert child.parent_id is not None
                level[child.id] = Tree(child)
                parents[child.parent_id].children.append(level[child.id])
            room -= len(level)
            for parent_id, total in reader.execute(count, ids) if not room else ():
                parents[parent_id].omitted = max(total - len(parents[parent_id].children), 0)
        return root


_running = (
    sa.select(_e.worker_id, sa.func.count().label("running"))
    .add_columns(sa.func.count().filter(_e.task == sa.any_(_w.async_tasks)).label("awaited"))
    .join_from(executions, workers, _w.id == _e.worker_id)
    .where(_e.worker_id.is_not(None))
    .group_by(_e.worker_id)
    .subquery()
)
_COMMON = ("id", "host", "pid", "queues", "tasks", "concurrency", "started_at")
_WORKERS = (
    sa.select(*(_w[name] for name in _COMMON), LAST_RENEWAL)
    .add_columns((leases.c.expires_at > LEASE_NOW).is_(True))
    .add_columns(sa.func.coalesce(_running.c.running, 0), _w.stuck_at)
    .add_columns((leases.c.expires_at - LEASE_NOW < LEASE_NOW - LAST_RENEWAL).is_(True))
    .add_columns(sa.func.coalesce(_w.async_tasks, sa.text("'{}'")), _w.async_concurrency)
    .add_columns(sa.func.coalesce(_running.c.awaited, 0))
    .select_from(WITH_LEASES.outerjoin(_running, _running.c.worker_id == _w.id))
    .order_by(_w.started_at, _w.id)
)
_LOST = sa.select(lost_workers).where(IS_RECENT).order_by(lost_workers.c.lost_at.desc()).limit(200)


def list_workers(session: SessionLike) -> list[WorkerInfo]:
    """Oldest first, and then the latest of those that were lost within a day."""
    with joined(session) as conn:
        present = [WorkerInfo(*row) for row in conn.execute(_WORKERS)]
        lost = conn.execute(_LOST).mappings()
        return present + [WorkerInfo(**row, alive=False, running=0, stuck_at=None) for row in lost]


def lease_time(conn: sa.Connection) -> datetime:
    """The clock that a worker's times go by, which tests do not move."""
    return conn.execute(sa.select(LEASE_NOW)).scalar_one()


def task_names(conn: sa.Connection) -> list[str]:
    """Those that any worker has ever declared."""
    return list(conn.scalars(sa.select(tasks.c.name)))


def list_schedules(session: SessionLike) -> list[Schedule]:
    """By name: those that tasks declare, and those made at run time."""
    with reading(session) as reader:
        listed = sa.select(Schedule).where(Schedule.entity.is_(None))
        return list(reader.scalars(listed.order_by(Schedule.name, Schedule.declared)))
