"""An entity's state, and the note that its turn may be free."""

from datetime import datetime
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from durable.models.base import Base, Name, Value


class Entity(Base):
    """The state under one id. The row appears when the first call to that id completes."""

    __tablename__ = "entities"

    name: Mapped[str] = mapped_column(Name, primary_key=True)
    id: Mapped[str] = mapped_column(Name, primary_key=True)
    state: Mapped[Any] = mapped_column(Value, nullable=False)
    version: Mapped[UUID]  # the id of the call that last changed it
    updated_at: Mapped[datetime]

    def __repr__(self) -> str:
        return f"<Entity {self.name!r} {self.id!r}>"


class OpenTurn(Base):
    """Asks a worker to look at an entity's line. An ending inserts one, and so locks no line."""

    __tablename__ = "open_turns"

    # It comes from `durable.sql.ids`. Only release 0.2.0 draws on the sequence.
    id: Mapped[int] = mapped_column(sa.BigInteger, sa.Identity(), primary_key=True)
    entity: Mapped[str] = mapped_column(Name)
    entity_id: Mapped[str] = mapped_column(Name)
