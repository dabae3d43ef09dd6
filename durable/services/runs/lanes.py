"""Lanes: the runs of the ready index that share a queue, a task and a kind."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, aggregate_order_by
from sqlalchemy.sql.expression import Grouping

from durable.models.execution import lane_kind
from durable.services.executions.wake import NOT_SKIPPED
from durable.services.limits.figures import settings_of_task
from durable.sql.expressions import (
    ONE,
    ZERO,
    Column,
    Query,
    among_names,
    found,
    inline,
    materialized,
    parameter,
)
from durable.sql.tables import executions, queues

_e = executions.c
_KIND = lane_kind(_e.resuming, _e.turn_key)
RANK = -_e.priority
PLACE = (RANK, _e.run_at, _e.id)
PLACE_COLUMNS = (RANK.label("rank"), _e.run_at, _e.id)


def element(array: Column, index: Column) -> Column:
    return Grouping(array)[index]


def _past(lane: sa.FromClause) -> sa.Tuple:
    """The least that the next lane of the wanted queues and tasks can be."""
    name = sa.func.unnest(parameter("tasks", ARRAY(sa.Text))).column_valued("name")
    in_order = sa.func.array_agg(aggregate_order_by(name, sa.collate(name, "C")))
    names = sa.cast(sa.select(in_order).scalar_subquery(), ARRAY(sa.Text))
    queue, task = lane.c.queue, lane.c.task
    following = element(names, sa.func.width_bucket(task, names) + ONE)  # a binary search
    stays = lane.c.is_wanted
    moves_on = among_names(queue, "queues") & following.is_not(None)
    return sa.tuple_(
        sa.case((stays | moves_on, queue), else_=queue + sa.func.chr(ONE)),
        sa.case((stays, task), (moves_on, following), else_=inline("")),
        sa.case((stays, lane.c.kind + ONE), else_=ZERO),
    )


def open_lanes(*, unless_set: bool = False) -> sa.CTE:
    """The head of each lane that has ready rows and may be claimed from.

    It hops through the ready index, so idle queues, idle tasks and other tasks cost nothing.
    `unless_set` leaves out tasks that an operator has limited, which the worker may not know yet.
    """
    lane = (_e.queue, _e.task, _KIND)
    is_wanted = among_names(_e.queue, "queues") & among_names(_e.task, "tasks")
    head = sa.select(
        _e.queue,
        _e.task,
        _KIND.label("kind"),
        _e.resuming,
        *PLACE_COLUMNS,
        is_wanted.label("is_wanted"),
    ).where(_e.ready)
    head = head.order_by(*lane, *PLACE).limit(ONE)
    walk = sa.select(head.subquery()).cte("lanes", recursive=True)
    following = head.where(sa.tuple_(*lane) >= _past(walk)).lateral()
    lanes = walk.union_all(sa.select(following).join_from(walk, following, sa.true()))
    is_paused = found(sa.select(ONE).where(queues.c.name == lanes.c.queue, queues.c.paused))
    is_limited = found(settings_of_task(lanes.c.task)) if unless_set else sa.false()
    return materialized(
        sa.select(lanes)
        .where(lanes.c.is_wanted, ~is_paused, ~is_limited)
        .order_by(lanes.c.rank, lanes.c.run_at),
        "open_lanes",
    )


def front_of(lanes: sa.FromClause, limit: Column, *columns: Column) -> Query:
    """A lane's first rows. Starting at its head skips the dead index entries before it."""
    head = lanes.c
    return (
        sa.select(*columns)
        .where(_e.ready, _e.queue == head.queue, _e.task == head.task, head.kind == _KIND)
        .where(sa.tuple_(*PLACE) >= sa.tuple_(head.rank, head.run_at, head.id), NOT_SKIPPED)
        .order_by(*PLACE)
        .limit(limit)
    )
