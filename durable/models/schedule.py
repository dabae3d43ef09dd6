"""Cron schedules."""

from datetime import datetime
from typing import Any

import sqlalchemy as sa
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
    cron: Mapped[str]
    timezone: Mapped[str]
    catch_up: Mapped[str]
    defined_at: Mapped[datetime]  # no tick of this cron line is owed from before
    fired_through: Mapped[datetime]
    next_at: Mapped[datetime]
    seen_at: Mapped[datetime]

    __table_args__ = (sa.Index("schedules_due", "next_at"),)
