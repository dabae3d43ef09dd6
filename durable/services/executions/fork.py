"""Running a completed execution again from one of its steps, as a new execution."""

import json
from typing import NamedTuple, NoReturn
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from durable.errors import ExecutionNotFound, NotRetryable
from durable.models import Role, Status, StepKind, StepStatus
from durable.models.execution import KEPT
from durable.services.executions import objections, rewind
from durable.services.executions.chains import PASSED_KEY
from durable.services.executions.insert import insert_executions
from durable.services.executions.lock import lock_one
from durable.services.executions.maps import MAP_WAIT
from durable.services.executions.options import new_id
from durable.sql.contention import retry_while_busy
from durable.sql.expressions import (
    Row,
    among,
    among_names,
    as_text,
    inline,
    insert_from,
    outcome_of,
    packed_ids,
    parameter,
    unindexed,
)
from durable.sql.tables import executions, receipts, steps, subscriptions
from durable.sql.transaction import SessionLike, joined
from durable.values import names
from durable.values.names import ExecutionRef

_e, _s, _r = executions.c, steps.c, receipts.c
_original, _fork = parameter("original", sa.Uuid), parameter("fork", sa.Uuid)
_ITS_PLACE = ("map", "under_a_turn", "trace", PASSED_KEY)  # the keys of `origin` that a fork lacks
_INVOKED = sa.select(
    *(_e.task, _e.queue, _e.queue_given, _e.priority, _e.group, _e.meta, _e.payload_lenient),
    *(as_text(_e.payload).label("payload"), _e.payload_checked.label("checked")),
).where(_e.id == _original)
_EVENTS_SINCE = sa.select(_e.events_since).where(_e.id == _original)


def _copy_steps() -> sa.Insert:
    mark = sa.func.jsonb_build_object(inline(rewind.COPIED), sa.true())
    values = {column.name: column for column in _s} | {
        "execution_id": sa.cast(_fork, sa.Uuid),
        "compensate": sa.cast(sa.null(), sa.Text),  # undoing it is up to the original
        "detail": sa.func.coalesce(_s.detail, sa.cast(inline("{}"), JSONB)).concat(mark),
    }
    kept = (_s.execution_id == _original, ~among_names(_s.key, "redone"))
    return insert_from(steps, values, sa.select(*values.values()).where(*kept))


_COPY_STEPS = _copy_steps()
_COPY_RECEIPTS = insert_from(
    receipts,
    ["execution_id", "event_id", "key"],
    sa.select(sa.cast(_fork, sa.Uuid), _r.event_id, _r.key).where(_r.execution_id == _original),
)


def _keep_outcomes() -> sa.Insert:
    """Retention keeps a child only for its parent, which a fork is not."""
    values = {
        "execution_id": sa.cast(_fork, sa.Uuid),
        "key": inline(KEPT),
        "source_id": _e.id,
        **{name: _e[name] for name in ("task", "status", "ended_at")},
        "outcome": outcome_of(executions),
    }
    ended = sa.select(*values.values()).where(among(_e.id), unindexed(_e.ended_at.is_not(None)))
    return insert_from(subscriptions, values, ended)


_KEEP_OUTCOMES = _keep_outcomes()
_is_redone = among_names(_s.key, "redone")
_GAVE_HANDLES = sa.select(_s.key, _s.result).where(
    _s.execution_id == _original, ~_is_redone, _s.kind.in_([StepKind.INVOKE, StepKind.INVOKE_MANY])
)
_gathers = _s.kind.in_([StepKind.WAIT_FOR_ALL, StepKind.AS_COMPLETED])
_AWAITED = sa.select(
    _s.key,
    _s.detail["execution"].astext,
    _s.detail["unmet"],
    sa.case((_gathers & (_s.status == StepStatus.COMPLETED), as_text(_s.result))),
).where(_s.execution_id == _original, _is_redone, _s.kind != StepKind.INVOKE_AND_WAIT)


class _Plan(NamedTuple):
    redone: list[Row]
    replaced: list[UUID]  # the children and the other forks whose work it takes over
    inherited: list[UUID]  # the children of copied steps, which it may wait for


def fork(session: SessionLike, execution: ExecutionRef, from_step: str) -> UUID:
    """Start a copy of a completed execution, which runs `from_step` and all later steps again.

    Returns its id. Raises NotRetryable or ExecutionNotFound.
    """
    execution_id, key = names.execution_id(execution), names.name(from_step, "from_step")
    with joined(session) as conn:
        return retry_while_busy(conn, lambda: try_fork(conn, execution_id, key))


def forks_of(conn: sa.Connection, execution_id: UUID) -> list[UUID]:
    """Oldest first."""
    return sorted(conn.scalars(sa.select(_e.id).where(_e.forked_from == execution_id)))


