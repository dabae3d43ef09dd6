"""Which executions of limited tasks may start now.

A claimer locks the task's row in `tasks` before it counts what runs, so no two take the same room.
What is held back is never touched, so it spends no attempt, no thread and no write.
"""

import heapq
import random
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.limits import Limit
from durable.models.execution import has_indexed_group
from durable.services.executions.wake import NOT_SKIPPED, skipping
from durable.services.limits.allowance import recording_starts
from durable.services.limits.figures import as_member, settings_of_task
from durable.services.limits.floors import HolderFloors
from durable.services.runs.claim import Claim
from durable.services.runs.fairness import Cursors, in_rotation
from durable.services.runs.lanes import PLACE, PLACE_COLUMNS, front_of, lanes_of, open_lanes
from durable.services.runs.room import TaskRoom, gathers_until, read_task_rooms
from durable.sql.expressions import (
    NOW,
    ONE,
    Executor,
    Query,
    Row,
    among,
    among_names,
    found,
    given_names,
    lateral,
    packed,
    packed_ids,
    parameter,
    skip_locked,
)
from durable.sql.floors import NO_FLOORS, Floors
from durable.sql.tables import executions, tasks
from durable.tasks import NO_LIMITS, Limits

_FEW = 16  # tasks that are looked at together
_SETTINGS_LAST = 0.5  # seconds for which we go by the last look at which tasks have a setting
_e = executions.c
_has_indexed_group = has_indexed_group(_e.task, _e.queue, _e.group)
Place = tuple[Any, ...]


class Admission(NamedTuple):
    singles: dict[UUID, Row]  # with one member of each batch, which stands in line for it
    batches: dict[UUID, list[UUID]]  # by that member: the others, to claim if it is claimed
    rates: dict[UUID, list[Limit]]  # by execution: those that claiming it would spend
    next_up: list[Row]  # of each lane: its next group that has room, which the rotation may pass
    contended: bool  # some tasks could not be looked at, so ask again soon
    has_backlog: bool
    awaits_a_run: bool  # one of the backlogged tasks is running, and its end may make room


def _heads() -> Query:
    lane = open_lanes().c
    return sa.select(lane.task, lane.rank, lane.run_at, lane.id)


def _lock_backlogged() -> Query:
    lanes = open_lanes()
    backlogged = sa.select(lanes.c.task, lanes.c.queue).distinct().subquery()
    row = lateral(skip_locked(sa.select(tasks.c.name).where(tasks.c.name == backlogged.c.task)))
    return sa.select(
        backlogged, row.c.name.is_not(None).label("locked"), NOW.label("now")
    ).outerjoin_from(backlogged, row, sa.true())


def _fronts(*conditions: sa.ColumnElement[bool]) -> Query:
    lanes = open_lanes()
    columns = (_e.task, _e.group, _e.resuming, _e.turn_key, *PLACE_COLUMNS)
    front = front_of(lanes, parameter("limit", sa.Integer), *columns).where(*conditions).lateral()
    return sa.select(front).join_from(lanes, front, sa.true())


def _fronts_in_rotation() -> Query:
    lanes = open_lanes()
    columns = (_e.task, _e.group, _e.resuming, *PLACE_COLUMNS)
    front = in_rotation(lanes, parameter("limit", sa.Integer), *columns).lateral()
    return sa.select(front).join_from(lanes, front, sa.true())


def _group_fronts() -> Query:
    """The first rows of the next few groups in name order, however long their backlogs are."""
    in_lane = sa.and_(_e.ready, _e.task == parameter("task"), _e.queue == parameter("queue"))
    in_lane &= _has_indexed_group
    first = sa.select(_e.group).where(in_lane).order_by(_e.group).limit(ONE)
    walk = sa.select(first.where(_e.group > parameter("after")).subquery()).cte(recursive=True)
    following = first.where(_e.group > walk.c.group).lateral()
    walk = walk.union_all(sa.select(following).join_from(walk, following, sa.true()))
    groups = sa.select(walk).limit(parameter("groups", sa.Integer)).subquery()
    front = (
        sa.select(_e.task, _e.group, _e.resuming, _e.turn_key, *PLACE_COLUMNS)
        .where(in_lane, _e.group == groups.c.group, NOT_SKIPPED)
        .order_by(*PLACE)
        .limit(parameter("limit", sa.Integer))
        .lateral()
    )
    return sa.select(front).join_from(groups, front, sa.true())


