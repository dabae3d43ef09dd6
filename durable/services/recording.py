"""Saving and loading steps."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB, insert

from durable.models import NOTES, StepKind, StepStatus
from durable.services.contention import Busy
from durable.services.fencing import VERDICTS, Verdict, claims, fenced, may_go_on
from durable.services.inserting import insert_executions
from durable.services.sql import (
    NOW,
    ZERO,
    Executor,
    Query,
    Timestamp,
    among,
    as_json,
    as_text,
    executions,
    inline,
    interval,
    looked_up,
    packed,
    packed_ids,
    parameter,
    steps,
)
from durable.services.subscribing import insert_subscriptions


class StoredStep(NamedTuple):
    position: int
    kind: StepKind
    status: StepStatus
    result: str  # JSON text
    deadline: datetime | None = None
    detail: dict[str, Any] | None = None
    binding: bool = True


class StepWrite(NamedTuple):
    """A step, and the rows that commit with it. With no `fields`, only a check of the claim.

    `fields` holds `key`, `position` and `kind`, and whichever other members of `_writes` apply.
    """

    id: UUID
    token: int
    fields: dict[str, Any] | None = None
    children: Sequence[dict[str, Any]] = ()
    subscriptions: Sequence[dict[str, Any]] = ()
    after: str | None = None  # the last step that the run has stored


class Saved(NamedTuple):
    verdict: Verdict
    now: datetime | None


_writes = claims(
    key=sa.Text,
    position=sa.Integer,
    kind=sa.Text,
    status=sa.Text,  # completed, if left out
    result=sa.Text,
    compensate=sa.Text,
    detail=JSONB,
    took=sa.Double,
    timeout=sa.Double,
    deadline=Timestamp,
    entangles=sa.Boolean,  # it adds an edge, so it must update the row, and a flag refuses it
    only_looks=sa.Boolean,
)


def _save() -> Query:
    counters = ("attempts", "losses", "reruns")
    members = fenced(_writes, *counters, "last_try", only_looks=_writes.c.only_looks.is_(True))
    m = members.c
    entangles = m.entangles.is_(True)
    status = sa.func.coalesce(m.status, inline(StepStatus.COMPLETED))
    is_mark = status == inline(StepStatus.STARTED)
    is_progress = ~is_mark & m.kind.not_in([*map(inline, NOTES)])
    # A step that was under way when a cancel came is still recorded.
    was_under_way = (m.verdict == inline(Verdict.STOPPED.value)) & ~entangles & ~is_mark
    accepted = m.locked & m.key.is_not(None) & (may_go_on(members) | was_under_way)
    values = {
        **{name: m[name] for name in ("key", "position", "kind", "compensate", "detail")},
        "execution_id": m.id,
        "status": status,
        "result": as_json(m.result),
        "started_at": NOW - interval(sa.func.coalesce(m.took, ZERO)),
        "ended_at": sa.case((~is_mark & (status != inline(StepStatus.WAITING)), NOW)),
        "deadline": sa.func.coalesce(m.deadline, NOW + interval(m.timeout)),
    }
    new = insert(steps).from_select(list(values), sa.select(*values.values()).where(accepted))
    outcome = ("status", "result", "compensate", "detail", "ended_at")
    saved = (
        new.on_conflict_do_update(
            index_elements=["execution_id", "key"],
            set_={name: new.excluded[name] for name in outcome},
            # Any other step was sent before, and the reply was lost.
            where=steps.c.status == inline(StepStatus.STARTED),
        )
        .returning(steps.c.execution_id)
        .cte("saved")
    )
    is_new = m.id.in_(sa.select(saved.c.execution_id)) & m.locked
    had_trouble = m.row_attempts + m.row_losses + m.row_reruns > ZERO
    progressed = (
        sa.update(executions)
        .where(
            looked_up(executions.c.id, m.id),
            entangles | (had_trouble & is_progress & ~m.row_last_try),
            is_new,
        )
        .values(dict.fromkeys(counters, ZERO) | {"entangled": executions.c.entangled | entangles})
        .values(backoff_key=sa.null())
        .cte("progressed")
    )
    return sa.select(m.n, m.verdict, entangles & is_new, NOW).add_cte(progressed)


_SAVE = _save()
_ONLY_LOOKS = {"only_looks": True}


def save_steps(conn: Executor, writes: Sequence[StepWrite]) -> list[Saved]:
    """A single statement, unless a write brings children or subscriptions."""
    members = [
        {"n": n, "id": write.id, "token": write.token, "after": write.after}
        | (_ONLY_LOOKS if write.fields is None else write.fields)
        for n, write in enumerate(writes)
    ]
    replies: list[Any] = [None] * len(writes)
    children: list[dict[str, Any]] = []
    subscriptions: list[dict[str, Any]] = []
    for n, verdict, adds_edges, now in conn.execute(_SAVE, packed(members)).all():
        replies[n] = Saved(VERDICTS[verdict], now)
        if adds_edges:
            children += writes[n].children
            subscriptions += writes[n].subscriptions
    if children:
        insert_executions(conn, children)
    if subscriptions:
        insert_subscriptions(conn, subscriptions)
    return replies


def hold(conn: sa.Connection, claim: StepWrite) -> Verdict:
    """Lock a claimed execution's row. Raises Busy."""
    [saved] = save_steps(conn, [StepWrite(claim.id, claim.token, {}, after=claim.after)])
    if saved.verdict == Verdict.BUSY:
        raise Busy(f"execution {claim.id}")
    return saved.verdict


_s = steps.c
STEP_COLUMNS = (
    *(_s.position, _s.kind, _s.status),
    sa.func.coalesce(as_text(_s.result), inline("null")).label("result"),
    *(_s.deadline, _s.detail, _s.binding),
)
_LOAD = sa.select(_s.execution_id, _s.key, *STEP_COLUMNS).where(among(_s.execution_id))
_LOAD_ONE = sa.select(*STEP_COLUMNS).where(
    _s.execution_id == parameter("id", sa.Uuid), _s.key == parameter("key")
)


def load_steps(conn: sa.Connection, ids: Collection[UUID]) -> dict[UUID, dict[str, StoredStep]]:
    """Call it after the claim's statement, whose own snapshot may predate the last run's steps."""
    loaded: dict[UUID, dict[str, StoredStep]] = defaultdict(dict)
    for execution_id, key, *step in conn.execute(_LOAD, packed_ids(ids)).all():
        loaded[execution_id][key] = StoredStep(*step)
    return loaded


def perform(
    conn: sa.Connection, write: StepWrite, action: Callable[[sa.Connection], dict[str, Any]]
) -> Verdict | StoredStep:
    """Do `action` and record its step together, once. It returns more `fields`. Raises Busy."""
    assert write.fields is not None
    if (verdict := hold(conn, write)) != Verdict.OK:
        return verdict
    this_step = {"p_id": write.id, "p_key": write.fields["key"]}
    if not (step := conn.execute(_LOAD_ONE, this_step).first()):
        # Recorded first, as the action may stop this very execution.
        save_steps(conn, [write])
        outcome = action(conn)
        conn.execute(_FILL_IN, this_step | {f"p_{name}": outcome.get(name) for name in _OUTCOME})
        step = conn.execute(_LOAD_ONE, this_step).one()
    return StoredStep(*step)


_OUTCOME = ("result", "detail", "status")
_FILL_IN = (
    sa.update(steps)
    .where(_s.execution_id == parameter("id", sa.Uuid), _s.key == parameter("key"))
    .values(result=as_json(parameter("result")), detail=parameter("detail", _s.detail.type))
    .values(status=sa.func.coalesce(parameter("status"), _s.status))
)
