"""`app.check()`: what would become of the stored work under the code at hand."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar
from uuid import UUID

from durable.errors import ConfigurationError, InvalidValue
from durable.runtime.application import Application
from durable.runtime.dry_run import Finding, Replayer
from durable.runtime.guards import Guard, Guards
from durable.services.queries import histories, upcoming
from durable.services.queries.explain.wording import nearest
from durable.services.queries.histories import Recording
from durable.services.queries.overview import task_names
from durable.services.workers.routing import queues_after_deploy
from durable.sql.expressions import Row
from durable.values import names

T = TypeVar("T")
_IF_MEANT = "If it is meant to go, pass --removed"


@dataclass(frozen=True)
class Problem:
    """The work of one task, or the states of one entity, that a deploy would harm for one cause.

    `count` says how many there are, and `reason` explains one of them. `example` is the id of that
    execution, or of the call that wrote that state, and None for a schedule or a timer.
    `schema` is their cell.
    """

    task: str
    cause: str
    count: int
    example: UUID | None
    reason: str  # of the example
    schema: str

    def __str__(self) -> str:
        such_as = f", such as {self.example}" if self.example else ""
        return f'{self.count:,} of "{self.task}"{such_as}: {self.reason}'


class Check:
    def __init__(
        self,
        app: Application,
        tasks: Collection[str],
        sample: int | None,
        queues: Collection[str] = (),
        removed: Collection[str] = (),
    ) -> None:
        self._app, self._tasks, self._removed = app, tasks, removed
        self._sample = None if sample is None else names.whole_number(sample, "sample")
        self._pool, self._replayer = app.database.pool, Replayer(app)
        self._begin = self._pool.transaction
        self._guards = Guards(task for task in app.tasks.values() if self._covers(task.name))
        self._problems: dict[tuple[str, str], Problem] = {}
        self.checked = 0
        with self._begin() as conn:
            self._open = histories.count(conn, histories.open_ids(tasks))
            self._queues = queues or queues_after_deploy(conn, app.tasks)
            known = {*app.tasks, *task_names(conn)}
            for name in set(tasks) - known:
                # A misspelt name would pass the check.
                if not histories.count(conn, histories.open_ids([name])):
                    raise ConfigurationError(f'there is no task "{name}"{nearest(name, known)}')
        self.total = min(self._open, self._sample or self._open)

    def run(self, on_progress: Callable[[int], object] = lambda count: None) -> list[Problem]:
        for ids in histories.in_pages(self._begin, histories.open_ids(self._tasks), self._sample):
            self._check_executions(ids)
            on_progress(self.checked)
        for children in self._sampled(upcoming.mapped_children(self._begin)):
            for child, finding in self._findings(children):
                why = f"it is yet to be started by this execution's map, and {finding.reason}"
                self._note(child.task, f"{finding.cause} in a map", child.id, why)
        for ticks in self._sampled(upcoming.ticks(self._begin)):
            self._check_ticks(ticks)
        self._check_entities()
        return sorted(self._problems.values(), key=lambda each: (each.task, each.cause))

    def guards(self) -> list[Guard]:
        """Call it after `run`. It replays the ended executions that a retry would bring to one."""
        if self.total < self._open:  # a sample can show only that a guard is needed
            return self._guards.verdicts(())
        for ids in histories.in_pages(self._begin, histories.retryable_ids(self._guards.tasks)):
            with self._pool.snapshot() as conn:
                recordings = histories.recordings(conn, ids)
            self._guards.count(self._replayer.replay(recordings), has_ended=True)
        troubled = {task for task, _ in self._problems}
        return self._guards.verdicts(self._guards.tasks - troubled)

    def _covers(self, task: str) -> bool:
        return not self._tasks or task in self._tasks

    def _sampled(self, pages: Iterable[list[T]]) -> Iterable[list[T]]:
        return (page[: self._sample] for page in islice(pages, 1)) if self._sample else pages

    def _check_executions(self, ids: list[UUID]) -> None:
        with self._pool.snapshot() as conn:
            recordings, kept = histories.recordings(conn, ids), upcoming.kept_queues(conn, ids)
        self.checked += len(recordings)
        for recording, finding in self._findings((each, kept.get(each.id)) for each in recordings):
            self._note(recording.task, finding.cause, recording.id, finding.reason)
        ours = {each.id: each for each in recordings if each.task in self._app.tasks}

        undoing = (it for each in ours.values() for it in upcoming.compensations(each))
        runs = self._replayer.replay(each for each in undoing if each.task in self._app.tasks)
        broken = {
            run.claim.id: f'its compensation "{run.task.name}" could not run: {run.finding.reason}'
            for run in runs
            if run.finding
        }
        unreadable: dict[UUID, str] = {}
        for reader, result in upcoming.unread_results(self._begin, list(ours.values())):
            try:
                self._app.result_codec(result.task).load(result.text or "null", classes=True)
            except InvalidValue as error:
                unreadable[reader] = f'the result of "{result.task}" {result.id} {error}'
        for cause, found in (("broken compensation", broken), ("unreadable result", unreadable)):
            for id_, why in found.items():
                self._note(ours[id_].task, cause, id_, why)

    def _check_ticks(self, ticks: list[tuple[Recording, Row]]) -> None:
        schedules = {tick.id: row for tick, row in ticks}
        for tick, finding in self._findings((tick, row.given_queue) for tick, row in ticks):
            row = schedules[tick.id]
            kind = "timer" if row.entity else "schedule"
            name = (
                f'"{row.timer}" of {row.entity} "{row.entity_id}"'
                if row.entity
                else f'"{row.name}"'
            )
            why = f"in {kind} {name}, {finding.reason}"
            self._note(tick.task, f"{finding.cause} in a {kind}", None, why)

    def _findings(
        self, work: Iterable[tuple[Recording, str | None]]
    ) -> Iterator[tuple[Recording, Finding]]:
        """Each comes with the queue that it stays in, or None if it follows its task."""
        declared = []
        for recording, kept_queue in work:
            if not self._covers(recording.task):
                continue
            for finding in undeclared(self._app, recording, self._removed):
                yield recording, finding
            if task := self._app.tasks.get(recording.task):
                declared.append(recording)
                if (queue := kept_queue or task.queue) not in self._queues:
                    fix = "have a worker serve it, and name all the served queues with --queue"
                    why = f'no worker would serve its queue "{queue}": {fix}'
                    yield recording, Finding("unserved queue", why)
        runs = self._replayer.replay(declared)
        self._guards.count(runs)
        yield from (
            (it, run.finding) for it, run in zip(declared, runs, strict=True) if run.finding
        )

    def _check_entities(self) -> None:
        """Those with no open call too, as their next one would be blocked or start from nothing."""
        wanted = {task.partition(".")[0] for task in self._tasks}
        with self._begin() as conn:
            stored = list(upcoming.stored_entities(conn))
        for name, first_id, version in stored:
            if wanted and name not in wanted:
                continue
            if spec := self._app.entities.get(name):
                for state in islice(upcoming.states(self._begin, name), self._sample):
                    try:
                        spec.codec.load(state.text, classes=True)
                    except InvalidValue as error:
                        why = f'the state of {name} "{state.id}" {error}'
                        self._note(name, "unreadable state", state.version, why)
            elif name not in self._removed:
                with self._begin() as conn:
                    count = upcoming.count_states(conn, name)
                why = (
                    f'entity "{name}" is not declared, so no call would find the state of '
                    f'"{first_id}" again: keep its name in app.entity(). {_IF_MEANT}'
                )
                self._note(name, "undeclared entity", version, why, count)

    def _note(self, task: str, cause: str, example: UUID | None, why: str, count: int = 1) -> None:
        first = Problem(task, cause, 0, example, why, self._app.schema)
        problem = self._problems.get((task, cause), first)
        self._problems[task, cause] = replace(problem, count=problem.count + count)


def undeclared(
    app: Application, recording: Recording, removed: Collection[str] = ()
) -> Iterator[Finding]:
    def is_missing(task: str) -> bool:
        return task not in app.tasks and {task, task.partition(".")[0]}.isdisjoint(removed)

    fix = "is not declared: keep it until its executions have ended, or keep its name with name="
    if is_missing(recording.task):
        yield Finding("undeclared task", f'task "{recording.task}" {fix}. {_IF_MEANT}')
    elif recording.task in app.tasks and (
        missing := set(filter(is_missing, recording.compensations))
    ):
        yield Finding("undeclared compensation", f'its compensation "{min(missing)}" {fix}')
