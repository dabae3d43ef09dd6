"""What one execution is doing, as the words that follow its name."""

from collections.abc import Sequence
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models import Role, Status, StepKind, StepStatus
from durable.models.execution import SNOOZED, UNTIL_RESUMED, step_of, was_dismissed, was_paused
from durable.services.entities.lines import MOST_COUNTED, count_ahead
from durable.services.events import consume
from durable.services.events.consume import Interest
from durable.services.executions.maps import count_unstarted
from durable.services.executions.rewind import IS_BACKING_OFF
from durable.services.queries.explain.holds import why_held, why_limited
from durable.services.queries.explain.wording import awaited_event, brief, quoted, worker_name
from durable.services.queries.overview import WorkerInfo, list_workers
from durable.sql.expressions import Row, now, parameter
from durable.sql.tables import executions, steps, subscriptions
from durable.values.display import counted, stamp
from durable.values.lazy import cached_property
from durable.values.matching import Pattern

_MOST_BRANCHES = 3  # that are named

_e, _s = executions.c, subscriptions.c
_UNREAD = ("payload", "result", "traceback", "permanent_error", "progress", "deadline")
_READ = (
    sa.select(*(column for column in _e if column.name not in _UNREAD))
    .add_columns(steps.c.kind, steps.c.deadline, _e.deadline.label("fails_at"))
    .outerjoin_from(
        executions, steps, (steps.c.execution_id == _e.id) & (steps.c.key == _e.step_key)
    )
    .where(_e.id == parameter("id", sa.Uuid))
)
_BRANCHES = (
    sa.select(_s.key, _s.source_id, _s.task, _s.status, _s.event, _s.tags, _s.since)
    .add_columns(_s.match)
    .where(_s.execution_id == parameter("id", sa.Uuid), _s.wait_key == parameter("key"))
    .order_by(_s.key, _s.source_id)
)
_IN_DOUBT = sa.select(steps.c.key).where(
    steps.c.execution_id == parameter("id", sa.Uuid),
    steps.c.status == StepStatus.STARTED,
    steps.c.compensate.is_not(None),
)

_NEXT_BACKOFF = (
    sa.select(steps.c.key, steps.c.deadline, steps.c.result, steps.c.detail, sa.func.count().over())
    .where(steps.c.execution_id == parameter("id", sa.Uuid), IS_BACKING_OFF)
    .order_by(steps.c.deadline)
    .limit(1)
)


class Clause(NamedTuple):
    text: str
    leads_on: bool = False  # it ends by naming the next execution of the chain
    aside: str | None = None  # a sentence to follow it


