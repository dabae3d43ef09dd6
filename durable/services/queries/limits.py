"""What limits are holding back, and how much of each is in use."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfoNotFoundError

import sqlalchemy as sa

from durable.limits import Limit, Rate
from durable.services.limits.allowance import Allowance
from durable.services.limits.figures import settings_of_task
from durable.services.permits.room import IS_OPEN, its_execution, read_rooms
from durable.services.runs.room import read_task_rooms, registered_limits
from durable.sql.contention import INDEX_PLANS, table_settings
from durable.sql.expressions import Row, found, now
from durable.sql.tables import executions, limit_settings, limits, permits, shared_limits, tasks
from durable.tasks import NO_LIMITS, Limits
from durable.values.display import counted
from durable.values.durations import spell

TASK, SHARED = "task", "shared"
_e, _p, _s, _t = executions.c, permits.c, limit_settings.c, tasks.c


class Held(NamedTuple):
    """Executions that are due, and that their task's limits or window hold back."""

    queue: str | None
    task: str
    group: str | None  # None also if the task does not limit its groups
    executions: int
    until: datetime | None  # if it is a rate that holds them


def _limited_tasks(conn: sa.Connection) -> dict[str, Limits]:
    figures = sa.func.num_nonnulls(
        _t.concurrency, _t.group_concurrency, _t.rate_count, _t.window_opens
    )
    rows = conn.execute(sa.select(tasks).where((figures > 0) | found(settings_of_task(_t.name))))
    return {row.name: registered_limits(row) for row in rows}


def held_by_task_limits(conn: sa.Connection) -> Iterator[Held]:
    if not (limited := _limited_tasks(conn)):
        return
    rooms, moment = read_task_rooms(conn, limited), now(conn)
    by_group = [name for name, room in rooms.items() if room.limits_groups]
    group = sa.case((_e.task.in_(by_group), _e.group)).label("limited_group")
    alike = (_e.queue, _e.task, group, _e.resuming)
    ready = sa.select(*alike, sa.func.count()).where(_e.ready, _e.task.in_(list(limited)))
    backlogs = conn.execute(ready.group_by(*alike)).all()
    for name in by_group:
        rooms[name].read_groups(row.limited_group for row in backlogs if row.task == name)
    for queue, task, its_group, resuming, count in backlogs:
        room = rooms[task]
        full = room.obstacle(its_group, resuming)
        until = full.next_start_at if full and full.slots > 0 else None
        is_open = _is_in_its_window(limited[task], moment)
        if held := count - (room.take(count, its_group, resuming) if is_open else 0):
            yield Held(queue, task, its_group, held, until)


def _is_in_its_window(its: Limits, moment: datetime) -> bool:
    with suppress(ZoneInfoNotFoundError):  # then its workers alone know
        return its.window is None or its.window.is_open(moment)
    return True


class Figures(NamedTuple):
    concurrency: int | None = None
    group_concurrency: int | None = None
    rate: Rate | None = None

    def __str__(self) -> str:
        parts = []
        if self.concurrency is not None:
            parts.append(f"{self.concurrency:,} at once")
        if self.group_concurrency is not None:
            parts.append(f"{self.group_concurrency:,} at once in each group")
        if self.rate:
            parts.append(f"{counted(self.rate[0], 'start')} in {spell(self.rate[1])}")
        return ", ".join(parts) or "any number"


@dataclass(frozen=True)
class LimitUse:
    """One allowance: of a task, of one of its groups, of a shared limit, or of one of its keys."""

    kind: str  # TASK or SHARED
    name: str
    key: str | None  # the group, or the key
    figures: Figures  # that are in force
    setting: Figures | None  # those of them that an operator has given it
    running: int
    started: int  # within the period of its rate
    waiting: int

    @property
    def title(self) -> str:
        whole, part = ("task", "Group") if self.kind == TASK else ("limit", "Key")
        if self.key is None:
            return f'{whole.capitalize()} "{self.name}"'
        return f'{part} "{self.key}" of {whole} "{self.name}"'

    @property
    def status(self) -> str:
        if self.figures.concurrency == 0:
            return "paused"
        return "full" if self.waiting else "open"


