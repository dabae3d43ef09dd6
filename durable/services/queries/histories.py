"""Reading what executions have stored, to replay it away from a worker. Nothing here writes."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models import OPEN
from durable.services.executions.senders import SENDER, Sender
from durable.services.executions.turns import state_of
from durable.services.queries.executions import conditions
from durable.services.runs.claim import Claim, Turn
from durable.services.runs.load import TURN_COLUMNS
from durable.services.steps.save import STEP_COLUMNS, StoredStep
from durable.sql.expressions import Query, among, as_text, packed_ids
from durable.sql.tables import entities, executions, steps

_END_OF_TIME = datetime.max.replace(tzinfo=UTC)
_PAGE_BYTES = 8 * 1024 * 1024
_e, _s = executions.c, steps.c


class Recording(NamedTuple):
    """All that a replay needs of one execution."""

    id: UUID
    task: str
    payload: str | None
    payload_checked: bool
    meta: dict[str, Any] | None
    origin: dict[str, Any] | None
    attempts: int
    backoff_key: str | None
    steps: dict[str, StoredStep]
    compensations: set[str]  # the tasks that its steps name
    generation: int = 1
    turn: Turn | None = None
    sender: Sender = "stored"
    payload_lenient: bool | None = True

    def as_claim(self) -> Claim:
        """One that no worker holds, made when every sleep is over."""
        unclaimed = {"token": 0, "runs": 1, "losses": 0, "reruns": 0}
        times = {"due_at": _END_OF_TIME, "now": _END_OF_TIME}
        fields: dict[str, Any] = (
            self._asdict() | unclaimed | times | {"last_try": False, "blocked_reason": None}
        )
        return Claim(**{name: fields[name] for name in Claim._fields if name in fields})


def _open(tasks: Collection[str]) -> Query:
    of_tasks = [_e.task.in_(list(tasks))] if tasks else []
    return sa.select(_e.id).where(*conditions({"status": OPEN}), *of_tasks)


def count_open(conn: sa.Connection, tasks: Collection[str]) -> int:
    return conn.execute(
        sa.select(sa.func.count()).select_from(_open(tasks).subquery())
    ).scalar_one()


def next_open(conn: sa.Connection, tasks: Collection[str], after: UUID, limit: int) -> list[UUID]:
    return list(conn.scalars(_open(tasks).where(_e.id > after).order_by(_e.id).limit(limit)))


def sample_open(conn: sa.Connection, tasks: Collection[str], size: int) -> list[UUID]:
    return sorted(conn.scalars(_open(tasks).order_by(sa.func.random()).limit(size)))


_its_results = sa.select(sa.func.sum(sa.func.pg_column_size(_s.result))).where(
    _s.execution_id == _e.id
)
_SIZES = sa.select(
    _e.id,
    sa.func.pg_column_size(_e.payload),
    state_of(executions, sa.func.pg_column_size(entities.c.state)),
    _its_results.scalar_subquery(),
)
_EXECUTIONS = sa.select(
    *(as_text(_e[name]) if name == "payload" else _e[name] for name in Recording._fields[:-6]),
    SENDER,
    _e.generation,
    _e.payload_lenient,
    *TURN_COLUMNS,
)
_STEPS = sa.select(_s.execution_id, _s.key, *STEP_COLUMNS)


def in_pages(conn: sa.Connection, ids: Sequence[UUID]) -> list[list[UUID]]:
    """These ids, in groups that are small enough to load at once."""
    pages: list[list[UUID]] = []
    room = 0
    for execution_id, *sizes in conn.execute(_SIZES.where(among(_e.id)), packed_ids(ids)):
        if room <= 0:
            pages.append([])
            room = _PAGE_BYTES
        pages[-1].append(execution_id)
        room -= sum(filter(None, sizes))
    return pages


def _recording(*row: Any) -> Recording:
    *own, sender, generation, is_lenient = row[: -len(TURN_COLUMNS)]
    turn = Turn(*row[-len(TURN_COLUMNS) :])
    rest = generation, turn if turn.entity else None, sender, is_lenient
    return Recording._make((*own, {}, set(), *rest))


def recordings(conn: sa.Connection, ids: Sequence[UUID]) -> list[Recording]:
    """Call it in a `Pool.snapshot()`, as workers go on meanwhile."""
    rows = conn.execute(_EXECUTIONS.where(among(_e.id)).order_by(_e.id), packed_ids(ids))
    found = {row.id: _recording(*row) for row in rows}
    stored = conn.execute(_STEPS.where(among(_s.execution_id)), packed_ids(ids)).all()
    for execution_id, key, *columns in stored:
        step = found[execution_id].steps[key] = StoredStep(*columns)
        if step.compensate:
            found[execution_id].compensations.add(step.compensate)
    return list(found.values())
