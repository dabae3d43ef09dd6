"""One worker process, as its supervisor sees it."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from durable.cli.supervisor import freezes, link
from durable.cli.supervisor.freezes import TimedRun

_QUIET = 0.5  # seconds of silence, after which its threads are watched
_FROZEN = 1.5  # and after which it cannot be expected to enforce a timeout itself
_UNRESPONSIVE = 3.0
_DUMPING = 0.2  # for it to write out its stacks


class Child:
    """Times are by the supervisor's clock."""

    def __init__(self, launch: link.Launch, now: float, *, only_settle: bool = False) -> None:
        self.started_at = self._heard_at = self._sampled_at = now
        self.only_settle = only_settle
        self.is_loaded = self.is_ready = self.is_retiring = False
        self.let_go_at: float | None = None
        self.farewell: tuple[int, str | None] | None = None  # its exit code and its message
        self.killed_for: str | None = None
        self._can_claim = False
        self._worker_ids: dict[str, str] = {}  # by schema
        self._runs: dict[int, TimedRun] = {}
        self._sample: freezes.Sample | None = None
        self._culprits: list[tuple[TimedRun, str]] = []
        self._kill_at: float | None = None
        self._unread, self._dump = b"", list[str]()
        (its_orders, self._orders), (self.reports, its_reports) = os.pipe(), os.pipe()
        os.set_blocking(self.reports, False)
        try:
            # In a session of its own, a signal to our group spares its steps' subprocesses.
            self._process = subprocess.Popen(
                [sys.executable, *launch.arguments],
                env={
                    **os.environ,
                    **launch.variables,
                    link.VARIABLE: f"{its_orders},{its_reports}",
                },
                pass_fds=(its_orders, its_reports),
                start_new_session=True,
            )
        finally:
            os.close(its_orders)
            os.close(its_reports)
        self.pid = self._process.pid

    def can_claim(self, now: float) -> bool:
        is_responsive = self.farewell is None and now - self._heard_at < _UNRESPONSIVE
        return self._can_claim and is_responsive and self.let_go_at is None

    def exit_status(self) -> int | None:
        return self._process.poll()

    def listen(
        self, now: float, orders: Callable[["Child"], link.Orders], settled: Callable[[str], object]
    ) -> None:
        for message in self._messages():
            self._heard_at, self._sample = now, None
            match message:
                case ["beat", can_claim, is_retiring]:
                    self._can_claim, self.is_retiring = can_claim, is_retiring
                case ["run", job, ident, native_id, task, seconds, timeout, claims, is_async]:
                    due = now + seconds
                    self._runs[job] = TimedRun(
                        ident, native_id, task, due, timeout, claims, is_async
                    )
                case ["ran", job]:
                    del self._runs[job]
                case ["loaded"] if self.let_go_at is None:
                    self.is_loaded = True
                    with suppress(BrokenPipeError):
                        link.write_all(self._orders, link.encode(orders(self)))
                case ["worker", schema, worker_id]:
                    self._worker_ids[schema] = worker_id
                case ["settled", worker_id]:
                    settled(worker_id)
                case ["ready"]:
                    self.is_ready = True
                case ["done", code, text]:
                    self.farewell = code, text

    def watch(self, now: float, lease: float) -> None:
        """Kill it if it is frozen, once that has cost a run its timeout or the worker its lease."""
        silence = now - self._heard_at
        if self._kill_at is not None:
            if now >= self._kill_at:
                self.kill()
        elif not self.is_loaded or self.farewell or silence < _QUIET:
            pass
        elif self._sample is None:
            self._sample, self._sampled_at = freezes.sample(self.pid), now
        elif now - self._sampled_at >= _FROZEN - _QUIET:
            self._judge(now, self._sample, has_lapsed=silence > lease)

    def let_go(self, now: float) -> None:
        """Have it stop as it would on SIGTERM."""
        if self.let_go_at is None:
            self.let_go_at = now
            os.close(self._orders)
            if not self.is_loaded:  # it holds no work, and would not notice until it had loaded
                self.kill()

    def kill(self) -> None:
        """With whatever its steps have started, since those steps will run again."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self.let_go(self._heard_at)
        os.close(self.reports)

    def deaths(self) -> list[link.Death]:
        """For another worker to act on, if this one may have left claims behind."""
        if self.farewell:
            return []
        timeouts = [
            link.Timeout(
                claims=run.claims, message=why, stack=freezes.stack_of(run.ident, self._dump)
            )
            for run, why in self._culprits
        ]
        return [
            link.Death(worker=worker, schema=schema, timeouts=timeouts)
            for schema, worker in self._worker_ids.items()
        ]

    def _judge(self, now: float, before: freezes.Sample, *, has_lapsed: bool) -> None:
        if not has_lapsed and all(now < run.deadline for run in self._runs.values()):
            return
        runs, is_sure = freezes.suspects(self._runs.values(), before, freezes.sample(self.pid))
        if overdue := [run for run in runs if now >= run.deadline]:
            why = "the run lasted longer than its timeout of {}"
            self._culprits = [(run, why.format(run.timeout)) for run in overdue]
            self.killed_for = f"is frozen, with a run of {overdue[0].task!r} past its timeout"
        elif has_lapsed:
            if is_sure and len(runs) == 1 and not runs[0].shares_its_thread:
                why = "the run froze its worker for a whole lease, within its timeout of {}"
                self._culprits = [(run, why.format(run.timeout)) for run in runs]
            self.killed_for = "has been silent for a whole lease"
        else:
            return
        self._process.send_signal(link.DUMP_SIGNAL)
        self._kill_at = now + _DUMPING

    def _messages(self) -> list[Any]:
        with suppress(BlockingIOError):
            self._unread += os.read(self.reports, 1 << 20)
        *lines, self._unread = self._unread.split(b"\n")
        messages = []
        for line in lines:
            try:
                messages.append(json.loads(line))
            except ValueError:  # faulthandler shares the pipe
                self._dump.append(line.decode(errors="replace"))
        return messages
