"""Deciding waits: on one result, on all of many, on an event, or on the first of several.

A wait is evaluated under the waiter's lock, in statements that start after it is taken. Whoever
ends a target or delivers an event takes that lock too, so either the evaluation sees the outcome,
or the outcome's writer sees the count that it left in `awaiting`. Delivery only knows to take the
lock once the subscription has committed, so an evaluation that arms one is followed by another.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from durable.models import StepKind, StepStatus
from durable.services.events import consume
from durable.services.events.consume import Interest, Sought
from durable.services.executions import maps
from durable.services.executions.cancel import PARENT_TIMED_OUT, cancellation
from durable.services.executions.fence import Fence, Verdict
from durable.services.executions.finish import Ending, end
from durable.services.executions.insert import chunks
from durable.services.executions.wake import came_in_time
from durable.services.steps.save import (
    STEP_COLUMNS,
    NewStep,
    StepDetails,
    StepWrite,
    StoredStep,
    save_steps,
)
from durable.services.steps.subscribe import ARM, await_results
from durable.sql.expressions import (
    NOW,
    ZERO,
    Query,
    as_json,
    as_text,
    batch,
    lateral,
    looked_up,
    materialized,
    packed,
)
from durable.sql.tables import executions, steps, subscriptions
from durable.values.codec import MAX_BYTES

_MOST_UNMET = 100  # since every replay loads them


class Wait(NamedTuple):
    fence: Fence
    key: str
    position: int
    kind: StepKind
    timeout: float | None  # seconds; only the first evaluation uses it
    branches: dict[str, UUID | Interest]
    linked_child: UUID | None = None  # cancelled on timeout
    mapped: frozenset[UUID] = frozenset()  # the same, for a map, which starts them as others end

    @property
    def id(self) -> UUID:
        return self.fence.id

    def opening(self) -> StepWrite:
        step: NewStep = {
            "key": self.key,
            "position": self.position,
            "kind": self.kind,
            **waiting(self.timeout),
        }
        interests = (on for on in self.branches.values() if isinstance(on, Interest))
        if events := sorted({on.pattern.event for on in interests}):
            step["detail"] = {"events": events}  # its subscriptions go when it ends
        return StepWrite(self.fence, step)


def waiting(timeout: float | None) -> StepDetails:
    return StepDetails(status=StepStatus.WAITING, timeout=timeout, adds_dependents=True)


class Undecided(Enum):
    SUSPEND = auto()  # whatever it waits for will wake it


Answer = StoredStep | Undecided | Verdict
"""A Verdict is never OK. BUSY means commit, and evaluate it again."""


class _Outcome(NamedTuple):
    at: datetime
    status: str
    value: str
    detail: dict[str, Any]


@dataclass
class _Evaluation:
    wait: Wait
    step: StoredStep
    has_expired: bool
    awaiting: int | None  # the count that an earlier evaluation of this run left for this wait
    # The wait's subscriptions by key and source, each with its outcome if that came in time.
    sources: dict[tuple[str, UUID], _Outcome | None] = field(default_factory=dict)
    armed: set[tuple[str, UUID]] = field(default_factory=set)
    is_searching: bool = False  # there are more events to go through than one transaction may
    unknown_target: UUID | None = None
    unstarted: set[UUID] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.branches = {
            name: (self.wait.key, on) if isinstance(on, UUID) else (on.key, on.pattern.fingerprint)
            for name, on in self.wait.branches.items()
        }

    @property
    def interests(self) -> list[Interest]:
        return [on for on in self.wait.branches.values() if isinstance(on, Interest)]

    def unarmed(self) -> list[Interest]:
        wanted = {self.branches[name]: on for name, on in self.wait.branches.items()}
        return [
            on
            for source, on in wanted.items()
            if isinstance(on, Interest) and source not in self.armed
        ]

    def unsubscribed_targets(self) -> set[UUID]:
        targets = (on for on in self.wait.branches.values() if isinstance(on, UUID))
        return {
            target for target in targets if (self.wait.key, target) not in self.sources
        } - self.unstarted

    def late_children(self) -> list[Ending]:
        if child := self.wait.linked_child:
            return [cancellation(child, PARENT_TIMED_OUT)]
        return [
            cancellation(id_, PARENT_TIMED_OUT)
            for (_, id_), outcome in self.sources.items()
            if outcome is None and id_ in self.wait.mapped
        ]

    def decide(self) -> StoredStep | int:
        """The decided step, or how many more outcomes the wait needs."""
        detail = self.step.detail or {}
        if self.unknown_target:
            missing = {"not_found": str(self.unknown_target)}
            return self.step._replace(status=StepStatus.FAILED, detail=missing)
        in_time = {
            name: outcome
            for name, source in self.branches.items()
            if (outcome := self.sources.get(source))
        }
        needed = 1
        if self.wait.kind == StepKind.WAIT_FOR_ALL:
            needed = len(self.branches) - len(in_time)
            if (size := sum(len(outcome.value) for outcome in in_time.values())) > MAX_BYTES:
                return self.step._replace(status=StepStatus.FAILED, detail={"too_large": size})
            if not needed:
                return self.step._replace(status=StepStatus.COMPLETED, result=_gathered(in_time))
        elif in_time:
            name = min(in_time, key=lambda name: in_time[name].at)
            _, status, value, about = in_time[name]
            detail = detail | about | {"branch": name} | self._unmet(name)
            return self.step._replace(status=StepStatus(status), result=value, detail=detail)
        if self.has_expired:
            detail = detail | self._unmet()
            return self.step._replace(status=StepStatus.TIMED_OUT, detail=detail or None)
        return needed

    def _unmet(self, winner: str | None = None) -> dict[str, list[str]]:
        """The other executions that it awaited, which a fork would await again."""
        if self.wait.linked_child or self.wait.mapped:
            return {}  # a fork starts those anew
        others = (on for name, on in self.wait.branches.items() if name != winner)
        ids = [str(on) for on in others if isinstance(on, UUID)]
        return {"unmet": ids[:_MOST_UNMET]} if ids else {}


def gathered_member(name: str, status: str, value: str, task: str) -> str:
    return f'{json.dumps(name)}:{{"status":"{status}","result":{value},"task":{json.dumps(task)}}}'


def _gathered(outcomes: dict[str, _Outcome]) -> str:
    members = (
        gathered_member(name, it.status, it.value, it.detail["task"])
        for name, it in outcomes.items()
    )
    return "{" + ",".join(members) + "}"


def evaluate_waits(conn: sa.Connection, waits: Sequence[Wait], poll: float = 0) -> list[Answer]:
    """Open each wait if it is new, then decide it or leave it ready to be woken."""
    opened = save_steps(conn, [wait.opening() for wait in waits])
    answers: list[Answer] = [
        Undecided.SUSPEND if saved.verdict is Verdict.OK else saved.verdict for saved in opened
    ]
    evaluations = _read(
        conn, {n: wait for n, wait in enumerate(waits) if answers[n] is Undecided.SUSPEND}
    )
    for n in [n for n, one in evaluations.items() if one.step.status != StepStatus.WAITING]:
        answers[n] = evaluations.pop(n).step  # decided before, and the reply was lost
    for one in evaluations.values():
        if one.wait.mapped:
            one.unstarted = maps.unstarted(conn, one.wait.id, one.wait.key)
    for n in _await_targets(conn, evaluations):
        answers[n] = Verdict.BUSY
        del evaluations[n]
    _find_events(conn, evaluations)

    decided: dict[int, StoredStep] = {}
    needs: dict[int, int] = {}
    for n, evaluation in evaluations.items():
        if evaluation.is_searching:
            answers[n] = Verdict.BUSY
        elif isinstance(decision := evaluation.decide(), StoredStep):
            decided[n] = decision
        elif evaluation.unarmed():
            # An event that commits now would miss both this search and the subscription.
            answers[n], needs[n] = Verdict.BUSY, decision
        elif decision != evaluation.awaiting:
            needs[n] = decision
    # First, as a child that is cancelled below may be what another of these waits is counting on.
    _leave_counts(conn, [(evaluations[n], needed) for n, needed in needs.items()])
    maps.start_next(conn, [evaluations[n].wait.id for n in needs if evaluations[n].unstarted])
    for n in _cancel_late_children(conn, evaluations, decided, poll):
        answers[n] = Verdict.BUSY
        del decided[n]
    _store(conn, [(evaluations[n], step) for n, step in decided.items()])
    return [decided.get(n, answer) for n, answer in enumerate(answers)]


def _read_statement() -> Query:
    asked = batch(n=sa.Integer, id=sa.Uuid, key=sa.Text, keys=ARRAY(sa.Text))
    s = subscriptions.c
    step = lateral(
        sa.select(*STEP_COLUMNS).where(
            steps.c.execution_id == asked.c.id, steps.c.key == asked.c.key
        )
    )
    its_count = (executions.c.id == asked.c.id) & (executions.c.step_key == asked.c.key)
    count = lateral(sa.select(executions.c.awaiting).where(its_count))
    is_armed = s.armed_at.is_not(None) & (s.wait_key == asked.c.key)
    status = sa.case((came_in_time(s.ended_at, step.c.deadline), as_text(s.status)))
    copied = (s.task, s.ended_at, status, as_text(s.outcome))
    source = lateral(
        sa.select(s.key, s.source_id, is_armed.label("is_armed"), *copied).where(
            s.execution_id == asked.c.id, s.key == sa.any_(asked.c["keys"])
        )
    )
    return (
        sa.select(asked.c.n, (step.c.deadline <= NOW).is_(True), count, source, step)
        .join_from(asked, step, sa.true())
        .outerjoin(count, sa.true())
        .outerjoin(source, sa.true())
    )


_READ = _read_statement()


def _read(conn: sa.Connection, waits: dict[int, Wait]) -> dict[int, _Evaluation]:
    asked = [_member(wait) | {"n": n} for n, wait in waits.items()]
    evaluations: dict[int, _Evaluation] = {}
    for row in conn.execute(_READ, packed(asked)).all() if asked else ():
        n, is_over, awaiting, key, source_id, is_armed, task, ended_at, status, value, *step = row
        if n not in evaluations:
            evaluations[n] = _Evaluation(waits[n], StoredStep(*step), is_over, awaiting)
        if is_armed:
            evaluations[n].armed.add((key, source_id))
        if key is not None:
            evaluations[n].sources[key, source_id] = status and _Outcome(
                ended_at, status, value, {"execution": str(source_id), "task": task}
            )
    return evaluations


def _subscription_keys(wait: Wait) -> list[str]:
    return [wait.key, *(on.key for on in wait.branches.values() if isinstance(on, Interest))]


def _await_targets(conn: sa.Connection, evaluations: dict[int, _Evaluation]) -> set[int]:
    """Subscribe to the executions that are awaited. Returns the waits that have a busy one."""
    targets: list[dict[str, Any]] = [
        {"n": n, "id": evaluation.wait.id, "key": evaluation.wait.key, "source_id": target}
        for n, evaluation in evaluations.items()
        for target in evaluation.unsubscribed_targets()
    ]
    if not targets:
        return set()
    busy, unknown = await_results(conn, targets)
    grown = {n: evaluations[n].wait for n in {target["n"] for target in targets} - busy}
    for n, reread in _read(conn, grown).items():
        evaluations[n].sources = reread.sources
        evaluations[n].unknown_target = unknown.get(n)
    return busy


def _find_events(conn: sa.Connection, evaluations: dict[int, _Evaluation]) -> None:
    asked = [(each, interest) for each in evaluations.values() for interest in each.interests]
    found = consume.search(
        conn, [Sought(each.wait.id, on, each.step.deadline) for each, on in asked]
    )
    for (evaluation, interest), event in zip(asked, found, strict=True):
        evaluation.is_searching |= event.is_cut_short
        if event.id:
            evaluation.sources[interest.key, interest.pattern.fingerprint] = _Outcome(
                event.emitted_at, StepStatus.COMPLETED, event.payload, {"event": str(event.id)}
            )


def _cancel_late_children(
    conn: sa.Connection,
    evaluations: dict[int, _Evaluation],
    decided: dict[int, StoredStep],
    poll: float,
) -> list[int]:
    """Returns the waits whose child's tree is busy."""
    late = [
        (n, ending)
        for n, step in decided.items()
        if step.status == StepStatus.TIMED_OUT
        for ending in evaluations[n].late_children()
    ]
    verdicts = end(conn, [ending for _, ending in late], poll)
    return sorted({n for (n, _), it in zip(late, verdicts, strict=True) if it == Verdict.BUSY})


