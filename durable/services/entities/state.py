"""Reading entities' state, and counting their timers."""

import sqlalchemy as sa

from durable.sql.expressions import as_text, count_of
from durable.sql.tables import entities, schedules

_n = entities.c


def read_state(conn: sa.Connection, entity: str, entity_id: str) -> str | None:
    """As JSON text."""
    its = (_n.name == entity) & (_n.id == entity_id)
    return conn.execute(sa.select(as_text(_n.state)).where(its)).scalar()


def count_timers(conn: sa.Connection, entity: str, entity_id: str) -> int:
    its = (schedules.c.entity == entity) & (schedules.c.entity_id == entity_id)
    return int(conn.execute(count_of(sa.select(schedules.c.name).where(its))).scalar_one())
