"""Schedules, and the record of which code declares them."""

from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB
from sqlalchemy.orm import Mapped, mapped_column

from durable.models.base import Base, Name, Value
from durable.models.entity import Entity
from durable.models.execution import is_set
from durable.values.calendar import Timetable
from durable.values.timetables import stored_timetable

# The callers of release 0.2.0 parse every row's line. The space is what no release could store.
NO_CRON = "* * * * * * "


class _CronLine(sa.TypeDecorator[str]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str:
        return NO_CRON if value is None else value

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return None if value == NO_CRON else value


class Schedule(Base):
    """A schedule, or if it has an `entity`, one of that entity's timers."""

    __tablename__ = "schedules"

    name: Mapped[str] = mapped_column(Name, primary_key=True)  # for a timer, a hash
    # It comes from a task's `cron=` or `every=`, and only workers that declare one fire it.
    declared: Mapped[bool] = mapped_column(primary_key=True)
    task: Mapped[str] = mapped_column(Name)
    queue: Mapped[str | None] = mapped_column(Name)  # its task's, if its caller had the task
    given_queue: Mapped[str | None] = mapped_column(Name)
    group: Mapped[str | None] = mapped_column(Name)
    priority: Mapped[int | None]
    meta: Mapped[dict[str, Any] | None] = mapped_column(JSONB(none_as_null=True))
    payload: Mapped[Any] = mapped_column(Value, nullable=True)
    # True if it comes from a release that ignored unknown keys, so they must not fail its ticks.
    payload_lenient: Mapped[bool | None] = mapped_column(
        default=sa.cast(sa.null(), sa.Boolean), server_default=sa.true()
    )

    # With neither a cron line nor a period, it ticks once, at `start`.
    cron: Mapped[str | None] = mapped_column(_CronLine, nullable=False)
    every: Mapped[str | None]
    start: Mapped[datetime | None]
    counted_from: Mapped[datetime | None]  # where its periods begin, if it has no start
    jitter: Mapped[timedelta | None]
    timezone: Mapped[str]
    catch_up: Mapped[str]

    defined_at: Mapped[datetime]  # no tick of this timetable is owed from before
    fired_through: Mapped[datetime]
    next_at: Mapped[datetime]
    seen_at: Mapped[datetime]
    blocked_reason: Mapped[str | None]  # why its ticks are not being fired
    paused: Mapped[bool] = mapped_column(server_default=sa.false())  # its ticks are skipped
    last_run_id: Mapped[UUID | None]  # retention may have removed that execution
    # With its name and a tick's time, it gives that run its idempotency keys.
    key_seed: Mapped[UUID] = mapped_column(server_default=sa.text("gen_random_uuid()"))

    entity: Mapped[str | None] = mapped_column(Name)
    entity_id: Mapped[str | None] = mapped_column(Name)
    timer: Mapped[str | None] = mapped_column(Name)  # the name that `ctx.schedule` was given

    __table_args__ = (
        sa.ForeignKeyConstraint(
            ["entity", "entity_id"],
            [Entity.name, Entity.id],
            "schedules_entity_fkey",
            ondelete="CASCADE",
            use_alter=True,
            postgresql_not_valid=True,
        ),
        sa.Index("schedules_due", "next_at"),
        sa.Index("schedules_blocked", "next_at", postgresql_where=is_set("blocked_reason")),
        sa.Index("schedules_listed", "name", "declared", postgresql_where=~is_set("entity")),
        sa.Index("schedules_timers", "entity", "entity_id", postgresql_where=is_set("entity")),
    )

    @property
    def timetable(self) -> Timetable:
        """As text, it is the cron line, "every 1 month" or "once"."""
        return stored_timetable(self)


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
