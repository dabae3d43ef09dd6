"""The one statement that releases claims, whatever their transitions."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypedDict, assert_never

import sqlalchemy as sa

from durable.models import Status, StepKind
from durable.models.execution import is_paused
from durable.services.executions.fence import VERDICTS, Verdict, claims, fenced, may_go_on
from durable.services.executions.pause import SET_ASIDE
from durable.services.limits.allowance import refund_starts
from durable.services.runs.outcomes import (
    Backoff,
    Block,
    Continue,
    HandBack,
    Lost,
    Park,
    Release,
    Requeue,
    Rerun,
    Stop,
    Suspend,
    Transition,
)
from durable.sql.expressions import ONE, ZERO, Query, found, inline, interval, looked_up, packed
from durable.sql.tables import executions, steps
from durable.values.failures import Failure


class _Change(TypedDict, total=False):
    """The columns of `_releases`. One that is left out is NULL."""

    waits: bool
    awaiting: int | None
    step_key: str | None
    delay: float | None
    attempts: int
    error: str
    error_type: str | None
    traceback: str | None
    blocked_reason: str
    blocked_by: str | None
    resuming: bool
    unstarted: bool
    lost: bool
    rerun: bool
    stops: bool


def _change(transition: Transition) -> _Change:
    match transition:
        case Suspend(key, _, awaiting, delay):
            return _Change(waits=True, step_key=key, awaiting=awaiting, delay=delay, resuming=True)
        case Park(key):
            return _Change(waits=True, step_key=key, awaiting=1, resuming=True)
        case Backoff(delay, attempts, failure, key):
            return _failed(failure, key) | _Change(delay=delay, attempts=attempts, resuming=False)
        case Rerun(delay, failure, key, is_counted):
            return _failed(failure, key) | _Change(delay=delay, rerun=is_counted, resuming=True)
        case Block(delay, reason, cause, is_loss):
            return _Change(
                delay=delay, blocked_reason=reason, blocked_by=cause, lost=is_loss, resuming=True
            )
        case Stop():
            return _Change(stops=True, resuming=True)  # a failover may have lost its flag
        case Continue():
            return _Change(delay=0, attempts=0, resuming=True)
        case Requeue(delay):
            return _Change(delay=delay, resuming=True)
        case HandBack(delay):
            return _Change(unstarted=True, delay=delay)
        case Lost():
            return _Change(lost=True, resuming=True)
        case _:
            assert_never(transition)


def _failed(failure: Failure, step_key: str | None) -> _Change:
    error, error_type, traceback = failure
    return _Change(error=error, error_type=error_type, traceback=traceback, step_key=step_key)


_releases = claims(
    waits=sa.Boolean,
    awaiting=sa.Integer,
    step_key=sa.Text,
    delay=sa.Double,
    attempts=sa.Integer,
    error=sa.Text,
    error_type=sa.Text,
    traceback=sa.Text,
    blocked_reason=sa.Text,
    blocked_by=sa.Text,
    resuming=sa.Boolean,
    unstarted=sa.Boolean,
    lost=sa.Boolean,
    rerun=sa.Boolean,
    stops=sa.Boolean,
)


def _release() -> Query:
    members = fenced(_releases, "awaiting", "run_at", "last_try")
    m, e = members.c, executions.c
    # The flag lets a last try run, so it is the run that says when that is over.
    is_over = (m.stops & m.row_last_try).is_(True) & may_go_on(members)
    is_released = may_go_on(members) & ~is_over
    waits = m.waits.is_(True)
    awaiting = sa.func.coalesce(m.awaiting, m.row_awaiting)
    deadline = sa.select(steps.c.deadline).where(
        steps.c.execution_id == m.id, steps.c.key == m.step_key
    )
    its_sleep = deadline.where(steps.c.kind == inline(StepKind.SLEEP)).correlate_except(steps)
    its_place = sa.func.least(m.row_run_at, m.now)  # in the queue, which it keeps
    run_at = sa.case(
        (waits & awaiting.is_(None) & ~found(its_sleep), m.now),  # a failover has lost the wait
        (waits & (awaiting == ZERO), its_place),  # the outcome came while the handler unwound
        (waits, sa.func.least(deadline.scalar_subquery(), m.now + interval(m.delay))),
        (m.delay.is_not(None), m.now + interval(m.delay)),
        else_=its_place,
    )
    timed = sa.select(members, run_at.label("due_at")).where(is_released)
    t = timed.offset(ZERO).subquery("timed").c
    is_due = (t.due_at <= t.now).is_(True)
    waits, never_began = t.waits.is_(True), t.unstarted.is_(True)
    has_failed = t.error.is_not(None) & ~e.last_try  # whose error says why it is stopping
    keeps_its_error = e.last_try | never_began | (e.attempts > ZERO)
    released = (
        sa.update(executions)
        .where(looked_up(e.id, t.id))
        .values(
            status=sa.case((waits & ~is_due, inline(Status.WAITING)), else_=inline(Status.PENDING)),
            ready=is_due & ~is_paused(e),
            run_at=sa.case((is_due & is_paused(e), SET_ASIDE), else_=t.due_at),
            worker_id=sa.null(),
            claim_token=sa.null(),
            step_key=sa.case((e.last_try, e.step_key), else_=t.step_key),
            awaiting=sa.case((waits, sa.func.coalesce(t.awaiting, e.awaiting))),
            blocked_reason=sa.case((never_began, e.blocked_reason), else_=t.blocked_reason),
            blocked_by=sa.case((never_began, e.blocked_by), else_=t.blocked_by),
            backoff_key=sa.func.coalesce(sa.case((has_failed, t.step_key)), e.backoff_key),
            resuming=sa.func.coalesce(t.resuming, e.resuming),
            runs=e.runs - sa.cast(never_began, sa.Integer),
            started_at=sa.case((~(never_began & (e.runs == ONE)), e.started_at)),
            attempts=sa.func.coalesce(t.attempts, e.attempts),
            losses=e.losses + sa.cast(t.lost.is_(True), sa.Integer),
            reruns=e.reruns + sa.cast(t.rerun.is_(True), sa.Integer),
            **{
                name: sa.case((has_failed, t[name]), (keeps_its_error, e[name]))
                for name in Failure._fields
            },
        )
    )
    verdict = sa.case((is_over, inline(Verdict.STOPPED.value)), else_=m.verdict)
    return sa.select(m.n, verdict).where(~is_released).add_cte(released.cte("released"))


_RELEASE = _release()


def release(conn: sa.Connection, releases: Mapping[int, Release]) -> dict[int, Verdict]:
    """Returns those that were not released, with why. One that is STOPPED is left locked."""
    members = [
        {"n": n, "id": each.id, "token": each.token, **_change(each.transition)}
        for n, each in releases.items()
    ]
    unstarted = defaultdict(list)
    for each in releases.values():
        if isinstance(each.transition, HandBack):
            unstarted[each.token].append(each.id)
    for token in sorted(unstarted):
        refund_starts(conn, token, unstarted[token])
    refused = conn.execute(_RELEASE, packed(members)) if members else ()
    return {n: VERDICTS[verdict] for n, verdict in refused}
