"""How many executions ended lately, by time and by queue."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta

import sqlalchemy as sa

from durable.models import Status
from durable.sql import expressions
from durable.sql.expressions import Query, interval
from durable.sql.tables import executions
from durable.sql.transaction import SessionLike, joined

MOST_ENDINGS = 50_000
_MOST_BUCKETS = 60
_WIDTHS = [timedelta(seconds=each) for each in (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800)]
_e = executions.c


@dataclass(frozen=True)
class Throughput:
    """Buckets of equal `width` from `start`. The last ends within a second from now."""

    start: datetime
    width: timedelta
    by_status: list[Counter[Status]]
    by_queue: dict[str | None, list[int]]
    is_cut_short: bool  # the period had more endings than are read

    @property
    def span(self) -> timedelta:
        return self.width * len(self.by_status)

    @property
    def totals(self) -> Counter[Status]:
        return sum(self.by_status, Counter())


def throughput(session: SessionLike, period: timedelta) -> Throughput:
    """The last `period`, or as much of it as the latest `MOST_ENDINGS` reach back into."""
    with joined(session) as conn:
        now = expressions.now(conn).replace(microsecond=0) + timedelta(seconds=1)
        latest = sa.select(_e.ended_at).where(_e.ended_at > now - period)
        horizon = conn.scalar(latest.order_by(_e.ended_at.desc()).offset(MOST_ENDINGS).limit(1))
        reach = period if horizon is None else now - horizon
        width = next((each for each in _WIDTHS if each * _MOST_BUCKETS >= reach), _WIDTHS[-1])
        count = max(reach // width, 1)
        start = now - width * count
        rows = conn.execute(_endings(start, now, width)).all()
    by_status: list[Counter[Status]] = [Counter() for _ in range(count)]
    by_queue: dict[str | None, list[int]] = defaultdict(lambda: [0] * count)
    for bucket, queue, status, ended in rows:
        index = (bucket - start) // width
        by_status[index][status] += ended
        by_queue[queue][index] += ended
    return Throughput(start, width, by_status, dict(by_queue), horizon is not None)


def _endings(start: datetime, end: datetime, width: timedelta) -> Query:
    bucket = sa.func.date_bin(interval(sa.literal(width.total_seconds())), _e.ended_at, start)
    ended = sa.select(bucket.label("bucket"), _e.queue, _e.status)
    ended = ended.where(_e.ended_at >= start, _e.ended_at < end)
    rows = ended.subquery("ended")
    return sa.select(rows, sa.func.count()).group_by(*rows.c)
