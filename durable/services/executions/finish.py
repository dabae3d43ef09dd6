"""The one way that an execution ends: settled, cancelled, superseded, timed out or dropped."""

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from durable.models import Cause, Status, StepKind, StepStatus
from durable.models.execution import KEPT
from durable.services.executions import followups, maps
from durable.services.executions.fence import Verdict, claims, fenced, may_go_on
from durable.services.executions.lock import SUCCESSOR, WAITER, Affected, lock_affected
from durable.services.executions.remove import remove_if_due
from durable.services.executions.timers import TimerChanges, TimerPlan, change_timers, plan_timers
from durable.services.executions.turns import NewState, give_up_turns, passing_turns
from durable.services.executions.wake import came_in_time, count_down
from durable.sql.contention import Busy
from durable.sql.expressions import (
    ADDRESS,
    NOW,
    ONE,
    ZERO,
    Column,
    Executor,
    Query,
    Row,
    among_names,
    as_json,
    batch,
    found,
    inline,
    interval,
    lateral,
    looked_up,
    materialized,
    outcome_of,
    packed,
    seconds,
    subselect,
    unindexed,
)
from durable.sql.tables import executions, steps, subscriptions, tasks
from durable.tasks import EndPolicy
from durable.values.failures import Failure

POLL = 0.5  # seconds for which a lone ending may keep its locks while it tries for the rest


class Ending(NamedTuple):
    """With a `token` it is a handler's own outcome. Without, a running execution is flagged."""

    id: UUID
    status: Status
    token: int | None = None
    result: str | None = None
    end_policy: EndPolicy | None = None  # by default, as the task was last registered
    failure: Failure | None = None
    attempts: int | None = None
    step_key: str | None = None
    cause: Cause | None = None
    after: str | None = None  # the last step that the run has stored
    last_error: str | None = None  # what `failure` traces, when its `error` is a reason to stop
    state: NewState | None = None  # of its entity, if it completes
    timers: TimerChanges | None = None  # likewise
    streamed: int | None = None  # as in a `Fence`
    has_doubts: bool = False  # it completes, though a step is in doubt
    permanent_error: str | None = None  # as its waiters will rebuild it
    has_a_turn: bool = False


class Stopped(NamedTuple):
    """A run that has obeyed its flag, which supplies the status and the reason."""

    id: UUID
    token: int
    end_policy: EndPolicy | None
    failure: Failure | None  # what it was failing with meanwhile
    step_key: str | None


def end(conn: sa.Connection, endings: Sequence[Ending | Stopped], poll: float = 0) -> list[Verdict]:
    """OK where this call decided the end, BUSY where it was deferred, and otherwise GONE."""
    verdicts = [Verdict.OK] * len(endings)
    asked = {n: it.timers for n, it in enumerate(endings) if isinstance(it, Ending) and it.timers}
    timers = plan_timers(conn, asked)
    # The ticks that a call drops end with it, or else it waits for them.
    drops = [(n, _dropped(*tick)) for n, it in timers.items() for tick in it.dropped.items()]
    roots = [
        {"n": n, "id": root.id, "token": root.token, "cascades": _cascades(root)}
        for n, root in enumerate([*endings, *(tick for _, tick in drops)])
    ]
    sets, deferred = lock_affected(conn, roots, poll)
    deferred |= asked.keys() - timers.keys()
    deferred |= {n for place, (n, _) in enumerate(drops, len(endings)) if place in deferred}
    plan = _Plan()
    for n, ending in enumerate(endings):
        if n in deferred:
            verdicts[n] = Verdict.BUSY
        elif not plan.add_root(ending, sets.get(n, [])):
            verdicts[n] = Verdict.GONE
    # A call that was told to stop has another fate than the ending that it asked for.
    plan.timers = {n: it for n, it in timers.items() if plan.fates.get(endings[n].id) is endings[n]}
    for place, (n, tick) in enumerate(drops, len(endings)):
        is_dropped = n in plan.timers and plan.add_root(tick, sets.get(place, []))
        verdicts.append(Verdict.OK if is_dropped else Verdict.GONE)
    # Only now the cascades, so that a child which ends in this batch keeps its own outcome.
    for n, rows in sets.items():
        if verdicts[n] == Verdict.OK:
            plan.add_descendants(rows)
    plan.carry_out(conn)
    return verdicts[: len(endings)]