_LOCK_BACKLOGGED, _FRONTS, _GROUP_FRONTS = _lock_backlogged(), _fronts(), _group_fronts()
_resumes_in_group = _e.resuming & among_names(_e.group, "groups")
_HEADS, _UNINDEXED_FRONTS = _heads(), _fronts(_has_indexed_group.is_not(True) | _resumes_in_group)
_FIRST_FREE = skip_locked(sa.select(_e.id).where(among(_e.id)).order_by(*PLACE).limit(ONE))
_RECORD_STARTS, _FRONTS_IN_ROTATION = recording_starts(), _fronts_in_rotation()
_names = given_names("tasks")
_WITH_A_SETTING = sa.select(_names.c.name).where(found(settings_of_task(_names.c.name)))


class _Line:
    """The backlogged tasks, first head first.

    Listing them costs as much as there are, so a list is used for ten times as long as it took.
    """

    def __init__(self, queues: list[str], names: list[str]) -> None:
        self._queues, self._names = queues, names
        self._heap: list[tuple[Place, str]] = []
        self._good_until = 0.0

    def refresh(self, conn: sa.Connection, floors: Floors) -> bool:
        """Returns whether every task that has a backlog is now in line."""
        names, began = self._names, time.monotonic()
        if len(names) <= _FEW:
            self._heap = [((), name) for name in sorted(names)]
        elif self._heap and began < self._good_until:
            return False
        else:
            heads = reversed(_in_order(conn.execute(_HEADS, lanes_of(self._queues, names, floors))))
            self._heap = sorted({row.task: (_place(row), row.task) for row in heads}.values())
            self._good_until = began + 10 * (time.monotonic() - began)
        return True

    def take(self, count: int, before: Place | None) -> list[str]:
        heap, names = self._heap, list[str]()
        while heap and len(names) < count and (before is None or heap[0][0] < before):
            names.append(heapq.heappop(heap)[1])
        return names

    def put_back(self, rows: list[Row]) -> None:
        for name, first in {row.task: row for row in reversed(rows)}.items():
            heapq.heappush(self._heap, (_place(first), name))


