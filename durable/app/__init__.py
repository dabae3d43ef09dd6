"""The front door. Its methods are in the modules beside this one, by subject."""

from collections.abc import Callable, Iterable
from typing import Any

from durable.app.awaiting import Awaiting
from durable.app.declaring import Declaring
from durable.app.scheduling import Scheduling
from durable.db.database import Database, Source
from durable.db.lease import Lease
from durable.db.schemas import GivenSchemas, Schemas
from durable.errors import ConfigurationError
from durable.models import SCHEMA
from durable.runtime.check import Check, Problem
from durable.services.leases import RESERVED_PREFIX
from durable.services.secrets import rotate_secrets
from durable.sql.transaction import SessionLike, connection_of
from durable.tasks import TaskRef, task_name
from durable.values import names
from durable.values.durations import Duration, optional_duration, positive_duration
from durable.values.encoding.keys import GivenKeys


class Durable(Awaiting, Scheduling, Declaring):
    """Your app's tasks, and its way to the database. It connects on first use.

    - `source` is an Engine, an AsyncEngine, a URL, a function that gives one, or None to read
      DURABLE_DATABASE_URL.
    - `schema` is the PostgreSQL schema that holds durable's tables. By default, "durable".
    - `schemas` lists the app's cells, or is a function that does. Workers, `migrate`, `check` and
      the dashboard then cover them all. A call picks one with `using`, or else goes to `schema`,
      which has no default here.
    - `event_retention` is how long events are kept. None keeps them for ever.
    - `dead_letter` is the dead letter of each task that names none. Give its name if it is a task
      of this app.
    - `secret_keys` are the Fernet keys for `SecretStr` and `SecretBytes`. The first encrypts. By
      default, those in DURABLE_SECRET_KEYS.

    A call that takes `session=` (a Session, scoped session or Connection) joins that transaction.
    Without it, the call commits by itself, unless it is made inside `ctx.transaction` or Django's
    `atomic()`, which it joins. The awaited calls, such as `ainvoke`, take the async kinds.
    """

    def __init__(
        self,
        source: Source = None,
        *,
        schema: str | None = None,
        schemas: GivenSchemas = None,
        event_retention: Duration | None = None,
        dead_letter: TaskRef | None = None,
        secret_keys: GivenKeys = None,
    ) -> None:
        retention = optional_duration(event_retention, "event_retention")
        super().__init__(Database(source, Schemas(schema, schemas)), retention)
        self.dead_letter = dead_letter
        self.use_keys(secret_keys)

    def rotate_secrets(self) -> int:
        """Encrypt every stored secret under the first key, and return how many values changed.

        It covers each of the app's cells. Once it has returned, the other keys may be dropped.
        """
        return sum(rotate_secrets(it.database.pool.transaction, self.keys) for it in self.cells())

    def check(
        self,
        *,
        task: TaskRef | None = None,
        sample: int | None = None,
        queues: Iterable[str] | str = (),
        removed: Iterable[str] | str = (),
    ) -> list[Problem]:
        """Say what a deploy of this code would block, strand or forget. It is empty if all is well.

        It replays the open executions, calls no step's function and writes nothing.

        - `task`: keep to one task's work.
        - `sample`: keep to that many executions in each cell, picked at random.
        - `queues`: all that will be served. By default, the live workers are taken to keep any
          `queues=` that they were given.
        - `removed`: names of tasks and entities that are meant to go, with what they have stored.
        """
        tasks = [] if task is None else [task_name(task)]
        served, gone = ({it} if isinstance(it, str) else set(it) for it in (queues, removed))
        with self.keys.in_use():
            checks = (Check(cell, tasks, sample, served, gone) for cell in self.cells())
            return [problem for check in checks for problem in check.run()]

    def lease(self, name: str, *, ttl: Duration = "30s") -> Lease:
        """A lock across machines, for a `with` block, which raises LeaseHeld if another has it.

        It is renewed in the background. If its holder dies, it is free again after `ttl`.
        """
        if names.name(name, "a lease's name").startswith(RESERVED_PREFIX):
            raise ConfigurationError(f'lease names that start "{RESERVED_PREFIX}" are reserved')
        return Lease(self.database.pool, name, positive_duration(ttl, "ttl"))

    def migrate(
        self, *, session: SessionLike | None = None, progress: Callable[[str], object] | None = None
    ) -> list[str]:
        """Bring the schema up to date, and return the revisions that this call applied.

        Each cell is migrated in transactions of its own, or in that of `session`. Without one,
        `progress` is given a line every few seconds while a large table is filled or indexed.
        """
        from durable.db import migrations  # Alembic is slow to import

        def alone(schema: str) -> list[str]:
            return migrations.upgrade_alone(self.using(schema).database, progress)

        schemas = self.schemas.names()
        if session is None:
            return migrations.upgrade_each(schemas, alone)
        conn = connection_of(session)
        return sorted({it for each in schemas for it in migrations.upgrade(conn, schema=each)})

    def close(self) -> None:
        """Close our idle connections. An Engine that you gave is left alone."""
        self.home.close()

    @property
    def execution_options(self) -> dict[str, Any]:
        """Points your own queries on `durable.models`, and the services, at this app's schema."""
        return {"schema_translate_map": {SCHEMA: self.database.schema}}