def _dropped(tick: UUID, why: str) -> Ending:
    reason = Failure(f"Cancelled: {why}")
    return Ending(tick, Status.CANCELLED, failure=reason, cause=Cause.REPLACED)


def _cascades(root: Ending | Stopped) -> bool:
    return isinstance(root, Stopped) or root.status != Status.COMPLETED


def end_or_raise(conn: sa.Connection, endings: Sequence[Ending]) -> list[bool]:
    """Whether this call decided each end. Raises Busy."""
    verdicts = end(conn, endings, POLL * random.uniform(0.5, 1))
    if Verdict.BUSY in verdicts:
        busy = endings[verdicts.index(Verdict.BUSY)].id
        raise Busy(f"execution {busy}, or one that is linked to it or waits for it,")
    return [verdict == Verdict.OK for verdict in verdicts]


class _Plan:
    """What becomes of each locked row."""

    def __init__(self) -> None:
        self.fates: dict[UUID, Ending] = {}
        self.rows: dict[UUID, Affected] = {}
        self.waiters: set[UUID] = set()
        self.successors: dict[UUID, UUID] = {}
        self.cancelled_children: dict[UUID, list[UUID]] = {}
        self.timers: dict[int, TimerPlan] = {}

    def add_root(self, ending: Ending | Stopped, rows: list[Affected]) -> bool:
        row = next((row for row in rows if row.depth == 0), None)
        if row is None or row.ended_at or row.id in self.fates:
            return False
        if ending.token is None:
            if row.stop_status:
                return False
        elif ending.token != row.claim_token:
            return False
        elif row.stop_status:
            ending = _overruled(ending, row, row.stop_status)
        assert isinstance(ending, Ending)  # the flag was read under this transaction's lock
        self.fates[row.id], self.rows[row.id] = ending, row
        return True

    def add_descendants(self, rows: list[Affected]) -> None:
        for row in sorted(rows, key=lambda row: row.depth):
            if row.depth == WAITER:
                self.waiters.add(row.id)
            if row.depth == SUCCESSOR and not row.ended_at:
                self.successors[row.id] = row.after_id
            if row.depth <= 0 or row.id in self.fates or row.stop_status:
                continue
            parent = self.fates.get(row.parent_id)
            if parent and parent.failure:
                reason = Failure(parent.failure.error)
                cancelled = Ending(row.id, Status.CANCELLED, failure=reason, cause=Cause.PARENT)
                self.fates[row.id], self.rows[row.id] = cancelled, row
                self.cancelled_children.setdefault(parent.id, []).append(row.id)

    def carry_out(self, conn: sa.Connection) -> None:
        flagged: list[Ending] = []
        ended: list[Ending] = []
        for fate in self.fates.values():
            still_running = fate.token is None and self.rows[fate.id].claim_token is not None
            (flagged if still_running else ended).append(fate)
        if flagged:
            conn.execute(_FLAG, packed([self._record(fate) for fate in flagged]))
        undone = {f.id for f in ended if f.status != Status.COMPLETED and self.rows[f.id].runs}
        effects = followups.compensable_steps(conn, undone)
        in_doubt = {
            step.id
            for step in effects
            if step.status == StepStatus.STARTED and not self.rows[step.id].last_try
        }
        effects += followups.steps_in_doubt(conn, [f.id for f in ended if f.has_doubts])
        if in_doubt:
            conn.execute(
                _GRANT_LAST_TRY, packed([self._record(self.fates[id_]) for id_ in in_doubt])
            )
        if ended := [fate for fate in ended if fate.id not in in_doubt]:
            self._end(conn, ended, [step for step in effects if step.id not in in_doubt])

    def _end(self, conn: sa.Connection, ended: list[Ending], effects: list[Row]) -> None:
        unknown = {self.rows[fate.id].task for fate in ended if fate.end_policy is None}
        registered = _registered_policies(conn, unknown)
        policy = {f.id: f.end_policy or registered[self.rows[f.id].task] for f in ended}
        keep = {fate.id: _keep(fate.status, policy[fate.id]) for fate in ended}
        conn.execute(_END, packed([self._record(fate) | {"keep": keep[fate.id]} for fate in ended]))

        maps.start_next(conn, self.waiters)
        calls = [fate for fate in ended if self.rows[fate.id].entity]
        give_up_turns(
            conn,
            {call.id: call.state for call in calls if call.status == Status.COMPLETED},
            [call.id for call in calls if call.status != Status.COMPLETED],
        )
        change_timers(conn, list(self.timers.values()))
        last_compensations = compensate(conn, effects)
        followups.send_dead_letters(
            conn,
            {
                fate.id: target
                for fate in ended
                if fate.status == Status.FAILED and fate.cause != Cause.SUPERSEDE
                if (target := policy[fate.id].dead_letter)
            },
        )
        blockers = {f.id: last_compensations.get(f.id, self.rows[f.id].after_id) for f in ended}
        followups.pass_turn_on(conn, self.successors, blockers)
        expired = [f.id for f in ended if keep[f.id] == 0 or self.rows[f.id].remove_at]
        remove_if_due(conn, expired)

    def _record(self, fate: Ending) -> dict[str, Any]:
        if fate.failure is None:
            return {"id": fate.id, "status": fate.status.value, "result": fate.result}
        return {
            "id": fate.id,
            "status": fate.status.value,
            "attempts": fate.attempts,
            "step_key": fate.step_key,
            "cause": fate.cause and fate.cause.value,
            "last_error": fate.last_error,
            "permanent_error": fate.permanent_error,
            "cancelled_children": self.cancelled_children.get(fate.id),
            **fate.failure._asdict(),
        }


