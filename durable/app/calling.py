"""Starting work, signalling it, and reading what comes of it."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar, Unpack, cast, overload
from uuid import UUID

from durable import services
from durable.errors import InvalidValue, UsageError
from durable.runtime.caller import Caller
from durable.runtime.entities import EntityType
from durable.runtime.replay import handle
from durable.runtime.replay.handle import Handle, id_in
from durable.runtime.replay.origins import with_origin
from durable.runtime.replay.run import CURRENT_RUN
from durable.runtime.replay.transactions import next_seed
from durable.runtime.streams import Reader, StreamItem
from durable.services.entities.state import read_state
from durable.services.events.emit import new_event
from durable.services.executions.options import Invocation, InvokeOptions, Items, task_and_items
from durable.sql.transaction import SessionLike
from durable.tasks import OMITTED, TakesAnything, TakesNothing, TakesPayload, unbound
from durable.values import names
from durable.values.codec import PLAIN
from durable.values.durations import Duration
from durable.values.names import EntityId, ExecutionRef

P = TypeVar("P")
R = TypeVar("R")
S = TypeVar("S")


class Calling(Caller):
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

    @overload
    def invoke(
        self,
        task: TakesNothing[R],
        *,
        session: SessionLike | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]: ...
    @overload
    def invoke(
        self,
        task: TakesPayload[P, R],
        payload: P,
        *,
        session: SessionLike | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]: ...
    @overload
    def invoke(
        self,
        task: TakesAnything[R],
        *,
        arguments: Mapping[str, Any],
        session: SessionLike | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[R]: ...
    @overload
    def invoke(
        self,
        task: str,
        payload: Any = ...,
        *,
        arguments: Mapping[str, Any] | None = ...,
        session: SessionLike | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> Handle[Any]: ...
    def invoke(
        self,
        task: Any,
        payload: Any = OMITTED,
        *,
        arguments: Mapping[str, Any] | None = None,
        session: SessionLike | None = None,
        **options: Unpack[InvokeOptions],
    ) -> Handle[Any]:
        """Start an execution of a task, and return its handle.

        Give it `task.bind(...)`, or else a task or its name, with `arguments` by name or a payload
        for the first parameter. What is left out takes the handler's default. A value that does not
        fit its annotation, or cannot be stored, raises InvalidValue.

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
        task, payload = unbound(task, payload, arguments)
        return self.invoke_as(task, [payload], session, options)[0]

    @overload
    def invoke_many(
        self,
        task: TakesPayload[P, R],
        payloads: Iterable[P | Invocation[P]],
        *,
        session: SessionLike | None = ...,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[R]]: ...
    @overload
    def invoke_many(
        self,
        task: TakesAnything[R] | Items[R],
        payloads: Items[R] = ...,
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
        task: Any,
        payloads: Iterable[Any] = OMITTED,
        *,
        session: SessionLike | None = None,
        **options: Unpack[InvokeOptions],
    ) -> list[Handle[Any]]:
        """Start one execution for each payload, in one commit, and return their handles in order.

        An item may be a bound task, and a list of those needs no task before it. It takes the
        options of `invoke`. Wrap an item in `Invocation` to give it its own.
        """
        return self.invoke_as(*task_and_items(task, payloads), session, options)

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
