"""Where tracing, hosts and the test harness join in with a run."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Literal, NamedTuple, Protocol
from uuid import UUID

from durable.db.step_transaction import Guard, StepTransaction

RunOutcome = Literal[
    "completed",
    "failed",
    "cancelled",
    "suspended",
    "retrying",
    "rerun",
    "blocked",
    "interrupted",
    "continued",
]


class StepTry(NamedTuple):
    execution_id: UUID
    task: str
    key: str
    attempt: int  # counts from 1


class RunSuspended(NamedTuple):
    execution_id: UUID
    step_key: str


class RunEnded(NamedTuple):
    execution_id: UUID
    task: str
    outcome: RunOutcome
    start_delay: timedelta | None  # from being due to being claimed, if this was its first run


class Orm(Protocol):
    """A host's ORM, in which a handler may leave something open."""

    def objection(self) -> str | Callable[[], str | None] | None:
        """What is open that a suspension or a replay would lose, and how to mend it.

        The event loop cannot wait to find out, and may be given a function to call on a thread.
        """

    def is_in_use(self) -> bool:
        """Asked on the event loop: whether leaving this step or run may wait for the database."""

    def commit(self) -> None:
        """Commit the writes that are waiting, if there are any."""

    def roll_back(self) -> None: ...


class Middleware(NamedTuple):
    call: Callable[[Any, Callable[[], Any]], Any]
    is_async: bool
    plain_only: bool


def _run_async(coroutine: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop) -> Any:
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()


@dataclass
class Hooks:
    """Each list is in the order of calling, so its first wrapper is the outermost."""

    # Given the run's context. For an async handler they are entered on the event loop, and while
    # the ORM is in use they are left on a thread. The same goes for those of `around_thread`.
    around_run: list[Callable[[Any], AbstractContextManager[object]]] = field(default_factory=list)
    middleware: list[Middleware] = field(default_factory=list)  # the app's own, inside those
    # Around calling a step's function and storing its outcome. A replayed step has no try.
    around_step: list[Callable[[StepTry], AbstractContextManager[object]]] = field(
        default_factory=list
    )
    # These two are called where the handler runs, and may interrupt it.
    keyed_call_returned: list[Callable[[], object]] = field(default_factory=list)
    run_suspended: list[Callable[[RunSuspended], object]] = field(default_factory=list)
    # Before the outcome commits, on any thread. An error is logged, and changes nothing.
    run_ended: list[Callable[[RunEnded], object]] = field(default_factory=list)
    thread_ended: list[Callable[[], object]] = field(default_factory=list)
    # Called before steps run beside their handler. What it returns gives each a host context, on
    # its thread or, for an async function of an async handler, on the event loop.
    around_thread: list[Callable[[], Callable[[], AbstractContextManager[object]]]] = field(
        default_factory=list
    )

    # Blocks a run's thread while the loop runs a coroutine, which does not raise.
    run_async: Callable[[Coroutine[Any, Any, Any], asyncio.AbstractEventLoop], Any] = _run_async
    # Says where the host's async code makes its blocking calls, in this context from now on.
    block_on: Callable[[Executor | None], object] = lambda executor: None
    orm: Orm | None = None
    # Opens the transaction of a `ctx.transaction`, by default a Session on the app's engine.
    step_transaction: Callable[[Guard], AbstractContextManager[StepTransaction]] | None = None
    # What a new execution or event stores as origin["trace"].
    trace_carrier: Callable[[], dict[str, str]] | None = None

    def copy(self) -> "Hooks":
        lists: dict[str, Any] = {k: it.copy() for k, it in vars(self).items() if type(it) is list}
        return replace(self, **lists)
