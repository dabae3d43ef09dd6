"""Taking over from workers whose lease has run out."""

import hashlib
import logging
from collections.abc import Iterable
from uuid import UUID

import sqlalchemy as sa

from durable.models import Status
from durable.services.executions.fence import Verdict
from durable.services.executions.finish import Ending
from durable.services.leases import RESERVED_PREFIX, try_lock
from durable.services.runs.outcomes import Lost, Outcome, Release
from durable.services.runs.settle import settle
from durable.services.workers import routing
from durable.services.workers.losses import record_loss
from durable.sql.contention import apply_settings
from durable.sql.expressions import (
    LEASE_NOW,
    ONE,
    Column,
    as_text,
    found,
    inline,
    interval,
    parameter,
)
from durable.sql.tables import executions, leases, workers
from durable.values.failures import Failure

log = logging.getLogger("durable")

MAX_LOSSES = 5
MAX_SHARED_LOSSES = 10  # for one that had company at the end, and so may not be the cause
WORKER_LOST = "worker lost"
_WORKER_PREFIX = f"{RESERVED_PREFIX}worker:"

_e, _l = executions.c, leases.c
_worker = parameter("worker", sa.Uuid)


def worker_lease(worker_id: UUID) -> str:
    return f"{_WORKER_PREFIX}{worker_id}"


def lease_of(worker_id: Column) -> Column:
    return inline(_WORKER_PREFIX) + as_text(worker_id)


def _is_dead(worker_id: Column) -> sa.ColumnElement[bool]:
    # After an outage, ours or the server's, the others get one of their leases to come back.
    back_since = sa.func.greatest(
        sa.func.pg_postmaster_start_time(), LEASE_NOW - interval(parameter("connected", sa.Double))
    )
    term = sa.func.greatest(_l.expires_at, back_since + _l.ttl)
    has_time_left = sa.func.coalesce(_l.honoured_until, term) > LEASE_NOW
    its_lease = _l.name == lease_of(worker_id)
    return ~found(sa.select(ONE).where(its_lease, has_time_left))


_owners = sa.union(
    sa.select(workers.c.id), sa.select(_e.worker_id).where(_e.worker_id.is_not(None))
).subquery()
_DEAD_OWNERS = sa.select(_owners.c.id).where(_is_dead(_owners.c.id))
DEAD_WORKERS = sa.select(ONE).select_from(workers).where(_is_dead(workers.c.id))
_STILL_DEAD = sa.select(_is_dead(_worker))
_ORPHANS = sa.select(_e.id, _e.claim_token, _e.losses).where(_e.worker_id == _worker)
_FORGET_WORKER = sa.delete(workers).where(workers.c.id == _worker)
_FORGET_LEASE = sa.delete(leases).where(_l.name == parameter("name"))

_locks = sa.table(
    "pg_locks", *map(sa.column, ("locktype", "database", "classid", "objid", "pid"))
).c
_databases = sa.table("pg_database", sa.column("oid"), sa.column("datname")).c
_this_database = sa.select(_databases.oid).where(_databases.datname == sa.func.current_database())
_lock_key = (
    sa.cast(_locks.classid, sa.BigInteger)
    .bitwise_lshift(inline(32))
    .bitwise_or(sa.cast(_locks.objid, sa.BigInteger))
)
_HOLDERS = sa.select(_locks.pid).where(
    _locks.locktype == inline("advisory"),
    _locks.database == _this_database.scalar_subquery(),
    _lock_key == sa.any_(parameter("locks", sa.ARRAY(sa.BigInteger))),
)
_END_HOLDERS = _HOLDERS.with_only_columns(sa.func.pg_terminate_backend(_locks.pid))


def transaction_lock(execution_id: UUID, token: int) -> int:
    """The advisory lock that a transactional step holds while it runs under this claim."""
    return (execution_id.int ^ token) & (2**63 - 1)


def step_lock(execution_id: UUID, token: int, key: str) -> int:
    """One with a timeout also holds this, so that it can be ended without the claim's others."""
    digest = hashlib.blake2b(key.encode(), digest_size=8).digest()
    return transaction_lock(execution_id, token ^ int.from_bytes(digest))


def end_transactions(conn: sa.Connection, claims: Iterable[tuple[UUID, int]]) -> None:
    """Roll back the transactional steps of claims that are over, so that their row locks go."""
    end_holders(conn, [transaction_lock(*claim) for claim in claims])


def end_holders(conn: sa.Connection, advisory_locks: list[int]) -> None:
    locks = {"p_locks": advisory_locks}
    if not locks["p_locks"] or not conn.execute(_HOLDERS, locks).first():
        return
    savepoint = conn.begin_nested()
    try:
        apply_settings(conn, {"role": "none"})  # a backend belongs to the role that logged in
        conn.execute(_END_HOLDERS, locks)
    except sa.exc.ProgrammingError as error:
        log.warning("an abandoned ctx.transaction keeps its locks: %s", error.orig)
    savepoint.rollback()


def dead_workers(conn: sa.Connection, connected_for: float | None) -> list[UUID]:
    """`connected_for` is the seconds since the caller last failed to reach the database."""
    return list(conn.scalars(_DEAD_OWNERS, {"p_connected": connected_for}))


def recover(
    conn: sa.Connection, worker_id: UUID, connected_for: float | None, poll: float = 0
) -> int:
    """Free a dead worker's claims, and return how many. Busy ones wait for the next sweep."""
    name = worker_lease(worker_id)
    # Under the lease's lock the worker cannot come back, and no other sweeper can be here.
    if not try_lock(conn, name):
        return 0
    if not conn.scalar(_STILL_DEAD, {"p_worker": worker_id, "p_connected": connected_for}):
        return 0
    orphans = conn.execute(_ORPHANS, {"p_worker": worker_id}).all()
    end_transactions(conn, [(id_, token) for id_, token, _ in orphans])
    most = MAX_LOSSES if len(orphans) == 1 else MAX_SHARED_LOSSES
    outcomes: list[Outcome] = [
        Release(id_, token, Lost())
        if losses + 1 < most
        else Ending(id_, Status.FAILED, token, failure=Failure(WORKER_LOST))
        for id_, token, losses in orphans
    ]
    verdicts = settle(conn, outcomes, poll).verdicts
    if Verdict.BUSY not in verdicts:
        record_loss(conn, worker_id)
        forget_worker(conn, worker_id)
    return verdicts.count(Verdict.OK)


def forget_worker(conn: sa.Connection, worker_id: UUID) -> None:
    conn.execute(_FORGET_WORKER, {"p_worker": worker_id})
    conn.execute(_FORGET_LEASE, {"p_name": worker_lease(worker_id)})
    routing.choose_again(conn)
