"""What an execution shows while it runs: its stream, and its steps' progress."""

from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from durable.models.base import Base, Name, Value
from durable.models.execution import execution_key, is_set


class StreamEntry(Base):
    """A published value or, if it `replaces` some, the mark of a step's abandoned try."""

    __tablename__ = "stream_items"

    execution_id: Mapped[UUID] = execution_key()
    number: Mapped[int] = mapped_column(sa.BigInteger, primary_key=True, autoincrement=False)
    generation: Mapped[int]
    step_key: Mapped[str | None] = mapped_column(Name)
    value: Mapped[Any] = mapped_column(Value, nullable=True)
    replaces: Mapped[int | None] = mapped_column(sa.BigInteger)  # the first number that was removed

    __table_args__ = (
        sa.Index(
            "stream_items_by_step",
            *("execution_id", "generation", "step_key"),
            postgresql_where=is_set("step_key"),
        ),
    )


class StepProgress(Base):
    """The last progress that a step stored, for its next try."""

    __tablename__ = "step_progress"

    execution_id: Mapped[UUID] = execution_key()
    step_key: Mapped[str] = mapped_column(Name, primary_key=True)
    value: Mapped[Any] = mapped_column(Value, nullable=False)
    published: Mapped[int | None]  # how many stream items that try had published by then
