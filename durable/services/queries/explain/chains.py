"""Following what an execution waits for, and what that waits for in turn."""

from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models import Status, StepKind
from durable.models.execution import is_owed
from durable.services.executions.turns import first_in_line
from durable.services.queries.executions import IS_FAILING
from durable.sql.expressions import (
    NOW,
    Query,
    Timestamp,
    among,
    inline,
    packed_ids,
    parameter,
    unindexed,
)
from durable.sql.tables import executions, steps, subscriptions

MOST_LINKS = 20_000


class Link(NamedTuple):
    target: UUID
    deadline: datetime | None
    is_race: bool


class Chain(NamedTuple):
    ids: list[UUID]  # if it closes a circle, its last id also stands earlier
    circle: list[Link]


def _ways_to_wait() -> list[Query]:
    """Each gives the links that lead from one row of `executions`."""
    e, s, t, followup = executions.c, subscriptions.c, steps.c, executions.alias("followup")
    untimed = (sa.cast(sa.null(), Timestamp), sa.false())
    is_race = t.kind == inline(StepKind.WAIT_FOR_ANY)
    for_a_result = (
        sa.select(s.source_id.label("target"), t.deadline, is_race.label("is_race"))
        .join_from(executions, steps, (t.execution_id == e.id) & (t.key == e.step_key))
        .join(subscriptions, (s.execution_id == e.id) & (s.wait_key == e.step_key))
        .where(unindexed(e.status == inline(Status.WAITING)), s.event.is_(None), s.status.is_(None))
    )
    for_its_turn = sa.select(e.after_id, *untimed).where(
        unindexed(e.after_id.is_not(None) & e.ended_at.is_(None))
    )
    is_next = is_owed(followup.c) & followup.c.after_id.is_(None)
    to_be_undone = (
        sa.select(followup.c.id, *untimed)
        .join_from(executions, followup, followup.c.parent_id == e.id)
        .where(unindexed(e.ended_at.is_not(None) & is_next))
    )
    first = first_in_line(executions).correlate(executions).lateral("ahead")
    for_its_entity = (
        sa.select(first.c.id, *untimed)
        .join_from(executions, first, first.c.id != e.id)
        .where(unindexed((e.line_at <= NOW) & e.ended_at.is_(None)))
    )
    return [for_a_result, for_its_turn, for_its_entity, to_be_undone]


def _reachable() -> Query:
    root = sa.select(
        sa.cast(sa.null(), sa.Uuid).label("waiter"),
        sa.cast(parameter("id", sa.Uuid), sa.Uuid).label("target"),
        sa.cast(sa.null(), Timestamp).label("deadline"),
        sa.false().label("is_race"),
    ).cte("reachable", recursive=True)
    ways = (way.where(executions.c.id == root.c.target).correlate(root) for way in _ways_to_wait())
    links = sa.union_all(*ways).lateral("links")
    walk = root.union(sa.select(root.c.target, links).join_from(root, links, sa.true()))
    return sa.select(walk).limit(inline(MOST_LINKS))


_REACHABLE = _reachable()
_FAILING = sa.select(executions.c.id).where(among(executions.c.id), unindexed(IS_FAILING))


def reachable(conn: sa.Connection, root: UUID) -> set[UUID]:
    """It, and all that it waits for."""
    return {row.target for row in conn.execute(_REACHABLE, {"p_id": root})}


def follow(conn: sa.Connection, root: UUID) -> Chain:
    """Where there is a choice, it takes a link to a circle, else to a failure, else the oldest."""
    links: dict[UUID, list[Link]] = defaultdict(list)
    for waiter, *link in conn.execute(_REACHABLE, {"p_id": root}):
        if waiter is not None:
            links[waiter].append(Link(*link))
    doomed = _leading_to_a_circle(links)
    troubled = _leading_to_a_failure(conn, links)
    taken: dict[UUID, Link] = {}
    at = root
    while at not in taken and at in links:
        taken[at] = min(
            links[at],
            key=lambda link: (link.target not in doomed, link.target not in troubled, link.target),
        )
        at = taken[at].target
    ids = [*taken, at]
    return Chain(ids, list(taken.values())[ids.index(at) :])


def _leading_to_a_failure(conn: sa.Connection, links: dict[UUID, list[Link]]) -> set[UUID]:
    if all(len(out) == 1 for out in links.values()):
        return set()
    waiters = defaultdict(list)
    for at, out in links.items():
        for link in out:
            waiters[link.target].append(at)
    troubled, new = set(), list(conn.scalars(_FAILING, packed_ids(waiters)))
    while new:
        if (at := new.pop()) not in troubled:
            troubled.add(at)
            new += waiters[at]
    return troubled


def _leading_to_a_circle(links: dict[UUID, list[Link]]) -> set[UUID]:
    order = TopologicalSorter({at: [link.target for link in out] for at, out in links.items()})
    with suppress(CycleError):
        order.prepare()
    left = set(links)
    while free := order.get_ready():
        order.done(*free)
        left.difference_update(free)
    return left
