"""Leases, and the workers that live by them."""

from datetime import datetime, timedelta
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB
from sqlalchemy.orm import Mapped, mapped_column

from durable.models.base import Base, Name
from durable.models.settings import REVISION

LEASE_COUNTERS = 256


class LeaseRecord(Base):
    """A lease that is held, or has expired. Releasing one deletes its row."""

    __tablename__ = "leases"

    name: Mapped[str] = mapped_column(Name, primary_key=True)
    token: Mapped[int] = mapped_column(sa.BigInteger)
    holder: Mapped[UUID]
    ttl: Mapped[timedelta]
    expires_at: Mapped[datetime]
    revision: Mapped[str | None] = mapped_column(default=REVISION)  # 0.2.0 leaves it out
    # A migration has ended the lease, and its worker has until then to save the steps under way.
    honoured_until: Mapped[datetime | None]

    __table_args__ = (
        sa.CheckConstraint(
            "revision IS NOT NULL OR NOT starts_with(name, 'durable:worker:')",
            "workers_need_a_newer_release_of_durable",
        ),
    )


class LeaseCounter(Base):
    """The last token given to any name that hashes to `id`. A sequence would stay behind on one
    node of a Citus cluster, and a single row would have every name wait for the others."""

    __tablename__ = "lease_counters"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    last_token: Mapped[int] = mapped_column(sa.BigInteger)


class WorkerRecord(Base):
    """A worker. It is alive while the lease named `lease_name` is unexpired."""

    __tablename__ = "workers"

    id: Mapped[UUID] = mapped_column(primary_key=True)
    lease_name: Mapped[str] = mapped_column(Name)
    host: Mapped[str]
    pid: Mapped[int]
    queues: Mapped[list[str]] = mapped_column(ARRAY(sa.Text))
    tasks: Mapped[list[str]] = mapped_column(ARRAY(sa.Text))
    concurrency: Mapped[int]
    started_at: Mapped[datetime]
    # Where its threads are, while all of them are stuck.
    stuck_at: Mapped[list[str] | None] = mapped_column(ARRAY(sa.Text))
    task_queues: Mapped[dict[str, str] | None] = mapped_column(JSONB)  # as its code has them
    queues_given: Mapped[bool | None]  # False if it serves whichever queues its tasks declare
    async_tasks: Mapped[list[str] | None] = mapped_column(ARRAY(sa.Text))  # among its `tasks`
    async_concurrency: Mapped[int | None]


class LostWorker(Base):
    """A worker that did not stop cleanly. It is kept for a day, for operators to see."""

    __tablename__ = "lost_workers"

    id: Mapped[UUID] = mapped_column(primary_key=True)
    host: Mapped[str]
    pid: Mapped[int]
    queues: Mapped[list[str]] = mapped_column(ARRAY(sa.Text))
    tasks: Mapped[list[str]] = mapped_column(ARRAY(sa.Text))
    concurrency: Mapped[int]
    started_at: Mapped[datetime]
    seen_at: Mapped[datetime | None]
    lost_at: Mapped[datetime]
