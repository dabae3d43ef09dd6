"""Refusing a call to a task that its entity lacks, which would hold up the entity's line."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from durable.errors import InvalidValue
from durable.services.executions.options import Request
from durable.sql.expressions import inline, parameter
from durable.sql.tables import tasks

_entity = parameter("entity")
# In the order of bytes, "/" follows ".".
_ITS_TASKS = sa.select(tasks.c.name).where(
    tasks.c.name > _entity + inline("."), tasks.c.name < _entity + inline("/")
)


def called_by_name(wanted: Sequence[Request]) -> str | None:
    """For the requests of one invocation: the entity's task, unless the caller has its code."""
    row = wanted[0].row if wanted else {}
    return row["task"] if "entity" in row and "checked" not in row else None


def require_task(conn: sa.Connection, task: str, ours: Collection[str] = ()) -> bool:
    """Returns whether a worker has registered it. If not, and its entity is known to workers or
    has tasks among the caller's own, raises InvalidValue."""
    entity = task.partition(".")[0]
    known = set(conn.scalars(_ITS_TASKS, {"p_entity": entity}))
    known.update(name for name in ours if name.startswith(f"{entity}."))
    if known and task not in known:
        raise InvalidValue(
            f'entity "{entity}" has no task "{task}": use one of {", ".join(sorted(known))}, '
            "or start a worker that declares it"
        )
    return bool(known)
