"""Giving up claims: each run ends its execution, or releases it to run again later."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from durable.services.executions.fence import Verdict, claims, has_its_steps
from durable.services.executions.finish import Ending, Standalone, Stopped, complete_standalone, end
from durable.services.runs.generations import start_over
from durable.services.runs.outcomes import (
    Backoff,
    Continue,
    Outcome,
    Park,
    Release,
    Requeue,
    Rerun,
    Suspend,
    as_stop,
)
from durable.services.runs.release import release
from durable.services.steps.parking import wake_if_come
from durable.services.steps.save import save_steps
from durable.sql.expressions import Executor, packed


class Settled(NamedTuple):
    verdicts: list[Verdict]  # OK, BUSY or GONE; one that has committed before is GONE
    may_have_made_work: bool
    stood_alone: bool  # `settle_standalone` would have left none


def settle_standalone(conn: Executor, outcomes: Sequence[Outcome]) -> Standalone:
    """It needs no transaction. Those that it has left are given by their places."""
    own = {n: each for n, each in enumerate(outcomes) if isinstance(each, Ending)}
    left, has_passed = complete_standalone(conn, own)
    return Standalone([n for n in range(len(outcomes)) if n not in own] + left, has_passed)


def settle(conn: sa.Connection, outcomes: Sequence[Outcome], poll: float = 0) -> Settled:
    verdicts = [Verdict.OK] * len(outcomes)
    places, has_passed_a_turn = settle_standalone(conn, outcomes)
    left = {n: outcomes[n] for n in places}
    own = {n: each for n, each in left.items() if isinstance(each, Ending)}
    releases = {n: each for n, each in left.items() if isinstance(each, Release)}

    # A backoff or a rerun stores the key of its step, which a replay must then be able to reach.
    going_on = {
        n: each
        for n, each in releases.items()
        if isinstance(each.transition, Continue | Backoff | Rerun)
    }
    for n in _ahead_of_the_database(conn, own | going_on):
        releases[n] = _replay(own.pop(n) if n in own else releases[n])
    writes = {
        n: each.transition.write
        for n, each in releases.items()
        if isinstance(each.transition, Suspend) and each.transition.write
    }
    for n, saved in zip(
        writes, save_steps(conn, list(writes.values())) if writes else (), strict=True
    ):
        if saved.verdict in (Verdict.GONE, Verdict.PAUSED):  # the claim may still be ours
            releases[n] = _replay(releases[n])
        else:
            verdicts[n] = saved.verdict
    unrefused = {n: each for n, each in releases.items() if verdicts[n] == Verdict.OK}
    for n, verdict in release(conn, unrefused).items():
        verdicts[n] = verdict
    wake_if_come(
        conn,
        [
            (each.id, each.transition.step_key, each.transition.due_at)
            for n, each in releases.items()
            if isinstance(each.transition, Park) and verdicts[n] == Verdict.OK
        ],
    )
    start_over(
        conn,
        {
            each.id: each.transition.payload
            for n, each in releases.items()
            if isinstance(each.transition, Continue) and verdicts[n] == Verdict.OK
        },
    )
    stopped = {n: _stopped(each) for n, each in releases.items() if verdicts[n] == Verdict.STOPPED}

    # Last, so that a failure's cascade finds the children that were released above.
    endings = own | stopped
    for n, verdict in zip(endings, end(conn, list(endings.values()), poll), strict=True):
        verdicts[n] = verdict
    may_have_made_work = has_passed_a_turn or any(verdicts[n] == Verdict.OK for n in left)
    return Settled(verdicts, may_have_made_work, not left)


_asked = claims()
_LACKING_STEPS = sa.select(_asked.c.n).where(~has_its_steps(_asked))


def _ahead_of_the_database(conn: sa.Connection, outcomes: Mapping[int, Outcome]) -> Sequence[int]:
    """The runs whose last step or stream item is not stored."""
    asked = [
        {"n": n, "id": each.id, "after": each.after, "streamed": each.streamed}
        for n, each in outcomes.items()
        if each.after or each.streamed
    ]
    return conn.scalars(_LACKING_STEPS, packed(asked)).all() if asked else []


def _replay(outcome: Outcome) -> Release:
    assert outcome.token is not None
    return Release(outcome.id, outcome.token, Requeue(), outcome.end_policy)


def _stopped(refused: Release) -> Stopped:
    stop = as_stop(refused.transition)
    return Stopped(refused.id, refused.token, refused.end_policy, stop.failure, stop.step_key)
