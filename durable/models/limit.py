"""Limits: their figures, who holds a permit, who waits for one, and what has started lately."""

from datetime import datetime, timedelta
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy import Index
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import Mapped, mapped_column

from durable.models.base import Base, Name
from durable.models.execution import Execution, is_set


class SharedLimit(Base):
    """The figures that one worker's code gives a shared limit. Those of a task are in `tasks`."""

    __tablename__ = "shared_limits"

    name: Mapped[str] = mapped_column(Name, primary_key=True)
    worker_started_at: Mapped[datetime] = mapped_column(primary_key=True)
    lease_name: Mapped[str] = mapped_column(Name, primary_key=True)
    concurrency: Mapped[int | None]
    rate_count: Mapped[int | None]
    rate_period: Mapped[timedelta | None]


class LimitSetting(Base):
    """Figures that an operator has put in place of the code's. None leaves one as it is."""

    __tablename__ = "limit_settings"

    of_task: Mapped[bool] = mapped_column(primary_key=True)  # or else of a shared limit
    name: Mapped[str] = mapped_column(Name, primary_key=True)
    key: Mapped[str] = mapped_column(Name, primary_key=True)  # a group or a key, or empty
    concurrency: Mapped[int | None]
    rate_count: Mapped[int | None]
    rate_period: Mapped[timedelta | None]
    group_concurrency: Mapped[int | None]


class LimitRecord(Base):
    """The line of steps that wait for a shared limit, and the figures it was last judged by."""

    __tablename__ = "limits"

    id: Mapped[UUID] = mapped_column(primary_key=True)  # a hash of the next two
    name: Mapped[str] = mapped_column(Name)
    key: Mapped[str | None] = mapped_column(Name)
    concurrency: Mapped[int | None]
    rate_count: Mapped[int | None]
    rate_period: Mapped[timedelta | None]
    check_at: Mapped[datetime]  # when there may be room, though no step has said so
    # Among the ids of the group that was served last, and below those that it has waiting.
    last_served: Mapped[int | None] = mapped_column(sa.BigInteger)

    __table_args__ = (Index("limits_due", "check_at"),)


class Permit(Base):
    """A step's place at a limit. It waits, is offered, and is then held under a claim."""

    __tablename__ = "permits"

    # It comes from `durable.sql.ids`. Only release 0.2.0 draws on the sequence.
    id: Mapped[int] = mapped_column(sa.BigInteger, sa.Identity(), primary_key=True)
    limit_id: Mapped[UUID]
    execution_id: Mapped[UUID] = mapped_column(sa.ForeignKey(Execution.id, ondelete="CASCADE"))
    step_key: Mapped[str] = mapped_column(Name)
    wait_key: Mapped[str] = mapped_column(Name)  # where its execution is suspended meanwhile
    due_at: Mapped[datetime | None]  # its execution's place in the queue, kept for when it is woken
    offered_at: Mapped[datetime | None]  # or granted, once it is held
    # It counts only while its execution has this claim, so a lost worker's permits come back.
    claim_token: Mapped[int | None] = mapped_column(sa.BigInteger)
    try_id: Mapped[UUID | None]

    __table_args__ = (
        Index("permits_of_execution", "execution_id", "step_key"),
        Index("permits_waiting", "limit_id", "id", postgresql_where=~is_set("offered_at")),
        Index(
            "permits_offered",
            *("limit_id", "offered_at"),
            postgresql_where=is_set("offered_at") & ~is_set("claim_token"),
        ),
        Index("permits_granted", "limit_id", "offered_at", postgresql_where=is_set("claim_token")),
    )


class Start(Base):
    """Runs or tries that started together, until they no longer count against a rate."""

    __tablename__ = "starts"

    # A task's name, or else the id of a group's allowance or of a shared limit's.
    task: Mapped[str] = mapped_column(Name, primary_key=True)
    started_at: Mapped[datetime] = mapped_column(primary_key=True)
    count: Mapped[int]
    counts_until: Mapped[datetime | None]
    # The claim and its executions, so that one which is handed back can be taken off the count.
    claim_token: Mapped[int | None] = mapped_column(sa.BigInteger)
    claimed: Mapped[list[UUID] | None] = mapped_column(ARRAY(sa.Uuid))

    __table_args__ = (
        Index("starts_expiry", "counts_until"),
        Index("starts_claimed", "claim_token", postgresql_where=is_set("claim_token")),
    )


class LimitStart(Base):
    """No longer used. It stays for the callers of release 0.2.0, which read it."""

    __tablename__ = "limit_starts"

    limit_id: Mapped[UUID] = mapped_column(primary_key=True)
    counts_until: Mapped[datetime] = mapped_column(primary_key=True)
    count: Mapped[int]
    workers_need_a_newer_release_of_durable: Mapped[bool]  # it keeps them from adding a row

    __table_args__ = (Index("limit_starts_expiry", "counts_until"),)
