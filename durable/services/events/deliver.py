"""Delivering committed events, which only wakes those who wait: each then reads for itself.

Events that match the same waiters are delivered as one group, and waking a waiter disarms its
subscription, so the cost is that of the waiters plus the events. An event stays undelivered until
no armed subscription wants it, and no bookmark has passed it by.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from durable.services.events.triggers import STORE_FIRINGS
from durable.services.executions.wake import count_down
from durable.sql.expressions import (
    BEFORE_ANY_ID,
    ONE,
    ZERO,
    Column,
    Query,
    Row,
    Timestamp,
    among,
    at_the_cell,
    batch,
    found,
    inline,
    is_taken,
    lateral,
    looked_up,
    materialized,
    packed,
    packed_ids,
    parameter,
    skip_locked,
    unindexed,
)
from durable.sql.floors import NO_FLOORS, Floors, from_floor, packed_floors
from durable.sql.tables import bookmarks, events, executions, subscriptions
from durable.values.matching import fingerprint

BATCH = 500  # events
WAKES = 1000  # waiters, shared among the batch's groups
_NAMES, _OF_EACH_NAME = 50, 10  # what a full batch takes besides, from behind a backlog
_v, _s, _b = events.c, subscriptions.c, bookmarks.c

_undelivered = sa.select(_v.id).where(~_v.delivered).order_by(_v.tried_at.nulls_first(), _v.id)
NEW_EVENTS = _undelivered.where(_v.tried_at.is_(None), from_floor("events", _v.id, sa.Uuid))
_HELD_UP = _undelivered.where(_v.tried_at.is_not(None))
HAS_UNDELIVERED = found(NEW_EVENTS) | found(_HELD_UP)
_HEAD = (_v.name, _v.tags, _v.recipient_id, _v.emitted_at, _v.offered_at)


def _distinct(values: Query, name: str) -> sa.CTE:
    """Hops through an index from each value of one column to the next, and ends with a NULL.

    It goes backwards, as of the entries with one value, the last are the least likely to be dead.
    """
    [column] = values.selected_columns
    values = (
        values.where(column.is_not(None))
        .order_by(column.desc())
        .limit(ONE)
        .correlate_except(column.table)
    )
    first = sa.select(values.scalar_subquery().label("value"))
    walk = first.cte(name, recursive=True, nesting=True)
    later = values.where(column < walk.c.value).scalar_subquery()
    return walk.union_all(sa.select(later).where(walk.c.value.is_not(None)))


def _with_shapes(locked: Query) -> Query:
    """Each event once for each set of fields that its name is matched by, if it has them."""
    pending = materialized(locked, "pending")
    names = sa.select(pending.c.name).distinct().subquery("names")

    def shapes_in(table: sa.Table) -> Query:
        of_name = sa.select(table.c.shape).where(table.c.event == names.c.name)
        return sa.select(_distinct(of_name, f"{table.name}_shapes").c.value.label("shape"))

    shape = sa.union(shapes_in(subscriptions), shapes_in(bookmarks)).lateral("shape")
    used = sa.select(names, shape).join_from(names, shape, sa.true())
    shapes = materialized(used.where(shape.c.shape.is_not(None)), "shapes")
    fields = sa.func.string_to_array(shapes.c.shape, inline(","))
    field = sa.func.unnest(fields).column_valued("field")
    compared = sa.select(
        sa.func.jsonb_object_agg(field, pending.c.tags.op("->")(field), type_=JSONB)
    )
    fits = (shapes.c.name == pending.c.name) & pending.c.tags.has_all(fields)
    return (
        sa.select(*(column for column in pending.c if column.name != "tags"), shapes.c.shape)
        .add_columns(compared.correlate(pending, shapes).scalar_subquery().label("tags"))
        .outerjoin_from(pending, shapes, fits)
    )


def _oldest_of_each_name() -> Query:
    name = _distinct(sa.select(_v.name).where(~_v.delivered), "undelivered_names")
    names = sa.select(name).limit(inline(_NAMES)).subquery("some_names")
    its = sa.select(_v.id, *_HEAD).where(~_v.delivered, _v.name == names.c.value)
    oldest = lateral(skip_locked(its.order_by(_v.emitted_at, _v.id).limit(inline(_OF_EACH_NAME))))
    return sa.select(oldest).join_from(names, oldest, sa.true())


def _oldest() -> Query:
    """New events come first, and those that were held up take turns."""
    kinds = (skip_locked(it.add_columns(*_HEAD)).subquery() for it in (NEW_EVENTS, _HELD_UP))
    return sa.select(sa.union_all(*map(sa.select, kinds)).subquery()).limit(inline(BATCH))


_LOCK_OLDEST = _with_shapes(_oldest())
_LOCK_OLDEST_OF_EACH_NAME = _with_shapes(_oldest_of_each_name())


class _Group(NamedTuple):
    source_id: UUID
    recipient_id: UUID | None
    events: list[Row]  # newest first


def _reach() -> Query:
    """For each group, how many readers it has yet to reach, and a share of them, now locked."""
    groups = batch(
        n=sa.Integer,
        source_id=sa.Uuid,
        recipient_id=sa.Uuid,
        ids=ARRAY(sa.Uuid),
        times=ARRAY(Timestamp),
        oldest=Timestamp,
        newest=Timestamp,
        offered_at=Timestamp,
    )
    g, share = groups.c, parameter("share", sa.Integer)
    event = sa.func.unnest(g.ids, g.times).table_valued("id", "at").render_derived("event")

    def readers(
        table: sa.Table, began: Column, may_miss: Column, order: Column, *more: Any
    ) -> list[Query]:
        t = table.c
        unread = sa.select(ONE).where(event.c.at >= t.since, ~is_taken(t.execution_id, event.c.id))
        # A look that began after the events were first offered could see them.
        could_miss = began <= sa.func.coalesce(g.offered_at, inline("infinity"))
        wanting = could_miss & may_miss
        missing = found(unread.where(*more).correlate_except(event))
        query = sa.select(t.execution_id).where(missing).correlate(groups)
        is_source = t.source_id == g.source_id
        return [
            query.where(g.recipient_id.is_(None), is_source, wanting).order_by(order),
            query.where(t.execution_id == g.recipient_id, unindexed(is_source & wanting)),
        ]

    is_passed = sa.tuple_(event.c.at, event.c.id) <= sa.tuple_(_b.ahead_at, _b.ahead_id)
    ways = [
        *readers(subscriptions, _s.armed_at, _s.since <= g.newest, _s.since),
        *readers(bookmarks, _b.moved_at, _b.ahead_at >= g.oldest, _b.ahead_at, is_passed),
    ]
    counted, reader = (sa.union_all(*(way.offset(ZERO) for way in ways)).lateral() for _ in "12")
    some = sa.select(counted).limit(share + ONE).lateral()
    count = lateral(sa.select(sa.func.count().label("wanted")).select_from(some))
    held = lateral(
        skip_locked(sa.select(executions.c.id).where(executions.c.id == reader.c.execution_id))
    )
    free = sa.select(held).join_from(reader, held, sa.true()).where(count.c.wanted > ZERO)
    reached = sa.func.array(free.limit(share).scalar_subquery(), type_=ARRAY(sa.Uuid))
    return (
        sa.select(g.n, count.c.wanted, reached)
        .join_from(groups, count, sa.true())
        .where(count.c.wanted > ZERO)
    )


def _finish() -> sa.Update:
    """Wake the readers that were reached, move their bookmarks back, and mark the events."""
    rows = batch(id=sa.Uuid, source_id=sa.Uuid, oldest=Timestamp)
    r = materialized(sa.select(rows), "reached").c
    disarmed = (
        sa.update(subscriptions)
        .where(looked_up(_s.execution_id, r.id))
        .where(unindexed((_s.source_id == r.source_id) & _s.armed_at.is_not(None)))
        .values(armed_at=sa.null())
        .returning(_s.execution_id, _s.wait_key)
        .cte("disarmed")
    )
    rewound = (
        sa.update(bookmarks)
        .where(looked_up(_b.execution_id, r.id))
        .where(unindexed((_b.source_id == r.source_id) & (_b.ahead_at >= r.oldest)))
        .values(
            read_at=sa.func.least(_b.read_at, r.oldest),
            read_id=sa.case((_b.read_at < r.oldest, _b.read_id), else_=BEFORE_ANY_ID),
            ahead_at=r.oldest,
            ahead_id=BEFORE_ANY_ID,
        )
    )
    # By the clock that stamps `armed_at`. In the UPDATE itself, Citus would read the coordinator's.
    clock = materialized(
        sa.select(at_the_cell(sa.func.statement_timestamp()).label("now")), "clock"
    )
    now = sa.select(clock.c.now).scalar_subquery()
    return (
        sa.update(events)
        .where(among(_v.id))
        .values(offered_at=sa.func.coalesce(_v.offered_at, now), tried_at=now)
        .values(delivered=~among(_v.id, "held_up"))
        .add_cte(count_down(disarmed).cte("woken"), rewound.cte("rewound"))
        .add_cte(STORE_FIRINGS.cte("fired"))
    )


_REACH, _FINISH = _reach(), _finish()


def deliver_events(conn: sa.Connection, floors: Floors = NO_FLOORS) -> int:
    """Deliver a batch of events, and return how many got further."""
    heads = list(conn.execute(_LOCK_OLDEST, packed_floors(floors)).all())
    if not heads:
        return 0
    if len(oldest := {head.id for head in heads}) == BATCH:
        heads += [row for row in conn.execute(_LOCK_OLDEST_OF_EACH_NAME) if row.id not in oldest]
    reached: dict[tuple[UUID, UUID], datetime] = {}
    held_up: set[UUID] = set()
    advanced: set[UUID] = set()
    for group, wanted, readers in _lock_readers(conn, _grouped(heads)):
        ids, at = [event.id for event in group.events], group.events[-1].emitted_at
        held_up.update(ids if len(readers) < wanted else ())
        advanced.update(ids if readers else ())
        for reader in readers:
            reached[reader, group.source_id] = min(at, reached.get((reader, group.source_id), at))
    pending = {head.id for head in heads}
    new = {head.id: head.recipient_id for head in heads if head.offered_at is None}
    # A new statement, to see what a look wrote just before we got its lock.
    conn.execute(
        _FINISH,
        packed([{"id": id_, "source_id": of, "oldest": at} for (id_, of), at in reached.items()])
        | packed_ids(pending)
        | packed_ids(held_up, "held_up")
        | packed_ids((id_ for id_, recipient in new.items() if recipient is None), "broadcasts"),
    )
    return len((pending - held_up) | advanced | new.keys())


def _grouped(heads: Sequence[Row]) -> list[_Group]:
    groups: dict[tuple[UUID, UUID | None], list[Row]] = defaultdict(list)
    for head in sorted(heads, key=lambda head: head.emitted_at, reverse=True):
        if head.shape is not None:
            source_id = fingerprint(head.name, head.shape, head.tags or {})
            groups[source_id, head.recipient_id].append(head)
    return [_Group(*key, its) for key, its in groups.items()]


def _lock_readers(
    conn: sa.Connection, groups: list[_Group]
) -> list[tuple[_Group, int, list[UUID]]]:
    if not groups:
        return []
    asked = []
    for n, group in enumerate(groups):
        offered = [event.offered_at for event in group.events]
        asked.append(
            {
                "n": n,
                "source_id": group.source_id,
                "recipient_id": group.recipient_id,
                "ids": [event.id for event in group.events],
                "times": [event.emitted_at for event in group.events],
                "oldest": group.events[-1].emitted_at,
                "newest": group.events[0].emitted_at,
                "offered_at": max(offered) if all(offered) else None,
            }
        )
    rows = conn.execute(_REACH, packed(asked) | {"p_share": max(WAKES // len(groups), 1)})
    return [(groups[n], wanted, readers) for n, wanted, readers in rows.all()]
