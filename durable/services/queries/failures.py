"""Failed executions, grouped by their task and cause."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from durable.services.queries.causes import error_excerpt, error_group
from durable.services.queries.executions import IS_FAILURE, Filters, conditions
from durable.sql.expressions import inline, materialized
from durable.sql.tables import executions

MOST_READ, MOST_GROUPS = 10_000, 100
_e = executions.c


@dataclass(frozen=True)
class FailureGroup:
    group: str  # for the filter `error_group`
    task: str
    error: str  # one of theirs, without its middle if it is long
    count: int
    first_at: datetime
    last_at: datetime


class Failures(NamedTuple):
    groups: list[FailureGroup]  # the largest first
    omitted: int  # smaller groups
    is_cut_short: bool  # only the newest MOST_READ were counted


def failure_groups(conn: sa.Connection, filters: Filters) -> Failures:
    failed = sa.select(_e.task, _e.error, _e.ended_at)
    failed = failed.where(IS_FAILURE, *conditions(filters | {"status": None}))
    f = failed.order_by(_e.id.desc()).limit(inline(MOST_READ)).subquery("failed").c
    excerpt = error_excerpt(f.error).label("excerpt")
    times = (sa.func.min(f.ended_at).label("first"), sa.func.max(f.ended_at).label("last"))
    # Equal errors first, since it is the patterns that take the time.
    equal = sa.select(f.task, excerpt, sa.func.count().label("size"), *times)
    q = equal.group_by(f.task, excerpt).subquery("equal").c
    keyed = sa.select(*q, error_group(q.task, q.excerpt).label("key"))
    k = materialized(keyed, "keyed").c
    size = sa.func.sum(k.size)
    alike = (
        sa.select(k.key, k.task, sa.func.min(k.excerpt), sa.cast(size, sa.Integer))
        .add_columns(sa.func.min(k.first), sa.func.max(k.last))
        .add_columns(sa.func.count().over(), sa.func.sum(size).over())
        .group_by(k.key, k.task)
        .order_by(size.desc(), sa.func.max(k.last).desc())
    )
    rows = conn.execute(alike.limit(MOST_GROUPS)).all()
    groups, total = rows[0][-2:] if rows else (0, 0)
    return Failures(
        [FailureGroup(*row[:-2]) for row in rows], groups - len(rows), total == MOST_READ
    )
