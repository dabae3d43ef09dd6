"""Events that were sent to one execution, and that none of its waits has taken."""

from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.services.queries.excerpts import LONGEST_VALUE
from durable.sql.expressions import Row, as_text, count_of, inline, is_taken
from durable.sql.tables import events

MOST_COUNTED = 1000
_v = events.c


class Unread(NamedTuple):
    """Each has its `id`, `name`, `emitted_at`, and `payload` as JSON that may be cut short."""

    events: list[Row]  # the oldest
    total: int  # up to MOST_COUNTED


def unread_events(conn: sa.Connection, execution_id: UUID, limit: int = 20) -> Unread:
    unread = sa.select(_v.id).where(
        _v.recipient_id == execution_id, ~is_taken(_v.recipient_id, _v.id)
    )
    start = sa.func.left(as_text(_v.payload), inline(LONGEST_VALUE + 1)).label("payload")
    oldest = unread.add_columns(_v.name, _v.emitted_at, start).order_by(_v.emitted_at, _v.id)
    rows = list(conn.execute(oldest.limit(min(limit, MOST_COUNTED))))
    if len(rows) < limit:
        return Unread(rows, len(rows))
    return Unread(rows, conn.execute(count_of(unread, MOST_COUNTED)).scalar_one())
