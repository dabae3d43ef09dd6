"""The one row of settings that every process shares."""

from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from durable.models.base import Base

REVISION = "0016"  # the schema that this release needs
VERSION_TABLE = "durable_version"


class Settings(Base):
    __tablename__ = "settings"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    clock_offset: Mapped[timedelta]  # zero, except in tests
    # Workers of a release built for an older revision stop. Callers go by `oldest_caller`, in the
    # version table, except those of 0.2.0: they read this when they start.
    oldest_supported: Mapped[str]

    __table_args__ = (sa.CheckConstraint(sa.column("id") == 1, "only_one_row"),)
