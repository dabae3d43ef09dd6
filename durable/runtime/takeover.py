"""Settling the claims of a worker whose supervisor has seen it die."""

import time
from contextlib import suppress
from typing import NamedTuple
from uuid import UUID

from durable.db.pool import Pool
from durable.runtime.executing import after_failure
from durable.runtime.run import Run
from durable.runtime.store import Store
from durable.services import settling, supervising
from durable.services.claiming import Claim
from durable.services.contention import Busy, pauses
from durable.services.settling import Outcome, Release

_PATIENCE = 5.0  # with a claim that is locked. After that it is left to its lease


class DeadWorker(NamedTuple):
    id: UUID
    timeouts: dict[tuple[UUID, int], TimeoutError]  # the claims that it was killed for, if any


def take_over(pool: Pool, store: Store, dead: DeadWorker) -> None:
    if not dead.timeouts:
        with pool.transaction() as conn:
            return supervising.recover_now(conn, dead.id)
    outcomes: dict[UUID, Outcome] = {}

    def time_out(claim: Claim) -> Outcome:
        if claim.id not in outcomes:  # so that it is logged and observed once
            outcomes[claim.id] = _timed_out(store, claim, dead.timeouts[claim.id, claim.token])
        return outcomes[claim.id]

    give_up, pause = time.monotonic() + _PATIENCE, pauses(longest=0.2)
    while time.monotonic() < give_up:
        with pool.transaction() as conn, suppress(Busy):
            return supervising.settle_killed(conn, dead.id, dead.timeouts, time_out)
        time.sleep(next(pause))


def _timed_out(store: Store, claim: Claim, error: TimeoutError) -> Outcome:
    if (task := store.app.tasks.get(claim.task)) is None:  # the code has changed meanwhile
        return Release(claim.id, claim.token, settling.INTERRUPTED)
    run = Run(store, task, claim, {})
    outcome = after_failure(run, error)
    for observe in store.app.outcome_observers:
        observe(run, outcome)
    return outcome
