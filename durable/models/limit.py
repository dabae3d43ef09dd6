"""Limits that steps share: who holds a permit, who waits for one, and what has started lately."""

from datetime import datetime, timedelta
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy import Index
from sqlalchemy.orm import Mapped, mapped_column

from durable.models.base import Base, Name
from durable.models.execution import Execution, is_set


class LimitRecord(Base):
    """One allowance of a limit, as it was last declared. It is stored only while steps wait."""

    __tablename__ = "limits"

    id: Mapped[UUID] = mapped_column(primary_key=True)  # a hash of the next two
    name: Mapped[str] = mapped_column(Name)
    key: Mapped[str | None] = mapped_column(Name)
    concurrency: Mapped[int | None]
    rate_count: Mapped[int | None]
    rate_period: Mapped[timedelta | None]
    check_at: Mapped[datetime]  # when there may be room, though no step has said so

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
    offered_at: Mapped[datetime | None]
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
        Index("permits_held", "limit_id", postgresql_where=is_set("claim_token")),
    )


class LimitStart(Base):
    """Tries that have started, until they no longer count against a rate."""

    __tablename__ = "limit_starts"

    limit_id: Mapped[UUID] = mapped_column(primary_key=True)
    counts_until: Mapped[datetime] = mapped_column(primary_key=True)
    count: Mapped[int]

    __table_args__ = (Index("limit_starts_expiry", "counts_until"),)
