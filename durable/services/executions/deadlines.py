"""Failing the executions that have not ended by their deadline."""

from collections.abc import Collection, Iterable
from uuid import UUID

import sqlalchemy as sa

from durable.models import Status
from durable.services.executions.fence import Verdict
from durable.services.executions.finish import POLL, Ending, end
from durable.services.executions.lock import lock_ids
from durable.services.executions.wake import NOT_SKIPPED, skipping
from durable.sql.expressions import NOW, ONE, among, inline, packed_ids, unindexed
from durable.sql.floors import NO_FLOORS, Floors, from_floor, packed_floors
from durable.sql.tables import executions
from durable.values.failures import Failure

MISSED = Failure("DeadlineExceeded: the execution had not ended by its deadline")
_BATCH = 200
_e = executions.c
# A run under way is left to finish what it has begun. It starts nothing more by itself.
_is_idle = unindexed(_e.claim_token.is_(None))
_is_armed = _e.deadline.is_not(None) & _e.ended_at.is_(None) & _e.stop_status.is_(None) & _is_idle
_has_passed = _is_armed & (_e.deadline <= NOW)

_DEADLINES = sa.select(_e.deadline).where(_is_armed, from_floor("deadlines", _e.deadline))
NEXT_DEADLINE = _DEADLINES.order_by(_e.deadline).limit(ONE)
PASSED_DEADLINES = NEXT_DEADLINE.where(_e.deadline <= NOW)
_OVERDUE = PASSED_DEADLINES.with_only_columns(_e.id).where(NOT_SKIPPED).limit(inline(_BATCH))
_STILL_OVERDUE = sa.select(_e.id).where(among(_e.id), unindexed(_has_passed))


def overdue(conn: sa.Connection, skipped: Iterable[UUID], floors: Floors = NO_FLOORS) -> list[UUID]:
    return list(conn.scalars(_OVERDUE, skipping(skipped) | packed_floors(floors)))


def fail_overdue(conn: sa.Connection, ids: Collection[UUID]) -> int:
    """Returns how many this has stopped. Busy ones are left for the next call."""
    # Read again under their locks, as a retry takes the deadline away.
    still = conn.scalars(_STILL_OVERDUE, packed_ids(lock_ids(conn, ids))).all()
    endings = [Ending(id_, Status.FAILED, failure=MISSED) for id_ in still]
    return end(conn, endings, POLL / 10).count(Verdict.OK)
