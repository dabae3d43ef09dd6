"""The front door."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Protocol, TypeVar, Unpack, cast, overload
from uuid import UUID

import sqlalchemy as sa

from durable import services
from durable.db.database import Database, Source
from durable.db.lease import Lease
from durable.db.pool import Timeouts
from durable.errors import ConfigurationError
from durable.models import SCHEMA, Execution
from durable.runtime.caller import Caller, is_dry_run, on_every_run
from durable.runtime.check import Check, Problem
from durable.runtime.replay import handle
from durable.runtime.replay.batch import BatchContext
from durable.runtime.replay.context import Context, Middleware
from durable.runtime.replay.handle import Handle
from durable.runtime.replay.run import origin
from durable.services.events.emit import new_event, publish
from durable.services.executions.options import Invocation, InvokeOptions
from durable.services.leases import RESERVED_PREFIX
from durable.services.queries.executions import Filters
from durable.services.queries.stats import QueueStats
from durable.services.queues import drop_in_batches
from durable.sql.transaction import SessionLike
from durable.tasks import (
    OMITTED,
    Batching,
    CommonOptions,
    Task,
    TaskOptions,
    TaskRef,
    declare,
    task_name,
)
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


class Durable(Caller):
    """An app's tasks, and its way to the database. It connects on first use.

    `source` is an Engine, a URL, a function that gives either, or None for DURABLE_DATABASE_URL.
    A call that takes `session=` joins that transaction; without it, the call commits by itself.
    `dead_letter` is for tasks that name none; give a name if it is a task of this app.
    """

    def __init__(
        self,
        source: Source = None,
        *,
        schema: str = SCHEMA,
        event_retention: Duration | None = None,
        dead_letter: TaskRef | None = None,
    ) -> None:
        retention = optional_duration(event_retention, "event_retention")
        super().__init__(Database(source, schema), retention)
        self.dead_letter = dead_letter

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
        self.hooks.around_run.append(on_every_run(middleware))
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
        return self.invoke_as(task, [payload], session, options)[0]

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
        return self.invoke_as(task, payloads, session, options)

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
        cancel = partial(services.cancel, execution=execution, reason=reason)
        return self._write("app.cancel", names.execution_id(execution), session, cancel)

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
        event = new_event(name, payload, to, dedupe_key, meta) | origin(self)

        def send() -> str:
            if is_dry_run():
                return str(event["id"])
            with self._writing(session, atomic=dedupe_key is not None) as conn:
                return str(publish(conn, event))

        if dedupe_key is not None:
            return UUID(send())
        same_call = event["payload"], event["recipient_id"]
        return UUID(self._once(f'app.emit("{name}")', same_call, session, send))

    def retry(
        self,
        execution: ExecutionRef,
        *,
        from_step: str | None = None,
        session: SessionLike | None = None,
    ) -> None:
        """Rerun a failed or cancelled execution, keeping its finished steps."""
        retry = partial(services.retry, execution=execution, from_step=from_step)
        self._write("app.retry", names.execution_id(execution), session, retry)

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

        def define(conn: sa.Connection) -> None:
            services.schedule(
                conn,
                name,
                self.resolve(task),
                payload,
                cron=cron,
                timezone=timezone,
                catch_up=catch_up,
            )

        self._write("app.schedule", name, session, define)

    def unschedule(self, name: str, *, session: SessionLike | None = None) -> bool:
        """Remove a schedule, and cancel its executions that have not started."""
        return self._write("app.unschedule", name, session, partial(services.unschedule, name=name))

    def pause_queue(self, name: str, *, session: SessionLike | None = None) -> None:
        self._write("app.pause_queue", name, session, partial(services.pause_queue, name=name))

    def resume_queue(self, name: str, *, session: SessionLike | None = None) -> None:
        self._write("app.resume_queue", name, session, partial(services.resume_queue, name=name))

    def drop_queue(
        self, name: str, *, force: bool = False, session: SessionLike | None = None
    ) -> int:
        """Remove a queue's executions, and return how many. `force` cancels open ones."""
        drop = partial(drop_in_batches, lambda: self._writing(session), name, force)
        return self._once("app.drop_queue", name, session, drop)

    def queue_stats(self, *, session: SessionLike | None = None) -> dict[str | None, QueueStats]:
        with self._connection(session) as conn:
            return services.queue_stats(conn)

    def check(self, *, task: TaskRef | None = None, sample: int | None = None) -> list[Problem]:
        """Replay the open executions against this code, and say which would be blocked or stranded.

        It calls no step's function and writes nothing. The list is empty if all is well. `task`
        keeps to one task's executions, and `sample` to that many, picked at random.
        """
        return Check(self, [] if task is None else [task_name(task)], sample).run()

    def lease(self, name: str, *, ttl: Duration = "30s") -> Lease:
        """For a `with` block, which raises LeaseHeld if another holds this name."""
        if names.name(name, "a lease's name").startswith(RESERVED_PREFIX):
            raise ConfigurationError(f'lease names that start "{RESERVED_PREFIX}" are reserved')
        return Lease(self.database.pool, name, positive_duration(ttl, "ttl"))

    def migrate(self) -> list[str]:
        """Bring the schema up to date, and return the revisions that this call applied."""
        from durable.db import migrations  # Alembic is slow to import

        pool = self.database.new_pool(size=1, timeouts=Timeouts.for_migrations())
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
