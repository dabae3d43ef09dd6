"""`app.check()`: what would become of the open executions under the code at hand."""

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any
from uuid import UUID

from durable.errors import ConfigurationError, InvalidValue
from durable.runtime.application import Application
from durable.runtime.dry_run import Finding, Replayer
from durable.services.entities.state import states_after
from durable.services.queries import histories
from durable.services.queries.explain.wording import nearest
from durable.services.queries.histories import Recording
from durable.services.queries.overview import task_names
from durable.tasks import EntitySpec, Task
from durable.values import names

_PAGE = 1000


@dataclass(frozen=True)
class Problem:
    """The open executions of one task that would be blocked or stranded for one cause.

    `count` says how many there are, `example` is the id of one, and `reason` explains that one.
    `schema` is their cell.
    """

    task: str
    cause: str
    count: int
    example: UUID
    reason: str  # of the example
    schema: str

    def __str__(self) -> str:
        return f'{self.count:,} of "{self.task}", such as {self.example}: {self.reason}'


@dataclass(frozen=True)
class Guard:
    """A `ctx.patched` name in a task's code."""

    task: str
    name: str
    needed_by: int  # open executions that get False
    removable: bool  # none does, and all of them were replayed


class Check:
    def __init__(self, app: Application, tasks: Collection[str], sample: int | None) -> None:
        self._app, self._tasks, self._replayer = app, tasks, Replayer(app)
        self._sample = None if sample is None else names.whole_number(sample, "sample")
        self._pool = app.database.pool
        self._problems: dict[tuple[str, str], Problem] = {}
        self._needed: Counter[tuple[str, str]] = Counter()
        self.checked = 0
        with self._pool.transaction() as conn:
            self._open = histories.count_open(conn, tasks)
            known = {*app.tasks, *task_names(conn)}
            for name in set(tasks) - known:
                # A misspelt name would pass the check.
                if not histories.count_open(conn, [name]):
                    raise ConfigurationError(f'there is no task "{name}"{nearest(name, known)}')
        self.total = min(self._open, self._sample or self._open)

    def run(self, on_progress: Callable[[int], object] = lambda count: None) -> list[Problem]:
        for ids in self._pages():
            with self._pool.snapshot() as conn:
                recordings = histories.recordings(conn, ids)
            self.replay(recordings)
            on_progress(self.checked)
        for spec in self._app.entities.values():
            if not self._tasks or any(name.startswith(f"{spec.name}.") for name in self._tasks):
                self._check_states(spec)
        return sorted(self._problems.values(), key=lambda each: (each.task, each.cause))

    def replay(self, recordings: list[Recording]) -> None:
        self.checked += len(recordings)
        for recording in recordings:
            for finding in undeclared(self._app, recording):
                self._note(recording.task, recording.id, finding)
        for run in self._replayer.replay(r for r in recordings if r.task in self._app.tasks):
            if run.finding:
                self._note(run.task.name, run.claim.id, run.finding)
            for name, answers in list(run.journal.patches.items()):
                self._needed[run.task.name, name] += not all(answers)

    def guards(self) -> list[Guard]:
        declared = [t for t in self._app.tasks.values() if t.name in (self._tasks or [t.name])]
        found = {(task.name, name) for task in declared for name in _guards_in(task)}
        troubled = {task for task, _ in self._problems}
        is_whole = self.total == self._open
        return [
            Guard(task, name, needed, is_whole and not needed and task not in troubled)
            for task, name in sorted(found | self._needed.keys())
            for needed in [self._needed[task, name]]
        ]

    def _check_states(self, spec: EntitySpec) -> None:
        """Those with no open call too, as their next one would be blocked."""
        last, left = "", self._sample or float("inf")
        while left > 0:
            with self._pool.transaction() as conn:
                rows = states_after(conn, spec.name, last)
            for last, version, text in rows:
                try:
                    spec.codec.load(text, classes=True)
                except InvalidValue as error:
                    why = f'the state of {spec.name} "{last}" {error}'
                    self._note(spec.name, version, Finding("unreadable state", why))
            left = left - len(rows) if rows else 0

    def _pages(self) -> Iterator[list[UUID]]:
        for ids in self._ids():
            with self._pool.transaction() as conn:
                pages = histories.in_pages(conn, ids)
            yield from pages

    def _ids(self) -> Iterator[list[UUID]]:
        """Each read is a transaction of its own, so that no old snapshot slows the workers."""
        if self._sample:
            with self._pool.transaction() as conn:
                ids = histories.sample_open(conn, self._tasks, self._sample)
            yield from (ids[start : start + _PAGE] for start in range(0, len(ids), _PAGE))
            return
        ids = [UUID(int=0)]
        while ids:
            with self._pool.transaction() as conn:
                ids = histories.next_open(conn, self._tasks, ids[-1], _PAGE)
            yield ids

    def _note(self, task: str, example: UUID, finding: Finding) -> None:
        first = Problem(task, finding.cause, 0, example, finding.reason, self._app.schema)
        problem = self._problems.get((task, finding.cause), first)
        self._problems[task, finding.cause] = replace(problem, count=problem.count + 1)


def undeclared(app: Application, recording: Recording) -> Iterator[Finding]:
    fix = "is not declared: keep it until its executions have ended, or keep its name with name="
    if recording.task not in app.tasks:
        yield Finding("undeclared task", f'task "{recording.task}" {fix}')
    elif missing := recording.compensations - app.tasks.keys():
        yield Finding("undeclared compensation", f'its compensation "{min(missing)}" {fix}')


def _guards_in(task: Task[Any, Any]) -> list[str]:
    """The names that its handler spells out, which no open execution need have reached."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(task.handler)))
    except (OSError, TypeError, SyntaxError):
        return []
    found = []
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(attr="patched"), [ast.Constant(str(name)), *_]):
                found.append(name)
    return found
