"""An execution's steps and waits, laid out along one axis of time."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from durable.models import Status, StepKind, StepStatus
from durable.services.queries.excerpts import StepPage
from durable.sql.expressions import Row

_THINNEST = 0.8
_WAITS = {StepKind.SLEEP, StepKind.INVOKE_AND_WAIT} | {
    kind for kind in StepKind if kind.startswith("wait_")
}


@dataclass
class Entry:
    label: str
    state: str  # a step's status, or "queued", "running", "in doubt", "retrying" or "abandoned"
    start: datetime
    end: datetime
    step: Row | None = None
    until: datetime | None = None  # when what is still going on is due to end
    left: float = 0  # percentages of the axis
    width: float = 0

    @property
    def length(self) -> timedelta:
        return max(self.end - self.start, timedelta(0))

    @property
    def is_wait(self) -> bool:
        return self.step is not None and self.step.kind in _WAITS


def timeline(execution: Row, page: StepPage, now: datetime, *, is_latest: bool) -> list[Entry]:
    end = execution.ended_at or now
    entries = [_step_entry(step, execution, end) for step in page.steps]
    if not page.earlier:
        entries.insert(
            0, Entry("queued", "queued", execution.created_at, execution.started_at or end)
        )
    if is_latest and execution.status == Status.PENDING and execution.attempts:
        # A failure is stored as a step only once the attempts have run out.
        since = max(entry.end for entry in entries)
        label = execution.step_key or "handler"
        entries.append(Entry(label, "retrying", since, end, until=execution.run_at))
    first = min(entry.start for entry in entries)
    axis = max(max(entry.end for entry in entries) - first, timedelta(milliseconds=1))
    for entry in entries:
        entry.width = round(max(100 * (entry.length / axis), _THINNEST), 2)
        entry.left = round(min(100 * ((entry.start - first) / axis), 100 - entry.width), 2)
    return entries


def _step_entry(step: Row, execution: Row, end: datetime) -> Entry:
    # A sleep is stored as completed from its start, with the moment that it ends.
    is_sleep = step.kind == StepKind.SLEEP
    over_at = step.deadline if is_sleep else step.ended_at
    if over_at is not None and not (is_sleep and over_at > end):
        return Entry(step.key, step.status, step.started_at, over_at, step)
    if step.status == StepStatus.STARTED:
        state = "running" if execution.status == Status.RUNNING else "in doubt"
        return Entry(step.key, state, step.started_at, end, step)
    if execution.ended_at:
        return Entry(step.key, "abandoned", step.started_at, end, step)
    return Entry(step.key, StepStatus.WAITING, step.started_at, end, step, step.deadline)
