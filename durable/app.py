"""The front door."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeVar, Unpack, cast, overload
from uuid import UUID

import sqlalchemy as sa

from durable import services
from durable.db.bell import ANYTHING
from durable.db.database import Database, Source
from durable.db.lease import Lease
from durable.db.pool import Bounds
from durable.errors import ConfigurationError
from durable.models import SCHEMA, Execution
from durable.runtime import handle
from durable.runtime.application import Application, Middleware
from durable.runtime.batches import BatchContext
from durable.runtime.context import Context
from durable.runtime.handle import Handle
from durable.services import emitting, inserting, invoking, queueing
from durable.services.invocations import Invocation, InvokeOptions, requests
from durable.services.joining import SessionLike, joined
from durable.services.leasing import RESERVED_PREFIX
from durable.services.queueing import QueueStats
from durable.services.reading import Filters
from durable.tasks import OMITTED, Batching, CommonOptions, Task, TaskOptions, TaskRef, declare
from durable.values import names
from durable.values.calendar import CatchUp
from durable.values.durations import Duration, duration, optional_duration, positive_duration
from durable.values.names import ExecutionRef

P = TypeVar("P")
R = TypeVar("R")
M = TypeVar("M", bound=Middleware)


class TaskDecorator(Protocol):
    @overload
    def __call__(self, handler: Callable[[Context, P], R], /) -> Task[P, R]: ...
    @overload
    def __call__(self, handler: Callable[[Context], R], /) -> Task[None, R]: ...


class BatchTaskDecorator(Protocol):
    def __call__(self, handler: Callable[[BatchContext, list[P]], Any], /) -> Task[P, Any]: ...


class AmbientTransaction(Protocol):
    """A framework's current transaction, which calls join without being given a `session=`."""

    def join(self) -> AbstractContextManager[sa.Connection] | None:
        """None when no transaction is open."""

    def after_commit(self, callback: Callable[[], None]) -> None: ...