def list_limits(conn: sa.Connection, most_keys: int | None = None) -> list[LimitUse]:
    """Every limit, each key or group that has a setting, and each key that steps wait for."""
    named = sa.union(
        sa.select(_s.of_task, _s.name, _s.key),
        sa.select(_s.of_task, _s.name, sa.null()),
        sa.select(sa.false(), shared_limits.c.name, sa.null()),
        sa.select(sa.false(), limits.c.name, limits.c.key),
    )
    every = {
        Limit(name, None, None, key or None, of_task) for of_task, name, key in conn.execute(named)
    }
    every |= {
        Limit(name, None, None, of_task=True)
        for name, its in _limited_tasks(conn).items()
        if its._replace(window=None, batching=None) != NO_LIMITS
    }
    in_order = sorted(every, key=lambda it: (it.name, it.of_task, it.key or ""))
    left_out = set() if most_keys is None else set([it for it in in_order if it.key][most_keys:])
    return _read(conn, [it for it in in_order if it not in left_out])


def read_limit(conn: sa.Connection, limit: Limit) -> LimitUse:
    return _read(conn, [limit])[0]


class _Counted(NamedTuple):
    allowance: Allowance
    waiting: int
    group_concurrency: int | None = None


def _read(conn: sa.Connection, wanted: list[Limit]) -> list[LimitUse]:
    settings = {
        (row.of_task, row.name, row.key or None): _figures_of(row)
        for row in conn.execute(sa.select(limit_settings))
    }
    counts = {
        each.allowance.limit.id: each
        for each in (
            *_of_tasks(conn, [it for it in wanted if it.of_task]),
            *_of_shared_limits(conn, [it for it in wanted if not it.of_task]),
        )
    }
    uses = []
    for allowance, waiting, group_concurrency in (counts[it.id] for it in wanted):
        it = allowance.limit
        use = LimitUse(
            kind=TASK if it.of_task else SHARED,
            name=it.name,
            key=it.key,
            figures=Figures(it.concurrency, group_concurrency, it.rate),
            setting=settings.get((it.of_task, it.name, it.key)),
            running=allowance.running,
            started=allowance.started,
            waiting=waiting,
        )
        uses.append(use)
    return uses


def _figures_of(setting: Row) -> Figures:
    rate = setting.rate_count and (setting.rate_count, setting.rate_period)
    return Figures(setting.concurrency, setting.group_concurrency, rate)


def _of_tasks(conn: sa.Connection, wanted: list[Limit]) -> Iterator[_Counted]:
    if not wanted:
        return
    held: Counter[tuple[str, str | None]] = Counter()
    for each in held_by_task_limits(conn):
        held.update(dict.fromkeys([(each.task, None), (each.task, each.group)], each.executions))
    limited = _limited_tasks(conn)
    declared = {it.name: limited.get(it.name, NO_LIMITS) for it in wanted}
    for task, room in read_task_rooms(conn, declared).items():
        yield _Counted(room.whole, held[task, None], room.group_concurrency)
        groups = [it.key for it in wanted if it.name == task and it.key]
        room.read_groups(groups)
        yield from (_Counted(room.of_group(group), held[task, group]) for group in groups)


def _of_shared_limits(conn: sa.Connection, wanted: list[Limit]) -> list[_Counted]:
    in_line = sa.select(_p.limit_id, sa.func.count().label("steps")).where(
        _p.offered_at.is_(None), its_execution(permits, IS_OPEN)
    )
    waiting = {row.limit_id: row.steps for row in conn.execute(in_line.group_by(_p.limit_id))}
    with table_settings(conn, INDEX_PLANS):  # or the server would spend a second compiling it
        rooms = read_rooms(conn, wanted, spare=0)
    return [_Counted(room.allowance, waiting.get(id_, 0)) for id_, room in rooms.items()]
