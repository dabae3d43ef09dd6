"""What a retry does to the stored steps of one execution, whose lock the caller holds."""

import json
from collections.abc import Collection
from uuid import UUID

import sqlalchemy as sa

from durable.errors import NotRetryable
from durable.models import (
    NOTES,
    STARTS_CHILDREN,
    UNSUCCESSFUL,
    Cause,
    Role,
    Status,
    StepKind,
    StepStatus,
)
from durable.services.executions.followups import UNSTORABLE
from durable.services.executions.lock import lock_ids
from durable.services.executions.maps import MAP_WAIT
from durable.services.executions.turns import is_stale
from durable.sql.contention import Busy
from durable.sql.expressions import (
    NOW,
    Query,
    Row,
    among,
    as_text,
    from_now,
    inline,
    lateral,
    packed_ids,
    subselect,
    unindexed,
)
from durable.sql.tables import (
    bookmarks,
    executions,
    map_items,
    receipts,
    step_progress,
    steps,
)

COPIED = "copied"  # in the `detail` of a step that a fork was given by its original
_e, _s = executions.c, steps.c
IS_BACKING_OFF = (_s.status == StepStatus.STARTED) & _s.deadline.is_not(None)  # beside other steps


def steps_to_forget(conn: sa.Connection, row: Row, from_step: str | None) -> list[tuple[Row, bool]]:
    """Each with whether the caller asked for it to be redone."""
    names_others = _s.kind.in_(STARTS_CHILDREN) | (
        (_s.kind == StepKind.WAIT_FOR_ALL) & _s.key.in_([row.step_key, from_step])
    )
    is_in_doubt = sa.and_(
        _s.compensate.is_not(None),
        _s.status != StepStatus.COMPLETED,
        _s.detail[UNSTORABLE].astext.is_(None),
    )
    stored = conn.execute(
        sa.select(_s.key, _s.kind, _s.status, _s.detail, _s.position, _s.compensate)
        .add_columns(is_in_doubt.label("is_in_doubt"))
        .add_columns(sa.case((names_others, as_text(_s.result))).label("others"))
        .where(_s.execution_id == row.id)
        .order_by(_s.position, _s.kind.in_(NOTES))
    ).all()
    keys = [step.key for step in stored]
    if from_step is not None and from_step not in keys:
        known = ", ".join(map(repr, keys[:20])) or "none"
        raise NotRetryable(f"execution {row.id} has no step {from_step!r}. Its steps: {known}")
    first_redone = len(keys) if from_step is None else keys.index(from_step)

    # A fork would call a step that has only started under another key.
    to_drop = [StepStatus.WAITING, *[StepStatus.STARTED] * (row.status == Status.COMPLETED)]
    call_of = {step.key: (step.detail or {}).get("branch_of") for step in stored}

    last_position = max((step.position for step in stored if step.kind not in NOTES), default=0)

    def is_sibling(step: Row) -> bool:
        """Of the step that failed. One that was backing off has its attempts anew too."""
        detail = step.detail or {}
        if step.status == StepStatus.STARTED:
            return "attempts" in detail
        if call_of[step.key]:
            return bool(call_of[step.key] == call_of.get(row.step_key))
        # It overlapped with others, and nothing that is stored was begun after it had failed.
        return bool(step.kind == StepKind.STEP and detail.get("order", [-1])[0] >= last_position)

    def ended_the_run(step: Row) -> bool:
        may_fail = step.status != StepStatus.COMPLETED or step.kind == StepKind.WAIT_FOR_ALL
        return bool(may_fail and (step.key == row.step_key or is_sibling(step)))

    forgotten = []
    for index, step in enumerate(stored):
        is_asked = index >= first_redone
        if not (is_asked or step.status in to_drop or ended_the_run(step)):
            continue
        if COPIED not in (step.detail or ()):
            forgotten.append((step, is_asked))
        elif is_asked or step.key == row.step_key:  # only the original knows what it did
            raise NotRetryable(
                f"execution {row.id} is a fork, and step {step.key!r} is its original's. "
                "To run that step again, fork the original from it"
            )
    return forgotten


def started_by(step: Row) -> list[UUID]:
    """The children that one of `steps_to_forget` created."""
    if step.kind == StepKind.INVOKE_AND_WAIT and (step.detail or {}).get("linked"):
        return [UUID(step.detail["execution"])]
    if step.kind in STARTS_CHILDREN:
        return [UUID(child) for child, created in json.loads(step.others) if created]
    return []


def _unfinished_descendants() -> Query:
    """But for those under a completed one that holds a key, as that is found again."""
    is_part = _e.role.in_([inline(Role.CHILD), inline(Role.LINKED)])
    is_started_anew = _e.holds_key.is_not(True) | (_e.status != inline(Status.COMPLETED))
    children = sa.select(_e.id, _e.status).where(is_part, is_started_anew)
    tree = children.where(among(_e.parent_id)).cte("tree", recursive=True)
    child = lateral(children.where(_e.parent_id == tree.c.id))
    tree = tree.union_all(sa.select(child).join_from(tree, child, sa.true()))
    return sa.select(tree.c.id).where(tree.c.status != inline(Status.COMPLETED))