class Limiter:
    """One worker's admissions. It remembers only where its scans and counts are to start."""

    def __init__(self, queues: list[str], limits: Mapping[str, Limits]) -> None:
        """`limits` are what the code says of each of the worker's tasks."""
        self._queues, self._limits = queues, limits
        self._in_code = {name for name, its in limits.items() if its != NO_LIMITS}
        self._divide(self._in_code)
        self._settings_good_until = 0.0
        self._skipping, self._floors = skipping(()), NO_FLOORS
        self._cursors, self._holder_floors = Cursors(), HolderFloors()
        self._last_group: dict[tuple[str, str], str] = {}
        self._next_full_scan: dict[tuple[str, str], float] = {}

    def _divide(self, limited: set[str]) -> None:
        self.limited = limited  # these must be admitted, and the others may just be claimed
        self.unlimited = [name for name in self._limits if name not in limited]
        self._line = _Line(self._queues, list(limited))

    def doubt_settings(self) -> None:
        """Have the next claim look at them again. Any thread may call this."""
        self._settings_good_until = 0.0

    def look_for_settings(self, conn: Executor) -> None:
        """Learn which other tasks an operator has limited. Until then, claims pass them over."""
        if time.monotonic() < self._settings_good_until:
            return
        self._settings_good_until = time.monotonic() + _SETTINGS_LAST
        others = [name for name in self._limits if name not in self._in_code]
        rows = conn.execute(_WITH_A_SETTING, {"p_tasks": others}).all() if others else ()
        if (limited := self._in_code | {name for (name,) in rows}) != self.limited:
            self._divide(limited)

    def admit(
        self,
        conn: sa.Connection,
        threads: int,
        skipped: Collection[UUID] = (),
        floors: Floors = NO_FLOORS,
    ) -> Admission:
        """Claim what this returns in the same transaction, then call `record_starts`."""
        self._skipping, self._floors = skipping(skipped), floors
        is_complete = self._line.refresh(conn, floors)
        admitted: list[Row] = []
        batches: dict[UUID, list[UUID]] = {}
        rates: dict[UUID, list[Limit]] = {}
        next_up: list[Row] = []
        contended = has_backlog = awaits_a_run = False
        count, last = max(threads, _FEW), None
        while names := self._line.take(count, before=last):
            some = self._admit_from(conn, names, threads)
            admitted = _in_order([*admitted, *some.singles.values()])
            batches |= some.batches
            rates |= some.rates
            next_up += some.next_up
            contended |= some.contended
            has_backlog |= some.has_backlog
            awaits_a_run |= some.awaits_a_run
            count *= 2
            last = _place(admitted[threads - 1]) if len(admitted) >= threads else None
        self._line.put_back(admitted)
        singles = {row.id: row for row in _by_turns(admitted, unwalked_hop=1)[:threads]}
        contended |= not is_complete and len(singles) < threads
        next_up = _having_their_turn(next_up, admitted, singles.values())
        return Admission(singles, batches, rates, next_up, contended, has_backlog, awaits_a_run)

    def _lanes_of(self, names: list[str]) -> dict[str, Any]:
        return lanes_of(self._queues, names, self._floors)

    def _admit_from(self, conn: sa.Connection, names: list[str], threads: int) -> Admission:
        backlogs = conn.execute(_LOCK_BACKLOGGED, self._lanes_of(names)).all()
        lanes = _by_task(
            row
            for row in backlogs
            if row.locked
            and (not (window := self._limits[row.task].window) or window.is_open(row.now))
        )
        limits = {name: self._limits[name] for name in lanes}
        rooms = read_task_rooms(conn, limits, self._holder_floors)
        admission = Admission(
            singles={},
            batches={},
            rates={},
            next_up=[],
            contended=not all(row.locked for row in backlogs),
            has_backlog=bool(backlogs),
            awaits_a_run=any(room.whole.running for room in rooms.values()),
        )
        with_room = {name: room for name, room in rooms.items() if room.whole.slots > 0}
        for name, front in self._fronts(conn, with_room, threads).items():
            room, batching = rooms[name], self._limits[name].batching
            if batching:
                front = self._members(conn, room, front, lanes[name], batching.size)
                if gathers_until(batching, front, backlogs[0].now):
                    continue
            elif any(row.turn_key is not None for row in front):
                front, next_up = self._in_rotation(conn, room, name, front, threads)
                admission.next_up.extend(next_up)
            taken = self._take(
                conn, room, front, lanes[name], batching.size if batching else threads
            )
            for row in taken.values():
                needed = () if row.resuming else room.needed_by(row.group)
                admission.rates[row.id] = [each.limit for each in needed if each.limit.rate]
            if not batching:
                admission.singles.update(taken)
            elif first := conn.scalar(_FIRST_FREE, packed_ids(taken)):
                admission.singles[first] = taken.pop(first)
                admission.batches[first] = list(taken)
        return admission

    def _members(
        self, conn: sa.Connection, room: TaskRoom, front: list[Row], lanes: list[Row], size: int
    ) -> list[Row]:
        """Those that could join a batch. A full group's must not make it look full, or overdue."""
        members = room.in_groups_with_room(front)
        if len(members) < len(front):
            for lane in lanes:
                members += room.in_groups_with_room(self._further_groups(conn, lane, room, size))
        return _in_order({row.id: row for row in members}.values())

    def _take(
        self, conn: sa.Connection, room: TaskRoom, front: list[Row], lanes: list[Row], most: int
    ) -> dict[UUID, Row]:
        taken = {row.id: row for row in room.admit(front, most)}
        for lane in lanes:
            if room.met_full_group and len(taken) < most:
                rows = self._further_groups(conn, lane, room, most)
                further = [row for row in rows if row.id not in taken]
                taken |= {row.id: row for row in room.admit(further, most - len(taken))}
        return taken

    def _fronts(
        self, conn: sa.Connection, rooms: Mapping[str, TaskRoom], threads: int
    ) -> dict[str, list[Row]]:
        by_depth = defaultdict(list)
        most = int(min(threads, max((room.whole.slots for room in rooms.values()), default=0)))
        for name in rooms:
            batching = self._limits[name].batching
            by_depth[batching.size if batching else most].append(name)
        rows: list[Row] = []
        for depth, names in by_depth.items():
            asked = self._lanes_of(names) | {"p_limit": depth}
            rows += conn.execute(_FRONTS, asked | self._skipping)
        return _by_task(_in_order(rows))

    def _in_rotation(
        self, conn: sa.Connection, room: TaskRoom, name: str, oldest: list[Row], threads: int
    ) -> tuple[list[Row], list[Row]]:
        """Its rows in the order that a claim gives a task with no limit, and those `next_up`."""
        asked = self._lanes_of([name]) | {"p_limit": threads}
        asked |= self._skipping | self._cursors.packed()
        walked = conn.execute(_FRONTS_IN_ROTATION, asked).all()
        # While the task's rate is spent, a lane of new work has no turns to give or to lose.
        walked = [row for row in walked if room.whole.room(resuming=row.resuming) > 0]
        fitting = sorted(room.in_groups_with_room(walked), key=lambda row: row.hop)
        first = {row.lane: row.hop for row in reversed(fitting)}
        # A group that has no room gives up its turn, or the rotation would stop in front of it.
        self._move_past(row for row in walked if row.hop < first.get(row.lane, threads + 1))
        next_up = [row for row in fitting if row.hop == first[row.lane]]
        rows = {row.id: row for row in (*oldest, *walked)}
        return _by_turns(rows.values(), unwalked_hop=threads + 1), next_up

    def _move_past(self, rows: Iterable[Row]) -> None:
        self._cursors.advance((r.lane, r.hop, r.turn_key) for r in rows if hasattr(r, "hop"))

    def record_starts(
        self, conn: sa.Connection, admission: Admission, claims: Sequence[Claim]
    ) -> None:
        rows = [row for claim in claims if (row := admission.singles.get(claim.id))]
        self._move_past([*rows, *admission.next_up])
        spenders: dict[Limit, list[UUID]] = defaultdict(list)
        for claim in claims:
            for limit in admission.rates.get(claim.id, ()):
                spenders[limit].append(claim.id)
        started = [
            as_member(limit) | {"starts": len(ids), "token": claims[0].token, "claimed": ids}
            for limit, ids in spenders.items()
        ]
        if started:
            conn.execute(_RECORD_STARTS, packed(started, "starts"))

    def _further_groups(
        self, conn: sa.Connection, lane: Row, room: TaskRoom, threads: int
    ) -> list[Row]:
        """Look past a full group's backlog, going round the groups so that none is left out."""
        wanted = threads + room.most_full_groups
        asked = {"p_task": lane.task, "p_queue": lane.queue, "p_groups": wanted} | self._skipping
        needs_all = room.group_settings or self._limits[lane.task].batching
        each = threads if needs_all else room.group_concurrency or 0
        asked["p_limit"] = min(threads, each)
        after = self._last_group.get((lane.task, lane.queue), "")
        rows = list(conn.execute(_GROUP_FRONTS, asked | {"p_after": after}))
        groups = sorted({row.group for row in rows})
        went_round = len(groups) < wanted
        if went_round and after:
            rows += conn.execute(_GROUP_FRONTS, asked | {"p_after": ""})
        self._last_group[lane.task, lane.queue] = "" if went_round else groups[-1]
        rows += self._unindexed(conn, lane, room.only_resuming(row.group for row in rows), threads)
        return _in_order({row.id: row for row in rows}.values())

    def _unindexed(
        self, conn: sa.Connection, lane: Row, groups: list[str], threads: int
    ) -> list[Row]:
        """The first rows that have no group, or that resume in one of these groups.

        No index finds them behind a backlog, so the search gets a twentieth of our time.
        """
        if (began := time.monotonic()) < self._next_full_scan.get((lane.task, lane.queue), 0):
            return []
        asked = lanes_of([lane.queue], [lane.task], self._floors) | {"p_limit": threads}
        rows = list(conn.execute(_UNINDEXED_FRONTS, asked | {"p_groups": groups} | self._skipping))
        self._next_full_scan[lane.task, lane.queue] = began + 20 * (time.monotonic() - began)
        return rows


