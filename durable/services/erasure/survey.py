"""Finding all that belongs to a subject. Nothing here writes."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from durable.models import Role, Status, StepKind
from durable.services.entities.state import count_timers, read_state
from durable.services.erasure.subjects import Owner, Subject
from durable.services.executions.rewind import COPIED
from durable.services.scans import Begin, in_batches, scan
from durable.sql.expressions import Column, Row, among, as_text, packed_ids
from durable.sql.tables import events, executions, steps, stream_items, throttles

EMITTED_BY = "emitted_by"  # a key of an event's `origin`, which the executions it triggers inherit
_e, _s, _v = executions.c, steps.c, events.c


class Member(NamedTuple):
    id: UUID
    task: str
    status: Status
    ended_at: datetime | None
    parent_id: UUID | None
    role: Role | None
    entity: str | None
    entity_id: str | None
    tick_key: str | None  # names the schedule that started it
    steps: int
    stream_items: int


def _count(table: sa.Table) -> Column:
    return sa.select(sa.func.count()).where(table.c.execution_id == _e.id).scalar_subquery()


_MEMBERS = sa.select(
    *(_e.id, _e.task, _e.status, _e.ended_at, _e.parent_id, _e.role, _e.entity, _e.entity_id),
    sa.case((_e.origin.has_key("scheduled_for"), _e.dedupe_key)),
    *map(_count, (steps, stream_items)),
).where(among(_e.id))
_MARKS = sa.select(_e.id, _e.meta, _e.entity, _e.entity_id)
_CANDIDATES = _MARKS.add_columns(_e.task, _e.parent_id, _e.role, _e.ended_at).where(among(_e.id))
# A fork holds a copy of its original's payload and steps, so it goes with that.
_CHILDREN = sa.union_all(
    *(sa.select(_e.id).where(among(link)) for link in (_e.parent_id, _e.forked_from))
)
_lists_ids = _s.result.is_not(None) & _s.kind.in_(
    [StepKind.INVOKE, StepKind.INVOKE_MANY, StepKind.MAP, StepKind.EMIT]
)
_STARTS = sa.select(_s.kind, sa.case((_lists_ids, as_text(_s.result))), _s.detail).where(
    among(_s.execution_id), _lists_ids | (_s.kind == StepKind.INVOKE_AND_WAIT)
)


def one_of(column: Column, ids: Iterable[UUID]) -> Column:
    """For a scan: the server hashes the ids, where it would search an array for each row."""
    listed = sa.cast(sa.literal(packed_ids(ids)["p_ids"], sa.Text), ARRAY(sa.Uuid))
    each = sa.func.unnest(listed)
    return column.in_(sa.select(each if isinstance(column.type, sa.Uuid) else as_text(each)))


class Survey:
    """It remembers every id that it has met, as a removed row may be the only link to others."""

    def __init__(self, begin: Begin, subject: Subject) -> None:
        self._begin, self.subject = begin, subject
        # Each id with its table, and after the one that led to it.
        self.trail: dict[UUID, sa.Table] = {}
        self.members: dict[UUID, Member] = {}
        self.events: set[UUID] = set()
        # What the subject's executions started or emitted for someone else. It stays.
        self.others: dict[UUID, Row] = {}
        self.others_events: set[UUID] = set()
        self.throttles: list[tuple[Any, ...]] = []
        self.has_state, self.timers = False, 0
        self._owner = Owner(subject)
        self._emitted: set[UUID] = set()  # as `ctx.emit` recorded them
        if subject.execution:
            self.trail[subject.execution] = executions

    def met(self, table: sa.Table) -> list[UUID]:
        return [id_ for id_, its in self.trail.items() if its is table]

    @property
    def open(self) -> list[Member]:
        return [each for each in self.members.values() if each.ended_at is None]

    @property
    def is_empty(self) -> bool:
        return not (self.members or self.events or self.throttles or self.has_state)

    def look_at_executions(self) -> None:
        """The quick part, which has indexes."""
        self.members, self.others = {}, {}
        with self._begin() as conn:
            roots = conn.execute(_MARKS.where(self.subject.is_root)).all()
        for root in roots:
            self._owner.learn(root)
        self._meet(executions, (root.id for root in roots))
        self._descend(self.met(executions))

    def look_everywhere(self) -> None:
        self.look_at_executions()
        while True:
            self._find_events()
            if not (triggered := self._meet_theirs(self._triggered())):
                break
            self._descend(triggered)
        self._find_throttles()
        if entity := self.subject.entity:
            with self._begin() as conn:
                self.has_state = read_state(conn, *entity) is not None
                self.timers = count_timers(conn, *entity)

    def _meet(self, table: sa.Table, ids: Iterable[UUID]) -> list[UUID]:
        """Returns those that are new."""
        new = sorted(set(ids) - self.trail.keys())
        self.trail.update(dict.fromkeys(new, table))
        return new

    def _meet_theirs(self, ids: Iterable[UUID]) -> list[UUID]:
        """Meet those of these executions that are not someone else's."""
        new = set(ids) - self.trail.keys()
        for batch in in_batches(new):
            with self._begin() as conn:
                rows = conn.execute(_CANDIDATES, packed_ids(batch))
                self.others |= {row.id: row for row in rows if self._owner.is_anothers(row)}
        return self._meet(executions, new - self.others.keys())

    def _descend(self, generation: list[UUID]) -> None:
        while generation:
            children: list[UUID] = []
            for batch in in_batches(generation):
                with self._begin() as conn:
                    children += self._read(conn, batch)
            generation = self._meet_theirs(children)

    def _read(self, conn: sa.Connection, ids: list[UUID]) -> list[UUID]:
        """Returns their children, with those that retention has removed and a step still names."""
        given = packed_ids(ids)
        self.members |= {row.id: Member(*row) for row in conn.execute(_MEMBERS, given)}
        children = list(conn.scalars(_CHILDREN, given))
        for kind, result, detail in conn.execute(_STARTS, given):
            if COPIED in (detail or ()):  # what it started is the original's
                continue
            if kind == StepKind.EMIT:
                self._emitted.add(UUID(json.loads(result)))
            elif kind != StepKind.INVOKE_AND_WAIT:
                children += [UUID(id_) for id_, created in json.loads(result) if created]
            elif (detail or {}).get("linked"):
                children.append(UUID(detail["execution"]))
        return children

    def _find_events(self) -> None:
        ids = self.met(executions)
        is_met = sa.or_(
            self.subject.has_its_meta(_v.meta),
            one_of(_v.recipient_id, ids),
            one_of(_v.origin[EMITTED_BY].astext, ids),
            # With a key, the step may name an event that another had already emitted.
            one_of(_v.id, self._emitted) & _v.dedupe_key.is_(None),
        )
        self.events = set()
        query = sa.select(_v.id, _v.meta, _v.recipient_id).where(is_met)
        for id_, meta, recipient in scan(self._begin, events, query):
            # Only its recipient could read an event, so whoever sent it loses nothing.
            stays = recipient not in self.trail and self._owner.is_anothers_meta(meta)
            (self.others_events if stays else self.events).add(id_)
        self._meet(events, self.events)

    def _triggered(self) -> list[UUID]:
        if not self.trail:
            return []
        by_event = one_of(_e.origin["event"].astext, self.met(events))
        by_emitter = one_of(_e.origin[EMITTED_BY].astext, self.met(executions))
        query = sa.select(_e.id).where(by_event | by_emitter)
        return [id_ for (id_,) in scan(self._begin, executions, query)]

    def _find_throttles(self) -> None:
        t = throttles.c
        is_theirs = one_of(t.execution_id, self.met(executions))
        if self.subject.entity:
            name, id_ = self.subject.entity
            is_theirs |= t.task.startswith(f"{name}.", autoescape=True) & t.key.startswith(
                f"{len(id_)} {id_} ", autoescape=True
            )
        query = sa.select(t.task, t.key, t.execution_id).where(is_theirs)
        self.throttles = list(map(tuple, scan(self._begin, throttles, query)))
