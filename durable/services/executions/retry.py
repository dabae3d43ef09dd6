"""Reopening a failed or cancelled execution, with the children that its ending closed."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NoReturn
from uuid import UUID

import sqlalchemy as sa

from durable.errors import ExecutionNotFound, NotRetryable
from durable.models import (
    UNSUCCESSFUL,
    BlockedBy,
    Cause,
    Role,
    Status,
    StepKind,
    StepStatus,
)
from durable.models.execution import is_backing_off, was_paused
from durable.services.executions import followups, maps, objections, rewind
from durable.services.executions.cancel import PARENT_TIMED_OUT, cancellation
from durable.services.executions.finish import end_or_raise
from durable.services.executions.followups import UNSTORABLE
from durable.services.executions.lock import lock_ids, lock_one
from durable.services.executions.maps import MAP_WAIT
from durable.sql.contention import Busy, retry_while_busy
from durable.sql.expressions import (
    NOW,
    ONE,
    Row,
    among,
    found,
    inline,
    packed_ids,
    subselect,
)
from durable.sql.tables import (
    executions,
    permits,
    steps,
    subscriptions,
)
from durable.sql.transaction import SessionLike, joined
from durable.values import names
from durable.values.encoding import renames
from durable.values.failures import Failure
from durable.values.names import ExecutionRef

_e, _s = executions.c, steps.c
_WAITS_FOR_ONE = (StepKind.WAIT_FOR_RESULT, StepKind.WAIT_FOR_ANY, StepKind.AS_COMPLETED)
_ROLES = sa.select(_e.id, _e.parent_id, _e.role).where(among(_e.id))
_ALONE = "Invoke only that child afresh, as a fresh parent would repeat what the others have done"
_IS_GONE = f"has been removed. {_ALONE}. That repeats whatever the child had done"
_CLEARED = (
    *("ended_at", "remove_at", "stop_cause", "step_key", "after_id", "cancelled_children"),
    *("last_error", "permanent_error", "backoff_key", "deadline", *Failure._fields),
)
_p = permits.c
_in_line = sa.select(ONE).where(_p.execution_id == _e.id, _p.wait_key == _e.step_key)
_its_backoff = sa.select(ONE).where(_s.execution_id == _e.id, rewind.IS_BACKING_OFF)
# Its row tells only of the step that waits for a permit.
BACKS_OFF_BESIDE_A_LIMIT = sa.and_(
    _e.status == inline(Status.WAITING),
    found(_in_line.correlate(executions)),
    found(_its_backoff.correlate(executions)),
)
BACKS_OFF = is_backing_off(_e) | BACKS_OFF_BESIDE_A_LIMIT
_BACKING_OFF = sa.select(_e.id).where(among(_e.id), BACKS_OFF)


def retry(
    session: SessionLike,
    execution: ExecutionRef,
    *,
    from_step: str | None = None,
    force: bool = False,
) -> None:
    """Rerun a failed or cancelled execution, keeping its finished steps.

    One that is blocked or backing off is tried now.
    `from_step` also forgets that step and all later ones. With `force`, a call to an entity keeps
    its steps even if the state has changed since. Raises NotRetryable.
    """
    execution_id = names.execution_id(execution)
    from_step = names.optional_name(from_step, "from_step")
    with joined(session) as conn:
        retry_while_busy(conn, lambda: try_retry(conn, execution_id, from_step, force))


@dataclass
class Retried:
    """What a retry has done."""

    was: Literal["ended", "blocked", "backing off"] = "ended"
    children: int = 0
    called_off: int = 0  # compensations
    is_paused: bool = False


def try_retry(conn: sa.Connection, id_: UUID, from_step: str | None, force: bool) -> Retried:
    """Raises Busy. After any error, the caller must roll back."""
    (attempt := _Retry(conn, id_, force)).carry_out(from_step)
    return attempt.done


class _Retry:
    def __init__(self, conn: sa.Connection, root_id: UUID, force: bool) -> None:
        self._conn, self._root_id, self._force = conn, root_id, force
        self.done = Retried()
        self._paused_at: datetime | None = None  # of its parent, whose pause holds what is reopened

    def carry_out(self, from_step: str | None) -> None:
        conn = self._conn
        if (root := lock_one(conn, self._root_id)) is None:
            raise ExecutionNotFound(self._root_id)
        is_blocked = root.blocked_reason and root.status == Status.PENDING
        if is_blocked or (not root.ended_at and backing_off_among(conn, [root.id])):
            return self._try_now(root, from_step)
        if objection := objections.to_reopening(conn, root, from_step, self._force):
            self._refuse(objection.advising())
        if root.role == Role.LINKED:
            self._paused_at = _rejoin_parent(conn, root)
        to_reopen, children = self._reopen(root, from_step), []
        while to_reopen:
            children.append(to_reopen.pop())
            to_reopen += self._reopen(children[-1], None)
        _keep_to_their_maps(conn, children)
        self.done.children, self.done.is_paused = len(children), self._paused_at is not None

    def _refuse(self, why: str) -> NoReturn:
        raise NotRetryable(f"execution {self._root_id} cannot be retried: {why}")

    def _try_now(self, row: Row, from_step: str | None) -> None:
        """For a blocked one, this is the word that a new path may run, or that a field is new."""
        self.done.was = state = "blocked" if row.blocked_reason else "backing off"
        if from_step is not None:
            self._refuse(
                f"it is {state}, and has not ended. Leave out from_step, or cancel it first"
            )
        if was_paused(row):
            self._refuse("it is paused. Resume it first")
        origin = renames.accepting(row.origin, row.blocked_reason or "")
        this = sa.update(executions).where(_e.id == row.id).values(origin=origin)
        if not row.blocked_reason:
            rewind.end_backoffs(self._conn, row.id)
        elif row.blocked_by == BlockedBy.DIVERGENCE:
            rewind.unbind(self._conn, row.id)
            this = this.values(backoff_key=None)
        its_place = subselect(sa.func.least(_e.run_at, NOW))
        this = this.values(status=Status.PENDING, ready=_e.line_at.is_(None), run_at=its_place)
        self._conn.execute(this.values(blocked_reason=None, blocked_by=None))

    def _reopen(self, row: Row, from_step: str | None) -> list[Row]:
        """Reopen one locked execution, and return its children that are to follow."""
        conn = self._conn
        self.done.called_off += _call_off_compensations(conn, row)
        _take_back_outcome(conn, row.id)
        its_cascade = (_e.parent_id == row.id) & (_e.stop_cause == Cause.PARENT)
        needed = {
            *(row.cancelled_children or ()),
            *conn.scalars(sa.select(_e.id).where(its_cascade)),
        }
        forgotten: list[Row] = []
        replaced: set[UUID] = set()
        awaited_at: dict[UUID, str] = {}
        if to_forget := rewind.steps_to_forget(conn, row, from_step):
            rewind.go_back_to(conn, row.id, to_forget[0][0].position)
        redos = row.redos + (from_step is not None)
        for step, is_asked in to_forget:
            # Only its row remembers the idempotency key that a step had before a `from_step`.
            has_older_key = (
                step.kind == StepKind.STEP and (step.detail or {}).get("redos", 0) < redos
            )
            if step.is_in_doubt or (has_older_key and not is_asked):
                rewind.undecide(conn, row.id, step.key, StepStatus.STARTED)
            elif not is_asked and (child := self._child_to_await_again(step)):
                awaited_at[child] = step.key
                rewind.undecide(conn, row.id, step.key, StepStatus.WAITING)
            else:
                forgotten.append(step)
                replaced.update(self._give_up_children(row, step, from_step))
                needed.update(_cancelled_by_its_timeout(conn, row.id, step))
        for step in forgotten:
            if step.key in (row.step_key, from_step):
                needed.update(self._awaited_children(row, step, replaced))
        rewind.forget(conn, row.id, [step.key for step in forgotten], from_step)
        rewind.renew_timeouts(conn, row.id)
        if row.entity:
            rewind.untie_from_its_state(conn, row.id, self._force)
        conn.execute(
            sa.update(executions)
            .where(_e.id == row.id)
            .values(status=Status.PENDING, ready=not row.entity, resuming=False, run_at=NOW)
            .values(has_dependents=True, line_at=NOW if row.entity else None)
            .values(redos=redos, retries=_e.retries + 1, paused_at=self._paused_at)
            .values(attempts=0, losses=0, reruns=0, discarded=False, **dict.fromkeys(_CLEARED))
        )
        needed = needed.union(awaited_at) - replaced
        children = [self._needed_child(each, awaited_at.get(each)) for each in sorted(needed)]
        return [child for child in children if child.status in UNSUCCESSFUL]

    def _child_to_await_again(self, step: Row) -> UUID | None:
        """Of an `invoke_and_wait`. With none, the step is forgotten and looks its key up again."""
        detail = step.detail or {}
        if step.kind != StepKind.INVOKE_AND_WAIT or "execution" not in detail:
            return None
        if (child := lock_one(self._conn, UUID(detail["execution"]))) is None:
            self._refuse_removed(step)
        return child.id if detail["linked"] else None

    def _refuse_to_replace(self, step: Row, why: str) -> NoReturn:
        self._refuse(f"step {step.key!r} would start its children anew, but {why}")

    def _refuse_removed(self, step: Row) -> NoReturn:
        self._refuse(objections.removed_child(step.key))

    def _give_up_children(self, parent: Row, step: Row, from_step: str | None) -> list[UUID]:
        """Those that a forgotten step started. New ones will take their place."""
        conn, started = self._conn, rewind.started_by(step)
        rows = [row for each in started if (row := lock_one(conn, each))]
        if gone := set(started) - {row.id for row in rows}:
            gone -= maps.unstarted(conn, parent.id, f"{step.key}{MAP_WAIT}")
            kept = objections.removed_children(conn, parent.id, gone)
            if stands := [each for each, it in kept.items() if it.has_effect]:
                self._refuse_to_replace(step, objections.REMOVED.format(f"execution {min(stands)}"))
            if gone - kept.keys() and step.key != from_step:
                self._refuse_removed(step)
        old = objections.replaced(rows)
        if old and (objection := objections.to_replacing(conn, old)):
            self._refuse_to_replace(step, objection)
        rewind.retire(conn, old)
        return started

    def _awaited_children(self, parent: Row, step: Row, replaced: set[UUID]) -> set[UUID]:
        """The linked children whose failure a wait passed on."""
        conn, awaited = self._conn, [(step.detail or {}).get("execution")]
        if step.kind == StepKind.WAIT_FOR_ALL and step.status == StepStatus.COMPLETED:
            awaited = list(json.loads(step.others))
        elif step.kind not in _WAITS_FOR_ONE:
            return set()
        ids = {UUID(each) for each in awaited if each} - replaced
        stored = conn.execute(_ROLES, packed_ids(ids)).all()
        removed = ids - {row.id for row in stored}
        kept = objections.removed_children(conn, parent.id, removed)
        for gone in removed:
            if gone not in kept or kept[gone].status != Status.COMPLETED:
                self._refuse(f"step {step.key!r} awaits execution {gone}, which {_IS_GONE}")
        return {row.id for row in stored if (row.parent_id, row.role) == (parent.id, Role.LINKED)}

    def _needed_child(self, child_id: UUID, awaited_at: str | None) -> Row:
        """`awaited_at` is the step that started this child alone, if there is one."""
        conn = self._conn
        if (child := lock_one(conn, child_id)) is None:
            self._refuse(f"its child {child_id} was cancelled with it, and {_IS_GONE}")
        named = f'its child "{child.task}" {child_id}'
        if child.last_try:
            self._refuse(f"{named} is still stopping. Retry once that has ended")
        if child.stop_status:
            raise Busy(f"execution {child_id}, which is still stopping,")
        if child.status in UNSUCCESSFUL and (
            objection := objections.to_reopening(conn, child, force=self._force)
        ):
            named += ", which has continued as new" * (child.generation > 1)
            why = objection.advising(_ALONE)
            if awaited_at:
                another = "To start another, which repeats whatever has not been undone"
                why = f"{objection.why}. {another}, pass from_step={awaited_at!r}"
            self._refuse(f"it needs {named}, and that cannot run again: {why}")
        if child.role != Role.LINKED:  # it was retried alone meanwhile
            conn.execute(sa.update(executions).where(_e.id == child_id).values(role=Role.LINKED))
        return child


def backing_off_among(conn: sa.Connection, ids: Iterable[UUID]) -> set[UUID]:
    return set(conn.scalars(_BACKING_OFF, packed_ids(ids)))


def _keep_to_their_maps(conn: sa.Connection, reopened: list[Row]) -> None:
    """A map's children that run again follow one another, so that no more run than it allows."""
    by_map: dict[tuple[UUID, str, int], list[UUID]] = defaultdict(list)
    for child in sorted(reopened, key=lambda child: child.id):
        if its := (child.origin or {}).get("map"):
            by_map[child.parent_id, *its].append(child.id)
    predecessors = {
        later: earlier
        for (*_, most), ids in by_map.items()
        for earlier, later in zip(ids, ids[most:], strict=False)
    }
    followups.put_after(conn, predecessors)


