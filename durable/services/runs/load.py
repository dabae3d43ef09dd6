"""Loading what a claim does not carry, within a budget: large payloads, state and steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from durable.models.execution import SNOOZED, is_paused
from durable.services.executions.turns import is_stale, state_of
from durable.services.runs.claim import DEFERRED, Claim, Shown, Turn
from durable.services.runs.lanes import element
from durable.services.steps.save import STEP_COLUMNS, StoredStep
from durable.sql.expressions import (
    ONE,
    ZERO,
    Column,
    Executor,
    Query,
    as_text,
    inline,
    lateral,
    packed_ids,
    parameter,
)
from durable.sql.tables import entities, executions, steps

BUDGET = 32 * 1024 * 1024  # bytes that one statement loads, plus the execution that passes that
_LARGE_RESULT = 64 * 1024  # bytes as stored
_STEP_OVERHEAD = 400  # bytes of memory for a step with no result

_e, _s = executions.c, steps.c


_STATE = sa.case((_e.entity.is_not(None), state_of(executions, entities.c.state)))
TURN_COLUMNS = (
    _e.entity,
    _e.entity_id,
    as_text(_STATE).label("state"),
    is_stale(executions).label("is_stale"),
)
_has_snoozed = _e.error_type.is_not_distinct_from(inline(SNOOZED))
_is_retried_uncounted = (_e.runs > ONE) & ~_e.resuming & (_e.attempts + _e.retries == ZERO)
_OWN = (
    as_text(_e.payload).label("payload"),
    _e.meta,
    *(_e.generation, _e.retries, _e.redos, _e.deadline),
    (_is_retried_uncounted & ~_has_snoozed).label("may_replace_children"),
    _has_snoozed.label("has_snoozed"),
    *TURN_COLUMNS,
    *(_e.stream_length, _e.stream_mark, _e.progress_mark),
    _e.progress.is_not(None).label("has_progress"),
)
_FIELDS = [column.name for column in _OWN if column.name in Claim._fields]


class Loaded(NamedTuple):
    claim: Claim  # now whole
    steps: dict[str, StoredStep]
    size: int


def _size(value: Column) -> Column:
    return sa.func.coalesce(sa.func.octet_length(as_text(value)), ZERO)


# Measuring a value unpacks it, so a large result is not even measured.
_is_large = sa.func.pg_column_size(_s.result) > inline(_LARGE_RESULT)
_result_size = sa.case((_is_large, ZERO), else_=_size(_s.result))


def _fitting() -> sa.CTE:
    """The first executions, each with the size so far. Those past the budget are never read."""
    ids = sa.cast(
        sa.select(sa.cast(parameter("ids"), ARRAY(sa.Uuid))).scalar_subquery(), ARRAY(sa.Uuid)
    )
    nothing = sa.cast(ZERO, sa.BigInteger).label("total")
    start = sa.select(ZERO.label("n"), sa.cast(sa.null(), sa.Uuid).label("id"), nothing)
    walk = start.cte("fitting", recursive=True)
    id_ = element(ids, walk.c.n + ONE)
    own = sa.select(_size(_e.payload) + _size(_e.meta) + _size(_STATE)).where(_e.id == id_)
    of_steps = sa.select(
        sa.func.least(sa.func.coalesce(sa.func.sum(_result_size), ZERO), inline(BUDGET))
        + sa.func.count() * inline(_STEP_OVERHEAD)
    ).where(_s.execution_id == id_)
    total = (
        walk.c.total
        + sa.func.coalesce(own.correlate(walk).scalar_subquery(), ZERO)
        + of_steps.correlate(walk).scalar_subquery()
    )
    return walk.union_all(
        sa.select(walk.c.n + ONE, id_, total).where(
            walk.c.n < sa.func.cardinality(ids), walk.c.total < parameter("budget", sa.BigInteger)
        )
    )


def _load() -> Query:
    fitting = _fitting()
    f = fitting.c
    is_ours = (_e.id == f.id) & (_e.claim_token == parameter("token", sa.BigInteger))
    row = lateral(sa.select(_e.id, *_OWN).where(is_ours, ~is_paused(_e)), "row")
    so_far = sa.func.sum(_result_size).over(order_by=_s.key, rows=(None, 0))
    result = sa.case(
        (_is_large | (so_far > inline(BUDGET)), inline(DEFERRED)),
        else_=sa.func.coalesce(as_text(_s.result), inline("null")),
    )
    ordinal = sa.func.row_number().over(order_by=_s.key, rows=(None, 0))
    stored = (_s.key, *(result.label("result") if c.name == "result" else c for c in STEP_COLUMNS))
    step = lateral(
        sa.select(ordinal.label("ordinal"), *stored).where(_s.execution_id == row.c.id), "step"
    )
    is_first = sa.func.coalesce(step.c.ordinal, ONE) == ONE
    return (
        sa.select(f.n, f.total, row.c.id.is_not(None), is_first)
        .add_columns(*(sa.case((is_first, column)) for column in list(row.c)[1:]))
        .add_columns(*list(step.c)[1:])
        .outerjoin_from(fitting, row, sa.true())
        .outerjoin(step, sa.true())
        .where(f.n > ZERO)
    )


_LOAD = _load()
_KEY = 4 + len(_OWN)  # the place in its rows where a step begins
_LOAD_RESULT = sa.select(sa.func.coalesce(as_text(_s.result), inline("null"))).where(
    _s.execution_id == parameter("id", sa.Uuid), _s.key == parameter("key")
)


def _whole(claim: Claim, values: Sequence[Any]) -> Claim:
    own = dict(zip(_FIELDS, values, strict=False))
    rest = values[len(own) :]
    turn, shown = Turn(*rest[: len(TURN_COLUMNS)]), Shown(*rest[len(TURN_COLUMNS) :])
    return claim._replace(**own, turn=turn if turn.entity else None, shown=shown)


def load_claims(
    conn: Executor, claims: Sequence[Claim], budget: int = BUDGET
) -> list[Loaded | None]:
    """The first of these claims, and as many more as fit. None is one that is lost or paused.

    Call it after the claim's statement, whose own snapshot may predate the last run's steps.
    """
    asked = packed_ids(each.id for each in claims) | {
        "p_token": claims[0].token,
        "p_budget": budget,
    }
    totals, whole = {0: 0}, {}
    stored: dict[int, dict[str, StoredStep]] = {}
    for row in conn.execute(_LOAD, asked).all():
        n, total, is_ours, is_first = row[:4]
        totals[n] = total
        if is_ours and is_first:
            whole[n] = _whole(claims[n - 1], row[4:_KEY])
        if (key := row[_KEY]) is not None:
            stored.setdefault(n, {})[key] = StoredStep._make(row[_KEY + 1 :])
    return [
        Loaded(whole[n], stored.get(n, {}), totals[n] - totals[n - 1]) if n in whole else None
        for n in range(1, len(totals))
    ]


def load_result(conn: sa.Connection, execution_id: UUID, key: str) -> str | None:
    """None if the step is no longer stored."""
    result: str | None = conn.scalar(_LOAD_RESULT, {"p_id": execution_id, "p_key": key})
    return result
