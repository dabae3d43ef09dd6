"""Saving steps, with the rows that commit with them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, TypedDict
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from durable.models import NOTES, STARTS_CHILDREN, StepKind, StepStatus
from durable.services.executions.fence import VERDICTS, Fence, Verdict, claims, fenced, may_go_on
from durable.services.executions.followups import UNSTORABLE
from durable.sql.contention import Busy
from durable.sql.expressions import (
    ZERO,
    Executor,
    Query,
    Timestamp,
    as_json,
    as_text,
    inline,
    insert_from,
    interval,
    looked_up,
    packed,
    parameter,
)
from durable.sql.tables import executions, steps


class StoredStep(NamedTuple):
    position: int
    kind: StepKind
    status: StepStatus
    result: str  # JSON text
    deadline: datetime | None = None
    detail: dict[str, Any] | None = None
    binding: bool = True
    compensate: str | None = None

    @property
    def is_in_doubt(self) -> bool:
        """It may have had an effect that needs undoing, and there is no result to undo it with."""
        return self.compensate is not None and self.status != StepStatus.COMPLETED

    @property
    def is_unstorable(self) -> bool:
        return UNSTORABLE in (self.detail or ())


class StepOutcome(TypedDict, total=False):
    status: StepStatus  # completed, if left out
    result: str
    detail: dict[str, Any] | None


class StepDetails(StepOutcome, total=False):
    compensate: str | None
    took: float  # seconds
    timeout: float | None  # seconds until its deadline
    deadline: datetime
    # It gains a child or a subscription, so its row must have `has_dependents`.
    adds_dependents: bool


class NewStep(StepDetails):
    key: str
    position: int
    kind: StepKind


class Attachment(NamedTuple):
    """Rows that commit with a step, once. Those of a whole batch go to `insert` together."""

    insert: Callable[[Executor, Sequence[Mapping[str, Any]]], None]
    rows: Sequence[Mapping[str, Any]]


class StepWrite(NamedTuple):
    fence: Fence
    step: NewStep
    attached: Sequence[Attachment] = ()

    @property
    def weight(self) -> int:
        """The characters of the values that it carries."""
        weight = len(self.step.get("result", ""))
        for attachment in self.attached:
            for row in attachment.rows:
                weight += len(row.get("payload") or "")
        return weight


class StepWrites(NamedTuple):
    """One run's, which commit together."""

    writes: list[StepWrite]


class VerifyClaim(NamedTuple):
    """Asks whether the run may go on. It takes no lock, so it is never BUSY."""

    fence: Fence


class LockClaim(NamedTuple):
    """Locks the execution's row until the transaction ends."""

    fence: Fence


Write = StepWrite | VerifyClaim | LockClaim


class Saved(NamedTuple):
    verdict: Verdict
    now: datetime | None
    is_stored: bool = False
    is_paused: bool = False


_writes = claims(
    key=sa.Text,
    position=sa.Integer,
    kind=sa.Text,
    status=sa.Text,
    result=sa.Text,
    compensate=sa.Text,
    detail=JSONB,
    took=sa.Double,
    timeout=sa.Double,
    deadline=Timestamp,
    adds_dependents=sa.Boolean,
    has_attached=sa.Boolean,
    only_looks=sa.Boolean,
)


_ACTS_AS_IT_COMMITS = (*STARTS_CHILDREN, StepKind.INVOKE_AND_WAIT, StepKind.EMIT, StepKind.CANCEL)


