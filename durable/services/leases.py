"""Taking, renewing and releasing leases. Each call is one transaction of the caller's."""

from datetime import timedelta
from hashlib import blake2b
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from durable.models.lease import LEASE_COUNTERS
from durable.sql.expressions import LEASE_NOW, ONE, Column, cell_key, interval, parameter, subselect
from durable.sql.tables import lease_counters, leases

RESERVED_PREFIX = "durable:"

_l = leases.c
_named = _l.name == parameter("name")
_ours = _named & (_l.token == parameter("token", sa.BigInteger))
_ttl = interval(parameter("ttl", sa.Double))
_term = {
    "token": parameter("token", sa.BigInteger),
    "holder": parameter("holder", sa.Uuid),
    "ttl": _ttl,
    "expires_at": LEASE_NOW + _ttl,
}

_key = cell_key(parameter("key", sa.BigInteger))
_LOCK = sa.select(sa.func.pg_advisory_xact_lock(_key))
_TRY_LOCK = sa.select(sa.func.pg_try_advisory_xact_lock(_key))
_NEXT_TOKEN = (
    insert(lease_counters)
    .values(id=parameter("id", sa.Integer), last_token=ONE)
    .on_conflict_do_update(
        lease_counters.primary_key, set_={"last_token": lease_counters.c.last_token + ONE}
    )
    .returning(lease_counters.c.last_token)
)
_new = insert(leases).values(name=parameter("name"), **_term)
# Citus allows no clock in this clause.
_has_expired = _new.excluded.expires_at - _l.expires_at >= _new.excluded.ttl
_ACQUIRE = _new.on_conflict_do_update(
    index_elements=["name"],
    set_={name: _new.excluded[name] for name in _term},
    # Our own row means that an earlier try committed, and its reply was lost.
    where=_has_expired | (_l.holder == _new.excluded.holder),
).returning(_l.token)
_RENEW = (
    sa.update(leases)
    .where(_ours, _l.expires_at > LEASE_NOW)
    .values(expires_at=subselect(LEASE_NOW + _l.ttl))
)
_RELEASE = sa.delete(leases).where(_ours)


def is_live(name: Column) -> sa.ColumnElement[bool]:
    return sa.select(ONE).where(_l.name == name, _l.expires_at > LEASE_NOW).exists()


def lock_key(name: str) -> int:
    """The advisory lock that a renewal and a takeover both take."""
    return int.from_bytes(blake2b(f"lease {name}".encode(), digest_size=8).digest(), signed=True)


def lock(conn: sa.Connection, name: str) -> None:
    conn.execute(_LOCK, {"p_key": lock_key(name)})


def try_lock(conn: sa.Connection, name: str) -> bool:
    return bool(conn.scalar(_TRY_LOCK, {"p_key": lock_key(name)}))


def acquire(conn: sa.Connection, name: str, holder: UUID, ttl: timedelta) -> int | None:
    """The new fencing token, or None if another holds the lease."""
    lock(conn, name)
    term = {"p_name": name, "p_holder": holder, "p_ttl": ttl.total_seconds()}
    term["p_token"] = conn.scalar(_NEXT_TOKEN, {"p_id": lock_key(name) % LEASE_COUNTERS})
    token: int | None = conn.scalar(_ACQUIRE, term)
    return token


def renew(conn: sa.Connection, name: str, token: int) -> bool:
    lock(conn, name)
    return conn.execute(_RENEW, {"p_name": name, "p_token": token}).rowcount == 1


def release(conn: sa.Connection, name: str, token: int) -> None:
    lock(conn, name)
    conn.execute(_RELEASE, {"p_name": name, "p_token": token})
