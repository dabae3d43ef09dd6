"""Replaying a recording against the code at hand. No step's function runs, and nothing is kept."""

import contextvars
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from durable.errors import CODE_FAULTS, PermanentError, UsageError
from durable.models import BlockedBy
from durable.runtime.application import Application
from durable.runtime.loop import EventLoop
from durable.runtime.replay.executor import call_handler, read_state
from durable.runtime.replay.history import History
from durable.runtime.replay.middleware import require_fit
from durable.runtime.replay.payloads import read_payload
from durable.runtime.replay.run import CURRENT_RUN, Interrupt, Run
from durable.services.queries.histories import Recording
from durable.services.runs.outcomes import (
    Requeue,
)
from durable.values.failures import describe

PATIENCE = 10.0  # seconds for one replay, before its handler counts as hanging
_MOST_HANGS = 2  # of one task, as each costs that long and a thread
_MOST_WAITS = 2  # in vain, for calls of one task. It has failed the check by then


class Finding(NamedTuple):
    cause: str
    reason: str


class DryRun(Run):
    is_dry = True
    finding: Finding | None = None

    def block(self, cause: BlockedBy, reason: str) -> NoReturn:
        self.finding = self.finding or Finding(cause.value, reason)
        self.release(Requeue())

    def replay(self) -> None:
        if self.claim.turn and self.claim.turn.is_stale:  # as a forced retry would run it
            self.claim = self.claim._replace(turn=self.claim.turn._replace(is_stale=False))
            self.replay()
            self.finding = None  # without one, it fails at its turn under any release
            return
        try:
            # A handler that has made no keyed call may do its work in its body.
            history = self.journal.history
            if history and not history.is_exhausted and not self.task.limits.batching:
                self._call_handler(history)
            else:
                self.drive(read_payload(self))
                self.drive(read_state(self))
        except PermanentError as error:
            self.finding = Finding(BlockedBy.UNREADABLE.value, f"it would fail, as {error}")
        except UsageError as error:
            self.note_misuse(error)
        except Interrupt:
            pass
        if self.misuse and not self.finding:
            self.finding = Finding(BlockedBy.MISUSE.value, describe(self.misuse.error).error)

    def _call_handler(self, history: History) -> None:
        try:
            self.drive(call_handler(self))
        except BaseException as error:
            if self.outcome or self.misuse or self.journal.has_stored(error):
                return
            if isinstance(error, CODE_FAULTS):
                self.note_misuse(error)
            elif history.goes_further:  # further on, it might be raised under any release
                where = traceback.extract_tb(error.__traceback__)[-1]
                why = f"{describe(error).error}, at {where.filename}:{where.lineno}"
                self.finding = Finding("handler raised", f"its handler raised {why}")


def _stop_once_exhausted() -> None:
    """What follows the last stored step has never run, and must not now."""
    if (history := (run := CURRENT_RUN.get()).journal.history) and history.is_exhausted:
        run.release(Requeue())


class Replayer:
    """Replays on another thread, which it leaves behind if a handler hangs."""

    def __init__(self, app: Application) -> None:
        self._app = app = app.for_worker().twin()
        app.hooks.keyed_call_returned = [_stop_once_exhausted]
        require_fit(app)
        self._loop = EventLoop(cleanups=app.hooks.thread_ended)
        self._writer: Any = SimpleNamespace(app=app, loop=self._loop, stopping=threading.Event())
        self._hangs: dict[str, list[Finding]] = {}
        self._divergences = Counter[str]()

    def replay(self, recordings: Iterable[Recording]) -> list[DryRun]:
        """Each recording's task must be declared."""
        tasks = self._app.tasks
        runs = [DryRun(self._writer, tasks[r.task], r.as_claim(), r.steps) for r in recordings]
        queue = deque(runs)
        while queue:
            self._watch(queue)
        self._loop.threads.close()
        return runs

    def _watch(self, queue: deque[DryRun]) -> None:
        """Returns when the queue is done, or its thread hangs."""
        current: list[tuple[DryRun, float]] = []
        thread = threading.Thread(target=self._work, args=(queue, current), daemon=True)
        thread.start()
        while thread.is_alive():
            thread.join(PATIENCE / 10)
            for run, began in current.copy():
                frame = sys._current_frames().get(thread.ident or 0)
                if frame and time.monotonic() - began > PATIENCE:
                    where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                    why = f"its handler was still at {where} after {PATIENCE:g} s"
                    run.finding = Finding("handler hung", why)
                    run.guard.stop(gone=True)
                    run.abort()
                    self._hangs.setdefault(run.task.name, []).append(run.finding)
                    return

    def _work(self, queue: deque[DryRun], current: list[tuple[DryRun, float]]) -> None:
        try:
            while queue:
                run = queue.popleft()
                if len(hangs := self._hangs.get(run.task.name, [])) >= _MOST_HANGS:
                    run.finding = hangs[0]
                    continue
                current[:] = [(run, time.monotonic())]
                run.is_impatient = self._divergences[run.task.name] >= _MOST_WAITS
                contextvars.Context().run(run.replay)
                if run.finding and run.finding.cause == BlockedBy.DIVERGENCE:
                    self._divergences[run.task.name] += 1
                if run.guard.gone:
                    return
        finally:
            current.clear()
            for cleanup in self._app.hooks.thread_ended:
                cleanup()
