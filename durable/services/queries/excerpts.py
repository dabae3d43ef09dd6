"""As much of an execution as fits on a page: it may hold 100,000 steps, of 16 MiB each."""

from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.errors import ExecutionNotFound
from durable.models import NOTES, STARTS_CHILDREN
from durable.sql.expressions import Column, Row, as_text
from durable.sql.tables import executions, queues, steps, stream_items, tasks
from durable.sql.transaction import SessionLike, joined
from durable.values import arguments, names
from durable.values.names import ExecutionRef

LONGEST_VALUE = 30_000
STEPS_A_PAGE = 100
LAST_ITEMS = 20
_VALUES = ("payload", "result", "permanent_error", "progress", "value")
_e, _s = executions.c, steps.c
# By its text, since PostgreSQL's JSON operators refuse a value that holds a NUL.
_HAS_ARGUMENTS = as_text(_e.payload).regexp_match(arguments.MARKED)


class StepPage(NamedTuple):
    steps: list[Row]
    earlier: int  # how many steps come before these


def _clipped(table: sa.FromClause) -> list[Column]:
    """Its columns, with values as their stored text: one character too long if they were cut."""
    return [
        sa.func.left(as_text(column), LONGEST_VALUE + 1).label(column.name)
        if column.name in _VALUES
        else column
        for column in table.c
    ]


def execution_excerpt(session: SessionLike, execution: ExecutionRef) -> Row:
    execution_id = names.execution_id(execution)
    with joined(session) as conn:
        its = sa.select(*_clipped(executions), _HAS_ARGUMENTS.label("has_arguments"))
        row = conn.execute(its.where(_e.id == execution_id)).first()
    if row is None:
        raise ExecutionNotFound(execution_id)
    return row


def step_page(
    conn: sa.Connection, execution_id: UUID, before: int | None, limit: int = STEPS_A_PAGE
) -> StepPage:
    """Its last steps in order, or the last of those before a position."""
    wanted = [_s.execution_id == execution_id]
    if before is not None:
        wanted.append(_s.position < names.whole_number(before, "before", least=0))
    # By position, so that a note is never parted from the step whose position it shares.
    last = (
        sa.select(_s.position).where(*wanted).order_by(_s.position.desc()).limit(limit).subquery()
    )
    is_on_page = _s.position >= sa.select(sa.func.min(last.c.position)).scalar_subquery()
    total = sa.select(sa.func.count()).where(*wanted).correlate(None).scalar_subquery()
    started = sa.case((_s.kind.in_(STARTS_CHILDREN), sa.func.json_array_length(_s.result)))
    page = sa.select(*_clipped(steps), total.label("total"), started.label("started"))
    in_order = (_s.position, _s.kind.in_(NOTES), _s.started_at)
    rows = conn.execute(page.where(*wanted, is_on_page).order_by(*in_order)).all()
    return StepPage(list(rows), rows[0].total - len(rows) if rows else 0)


def last_items(conn: sa.Connection, execution_id: UUID, limit: int = LAST_ITEMS) -> list[Row]:
    """The end of its stream, in order. Abandoned tries are not in it."""
    i = stream_items.c
    its = sa.select(*_clipped(stream_items)).where(
        i.execution_id == execution_id, i.value.is_not(None)
    )
    return list(reversed(conn.execute(its.order_by(i.number.desc()).limit(limit)).all()))


def progress_of(conn: sa.Connection, execution_id: UUID) -> Any:
    return conn.scalar(sa.select(_e.progress).where(_e.id == execution_id))


def known_names(session: SessionLike) -> tuple[list[str], list[str]]:
    """The registered tasks, and the registered queues."""
    with joined(session) as conn:
        task_names, queue_names = (
            list(conn.scalars(sa.select(table.c.name).order_by(table.c.name)))
            for table in (tasks, queues)
        )
    return task_names, queue_names
