"""Finding an execution's oldest unread event, delivered or not.

Ids commit out of order, so each event taken gets a receipt, and receipts decide what is unread. A
bookmark only saves passing the same ones again. It moves in two commits: one says where it is
going, so that delivery knows to move it back for a late event, and the next goes there.
"""

from collections.abc import Collection, Sequence
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB, insert

from durable.services.contention import INDEX_PLANS, local_settings
from durable.services.sql import (
    BEFORE_ANY_ID,
    FIRST_ID,
    ONE,
    ZERO,
    Column,
    Query,
    Row,
    Timestamp,
    among_names,
    as_text,
    batch,
    bookmarks,
    each,
    event_terms,
    events,
    executions,
    found,
    inline,
    is_taken,
    packed,
    parameter,
    receipts,
    stage,
    subscriptions,
    unindexed,
)
from durable.services.subscribing import Interest
from durable.services.terms import name_tag, terms_of

Subscribed = Sequence[tuple[UUID, Interest]]

LONGEST_SEARCH = 2000  # events that one search may pass over
_WORTH_A_BOOKMARK = 8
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
    start = each(sa.select(since.label("since")).correlate(asked), "start")
    mark = each(
        sa.select(_b.read_at, _b.read_id, _b.ahead_at, _b.ahead_id).where(
            _b.execution_id == a.id,
            unindexed(_b.source_id == a.source_id),
            _b.since == start.c.since,
        ),
        "mark",
    )
    sought = sa.func.coalesce(a.tags, name_tag(a.event))
    return stage(
        sa.select(a.n, a.id, a.event, a.tags, sought.label("sought"), start, mark)
        .join_from(asked, start, sa.true())
        .outerjoin(mark, sa.true()),
        "wanted",
    )


def _is_unread_match(wanted: sa.CTE) -> sa.ColumnElement[bool]:
    w = wanted.c
    return sa.and_(
        w.tags.is_(None) | _v.tags.contains(w.tags),
        sa.func.coalesce(_v.recipient_id, w.id) == w.id,
        ~is_taken(w.id, _v.id),
    )


def _next_candidate(wanted: sa.CTE, at: Column, event_id: Column) -> sa.FromClause:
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
    oldest = each(content.where(_v.id == oldest_id), "oldest")
    is_cut_short = oldest_id.is_(None) & end.id.is_not(None)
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
    rows = sa.select(moved, sa.func.transaction_timestamp())
    new = insert(bookmarks).from_select([*moved.c.keys(), "moved_at"], rows)
    return new.on_conflict_do_update(
        bookmarks.primary_key, set_={name: new.excluded[name] for name in (*places, "moved_at")}
    )


_SEARCH, _MOVE_BOOKMARKS = _search(), _move_bookmarks()


def _found(conn: sa.Connection, subscribed: Subscribed) -> Sequence[Row]:
    asked = [
        on.row(execution_id) | {"n": n, "tags": on.pattern.tags or None}
        for n, (execution_id, on) in enumerate(subscribed)
    ]
    return conn.execute(_SEARCH, packed(asked)).all() if asked else []


def oldest_unread(conn: sa.Connection, subscribed: Subscribed) -> list[Row | None]:
    """For each interest, an event's `id`, `emitted_at` and `payload`. It writes nothing."""
    with local_settings(conn, INDEX_PLANS):
        return [row if row.id else None for row in _found(conn, subscribed)]


def search(conn: sa.Connection, subscribed: Subscribed) -> Sequence[Row]:
    """As `oldest_unread`, for a caller who holds the executions' locks, once in a transaction.

    With no event, `id` is None. If the search `is_cut_short`, commit and search again.
    """
    rows = _found(conn, subscribed)
    moved = {
        (execution_id, on.pattern.fingerprint, row.since): _bookmark(execution_id, on, row)
        for (execution_id, on), row in zip(subscribed, rows, strict=True)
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
    new = insert(receipts).from_select(["execution_id", "event_id", "key"], taken)
    return new.on_conflict_do_update(receipts.primary_key, set_={"key": new.excluded.key})


_reader = parameter("id", sa.Uuid)
_GIVE_BACK = (
    sa.delete(receipts)
    .where(_r.execution_id == _reader, among_names(_r.key, "keys"))
    .add_cte(sa.delete(bookmarks).where(_b.execution_id == _reader).cte("unmarked"))
)


def give_back(conn: sa.Connection, execution_id: UUID, keys: Collection[str]) -> None:
    """Make unread again the events that these steps took. The caller holds the execution's lock."""
    conn.execute(_GIVE_BACK, {"p_id": execution_id, "p_keys": list(keys)})
