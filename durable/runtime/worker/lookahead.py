"""Checking the claims of waiting runs in the statement that saves other runs' steps.

A step starts only on a fresh answer from the database. A thread has one when it goes from step to
step. This gives it one when it goes from a run's last step to the next run's first.
"""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from durable.db.lease import Lease
from durable.models import StepKind
from durable.runtime.replay.run import Run
from durable.runtime.worker.job import Job
from durable.services.executions.fence import Verdict
from durable.services.steps.save import Saved, StepWrite, VerifyClaim, Write, save_steps
from durable.sql.expressions import Executor


class Lookahead:
    def __init__(self, lease: Lease, lines: list[deque[Job]]) -> None:
        self._lease, self._lines = lease, lines
        self._starts = 0  # since the last statement
        self._heard: tuple[datetime, float] | None = None  # a statement's time, and ours

    def save_steps(self, conn: Executor, writes: list[Write]) -> Sequence[Saved]:
        runs = self._next_runs(writes) if self._lease.is_proved else []
        token = self._lease.token
        replies = save_steps(conn, [*writes, *(VerifyClaim(run.fence) for run in runs)])
        for run, reply in zip(runs, replies[len(writes) :], strict=True):
            is_ours = reply.verdict is Verdict.OK and not reply.is_paused
            run.guard.checked = (reply.now, token) if is_ours and reply.now else None
        return replies[: len(writes)]

    def hear(self, reply: Saved) -> Saved:
        """For a thread that has just been woken with it."""
        if reply.now:
            self._heard = (reply.now, time.monotonic())
        return reply

    def run_starts(self, run: Run) -> None:
        """Its check is as fresh as the last answer that was heard, unless it was made before it."""
        self._starts += 1
        if (checked := run.guard.checked) and (heard := self._heard) and checked[0] >= heard[0]:
            (run.guard.now, run.guard.verified_under), run.guard.verified_at = checked, heard[1]

    def _next_runs(self, writes: list[Write]) -> list[Run]:
        """Those that start while this statement runs, and those that start on its answers."""
        steps = sum(
            isinstance(write, StepWrite) and write.step["kind"] == StepKind.STEP for write in writes
        )
        count, self._starts = 2 * min(steps, self._starts + 1), 0
        runs = []
        for waiting in self._lines:
            with suppress(IndexError):
                for place in range(count):
                    runs.append(waiting[place].runs[0])
        return runs
