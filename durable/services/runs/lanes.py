"""Lanes: the runs of the ready index that share a queue, a task and a kind."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.sql.expression import Grouping

from durable.models.execution import GROUPED, lane_kind
from durable.services.executions.wake import NOT_SKIPPED
from durable.services.limits.figures import settings_of_task
from durable.sql.expressions import (
    ONE,
    ZERO,
    Column,
    Query,
    Timestamp,
    among_names,
    batch,
    found,
    inline,
    materialized,
    packed,
    parameter,
)
from durable.sql.floors import LOWEST, NO_FLOORS, Floors, Place, Segment
from durable.sql.tables import executions, queues

_e = executions.c
KIND = lane_kind(_e.resuming, _e.turn_key)
RANK = -_e.priority
PLACE = (RANK, _e.run_at, _e.id)
PLACE_COLUMNS = (RANK.label("rank"), _e.run_at, _e.id)
_LAST_RANK = 2**31 - 1
_FRONT = (-_LAST_RANK, *LOWEST)


def element(array: Column, index: Column) -> Column:
    return Grouping(array)[index]


def lanes_of(
    queue_names: Collection[str], tasks: Collection[str], floors: Floors = NO_FLOORS
) -> dict[str, Any]:
    """The parameters of `lane_heads`.

    An index scan stops at its upper bound only if the columns before it are fixed. So a queue's
    tasks that have no floor are given as spans of names, and each of the others in stretches.
    """
    names = sorted(tasks)
    known: dict[str, dict[str, dict[Segment, Place]]] = defaultdict(lambda: defaultdict(dict))
    for segment, place in floors.items():
        if isinstance(segment, Segment):
            known[segment.queue][segment.task][segment] = place
    spans: list[dict[str, Any]] = []
    stretches: list[dict[str, Any]] = []
    for queue in dict.fromkeys(queue_names):
        its = known.get(queue, {})
        for has_floors, run in groupby(sorted({*names, *its}) if its else names, its.__contains__):
            some = list(run)
            if not has_floors:
                spans.append({"queue": queue, "first": some[0], "last": some[-1]})
                continue
            stretches += (it for task in some if task in tasks for it in _stretches(its[task]))
    return {"p_tasks": names} | packed(spans, "spans") | packed(stretches, "stretches")


def _stretches(floors: dict[Segment, Place]) -> Iterator[dict[str, Any]]:
    """All of one task's lanes in one queue, but for what lies below these floors."""
    queue, task, *_ = next(iter(floors))
    for kind in range(2 * GROUPED):
        starts = sorted((it.rank, *place) for it, place in floors.items() if it.kind == kind)
        last_ranks = [rank - 1 for rank, *_ in starts] + [_LAST_RANK]
        for (rank, run_at, id_), last_rank in zip([_FRONT, *starts], last_ranks, strict=True):
            start = {
                "rank": rank,
                "run_at": run_at if run_at > LOWEST[0] else "-infinity",
                "id": id_,
            }
            yield {"queue": queue, "task": task, "kind": kind, "last_rank": last_rank, **start}


def _first(*conditions: sa.ColumnElement[bool], last_rank: Column) -> Query:
    lane = (_e.queue, _e.task, KIND.label("kind"), _e.resuming)
    head = sa.select(*lane, *PLACE_COLUMNS, last_rank.label("last_rank"))
    return head.where(_e.ready, *conditions).order_by(_e.queue, _e.task, KIND, *PLACE).limit(ONE)


def _hops() -> sa.CTE:
    """It hops from lane to lane, so idle tasks and the backlogs of other tasks cost nothing."""
    spans = batch("spans", queue=sa.Text, first=sa.Text, last=sa.Text)

    def next_lane(span: Any, is_past: sa.ColumnElement[bool]) -> sa.FromClause:
        within = (_e.queue == span.queue, is_past, _e.task <= span.last)
        return _first(*within, last_rank=inline(_LAST_RANK)).lateral()

    first = next_lane(spans.c, _e.task >= spans.c.first)
    walk = sa.select(first, spans.c.last).join_from(spans, first, sa.true())
    w = (lanes := walk.cte("lanes", recursive=True)).c
    names = sa.cast(parameter("tasks", ARRAY(sa.Text)), ARRAY(sa.Text))
    following = element(names, sa.func.width_bucket(w.task, names) + ONE)  # a binary search
    stays = among_names(w.task, "tasks")
    least = sa.case((stays, w.task), else_=following), sa.case((stays, w.kind + ONE), else_=ZERO)
    step = next_lane(w, sa.tuple_(_e.task, KIND) >= sa.tuple_(*least))
    return lanes.union_all(sa.select(step, w.last).join_from(lanes, step, sa.true()))


def _in_stretch(start: Any) -> list[sa.ColumnElement[bool]]:
    return [
        *(_e.queue == start.queue, _e.task == start.task, start.kind == KIND),
        sa.tuple_(*PLACE) >= sa.tuple_(start.rank, start.run_at, start.id),
        start.last_rank >= RANK,
    ]


def lane_heads() -> sa.Subquery:
    """The first row of each lane of the tasks in `lanes_of`, or of each of its stretches."""
    lane = {"queue": sa.Text, "task": sa.Text, "kind": sa.Integer, "last_rank": sa.Integer}
    stretches = batch("stretches", **lane, rank=sa.Integer, run_at=Timestamp, id=sa.Uuid)
    head = _first(*_in_stretch(stretches.c), last_rank=stretches.c.last_rank).lateral()
    hops = _hops()
    return sa.union_all(
        sa.select(*list(hops.c)[:-1]).where(among_names(hops.c.task, "tasks")),
        sa.select(head).join_from(stretches, head, sa.true()),
    ).subquery("heads")


def open_lanes(*, unless_set: bool = False) -> sa.CTE:
    """The heads that may be claimed from.

    `unless_set` leaves out tasks that an operator has limited, which the worker may not know yet.
    """
    h = (heads := lane_heads()).c
    is_paused = found(sa.select(ONE).where(queues.c.name == h.queue, queues.c.paused))
    is_limited = found(settings_of_task(h.task)) if unless_set else sa.false()
    return materialized(
        sa.select(heads).where(~is_paused, ~is_limited).order_by(h.rank, h.run_at), "open_lanes"
    )


def front_of(lanes: sa.FromClause, limit: Column, *columns: Column) -> Query:
    """A lane's first rows. Starting at its head skips the dead index entries before it."""
    its = sa.select(*columns).where(_e.ready, *_in_stretch(lanes.c), NOT_SKIPPED)
    return its.order_by(*PLACE).limit(limit)
