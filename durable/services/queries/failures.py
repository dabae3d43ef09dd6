"""Failed executions, grouped by their task and error."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from durable.models import Status
from durable.services.queries.executions import Filters, conditions
from durable.services.queries.search import error_group, error_start
from durable.sql.expressions import inline
from durable.sql.tables import executions

MOST_READ, MOST_GROUPS = 10_000, 100
_e = executions.c


@dataclass(frozen=True)
class FailureGroup:
    group: str  # for the filter `error_group`
    task: str
    error: str  # the start of one of theirs. The others differ from it only in numbers and ids
    count: int
    first_at: datetime
    last_at: datetime


class Failures(NamedTuple):
    groups: list[FailureGroup]  # the largest first
    omitted: int  # smaller groups
    is_cut_short: bool  # only the newest MOST_READ were counted


def failure_groups(conn: sa.Connection, filters: Filters) -> Failures:
    failed = sa.select(_e.task, error_start(_e.error).label("error"), _e.ended_at)
    failed = failed.where(*conditions(filters | {"status": Status.FAILED, "dismissed": False}))
    f = failed.order_by(_e.id.desc()).limit(inline(MOST_READ)).subquery("failed").c
    times = (sa.func.min(f.ended_at).label("first"), sa.func.max(f.ended_at).label("last"))
    # Equal errors first, since it is the pattern that takes the time.
    equal = sa.select(f.task, f.error, sa.func.count().label("size"), *times)
    q = equal.group_by(f.task, f.error).subquery("equal").c
    group, size = error_group(q.task, q.error).label("error_group"), sa.func.sum(q.size)
    alike = (
        sa.select(group, q.task, sa.func.min(q.error), sa.cast(size, sa.Integer))
        .add_columns(sa.func.min(q.first), sa.func.max(q.last))
        .add_columns(sa.func.count().over(), sa.func.sum(size).over())
        .group_by(group, q.task)
        .order_by(size.desc(), sa.func.max(q.last).desc())
    )
    rows = conn.execute(alike.limit(MOST_GROUPS)).all()
    groups, total = rows[0][-2:] if rows else (0, 0)
    return Failures(
        [FailureGroup(*row[:-2]) for row in rows], groups - len(rows), total == MOST_READ
    )
