"""How the engine waits. It is written as coroutines, and never blocks by itself.

Each `await` hands a request to whatever drives the coroutine. `drive` serves them by blocking its
thread. An event loop can serve the same requests by awaiting them.
"""

import types
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, overload

from durable.runtime.promise import Promise
from durable.runtime.replay.door import Batched, RunWriter, StepOrCheck
from durable.runtime.replay.outbox import Outbox
from durable.services.executions.fence import Verdict
from durable.services.permits.grant import Ask, Decision, GiveBack
from durable.services.steps.save import Saved
from durable.services.steps.wait import Answer, Wait

T = TypeVar("T")
Engine = Coroutine[Any, Any, T]


@dataclass(slots=True)
class Blocking(Generic[T]):
    """A function that holds its thread, such as a step's."""

    call: Callable[[], T]


Request = Batched | Promise[Any] | Blocking[Any]


@overload
def reply_to(request: StepOrCheck) -> Engine[Saved]: ...
@overload
def reply_to(request: Wait) -> Engine[Answer]: ...
@overload
def reply_to(request: Ask | GiveBack) -> Engine[Decision | Verdict]: ...
@overload
def reply_to(request: Outbox) -> Engine[Verdict]: ...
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
            else:
                reply = writer.commit(request)  # type: ignore[arg-type]
            resume = engine.send
        except BaseException as error:
            resume, reply = engine.throw, error