def _place(row: Row) -> Place:
    return row.rank, row.run_at, row.id


def _in_order(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=_place)


def _by_turns(rows: Iterable[Row], unwalked_hop: int) -> list[Row]:
    """Every group's first comes before any group's second. With no groups, that is oldest first."""
    served: Counter[tuple[int, int | None]] = Counter()
    lots: dict[str | None, float] = defaultdict(random.random)

    def order(row: Row) -> Place:
        served[row.rank, row.turn_key] += 1
        hop = 1 if row.turn_key is None else getattr(row, "hop", unwalked_hop)
        return row.rank, served[row.rank, row.turn_key], hop, lots[getattr(row, "lane", None)]

    return sorted(_in_order(rows), key=order)


def _having_their_turn(rows: list[Row], admitted: list[Row], put_up: Iterable[Row]) -> list[Row]:
    """A group that is put up in any lane has its turn, even if the claim prefers its older work.
    It keeps its turn at a task whose room went to other work."""
    groups = {(row.rank, row.turn_key) for row in put_up}
    had_room = {(r.task, r.rank, r.turn_key) for r in admitted if (r.rank, r.turn_key) in groups}
    return [row for row in rows if (row.task, row.rank, row.turn_key) in had_room]


def _by_task(rows: Iterable[Row]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.task].append(row)
    return grouped
