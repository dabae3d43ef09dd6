"""What an ending starts: compensations, dead letters, and whatever was to follow it."""

import json
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from durable.models import Role, StepStatus
from durable.services.executions.insert import insert_executions
from durable.services.executions.options import new_id
from durable.sql.expressions import (
    NOW,
    Row,
    among,
    as_text,
    batch,
    inline,
    lateral,
    looked_up,
    packed,
    packed_ids,
)
from durable.sql.tables import executions, steps
from durable.values.failures import Failure
from durable.values.seeds import derived

# What a compensation that is created as failed has in `origin["lacks"]`. The first is also the key
# in its step's `detail` for the repr of the result.
UNSTORABLE, IN_DOUBT = "unstorable", "in doubt"

_e = executions.c
_source = sa.select(
    *(_e.id, _e.priority, _e.group, _e.meta, _e.origin),
    *(_e.entity, _e.entity_id, _e.line_at, _e.generation),
    sa.func.coalesce(_e.key_seed, _e.id).label("seed"),
).where(among(_e.id))
_undoable = lateral(
    sa.select(steps).where(steps.c.execution_id == _e.id, steps.c.compensate.is_not(None))
)
_UNDOABLE_STEPS = (
    _source.add_columns(*(_undoable.c[name] for name in ("key", "compensate", "status", "detail")))
    .add_columns(sa.func.nullif(as_text(_undoable.c.result), inline("null")).label("payload"))
    .join_from(executions, _undoable, sa.true())
    .order_by(_e.id, _undoable.c.position.desc())
)
_FAILURES = _source.add_columns(
    _e.task, _e.retries, _e.error, _e.error_type, as_text(_e.payload).label("payload")
)
_turns = batch(id=sa.Uuid, after_id=sa.Uuid)
_is_free, _is_in_line = _turns.c.after_id.is_(None), _e.line_at.is_not(None)
_PUT_AFTER = (
    sa.update(executions)
    .where(looked_up(_e.id, _turns.c.id))
    .values(after_id=_turns.c.after_id, ready=_is_free & ~_is_in_line & (_e.run_at <= NOW))
    # A call joins its entity's line only once it follows nothing.
    .values(
        run_at=sa.case((_is_in_line, NOW), else_=_e.run_at), line_at=sa.case((_is_in_line, NOW))
    )
)


def _followup(
    source: Row, task: str, role: Role, origin: dict[str, Any], *which: str | int
) -> dict[str, Any]:
    """`which` tells it from the others that its source may start in this role."""
    inherited = {k: v for k, v in (source.origin or {}).items() if k in ("trace", "dead_letters")}
    return {
        "id": new_id(),
        "task": task,
        "payload": source.payload,
        "priority": source.priority,
        "group": source.group,
        "meta": source.meta,
        "key_seed": derived(
            source.seed, role.value, source.generation, *which, task, payload=source.payload
        ),
        "origin": inherited | origin,
        "parent_id": source.id,
        "role": role,
    }


def compensable_steps(conn: sa.Connection, ids: Collection[UUID]) -> list[Row]:
    """By execution `id`, last step first."""
    return list(conn.execute(_UNDOABLE_STEPS, packed_ids(ids))) if ids else []


def steps_in_doubt(conn: sa.Connection, ids: Collection[UUID]) -> list[Row]:
    """Those that someone must check by hand, even if their execution goes on or completes."""
    return [step for step in compensable_steps(conn, ids) if step.status != StepStatus.COMPLETED]


def start_compensations(
    conn: sa.Connection, undoable: Sequence[Row]
) -> tuple[dict[UUID, UUID], dict[UUID, Failure]]:
    """Chain each execution's compensations.

    Returns the end of each chain, and those that must fail at once as they have no payload.
    """
    rows: list[dict[str, Any]] = []
    last: dict[UUID, UUID] = {}
    hopeless: dict[UUID, Failure] = {}
    for source_id, its_steps in groupby(undoable, lambda step: step.id):
        for order, step in enumerate(its_steps):
            origin = {"compensates": step.key, "order": order, "generation": step.generation}
            redos = (step.detail or {}).get("redos", 0)
            # As checked, a payload that a deploy cannot read blocks it rather than failing it.
            row = _followup(step, step.compensate, Role.COMPENSATION, origin, redos, step.key)
            row |= {"checked": True, "entity": step.entity, "entity_id": step.entity_id}
            # In no line, it keeps its call's turn. A retry that ended in line had none to keep.
            row["in_line"] = True if step.line_at else None
            if step.status == StepStatus.COMPLETED:
                before = None if step.line_at else last.get(source_id)  # a line has its own order
                row |= {"after_id": before, "has_dependents": True}
                last[source_id] = row["id"]
            else:
                row["origin"]["lacks"], row["payload"], hopeless[row["id"]] = _lacking_result(step)
            rows.append(row)
    insert_executions(conn, rows)
    return last, hopeless


def _lacking_result(step: Row) -> tuple[str, str | None, Failure]:
    """Why a step has no result to undo it with, a payload for people to read, and the failure."""
    if shown := (step.detail or {}).get(UNSTORABLE):
        why = f"took effect, but its result could not be stored: undo it by hand. It was {shown}"
        return UNSTORABLE, json.dumps(shown), Failure(f'step "{step.key}" {why}')
    why = "may have taken effect, and its result could not be learnt: check, and undo it by hand"
    if step.payload:
        why += f". Its last try ended in {json.loads(step.payload)['error']}"
    return IN_DOUBT, None, Failure(f'step "{step.key}" {why}')


def send_dead_letters(conn: sa.Connection, targets: Mapping[UUID, str]) -> None:
    if not targets:
        return
    rows = []
    for failed in conn.execute(_FAILURES, packed_ids(targets)):
        # A copy, since retention may remove the source first.
        about = {name: getattr(failed, name) for name in ("id", "task", "error", "error_type")}
        target, behind = targets[failed.id], (failed.origin or {}).get("dead_letters", [])
        if target not in behind:  # it started this work itself, so another letter might never end
            origin = {"dead_letter": about, "dead_letters": [*behind, target]}
            rows.append(_followup(failed, target, Role.DEAD_LETTER, origin, failed.retries))
    insert_executions(conn, rows)


def pass_turn_on(
    conn: sa.Connection, successors: Mapping[UUID, UUID], blockers: Mapping[UUID, UUID | None]
) -> None:
    """`blockers` maps each ended execution to what its successors now wait for, if anything."""
    predecessors: dict[UUID, UUID | None] = {}
    for successor, predecessor in successors.items():
        if predecessor in blockers and successor not in blockers:
            after: UUID | None = predecessor
            while after is not None and after in blockers:
                after = blockers[after]
            predecessors[successor] = after
    put_after(conn, predecessors)


def put_after(conn: sa.Connection, predecessors: Mapping[UUID, UUID | None]) -> None:
    """Each of these locked executions may start only once its predecessor, if any, has ended."""
    if rows := [{"id": id_, "after_id": after} for id_, after in predecessors.items()]:
        conn.execute(_PUT_AFTER, packed(rows))
