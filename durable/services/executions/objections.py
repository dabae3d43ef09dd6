"""Why a retry would do something twice, or go on without something that has been undone."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models import (
    NOTES,
    OPEN,
    STARTS_CHILDREN,
    UNSUCCESSFUL,
    Cause,
    Role,
    Status,
    StepKind,
    StepStatus,
)
from durable.models.execution import KEPT, is_owed, key_scope, was_dismissed
from durable.services.executions.chains import PASSED_KEY
from durable.services.executions.followups import UNSTORABLE
from durable.services.executions.lock import lock_one
from durable.services.executions.turns import is_stale
from durable.sql.expressions import ONE, Query, Row, among, found, inline, lateral, packed_ids
from durable.sql.tables import executions, steps, subscriptions

REMOVED = "{} has been removed, and any of its effects would be repeated"
_MOST_NAMED = 10  # steps
_ACTS = (StepKind.STEP, StepKind.EMIT, StepKind.CANCEL, *STARTS_CHILDREN)
_e, _s, _w = executions.c, steps.c, subscriptions.c
_took_effect_unstored = _s.detail[UNSTORABLE].astext.is_not(None)


class Objection(NamedTuple):
    why: str
    # Set if only a fresh start can do the work: the steps that this would do a second time.
    repeats: list[str] | None = None

    def advising(self, fresh_start: str = "Invoke it afresh") -> str:
        """How to start afresh depends on whether a parent needs the execution."""
        if self.repeats is None:
            return self.why
        return f"{self.why}. {fresh_start}{_repeating(self.repeats)}"


def _repeating(keys: Sequence[str]) -> str:
    named = ", ".join(map(repr, keys[:_MOST_NAMED])) + " and others" * (len(keys) > _MOST_NAMED)
    return f". That repeats the effects of {named}" if keys else ""


def to_reopening(
    conn: sa.Connection, row: Row, from_step: str | None = None, force: bool = False
) -> Objection | None:
    """What speaks against running this locked execution again."""
    if why := _to_its_standing(conn, row):
        return Objection(why)
    objection = _to_its_effects(conn, row, from_step)
    return objection if objection or force else _to_its_state(conn, row, from_step)


def _to_its_standing(conn: sa.Connection, row: Row) -> str | None:
    if row.status not in UNSUCCESSFUL:
        why = f"it is {row.status}, and only a failed, cancelled or blocked one can be"
        if row.status == Status.COMPLETED:
            return f"{why}. To run some of its steps again, fork it"
        return f"{why}, or one that is backing off"
    if was_dismissed(row):
        return "it has been dismissed, so it counts as having run. If it has not, invoke it afresh"
    if holder := _holder_of_its_key(conn, row):
        return f"it was superseded by execution {holder}, which holds its key. Retry that one"
    if row.stop_cause == Cause.REPLACED and "timer" in (row.origin or {}):
        return "it was dropped with its timer. To run it after all, invoke its task"
    if row.stop_cause in (Cause.SUPERSEDE, Cause.REPLACED):
        return "it was superseded, and another execution has taken over its work"
    if "lacks" in (row.origin or {}):
        return "the result of the step that it compensates is not known. Undo that step by hand"
    if row.after_id and conn.scalar(sa.select(_e.ended_at.is_(None)).where(_e.id == row.after_id)):
        return f"it must follow execution {row.after_id}. Retry it once that has ended"
    return None


def _lasting_effects(conn: sa.Connection, row: Row) -> list[str]:
    """The first of its steps that have done something which no compensation undoes."""
    has_acted = _s.kind.in_(_ACTS) & (_s.status == StepStatus.COMPLETED) & _s.compensate.is_(None)
    has_acted |= _s.kind == StepKind.INVOKE_AND_WAIT  # even a child that failed may have
    its = sa.select(_s.key).where(_s.execution_id == row.id, has_acted)
    return list(conn.scalars(its.order_by(_s.position).limit(_MOST_NAMED + 1)))


def _to_its_state(conn: sa.Connection, row: Row, from_step: str | None) -> Objection | None:
    if not (row.state_seen and conn.scalar(sa.select(is_stale(executions)).where(_e.id == row.id))):
        return None
    its = sa.select(_s.key, _s.kind, _s.status, _s.compensate).order_by(_s.position).limit(2)
    earliest = conn.execute(its.where(_s.execution_id == row.id, _s.kind.not_in(NOTES))).all()
    if not earliest:
        return None
    first, *others = earliest
    why = (
        f'the state of {row.entity} "{row.entity_id}" has changed since its steps were stored. '
        "To keep them and start from the present state, use retry(force=True), or --force"
    )
    if first.compensate:  # so no retry may forget it
        return Objection(why)
    ended_it = (first.key, first.kind, first.status) == (row.step_key, "step", StepStatus.FAILED)
    if first.key == from_step or (ended_it and not others):
        return None  # it keeps no step
    repeats = _repeating(_lasting_effects(conn, row))
    return Objection(f"{why}. To forget them all instead, pass from_step={first.key!r}{repeats}")


def _holder_of_its_key(conn: sa.Connection, row: Row) -> UUID | None:
    if row.dedupe_key is None or row.holds_key or PASSED_KEY in (row.origin or ()):
        return None
    same_key = (_e.dedupe_key == row.dedupe_key) & (_e.task == row.task)
    same_key &= key_scope(_e.entity_id) == (row.entity_id or "")
    holder: UUID | None = conn.scalar(sa.select(_e.id).where(same_key, _e.holds_key))
    return holder


def _to_its_effects(conn: sa.Connection, row: Row, from_step: str | None) -> Objection | None:
    its = _s.execution_id == row.id
    first_redone = sa.select(_s.position).where(its, _s.key == from_step).correlate(None)
    effects = conn.execute(
        sa.select(_s.key, _s.status, _s.compensate, _took_effect_unstored.label("is_unstored"))
        .add_columns((_s.position >= first_redone.scalar_subquery()).label("is_redone"))
        .where(its, _s.compensate.is_not(None) | _took_effect_unstored)
        .order_by(_s.position)
    ).all()
    latest = {each.origin["compensates"]: each for each in compensations(conn, row)}
    for step in effects:
        if step.compensate and (why := _why_undone(step, latest.get(step.key))):
            if stands := to_replacing(conn, [row.id]):
                return Objection(f"{why}. Do not invoke it afresh either, as {stands}")
            return Objection(why, _lasting_effects(conn, row))
    for step in effects:
        if step.is_unstored and step.key != from_step:
            return Objection(
                f"step {step.key!r} took effect, though its result could not be stored. "
                f"To call it a second time, pass from_step={step.key!r}"
            )
    for step in reversed(effects):
        if step.is_redone and step.status == StepStatus.COMPLETED:
            return Objection(
                f"step {step.key!r} would take effect a second time without having been undone. "
                "Retry from a later step, or else let its compensation run before you go on",
                _lasting_effects(conn, row),
            )
    return None


def _why_undone(step: Row, compensation: Row | None) -> str | None:
    """Trying it again under the same key would be given the charge that has been refunded."""
    if compensation and was_dismissed(compensation):
        return f"the compensation of step {step.key!r} was dismissed, so that step counts as undone"
    # Retention removes a compensation only once it has run or been dismissed. A notice beside a
    # completed step is left from before that step was redone.
    is_gone = not compensation or (
        step.status == StepStatus.COMPLETED and "lacks" in compensation.origin
    )
    if is_gone or (compensation and compensation.runs):
        return "its compensations have started, so its steps are undone"
    return None


def compensations(conn: sa.Connection, execution: Row) -> list[Row]:
    """Those of its present generation, oldest first. Locked, so that none can start meanwhile."""
    its = sa.select(_e.id).where(_e.parent_id == execution.id, _e.role == inline(Role.COMPENSATION))
    rows = (lock_one(conn, each) for each in sorted(conn.scalars(its)))
    present = execution.generation
    return [row for row in rows if row and row.origin.get("generation", present) == present]


def removed_children(conn: sa.Connection, parent: UUID, ids: Collection[UUID]) -> dict[UUID, Row]:
    """The `status` of those whose outcome retention has kept, and whether each `has_effect`."""
    kept = sa.select(_w.source_id, _w.status, _w.tags.is_not(None).label("has_effect"))
    kept = kept.where(_w.execution_id == parent, _w.key == KEPT, among(_w.source_id))
    rows = conn.execute(kept, packed_ids(ids))
    return {row.source_id: row for row in rows}


def removed_child(key: str) -> str:
    return (
        f"a child of step {key!r} has been removed, and may have had its effects. "
        f"To run it again all the same, pass from_step={key!r}"
    )


def replaced(children: Iterable[Row]) -> list[UUID]:
    """Those that their step would start anew. It finds the others again by their keys."""
    return [c.id for c in children if not c.holds_key or c.stop_status or c.status in UNSUCCESSFUL]


def _trees() -> Query:
    columns = (_e.id, _e.status, _e.role)
    tree = sa.select(*columns).where(among(_e.id)).cte("tree", recursive=True)
    is_part = _e.role.in_([inline(Role.CHILD), inline(Role.LINKED)])
    child = lateral(sa.select(*columns).where(_e.parent_id == tree.c.id, is_part))
    tree = tree.union_all(sa.select(child).join_from(tree, child, sa.true()))
    its_effect = (_s.execution_id == tree.c.id) & _s.compensate.is_not(None)
    its_removed = (_w.execution_id == tree.c.id) & (_w.key == inline(KEPT))
    undoing = executions.alias("undoing").c
    has_failed = (undoing.parent_id == tree.c.id) & is_owed(undoing) & undoing.ended_at.is_not(None)
    return sa.select(
        tree,
        sa.select(undoing.id).where(has_failed).limit(ONE).scalar_subquery().label("owed"),
        found(sa.select(ONE).where(its_effect)).label("has_effect"),
        found(sa.select(ONE).where(its_removed, _w.tags.is_not(None))).label("has_removed_effect"),
    )


_TREES = _trees()
_FORKS = sa.select(_e.id).where(among(_e.forked_from))


def to_replacing(conn: sa.Connection, children: Collection[UUID]) -> str | None:
    """What speaks against starting new children in the place of these, as an operator has asked.

    The operator is the judge of work that has no compensation.
    """
    rows = conn.execute(_TREES, packed_ids(children)).all() if children else ()
    for row in rows:
        if row.status in OPEN:
            return f"execution {row.id} is {row.status}, so both would run. Cancel that one first"
        if row.status == Status.COMPLETED and row.has_effect:
            return f"execution {row.id} has completed, and its effects would be repeated"
        if row.owed:
            return (
                f"compensation {row.owed} has not undone its step, which would take effect twice. "
                "Retry that compensation first, or settle it by hand and dismiss it"
            )
        if row.has_removed_effect:
            return REMOVED.format(f"a child of execution {row.id}")
    # A fork has done its original's work over again, so it stands for that too.
    completed = [row.id for row in rows if row.status == Status.COMPLETED]
    forks = conn.scalars(_FORKS, packed_ids(completed)).all() if completed else ()
    return to_replacing(conn, forks) if forks else None
