"""Which step does this thread belong to? The steps whose functions are running."""

import asyncio
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False, slots=True)
class OpenStep:
    key: str
    attempt: int
    redos: int  # which, with its key, decides its idempotency key
    is_branch: bool
    is_transaction: bool = False
    timeout: float = 0  # seconds, if it has one
    is_abandoned: bool = False  # it has timed out, and its function may still be running
    is_spoilt: bool = False  # a thread that may be its own was refused, so its result is not kept
    task: asyncio.Task[Any] | None = None  # while an async function runs


CURRENT_STEP: ContextVar[OpenStep | None] = ContextVar("durable_step", default=None)


class OpenSteps(list[OpenStep]):
    left_behind: tuple[Future[Any], ...] = ()  # the functions of steps that have timed out
    is_async = False  # the handler goes on while steps are open

    @property
    def current(self) -> OpenStep | None:
        """This context's step. A thread with none is inside some open step, which started it."""
        guess = last[0] if (last := self[-1:]) else None
        return CURRENT_STEP.get(guess) if self.is_async else CURRENT_STEP.get() or guess

    @property
    def known(self) -> OpenStep | None:
        """The current step, unless this thread could as well belong to another."""
        step = self.current
        if step is None or CURRENT_STEP.get():
            return step
        has_rivals = (
            step.is_branch or len(self) > 1 or not all(each.done() for each in self.left_behind)
        )
        return None if has_rivals else step
