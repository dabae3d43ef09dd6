"""Starting the steps of an async handler. A plain function first waits for a thread's slot."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

from durable.runtime.promise import Promise
from durable.runtime.replay.attempt import Attempt
from durable.runtime.replay.branches import POLL, Branch, Scheduler
from durable.runtime.replay.driver import LoopDriver
from durable.runtime.replay.run import Interrupt, Run


class LoopScheduler(Scheduler):
    """`changed` is called when there may be more to do."""

    cause: BaseException | None = None  # of the backoff for which the run was given up
    _slot: Promise[None] | None = None  # for the first in `_for_threads`
    _poll: asyncio.TimerHandle | None = None
    _is_stopped = False

    def __init__(self, run: Run, changed: Callable[[], None]) -> None:
        super().__init__(run)
        self._loop, self._changed = run.writer.loop, changed
        # It asks for one slot at a time, so that a large gather does not hold up other runs.
        self._for_threads: deque[Branch] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self._slot)

    @property
    def has_unstarted(self) -> bool:
        """One that is running counts if it has a limit, as it may yet be refused its permit."""
        unsure = (it.group.held or it.call.options.get("limit") for it in self.running)
        return self._has_ready or bool(self.later) or any(unsure)

    @property
    def _has_ready(self) -> bool:
        return bool(self._ready or self._for_threads)

    def start_next(self, *, is_beside_one: bool) -> bool:
        """False if none can start."""
        self._is_beside_one = is_beside_one
        if self.later and not self._poll:
            self._poll = self._loop.aio.call_later(POLL, self._look, context=Context())
        if not (self._ready or self._for_threads):
            return False
        if not self.may_start:
            self._withdraw()
            return False
        if self._ready:
            if (branch := self._ready.popleft()).kind.needs_a_thread(branch.call):
                self._for_threads.append(branch)
            else:
                self._start(branch)
            return True
        first = self._for_threads[0]
        if self._slot is None and (slot := self._loop.slots.take(first.call, self._run)):
            self._slot = slot
            slot.then(lambda _: self._loop.post(self._changed))
        if self._slot and not self._slot.is_kept:
            return False
        self._slot = None
        self._start(self._for_threads.popleft())
        return True

    def _launch(self, branch: Branch, attempt: Attempt) -> None:
        context, done = branch.group.context.copy(), partial(self._ended, branch)
        LoopDriver(self._run.writer, attempt.make(), context, done).resume()

    def _ended(self, branch: Branch, result: Any, error: BaseException | None) -> None:
        self.note(branch, result, error)
        self._changed()

    def note(self, branch: Branch, result: Any, error: BaseException | None) -> None:
        if branch.kind.needs_a_thread(branch.call):
            self._loop.slots.give_back(branch.call)
        super().note(branch, result, error)

    def _look(self) -> None:
        def resume(offered: set[Branch] | None, error: BaseException | None) -> None:
            self._poll = None
            self.resume(offered or set())
            self._changed()

        if not self._is_stopped:
            self._loop.call(LoopDriver(self._run.writer, self.offers(), Context(), resume).resume)

    def give_up(self, context: Context) -> None:
        """Unless one of those that wait turns out to be due."""
        if self._ready or not self.resume(set()):
            try:
                context.run(self.leave)
            except Interrupt as interrupt:
                self.cause = interrupt.__cause__

    def stop(self) -> None:
        self._is_stopped = True
        if not (self.running or self._poll):
            self._changed = lambda: None  # which spares the cycle collector
        self._withdraw()

    def _withdraw(self) -> None:
        if self._slot:
            self._slot = None
            self._loop.slots.give_back(self._for_threads[0].call)
