"""An execution that invokes its own successor, with the dedupe key that it holds itself."""

from uuid import UUID

import sqlalchemy as sa

from durable.errors import UsageError
from durable.models import Role
from durable.services.executions.options import Request
from durable.sql.expressions import Query, among, inline, lateral, packed_ids, parameter
from durable.sql.tables import executions

PASSED_KEY = "passed_key"  # in the `origin` of one that no longer holds its key for that reason
_e = executions.c


def _lineage() -> Query:
    columns = (_e.id, _e.parent_id, _e.role)
    line = sa.select(*columns).where(among(_e.id)).cte("line", recursive=True)
    is_linked = line.c.role == inline(Role.LINKED)
    parent = lateral(sa.select(*columns).where(_e.id == line.c.parent_id, is_linked))
    return sa.select(line.union_all(sa.select(parent).join_from(line, parent, sa.true())).c.id)


_LINEAGE = _lineage()
_mark = sa.func.jsonb_build_object(inline(PASSED_KEY), sa.true())
_NOTE_PASSING = (
    sa.update(executions)
    .where(_e.id == parameter("id", sa.Uuid))
    .values(origin=sa.func.coalesce(_e.origin.op("||")(_mark), _mark))
)


def is_next_turn(conn: sa.Connection, request: Request, holder: UUID) -> bool:
    """The key's holder is the invoker or, for a later time, what that is a linked child of."""
    if holder in request.invokers:
        return request.is_for_later or request.supersede or "entity" in request.row
    if not (request.invokers and request.is_for_later):
        return False
    return holder in conn.scalars(_LINEAGE, packed_ids(request.invokers)).all()


def note_passing(conn: sa.Connection, holder: UUID) -> None:
    conn.execute(_NOTE_PASSING, {"p_id": holder})


def refuse_a_dead_end(conn: sa.Connection, request: Request, holder: UUID) -> None:
    """Being given itself as its successor would end the chain, and nobody would know."""
    if is_next_turn(conn, request, holder):
        raise UsageError(
            f'execution {holder} holds the dedupe_key "{request.row.get("dedupe_key", "")}" '
            f'itself, so invoking "{request.row["task"]}" with it starts nothing: add '
            "supersede=True to pass the key on, or give each successor a key of its own"
        )
