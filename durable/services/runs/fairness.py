"""Taking turns between groups. A worker goes round each lane's groups from where it left off."""

import json
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from durable.models.execution import GROUPED
from durable.services.executions.wake import NOT_SKIPPED
from durable.services.runs.lanes import RANK
from durable.sql.expressions import ONE, ZERO, Column, Query, inline, parameter
from durable.sql.tables import executions

_MOST_CURSORS = 200
_e = executions.c


class Cursors:
    """For each lane and priority, the group that was served last."""

    def __init__(self) -> None:
        self.has_groups = True  # as far as the last claim saw
        self._last: dict[str, int] = {}

    def packed(self) -> dict[str, str]:
        return {"p_cursors": json.dumps(self._last)}

    def advance(self, served: Iterable[tuple[str | None, int | None, int]]) -> None:
        """By the `lane`, `hop` and `turn_key` of rows from `in_turn`."""
        in_order = sorted((hop, lane, key) for lane, hop, key in served if lane and hop)
        self.move_to({lane: key for _, lane, key in in_order})

    def move_to(self, reached: dict[str, int]) -> None:
        """The last `turn_key` that was reached in each lane."""
        for lane, key in reached.items():
            self._last.pop(lane, None)
            self._last[lane] = key
        for lane in list(self._last)[:-_MOST_CURSORS]:
            del self._last[lane]


def in_turn(lanes: sa.FromClause, share: Column, *columns: Column) -> Query:
    """About `share` rows of a lane's highest priority, spread over its next groups.

    Each has its `lane`, and the `hop` at which its group was reached. It is empty for a lane that
    has no groups.
    """
    head = lanes.c
    in_lane: Any = sa.and_(
        *(_e.ready, _e.turn_key.is_not(None), _e.task == head.task, _e.queue == head.queue),
        *(_e.resuming == head.resuming, head.rank == RANK),
    )
    name = sa.func.md5(sa.func.concat_ws(inline(" "), head.queue, head.task, head.kind, head.rank))
    cursor = sa.cast(sa.cast(parameter("cursors"), JSONB).op("->>")(name), sa.BigInteger)

    def following(key: Column) -> Column:
        keys = sa.select(_e.turn_key).where(in_lane).order_by(_e.turn_key).limit(ONE)
        later, least = keys.where(_e.turn_key > key), keys
        return sa.func.coalesce(
            *(it.correlate_except(executions).scalar_subquery() for it in (later, least))
        )

    start = sa.select(following(cursor).label("key")).where(head.kind >= inline(GROUPED))
    s = start.correlate(lanes).offset(ZERO).subquery().c
    walk = sa.select(ONE.label("hop"), s.key, s.key.label("first")).cte(
        "round", recursive=True, nesting=True
    )
    step = (
        sa.select(following(walk.c.key).label("key")).correlate(walk, lanes).offset(ZERO).lateral()
    )
    walk = walk.union_all(
        sa.select(walk.c.hop + ONE, step.c.key, walk.c.first)
        .join_from(walk, step, sa.true())
        .where(walk.c.hop < share, step.c.key != walk.c.first)
        .correlate(lanes)
    )
    each = (share - ONE).self_group().op("/")(sa.func.count().over()) + ONE
    groups = (
        sa.select(walk.c.hop, walk.c.key, each.label("each")).correlate(lanes).subquery("groups")
    )
    front = (
        sa.select(_e.turn_key, *columns)
        .where(in_lane, _e.turn_key == groups.c.key, NOT_SKIPPED)
        .order_by(_e.run_at, _e.id)
        .limit(groups.c.each)
        .correlate_except(executions)
        .lateral()
    )
    return (
        sa.select(front, name.label("lane"), groups.c.hop)
        .join_from(groups, front, sa.true())
        .correlate(lanes)
    )