class Durable(Application):
    """An app's tasks, and its way to the database. It connects on first use.

    `source` is an Engine, a URL, a function that gives either, or None for DURABLE_DATABASE_URL.
    A call that takes `session=` joins that transaction; without it, the call commits by itself.
    """

    def __init__(
        self,
        source: Source = None,
        *,
        schema: str = SCHEMA,
        event_retention: Duration | None = None,
    ) -> None:
        retention = optional_duration(event_retention, "event_retention")
        super().__init__(Database(source, schema), retention)
        self.ambient: AmbientTransaction | None = None

    @overload
    def task(
        self, handler: Callable[[Context, P], R], /, **options: Unpack[TaskOptions]
    ) -> Task[P, R]: ...
    @overload
    def task(
        self, handler: Callable[[Context], R], /, **options: Unpack[TaskOptions]
    ) -> Task[None, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> TaskDecorator: ...
    def task(self, handler: Any = None, /, **options: Unpack[TaskOptions]) -> Any:
        """Declare a handler, as `@app.task` or `@app.task(...)`."""
        if handler is None:
            return lambda handler: self._add(declare(handler, options))
        return self._add(declare(handler, options))

    def batch_task(
        self, *, size: int = 100, wait: Duration = "1s", **options: Unpack[CommonOptions]
    ) -> BatchTaskDecorator:
        """Declare a handler of up to `size` payloads, gathered for up to `wait`."""
        batching = Batching(names.whole_number(size, "size"), duration(wait, "wait"))
        return lambda handler: self._add(declare(handler, cast(TaskOptions, options), batching))

    def middleware(self, middleware: M) -> M:
        """Wrap each run in `middleware(ctx, call_next)`, which must return `call_next()`."""
        self.middlewares.append(middleware)
        return middleware

    @overload
    def invoke(
        self,
        task: Task[None, R],
        *,
        session: SessionLike | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]: ...
    @overload
    def invoke(
        self,
        task: Task[P, R],
        payload: P,
        *,
        session: SessionLike | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]: ...
    @overload
    def invoke(
        self,
        task: str,
        payload: Any = ...,
        *,
        session: SessionLike | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[Any]: ...
    def invoke(
        self,
        task: TaskRef,
        payload: Any = OMITTED,
        *,
        session: SessionLike | None = None,
        **options: Unpack[InvokeOptions],
    ) -> Handle[Any]:
        """Start an execution."""
        return self._invoke(task, [payload], session, options)[0]

    @overload
    def invoke_many(
        self,
        task: Task[P, R],
        payloads: Iterable[P | Invocation[P]],
        *,
        session: SessionLike | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[R]]: ...
    @overload
    def invoke_many(
        self,
        task: str,
        payloads: Iterable[Any],
        *,
        session: SessionLike | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[Any]]: ...
    def invoke_many(
        self,
        task: TaskRef,
        payloads: Iterable[Any],
        *,
        session: SessionLike | None = None,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[Any]]:
        """Start one execution for each payload or `Invocation`, in one commit."""
        return self._invoke(task, payloads, session, options)

    @overload
    def wait_for_result(self, execution: Handle[R], *, timeout: Duration | None = ...) -> R: ...
    @overload
    def wait_for_result(
        self, execution: ExecutionRef, *, timeout: Duration | None = ...
    ) -> Any: ...
    def wait_for_result(self, execution: ExecutionRef, *, timeout: Duration | None = None) -> Any:
        """Block until the end. Raises ExecutionFailed, ExecutionCancelled or WaitTimeout."""
        return handle.wait_for_result(self, execution, timeout)

    def cancel(
        self,
        execution: ExecutionRef,
        *,
        reason: str | None = None,
        session: SessionLike | None = None,
    ) -> bool:
        """Cancel an execution and its linked tree. True if this call cancelled it."""
        with self._writing(session) as conn:
            return services.cancel(conn, execution, reason=reason)

    def emit(
        self,
        name: str,
        payload: Any = None,
        *,
        to: ExecutionRef | None = None,
        dedupe_key: str | None = None,
        meta: Mapping[str, Any] | None = None,
        session: SessionLike | None = None,
    ) -> UUID:
        """Publish an event, to everyone or `to` one execution. Returns its id."""
        event = emitting.new_event(name, payload, to, dedupe_key, meta) | self.origin()
        with self._writing(session, atomic=dedupe_key is not None) as conn:
            return emitting.publish(conn, event)

    def retry(
        self,
        execution: ExecutionRef,
        *,
        from_step: str | None = None,
        session: SessionLike | None = None,
    ) -> None:
        """Rerun a failed or cancelled execution, keeping its finished steps."""
        with self._writing(session) as conn:
            services.retry(conn, execution, from_step=from_step)

    def get_execution(
        self, execution: ExecutionRef, *, session: SessionLike | None = None
    ) -> Execution:
        with self._connection(session) as conn:
            return services.get_execution(conn, execution)

    def list_executions(
        self,
        *,
        limit: int = 100,
        after: ExecutionRef | None = None,
        session: SessionLike | None = None,
        **filters: Unpack[Filters],
    ) -> list[Execution]:
        """A page of executions, newest first. For the next page, pass the last one as `after`."""
        with self._connection(session) as conn:
            return services.list_executions(conn, limit=limit, after=after, **filters)

    def explain(self, execution: ExecutionRef, *, session: SessionLike | None = None) -> str:
        """One sentence on why it is where it is. A chain of waits is followed to its root."""
        with self._connection(session) as conn:
            return services.explain(conn, execution)

    def schedule(
        self,
        name: str,
        task: TaskRef,
        payload: Any = OMITTED,
        *,
        cron: str,
        timezone: str = "UTC",
        catch_up: CatchUp = "latest",
        session: SessionLike | None = None,
    ) -> None:
        """Create or replace the schedule of this name."""
        with self._writing(session) as conn:
            services.schedule(
                conn,
                name,
                self.resolve(task),
                payload,
                cron=cron,
                timezone=timezone,
                catch_up=catch_up,
            )

    def unschedule(self, name: str, *, session: SessionLike | None = None) -> bool:
        """Remove a schedule, and cancel its executions that have not started."""
        with self._writing(session) as conn:
            return services.unschedule(conn, name)

    def pause_queue(self, name: str, *, session: SessionLike | None = None) -> None:
        with self._connection(session) as conn:
            services.pause_queue(conn, name)

    def resume_queue(self, name: str, *, session: SessionLike | None = None) -> None:
        with self._writing(session) as conn:
            services.resume_queue(conn, name)

    def drop_queue(
        self, name: str, *, force: bool = False, session: SessionLike | None = None
    ) -> int:
        """Remove a queue's executions, and return how many. `force` cancels open ones."""
        return queueing.drop_in_batches(lambda: self._writing(session), name, force)

    def queue_stats(self, *, session: SessionLike | None = None) -> dict[str | None, QueueStats]:
        with self._connection(session) as conn:
            return services.queue_stats(conn)

    def lease(self, name: str, *, ttl: Duration = "30s") -> Lease:
        """For a `with` block, which raises LeaseHeld if another holds this name."""
        if names.name(name, "a lease's name").startswith(RESERVED_PREFIX):
            raise ConfigurationError(f'lease names that start "{RESERVED_PREFIX}" are reserved')
        return Lease(self.database.pool, name, positive_duration(ttl, "ttl"))

    def migrate(self) -> list[str]:
        """Bring the schema up to date, and return the revisions that this call applied."""
        from durable.db import migrations  # Alembic is slow to import

        pool = self.database.new_pool(size=1, bounds=Bounds.for_migrations())
        try:
            with pool.transaction() as conn:
                return migrations.upgrade(conn, schema=self.database.schema)
        finally:
            pool.close()

    def close(self) -> None:
        """Close our idle connections. An Engine that you gave is left alone."""
        self.database.close()

    @property
    def execution_options(self) -> dict[str, Any]:
        """Points your own queries on `durable.models`, and the services, at this app's schema."""
        return {"schema_translate_map": {SCHEMA: self.database.schema}}

    def _add(self, task: Task[P, R]) -> Task[P, R]:
        if (first := self.tasks.setdefault(task.name, task)) is not task:
            raise ConfigurationError(
                f'there is already a task named "{task.name}", in {first.handler.__module__}: '
                "give one of them a name="
            )
        return task

    def _invoke(
        self,
        task: TaskRef,
        payloads: Iterable[Any],
        session: SessionLike | None,
        options: InvokeOptions,
    ) -> list[Handle[Any]]:
        task = self.resolve(task)
        wanted = requests(task, payloads, options, self.origin())
        rows = [request.row for request in wanted]
        is_plain = all(request.is_plain for request in wanted)
        # A timer, a supersede or an unknown queue concerns more than one queue's claims.
        topics = {
            row.get("queue", ANYTHING)
            if is_plain and "delay" not in row and "run_at" not in row
            else ANYTHING
            for row in rows
        }
        atomic = not is_plain or len(inserting.chunks(rows)) > 1
        if atomic or session is not None or self.ambient:
            with self._writing(session, topics, atomic=atomic) as conn:
                invoked = invoking.submit(conn, wanted)
        else:
            invoked = invoking.create(self.database.pool, wanted)
            self.database.bell.ring(topics)
        return [Handle(each.id, each.created, self, task) for each in invoked]

    def _connection(self, session: SessionLike | None) -> AbstractContextManager[sa.Connection]:
        return self._writing(session, ())

    @contextmanager
    def _writing(
        self,
        session: SessionLike | None,
        topics: Collection[str] = (ANYTHING,),
        *,
        atomic: bool = True,
    ) -> Iterator[sa.Connection]:
        """The transaction that a call belongs in. Workers hear of `topics` after its commit."""
        database = self.database
        if session is not None:
            with joined(session, database.schema) as conn:
                yield conn
            if topics:
                database.bell.ring_after(session, topics)
        elif self.ambient and (theirs := self.ambient.join()):
            with theirs as lent, joined(lent, database.schema) as conn:
                yield conn
            if topics:
                self.ambient.after_commit(lambda: database.bell.ring(topics))
        else:
            with database.pool.transaction() if atomic else database.pool.statement() as conn:
                yield conn
            if topics:
                database.bell.ring(topics)