def _waits(**columns: Any) -> sa.CTE:
    members = batch(id=sa.Uuid, key=sa.Text, keys=ARRAY(sa.Text), **columns)
    return materialized(sa.select(members), "waits")


def _store_statement() -> sa.Update:
    waits = _waits(status=sa.Text, result=sa.Text, detail=JSONB, event_id=sa.Uuid)
    w, e, s = waits.c, executions.c, subscriptions.c
    closed = sa.delete(subscriptions).where(
        looked_up(s.execution_id, w.id), s.key == sa.any_(w["keys"])
    )
    # A count left at zero would end the run's next sleep at once.
    progressed = (
        sa.update(executions)
        .where(looked_up(e.id, w.id), (e.attempts + e.losses > ZERO) | e.awaiting.is_not(None))
        .values(attempts=ZERO, losses=ZERO, awaiting=sa.null())
    )
    taken = consume.take(sa.select(w.id, w.event_id, w.key).where(w.event_id.is_not(None)))
    return (
        sa.update(steps)
        .where(looked_up(steps.c.execution_id, w.id), steps.c.key == w.key)
        .values(status=w.status, result=as_json(w.result), detail=w.detail, ended_at=NOW)
        .add_cte(closed.cte("closed"), progressed.cte("progressed"), taken.cte("taken"))
    )


