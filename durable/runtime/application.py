"""What a worker needs of an app: its database, its tasks, and the hooks around them."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from datetime import timedelta
from typing import Any, NoReturn, Self, TypeVar, cast

import sqlalchemy as sa

from durable.db.database import Database
from durable.db.schemas import GivenSchemas, Schemas, schema_name
from durable.errors import ConfigurationError, UsageError
from durable.limits import Limit
from durable.runtime.hooks import Hooks
from durable.services.executions import calls
from durable.services.executions.options import Request
from durable.tasks import EntitySpec, Task, TaskRef, standalone_name
from durable.values.codec import PLAIN, Codec
from durable.values.encoding.keys import FROM_ENVIRONMENT, GivenKeys, Keys

T = TypeVar("T", bound=Task[Any, Any])


class _NoCell:
    """In place of a `Database`, where a call has named none. Only the engine is the same in all."""

    def __init__(self, home: Database) -> None:
        self._home = home

    @property
    def engine(self) -> sa.Engine:
        return self._home.engine

    def __getattr__(self, name: str) -> NoReturn:
        raise UsageError(
            "the app has several cells, and this call names none: make it on app.using(schema). "
            "On a thread that a handler has started, that is app.using(ctx.schema)"
        )


class Application:
    # What `using` returns has the very same `__dict__`, and differs only in this slot.
    __slots__ = ("__dict__", "__weakref__", "cell")

    _keys = FROM_ENVIRONMENT

    def __init__(self, database: Database, event_retention: timedelta | None) -> None:
        self.cell: str | None = None  # the schema that `using` was given
        self._home = database
        self.event_retention = event_retention
        self.tasks: dict[str, Task[Any, Any]] = {}
        self.entities: dict[str, EntitySpec] = {}
        self.limits: dict[str, Limit] = {}
        self._dead_letter: str | None = None
        self.hooks = Hooks()
        self.served: dict[object, str] = {}  # the schema of each cell's worker in this process
        self.registered: set[tuple[str, str]] = set()  # each schema and task that `vet` has found

    def using(self, schema: str) -> Self:
        """The same app on another schema, with the same tasks, hooks and connections.

        It is cheap, so call it wherever it is needed. Each schema is a cell: no tree, entity, event
        or limit reaches into another.
        """
        other = object.__new__(type(self))
        other.__dict__, other.cell = self.__dict__, schema_name(schema)
        return other

    @property
    def home(self) -> Database:
        """What the app was set up with, whichever cell is in use."""
        return self._home

    @property
    def database(self) -> Database:
        """The cell that a call made here and now acts on."""
        home = self.home
        if (schema := self.cell or self._cell_of_the_run() or home.schemas.implied) is None:
            return cast(Database, _NoCell(home))
        return home if schema == home.schema else home.using(schema)

    @database.setter
    def database(self, database: Database) -> None:
        self._move_to(database)

    def _move_to(self, database: Database) -> None:
        self._home = database

    @property
    def schema(self) -> str:
        """The schema that its calls act on. In a handler, that is the execution's own."""
        return self.database.schema

    @property
    def schemas(self) -> Schemas:
        """The cells that workers, migrations and the dashboard cover, unless they are told."""
        cell = self.cell or self._cell_of_the_run()
        return Schemas(cell) if cell else self.home.schemas

    def schemas_or(self, given: GivenSchemas) -> Schemas:
        return self.schemas if given is None else Schemas(None, given)

    def cells(self, schemas: GivenSchemas = None) -> list[Self]:
        """The app on each of these schemas, or of its own."""
        return [self.using(schema) for schema in self.schemas_or(schemas).names()]

    def _cell_of_the_run(self) -> str | None:
        return None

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

    def unvetted(self, wanted: Sequence[Request]) -> str | None:
        """The entity's task that these call by name, if it has not been seen to exist."""
        task = calls.called_by_name(wanted)
        return task if task and (self.schema, task) not in self.registered else None

    def vet(self, conn: sa.Connection, task: str) -> None:
        if calls.require_task(conn, task, self.tasks):
            self.registered.add((self.schema, task))

    def result_codec(self, task: TaskRef) -> Codec:
        known = self.resolve(task)
        return (known.result_codec if isinstance(known, Task) else PLAIN).loading_with(self.keys)

    def _with_defaults(self, task: T) -> T:
        if self._dead_letter in (None, task.name) or task.end_policy.dead_letter:
            return task
        return replace(task, end_policy=task.end_policy._replace(dead_letter=self._dead_letter))

    def add_task(self, task: T) -> T:
        task = replace(self._with_defaults(task), app=self)
        if (first := self.tasks.setdefault(task.name, task)) is not task:
            raise ConfigurationError(
                f'there is already a task named "{task.name}", in {first.handler.__module__}: '
                "give one of them a name="
            )
        return task
