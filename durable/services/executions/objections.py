"""Why a retry would do something twice, or go on without something that has been undone."""

from collections.abc import Collection
from uuid import UUID

import sqlalchemy as sa

from durable.models import NOTES, Cause, Role, Status, StepKind, StepStatus
from durable.models.execution import key_scope
from durable.services.executions.followups import UNSTORABLE
from durable.services.executions.lock import lock_one
from durable.services.executions.turns import is_stale
from durable.sql.expressions import ONE, Query, Row, among, found, inline, lateral, packed_ids
from durable.sql.tables import executions, steps

UNSUCCESSFUL = (Status.FAILED, Status.CANCELLED)
_e, _s = executions.c, steps.c
_took_effect_unstored = _s.detail[UNSTORABLE].astext.is_not(None)


def to_reopening(conn: sa.Connection, row: Row, from_step: str | None = None) -> str | None:
    """What speaks against running this locked execution again."""
    if row.status not in UNSUCCESSFUL:
        return f"it is {row.status}, and only a failed, cancelled or blocked one can be"
    if holder := _holder_of_its_key(conn, row):
        return f"it was superseded by execution {holder}, which holds its key. Retry that one"
    if row.stop_cause in (Cause.SUPERSEDE, Cause.REPLACED):
        return "it was superseded, and another execution has taken over its work"
    if "lacks" in (row.origin or {}):
        return "the result of the step that it compensates is not known. Undo that step by hand"
    if row.after_id and conn.scalar(sa.select(_e.ended_at.is_(None)).where(_e.id == row.after_id)):
        return f"it must follow execution {row.after_id}. Retry it once that has ended"
    return _to_its_effects(conn, row, from_step) or _to_its_state(conn, row, from_step)


def _to_its_state(conn: sa.Connection, row: Row, from_step: str | None) -> str | None:
    if not row.state_seen or not conn.scalar(
        sa.select(is_stale(executions)).where(_e.id == row.id)
    ):
        return None
    is_run_again = (
        (_s.kind == StepKind.STEP) & (_s.status == StepStatus.FAILED) & (_s.key == row.step_key)
    )
    first = conn.execute(
        sa.select(_s.key, _s.compensate, is_run_again.label("is_run_again"))
        .where(_s.execution_id == row.id, _s.kind.not_in(NOTES))
        .order_by(_s.position)
        .limit(2)
    ).all()
    if all(step.is_run_again and not step.compensate for step in first):
        return None
    if first[0].key == from_step and not first[0].compensate:
        return None
    return (
        f'the state of {row.entity} "{row.entity_id}" has changed since its steps were stored. '
        f"Invoke it afresh, or forget them all with from_step={first[0].key!r}"
    )


def _holder_of_its_key(conn: sa.Connection, row: Row) -> UUID | None:
    if row.dedupe_key is None or row.holds_key:
        return None
    same_key = (_e.dedupe_key == row.dedupe_key) & (_e.task == row.task)
    same_key &= key_scope(_e.entity_id) == (row.entity_id or "")
    holder: UUID | None = conn.scalar(sa.select(_e.id).where(same_key, _e.holds_key))
    return holder


def _to_its_effects(conn: sa.Connection, row: Row, from_step: str | None) -> str | None:
    its = _s.execution_id == row.id
    first_redone = sa.select(_s.position).where(its, _s.key == from_step).correlate(None)
    effects = conn.execute(
        sa.select(_s.key, _s.status, _took_effect_unstored.label("is_unstored"))
        .add_columns((_s.position >= first_redone.scalar_subquery()).label("is_redone"))
        .where(its, _s.compensate.is_not(None) | _took_effect_unstored)
        .order_by(_s.position)
    ).all()
    unstarted = {
        each.origin["compensates"]
        for each in compensations(conn, row.id)
        if not each.runs and "lacks" not in each.origin
    }
    done = [step for step in effects if step.status == StepStatus.COMPLETED]
    if any(step.key not in unstarted for step in done):
        return "its compensations have started, so its steps are undone. Invoke it afresh"
    for step in effects:
        if step.is_unstored and step.key != from_step:
            return (
                f"step {step.key!r} took effect, though its result could not be stored. "
                f"To call it a second time, pass from_step={step.key!r}"
            )
    if redone := [step.key for step in done if step.is_redone]:
        return (
            f"step {redone[-1]!r} would take effect a second time without having been undone. "
            "Retry from a later step, or let its compensation run and invoke the task afresh"
        )
    return None


def compensations(conn: sa.Connection, execution_id: UUID) -> list[Row]:
    """Locked, so that none can start meanwhile."""
    its = sa.select(_e.id).where(_e.parent_id == execution_id, _e.role == inline(Role.COMPENSATION))
    return [row for each in conn.scalars(its).all() if (row := lock_one(conn, each))]


def _trees() -> Query:
    columns = (_e.id, _e.status, _e.role, _e.generation)
    tree = sa.select(*columns).where(among(_e.id)).cte("tree", recursive=True)
    is_part = (_e.role != inline(Role.DEAD_LETTER)) & (tree.c.role != inline(Role.COMPENSATION))
    child = lateral(sa.select(*columns).where(_e.parent_id == tree.c.id, is_part))
    tree = tree.union_all(sa.select(child).join_from(tree, child, sa.true()))
    its_step = sa.select(ONE).where(_s.execution_id == tree.c.id)
    return sa.select(
        tree,
        found(its_step.where(_s.compensate.is_not(None))).label("has_effect"),
        found(its_step.where(_took_effect_unstored)).label("has_unstored"),
    )


_TREES = _trees()


def to_replacing(conn: sa.Connection, children: Collection[UUID], *, is_asked: bool) -> str | None:
    """What speaks against starting new children in the place of these.

    An effect that is shown as a failure is the operator's to judge, so asking overrides it.
    """
    for row in conn.execute(_TREES, packed_ids(children)).all():
        if row.role == Role.COMPENSATION:
            if row.status in UNSUCCESSFUL and not is_asked:
                return f"compensation {row.id} has not undone its step. Retry that first"
        elif row.status == Status.COMPLETED:
            if row.has_effect:
                return f"execution {row.id} has completed, and its effects would be repeated"
        elif row.status not in UNSUCCESSFUL:
            return f"execution {row.id} is {row.status}, so both would run. Cancel that one first"
        elif row.has_unstored and not is_asked:
            return f"a step of execution {row.id} took effect, and would be repeated"
        if row.generation > 1 and row.role != Role.COMPENSATION and not is_asked:
            return (
                f"execution {row.id} has continued as new, and what it did before that stands. "
                "To repeat that too, name the step in from_step"
            )
    return None
