"""As much of an execution as fits on a page: it may hold 100,000 steps, of 16 MiB each."""

from typing import NamedTuple

import sqlalchemy as sa

from durable.errors import ExecutionNotFound
from durable.sql.expressions import Column, Row, as_text
from durable.sql.tables import executions, queues, steps, tasks
from durable.sql.transaction import SessionLike, joined
from durable.values import names
from durable.values.names import ExecutionRef

LONGEST_VALUE = 30_000
STEPS_A_PAGE = 100
_VALUES = ("payload", "result")
_e, _s = executions.c, steps.c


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
        row = conn.execute(sa.select(*_clipped(executions)).where(_e.id == execution_id)).first()
    if row is None:
        raise ExecutionNotFound(execution_id)
    return row


def step_page(session: SessionLike, execution: ExecutionRef, before: int | None = None) -> StepPage:
    """Its last steps in order, or the last of those before a position."""
    wanted = [_s.execution_id == names.execution_id(execution)]
    if before is not None:
        wanted.append(_s.position < names.whole_number(before, "before", least=0))
    last = sa.select(steps).where(*wanted).order_by(_s.position.desc()).limit(STEPS_A_PAGE)
    page = last.subquery("page")
    total = sa.select(sa.func.count()).where(*wanted).scalar_subquery().label("total")
    with joined(session) as conn:
        rows = conn.execute(sa.select(*_clipped(page), total).order_by(page.c.position)).all()
    return StepPage(list(rows), rows[0].total - len(rows) if rows else 0)


def known_names(session: SessionLike) -> tuple[list[str], list[str]]:
    """The registered tasks, and the registered queues."""
    with joined(session) as conn:
        task_names, queue_names = (
            list(conn.scalars(sa.select(table.c.name).order_by(table.c.name)))
            for table in (tasks, queues)
        )
    return task_names, queue_names
