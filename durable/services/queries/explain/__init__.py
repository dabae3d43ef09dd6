"""Saying why an execution is where it is."""

from collections.abc import Iterator
from uuid import UUID

import sqlalchemy as sa

from durable.errors import ExecutionNotFound
from durable.models.execution import is_paused
from durable.services.queries.executions import IS_BLOCKED, any_is_blocked
from durable.services.queries.explain import chains, timers
from durable.services.queries.explain.asides import asides
from durable.services.queries.explain.clauses import Narrator
from durable.services.queries.explain.wording import quoted
from durable.sql.expressions import Row, among, packed_ids
from durable.sql.tables import executions
from durable.sql.transaction import SessionLike, joined
from durable.values import names
from durable.values.display import counted, inert, stamp
from durable.values.names import ExecutionRef

_FIRST, _LAST = 3, 2  # how many are named at each end of a long chain


def explain(session: SessionLike, execution: ExecutionRef) -> str:
    """Why it is where it is. A chain of waits is followed to its root, with a line for each."""
    execution_id = names.execution_id(execution)
    with joined(session) as conn:
        narrator = Narrator(conn)
        if (row := narrator.read(execution_id)) is None:
            raise ExecutionNotFound(execution_id)
        lines = [*_lines(conn, narrator, row), *timers.about_its_timer(conn, execution_id)]
        lines += asides(conn, row, narrator.now)
        return "\n".join(map(inert, lines))


def _lines(conn: sa.Connection, narrator: Narrator, row: Row) -> Iterator[str]:
    chain = chains.follow(conn, row.id)
    ids, index = chain.ids, 0
    is_pressed = row.fails_at and not row.ended_at and not row.stop_status
    deadline = f"; its deadline is {stamp(row.fails_at, narrator.now)}" if is_pressed else ""
    while True:
        following = narrator.read(ids[index + 1]) if index + 1 < len(ids) else None
        clause = narrator.describe(row, following)
        line = f"{quoted(row.task)} {clause.text}{deadline * (index == 0)}"
        closes = clause.leads_on and chain.circle and index + 2 == len(ids)
        if closes:
            line += f", so they are waiting on each other {_way_out(narrator, chain)}"
        yield f"{line}."
        if clause.aside:
            yield f"{clause.aside}."
        # Things move on while we read, so the chain may end sooner than it did.
        if following is None or not clause.leads_on or closes:
            return
        row, index = following, index + 1
        resume_at = len(ids) - _LAST
        if index == _FIRST < resume_at - 1 and (later := narrator.read(ids[resume_at])):
            through = f"through {counted(resume_at - index - 1, 'more execution')}"
            yield f"{quoted(row.task)} is waiting, {through}, for {quoted(later.task)} {later.id}."
            row, index = later, resume_at


def _way_out(narrator: Narrator, chain: chains.Chain) -> str:
    if deadlines := [link.deadline for link in chain.circle if link.deadline]:
        return f"until a timeout at {stamp(min(deadlines), narrator.now)}"
    if any(link.is_race for link in chain.circle):
        return "until another branch of a race wins, or one of them is cancelled"
    return "until one of them is cancelled"


def why_blocked(conn: sa.Connection, execution_id: UUID) -> str | None:
    """The explanation of a blocked or paused execution: this one, or one that it waits for."""
    if not any_is_blocked(conn):
        return None
    awaited = packed_ids(chains.reachable(conn, execution_id))
    is_held = IS_BLOCKED | is_paused(executions.c)
    first = sa.select(executions.c.id).where(among(executions.c.id), is_held).limit(1)
    blocked = conn.scalar(first, awaited)
    return f"{blocked} {explain(conn, blocked)}" if blocked else None
