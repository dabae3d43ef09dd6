"""Serving groups in rotation. A worker goes round each lane's groups from where it left off."""

import json
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from durable.models.execution import GROUPED
from durable.services.executions.wake import NOT_SKIPPED
from durable.services.runs.lanes import RANK
from durable.sql.expressions import ONE, ZERO, Column, Query, first_of, inline, parameter
from durable.sql.tables import executions

_MOST_CURSORS = 200
_FURTHEST_KEY = 2**63 - 1024  # that a float can hold
_e = executions.c


class Cursors:
    """For each lane and priority, the group that was served last."""

    def __init__(self) -> None:
        self.has_groups = True  # as far as the last claim saw
        self._last: dict[str, int] = {}

    def packed(self) -> dict[str, str]:
        return {"p_cursors": json.dumps(self._last)}

    def advance(self, served: Iterable[tuple[str | None, int | None, int]]) -> None:
        """By the `lane`, `hop` and `turn_key` of rows from `in_rotation`."""
        in_order = sorted((hop, lane, key) for lane, hop, key in served if lane and hop)
        self.move_to({lane: key for _, lane, key in in_order})

    def move_to(self, reached: dict[str, int]) -> None:
        """The last `turn_key` that was reached in each lane."""
        for lane, key in reached.items():
            self._last.pop(lane, None)
            self._last[lane] = key
        for lane in list(self._last)[:-_MOST_CURSORS]:
            del self._last[lane]


def _as_float(number: Column) -> Column:
    return sa.cast(number, sa.Double)


def in_rotation(lanes: sa.FromClause, share: Column, *columns: Column) -> Query:
    """About `share` rows of a lane's highest priority, spread over its next groups.

    Each has its `lane`, and the `hop` at which its group was reached. It is empty for a lane that
    has no groups.
    """
    head = lanes.c
    in_lane: Any = sa.and_(
        *(_e.ready, _e.turn_key.is_not(None), _e.task == head.task, _e.queue == head.queue),
        *(_e.resuming == head.resuming, head.rank == RANK),
        _e.run_at >= head.run_at,  # which passes over dead entries without looking them up
    )
    name = sa.func.md5(sa.func.concat_ws(inline(" "), head.queue, head.task, head.kind, head.rank))
    cursor = sa.cast(sa.cast(parameter("cursors"), JSONB).op("->>")(name), sa.BigInteger)
    keys = sa.select(_e.turn_key).where(in_lane, NOT_SKIPPED).correlate_except(executions)

    # Backwards, since under an old snapshot a group's entries begin with all its dead ones.
    last = keys.order_by(_e.turn_key.desc(), _e.run_at.desc(), _e.id.desc())
    start = first_of(last.where(_e.turn_key < cursor), last)
    walk = (
        sa.select(start, ONE.label("hop"), start.c.turn_key.label("first"), name.label("lane"))
        .add_columns(_as_float(ZERO).label("gap"))
        .where(head.kind >= inline(GROUPED))
        .correlate(lanes)
        .cte("round", recursive=True, nesting=True)
    )
    w = walk.c
    # A search with no far bound compares the whole rest of its index page. Keys are hashes, so
    # the gaps between the last few say how far away the next is likely to be.
    likely = sa.func.greatest(w.turn_key - inline(3) * w.gap, inline(-_FURTHEST_KEY))
    likely = sa.func.least(likely, inline(_FURTHEST_KEY))
    onward = last.where(_e.turn_key < w.turn_key)
    step = first_of(onward.where(_e.turn_key >= sa.cast(likely, sa.BigInteger)), onward, last)
    gap = sa.func.greatest(_as_float(w.turn_key) - step.c.turn_key, ZERO)
    walk = walk.union_all(
        sa.select(
            step, w.hop + ONE, w.first, w.lane, (inline(3) * w.gap + gap) / _as_float(inline(4))
        )
        .join_from(walk, step, sa.true())
        .where(w.hop < share, step.c.turn_key != w.first)
        .correlate(lanes)
    )
    each = (share - ONE).self_group().op("/")(sa.func.count().over()).self_group() + ONE
    groups = sa.select(walk, each.label("each")).correlate(lanes).subquery("groups")
    g = groups.c
    of_group = keys.add_columns(*columns).where(_e.turn_key == g.turn_key)
    front = of_group.order_by(_e.run_at, _e.id).limit(g.each).lateral()
    return sa.select(front, g.lane, g.hop).join_from(groups, front, sa.true()).correlate(lanes)
