"""Changing a limit's figures while the app runs."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from durable.errors import InvalidValue, LimitNotFound
from durable.limits import Limit, parse_rate
from durable.services.limits.figures import WHOLE
from durable.services.queries.explain.wording import nearest
from durable.services.queries.limits import SHARED, TASK
from durable.sql.contention import when_free
from durable.sql.tables import limit_settings, shared_limits, tasks
from durable.sql.transaction import SessionLike, joined
from durable.tasks import Task, TaskRef, task_name
from durable.values import names
from durable.values.durations import Duration

LimitRef = Limit | TaskRef
"""A shared limit or one of its keys, a task, or the name of a shared limit or of a task."""

_s = limit_settings.c


def set_limit(
    session: SessionLike,
    limit: LimitRef,
    *,
    group: str | None = None,
    concurrency: int | None = None,
    group_concurrency: int | None = None,
    rate: tuple[int, Duration] | None = None,
) -> None:
    """Replace a limit's setting. Figures that are left out stay as the code has them."""
    count, period = parse_rate(rate, "rate") or (None, None)
    figures: dict[str, Any] = {"rate_count": count, "rate_period": period}
    for name, most in (("concurrency", concurrency), ("group_concurrency", group_concurrency)):
        figures[name] = None if most is None else names.whole_number(most, name, least=0)
    if all(figure is None for figure in figures.values()):
        raise InvalidValue(
            "a setting needs a concurrency or a rate. To go back to what the code says, reset it"
        )
    with joined(session) as conn:
        its = _key_of_setting(conn, limit, group)
        if group_concurrency is not None and (its["key"] or not its["of_task"]):
            raise InvalidValue(
                "only a whole task has a group concurrency: for anything else, set its concurrency"
            )
        row = insert(limit_settings).values(its | figures)
        _write(conn, its, row.on_conflict_do_update(limit_settings.primary_key, set_=figures))


def reset_limit(session: SessionLike, limit: LimitRef, *, group: str | None = None) -> bool:
    """Go back to what the code says. Returns whether there was a setting.

    The settings of a task's groups, and of a shared limit's keys, are each reset by themselves.
    """
    with joined(session) as conn:
        its = _key_of_setting(conn, limit, group)
        return _write(conn, its, sa.delete(limit_settings).filter_by(**its)) > 0


def known_limits(conn: sa.Connection) -> set[tuple[str, str]]:
    """The kind and the name of everything that can have a setting."""
    stored = sa.union(
        sa.select(sa.true(), tasks.c.name),
        sa.select(sa.false(), shared_limits.c.name),
        sa.select(_s.of_task, _s.name),
    )
    return {(TASK if of_task else SHARED, name) for of_task, name in conn.execute(stored)}


def find_limit(
    conn: sa.Connection, name: str, declared: Iterable[LimitRef] = (), kind: str | None = None
) -> Limit:
    """The task or shared limit of this name, among those of the database and those `declared`.

    An unknown name is refused, since a setting for it would limit nothing.
    """
    name = names.name(name, "the name of a task or limit")
    ours = {(SHARED if isinstance(it, Limit) else TASK, names_of(it)[0]) for it in declared}
    known = {it for it in known_limits(conn) | ours if kind in (None, it[0])}
    kinds = [its_kind for its_kind, each in known if each == name]
    if not kinds:
        hint = nearest(name, (each for _, each in known))
        raise LimitNotFound(f'no worker has declared a task or a shared limit "{name}"{hint}')
    if len(kinds) > 1:
        raise InvalidValue(
            f'"{name}" is both a task and a shared limit: pass the object in place of its name, '
            "or give --kind on the command line"
        )
    return Limit(name, None, None, of_task=kinds == [TASK])


def names_of(limit: LimitRef) -> tuple[str, str | None]:
    """Its name and its key, which stay the same whatever figures a deploy gives it."""
    return (limit.name, limit.key) if isinstance(limit, Limit) else (task_name(limit), None)


def _key_of_setting(conn: sa.Connection, limit: LimitRef, group: str | None) -> dict[str, Any]:
    if isinstance(limit, Task):
        limit = Limit(limit.name, None, None, of_task=True)
    elif not isinstance(limit, Limit):
        limit = find_limit(conn, task_name(limit))
    if group is not None and not limit.of_task:
        raise InvalidValue(
            f'"{limit.name}" is a shared limit, which has keys and no groups: name one with '
            ".per(key), or with --key on the command line"
        )
    key = limit.key if group is None else names.name(group, "group")
    return {"of_task": limit.of_task, "name": limit.name, "key": key or WHOLE}


def _write(conn: sa.Connection, its: dict[str, Any], change: sa.Insert | sa.Delete) -> int:
    return when_free(conn, f'the setting of "{its["name"]}"', lambda: conn.execute(change).rowcount)
