"""An execution's steps as people read them: how each stands, and what it concerns."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.models import NOTES, STARTS_CHILDREN, Execution, Status, StepKind, StepStatus
from durable.models.execution import OVERLAPPING, SNOOZED, due_time, step_of
from durable.services.executions.maps import MAP_WAIT, count_unstarted
from durable.services.queries.excerpts import LONGEST_VALUE, STEPS_A_PAGE, step_page
from durable.services.queries.explain.wording import awaited_event, limit_name, quoted
from durable.services.queries.overview import executions_by_id
from durable.sql import expressions
from durable.sql.expressions import Row, as_text
from durable.sql.tables import limits, permits, steps, subscriptions
from durable.values.display import clock_time, counted

_MOST_NAMED = 3  # executions or events, for one step
_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_GATHERS = (StepKind.WAIT_FOR_ALL, StepKind.AS_COMPLETED)
_WAITS = {StepKind.SLEEP, StepKind.INVOKE_AND_WAIT, StepKind.AS_COMPLETED} | {
    kind for kind in StepKind if kind.startswith("wait_")
}
_s, _w = steps.c, subscriptions.c


@dataclass
class Entry:
    label: str
    state: str  # a step's status, or "queued", "running", "in doubt", "retrying" or "abandoned"
    start: datetime
    end: datetime
    step: Row | None = None
    until: datetime | None = None  # when what is still going on is due to end
    is_nested: bool = False  # a branch of a `parallel`, or a page of an `as_completed`
    summary: str = ""  # what it awaits, started or gathered
    value: str | None = None  # as stored
    error: str | None = None
    traceback: str | None = None
    concerns: list[UUID] = field(default_factory=list)
    others: list[Execution] = field(default_factory=list)  # those of `concerns` that are stored

    @property
    def length(self) -> timedelta:
        return max(self.end - self.start, timedelta(0))

    @property
    def is_wait(self) -> bool:
        return self.state == "waiting" or (self.step is not None and self.step.kind in _WAITS)

    @property
    def is_work(self) -> bool:
        return self.step is not None and self.step.kind not in NOTES


class Timeline(NamedTuple):
    entries: list[Entry]
    earlier: int  # how many steps come before these


def timeline(
    conn: sa.Connection, execution: Row, before: int | None = None, limit: int = STEPS_A_PAGE
) -> Timeline:
    """Its last steps, or the last of those before a position."""
    page, reader = step_page(conn, execution.id, before, limit), _Reader(conn, execution)
    entries = reader.entries_of(page.steps)
    if not page.earlier:
        started_at = execution.started_at or reader.end
        entries.insert(0, Entry("queued", "queued", execution.created_at, started_at))
    if before is None and not execution.ended_at:
        reader.add_unstored(entries)
    wanted = {id_ for entry in entries for id_ in entry.concerns}
    stored = {each.id: each for each in executions_by_id(conn, wanted)} if wanted else {}
    for entry in entries:
        entry.others = [stored[id_] for id_ in entry.concerns if id_ in stored]
    return Timeline(entries, page.earlier)


class _Reader:
    def __init__(self, conn: sa.Connection, execution: Row) -> None:
        self._conn, self._execution = conn, execution
        self.end: datetime = execution.ended_at or expressions.now(conn)

    def entries_of(self, stored: list[Row]) -> list[Entry]:
        entries = [self._entry(step) for step in stored]
        by_key = {entry.label: entry for entry in entries}
        self._describe_parallels(by_key)
        self._describe_gathers(by_key)
        self._describe_open_waits(by_key)
        return entries

    def add_unstored(self, entries: list[Entry]) -> None:
        """What `steps` does not show: a lone step's backoff, and any step's wait for a limit."""
        execution = self._execution
        since = max(entry.end if entry.end < self.end else entry.start for entry in entries)
        started = {e.label: e for e in entries if e.step and e.step.status == StepStatus.STARTED}
        is_snoozing = execution.error_type == SNOOZED
        is_between_tries = execution.status == Status.PENDING and not execution.last_try
        if is_between_tries and (execution.attempts or is_snoozing):
            label = step_of(execution) or "handler"
            if (again := started.get(label)) is None:
                entries.append(again := Entry(label, "retrying", since, self.end))
            again.state, again.until, again.error = "retrying", due_time(execution), execution.error
            again.summary = (
                "snoozing" if is_snoozing else counted(execution.attempts, "failed attempt")
            )
        parallels = _keys_of({entry.label: entry for entry in entries}, StepKind.PARALLEL)
        p, stems = permits.c, tuple(f"{key}/" for key in parallels)
        tickets = sa.select(p.step_key, p.wait_key, limits.c.name, limits.c.key)
        tickets = tickets.join_from(permits, limits, limits.c.id == p.limit_id)
        tickets = tickets.where(p.execution_id == execution.id, p.offered_at.is_(None))
        for ticket in self._conn.execute(tickets.order_by(p.id).limit(STEPS_A_PAGE)):
            if (entry := started.get(ticket.step_key)) is None:
                entries.append(entry := Entry(ticket.step_key, "waiting", since, self.end))
            entry.state, entry.until = "waiting", None
            waits_as_a_branch = ticket.wait_key not in (ticket.step_key, OVERLAPPING)
            entry.is_nested = waits_as_a_branch or ticket.step_key.startswith(stems)
            entry.summary = f"for {limit_name(ticket.name, ticket.key)}"

    def _entry(self, step: Row) -> Entry:
        detail = step.detail or {}
        entry = Entry(step.key, step.status, step.started_at, step.ended_at or self.end, step)
        entry.is_nested = "branch_of" in detail
        if step.kind == StepKind.SLEEP:  # stored as completed from its start
            entry.end = step.deadline
        if step.status == StepStatus.STARTED:
            self._describe_started(entry, step)
        elif step.status == StepStatus.WAITING or entry.end > max(self.end, step.ended_at):
            self._leave_open(entry, step.deadline)
        if step.result not in (None, "null"):
            _describe_result(entry, step)
        if step.status == StepStatus.FAILED and step.compensate:
            entry.summary = "may have taken effect"
        if "execution" in detail:
            entry.concerns = [UUID(detail["execution"])]
        if "not_found" in detail:
            entry.error = f"execution {detail['not_found']} does not exist"
        if "too_large" in detail:
            entry.error = f"it gathered {detail['too_large']:,} bytes, which is over the limit"
        if step.kind == StepKind.WAIT_FOR_ANY and "branch" in detail:
            entry.summary = f"won by {quoted(detail['branch'])}"
        elif step.kind == StepKind.WAIT_FOR_EVENT and "branch" in detail:
            entry.summary = f"for {awaited_event(detail['branch'])}"
        elif "events" in detail:
            entry.summary = f"for {' or '.join(map(awaited_event, detail['events']))}"
        elif step.kind == StepKind.STATE:
            entry.summary = "as this call found it"
        return entry

    def _leave_open(self, entry: Entry, until: datetime | None) -> None:
        entry.end = self.end
        entry.state = "abandoned" if self._execution.ended_at else "waiting"
        entry.until = None if self._execution.ended_at else until

    def _describe_started(self, entry: Entry, step: Row) -> None:
        detail, is_running = step.detail or {}, self._execution.status == Status.RUNNING
        is_backing_off = step.deadline is not None and (step.deadline > self.end or not is_running)
        if attempts := detail.get("attempts"):
            entry.summary = counted(attempts, "failed attempt")
        if self._execution.ended_at:
            entry.state = "in doubt" if step.compensate else "abandoned"
        elif is_backing_off:
            entry.state, entry.until = "retrying", step.deadline
        elif is_running:
            entry.state = "running"
        else:
            entry.state = "in doubt" if step.compensate else "retrying"

    def _describe_parallels(self, entries: dict[str, Entry]) -> None:
        """Its own step is stored as completed before any branch runs."""
        if not (keys := _keys_of(entries, StepKind.PARALLEL)):
            return
        call = _s.detail["branch_of"].astext.label("call")
        its = sa.select(call, _s.status, sa.func.count(), sa.func.max(_s.ended_at))
        its = its.where(_s.execution_id == self._execution.id, call.in_(keys))
        tallies: dict[str, Counter[str]] = defaultdict(Counter)
        for key, status, count, ended_at in self._conn.execute(its.group_by(call, _s.status)):
            tallies[key][status] = count
            entries[key].end = max(entries[key].end, ended_at or self.end)
        for key in keys:
            entry, tally = entries[key], tallies[key]
            unfinished = tally.pop(StepStatus.STARTED, 0)
            entry.summary = ", ".join(f"{count:,} {word}" for word, count in sorted(tally.items()))
            if unfinished or self._is_waiting_at(key):
                entry.summary += " so far" * bool(tally)
                self._leave_open(entry, None)
                if self._execution.status == Status.RUNNING:
                    entry.state = "running"
            if tally["failed"] and entry.state in ("completed", "abandoned"):
                entry.state = "failed"

    def _describe_gathers(self, entries: dict[str, Entry]) -> None:
        """A gather is stored as completed however its members ended."""
        if not (keys := _keys_of(entries, *_GATHERS)):
            return
        text = as_text(_s.result)
        doubtful = sa.select(_s.key, text).where(
            _s.execution_id == self._execution.id,
            _s.key.in_(keys),
            _s.status == StepStatus.COMPLETED,
            text.regexp_match('"status": ?"(failed|cancelled)"'),
        )
        for key, gathered in self._conn.execute(doubtful):
            members = json.loads(gathered)
            if bad := {id_: it for id_, it in members.items() if it["status"] != "completed"}:
                entry, first = entries[key], next(iter(bad.values()))
                entry.state, entry.value = "failed", None
                entry.summary = f"{len(bad):,} of {len(members):,} did not complete"
                entry.error, entry.traceback = _failure(first["result"])
                entry.concerns = [UUID(id_) for id_ in list(bad)[:_MOST_NAMED]]

    def _describe_open_waits(self, entries: dict[str, Entry]) -> None:
        execution = self._execution
        for key in _keys_of(entries, StepKind.AS_COMPLETED):
            entry = entries[key]
            assert entry.step is not None
            entry.is_nested = entry.step.result is not None or entry.state != "completed"
            if self._is_waiting_at(key):
                self._leave_open(entry, entry.step.deadline)
        for key in _keys_of(entries, StepKind.MAP):
            if count := count_unstarted(self._conn, execution.id, key + MAP_WAIT):
                entries[key].summary += f", {count:,} not started"
        if execution.ended_at or execution.step_key not in entries:
            return
        entry = entries[execution.step_key]
        unmet = sa.select(_w.source_id, _w.event, _w.match, sa.func.count().over()).where(
            _w.execution_id == execution.id, _w.wait_key == entry.label, _w.status.is_(None)
        )
        first = self._conn.execute(unmet.order_by(_w.event, _w.source_id).limit(_MOST_NAMED)).all()
        if entry.state != "waiting" or not first:
            return
        entry.concerns = [row.source_id for row in first if row.event is None]
        if events := [awaited_event(row.event, row.match) for row in first if row.event]:
            entry.summary = f"for {' or '.join(events)}"
        elif entry.step and entry.step.kind in _GATHERS:
            left = first[0][-1] + count_unstarted(self._conn, execution.id, entry.label)
            entry.summary = f"for {counted(left, 'execution')}"

    def _is_waiting_at(self, key: str) -> bool:
        return bool(self._execution.status == Status.WAITING and self._execution.step_key == key)


def _keys_of(entries: dict[str, Entry], *kinds: StepKind) -> list[str]:
    return [key for key, entry in entries.items() if entry.step and entry.step.kind in kinds]


def _describe_result(entry: Entry, step: Row) -> None:
    if step.status != StepStatus.COMPLETED:
        is_whole = len(step.result) <= LONGEST_VALUE
        entry.error, entry.traceback = _failure(
            json.loads(step.result) if is_whole else step.result
        )
    elif step.kind in STARTS_CHILDREN:
        entry.concerns = [UUID(each) for each in _ID.findall(step.result)[:_MOST_NAMED]]
        if step.kind != StepKind.INVOKE:
            entry.summary = counted(step.started, "execution")
    elif step.kind == StepKind.SUBSCRIBE:
        entry.summary = f"to {awaited_event(json.loads(step.result))}"
    elif step.kind == StepKind.NOW:
        entry.summary = clock_time(datetime.fromisoformat(json.loads(step.result)))
    else:
        entry.value = step.result


def _failure(stored: object) -> tuple[str, str | None]:
    """A step's own failure, or the one that it awaited."""
    if isinstance(stored, dict):
        return str(stored["error"]), stored.get("traceback")
    return str(stored), None