def compensate(conn: sa.Connection, effects: Sequence[Row]) -> dict[UUID, UUID]:
    """Undo these steps of locked executions. Returns the last compensation that each will run."""
    last, notices = followups.start_compensations(conn, effects)
    end(conn, [Ending(id_, Status.FAILED, failure=why) for id_, why in notices.items()])
    return last


def _overruled(own: Ending | Stopped, row: Affected, status: Status) -> Ending:
    """A run's outcome gives way to its flag. If it failed, that is kept beside the reason."""
    ending = Ending(row.id, status, own.token, None, own.end_policy, cause=row.stop_cause)
    if row.last_try or not (own.failure and own.failure.error_type):
        return ending._replace(failure=Failure(row.error))
    failure = own.failure._replace(error=row.error)
    return ending._replace(failure=failure, last_error=own.failure.error, step_key=own.step_key)


def _keep(status: Status, policy: EndPolicy) -> float | None:
    return seconds(
        policy.remove_on_complete if status == Status.COMPLETED else policy.remove_on_fail
    )


_END_POLICIES = sa.select(tasks.c.name, *(tasks.c[name] for name in EndPolicy._fields)).where(
    among_names(tasks.c.name, "tasks")
)


def _registered_policies(conn: sa.Connection, names: set[str]) -> dict[str, EndPolicy]:
    rows: Iterable[Row] = conn.execute(_END_POLICIES, {"p_tasks": list(names)}) if names else []
    return dict.fromkeys(names, EndPolicy()) | {name: EndPolicy(*policy) for name, *policy in rows}


def _stamp(rows: sa.FromClause, status: Column, now: Column, **values: Column) -> sa.Update:
    held = ("worker_id", "claim_token", "stop_status", "awaiting", "step_key")
    cleared = (*held, "blocked_reason", "blocked_by", *Failure._fields)
    remove_at = sa.func.coalesce(executions.c.remove_at, now + interval(rows.c.keep))
    return (
        sa.update(executions)
        .where(looked_up(executions.c.id, rows.c.id))
        .values(
            {
                **dict.fromkeys(cleared, sa.null()),
                "status": status,
                "result": as_json(rows.c.result),
                "ready": sa.false(),
                "last_try": sa.false(),
                "ended_at": now,
                "remove_at": subselect(remove_at),
                **values,
            }
        )
    )


def _has_nobody_to_tell(members: sa.FromClause) -> Column:
    """Children do not concern a completion. This statement's snapshot is enough to go by, if it
    has the very row that was locked: a waiter or a successor that came later would have updated it.
    """
    m, s, other = members.c, subscriptions.c, executions.alias("other")
    is_unchanged = (other.c.id == m.id) & (m.row_ctid == ADDRESS)
    follows = (other.c.after_id == m.id) & unindexed(other.c.ended_at.is_(None))
    awaits = (s.source_id == m.id) & s.status.is_(None)

    def some(condition: Column) -> Column:
        return found(sa.select(ONE).where(condition).correlate(members))

    return ~some(awaits) & ~some(s.execution_id == m.id) & ~some(follows) & some(is_unchanged)


