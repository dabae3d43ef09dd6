"""Which figures are in force. An operator's setting comes first, and then what the code says."""

from collections.abc import Collection, Iterable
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
    cell_key,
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
# Of a declaration that a step makes, and not a worker.
_NO_LEASE, _NO_START = sa.cast(sa.null(), sa.Text), sa.cast(sa.null(), Timestamp)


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


def with_figures(asked: sa.FromClause) -> Query:
    """Rows like those of `limit_batch`, with the figures that are in force in place of their own.

    A key of a shared limit has that limit's figures, except where it has a setting of its own.
    """
    a, whole = asked.c, inline(WHOLE)
    own = lateral(_settings_of(a.of_task, a.name, _s.key == sa.func.coalesce(a.key, whole)))
    inherited = lateral(_settings_of(a.of_task, a.name, _s.key == whole, ~a.of_task))
    declared = lateral(sa.select(shared_limits).where(_d.name == a.name, ~a.of_task))

    def in_force(figure: str) -> Column:
        in_code = sa.case((declared.c.name.is_(None), a[figure]), else_=declared.c[figure])
        return sa.func.coalesce(own.c[figure], inherited.c[figure], in_code).label(figure)

    return (
        sa.select(a.id, a.of_task, a.name, a.key, *map(in_force, FIGURES), own.c.group_concurrency)
        .outerjoin_from(asked, own, sa.true())
        .outerjoin(inherited, sa.true())
        .outerjoin(declared, sa.true())
    )


def try_lock_figures(name: Column) -> Column:
    """Whoever writes a row of `shared_limits` takes this first, so that none waits for another."""
    key = sa.func.hashtextextended(inline("figures ") + name, ZERO, type_=sa.BigInteger)
    return sa.func.pg_try_advisory_xact_lock(cell_key(key), type_=sa.Boolean)


def _to_declare(lease_name: Column = _NO_LEASE, started_at: Column = _NO_START) -> sa.Subquery:
    """The limits in `declared` whose figures are to be stored.

    Those of a worker that is still alive stand, unless ours started later. Otherwise two releases
    would overwrite each other for as long as a deploy lasts.
    """
    ours = limit_batch("declared").c
    is_alike = sa.and_(*(_d[name].is_not_distinct_from(ours[name]) for name in FIGURES))
    has_nothing_to_add = is_alike & lease_name.is_(None)
    prevails = is_live(_d.lease_name) & (started_at > _d.worker_started_at).is_not(True)
    stands = sa.select(ONE).where(_d.name == ours.name, has_nothing_to_add | prevails)
    declarer = (lease_name.label("lease_name"), started_at.label("worker_started_at"))
    return (
        sa.select(ours.name, *(ours[name] for name in FIGURES), *declarer)
        .where(~found(stands.correlate_except(shared_limits)))
        .offset(ZERO)  # so that no other limit is locked
        .subquery()
    )


def contested() -> Query:
    """The names in `declared` that a step must declare, and that another transaction is writing."""
    ours = _to_declare().c
    return sa.select(ours.name).where(~try_lock_figures(ours.name))


def declaring(lease_name: Column = _NO_LEASE, started_at: Column = _NO_START) -> Insert:
    """Store the figures of the limits in `declared`, except any that another is writing."""
    ours = _to_declare(lease_name, started_at)
    rows = sa.select(ours).where(try_lock_figures(ours.c.name))
    new = insert_from(shared_limits, ours.c.keys(), rows)
    changed = {name: new.excluded[name] for name in (*FIGURES, "lease_name", "worker_started_at")}
    return new.on_conflict_do_update(shared_limits.primary_key, set_=changed)


def declared(limits: Iterable[Limit]) -> dict[str, Any]:
    by_name = {limit.name: limit for limit in limits}
    return packed([as_member(limit) for limit in by_name.values()], "declared")


_DECLARE = declaring(
    sa.cast(parameter("lease"), sa.Text), sa.cast(parameter("started_at", Timestamp), Timestamp)
)


def declare_limits(
    conn: sa.Connection, limits: Collection[Limit], lease_name: str, started_at: datetime
) -> None:
    """The live worker that started last has the newest code, so its figures prevail.

    Call it regularly: the worker whose figures are stored may stop, and an older one replace them.
    """
    if limits:
        conn.execute(
            _DECLARE, declared(limits) | {"p_lease": lease_name, "p_started_at": started_at}
        )