def try_fork(conn: sa.Connection, execution_id: UUID, from_step: str) -> UUID:
    """Raises Busy. The original is locked only so that one fork is made at a time."""
    if (original := lock_one(conn, execution_id)) is None:
        raise ExecutionNotFound(execution_id)
    redone, replaced, inherited = _plan(conn, original, from_step)
    rewind.retire(conn, replaced)
    id_ = new_id()
    given = {"p_original": original.id, "p_fork": id_}
    origin = {k: v for k, v in (original.origin or {}).items() if k not in _ITS_PLACE}
    row = conn.execute(_INVOKED, given).one()._asdict() | {"id": id_, "origin": origin or None}
    insert_executions(conn, [row])
    conn.execute(
        sa.update(executions)
        .where(_e.id == id_)
        .values(forked_from=original.id, generation=original.generation, has_dependents=True)
        .values(events_since=conn.scalar(_EVENTS_SINCE, given))
    )
    conn.execute(_COPY_STEPS, given | {"p_redone": [step.key for step in redone]})
    conn.execute(_COPY_RECEIPTS, given)
    conn.execute(_KEEP_OUTCOMES, given | packed_ids(inherited))
    taken = ((step.detail or {}).get("event") for step in redone)
    rewind.give_back(conn, id_, [UUID(event) for event in taken if event])
    rewind.go_back_to(conn, id_, redone[0].position)
    rewind.renew_timeouts(conn, id_)
    return id_


def steps_to_redo(conn: sa.Connection, original: Row, from_step: str) -> list[Row]:
    """Those that a fork would not copy, in order. It writes nothing. Raises NotRetryable."""
    return _plan(conn, original, from_step).redone


def _plan(conn: sa.Connection, original: Row, from_step: str) -> _Plan:
    def refuse(why: str) -> NoReturn:
        raise NotRetryable(f"execution {original.id} cannot be forked: {why}")

    if original.status != Status.COMPLETED:
        instead = "Retry it instead" if original.ended_at else "Wait until it has ended"
        refuse(f"it is {original.status}, and only a completed one can be. {instead}")
    if original.role == Role.COMPENSATION:
        refuse("it is a compensation, and would undo its step twice. If it must, invoke its task")
    if original.entity:
        refuse("it is a call to an entity, whose state has moved on. Call the entity again")
    redone = [step for step, _ in rewind.steps_to_forget(conn, original, from_step)]
    if redone[0].kind == StepKind.WAIT_FOR_ALL and from_step.endswith(MAP_WAIT):
        its_map = from_step.removesuffix(MAP_WAIT)
        refuse(f"step {from_step!r} only gathers the children of a map. Fork from {its_map!r}")
    replaced: list[UUID] = []
    for step in reversed(redone):
        if step.compensate:
            refuse(
                f"step {step.key!r} has a compensation, and would take effect a second time "
                "without having been undone. Fork from a later step"
            )
        children = [lock_one(conn, each) for each in rewind.started_by(step)]
        if None in children and step.key != from_step:
            refuse(objections.removed_child(step.key))
        replaced += (old := objections.replaced(filter(None, children)))
        if why := objections.to_replacing(conn, old):
            refuse(f"step {step.key!r} would start its children anew, but {why}")
    if why := objections.to_replacing(conn, rivals := _other_forks(conn, original.id)):
        refuse(f"its work has been forked before, and {why}")

    given = {"p_original": original.id, "p_redone": [step.key for step in redone]}
    started_at = {id_: key for key, ids in conn.execute(_GAVE_HANDLES, given) for id_, _ in ids}
    stored = conn.scalars(sa.select(_e.id).where(among(_e.id)), packed_ids(map(UUID, started_at)))
    inherited = list(stored)
    removed = started_at.keys() - map(str, inherited)
    for key, one, unmet, many in conn.execute(_AWAITED, given).all() if removed else ():
        awaited = {one, *(unmet or ()), *(json.loads(many or "null") or ())}
        if gone := min(removed & awaited, default=None):
            refuse(
                f"step {key!r} would wait again for execution {gone}, which has been removed. "
                f"Fork from {started_at[gone]!r}, which starts another"
            )
    return _Plan(redone, replaced + rivals, inherited)


def _other_forks(conn: sa.Connection, execution_id: UUID) -> list[UUID]:
    """All that stem from the same execution, but for this one's own line. It locks them all."""
    line = [execution_id]
    while source := conn.scalar(sa.select(_e.forked_from).where(_e.id == line[-1])):
        line.append(source)
    family = line[-1:]
    for member in family:  # which grows
        lock_one(conn, member)
        family += forks_of(conn, member)
    return [each for each in family if each not in line]
