"""Giving up claims: each run ends its execution, or releases it to run again later."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models import BlockedBy, Status, StepKind
from durable.services.ending import Ending, complete_loners, end
from durable.services.fencing import VERDICTS, Verdict, claims, fenced, has_its_steps, may_go_on
from durable.services.recording import StepWrite, save_steps
from durable.services.sql import (
    NOW,
    ONE,
    ZERO,
    Query,
    executions,
    found,
    inline,
    interval,
    looked_up,
    packed,
    steps,
)
from durable.tasks import Aftercare
from durable.values.failures import Failure


class Release(NamedTuple):
    """An execution that stays open. Its `fields`, members of `_releases`, come from below."""

    id: UUID
    token: int
    fields: dict[str, Any]
    write: StepWrite | None = None  # commits with it
    aftercare: Aftercare | None = None  # in case it turns out to be cancelled


Outcome = Ending | Release


def suspended(key: str, awaiting: int | None = None) -> dict[str, Any]:
    """Until the deadline of step `key`, or until its wait has the outcomes that it needs."""
    return {"waits": True, "step_key": key, "awaiting": awaiting, "resuming": True}


def backing_off(delay: float, attempts: int, failure: Failure, key: str | None) -> dict[str, Any]:
    retry = {"delay": delay, "attempts": attempts, "step_key": key, "resuming": False}
    return retry | failure._asdict()


def blocked(delay: float, reason: str, cause: BlockedBy | None = None) -> dict[str, Any]:
    return {"delay": delay, "blocked_reason": reason, "blocked_by": cause, "resuming": True}


def rerun(delay: float, failure: Failure, key: str) -> dict[str, Any]:
    """A step's transaction was lost. It spends no attempt, and is counted in `reruns`."""
    return {"delay": delay, "rerun": True, "step_key": key, "resuming": True} | failure._asdict()


def unstarted(delay: float | None = None) -> dict[str, Any]:
    """The handler never began, so the claim leaves no trace."""
    return {"unstarted": True, "delay": delay}


INTERRUPTED = {"resuming": True}
LOST = {"resuming": True, "lost": True}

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
)


def _release() -> Query:
    members = fenced(_releases, "awaiting", "run_at")
    m, e = members.c, executions.c
    waits = m.waits.is_(True)
    awaiting = sa.func.coalesce(m.awaiting, m.row_awaiting)
    deadline = sa.select(steps.c.deadline).where(
        steps.c.execution_id == m.id, steps.c.key == m.step_key
    )
    its_sleep = deadline.where(steps.c.kind == inline(StepKind.SLEEP)).correlate_except(steps)
    run_at = sa.case(
        (waits & awaiting.is_(None) & ~found(its_sleep), NOW),  # a failover has lost the wait
        (waits & (awaiting == ZERO), NOW),  # the outcome came while the handler was unwinding
        (waits, deadline.scalar_subquery()),
        (m.delay.is_not(None), NOW + interval(m.delay)),
        else_=sa.func.least(m.row_run_at, NOW),  # it keeps its place in the queue
    )
    timed = sa.select(members, run_at.label("due_at")).where(may_go_on(members))
    t = timed.offset(ZERO).subquery("timed").c
    is_due = (t.due_at <= NOW).is_(True)
    waits, never_began = t.waits.is_(True), t.unstarted.is_(True)
    has_failed = t.error.is_not(None)
    released = (
        sa.update(executions)
        .where(looked_up(e.id, t.id))
        .values(
            status=sa.case((waits & ~is_due, inline(Status.WAITING)), else_=inline(Status.PENDING)),
            ready=is_due,
            run_at=t.due_at,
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
                name: sa.case((has_failed, t[name]), (e.last_try | (e.attempts > ZERO), e[name]))
                for name in Failure._fields
            },
        )
    )
    return sa.select(m.n, m.verdict).where(~may_go_on(members)).add_cte(released.cte("released"))


_RELEASE = _release()


class Settled(NamedTuple):
    verdicts: list[Verdict]  # OK, BUSY or GONE; one that has committed before is GONE
    may_have_made_work: bool


def settle(conn: sa.Connection, outcomes: Sequence[Outcome], poll: float = 0) -> Settled:
    verdicts = [Verdict.OK] * len(outcomes)
    endings = {n: each for n, each in enumerate(outcomes) if isinstance(each, Ending)}
    releases = {n: each for n, each in enumerate(outcomes) if isinstance(each, Release)}

    endings = {n: endings[n] for n in complete_loners(conn, endings)}
    for n in _ahead_of_the_database(conn, endings):
        releases[n] = _replay(endings.pop(n))
    if writes := {n: release.write for n, release in releases.items() if release.write}:
        for n, saved in zip(writes, save_steps(conn, list(writes.values())), strict=True):
            if saved.verdict == Verdict.GONE:  # the claim may still be ours
                releases[n] = _replay(releases[n])
            else:
                verdicts[n] = saved.verdict
    members = [
        {"n": n, "id": release.id, "token": release.token, **release.fields}
        for n, release in releases.items()
        if verdicts[n] == Verdict.OK
    ]
    for n, verdict in conn.execute(_RELEASE, packed(members)) if members else ():
        verdicts[n] = VERDICTS[verdict]
    for n, release in releases.items():
        if verdicts[n] == Verdict.STOPPED:
            endings[n] = as_flagged(release)

    # Last, so that a failure's cascade finds the children that were released above.
    for n, verdict in zip(endings, end(conn, list(endings.values()), poll), strict=True):
        verdicts[n] = verdict
    return Settled(verdicts, any(verdicts[n] == Verdict.OK for n in [*releases, *endings]))


_asked = claims()
_LACKING_STEPS = sa.select(_asked.c.n).where(~has_its_steps(_asked))


def _ahead_of_the_database(conn: sa.Connection, endings: Mapping[int, Ending]) -> Sequence[int]:
    """The endings of runs whose last step is not stored."""
    asked = [{"n": n, "id": e.id, "after": e.after} for n, e in endings.items() if e.after]
    return conn.scalars(_LACKING_STEPS, packed(asked)).all() if asked else []


def _replay(outcome: Outcome) -> Release:
    assert outcome.token is not None
    return Release(outcome.id, outcome.token, INTERRUPTED, None, outcome.aftercare)


def as_flagged(release: Release) -> Ending:
    """The ending of a run that is to stop. Its flag supplies the status and the reason."""
    fields = release.fields
    ending = Ending(release.id, Status.CANCELLED, release.token, None, release.aftercare)
    if "error" not in fields:
        return ending._replace(failure=Failure("stopped"))
    failure = Failure._make(fields[name] for name in Failure._fields)
    return ending._replace(failure=failure, step_key=fields["step_key"])
