"""Reading the streams and outcomes of many executions in one statement."""

from collections.abc import Sequence
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.sql.expressions import (
    Executor,
    Query,
    as_text,
    batch,
    first_that_fit,
    inline,
    lateral,
    outcome_of,
    packed,
)
from durable.sql.tables import executions, stream_items

_MOST_ENTRIES, _MOST_BYTES = 200, 128 * 1024  # for one reader at a time
_e, _i = executions.c, stream_items.c


class Place(NamedTuple):
    execution_id: UUID
    after: int | None  # an entry's number, or None to ask only how it has ended


class StoredEntry(NamedTuple):
    number: int
    step_key: str | None
    value: str | None
    replaces: int | None


class Page(NamedTuple):
    entries: list[StoredEntry]
    exists: bool
    status: str | None = None  # once it has ended. With no entries, there will then be no more
    task: str = ""
    outcome: str | None = None  # its result or error as JSON, if that was asked for


def _news() -> Query:
    asked = batch(n=sa.Integer, id=sa.Uuid, after=sa.BigInteger)
    has_ended = _e.ended_at.is_not(None)
    status = sa.case((has_ended, as_text(_e.status))).label("status")
    outcome = sa.case((has_ended & asked.c.after.is_(None), as_text(outcome_of(executions))))
    its = sa.select(_e.id, _e.stream_length, _e.task, status, outcome.label("outcome"))
    row = lateral(its.where(_e.id == asked.c.id))
    unread = (
        sa.select(_i.number, _i.step_key, _i.value, _i.replaces)
        .where(row.c.stream_length > asked.c.after)
        .where(_i.execution_id == asked.c.id, _i.number > asked.c.after)
        .order_by(_i.number)
        .limit(inline(_MOST_ENTRIES))
        .correlate(asked, row)
    )
    f = first_that_fit(unread, "value", _MOST_BYTES).c
    columns = f.number, f.step_key, as_text(f.value).label("value"), f.replaces
    entry = sa.select(*columns).lateral()
    return (
        sa.select(asked.c.n, row.c.id.is_not(None), row.c.status, row.c.task, row.c.outcome)
        .add_columns(*entry.c)
        .outerjoin_from(asked, row, sa.true())
        .outerjoin(entry, sa.true())
        .where(row.c.id.is_(None) | row.c.status.is_not(None) | entry.c.number.is_not(None))
        .order_by(asked.c.n, entry.c.number)
    )


_NEWS = _news()


def read_news(conn: Executor, places: Sequence[Place]) -> dict[int, Page]:
    """By index, for those that have more entries, have ended, or are not there."""
    asked = [{"n": n, "id": id_, "after": after} for n, (id_, after) in enumerate(places)]
    pages: dict[int, Page] = {}
    for n, exists, status, task, outcome, *entry in conn.execute(_NEWS, packed(asked)).all():
        page = pages.setdefault(n, Page([], exists, status, task, outcome))
        if entry[0] is not None:
            page.entries.append(StoredEntry(*entry))
    return pages
