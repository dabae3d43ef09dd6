"""Finding an execution's oldest unread event, delivered or not.

Ids commit out of order, so each event taken gets a receipt, and receipts decide what is unread. A
bookmark only saves passing the same ones again. It moves in two commits: one says where it is
going, so that delivery knows to move it back for a late event, and the next goes there.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from durable.services.events.terms import name_tag, terms_of
from durable.services.executions.wake import came_in_time
from durable.sql.contention import INDEX_PLANS, table_settings
from durable.sql.expressions import (
    BEFORE_ANY_ID,
    FIRST_ID,
    NOW,
    ONE,
    ZERO,
    Column,
    Query,
    Row,
    Timestamp,
    as_text,
    at_the_cell,
    batch,
    found,
    inline,
    insert_from,
    is_taken,
    lateral,
    materialized,
    packed,
    unindexed,
)
from durable.sql.tables import bookmarks, event_terms, events, executions, receipts, subscriptions
from durable.values.matching import Pattern


class Interest(NamedTuple):
    """A subscription to events, as the handler asked for it."""

    key: str
    pattern: Pattern
    since: datetime | None

    def row(self, execution_id: UUID) -> dict[str, Any]:
        return {
            "id": execution_id,
            "key": self.key,
            "source_id": self.pattern.fingerprint,
            "shape": self.pattern.shape,
            "since": self.since,
            **self.pattern._asdict(),
        }


class Sought(NamedTuple):
    execution_id: UUID
    interest: Interest
    deadline: datetime | None = None  # a later event does not count


LONGEST_SEARCH = 2000  # events that one search may pass over
_WORTH_A_BOOKMARK = 8
_LARGEST_AT_HAND = 4096  # characters of a payload, as thousands may be loaded at once
_v, _b, _r = events.c, bookmarks.c, receipts.c


def _wanted() -> sa.CTE:
    """Each interest, with the time that it looks back to and its bookmark."""
    asked = batch(
        n=sa.Integer,
        id=sa.Uuid,
        key=sa.Text,
        source_id=sa.Uuid,
        event=sa.Text,
        tags=JSONB,
        since=Timestamp,
        deadline=Timestamp,
    )
    a, s = asked.c, subscriptions.c
    subscribed = sa.select(s.since).where(
        s.execution_id == a.id, s.key == a.key, unindexed(s.source_id == a.source_id)
    )
    invoked = sa.select(executions.c.events_since).where(executions.c.id == a.id)
    since = sa.func.coalesce(
        subscribed.correlate(asked).scalar_subquery(),
        a.since,
        invoked.correlate(asked).scalar_subquery(),
    )
    start = lateral(sa.select(since.label("since")).correlate(asked), "start")
    mark = lateral(
        sa.select(_b.read_at, _b.read_id, _b.ahead_at, _b.ahead_id).where(
            _b.execution_id == a.id,
            unindexed(_b.source_id == a.source_id),
            _b.since == start.c.since,
        ),
        "mark",
    )
    sought = sa.func.coalesce(a.tags, name_tag(a.event))
    return materialized(
        sa.select(a.n, a.id, a.event, a.tags, a.deadline, sought.label("sought"), start, mark)
        .join_from(asked, start, sa.true())
        .outerjoin(mark, sa.true()),
        "wanted",
    )


def _is_unread_match(wanted: sa.FromClause) -> sa.ColumnElement[bool]:
    w = wanted.c
    return sa.and_(
        w.tags.is_(None) | _v.tags.contains(w.tags),
        sa.func.coalesce(_v.recipient_id, w.id) == w.id,
        ~is_taken(w.id, _v.id),
    )


def _next_candidate(wanted: sa.FromClause, at: Column, event_id: Column) -> sa.FromClause:
    """The first event after a place that may match: none before it is listed under every term."""
    t = event_terms.c

    def among_those_for(recipient_id: Column) -> Query:
        sought = terms_of(wanted.c.sought, recipient_id).offset(ZERO).lateral()
        is_later = sa.tuple_(t.emitted_at, t.event_id) > sa.tuple_(at, event_id)
        listed = sa.select(t.emitted_at, t.event_id).where(t.term == sought.c.term, is_later)
        first = listed.order_by(t.emitted_at, t.event_id).correlate_except(event_terms)
        each_first = first.limit(ONE).lateral()
        # A term with nothing left gives NULL, which comes first in this order.
        return (
            sa.select(each_first)
            .outerjoin_from(sought, each_first, sa.true())
            .order_by(each_first.c.emitted_at.desc(), each_first.c.event_id.desc())
            .limit(ONE)
        )

    both = sa.union_all(among_those_for(sa.null()), among_those_for(wanted.c.id))
    return both.order_by("emitted_at", "event_id").limit(ONE).lateral("candidate")


def first_candidate(wanted: sa.FromClause) -> sa.FromClause:
    """The first event that may match: its `event_id`, and its `payload` if a search would give it.

    It serves the usual wait, whose execution has taken no such event before.
    """
    w = wanted.c
    candidate = _next_candidate(wanted, w.since, BEFORE_ANY_ID)
    c, rival = candidate.c, events.alias("rival").c
    is_unindexed = rival.tags.is_(None) & (rival.name == w.event)
    may_be_beaten = sa.select(ONE).where(is_unindexed, rival.emitted_at <= c.emitted_at)
    payload = sa.select(as_text(_v.payload)).where(
        _v.id == c.event_id,
        _v.name == w.event,
        _v.size <= inline(_LARGEST_AT_HAND),
        _is_unread_match(wanted),
        came_in_time(_v.emitted_at, w.deadline),
        ~found(may_be_beaten.correlate_except(rival.name.table)),
    )
    its = payload.correlate_except(events).scalar_subquery().label("payload")
    return lateral(sa.select(c.event_id, its).select_from(candidate).correlate(wanted), "first")


def _walk(wanted: sa.CTE) -> sa.FromClause:
    """Where the search from the bookmark ends, and the last place that it `passed`."""
    w = wanted.c
    at, after = sa.func.coalesce(w.read_at, w.since), sa.func.coalesce(w.read_id, BEFORE_ANY_ID)
    walk = (
        sa.select(ZERO.label("hops"), at.label("passed_at"), after.label("passed_id"))
        .add_columns(at.label("at"), after.label("id"), sa.false().label("is_unread"))
        .correlate(wanted)
        .cte("walk", recursive=True, nesting=True)
    )
    candidate = _next_candidate(wanted, walk.c.at, walk.c.id)
    is_unread = found(
        sa.select(ONE)
        .where(_v.id == candidate.c.event_id, _v.name == w.event, _is_unread_match(wanted))
        .correlate_except(events)
    )
    walk = walk.union_all(
        sa.select(walk.c.hops + ONE, walk.c.at, walk.c.id, candidate, is_unread)
        .join_from(walk, candidate, sa.true())
        .where(walk.c.id.is_not(None), ~walk.c.is_unread, walk.c.hops < inline(LONGEST_SEARCH))
        .correlate(wanted)
    )
    return sa.select(walk).order_by(walk.c.hops.desc()).limit(ONE).lateral("walked")


def _late(wanted: sa.CTE) -> sa.FromClause:
    """The oldest unread event behind the bookmark. Only an undelivered one can be there."""
    w = wanted.c
    is_behind = sa.tuple_(_v.emitted_at, _v.id) <= sa.tuple_(w.read_at, w.read_id)
    return (
        sa.select(_v.id, _v.emitted_at)
        .where(~_v.delivered, _v.name == w.event, _v.emitted_at >= w.since, is_behind)
        .where(w.read_at.is_not(None), _is_unread_match(wanted))
        .order_by(_v.emitted_at, _v.id)
        .correlate_except(events)
        .limit(ONE)
        .lateral("late")
    )


def _search() -> Query:
    wanted = _wanted()
    walked, late = _walk(wanted), _late(wanted)
    w, end = wanted.c, walked.c
    oldest_id = sa.func.coalesce(late.c.id, sa.case((end.is_unread, end.id)))
    content = sa.select(_v.id, _v.emitted_at, as_text(_v.payload).label("payload"))
    oldest = lateral(
        content.where(_v.id == oldest_id, came_in_time(_v.emitted_at, w.deadline)), "oldest"
    )
    # One from SQL is found only once it is indexed, so nothing that it might beat is decided.
    decided_at = sa.func.coalesce(oldest.c.emitted_at, sa.case((w.deadline <= NOW, w.deadline)))
    is_unindexed = _v.tags.is_(None) & (_v.name == w.event) & (_v.emitted_at <= decided_at)
    may_be_beaten = found(sa.select(ONE).where(is_unindexed).correlate_except(events))
    is_cut_short = (oldest_id.is_(None) & end.id.is_not(None)) | may_be_beaten
    return (
        sa.select(oldest, is_cut_short.label("is_cut_short"), late.c.emitted_at.label("late_at"))
        .add_columns(w.since, w.ahead_at, w.ahead_id, end.hops, end.passed_at, end.passed_id)
        .join_from(wanted, walked, sa.true())
        .outerjoin(late, sa.true())
        .outerjoin(oldest, sa.true())
        .order_by(w.n)
    )


def _move_bookmarks() -> sa.Insert:
    places = {"read_at": Timestamp, "read_id": sa.Uuid, "ahead_at": Timestamp, "ahead_id": sa.Uuid}
    moved = batch(
        execution_id=sa.Uuid,
        source_id=sa.Uuid,
        since=Timestamp,
        event=sa.Text,
        shape=sa.Text,
        **places,
    )
    rows = sa.select(moved, at_the_cell(sa.func.transaction_timestamp()))
    new = insert_from(bookmarks, [*moved.c.keys(), "moved_at"], rows)
    return new.on_conflict_do_update(
        bookmarks.primary_key, set_={name: new.excluded[name] for name in (*places, "moved_at")}
    )


_SEARCH, _MOVE_BOOKMARKS = _search(), _move_bookmarks()


def _found(conn: sa.Connection, sought: Sequence[Sought]) -> Sequence[Row]:
    asked = [
        on.row(execution_id) | {"n": n, "tags": on.pattern.tags or None, "deadline": deadline}
        for n, (execution_id, on, deadline) in enumerate(sought)
    ]
    return conn.execute(_SEARCH, packed(asked)).all() if asked else []


def oldest_unread(conn: sa.Connection, sought: Sequence[Sought]) -> list[Row | None]:
    """For each interest, an event's `id`, `emitted_at` and `payload`. It writes nothing."""
    with table_settings(conn, INDEX_PLANS):
        return [row if row.id else None for row in _found(conn, sought)]


