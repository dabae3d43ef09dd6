"""Settling the claims of a worker whose supervisor has seen it die."""

import time
from contextlib import suppress
from typing import NamedTuple
from uuid import UUID

from durable.db.pool import Pool
from durable.runtime.replay.executor import after_failure, announce
from durable.runtime.replay.run import Run
from durable.runtime.worker.writer import Writer
from durable.services.runs.claim import Claim
from durable.services.runs.outcomes import Outcome, Release, Requeue
from durable.services.workers.supervise import recover_now, settle_killed
from durable.sql.contention import Busy, pauses

_PATIENCE = 5.0  # with a claim that is locked. After that it is left to its lease


class DeadWorker(NamedTuple):
    id: UUID
    timeouts: dict[tuple[UUID, int], TimeoutError]  # the claims that it was killed for, if any


def take_over(pool: Pool, writer: Writer, dead: DeadWorker) -> None:
    if not dead.timeouts:
        with pool.transaction() as conn:
            return recover_now(conn, dead.id)
    outcomes: dict[UUID, Outcome] = {}

    def time_out(claim: Claim) -> Outcome:
        if claim.id not in outcomes:  # so that it is logged and observed once
            outcomes[claim.id] = _timed_out(writer, claim, dead.timeouts[claim.id, claim.token])
        return outcomes[claim.id]

    give_up, pause = time.monotonic() + _PATIENCE, pauses(longest=0.2)
    while time.monotonic() < give_up:
        with pool.transaction() as conn, suppress(Busy):
            return settle_killed(conn, dead.id, dead.timeouts, time_out)
        time.sleep(next(pause))


def _timed_out(writer: Writer, claim: Claim, error: TimeoutError) -> Outcome:
    if (task := writer.app.tasks.get(claim.task)) is None:  # the code has changed meanwhile
        return Release(claim.id, claim.token, Requeue())
    run = Run(writer, task, claim, {})
    outcome = after_failure(run, error)
    announce(run, outcome)
    return outcome
