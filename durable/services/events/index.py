"""Indexing the events that came from SQL, which cannot work out their tags."""

from contextlib import suppress

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from durable.services.events import terms
from durable.sql.expressions import (
    Query,
    as_text,
    batch,
    inline,
    looked_up,
    materialized,
    packed,
    size_before,
    skip_locked,
)
from durable.sql.tables import events
from durable.values import matching

_BATCH, _BATCH_CHARACTERS = 1000, 32 * 1024 * 1024
_v = events.c

UNINDEXED = sa.select(_v.id).where(_v.tags.is_(None)).order_by(_v.name, _v.emitted_at)


def _next_batch() -> Query:
    held = skip_locked(UNINDEXED.add_columns(_v.name, _v.size, _v.payload).limit(inline(_BATCH)))
    h = materialized(held, "held").c
    s = sa.select(h.id, h.name, h.payload, size_before(h.size)).subquery().c
    return sa.select(s.id, s.name, as_text(s.payload)).where(s.before < inline(_BATCH_CHARACTERS))


def _index() -> sa.Insert:
    new = batch(id=sa.Uuid, tags=JSONB).c
    tagged = (
        sa.update(events)
        .where(looked_up(_v.id, new.id))
        .values(tags=new.tags, delivered=sa.false())
    )
    return terms.listing(
        tagged.returning(_v.id, _v.name, _v.tags, _v.recipient_id, _v.emitted_at).cte("tagged")
    )


_NEXT_BATCH, _INDEX = _next_batch(), _index()


def index_events(conn: sa.Connection) -> int:
    """Hand a batch over to delivery, as if it had just committed. Returns how many."""
    rows = [{"id": id_, "tags": _tags(name, text)} for id_, name, text in conn.execute(_NEXT_BATCH)]
    if rows:
        conn.execute(_INDEX, packed(rows))
    return len(rows)


def _tags(name: str, payload: str) -> matching.Tags:
    with suppress(Exception):
        return matching.tags_of(name, payload)
    return {}  # JSON that Python cannot read has no fields to match