def search(conn: sa.Connection, sought: Sequence[Sought]) -> Sequence[Row]:
    """As `oldest_unread`, for a caller who holds the executions' locks, once in a transaction.

    With no event, `id` is None. If the search `is_cut_short`, commit and search again.
    """
    rows = _found(conn, sought)
    moved = {
        (execution_id, on.pattern.fingerprint, row.since): _bookmark(execution_id, on, row)
        for (execution_id, on, _), row in zip(sought, rows, strict=True)
        if row.hops > _WORTH_A_BOOKMARK and row.late_at is None
    }
    if moved:
        conn.execute(_MOVE_BOOKMARKS, packed(list(moved.values())))
    return rows


def _bookmark(execution_id: UUID, on: Interest, row: Row) -> dict[str, Any]:
    announced = (row.ahead_at, row.ahead_id) if row.ahead_id else (row.since, FIRST_ID)
    read_at, read_id = min(announced, (row.passed_at, row.passed_id))
    return {
        "execution_id": execution_id,
        "source_id": on.pattern.fingerprint,
        "since": row.since,
        "event": on.pattern.event,
        "shape": on.pattern.shape,
        "read_at": read_at,
        "read_id": read_id,
        "ahead_at": row.passed_at,
        "ahead_id": row.passed_id,
    }


def take(taken: Query) -> sa.Insert:
    """Writes a receipt for each execution's id, event's id and step's key."""
    new = insert_from(receipts, ["execution_id", "event_id", "key"], taken)
    return new.on_conflict_do_update(receipts.primary_key, set_={"key": new.excluded.key})
