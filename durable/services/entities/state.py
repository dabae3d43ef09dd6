"""Reading entities' state."""

import sqlalchemy as sa

from durable.sql.expressions import as_text
from durable.sql.tables import entities

_n = entities.c


def read_state(conn: sa.Connection, entity: str, entity_id: str) -> str | None:
    """As JSON text."""
    its = (_n.name == entity) & (_n.id == entity_id)
    return conn.execute(sa.select(as_text(_n.state)).where(its)).scalar()