class Narrator:
    def __init__(self, conn: sa.Connection) -> None:
        self._conn = conn
        self.now = now(conn)

    def read(self, execution_id: UUID) -> Row | None:
        return self._conn.execute(_READ, {"p_id": execution_id}).first()

    def describe(self, row: Row, following: Row | None) -> Clause:
        if row.ended_at:
            return self._ended(row, following)
        if not was_paused(row):
            return self._open(row, following)
        paused = f"has been paused since {stamp(row.paused_at, self.now)}"
        parent = self.read(row.parent_id) if row.role == Role.LINKED else None
        if parent and parent.paused_at == row.paused_at:
            paused += f", with its parent {parent.id}"
        if row.status == Status.RUNNING:
            return Clause(f"{paused}, and stops before its next step; it {self._running(row)}")
        if row.ready or row.run_at == UNTIL_RESUMED:
            return Clause(f"{paused}, and {self._when_resumed(row)}")
        clause = self._open(row, following)
        return clause._replace(text=f"{paused}; it {clause.text}")

    def _when_resumed(self, row: Row) -> str:
        text = f"{'goes on' if row.runs else 'starts'} when it is resumed"
        if row.blocked_reason:
            return f"{text}, unless it is still blocked because {brief(row.blocked_reason, 900)}"
        return f"{text} (its last try ended in {brief(row.error)})" if row.error else text

    def _open(self, row: Row, following: Row | None) -> Clause:
        if row.status == Status.RUNNING:
            return Clause(self._running(row))
        if row.status == Status.WAITING:
            return self._waiting(row, following)
        if row.line_at and row.line_at <= self.now:
            return self._in_line(row, following)
        if row.after_id is None:
            return Clause(self._pending(row))
        if following and following.id == row.after_id:
            return Clause(f"may not start before the end of {_named(following)}", leads_on=True)
        return Clause(f"may not start before the end of execution {row.after_id}")

    @cached_property
    def _workers(self) -> list[WorkerInfo]:
        return list_workers(self._conn)

    def _ended(self, row: Row, following: Row | None) -> Clause:
        at = stamp(row.ended_at, self.now)
        text = f"completed at {at}" if row.status == Status.COMPLETED else _unsuccessful(row, at)
        if was_dismissed(row):
            return Clause(f"{text}; it has been dismissed, so it counts as settled by hand")
        if following and following.role == Role.COMPENSATION and following.parent_id == row.id:
            what = "a step that is in doubt" if row.status == Status.COMPLETED else "it"
            return Clause(f"{text}; undoing {what} falls to {_named(following)}", leads_on=True)
        return Clause(text)

    def _running(self, row: Row) -> str:
        owner = next((worker for worker in self._workers if worker.id == row.worker_id), None)
        if owner and owner.alive:
            text = f"is running in {worker_name(owner)}"
            if row.last_try:
                text += f", {self._last_try(row)}"
            elif row.stop_status:
                text += f", and stops at its next ctx call: {brief(row.error or 'no reason')}"
            return text
        name = worker_name(owner) if owner else f"worker {row.worker_id}"
        text = f"was running in {name}, which has lost its lease, so a takeover is due"
        if not any(worker.alive for worker in self._workers):
            return f"{text}, but no worker is alive to make it"
        return text

    def _waiting(self, row: Row, following: Row | None) -> Clause:
        step, is_sleep = f"at step {quoted(row.step_key)}", row.kind == StepKind.SLEEP
        if (limited := why_limited(self._conn, row, self.now)) or not step_of(row):
            return Clause(f"is waiting {limited or 'for a limit'}", aside=self._backoff(row))
        if row.deadline and row.deadline <= self.now:
            what = "was due to wake" if is_sleep else "was due to time out"
            return Clause(f"{what} {step} at {stamp(row.deadline, self.now)}{self._outlook(row)}")
        until = f"until {stamp(row.deadline, self.now)}" if row.deadline else "with no timeout"
        if is_sleep:
            return Clause(f"is sleeping {step} {until}")

        branches = self._conn.execute(_BRANCHES, {"p_id": row.id, "p_key": row.step_key}).all()
        if arrived := self._arrived(row, branches):
            return Clause(f"has been sent the {arrived} that it awaits {step}{self._outlook(row)}")
        unmet = [branch for branch in branches if branch.status is None]
        others = [each for each in unmet if not following or each.source_id != following.id]
        last = None
        if following and len(others) < len(unmet):
            last = f"{'its child ' * (following.parent_id == row.id)}{_named(following)}"
        later = count_unstarted(self._conn, row.id, row.step_key)
        if row.kind == StepKind.WAIT_FOR_ALL and len(branches) + later > 1:
            what = f"{len(unmet) + later:,} of {len(branches) + later:,} executions"
            what += f" ({later:,} not yet started)" if later else ""
            what += f", {'among them' if others else 'namely'} {last}" if last else ""
        else:
            named = [_branch(each) for each in others[:_MOST_BRANCHES]]
            if more := len(others) - len(named):
                named.append(counted(more, "other"))
            what = " or ".join([*named, last] if last else named) or "an outcome that has just come"
        return Clause(
            f"is waiting {step}, {until}, for {what}", last is not None, self._failed(branches)
        )

    def _backoff(self, row: Row) -> str | None:
        """Of the step that is due first, among those beside one that waits for a limit."""
        if (first := self._conn.execute(_NEXT_BACKOFF, {"p_id": row.id}).first()) is None:
            return None
        key, due_at, failure, detail, count = first
        at, is_due = stamp(due_at, self.now), due_at <= self.now
        if failure["error_type"] == SNOOZED:
            text = f"{'has snoozed' if is_due else 'is snoozing'} until {at}"
        else:
            text = f"has been due a retry since {at}" if is_due else f"is backing off until {at}"
            tries = counted(detail["attempts"], "failed attempt")
            text += f" after {tries} ({brief(failure['error'])})"
        text += self._outlook(row) if is_due else ""
        later = f"; {counted(count - 1, 'other step')} will be tried later" if count > 1 else ""
        return f"Its step {quoted(key)} {text}{later}"

    def _failed(self, branches: Sequence[Row]) -> str | None:
        """Those of a gather that have failed already, while it waits for the rest."""
        if not (failed := [each for each in branches if each.status == Status.FAILED]):
            return None
        first = self.read(failed[0].source_id)
        why = f": {brief(first.error)}" if first and first.error else ""
        if len(failed) == 1:
            return f"Of the others, {_branch(failed[0])} has failed{why}"
        return f"Of the others, {len(failed):,} have failed, such as {_branch(failed[0])}{why}"

    def _arrived(self, row: Row, branches: Sequence[Row]) -> str | None:
        """An event that would end the wait, but that no worker has delivered yet."""
        wanted = [each for each in branches if each.event]
        asked = [
            consume.Sought(
                row.id, Interest(each.key, Pattern(each.event, None, each.tags), each.since)
            )
            for each in wanted
        ]
        found = zip(wanted, consume.oldest_unread(self._conn, asked), strict=True)
        return next((_branch(branch) for branch, event in found if event), None)

    def _in_line(self, row: Row, following: Row | None) -> Clause:
        entity = f"{row.entity} {quoted(row.entity_id)}"
        if following is None:
            return Clause(f"is next in line at {entity}{self._outlook(row)}")
        ahead = count_ahead(self._conn, row)
        place = f"has {'at least ' * (ahead == MOST_COUNTED)}{counted(ahead, 'call')} ahead of it"
        led_by = "namely" if ahead == 1 else "led by"
        return Clause(f"{place} at {entity}, {led_by} {_named(following)}", leads_on=True)

    def _pending(self, row: Row) -> str:
        at, is_due = stamp(row.run_at, self.now), row.ready or row.run_at <= self.now
        outlook = self._outlook(row) if is_due else ""
        if row.last_try:
            return f"has been due to run since {at}, {self._last_try(row)}{outlook}"
        if row.blocked_reason:
            again = "is due another try" if is_due else f"is tried again at {at}"
            return f"is blocked because {brief(row.blocked_reason, 900)}; it {again}{outlook}"
        if row.error_type == SNOOZED and not row.resuming:
            return (
                f"{'has snoozed' if is_due else 'is snoozing'}{_in_step(row)} until {at}{outlook}"
            )
        if row.attempts and row.error and not row.resuming:
            failure = f"{counted(row.attempts, 'failed attempt')}{_in_step(row)}"
            state = f"has been due a retry since {at}" if is_due else f"is backing off until {at}"
            return f"{state} after {failure} ({brief(row.error)}){outlook}"
        is_in_a_step = row.step_key and row.step_key == row.backoff_key
        if row.error and row.resuming and (is_in_a_step or (row.reruns and not row.step_key)):
            what = f"step {quoted(row.step_key)}" if row.step_key else "its handler"
            again = f"is due to run {what} again at {at}"
            return f"{again}, as the database failed it ({brief(row.error)}){outlook}"
        verb = "resume" if row.runs else "start"
        if row.line_at:
            return f"joins the line of {row.entity} {quoted(row.entity_id)} at {at}"
        if not is_due:
            return f"is due to {verb} at {at}"
        lost = f" after losing {counted(row.losses, 'worker')}" if row.losses else ""
        return f"has been due to {verb} since {at}{lost}{outlook}"

    def _last_try(self, row: Row) -> str:
        key = self._conn.scalar(_IN_DOUBT, {"p_id": row.id})
        to = f"only to learn whether step {quoted(key)} took effect" if key else "only to stop"
        return f"{to}, and then ends as {row.stop_status} ({brief(row.error or 'no reason')})"

    def _outlook(self, row: Row) -> str:
        if was_paused(row):
            return ", but must first be resumed"
        reason = why_held(self._conn, row, self._workers, self.now)
        return f", but {reason}" if reason else ", and a worker is about to take it"


def _unsuccessful(row: Row, at: str) -> str:
    text = f"was cancelled at {at}"
    if row.status == Status.FAILED:
        tries = f" after {row.attempts} attempts" if row.attempts > 1 else ""
        text = f"failed{_in_step(row)} at {at}{tries}"
    text += f": {brief(row.error or 'no reason')}"
    if row.last_error:
        where = _in_step(row) if row.status == Status.CANCELLED else ""
        text += f" (it had been failing{where}: {brief(row.last_error)})"
    return text


def _named(row: Row) -> str:
    return f"{quoted(row.task)} {row.id}"


def _in_step(row: Row) -> str:
    return f" in step {quoted(row.step_key)}" if step_of(row) else ""


def _branch(branch: Row) -> str:
    if branch.event is None:
        return f"{quoted(branch.task)} {branch.source_id}"
    return awaited_event(branch.event, branch.match)