def _cancelled_by_its_timeout(conn: sa.Connection, parent: UUID, wait: Row) -> list[UUID]:
    """The children of a map. They run again only if it waits for them again."""
    if wait.kind != StepKind.WAIT_FOR_ALL or not wait.key.endswith(MAP_WAIT):
        return []
    its_map = (_s.execution_id == parent) & (_s.key == wait.key.removesuffix(MAP_WAIT))
    started = conn.scalar(sa.select(_s.result).where(its_map, _s.kind == StepKind.MAP)) or ()
    late = sa.select(_e.id).where(_e.parent_id == parent, _e.error == PARENT_TIMED_OUT)
    return list({UUID(child) for child, _ in started}.intersection(conn.scalars(late)))


def _rejoin_parent(conn: sa.Connection, child: Row) -> datetime | None:
    """An open child may stay linked only to a parent that can still cancel it.

    Returns when that parent was paused, if it is.
    """
    parent = lock_one(conn, child.parent_id)
    if parent is None or parent.ended_at or parent.stop_status:
        conn.execute(sa.update(executions).where(_e.id == child.id).values(role=Role.CHILD))
        return None
    conn.execute(sa.update(executions).where(_e.id == parent.id).values(has_dependents=True))
    paused_at: datetime | None = parent.paused_at
    return paused_at


def _call_off_compensations(conn: sa.Connection, execution: Row) -> int:
    """Returns how many. The steps stay on record, so a later ending starts them anew."""
    # An unstorable result's is the only record of an effect, as its step is forgotten.
    owed = objections.compensations(conn, execution)
    if ids := [each.id for each in owed if each.origin.get("lacks") != UNSTORABLE]:
        end_or_raise(conn, [cancellation(each, "Cancelled: retried") for each in ids])
        conn.execute(sa.delete(executions).where(_e.id.in_(ids)))
    return len(ids)


def _take_back_outcome(conn: sa.Connection, execution_id: UUID) -> None:
    """From the waits that are still undecided. One that then wakes too soon counts again."""
    s = subscriptions.c
    is_told = (s.source_id == execution_id) & s.status.is_not(None)
    waiters: Sequence[UUID] = conn.scalars(sa.select(s.execution_id).where(is_told)).all()
    if not waiters:
        return
    if busy := set(waiters) - lock_ids(conn, waiters):
        raise Busy(f"execution {min(busy)}, which waits for it,")
    maps.count_again(conn, execution_id)
    untold = sa.update(subscriptions).values(status=None, outcome=None, ended_at=None)
    conn.execute(untold.where(is_told))
