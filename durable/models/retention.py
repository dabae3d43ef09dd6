"""For how long workers want things kept, where they may disagree or change their mind."""

from datetime import datetime, timedelta
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from durable.models.base import Base, Name
from durable.models.lease import WorkerRecord


class EventRetention(Base):
    """An `event_retention` that some app's workers have lately run with."""

    __tablename__ = "event_retentions"

    seconds: Mapped[float] = mapped_column(
        sa.Double, primary_key=True, autoincrement=False
    )  # infinite for ever
    seen_at: Mapped[datetime]


class WorkerRetention(Base):
    """A task's retention in one worker's code. A task that is kept for ever has no row."""

    __tablename__ = "worker_retentions"

    worker_id: Mapped[UUID] = mapped_column(
        sa.ForeignKey(WorkerRecord.id, ondelete="CASCADE"), primary_key=True
    )
    task: Mapped[str] = mapped_column(Name, primary_key=True)
    remove_on_complete: Mapped[timedelta | None]
    remove_on_fail: Mapped[timedelta | None]


class RetentionChange(Base):
    """A task has a new retention or queue, which its executions past `after_id` have yet to get."""

    __tablename__ = "retention_changes"

    task: Mapped[str] = mapped_column(Name, primary_key=True)
    after_id: Mapped[UUID]
