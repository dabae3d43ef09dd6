"""Acting on what only a worker's own machine knows: that it has died, or that it is stuck."""

from collections.abc import Callable, Collection
from uuid import UUID

import sqlalchemy as sa

from durable.services.executions.fence import Verdict
from durable.services.executions.finish import POLL
from durable.services.runs.claim import Claim
from durable.services.runs.outcomes import Outcome, Release, Requeue
from durable.services.runs.settle import settle
from durable.services.workers import rescue
from durable.services.workers.losses import record_loss
from durable.sql.contention import Busy
from durable.sql.expressions import NOW, as_text, parameter
from durable.sql.tables import executions, workers

_e = executions.c
_worker = parameter("worker", sa.Uuid)
_RENAMED = {"token": _e.claim_token, "payload": as_text(sa.null()), "due_at": _e.run_at, "now": NOW}
_CARRIED = [name for name in Claim._fields if name not in Claim._field_defaults]
_CLAIMS = sa.select(
    *((_RENAMED[name] if name in _RENAMED else _e[name]).label(name) for name in _CARRIED)
).where(_e.worker_id == _worker)


def recover_now(conn: sa.Connection, worker_id: UUID) -> None:
    """Count a loss against each claim of a worker that has gone, without waiting out its lease."""
    record_loss(conn, worker_id)
    rescue.forget_worker(conn, worker_id)
    rescue.recover(conn, worker_id, None, POLL)


def settle_killed(
    conn: sa.Connection,
    worker_id: UUID,
    culprits: Collection[tuple[UUID, int]],
    outcome_of: Callable[[Claim], Outcome],
) -> None:
    """Free the claims of a worker that was killed for these, given by id and token.

    The others are handed back as at a shutdown. Raises Busy if one is locked; what has been
    settled by then may be committed.
    """
    claims = [Claim(*row) for row in conn.execute(_CLAIMS, {"p_worker": worker_id})]
    # A backend that is busy or blocked does not notice that its client has gone.
    rescue.end_transactions(conn, [(claim.id, claim.token) for claim in claims])
    outcomes = [
        outcome_of(claim)
        if (claim.id, claim.token) in culprits
        else Release(claim.id, claim.token, Requeue())
        for claim in claims
    ]
    if Verdict.BUSY in settle(conn, outcomes, POLL).verdicts:
        raise Busy(f"an execution of worker {worker_id}")
    record_loss(conn, worker_id)
    rescue.forget_worker(conn, worker_id)


def report_stuck(conn: sa.Connection, worker_id: UUID, places: list[str]) -> None:
    """With no places, the worker is moving again."""
    conn.execute(
        sa.update(workers).where(workers.c.id == worker_id).values(stuck_at=places or None)
    )
