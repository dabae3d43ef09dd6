"""Events, and the record of who has taken them."""

from datetime import datetime
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy import Index, column
from sqlalchemy.dialects.postgresql import ARRAY, JSONB
from sqlalchemy.orm import Mapped, mapped_column

from durable.models.base import Base, Name, Value
from durable.models.execution import execution_key

_is_broadcast = column("recipient_id").is_(None)
_has_key = column("dedupe_key").is_not(None)


class Event(Base):
    __tablename__ = "events"

    id: Mapped[UUID] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(Name)
    payload: Mapped[Any] = mapped_column(Value, nullable=True)
    # None for an event from SQL, until a worker has indexed it. Meanwhile it passes for delivered.
    tags: Mapped[dict[str, str] | None] = mapped_column(JSONB)
    recipient_id: Mapped[UUID | None]
    dedupe_key: Mapped[str | None] = mapped_column(Name)
    meta: Mapped[dict[str, Any] | None] = mapped_column(JSONB(none_as_null=True))
    origin: Mapped[dict[str, Any] | None] = mapped_column(JSONB(none_as_null=True))
    emitted_at: Mapped[datetime]
    size: Mapped[int] = mapped_column(server_default="0")  # of its payload, in characters
    # When a worker first saw it and stored its firings, and last tried to wake its waiters.
    offered_at: Mapped[datetime | None]
    tried_at: Mapped[datetime | None]
    delivered: Mapped[bool] = mapped_column(server_default=sa.false())  # its waiters are woken

    __table_args__ = (
        Index(
            "events_undelivered",
            *(column("tried_at").nulls_first(), "id"),
            postgresql_where=~column("delivered"),
        ),
        Index(
            "events_undelivered_by_name",
            *("name", "emitted_at", "id"),
            postgresql_where=~column("delivered"),
        ),
        Index("events_unindexed", "name", "emitted_at", postgresql_where=column("tags").is_(None)),
        Index("events_broadcast", "emitted_at", "id", postgresql_where=_is_broadcast),
        Index("events_addressed", "emitted_at", "id", postgresql_where=~_is_broadcast),
        Index("events_recipient", "recipient_id", "emitted_at", postgresql_where=~_is_broadcast),
        Index(
            "events_dedupe",
            *("name", "dedupe_key"),
            unique=True,
            postgresql_where=_has_key & _is_broadcast,
        ),
        Index(
            "events_dedupe_addressed",
            *("recipient_id", "name", "dedupe_key"),
            unique=True,
            postgresql_where=_has_key & ~_is_broadcast,
        ),
    )


class EventTerm(Base):
    """The index that waits search: an event is listed under its name and under each field."""

    __tablename__ = "event_terms"

    term: Mapped[bytes] = mapped_column(primary_key=True)
    emitted_at: Mapped[datetime] = mapped_column(primary_key=True)
    event_id: Mapped[UUID] = mapped_column(primary_key=True)


class Receipt(Base):
    """An execution has taken this event at step `key`. With no key, it has given it back."""

    __tablename__ = "receipts"

    execution_id: Mapped[UUID] = execution_key()
    event_id: Mapped[UUID] = mapped_column(primary_key=True)
    key: Mapped[str | None] = mapped_column(Name)


class Bookmark(Base):
    """How far an execution has read the events of one pattern, so that a loop need not go back."""

    __tablename__ = "bookmarks"

    execution_id: Mapped[UUID] = execution_key()
    source_id: Mapped[UUID] = mapped_column(primary_key=True)  # the pattern's fingerprint
    since: Mapped[datetime] = mapped_column(primary_key=True)
    event: Mapped[str] = mapped_column(Name)
    shape: Mapped[str] = mapped_column(Name)
    # Searches start after this place: every delivered match up to it has been taken.
    read_at: Mapped[datetime]
    read_id: Mapped[UUID]
    # Where it may move next. Delivering an untaken match from before here moves both places back.
    ahead_at: Mapped[datetime]
    ahead_id: Mapped[UUID]
    moved_at: Mapped[datetime]

    __table_args__ = (
        Index("bookmarks_source", "source_id", "ahead_at"),
        Index("bookmarks_shapes", "event", "shape"),
    )


class Trigger(Base):
    """A task's `on_event=`, as some worker declares it."""

    __tablename__ = "triggers"

    fingerprint: Mapped[UUID] = mapped_column(primary_key=True)
    task: Mapped[str] = mapped_column(Name, primary_key=True)
    event: Mapped[str] = mapped_column(Name)
    tags: Mapped[dict[str, str]] = mapped_column(JSONB)
    seen_at: Mapped[datetime]


class Firing(Base):
    """An event that awaits a worker which declares one of the triggers that it matched."""

    __tablename__ = "firings"

    task: Mapped[str] = mapped_column(Name, primary_key=True)
    event_id: Mapped[UUID] = mapped_column(primary_key=True)
    fingerprints: Mapped[list[UUID]] = mapped_column(ARRAY(sa.Uuid))

    __table_args__ = (Index("firings_event", "event_id"),)
