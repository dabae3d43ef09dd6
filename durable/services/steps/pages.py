"""`ctx.as_completed`: one subscription for each execution, read a page of outcomes at a time."""

from collections.abc import Collection
from itertools import takewhile
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models import Status, StepStatus
from durable.services.executions.fence import Verdict
from durable.services.executions.wake import came_in_time
from durable.services.steps.save import StepOutcome, StepWrite, lock_claim, perform, read_step
from durable.services.steps.subscribe import await_results
from durable.services.steps.wait import Answer, Undecided, gathered_member
from durable.sql.expressions import (
    NOW,
    ONE,
    Query,
    Row,
    among,
    as_text,
    first_that_fit,
    inline,
    packed_ids,
    parameter,
)
from durable.sql.tables import executions, steps, subscriptions

_MOST_OUTCOMES, _MOST_BYTES = 1000, 4 * 1024 * 1024
_s = subscriptions.c
_id, _key = parameter("id", sa.Uuid), parameter("key")
_ours = (_s.execution_id == _id) & (_s.key == _key)
_deadline = (
    sa.select(steps.c.deadline)
    .where(steps.c.execution_id == _id, steps.c.key == _key)
    .scalar_subquery()
)


class NextPage(NamedTuple):
    write: StepWrite  # of the page
    key: str  # of the call's own step, which has the deadline
    remaining: Collection[UUID]
    stops_at_a_failure: bool


def _arrived() -> Query:
    order = (_s.ended_at, _s.source_id)
    first = sa.select(_s.source_id, _s.task, _s.status, _s.outcome, _s.ended_at)
    first = first.where(_ours, _s.status.is_not(None), came_in_time(_s.ended_at, _deadline))
    first = first.order_by(*order).limit(inline(_MOST_OUTCOMES))
    s = first_that_fit(first, "outcome", _MOST_BYTES).c
    return sa.select(
        s.source_id,
        s.task,
        as_text(s.status).label("status"),
        as_text(s.outcome).label("outcome"),
    ).order_by(s.ended_at, s.source_id)


_ARRIVED = _arrived()
_STANDING = sa.select(sa.select(sa.func.count()).where(_ours).scalar_subquery(), _deadline <= NOW)
_SUBSCRIBED = sa.select(_s.source_id).where(_ours)
_UNSUBSCRIBE = sa.delete(subscriptions).where(_ours, among(_s.source_id))
_AWAIT_ONE = (
    sa.update(executions)
    .where(executions.c.id == _id)
    .values(step_key=_key, awaiting=ONE, has_dependents=sa.true())
)
_AWAIT_NONE = sa.update(executions).where(executions.c.id == _id).values(awaiting=sa.null())


def next_page(conn: sa.Connection, asked: NextPage) -> Answer:
    """BUSY means commit, and ask again. Raises Busy."""
    write, fence = asked.write, asked.write.fence
    if (verdict := lock_claim(conn, fence)) != Verdict.OK:
        return verdict
    if stored := read_step(conn, fence.id, write.step["key"]):  # the reply was lost
        return stored
    ours = {"p_id": fence.id, "p_key": asked.key}
    subscribed, has_expired = conn.execute(_STANDING, ours).one()
    if subscribed != len(asked.remaining):  # at first, and after a retry
        known = set(conn.scalars(_SUBSCRIBED, ours))
        conn.execute(_UNSUBSCRIBE, ours | packed_ids(known.difference(asked.remaining)))
        conn.execute(_AWAIT_ONE, ours)
        new = [
            {"n": 0, "id": fence.id, "key": asked.key, "source_id": id_}
            for id_ in asked.remaining
            if id_ not in known
        ]
        busy, unknown = await_results(conn, new)
        if unknown:
            missing = StepOutcome(status=StepStatus.FAILED, detail={"not_found": str(unknown[0])})
            return perform(conn, write, lambda _: missing)
        if busy:
            return Verdict.BUSY
    if arrived := list(conn.execute(_ARRIVED, ours)):
        page, outcome = _cut(arrived, asked.stops_at_a_failure)
        conn.execute(_UNSUBSCRIBE, ours | packed_ids(row.source_id for row in page))
        # A count left at zero would end the run's next sleep at once.
        conn.execute(_AWAIT_NONE, ours)
        return perform(conn, write, lambda _: outcome)
    if has_expired:
        return perform(conn, write, lambda _: {"status": StepStatus.TIMED_OUT})
    conn.execute(_AWAIT_ONE, ours)
    return Undecided.SUSPEND


def _cut(arrived: list[Row], stops_at_a_failure: bool) -> tuple[list[Row], StepOutcome]:
    """A failure that is raised has a page to itself, so that a retry forgets no other outcome."""
    if stops_at_a_failure and (first := arrived[0]).status != Status.COMPLETED:
        about = {"execution": str(first.source_id), "task": first.task}
        return [first], {
            "status": StepStatus(first.status),
            "result": first.outcome,
            "detail": about,
        }
    if stops_at_a_failure:
        arrived = list(takewhile(lambda row: row.status == Status.COMPLETED, arrived))
    members = (
        gathered_member(str(id_), status, value, task) for id_, task, status, value in arrived
    )
    return arrived, {"result": "{" + ",".join(members) + "}"}
