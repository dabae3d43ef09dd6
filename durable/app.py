"""The front door."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Protocol, TypeVar, Unpack, cast, overload
from uuid import UUID

import sqlalchemy as sa

from durable import services
from durable.db.database import Database, Source
from durable.db.lease import Lease
from durable.db.pool import Timeouts
from durable.db.schemas import GivenSchemas, Schemas
from durable.errors import ConfigurationError, InvalidValue, UsageError
from durable.limits import Limit, parse_rate
from durable.models import SCHEMA, Execution
from durable.runtime.caller import Caller, on_every_run
from durable.runtime.check import Check, Problem
from durable.runtime.entities import EntityType
from durable.runtime.erasure import Erased, Erasure, subject_of
from durable.runtime.replay import handle
from durable.runtime.replay.batch import BatchContext
from durable.runtime.replay.context import Context, Middleware
from durable.runtime.replay.handle import Handle, id_in
from durable.runtime.replay.origins import with_origin
from durable.runtime.replay.run import CURRENT_RUN
from durable.runtime.replay.transactions import next_seed
from durable.runtime.streams import Reader, StreamItem
from durable.services.entities.state import read_state
from durable.services.events.emit import new_event
from durable.services.executions.options import Invocation, InvokeOptions
from durable.services.leases import RESERVED_PREFIX
from durable.services.limit_settings import LimitRef, find_limit, names_of
from durable.services.queries.executions import Filters, read_outcome
from durable.services.queries.stats import QueueStats
from durable.services.queues import drop_in_batches
from durable.services.secrets import rotate_secrets
from durable.sql.transaction import SessionLike, connection_of
from durable.tasks import (
    OMITTED,
    Batching,
    CommonOptions,
    EntitySpec,
    Task,
    TaskOptions,
    TaskRef,
    declare,
    task_name,
)
from durable.values import names
from durable.values.calendar import CatchUp
from durable.values.codec import PLAIN
from durable.values.durations import Duration, duration, optional_duration, positive_duration
from durable.values.encoding.keys import GivenKeys
from durable.values.names import EntityId, ExecutionRef

P = TypeVar("P")
R = TypeVar("R")
S = TypeVar("S")
M = TypeVar("M", bound=Middleware)


class TaskDecorator(Protocol):
    @overload
    def __call__(self, handler: Callable[[Context, P], R], /) -> Task[P, R]: ...
    @overload
    def __call__(self, handler: Callable[[Context], R], /) -> Task[None, R]: ...


class BatchTaskDecorator(Protocol):
    def __call__(self, handler: Callable[[BatchContext, list[P]], Any], /) -> Task[P, Any]: ...


class Durable(Caller):
    """Your app's tasks, and its way to the database. It connects on first use.

    - `source` is an Engine, a URL, a function that gives either, or None to read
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
    `atomic()`, which it joins.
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
        """Declare a handler, as `@app.task` or `@app.task(...)`.

        The handler takes `(ctx)` or `(ctx, payload)`. A bad option raises a ValueError at once.

        - `name`: the task's name. By default, the function's.
        - `queue`: where its executions go. By default, "default".
        - `retry`: a `Retry`, for the handler and for its steps.
        - `timeout`: how long one run may take. Sleeps and waits do not count.
        - `dead_letter`: a task to invoke with the payload when an execution fails for good.
        - `remove_on_complete`, `remove_on_fail`: how long ended executions are kept. By default,
          for ever.
        - `cron`: a cron line. `catch_up` says which missed ticks run: "latest", "all" or "none".
        - `window`: the time of day when it may run, such as `("22:00", "06:00")`.
        - `timezone`: the zone of `cron` and `window`. By default, "UTC".
        - `on_event`: start an execution for each event of this name that has the fields in `match`.
        - `concurrency`, `group_concurrency`: how many may run at once, in all and for each `group`.
        - `rate_limit`: how many may start in a period, such as `(100, "1m")`.
        - `strict_replay`: False lets steps come in any order, so a renamed step runs again.
        """
        if handler is None:
            return lambda handler: self.add_task(declare(handler, options))
        return self.add_task(declare(handler, options))

    def batch_task(
        self, *, size: int = 100, wait: Duration = "1s", **options: Unpack[CommonOptions]
    ) -> BatchTaskDecorator:
        """Declare a handler of up to `size` payloads, gathered for up to `wait`.

        It takes `(ctx, payloads)`, and returns None, or a list with a result or an exception for
        each payload. Of the options of `task`, it takes `name`, `queue`, `retry`, `timeout`,
        `dead_letter`, `remove_on_complete`, `remove_on_fail`, `window` and `timezone`.
        """
        batching = Batching(names.whole_number(size, "size"), duration(wait, "wait"))
        return lambda handler: self.add_task(declare(handler, cast(TaskOptions, options), batching))

    def entity(self, name: str, state: Callable[[], S]) -> EntityType[S]:
        """Declare a kind of entity. Each new id starts from `state()`, so give fields defaults."""
        return EntityType(self, EntitySpec(name, state))

    @overload
    def get_state(
        self, entity: EntityType[S], entity_id: EntityId, *, session: SessionLike | None = ...
    ) -> S | None: ...
    @overload
    def get_state(
        self, entity: str, entity_id: EntityId, *, session: SessionLike | None = ...
    ) -> Any: ...
    def get_state(
        self,
        entity: EntityType[Any] | str,
        entity_id: EntityId,
        *,
        session: SessionLike | None = None,
    ) -> Any:
        """The state that the last completed call left, or None. It does not wait for open calls."""
        if not isinstance(entity, EntityType | str):
            raise InvalidValue(
                f"get_state takes what app.entity() returned, or its name, not {entity!r}"
            )
        spec = entity.spec if isinstance(entity, EntityType) else self.entities.get(entity)
        name = spec.name if spec else names.name(cast(str, entity), "an entity's name")
        with self._connection(session) as conn:
            text = read_state(conn, name, entity_id := names.entity_id(entity_id))
        codec = (spec.codec if spec else PLAIN).loading_with(self.keys)
        try:
            return text and codec.load(text, classes=True).value
        except InvalidValue as error:
            raise InvalidValue(f'the state of {name} "{entity_id}" {error}') from None

    def limit(
        self, name: str, *, rate: tuple[int, Duration] | None = None, concurrency: int | None = None
    ) -> Limit:
        """Declare a limit for steps to share, in any task and on any worker.

        `rate` is how many tries may start in a period, such as `(4, "1s")`. `concurrency` is how
        many may run at once. A step that must wait holds no thread, and keeps its place.
        """
        if rate is None and concurrency is None:
            raise ConfigurationError(
                f'limit "{name}" limits nothing: give it rate= or concurrency='
            )
        most = None if concurrency is None else names.whole_number(concurrency, "concurrency")
        limit = Limit(names.name(name, "a limit's name"), parse_rate(rate, "rate"), most)
        if self.limits.setdefault(name, limit) != limit:
            raise ConfigurationError(f'there is already another limit named "{name}": import it')
        return limit

    def set_limit(
        self,
        limit: LimitRef,
        *,
        group: str | None = None,
        concurrency: int | None = None,
        group_concurrency: int | None = None,
        rate: tuple[int, Duration] | None = None,
        session: SessionLike | None = None,
    ) -> None:
        """Change the figures of a task, of one `group` of it, of a shared limit or of one key.

        This replaces any earlier setting of it, and outlasts deploys. Figures that are left out
        stay as the code has them. `concurrency=0` pauses. An unknown name raises LimitNotFound.
        """

        def change(conn: sa.Connection) -> None:
            services.set_limit(
                conn,
                self._limit_of(conn, limit),
                group=group,
                concurrency=concurrency,
                group_concurrency=group_concurrency,
                rate=rate,
            )

        what = (*names_of(limit), group, concurrency, group_concurrency, repr(rate))
        self._write("app.set_limit", what, session, change)

    def reset_limit(
        self, limit: LimitRef, *, group: str | None = None, session: SessionLike | None = None
    ) -> bool:
        """Undo a `set_limit`, and go back to what the code says. False if there was no setting."""

        def reset(conn: sa.Connection) -> bool:
            return services.reset_limit(conn, self._limit_of(conn, limit), group=group)

        return self._write("app.reset_limit", (*names_of(limit), group), session, reset)

    def _limit_of(self, conn: sa.Connection, limit: LimitRef) -> LimitRef:
        """A name may be that of a task or limit of ours which no worker has declared yet."""
        ours: list[LimitRef] = [*self.tasks.values(), *self.limits.values()]
        return find_limit(conn, limit, ours) if isinstance(limit, str) else limit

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
        """Start an execution of a task, given as itself or by name, and return its handle.

        With no payload, the handler's default applies. A payload that does not fit the handler's
        annotation, or cannot be stored, raises InvalidValue.

        - `queue`: another queue than the task's.
        - `priority`: a larger one runs first. By default, 0.
        - `delay` or `run_at`: start no sooner than this.
        - `dedupe_key`: while an execution of the task holds this key, return that one's handle.
        - `supersede`: replace the holder of `dedupe_key` instead.
        - `throttle`: start at most one in this period for each `dedupe_key`.
        - `debounce`: start once calls with this `dedupe_key` have paused for this long.
        - `group`: what the task's `group_concurrency` counts it under.
        - `meta`: fields to search by, such as `{"order": 7}`. Children inherit them.
        """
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
        """Start one execution for each payload, in one commit, and return their handles in order.

        It takes the options of `invoke`. Wrap a payload in `Invocation` to give it its own.
        """
        return self.invoke_as(task, payloads, session, options)

    @overload
    def wait_for_result(self, execution: Handle[R], *, timeout: Duration | None = ...) -> R: ...
    @overload
    def wait_for_result(
        self, execution: ExecutionRef, *, timeout: Duration | None = ...
    ) -> Any: ...
    def wait_for_result(self, execution: ExecutionRef, *, timeout: Duration | None = None) -> Any:
        """Block until the execution ends, and return its result.

        Raises ExecutionFailed, ExecutionCancelled, WaitTimeout or ExecutionNotFound. In a handler,
        use `ctx.wait_for_result`.
        """
        return handle.wait_for_result(self, execution, timeout)

    def stream(
        self, execution: ExecutionRef, after: str | None = None, timeout: Duration | None = None
    ) -> Iterator[StreamItem]:
        """Yield what an execution publishes, from the start or `after` a cursor, until it ends.

        Raises WaitTimeout if it has not ended within `timeout`, or ExecutionNotFound. It holds no
        connection while it waits.
        """
        if (run := CURRENT_RUN.get(None)) and not run.open_steps.current:
            raise UsageError("a handler must not block on a stream: read it inside a ctx.step")
        reader = Reader(self.database, id_in(self, execution), timeout).after(after)
        return self.keys.for_each(reader.items())

    def astream(
        self, execution: ExecutionRef, after: str | None = None, timeout: Duration | None = None
    ) -> AsyncIterator[StreamItem]:
        """As `stream`, for `async for`."""
        reader = Reader(self.database, id_in(self, execution), timeout).after(after)
        return self.keys.for_each_async(reader.aitems())

    def cancel(
        self,
        execution: ExecutionRef,
        *,
        reason: str | None = None,
        session: SessionLike | None = None,
    ) -> bool:
        """Cancel an execution and its linked children. Their compensations then run.

        Returns False if it had already ended or been told to stop. Raises ExecutionNotFound, or
        ExecutionBusy if another transaction holds its row for too long.
        """
        cancel = partial(services.cancel, execution=execution, reason=reason)
        return self._write("app.cancel", id_in(self, execution), session, cancel)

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
        """Publish an event, to everyone or `to` one execution, and return its id.

        A second event with the same name, recipient and `dedupe_key` is not stored. Raises
        ExecutionNotFound or ExecutionEnded if the recipient could never read it.
        """
        to = None if to is None else id_in(self, to)
        with self.keys.in_use():
            event = with_origin(self, new_event(name, payload, to, dedupe_key, meta), next_seed())

        def send() -> str:
            return str(self._publish(event, session))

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
        """Rerun a failed or cancelled execution, keeping its finished steps.

        `from_step` also forgets that step and all later ones. A blocked execution is tried again at
        once, and if it has diverged, its new steps may run. Raises NotRetryable if the retry would
        repeat an effect or lose one.
        """
        retry = partial(services.retry, execution=execution, from_step=from_step)
        self._write("app.retry", id_in(self, execution), session, retry)

    def dismiss(self, compensation: ExecutionRef, *, session: SessionLike | None = None) -> None:
        """Say that the step of a failed or cancelled compensation has been settled by hand.

        It then counts as having run, so neither it nor the execution that it undoes can be retried.
        Raises NotDismissable for anything else.
        """
        dismiss = partial(services.dismiss, compensation=compensation)
        self._write("app.dismiss", id_in(self, compensation), session, dismiss)

    def get_execution(
        self, execution: ExecutionRef, *, session: SessionLike | None = None
    ) -> Execution:
        """The execution as it is now, with its `steps`. Raises ExecutionNotFound."""
        with self._connection(session) as conn:
            return services.get_execution(conn, id_in(self, execution))

    def list_executions(
        self,
        *,
        limit: int = 100,
        after: ExecutionRef | None = None,
        session: SessionLike | None = None,
        **filters: Unpack[Filters],
    ) -> list[Execution]:
        """A page of executions, newest first. For the next page, pass the last one as `after`.

        - `status`, `task`, `queue`, `parent`, `dedupe_key`: with that value. `status` may be a
          list.
        - `meta`: with these fields. `fields` takes them as text, so "7" also finds 7.
        - `search`: by an id, a dedupe key, a value in `meta`, or `key=value`.
        - `since`, `until`: created in that range.
        - `ended_since`, `ended_until`: ended in that range.
        - `counted_as`: those that `queue_stats` counts under that name, such as "ready".
        - `owed`: compensations that have failed.
        - `blocked`: blocked, or with False, not blocked.
        """
        for execution in filter(None, (after, filters.get("parent"))):
            id_in(self, execution)
        with self._connection(session) as conn:
            return services.list_executions(conn, limit=limit, after=after, **filters)

    def explain(self, execution: ExecutionRef, *, session: SessionLike | None = None) -> str:
        """Why it is where it is. A chain of waits is followed to its root, with a line for each."""
        with self._connection(session) as conn:
            return services.explain(conn, id_in(self, execution))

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
        """Create or replace the schedule of this name, which invokes `task` at each tick of `cron`.

        `catch_up` says which missed ticks run: "latest", "all" or "none".
        """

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

        with self.keys.in_use():
            self._write("app.schedule", name, session, define)

    def unschedule(self, name: str, *, session: SessionLike | None = None) -> bool:
        """Remove a schedule, and cancel its executions that have not started. False if unknown."""
        return self._write("app.unschedule", name, session, partial(services.unschedule, name=name))

    def pause_schedule(self, name: TaskRef, *, session: SessionLike | None = None) -> None:
        """Skip a schedule's ticks until it is resumed. A task stands for its own `cron=`.

        The pause survives a deploy. Raises ScheduleNotFound.
        """
        pause = partial(services.pause_schedule, name=name)
        self._write("app.pause_schedule", task_name(name), session, pause)

    def resume_schedule(self, name: TaskRef, *, session: SessionLike | None = None) -> None:
        """Fire a paused schedule again, from its next tick on. Raises ScheduleNotFound."""
        resume = partial(services.resume_schedule, name=name)
        self._write("app.resume_schedule", task_name(name), session, resume)

    def run_schedule(self, name: TaskRef, *, session: SessionLike | None = None) -> Handle[Any]:
        """Start a run of a schedule now, even if it is paused. Raises ScheduleNotFound.

        If its task has `concurrency=1` and a run is open, it returns that one's handle.
        """

        def run(conn: sa.Connection) -> tuple[str, bool, str]:
            invoked = services.run_schedule(conn, name)
            return str(invoked.id), invoked.created, read_outcome(conn, invoked.id).task

        id_, created, task = self._write("app.run_schedule", task_name(name), session, run)
        return Handle(UUID(id_), created, self, task)

    def pause_queue(self, name: str, *, session: SessionLike | None = None) -> None:
        """Stop workers taking from a queue. What is running goes on until it ends or waits."""
        self._write("app.pause_queue", name, session, partial(services.pause_queue, name=name))

    def resume_queue(self, name: str, *, session: SessionLike | None = None) -> None:
        """Let workers take from a paused queue again."""
        self._write("app.resume_queue", name, session, partial(services.resume_queue, name=name))

    def drop_queue(
        self, name: str, *, force: bool = False, session: SessionLike | None = None
    ) -> int:
        """Remove a queue's executions, and return how many.

        Raises QueueNotEmpty if any is open, unless `force` is given, which cancels them.
        """
        drop = partial(drop_in_batches, lambda: self._writing(session), name, force)
        return self._once("app.drop_queue", name, session, drop)

    def erase(
        self,
        target: EntityType[Any] | ExecutionRef | None = None,
        entity_id: EntityId | None = None,
        /,
        *,
        meta: Mapping[str, Any] | None = None,
        force: bool = False,
        timeout: Duration = "1m",
    ) -> Erased:
        """Remove for good an execution, an entity's id, or all that has these fields of `meta`.

        Their descendants and events go too. Raises NotErasable if any is open, unless `force` is
        given, which cancels them and waits up to `timeout` for their compensations. It commits as
        it goes, so if it is cut short, call it again.
        """
        if isinstance(target, Handle):
            target = id_in(self, target)
        return Erasure(self, subject_of(target, entity_id, meta)).carry_out(force, timeout)

    def rotate_secrets(self) -> int:
        """Encrypt every stored secret under the first key, and return how many values changed.

        It covers each of the app's cells. Once it has returned, the other keys may be dropped.
        """
        return sum(rotate_secrets(it.database.pool.transaction, self.keys) for it in self.cells())

    def queue_stats(self, *, session: SessionLike | None = None) -> dict[str | None, QueueStats]:
        """The counts of each queue's open executions, by the queue's name."""
        with self._connection(session) as conn:
            return services.queue_stats(conn)

    def check(self, *, task: TaskRef | None = None, sample: int | None = None) -> list[Problem]:
        """Replay the open executions against this code, and say which would be blocked or stranded.

        It calls no step's function and writes nothing. The list is empty if all is well. `task`
        keeps to one task's executions, and `sample` to that many in each cell, picked at random.
        """
        tasks = [] if task is None else [task_name(task)]
        with self.keys.in_use():
            return [found for cell in self.cells() for found in Check(cell, tasks, sample).run()]

    def lease(self, name: str, *, ttl: Duration = "30s") -> Lease:
        """A lock across machines, for a `with` block, which raises LeaseHeld if another has it.

        It is renewed in the background. If its holder dies, it is free again after `ttl`.
        """
        if names.name(name, "a lease's name").startswith(RESERVED_PREFIX):
            raise ConfigurationError(f'lease names that start "{RESERVED_PREFIX}" are reserved')
        return Lease(self.database.pool, name, positive_duration(ttl, "ttl"))

    def migrate(self, *, session: SessionLike | None = None) -> list[str]:
        """Bring the schema up to date, and return the revisions that this call applied.

        With several cells, each is migrated in a transaction of its own, or in that of `session`.
        """
        from durable.db import migrations  # Alembic is slow to import

        def in_its_own_transaction(schema: str) -> list[str]:
            pool = self.using(schema).database.new_pool(size=1, timeouts=Timeouts.for_migrations())
            with closing(pool), pool.transaction() as conn:
                return migrations.upgrade(conn, schema=schema, is_alone=True)

        schemas = self.schemas.names()
        if session is None:
            return migrations.upgrade_each(schemas, in_its_own_transaction)
        conn = connection_of(session)
        return sorted({it for each in schemas for it in migrations.upgrade(conn, schema=each)})

    def close(self) -> None:
        """Close our idle connections. An Engine that you gave is left alone."""
        self.home.close()

    @property
    def execution_options(self) -> dict[str, Any]:
        """Points your own queries on `durable.models`, and the services, at this app's schema."""
        return {"schema_translate_map": {SCHEMA: self.database.schema}}
