"""What a worker needs of an app: its database, its tasks, and the hooks around them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from durable.db.database import Database
from durable.db.steps import step_transaction
from durable.tasks import Task, TaskRef
from durable.values.codec import PLAIN, Codec

if TYPE_CHECKING:
    from durable.runtime.context import Context
    from durable.runtime.run import Run
    from durable.services.settling import Outcome

Middleware = Callable[["Context", Callable[[], Any]], Any]
StepWrapper = Callable[["Context", str], AbstractContextManager[object]]
OutcomeObserver = Callable[["Run", "Outcome"], None]
StepTransaction = AbstractContextManager[tuple[Any, Callable[[], sa.Connection]]]


class Application:
    def __init__(self, database: Database, event_retention: timedelta | None) -> None:
        self.database = database
        self.event_retention = event_retention
        self.tasks: dict[str, Task[Any, Any]] = {}
        # The rest is for integrations.
        self.middlewares: list[Middleware] = []  # outermost first
        self.step_wrappers: list[StepWrapper] = []  # around running a step and saving it
        self.call_wrappers: list[StepWrapper] = []  # around a plain step's function alone
        self.keyed_call_checks: list[Callable[[Run, str], None]] = []  # may raise UsageError
        self.outcome_observers: list[OutcomeObserver] = []  # told of each run; must not raise
        self.thread_cleanups: list[Callable[[], object]] = []  # a handler thread's last acts
        self.trace_carrier: Callable[[], dict[str, str]] | None = None  # stored as origin["trace"]
        self.step_transaction: Callable[[], StepTransaction] = lambda: step_transaction(
            self.database.engine
        )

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
        return {"origin": {"trace": trace}} if trace else {}