def _complete_standalone_statement(*, of_calls: bool) -> Query:
    """A row for each member that it leaves, and an empty one if it has passed a turn on."""
    columns = ("has_dependents", "remove_at", "last_try", "entity")
    asked = claims(result=sa.Text, keep=sa.Double, **{"state": sa.Text} if of_calls else {})
    m = (members := fenced(asked, *columns, "entity_id" if of_calls else ADDRESS)).c
    is_plain = may_go_on(members) & ~m.row_last_try & m.row_remove_at.is_(None)
    is_standalone = sa.case(
        (
            ~is_plain | (m.row_entity.is_(None) if of_calls else m.row_entity.is_not(None)),
            sa.false(),
        ),
        # Citus takes no `ctid` in a statement that inserts.
        (m.row_has_dependents, sa.false() if of_calls else _has_nobody_to_tell(members)),
        else_=sa.true(),
    )
    kept = [m.n, m.id, m.result, m.keep, m.now, is_standalone.label("is_standalone")]
    if of_calls:
        kept += m.state, m.row_entity.label("entity"), m.row_entity_id.label("entity_id")
    j = (judged := materialized(sa.select(*kept), "judged")).c
    completed = _stamp(judged, inline(Status.COMPLETED), j.now).where(j.is_standalone)
    left = sa.select(j.n).where(~j.is_standalone)
    if not of_calls:
        return left.add_cte(completed.cte("completed"))
    has_passed, writes = passing_turns(
        materialized(sa.select(judged).where(j.is_standalone), "calls")
    )
    both = sa.union_all(left, sa.select(sa.null()).where(has_passed))
    return sa.select(both.subquery()).add_cte(completed.cte("completed"), *writes)


_COMPLETE_STANDALONE = [_complete_standalone_statement(of_calls=it) for it in (False, True)]


class Standalone(NamedTuple):
    left: list[int]
    has_passed_a_turn: bool


def complete_standalone(conn: Executor, endings: Mapping[int, Ending]) -> Standalone:
    """A short cut for completions that nobody awaits or follows. It leaves the keys of the rest."""
    rest: list[int | None] = []
    members: tuple[list[dict[str, Any]], ...] = [], []  # without a turn, and with one
    for n, ending in endings.items():
        policy, state = ending.end_policy, ending.state
        if (
            ending.status is not Status.COMPLETED
            or policy is None
            or (state is not None and not (state.text and ending.has_a_turn))
            or ending.timers is not None
            or ending.has_doubts
            or (keep := seconds(policy.remove_on_complete)) == 0
        ):
            rest.append(n)
        else:
            member = {"n": n, "id": ending.id, "token": ending.token, "result": ending.result}
            if ending.after or ending.streamed or keep:  # even a null takes the server time to read
                member.update(after=ending.after, streamed=ending.streamed, keep=keep)
            if state:
                member["state"] = state.text
            members[ending.has_a_turn].append(member)
    for statement, its in zip(_COMPLETE_STANDALONE, members, strict=True):
        if its:
            rest += [n for (n,) in conn.execute(statement, packed(its)).all()]
    return Standalone([n for n in rest if n is not None], None in rest)


_fates = batch(
    id=sa.Uuid,
    status=sa.Text,
    result=sa.Text,
    error=sa.Text,
    error_type=sa.Text,
    traceback=sa.Text,
    attempts=sa.Integer,
    step_key=sa.Text,
    cause=sa.Text,
    last_error=sa.Text,
    permanent_error=sa.Text,
    cancelled_children=ARRAY(sa.Uuid),
    keep=sa.Double,
)


def _why_it_stops() -> dict[str, Column]:
    """A bare reason, such as a cancel's, leaves on record the failure that was being retried."""
    f, e = _fates.c, executions.c
    is_reason = f.error.is_not(None) & f.error_type.is_(None)
    was_flagged, was_failing = e.stop_status.is_not(None), e.attempts > ZERO

    def kept(name: str, if_failing: Column) -> Column:
        earlier = sa.case((was_flagged, e[name]), (was_failing, if_failing))
        return sa.case((is_reason, earlier), else_=f[name])

    return {
        "error": f.error,
        "last_error": kept("last_error", e.error),
        "error_type": kept("error_type", e.error_type),
        "traceback": kept("traceback", e.traceback),
        "permanent_error": sa.case(
            (is_reason & was_flagged, e.permanent_error), else_=as_json(f.permanent_error)
        ),
        "step_key": kept("step_key", sa.case((~e.resuming, e.step_key))),
        "attempts": sa.func.coalesce(f.attempts, e.attempts),
        "stop_cause": f.cause,
        "cancelled_children": sa.func.array_cat(e.cancelled_children, f.cancelled_children),
    }


