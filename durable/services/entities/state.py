"""Reading entities' state."""

from collections.abc import Sequence

import sqlalchemy as sa

from durable.sql.expressions import Row, as_text, inline
from durable.sql.tables import entities

_PAGE, _PAGE_BYTES = 1000, 8 * 1024 * 1024
_n = entities.c


def read_state(conn: sa.Connection, entity: str, entity_id: str) -> str | None:
    """As JSON text."""
    its = (_n.name == entity) & (_n.id == entity_id)
    return conn.execute(sa.select(as_text(_n.state)).where(its)).scalar()


def states_after(conn: sa.Connection, entity: str, entity_id: str) -> Sequence[Row]:
    """The next few in order, each with its `id`, `version` and `state` as text."""
    size = sa.func.pg_column_size(_n.state)
    before = sa.func.sum(size).over(order_by=_n.id, rows=(None, 0)) - size
    page = sa.select(entities, before.label("before")).where(_n.name == entity, _n.id > entity_id)
    p = page.order_by(_n.id).limit(_PAGE).subquery().c
    fitting = sa.select(p.id, p.version, as_text(p.state).label("state"))
    return conn.execute(fitting.where(p.before < inline(_PAGE_BYTES)).order_by(p.id)).all()
