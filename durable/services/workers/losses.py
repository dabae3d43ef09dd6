"""Remembering the workers that did not stop cleanly, for operators to see."""

from datetime import timedelta
from uuid import UUID

import sqlalchemy as sa

from durable.services.locks import remove_unlocked
from durable.sql.expressions import NOW, inline, insert_from, interval, parameter
from durable.sql.tables import leases, lost_workers, workers

_KEPT_FOR = timedelta(days=1)
_worker, _w, _lost = parameter("worker", sa.Uuid), workers.c, lost_workers.c

IS_RECENT = _lost.lost_at > NOW - interval(inline(int(_KEPT_FOR.total_seconds())))
LAST_RENEWAL = leases.c.expires_at - leases.c.ttl
WITH_LEASES = workers.outerjoin(leases, leases.c.name == _w.lease_name)

_copied = {name: _w[name] for name in _lost.keys() if name in _w}  # noqa: SIM118
_values = _copied | {"seen_at": LAST_RENEWAL, "lost_at": NOW}
_its = sa.select(*_values.values()).select_from(WITH_LEASES).where(_w.id == _worker)
_RECORD = insert_from(lost_workers, _values, _its).on_conflict_do_nothing()
_FORGET_OLD = remove_unlocked(lost_workers, ~IS_RECENT)
_TAKE_BACK = sa.delete(lost_workers).where(_lost.id == _worker)


def record_loss(conn: sa.Connection, worker_id: UUID) -> None:
    """Call it before the worker is forgotten."""
    conn.execute(_RECORD, {"p_worker": worker_id})
    conn.execute(_FORGET_OLD)


def take_back_loss(conn: sa.Connection, worker_id: UUID) -> None:
    """It was only cut off, and has come back."""
    conn.execute(_TAKE_BACK, {"p_worker": worker_id})