def _leave_counts_statement() -> sa.Update:
    waits = _waits(needed=sa.Integer)
    return (
        sa.update(executions)
        .where(looked_up(executions.c.id, waits.c.id))
        .values(step_key=waits.c.key, awaiting=waits.c.needed, has_dependents=sa.true())
        .add_cte(ARM.cte("armed"))
    )


_STORE, _LEAVE_COUNTS = _store_statement(), _leave_counts_statement()


def _member(wait: Wait) -> dict[str, Any]:
    return {"id": wait.id, "key": wait.key, "keys": _subscription_keys(wait)}


def _store(conn: sa.Connection, decisions: list[tuple[_Evaluation, StoredStep]]) -> None:
    members = [
        _member(evaluation.wait)
        | {"status": step.status.value, "result": step.result, "detail": step.detail}
        | {"event_id": (step.detail or {}).get("event")}
        for evaluation, step in decisions
    ]
    for chunk in chunks(members, "result"):
        conn.execute(_STORE, packed(chunk))


def _leave_counts(conn: sa.Connection, needs: list[tuple[_Evaluation, int]]) -> None:
    if needs:
        members = [_member(each.wait) | {"needed": needed} for each, needed in needs]
        arming = [
            on.row(each.wait.id) | {"wait_key": each.wait.key}
            for each, _ in needs
            for on in each.unarmed()
        ]
        conn.execute(_LEAVE_COUNTS, packed(members) | packed(arming, "subscribed"))
