"""What a worker needs of an app: its database, its tasks, and the hooks around them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from durable.db.database import Database
from durable.db.sessions import on_engine
from durable.db.steps import Guard, StepTransaction
from durable.errors import ConfigurationError
from durable.runtime import unkeyed
from durable.runtime.run import CURRENT_RUN, Run
from durable.tasks import Task, TaskRef, task_name
from durable.values.codec import PLAIN, Codec

if TYPE_CHECKING:
    from durable.runtime.context import Context
    from durable.services.settling import Outcome

Middleware = Callable[["Context", Callable[[], Any]], Any]
StepWrapper = Callable[["Context", str], AbstractContextManager[object]]
OutcomeObserver = Callable[[Run, "Outcome"], None]
StepHost = Callable[[Guard], AbstractContextManager[StepTransaction]]
T = TypeVar("T", bound=Task[Any, Any])


class Application:
    def __init__(self, database: Database, event_retention: timedelta | None) -> None:
        self.database = database
        self.event_retention = event_retention
        self.tasks: dict[str, Task[Any, Any]] = {}
        self._dead_letter: str | None = None
        # The rest is for integrations.
        self.middlewares: list[Middleware] = []  # outermost first
        self.step_wrappers: list[StepWrapper] = []  # around running a step and saving it
        self.call_wrappers: list[StepWrapper] = []  # around a plain step's function alone
        self.keyed_call_checks: list[Callable[[Run, str], None]] = [unkeyed.store]  # may refuse
        self.keyed_call_observers: list[Callable[[Run], None]] = []  # after one has returned
        self.outcome_observers: list[OutcomeObserver] = []  # told of each run; must not raise
        self.thread_cleanups: list[Callable[[], object]] = []  # a handler thread's last acts
        self.trace_carrier: Callable[[], dict[str, str]] | None = None  # stored as origin["trace"]
        self.step_transaction: StepHost = lambda guard: on_engine(self.database.engine, guard)

    @property
    def dead_letter(self) -> str | None:
        """The dead letter of each task that names none. It may be set once."""
        return self._dead_letter

    @dead_letter.setter
    def dead_letter(self, task: TaskRef | None) -> None:
        name = None if task is None else task_name(task)
        if self._dead_letter not in (None, name):
            raise ConfigurationError(
                f'the default dead letter is already "{self._dead_letter}": set it in one place'
            )
        self._dead_letter = name
        self.tasks.update({each.name: self._with_defaults(each) for each in self.tasks.values()})

    def for_worker(self) -> "Application":
        """What a worker starting now serves. An integration may pin it to the caller's context."""
        return self

    def resolve(self, task: TaskRef) -> TaskRef:
        """The task itself, if this is the name of one of ours."""
        return self.tasks.get(task, task) if isinstance(task, str) else task

    def result_codec(self, task: TaskRef) -> Codec:
        known = self.resolve(task)
        return known.result_codec if isinstance(known, Task) else PLAIN

    def origin(self) -> dict[str, Any]:
        """Row values that tie a new execution or event to what is happening now."""
        trace = self.trace_carrier and self.trace_carrier()
        origin: dict[str, Any] = {"trace": trace} if trace else {}
        # What the default dead letter starts must not come back to it, or it might never end.
        run = CURRENT_RUN.get(None) if self._dead_letter else None
        if run and self._dead_letter in (run.claim.origin or {}).get("dead_letters", ()):
            origin["dead_letters"] = [self._dead_letter]
        return {"origin": origin} if origin else {}

    def _with_defaults(self, task: T) -> T:
        if self._dead_letter in (None, task.name) or task.aftercare.dead_letter:
            return task
        return replace(task, aftercare=task.aftercare._replace(dead_letter=self._dead_letter))

    def _add(self, task: T) -> T:
        task = self._with_defaults(task)
        if (first := self.tasks.setdefault(task.name, task)) is not task:
            raise ConfigurationError(
                f'there is already a task named "{task.name}", in {first.handler.__module__}: '
                "give one of them a name="
            )
        return task
