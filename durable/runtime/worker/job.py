"""What takes up one place in a worker: a run, or the runs of a batch."""

import asyncio
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from traceback import walk_stack
from types import FrameType, TracebackType
from typing import Any

from durable.runtime.replay.run import Run


class Job:
    __slots__ = ("lease_token", "runs", "started_at", "thread")
    thread: threading.Thread

    def __init__(self, runs: tuple[Run, ...], lease_token: int) -> None:
        self.runs, self.lease_token = runs, lease_token
        self.started_at: float | None = None

    @property
    def lead(self) -> Run:
        """The run whose context the handler has."""
        return next((run.lead for run in self.runs if run.lead), self.runs[0])

    @property
    def tasks(self) -> list["asyncio.Task[Any]"]:
        """Those that run its code on the event loop, the handler's last."""
        run = self.lead
        own = [run.sequencer.task if run.sequencer else run.middleware_task]
        return [task for task in [step.task for step in run.open_steps.copy()] + own if task]

    def is_overdue(self, grace: float = 0) -> bool:
        limit = self.runs[0].task.timeout
        if limit is None or self.started_at is None:
            return False
        return time.monotonic() - self.started_at > limit.total_seconds() + grace

    def whereabouts(self) -> TracebackType | None:
        """The line that it has reached, as a traceback."""
        task = next(iter(self.tasks), None)
        if task and asyncio.current_task(task.get_loop()) is not task:
            return _traceback(reversed(list(_awaiting(task.get_coro()))))
        return stack_of(self.lead.writer.loop.thread_id if task else self.thread.ident)


def stack_of(thread_id: int | None) -> TracebackType | None:
    innermost = sys._current_frames().get(thread_id or 0)
    return _traceback(frame for frame, _ in walk_stack(innermost)) if innermost else None


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while isinstance(frame := getattr(coroutine, "cr_frame", None), FrameType):
        yield frame
        coroutine = coroutine.cr_await


def _traceback(outwards: Iterable[FrameType]) -> TracebackType | None:
    trace = None
    for frame in outwards:
        trace = TracebackType(trace, frame, frame.f_lasti, frame.f_lineno or 0)
    return trace
