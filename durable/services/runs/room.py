"""How much room a task and its groups have. Admission acts on it, and `explain` reports it."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

import sqlalchemy as sa

from durable.limits import Limit
from durable.models.execution import claimed_since
from durable.services.limits.allowance import Allowance, allowances, as_allowance, asking
from durable.services.limits.figures import WHOLE, settings_of_task
from durable.services.limits.floors import HolderFloors, from_its_floor
from durable.sql.expressions import (
    NOW,
    Query,
    Row,
    count_of,
    given_names,
    inline,
    lateral,
)
from durable.sql.tables import executions, limit_settings
from durable.tasks import Batching, Limits
from durable.values.calendar import Window

_MOST_COUNTED = 100
_e = executions.c


def _of_tasks() -> Query:
    each = allowances()
    of_groups = settings_of_task(each.c.name).where(limit_settings.c.key > inline(WHOLE))
    count = count_of(of_groups, _MOST_COUNTED).scalar_subquery()
    return sa.select(each, count.label("group_settings"), NOW.label("now"))


def _running() -> Query:
    names = given_names("tasks")
    since = claimed_since(_e.claimed_at, _e.created_at)
    groups = lateral(
        sa.select(_e.group, sa.func.count(), sa.func.min(since))
        .where(_e.worker_id.is_not(None), _e.task == names.c.name)
        .where(from_its_floor(names.c.name, since))
        .group_by(_e.group)
    )
    return sa.select(names, groups).join_from(names, groups, sa.true())


_OF_TASKS, _OF_GROUPS, _RUNNING = _of_tasks(), sa.select(allowances()), _running()


class TaskRoom:
    """An execution needs room in its task's allowance, and in that of its group if it has one."""

    def __init__(
        self, conn: sa.Connection, row: Row, limits: Limits, running: Counter[str | None]
    ) -> None:
        self.whole = as_allowance(row, running.total())
        self.group_concurrency: int | None = (
            limits.group_concurrency if row.group_concurrency is None else row.group_concurrency
        )
        self.group_settings: int = row.group_settings  # how many groups have one, up to a bound
        self.met_full_group = False
        self._conn, self._name, self._running = conn, row.name, running
        self._groups: dict[str, Allowance] = {}

    @property
    def limits_groups(self) -> bool:
        return self.group_concurrency is not None or bool(self.group_settings)

    @property
    def most_full_groups(self) -> int:
        """A group can be full only if it is running, or if a setting holds it."""
        return len(self._running) + self.group_settings

    def read_groups(self, groups: Iterable[str | None]) -> None:
        """Reads in one statement the allowances that would otherwise be read one by one."""
        new = [
            Limit(self._name, None, self.group_concurrency, group, of_task=True)
            for group in set(groups)
            if group is not None and group not in self._groups
        ]
        if new and self.group_settings:
            rows = self._conn.execute(_OF_GROUPS, asking(new))
            self._groups |= {row.key: as_allowance(row, self._running[row.key]) for row in rows}
        else:
            self._groups |= {it.key: Allowance(it, self._running[it.key]) for it in new if it.key}

    def of_group(self, group: str) -> Allowance:
        self.read_groups([group])
        return self._groups[group]

    def needed_by(self, group: str | None) -> list[Allowance]:
        if group is None or not self.limits_groups:
            return [self.whole]
        return [self.whole, self.of_group(group)]

    def obstacle(self, group: str | None, resuming: bool) -> Allowance | None:
        return next((it for it in self.needed_by(group) if it.room(resuming=resuming) <= 0), None)

    def in_groups_with_room(self, rows: Sequence[Row]) -> list[Row]:
        if not self.limits_groups:
            return list(rows)
        self.read_groups(row.group for row in rows)
        return [
            row
            for row in rows
            if row.group is None or self.of_group(row.group).room(resuming=row.resuming) > 0
        ]

    def only_resuming(self, groups: Iterable[str]) -> list[str]:
        """Those in which a rate lets nothing new start, though what has begun may go on."""
        self.read_groups(names := set(groups))
        return [it for it in names if self.obstacle(it, False) and not self.obstacle(it, True)]

    def take(self, count: int, group: str | None, resuming: bool) -> int:
        """How many of these alike executions may start. They then count as running."""
        needed = self.needed_by(group)
        taken = int(max(min(count, *(it.room(resuming=resuming) for it in needed)), 0))
        for allowance in needed:
            allowance.take(taken, resuming=resuming)
        return taken

    def admit(self, rows: Sequence[Row], most: int) -> list[Row]:
        """The first of these that there is room for."""
        self.read_groups(row.group for row in rows if self.limits_groups)
        admitted: list[Row] = []
        for row in rows:
            if len(admitted) == most:
                break
            if self.take(1, row.group, row.resuming):
                admitted.append(row)
            elif self.obstacle(row.group, row.resuming) is not self.whole:
                self.met_full_group = True
        return admitted


def registered_limits(task: Row) -> Limits:
    """From a row of `tasks`."""
    window = Window(task.window_opens, task.window_closes, task.window_timezone)
    return Limits(
        task.concurrency,
        task.group_concurrency,
        task.rate_count and (task.rate_count, task.rate_period),
        None if task.window_opens is None else window,
        task.batch_size and Batching(task.batch_size, task.batch_wait),
    )


def read_task_rooms(
    conn: sa.Connection, limits: Mapping[str, Limits], floors: HolderFloors | None = None
) -> dict[str, TaskRoom]:
    """`limits` are what the code says. To act on the answer, lock the tasks' rows first."""
    if not limits:
        return {}
    floors, began = floors or HolderFloors(), time.monotonic()
    wholes = (Limit(name, its.rate, its.concurrency, of_task=True) for name, its in limits.items())
    rows = conn.execute(_OF_TASKS, asking(wholes)).all()
    running: dict[str, Counter[str | None]] = defaultdict(Counter)
    oldest: dict[str, datetime] = {}
    asked = {"p_tasks": list(limits)} | floors.packed(limits)
    for name, group, count, since in conn.execute(_RUNNING, asked):
        running[name][group], oldest[name] = count, min(since, oldest.get(name, since))
    for row in rows:
        floors.note(row.name, oldest.get(row.name), row.now, began)
    return {row.name: TaskRoom(conn, row, limits[row.name], running[row.name]) for row in rows}


def gathers_until(batching: Batching, members: Sequence[Row], now: datetime) -> datetime | None:
    """None once a batch of these ready executions may start."""
    if len(members) >= batching.size or any(row.resuming for row in members):
        return None
    until: datetime = min((row.run_at + batching.wait for row in members), default=now)
    return until if until > now else None