_UNFINISHED_DESCENDANTS = _unfinished_descendants()
_RETIRE = (
    sa.update(executions)
    .where(among(_e.id), unindexed(_e.status.in_(map(inline, UNSUCCESSFUL))))
    .values(holds_key=None, stop_cause=Cause.REPLACED)
    .returning(_e.id)
)


def retire(conn: sa.Connection, ids: Collection[UUID]) -> None:
    """Others take over the work and the keys of these locked ones, and of all that they started,
    so none may be retried. Raises Busy."""
    if not ids:
        return
    below = set(conn.scalars(_UNFINISHED_DESCENDANTS, packed_ids(ids)))
    retired = conn.scalars(_RETIRE, packed_ids({*ids, *lock_ids(conn, below)}))
    if missed := below.difference(retired):  # it is being retried, or has just been
        raise Busy(f"execution {min(missed)}")


def unbind(conn: sa.Connection, execution_id: UUID, *which: sa.ColumnElement[bool]) -> None:
    conn.execute(
        sa.update(steps).where(_s.execution_id == execution_id, *which).values(binding=False)
    )


def undecide(conn: sa.Connection, execution_id: UUID, key: str, status: StepStatus) -> None:
    conn.execute(
        sa.update(steps)
        .where(_s.execution_id == execution_id, _s.key == key)
        .values(status=status, result=None, ended_at=None, started_at=NOW)
        .values(detail=_s.detail.op("-")(sa.cast("attempts", sa.Text)))
        .values(
            deadline=subselect(NOW + (_s.deadline - _s.started_at))
            if status == StepStatus.WAITING
            else None
        )
    )


def give_back(conn: sa.Connection, id_: UUID, events: list[UUID]) -> None:
    """Make these events unread again. The caller holds the execution's lock."""
    taken = (receipts.c.execution_id == id_) & receipts.c.event_id.in_(events)
    conn.execute(sa.delete(receipts).where(taken))
    conn.execute(sa.delete(bookmarks).where(bookmarks.c.execution_id == id_))


def forget(conn: sa.Connection, id_: UUID, keys: list[str], from_step: str | None) -> None:
    """Delete these steps, with their progress, and make the events that they took unread."""
    gone = sa.delete(steps).where(_s.execution_id == id_, _s.key.in_(keys))
    events = conn.scalars(gone.returning(_s.detail["event"].astext)).all()
    give_back(conn, id_, [UUID(event) for event in events if event])
    # A step that was under way has progress and no row. It comes after any that can be named.
    theirs = step_progress.c.step_key.in_(keys) | (from_step is not None)
    conn.execute(sa.delete(step_progress).where(step_progress.c.execution_id == id_, theirs))
    its_maps = map_items.c.wait_key.in_([f"{key}{MAP_WAIT}" for key in keys])
    conn.execute(sa.delete(map_items).where(map_items.c.execution_id == id_, its_maps))


def go_back_to(conn: sa.Connection, id_: UUID, position: int) -> None:
    """Another outcome here may lead another way, past none of the steps that followed. So those no
    longer bind, and what the handler publishes or reports from here on is no replay."""
    has_ended_since = _s.detail["order"][0].as_integer() >= position
    unbind(conn, id_, (_s.position > position) | has_ended_since)
    here = sa.cast([position, 0], _e.stream_mark.type)
    marks = (_e.progress_mark, _e.stream_mark)
    lowered = {mark: sa.case((mark > here, here), else_=mark) for mark in marks}
    conn.execute(sa.update(executions).where(_e.id == id_).values(lowered))


def untie_from_its_state(conn: sa.Connection, call_id: UUID, force: bool) -> None:
    """Let a call start from the state that it finds, if it is forced or has no step left."""
    its, this = _s.execution_id == call_id, _e.id == call_id
    is_free = ~sa.exists().where(its, _s.kind.not_in(NOTES))
    if force:
        # While the state is as it was, the steps may rest on defaults that the call filled in.
        is_free |= is_stale(executions) | ~sa.exists().where(its, _s.kind == StepKind.STATE)
    if conn.scalar(sa.select(is_free).select_from(executions).where(this)):
        conn.execute(sa.delete(steps).where(its, _s.kind == StepKind.STATE))
        conn.execute(sa.update(executions).where(this).values(state_seen=None))


def end_backoffs(conn: sa.Connection, execution_id: UUID) -> None:
    """Of the steps that run beside others, each of which keeps its own."""
    its = (_s.execution_id == execution_id) & (_s.status == StepStatus.STARTED)
    conn.execute(sa.update(steps).where(its).values(deadline=None))


def renew_timeouts(conn: sa.Connection, execution_id: UUID) -> None:
    """Other waits are forgotten, and so begin anew. An `as_completed` keeps what it has given."""
    conn.execute(
        sa.update(steps)
        .where(_s.execution_id == execution_id, _s.kind == StepKind.AS_COMPLETED)
        .where(_s.deadline.is_not(None))
        .values(deadline=from_now(_s.detail["timeout"].as_float()))
    )
