"""How the engine waits. It is written as coroutines, and never blocks by itself.

Each `await` hands a request to whatever drives the coroutine. `drive` serves them by blocking its
thread, and `LoopDriver` by callbacks on an event loop.
"""

import asyncio
import time
import types
from collections.abc import Callable, Coroutine
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar, overload

from durable.runtime.loop import Caught, caught
from durable.runtime.promise import Promise
from durable.runtime.replay.door import Alone, Batched, RunWriter, StepOrCheck
from durable.runtime.replay.outbox import Outbox
from durable.services.executions.fence import Verdict
from durable.services.permits.grant import Ask, Decision, GiveBack
from durable.services.runs.outcomes import Block
from durable.services.steps.save import Saved, StepWrites
from durable.services.steps.wait import Answer, Wait

T = TypeVar("T")
Engine = Coroutine[Any, Any, T]


@dataclass(slots=True)
class Blocking(Generic[T]):
    """A function that holds its thread, such as a step's."""

    call: Callable[[], T]


@dataclass(slots=True)
class Awaited:
    """Users' async code, which gets a task of its own on the event loop."""

    coroutine: Coroutine[Any, Any, Caught]


@dataclass(slots=True)
class Pause:
    seconds: float


Request = Batched | Alone[Any] | Promise[Any] | Blocking[Any] | Awaited | Pause


@overload
def reply_to(request: StepOrCheck) -> Engine[Saved]: ...
@overload
def reply_to(request: StepWrites) -> Engine[list[Saved] | Saved]: ...
@overload
def reply_to(request: Wait) -> Engine[Answer]: ...
@overload
def reply_to(request: Ask | GiveBack) -> Engine[Decision | Verdict]: ...
@overload
def reply_to(request: Outbox) -> Engine[Verdict]: ...
@overload
def reply_to(request: Alone[T]) -> Engine[list[T] | Block | None]: ...
@overload
def reply_to(request: Awaited) -> Engine[Caught]: ...
@overload
def reply_to(request: Pause) -> Engine[None]: ...
@overload
def reply_to(request: Promise[T] | Blocking[T]) -> Engine[T]: ...
@types.coroutine
def reply_to(request: Request) -> Any:
    return (yield request)


def drive(writer: RunWriter, engine: Engine[T]) -> T:
    """Run a piece of the engine to its end, on this thread."""
    resume: Callable[[Any], Request] = engine.send
    reply: Any = None
    while True:
        try:
            request = resume(reply)
        except StopIteration as done:
            result: T = done.value
            return result
        try:
            if type(request) is Blocking:
                reply = request.call()
            elif type(request) is Promise:
                reply = request.result()
            elif type(request) is Awaited:
                reply = writer.app.hooks.run_async(request.coroutine, writer.loop.aio)
            elif type(request) is Pause:
                time.sleep(request.seconds)
            else:
                reply = writer.commit(request)  # type: ignore[arg-type]
            resume = engine.send
        except BaseException as error:
            resume, reply = engine.throw, error


class LoopDriver:
    """Runs a piece of the engine on the event loop, and gives `done` its result and its error.

    It is no task, so nothing that cancels the code which waits for it can stop it half-way.
    """

    __slots__ = ("_context", "_done", "_engine", "_writer")

    def __init__(
        self, writer: RunWriter, engine: Engine[Any], context: Context, done: Callable[..., object]
    ) -> None:
        self._writer, self._engine, self._context, self._done = writer, engine, context, done

    def resume(self, reply: Any = None, error: BaseException | None = None) -> None:
        """Call it once to start."""
        try:
            if error is None:
                request = self._context.run(self._engine.send, reply)
            else:
                request = self._context.run(self._engine.throw, error)
        except StopIteration as done:
            reply, error = done.value, None
        except BaseException as raised:
            reply, error = None, raised
        else:
            return self._serve(request)
        self._done(reply, error)

    def _serve(self, request: Request) -> None:
        writer, loop = self._writer, self._writer.loop
        if type(request) is Awaited:
            task = loop.aio.create_task(request.coroutine, context=self._context)
            task.add_done_callback(self._task_ended, context=loop.context)
        elif type(request) is Promise:
            request.then(self._reply)
        elif type(request) is Blocking:
            loop.threads.start(partial(self._context.run, request.call), self._reply)
        elif type(request) is Pause:
            loop.aio.call_later(request.seconds, self._reply, None)
        elif type(request) is not Alone:
            writer.submit(request).then(self._reply)  # type: ignore[arg-type]
        elif slot := writer.lone_slots.take(self):
            slot.then(lambda _: loop.post(self._commit_alone, request))
        else:
            self._commit_alone(request)

    def _reply(self, reply: Any, error: BaseException | None = None) -> None:
        self._writer.loop.post(self.resume, reply, error)

    def _task_ended(self, task: "asyncio.Task[Caught]") -> None:
        outcome = caught(task.result) if task.cancelled() else task.result()
        self._writer.loop.call(self.resume, outcome)

    def _commit_alone(self, write: Alone[Any]) -> None:
        def commit() -> Any:
            try:
                return self._context.run(self._writer.commit, write)
            finally:
                self._writer.lone_slots.give_back(self)

        self._writer.loop.threads.start(commit, self._reply)
