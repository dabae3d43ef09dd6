"""Which figures are in force. An operator's setting comes first, and then what the code says."""

from collections.abc import Collection
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import Insert

from durable.limits import Limit
from durable.services.leases import is_live
from durable.sql.expressions import (
    ONE,
    ZERO,
    Column,
    Query,
    Row,
    Timestamp,
    batch,
    first_of,
    found,
    inline,
    insert_from,
    interval,
    lateral,
    packed,
    parameter,
    seconds,
)
from durable.sql.tables import limit_settings, shared_limits

FIGURES = ("concurrency", "rate_count", "rate_period")
WHOLE = ""  # the key of a setting that is not for one key or group
_s, _d = limit_settings.c, shared_limits.c


def as_member(limit: Limit) -> dict[str, Any]:
    """A row of `limit_batch`."""
    count, period = limit.rate or (None, None)
    names = {"id": limit.id, "of_task": limit.of_task, "name": limit.name, "key": limit.key}
    return names | {"concurrency": limit.concurrency, "count": count, "period": seconds(period)}


def limit_batch(name: str, **more: Any) -> sa.Subquery:
    """Limits that arrive as one parameter, with the figures that the caller's code gives them."""
    b = batch(
        name,
        id=sa.Uuid,
        of_task=sa.Boolean,
        name=sa.Text,
        key=sa.Text,
        concurrency=sa.Integer,
        count=sa.Integer,
        period=sa.Double,
        **more,
    ).c
    rate = (b["count"].label("rate_count"), interval(b.period).label("rate_period"))
    others = (b[column] for column in more)
    return sa.select(b.id, b.of_task, b.name, b.key, b.concurrency, *rate, *others).subquery()


def as_limit(row: Row) -> Limit:
    """From a row of `with_figures`."""
    rate = row.rate_count and (row.rate_count, row.rate_period)
    return Limit(row.name, rate, row.concurrency, row.key, row.of_task)


def _settings_of(of_task: Column, name: Column, *conditions: Column) -> Query:
    its = sa.select(limit_settings).where(_s.of_task == of_task, _s.name == name, *conditions)
    return its.correlate_except(limit_settings)


def settings_of_task(name: Column) -> Query:
    """Its own setting, and those of its groups."""
    return _settings_of(sa.true(), name)


def is_paused(task: Column, group: Column) -> sa.ColumnElement[bool]:
    """A setting keeps every execution of this task and group from being claimed."""

    def setting(figure: Column, key: Column) -> Column:
        its = settings_of_task(task).where(_s.key == key)
        return its.with_only_columns(figure).scalar_subquery()

    whole = inline(WHOLE)
    of_any_group = sa.case((group.is_not(None), setting(_s.group_concurrency, whole)))
    of_group = sa.func.coalesce(setting(_s.concurrency, group), of_any_group)
    return sa.func.least(setting(_s.concurrency, whole), of_group).is_not_distinct_from(ZERO)


def _declaration(a: Any) -> sa.FromClause:
    """The live worker that started last has the newest code, so its figures prevail.

    With no such worker, a step goes by its own figures, and anyone else by the last ones known.
    """
    its = sa.select(shared_limits).where(_d.name == a.name, ~a.of_task)
    newest = its.order_by(_d.worker_started_at.desc()).limit(ONE).correlate_except(shared_limits)
    has_none = a.concurrency.is_(None) & a.rate_count.is_(None)
    return first_of(newest.where(is_live(_d.lease_name)), newest.where(has_none))


def with_figures(asked: sa.FromClause) -> Query:
    """Rows like those of `limit_batch`, with the figures that are in force in place of their own.

    A key of a shared limit has that limit's figures, except where it has a setting of its own.
    """
    a, whole = asked.c, inline(WHOLE)
    own = lateral(_settings_of(a.of_task, a.name, _s.key == sa.func.coalesce(a.key, whole)))
    inherited = lateral(_settings_of(a.of_task, a.name, _s.key == whole, ~a.of_task))
    declared = _declaration(a)

    def in_force(figure: str) -> Column:
        in_code = sa.case((declared.c.name.is_(None), a[figure]), else_=declared.c[figure])
        return sa.func.coalesce(own.c[figure], inherited.c[figure], in_code).label(figure)

    return (
        sa.select(a.id, a.of_task, a.name, a.key, *map(in_force, FIGURES), own.c.group_concurrency)
        .outerjoin_from(asked, own, sa.true())
        .outerjoin(inherited, sa.true())
        .outerjoin(declared, sa.true())
    )


def _declare() -> Insert:
    ours = limit_batch("declared").c
    lease_name = sa.cast(parameter("lease"), sa.Text)
    values = {
        **{name: ours[name] for name in ("name", *FIGURES)},
        "lease_name": lease_name,
        "worker_started_at": sa.cast(parameter("started_at", Timestamp), Timestamp),
    }
    is_stored = found(sa.select(ONE).where(_d.name == ours.name, _d.lease_name == lease_name))
    return insert_from(shared_limits, values, sa.select(*values.values()).where(~is_stored))


_DECLARE = _declare()


def declare_limits(
    conn: sa.Connection, limits: Collection[Limit], lease_name: str, started_at: datetime
) -> None:
    """Each worker has rows of its own, so none waits for another or undoes what it declared."""
    if limits:
        given = packed([as_member(limit) for limit in limits], "declared")
        conn.execute(_DECLARE, given | {"p_lease": lease_name, "p_started_at": started_at})
