"""What one thread does at a time: a run, or the runs of a batch."""

import sys
import threading
import time
from traceback import walk_stack
from types import TracebackType

from durable.runtime.replay.run import Run


class Job:
    __slots__ = ("lease_token", "runs", "started_at", "thread")
    thread: threading.Thread

    def __init__(self, runs: tuple[Run, ...], lease_token: int) -> None:
        self.runs, self.lease_token = runs, lease_token
        self.started_at: float | None = None

    def is_overdue(self, grace: float = 0) -> bool:
        limit = self.runs[0].task.timeout
        if limit is None or self.started_at is None:
            return False
        return time.monotonic() - self.started_at > limit.total_seconds() + grace

    def whereabouts(self) -> TracebackType | None:
        """The line that its thread has reached, as a traceback."""
        innermost, trace = sys._current_frames().get(self.thread.ident or 0), None
        for frame, line in walk_stack(innermost) if innermost else ():
            trace = TracebackType(trace, frame, frame.f_lasti, line or 0)
        return trace
