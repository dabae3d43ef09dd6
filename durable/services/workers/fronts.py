"""Finding where the live entries of each of a worker's queues begin."""

from collections.abc import Collection
from datetime import timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from durable.services.entities.lines import ARRIVALS, OPEN_TURNS
from durable.services.events.deliver import NEW_EVENTS
from durable.services.executions.deadlines import PASSED_DEADLINES
from durable.services.executions.wake import DUE_TIMERS
from durable.services.runs.lanes import KIND, PLACE_COLUMNS, lane_heads, lanes_of
from durable.sql.expressions import (
    FIRST_ID,
    LEASE_NOW,
    NOW,
    ONE,
    Column,
    Executor,
    Query,
    among_names,
    at_the_cell,
    inline,
    interval,
    materialized,
    parameter,
)
from durable.sql.floors import LOWEST, Floors, Segment, packed_floors
from durable.sql.ids import FIRST_TURN_ID_NOW, first_id_at
from durable.sql.tables import executions

_SAMPLE = 300  # of the executions that ended last
_MOST_SEGMENTS = 200
_e = executions.c


class Fronts(NamedTuple):
    places: Floors  # of the first live entry, or else of one that would be added now
    took: float  # seconds, in the server


def _readable(at: Column) -> Column:
    """Python cannot read every time that a column can hold."""
    return sa.func.greatest(at, sa.cast(inline(LOWEST[0].isoformat()), at.type))


def _segments() -> Query:
    """Those that have a head, and those that recent work came from, which may be empty just now.

    A turn or a resumption keeps an old place, so the next one is likely to be just behind it.
    """
    h = lane_heads().c
    keeps_a_place = _e.resuming | _e.entity.is_not(None)
    is_recent = _e.ended_at > NOW - interval(parameter("lately", sa.Double))
    ended = (
        sa.select(_e.queue, _e.task, KIND.label("kind"), *PLACE_COLUMNS)
        .add_columns((keeps_a_place & (_e.ended_at > NOW - interval(ONE))).label("leads"))
        .where(is_recent)
        .order_by(_e.ended_at.desc())
        .limit(inline(_SAMPLE))
        .subquery("ended")
    ).c
    run_at = sa.case((ended.leads, ended.run_at))
    s = sa.union_all(
        sa.select(h.queue, h.task, h.kind, h.rank, h.run_at, h.id, sa.true().label("is_head")),
        sa.select(
            ended.queue, ended.task, ended.kind, ended.rank, run_at, ended.id, sa.false()
        ).where(among_names(ended.queue, "queues")),
    ).subquery("sightings")
    segment = list(s.c)[:4]
    order = sa.func.row_number().over(partition_by=segment, order_by=(s.c.run_at, s.c.id))
    has_head = sa.func.bool_or(s.c.is_head).over(partition_by=segment).label("has_head")
    at = sa.case((s.c.run_at.is_not(None), _readable(s.c.run_at))).label("run_at")
    *columns, nth = (
        sa.select(*segment, at, s.c.id, has_head, order.label("nth")).subquery("numbered").c
    )
    return sa.select(*columns).where(nth == ONE)


def _fronts() -> Query:
    def first(scan: Query) -> Column:
        return scan.limit(ONE).scalar_subquery()

    times = {"timers": DUE_TIMERS, "deadlines": PASSED_DEADLINES, "arrivals": ARRIVALS}
    scans = sa.select(
        sa.func.clock_timestamp().label("began"),  # first, and after the planning
        *(
            _readable(sa.func.least(first(it), NOW, type_=NOW.type)).label(name)
            for name, it in times.items()
        ),
        sa.func.least(first(OPEN_TURNS), FIRST_TURN_ID_NOW).label("turns"),
        first(NEW_EVENTS).label("events"),
    )
    named, segments = materialized(scans, "named"), materialized(_segments(), "segments")
    took = (sa.func.clock_timestamp() - named.c.began).label("took")
    return sa.select(
        *list(named.c)[1:], NOW, at_the_cell(LEASE_NOW), took, segments
    ).outerjoin_from(named, segments, sa.true())


_FRONTS = _fronts()
_NAMED = ("timers", "deadlines", "arrivals", "turns")


def find_fronts(
    conn: Executor, queues: list[str], tasks: Collection[str], start: Floors, known: Floors
) -> Fronts:
    """It scans from `start`. The segments of `known` get a front even if they are empty."""
    lately = timedelta(seconds=1) if start else timedelta(days=1)
    probed: dict[Segment | str, Any] = {it: LOWEST for it in known if isinstance(it, Segment)}
    asked = {"p_queues": queues, "p_lately": lately.total_seconds()} | packed_floors(start)
    rows = conn.execute(_FRONTS, asked | lanes_of(queues, tasks, probed | dict(start))).all()
    *named, event, now, real_now, took = rows[-1][:8]
    empty, segments = (now, FIRST_ID), {}
    for *key, run_at, id_, has_head in (row[8:] for row in rows if row[8]):
        # One that had no stretch of its own may have rows behind those of a higher priority.
        is_sure = has_head or Segment(*key) in probed
        segments[Segment(*key)] = min((run_at or now, id_), empty) if is_sure else LOWEST
    segments |= {it: empty for it in probed if isinstance(it, Segment) and it not in segments}
    places: dict[Segment | str, Any] = dict(zip(_NAMED, named, strict=True))
    places["events"] = min(event or first_id_at(real_now), first_id_at(real_now))
    places.update(list(segments.items())[:_MOST_SEGMENTS])
    return Fronts(places, took.total_seconds())