def _save() -> Query:
    counters = ("attempts", "losses", "reruns")
    read = (*counters, "last_try", "has_dependents", "backoff_key")
    members = fenced(_writes, *read, only_looks=_writes.c.only_looks.is_(True), heeds_a_pause=True)
    m = members.c
    adds_dependents = m.adds_dependents.is_(True)
    status = sa.func.coalesce(m.status, inline(StepStatus.COMPLETED))
    is_mark = status == inline(StepStatus.STARTED)
    is_progress = ~is_mark & m.kind.not_in([*map(inline, NOTES)])
    # A step that was under way when a cancel came is still recorded. The other kinds start work.
    starts_nothing = ~is_mark & m.kind.in_([*map(inline, (StepKind.STEP, StepKind.SLEEP, *NOTES))])
    was_under_way = (m.verdict == inline(Verdict.STOPPED.value)) & starts_nothing
    is_paused = m.verdict == inline(Verdict.PAUSED.value)
    only_records = is_paused & m.kind.not_in([*map(inline, _ACTS_AS_IT_COMMITS)])
    accepted = m.locked & m.key.is_not(None) & (may_go_on(members) | was_under_way | only_records)
    values = {
        **{name: m[name] for name in ("key", "position", "kind", "compensate", "detail")},
        "execution_id": m.id,
        "status": status,
        "result": as_json(m.result),
        "started_at": m.now - interval(sa.func.coalesce(m.took, ZERO)),
        "ended_at": sa.case((~is_mark & (status != inline(StepStatus.WAITING)), m.now)),
        "deadline": sa.func.coalesce(m.deadline, m.now + interval(m.timeout)),
    }
    new = insert_from(steps, values, sa.select(*values.values()).where(accepted))
    outcome = ("status", "result", "compensate", "detail", "ended_at", "deadline")
    saved = (
        new.on_conflict_do_update(
            index_elements=["execution_id", "key"],
            set_={name: new.excluded[name] for name in outcome},
            # Any other step was sent before, and the reply was lost.
            where=(steps.c.status == inline(StepStatus.STARTED))
            | (steps.c.ended_at.is_(None) & new.excluded.ended_at.is_not(None)),
        )
        .returning(steps.c.execution_id)
        .cte("saved")
    )
    # Wrapped, so that it is one hash table and not a join that compares every pair.
    is_new = (m.id.in_(sa.select(saved.c.execution_id)) & m.locked).self_group().is_(True)
    had_trouble = m.row_attempts + m.row_losses + m.row_reruns > ZERO
    had_trouble |= m.row_backoff_key.is_not(None)  # which a snooze leaves, with no count
    # A run completes only after its own steps, so these need not change `ctid` to be seen.
    is_up_to_date = m.row_has_dependents & ~had_trouble
    progressed = (
        sa.update(executions)
        .where(
            looked_up(executions.c.id, m.id),
            (adds_dependents & ~is_up_to_date) | (had_trouble & is_progress & ~m.row_last_try),
            is_new,
        )
        .values(
            dict.fromkeys(counters, ZERO)
            | {"has_dependents": executions.c.has_dependents | adds_dependents}
        )
        .values(backoff_key=sa.null())
        .cte("progressed")
    )
    attaches = m.has_attached.is_(True) & is_new
    return sa.select(m.n, m.verdict, m.now, accepted, attaches).add_cte(progressed)


_SAVE = _save()


def _member(n: int, write: Write) -> dict[str, Any]:
    id_, token, after, streamed = write.fence
    member = {"n": n, "id": id_, "token": token, "after": after}
    if streamed:
        member["streamed"] = streamed
    if isinstance(write, StepWrite):
        member.update(write.step, kind=str(write.step["kind"]))  # an enum is slow to pack
        if "status" in member:
            member["status"] = str(member["status"])
        if write.attached:
            member["has_attached"] = True
    elif isinstance(write, VerifyClaim):
        member["only_looks"] = True
    return member


def save_steps(conn: Executor, writes: Sequence[Write]) -> list[Saved]:
    """A single statement, and one more for each kind of attachment."""
    members = [_member(n, write) for n, write in enumerate(writes)]
    replies: list[Any] = [None] * len(writes)
    attached: dict[Any, list[Mapping[str, Any]]] = defaultdict(list)
    for n, verdict, now, is_stored, attaches in conn.execute(_SAVE, packed(members)).all():
        if verdict and verdict == Verdict.PAUSED:
            is_refused = isinstance(writes[n], StepWrite) and not is_stored
            replies[n] = Saved(Verdict.PAUSED if is_refused else Verdict.OK, now, is_stored, True)
        else:
            replies[n] = Saved(VERDICTS[verdict], now, is_stored)
        if attaches and isinstance(write := writes[n], StepWrite):
            for attachment in write.attached:
                attached[attachment.insert] += attachment.rows
    for insert_rows, rows in attached.items():
        insert_rows(conn, rows)
    return replies


def lock_claim(conn: sa.Connection, fence: Fence) -> Verdict:
    """Raises Busy."""
    [saved] = save_steps(conn, [LockClaim(fence)])
    if saved.verdict == Verdict.BUSY:
        raise Busy(f"execution {fence.id}")
    return saved.verdict


_s = steps.c
STEP_COLUMNS = (
    *(_s.position, _s.kind, _s.status),
    sa.func.coalesce(as_text(_s.result), inline("null")).label("result"),
    *(_s.deadline, _s.detail, _s.binding, _s.compensate),
)
_LOAD_ONE = sa.select(*STEP_COLUMNS).where(
    _s.execution_id == parameter("id", sa.Uuid), _s.key == parameter("key")
)


def read_step(conn: sa.Connection, execution_id: UUID, key: str) -> StoredStep | None:
    step = conn.execute(_LOAD_ONE, {"p_id": execution_id, "p_key": key}).first()
    return step and StoredStep(*step)


def perform(
    conn: sa.Connection, write: StepWrite, action: Callable[[sa.Connection], StepOutcome]
) -> Verdict | StoredStep:
    """Do `action` and record its step together, once. Raises Busy."""
    if (verdict := lock_claim(conn, write.fence)) != Verdict.OK:
        return verdict
    this_step = {"p_id": write.fence.id, "p_key": write.step["key"]}
    if not (step := conn.execute(_LOAD_ONE, this_step).first()):
        # Recorded first, as the action may stop this very execution.
        if save_steps(conn, [write])[0].verdict is Verdict.PAUSED:
            return Verdict.PAUSED
        outcome = action(conn)
        if given := write.step.get("detail"):
            outcome["detail"] = given | (outcome.get("detail") or {})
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
