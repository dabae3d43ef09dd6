"""How much room a task's limits leave. Admission acts on it, and `explain` reports it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from enum import Enum, auto

import sqlalchemy as sa

from durable.sql.expressions import (
    NOW,
    Query,
    Row,
    among_names,
    batch,
    interval,
    lateral,
    packed,
)
from durable.sql.tables import executions, starts
from durable.tasks import Batching, Limits
from durable.values.calendar import Window

_e = executions.c


def _recent_starts() -> Query:
    rates = batch(task=sa.Text, period=sa.Double)
    is_recent = starts.c.started_at > NOW - interval(rates.c.period)
    totals = sa.select(sa.func.sum(starts.c.count), sa.func.min(starts.c.started_at))
    recent = lateral(totals.where(starts.c.task == rates.c.task, is_recent))
    return sa.select(rates.c.task, recent).join_from(rates, recent, sa.true())


_RECENT_STARTS = _recent_starts()
_RUNNING = (
    sa.select(_e.task, _e.group, sa.func.count())
    .where(_e.worker_id.is_not(None), among_names(_e.task, "tasks"))
    .group_by(_e.task, _e.group)
)


class Full(Enum):
    """The limit that holds an execution back."""

    CONCURRENCY = auto()
    GROUP = auto()
    RATE = auto()


class Allowance:
    """The room that one task has left."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.running = limits, Counter[str | None]()
        self.slots = limits.concurrency or float("inf")
        self.starts = limits.rate[0] if limits.rate else float("inf")
        self.next_start_at: datetime | None = None  # when its oldest recent start stops counting
        self.met_full_group = False

    def obstacle(self, row: Row) -> Full | None:
        if self.slots <= 0:
            return Full.CONCURRENCY
        if self.starts <= 0 and not row.resuming:
            return Full.RATE
        most = self.limits.group_concurrency
        is_full = most and row.group is not None and self.running[row.group] >= most
        return Full.GROUP if is_full else None

    def takes_of(self, count: int, group: str | None, resuming: bool) -> int:
        """How many of these alike executions may start, which it then counts as running."""
        most = self.limits.group_concurrency
        in_group = most - self.running[group] if most and group is not None else count
        taken = int(max(min(count, self.slots, in_group, count if resuming else self.starts), 0))
        self.slots -= taken
        self.starts -= 0 if resuming else taken
        self.running[group] += taken
        return taken

    def takes(self, row: Row) -> bool:
        if obstacle := self.obstacle(row):
            self.met_full_group |= obstacle is Full.GROUP
            return False
        return bool(self.takes_of(1, row.group, row.resuming))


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


def read_allowances(conn: sa.Connection, limits: Mapping[str, Limits]) -> dict[str, Allowance]:
    """To act on them, lock the tasks' rows first."""
    allowances = {name: Allowance(its) for name, its in limits.items()}
    for name, group, count in conn.execute(_RUNNING, {"p_tasks": list(limits)}):
        allowances[name].running[group] = count
        allowances[name].slots -= count
    periods = {name: its.rate[1] for name, its in limits.items() if its.rate}
    rates = [{"task": name, "period": period.total_seconds()} for name, period in periods.items()]
    for name, count, oldest in conn.execute(_RECENT_STARTS, packed(rates)) if rates else ():
        if count:
            allowances[name].starts -= count
            allowances[name].next_start_at = oldest + periods[name]
    return allowances


def gathers_until(batching: Batching, members: Sequence[Row], now: datetime) -> datetime | None:
    """None once a batch of these ready executions may start."""
    if len(members) >= batching.size or any(row.resuming for row in members):
        return None
    until: datetime = min((row.run_at + batching.wait for row in members), default=now)
    return until if until > now else None
