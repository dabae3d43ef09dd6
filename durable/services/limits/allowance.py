"""How much room a limit has left, and the record of starts that a rate is judged by."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from math import inf
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, Insert

from durable.limits import Limit
from durable.services.limits.figures import as_limit, as_member, limit_batch, with_figures
from durable.sql.expressions import (
    NOW,
    ZERO,
    Column,
    Row,
    among,
    as_text,
    insert_from,
    interval,
    lateral,
    packed,
    packed_ids,
    parameter,
    unindexed,
)
from durable.sql.tables import starts

_s = starts.c


@dataclass
class Allowance:
    """The room that a task, a group, a shared limit or one of its keys has left."""

    limit: Limit  # with the figures that are in force
    running: int = 0
    started: int = 0  # within the period of its rate
    next_start_at: datetime | None = None  # when the oldest of those stops counting

    @property
    def slots(self) -> float:
        return (inf if self.limit.concurrency is None else self.limit.concurrency) - self.running

    @property
    def starts(self) -> float:
        return (self.limit.rate[0] if self.limit.rate else inf) - self.started

    def room(self, *, resuming: bool = False) -> float:
        """How many more may run. An execution that resumes has already been counted as a start."""
        return self.slots if resuming else min(self.slots, self.starts)

    def take(self, count: int = 1, *, resuming: bool = False) -> None:
        self.running += count
        self.started += 0 if resuming else count


def _counted_under(limit: Any) -> Column:
    """A whole task's starts are stored under its name, which is where release 0.2.0 reads them."""
    return sa.case((limit.of_task & limit.key.is_(None), limit.name), else_=as_text(limit.id))


def allowances() -> sa.Subquery:
    """For each limit in `asking`: the figures that are in force, and what has started lately."""
    figures = lateral(with_figures(limit_batch("asked")), "figures")
    period = interval(sa.cast(sa.extract("epoch", figures.c.rate_period), sa.Double))
    # A start stops counting sooner if the period has been shortened since it was recorded.
    counts_until = sa.func.least(_s.counts_until, _s.started_at + period)
    recent = lateral(
        sa.select(
            sa.func.coalesce(sa.func.sum(_s["count"]), ZERO).label("started"),
            sa.func.min(counts_until).label("next_start_at"),
        ).where(
            _s.task == _counted_under(figures.c),
            _s.started_at > NOW - period,
            unindexed(_s.counts_until > NOW),  # its index holds the starts of every limit
        )
    )
    return sa.select(figures, recent).join_from(figures, recent, sa.true()).subquery("allowances")


def asking(limits: Iterable[Limit]) -> dict[str, Any]:
    return packed([as_member(it) for it in {limit.id: limit for limit in limits}.values()], "asked")


def as_allowance(row: Row, running: int) -> Allowance:
    return Allowance(as_limit(row), running, row.started, row.next_start_at)


def recording_starts() -> Insert:
    """Takes rows of `limit_batch`, packed as "starts", each with its number of `starts`."""
    new = limit_batch("starts", starts=sa.Integer, token=sa.BigInteger, claimed=ARRAY(sa.Uuid)).c
    until = NOW + new.rate_period
    recorded = insert_from(
        starts,
        ["task", "started_at", "counts_until", "count", "claim_token", "claimed"],
        sa.select(_counted_under(new), NOW, until, new.starts, new.token, new.claimed),
    )
    added = {"count": _s["count"] + recorded.excluded["count"]}
    return recorded.on_conflict_do_update(starts.primary_key, set_=added)


def _refund() -> sa.Update:
    each = sa.func.unnest(_s.claimed).column_valued("claimed_id")
    begun = sa.select(each).where(~among(each)).correlate(starts)
    kept = sa.func.array(begun.scalar_subquery(), type_=ARRAY(sa.Uuid))
    refunded = sa.func.cardinality(_s.claimed) - sa.func.cardinality(kept)
    return (
        sa.update(starts)
        .where(_s.claim_token == parameter("token", sa.BigInteger))
        .values(claimed=kept, count=_s["count"] - refunded)
    )


_REFUND = _refund()


def refund_starts(conn: sa.Connection, token: int, execution_ids: Collection[UUID]) -> None:
    """These were claimed and never began, so they spend no rate. Doing it twice is harmless."""
    conn.execute(_REFUND, packed_ids(execution_ids) | {"p_token": token})
