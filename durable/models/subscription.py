"""What an open execution is waiting to hear of."""

from datetime import datetime
from typing import Any
from uuid import UUID

from sqlalchemy import CheckConstraint as Check
from sqlalchemy import Index
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import Mapped, foreign, mapped_column, relationship

from durable.models.base import Base, Name, TextEnum, Value
from durable.models.execution import Execution, Status, execution_key, is_set, same


class Subscription(Base):
    """An open execution's interest in another's outcome, or in events."""

    __tablename__ = "subscriptions"

    execution_id: Mapped[UUID] = execution_key()
    key: Mapped[str] = mapped_column(Name, primary_key=True)
    # The awaited execution's id, or the fingerprint of the awaited events.
    source_id: Mapped[UUID] = mapped_column(primary_key=True)
    wait_key: Mapped[str | None] = mapped_column(Name)  # the wait that is watching it

    event: Mapped[str | None] = mapped_column(Name)
    match: Mapped[Any] = mapped_column(Value, nullable=True)
    tags: Mapped[dict[str, str] | None] = mapped_column(JSONB(none_as_null=True))
    shape: Mapped[str | None] = mapped_column(Name)
    since: Mapped[datetime | None]
    # Set while a matching event is to wake its execution. Delivering one clears it.
    armed_at: Mapped[datetime | None]

    # The awaited execution's outcome, copied here so that retention may remove the original.
    task: Mapped[str | None]
    status: Mapped[Status | None] = mapped_column(TextEnum(Status))
    outcome: Mapped[Any] = mapped_column(Value, nullable=True)
    ended_at: Mapped[datetime | None]

    execution: Mapped[Execution] = relationship(back_populates="subscriptions")
    target: Mapped[Execution | None] = relationship(
        primaryjoin=lambda: foreign(Subscription.source_id) == Execution.id, viewonly=True
    )

    __table_args__ = (
        Check(same(is_set("event"), is_set("since")), "only_events_look_back"),
        Check(same(is_set("status"), is_set("ended_at")), "outcome_is_stamped"),
        Check(~is_set("event") | ~is_set("status"), "only_results_are_copied"),
        Index("subscriptions_source", "source_id"),
        Index("subscriptions_shapes", "event", "shape", postgresql_where=is_set("event")),
        Index(
            "subscriptions_armed",
            *("source_id", "since", "armed_at"),
            postgresql_where=is_set("armed_at"),
        ),
    )
