"""What a worker needs of an app: its database, its tasks, and the hooks around them."""

from copy import copy
from dataclasses import replace
from datetime import timedelta
from typing import Any, Self, TypeVar

from durable.db.database import Database
from durable.errors import ConfigurationError
from durable.limits import Limit
from durable.runtime.hooks import Hooks
from durable.tasks import EntitySpec, Task, TaskRef, standalone_name
from durable.values.codec import PLAIN, Codec
from durable.values.encoding.keys import FROM_ENVIRONMENT, GivenKeys, Keys

T = TypeVar("T", bound=Task[Any, Any])


class Application:
    _keys = FROM_ENVIRONMENT

    def __init__(self, database: Database, event_retention: timedelta | None) -> None:
        self.database = database
        self.event_retention = event_retention
        self.tasks: dict[str, Task[Any, Any]] = {}
        self.entities: dict[str, EntitySpec] = {}
        self.limits: dict[str, Limit] = {}
        self._dead_letter: str | None = None
        self.hooks = Hooks()

    def twin(self) -> Self:
        """The same tasks and database, with hooks that can be changed apart."""
        twin = copy(self)
        twin.hooks = self.hooks.copy()
        return twin

    @property
    def dead_letter(self) -> str | None:
        """The dead letter of each task that names none. It may be set once."""
        return self._dead_letter

    @dead_letter.setter
    def dead_letter(self, task: TaskRef | None) -> None:
        name = None if task is None else standalone_name(task, "a dead letter")
        if self._dead_letter not in (None, name):
            raise ConfigurationError(
                f'the default dead letter is already "{self._dead_letter}": set it in one place'
            )
        self._dead_letter = name
        self.tasks.update({each.name: self._with_defaults(each) for each in self.tasks.values()})

    @property
    def keys(self) -> Keys:
        """What its secrets are encrypted with."""
        return self._keys

    def use_keys(self, given: GivenKeys, option: str = "secret_keys") -> None:
        """With None, those in DURABLE_SECRET_KEYS. A malformed key is refused at once."""
        self._keys = FROM_ENVIRONMENT if given is None else Keys(given, option)
        self._keys.fernets()

    def require_commits(self) -> None:
        """Refuse to work inside a framework's open transaction, whose rows no worker can see."""

    def for_worker(self) -> "Application":
        """What a worker starting now serves. An integration may pin it to the caller's context."""
        return self

    def resolve(self, task: TaskRef) -> TaskRef:
        """The task itself, if this is the name of one of ours."""
        return self.tasks.get(task, task) if isinstance(task, str) else task

    def result_codec(self, task: TaskRef) -> Codec:
        known = self.resolve(task)
        return (known.result_codec if isinstance(known, Task) else PLAIN).loading_with(self.keys)

    def _with_defaults(self, task: T) -> T:
        if self._dead_letter in (None, task.name) or task.end_policy.dead_letter:
            return task
        return replace(task, end_policy=task.end_policy._replace(dead_letter=self._dead_letter))

    def add_task(self, task: T) -> T:
        task = self._with_defaults(task)
        if (first := self.tasks.setdefault(task.name, task)) is not task:
            raise ConfigurationError(
                f'there is already a task named "{task.name}", in {first.handler.__module__}: '
                "give one of them a name="
            )
        return task
