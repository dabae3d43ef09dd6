"""What workers and operators declare: queues and tasks."""

from datetime import datetime, time, timedelta
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import Mapped, mapped_column

from durable.models.base import Base, Name


class Queue(Base):
    __tablename__ = "queues"

    name: Mapped[str] = mapped_column(Name, primary_key=True)
    paused: Mapped[bool] = mapped_column(server_default=sa.false())

    def __repr__(self) -> str:
        return f"<Queue {self.name!r}{' paused' * self.paused}>"


class RegisteredTask(Base):
    """A task's options as a worker last declared them, for callers that lack its code."""

    __tablename__ = "tasks"

    name: Mapped[str] = mapped_column(Name, primary_key=True)
    queue: Mapped[str] = mapped_column(Name)
    remove_on_complete: Mapped[timedelta | None]
    remove_on_fail: Mapped[timedelta | None]
    dead_letter: Mapped[str | None]
    concurrency: Mapped[int | None]
    group_concurrency: Mapped[int | None]
    rate_count: Mapped[int | None]
    rate_period: Mapped[timedelta | None]
    window_opens: Mapped[time | None]
    window_closes: Mapped[time | None]
    window_timezone: Mapped[str | None]
    batch_size: Mapped[int | None]
    batch_wait: Mapped[timedelta | None]
    # Its queues in other releases, where executions that should follow it may still turn up.
    former_queues: Mapped[list[str] | None] = mapped_column(ARRAY(sa.Text))
    # Of an entity's task: since when that entity's workers have all run without it.
    dropped_at: Mapped[datetime | None]

    __table_args__ = (
        sa.Index("tasks_moved", "name", postgresql_where=sa.column("former_queues").is_not(None)),
    )


class Throttle(Base):
    """A throttle's current period. It outlives the execution that opened it."""

    __tablename__ = "throttles"

    task: Mapped[str] = mapped_column(Name, primary_key=True)
    key: Mapped[str] = mapped_column(Name, primary_key=True)
    execution_id: Mapped[UUID]
    until: Mapped[datetime]

    __table_args__ = (sa.Index("throttles_until", "until"),)