_FLAG = (
    sa.update(executions)
    .where(looked_up(executions.c.id, _fates.c.id))
    .values(stop_status=_fates.c.status, **_why_it_stops())
)
_GRANT_LAST_TRY = _FLAG.values(
    **dict.fromkeys(("worker_id", "claim_token", "awaiting", "blocked_reason"), sa.null()),
    **dict.fromkeys(("last_try", "resuming"), sa.true()),
    ready=executions.c.line_at.is_(None) & executions.c.after_id.is_(None),
    status=inline(Status.PENDING),
    run_at=NOW,
    reruns=ZERO,
)


def _ended() -> sa.CTE:
    e = executions.c
    stamp = _stamp(_fates, _fates.c.status, NOW, **_why_it_stops())
    return stamp.returning(
        e.id, e.status, e.ended_at, e.has_dependents, outcome_of(executions).label("outcome")
    ).cte("ended")


# By key, a plan may read all of a waiter's subscriptions, or all of a target's, to find each one.
# The address holds, since only the holder of a waiter's lock changes its subscriptions.
_addressed = subscriptions.to_metadata(sa.MetaData())
_addressed.append_column(sa.Column("ctid", system=True))


def _told(ended: sa.CTE) -> sa.CTE:
    """The subscriptions that await these, each with whether its wait `is_decided` by that alone."""
    s, w, e = _addressed.c, steps.c, ended.c
    awaiting = sa.select(s.execution_id, s.key, s.wait_key, s.ctid.label("address"))
    waiter = lateral(
        awaiting.where(e.has_dependents, s.source_id == e.id, s.status.is_(None)), "waiter"
    )
    # The commonest wait is decided here, which spares the parent a round trip when it resumes.
    is_decided = (e.status == inline(Status.COMPLETED)) & found(
        sa.select(ONE).where(
            w.execution_id == waiter.c.execution_id,
            w.key == waiter.c.key,
            w.kind == inline(StepKind.INVOKE_AND_WAIT),
            w.status == inline(StepStatus.WAITING),
            came_in_time(e.ended_at, w.deadline),
        )
    )
    # One statement must not change a row twice, so waiters that end here too are left out.
    survives = waiter.c.execution_id.not_in(sa.select(ended.alias("also_ended").c.id))
    told = sa.select(waiter, e.status, e.outcome, e.ended_at, is_decided.label("is_decided"))
    return materialized(told.join_from(ended, waiter, sa.true()).where(survives), "told")


def _resolved_waits(told: sa.CTE) -> list[sa.CTE]:
    t = told.c
    its = _addressed.c.ctid == t.address
    copied = sa.update(_addressed).where(its, ~t.is_decided)
    decided = sa.update(steps).where(
        looked_up(steps.c.execution_id, t.execution_id), steps.c.key == t.key, t.is_decided
    )
    return [
        copied.values(status=t.status, outcome=t.outcome, ended_at=t.ended_at).cte("copied"),
        decided.values(status=t.status, result=t.outcome, ended_at=t.ended_at).cte("decided"),
        sa.delete(_addressed).where(its, t.is_decided).cte("spent"),
    ]


def _closed_subscriptions(ended: sa.CTE) -> sa.CTE:
    theirs = looked_up(subscriptions.c.execution_id, ended.c.id)
    is_spent = (subscriptions.c.key != inline(KEPT)) | (ended.c.status == inline(Status.COMPLETED))
    closed = sa.delete(subscriptions).where(ended.c.has_dependents, theirs, is_spent)
    return closed.cte("closed_subscriptions")


def _end_statement() -> sa.Update:
    ended = _ended()
    told = _told(ended)
    return count_down(told).add_cte(*_resolved_waits(told), _closed_subscriptions(ended))


_END = _end_statement()
