"""Reading what executions have stored, to replay it away from a worker. Nothing here writes."""

from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models import OPEN, UNSUCCESSFUL
from durable.models.execution import is_dismissed, is_replaced
from durable.services.executions.senders import SENDER, Sender
from durable.services.executions.turns import state_of
from durable.services.queries.executions import conditions
from durable.services.runs.claim import Claim, Turn
from durable.services.runs.load import TURN_COLUMNS
from durable.services.scans import PAGE, PAGE_BYTES, Begin, in_batches
from durable.services.steps.save import STEP_COLUMNS, StoredStep
from durable.sql.expressions import FIRST_ID, Query, among, as_text, packed_ids
from durable.sql.tables import entities, executions, steps

_END_OF_TIME = datetime.max.replace(tzinfo=UTC)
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


def open_ids(tasks: Collection[str]) -> Query:
    of_tasks = [_e.task.in_(list(tasks))] if tasks else []
    return sa.select(_e.id).where(*conditions({"status": OPEN}), *of_tasks)


def retryable_ids(tasks: Collection[str]) -> Query:
    """Those that have failed or were cancelled, less most of those that no retry would reopen."""
    undoing = executions.alias("undoing").c
    is_unstarted = sa.exists().where(
        undoing.parent_id == _s.execution_id,
        undoing.origin["compensates"].astext == _s.key,
        undoing.runs == 0,
        ~is_dismissed(undoing),
    )
    is_undone = sa.exists().where(
        _s.execution_id == _e.id, _s.compensate.is_not(None), ~is_unstarted
    )
    return sa.select(_e.id).where(
        *conditions({"status": UNSUCCESSFUL, "dismissed": False}),
        _e.task.in_(list(tasks)),
        ~is_replaced(_e),
        ~is_undone,
    )


def count(conn: sa.Connection, ids: Query) -> int:
    return conn.execute(sa.select(sa.func.count()).select_from(ids.subquery())).scalar_one()


def in_pages(begin: Begin, ids: Query, sample: int | None = None) -> Iterator[list[UUID]]:
    """In groups that are small enough to load at once. Each read is a transaction of its own, so
    that no old snapshot slows the workers."""
    if sample:
        with begin() as conn:
            picked = sorted(conn.scalars(ids.order_by(sa.func.random()).limit(sample)))
        for page in in_batches(picked):
            yield from _by_size(begin, page)
        return
    page = [FIRST_ID]
    while page:
        with begin() as conn:
            page = list(conn.scalars(ids.where(_e.id > page[-1]).order_by(_e.id).limit(PAGE)))
        yield from _by_size(begin, page)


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


def _by_size(begin: Begin, ids: Sequence[UUID]) -> list[list[UUID]]:
    with begin() as conn:
        rows = conn.execute(_SIZES.where(among(_e.id)), packed_ids(ids)).all()
    pages: list[list[UUID]] = []
    room = 0
    for execution_id, *sizes in rows:
        if room <= 0:
            pages.append([])
            room = PAGE_BYTES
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
