"""Cron schedules, and the record of which code declares them."""

from datetime import datetime
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import Mapped, mapped_column

from durable.models.base import Base, Name, Value


class Schedule(Base):
    __tablename__ = "schedules"

    name: Mapped[str] = mapped_column(Name, primary_key=True)
    # It comes from a task's `cron=`, and only workers that declare one fire it.
    declared: Mapped[bool] = mapped_column(primary_key=True)
    task: Mapped[str] = mapped_column(Name)
    queue: Mapped[str | None] = mapped_column(Name)
    payload: Mapped[Any] = mapped_column(Value, nullable=True)
    # True if it dates from a release that ignored unknown keys, so they must not fail its ticks.
    payload_lenient: Mapped[bool | None]
    cron: Mapped[str]
    timezone: Mapped[str]
    catch_up: Mapped[str]
    defined_at: Mapped[datetime]  # no tick of this cron line is owed from before
    fired_through: Mapped[datetime]
    next_at: Mapped[datetime]
    seen_at: Mapped[datetime]
    blocked_reason: Mapped[str | None]  # why its ticks are not being fired
    paused: Mapped[bool] = mapped_column(server_default=sa.false())  # its ticks are skipped
    last_run_id: Mapped[UUID | None]  # retention may have removed that execution
    # With its name and a tick's time, it gives that run its idempotency keys.
    key_seed: Mapped[UUID] = mapped_column(server_default=sa.text("gen_random_uuid()"))

    __table_args__ = (sa.Index("schedules_due", "next_at"),)


class Declaration(Base):
    """A task's `cron=` or `on_event=`. It tells one that has left the code from one in downtime."""

    __tablename__ = "declarations"

    task: Mapped[str] = mapped_column(Name, primary_key=True)
    what: Mapped[str] = mapped_column(Name, primary_key=True)  # "cron", or a trigger's fingerprint
    # Some other tasks of the same code, by which its next release is known if this task is gone.
    siblings: Mapped[list[str]] = mapped_column(ARRAY(sa.Text))
    lease_name: Mapped[str] = mapped_column(Name)  # of the worker that declared it last
    seen_at: Mapped[datetime]
    dropped_at: Mapped[datetime | None]  # since when only a release that lacks it has run
