"""What is worth saying of an execution wherever it is: its forks, and its unread events."""

from collections.abc import Iterator
from datetime import datetime

import sqlalchemy as sa

from durable.services.executions.fork import forks_of
from durable.services.queries.explain.wording import quoted
from durable.services.queries.unread import MOST_COUNTED, unread_events
from durable.sql.expressions import Row
from durable.values.display import stamp


def asides(conn: sa.Connection, row: Row, now: datetime) -> Iterator[str]:
    if row.forked_from:
        yield f"It is a fork of execution {row.forked_from}."
    if forks := forks_of(conn, row.id):
        how = f"{len(forks):,} times, last " if forks[1:] else ""
        yield f"It has been forked {how}as execution {forks[-1]}."
    events, total = unread_events(conn, row.id, 1)
    if events:
        which = f"event {quoted(events[0].name)}, sent to it at {stamp(events[0].emitted_at, now)}"
        at_least = "at least " * (total == MOST_COUNTED)
        later = f", or {at_least}{total - 1:,} sent since" if total > 1 else ""
        yield f"It {'never read' if row.ended_at else 'has not read'} {which}{later}."
