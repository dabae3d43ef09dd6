"""Keeping a number of workers alive, until they are told to stop or have drained."""

import logging
import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

from durable.cli.errors import Exit, Failure
from durable.cli.logs import log_handler
from durable.cli.supervisor import link
from durable.cli.supervisor.child import Child

_BREATH = 0.005  # so that a stream of timed runs is read in bulk
_LONGEST_TICK = 1.0  # a pause of the whole machine is not a worker's silence
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0  # before a restart
_STEADY = 10.0  # a worker that has lived this long restarts at once
_WIND_DOWN = 20.0  # beyond the shutdown timeout, for the last outcomes to commit

# Outside the hierarchy, so that it leaves a host's logging set-up alone.
log = logging.Logger("durable.supervisor")


@dataclass(frozen=True)
class Plan:
    processes: int = 1
    lease: timedelta = timedelta(seconds=30)
    shutdown_timeout: timedelta = timedelta(seconds=25)
    drain: bool = False
    reload: bool = False
    health: tuple[str, int] | None = None
    log_level: str | None = None


@dataclass
class _Slot:
    child: Child | None = None
    starts_at: float = 0
    pause: float = 0
    retired: Child | None = None  # the one that may take its time


class Supervisor:
    def __init__(self, launch: link.Launch, plan: Plan) -> None:
        self._launch, self._plan = launch, plan
        self._slots = [_Slot() for _ in range(plan.processes)]
        self._children: list[Child] = []
        self._deaths: dict[str, link.Death] = {}
        self._signals: list[int] = []
        self._changed = threading.Event()
        self._now, self._ticked_at = 0.0, time.monotonic()
        self._has_started = self._is_stopping = self._is_healthy = self._owes_settling = False
        self._code = 0
        self._message: str | None = None

    def run(self) -> int:
        """Returns the exit code, or raises what a worker had to say."""
        log.handlers = [log_handler()]
        log.setLevel((self._plan.log_level or "info").upper())
        with ExitStack() as stack:
            stack.enter_context(self._noting_signals())
            if self._plan.health:
                from durable.cli.supervisor.health import serving_health

                port = stack.enter_context(serving_health(*self._plan.health, self._health))
                log.info("answering GET /health on port %d", port)
            if self._plan.reload:
                from durable.cli.supervisor.reloading import watching_code

                stack.enter_context(watching_code(self._changed.set))
            stack.callback(self._close)
            while self._children or self._owes_settling or not self._is_stopping:
                if len(self._signals) > 1:
                    return 128 + self._signals[1]
                self._turn()
        if self._message:
            raise Failure(self._message, self._code)
        return self._code

    def _turn(self) -> None:
        if self._signals and not self._is_stopping:
            log.info("stopping once the steps under way finish. A second signal exits at once")
            self._stop()
        if self._changed.is_set() and not self._is_stopping:
            self._reload()
        self._start_what_is_due()
        self._await_news()
        for child in list(self._children):
            self._tend(child)
        if os.getpid() == 1:
            self._reap_orphans()
        self._is_healthy = any(child.can_claim(self._now) for child in self._working())

    def _reap_orphans(self) -> None:
        """A container's first process inherits those that steps have left behind."""
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if any(child.pid == ended.si_pid for child in self._children):
                    return  # the next round reads its status
                os.waitpid(ended.si_pid, 0)

    def _health(self) -> bool:
        return self._is_healthy

    def _working(self) -> list[Child]:
        return [slot.child for slot in self._slots if slot.child]

    def _start_what_is_due(self) -> None:
        # One goes ahead, so that a mistake is told once.
        for slot in self._slots if self._has_started else self._slots[:1]:
            if not slot.child and self._now >= slot.starts_at and not self._is_stopping:
                slot.child = self._start()
        if self._owes_settling:
            self._start(only_settle=True)

    def _start(self, *, only_settle: bool = False) -> Child:
        self._owes_settling = False
        self._children.append(Child(self._launch, self._now, only_settle=only_settle))
        return self._children[-1]

    def _await_news(self) -> None:
        time.sleep(_BREATH)
        # The pipe of one that is exiting would be readable all the time.
        pipes = [child.reports for child in self._children if not child.farewell]
        select.select(pipes, [], [], link.BEAT if len(pipes) == len(self._children) else _BREATH)
        before, self._ticked_at = self._ticked_at, time.monotonic()
        self._now += min(self._ticked_at - before, _LONGEST_TICK)

    def _tend(self, child: Child) -> None:
        status = child.exit_status()  # first, so that its last words are read
        child.listen(self._now, self._orders, lambda worker: self._deaths.pop(worker, None))
        self._has_started |= child.is_ready
        slot = next((slot for slot in self._slots if slot.child is child), None)
        if slot and child.is_retiring:
            self._retire(slot, child)
            slot = None
        if status is not None:
            self._bury(child, status, slot)
            return
        child.watch(self._now, self._plan.lease.total_seconds())
        patience = self._plan.shutdown_timeout.total_seconds() + _WIND_DOWN
        since = child.started_at if child.only_settle else child.let_go_at
        if since is not None and self._now > since + patience:
            child.killed_for = f"has not stopped in {patience:g} s"
            child.kill()
            if self._is_stopping:
                self._code = Exit.REFUSED

    def _orders(self, child: Child) -> link.Orders:
        return link.Orders(
            deaths=list(self._deaths.values()),
            only_settle=child.only_settle,
            await_database=self._has_started,
        )

    def _retire(self, slot: _Slot, child: Child) -> None:
        """Its steps get all the time that they need, unless an earlier worker's still are."""
        slot.child, slot.pause = None, 0
        if slot.retired in self._children:
            child.let_go(self._now)
        else:
            slot.retired = child

    def _bury(self, child: Child, status: int, slot: _Slot | None) -> None:
        self._children.remove(child)
        child.close()
        if child.killed_for:
            log.error("worker %s %s, and was killed", child.pid, child.killed_for)
        for death in child.deaths():
            self._deaths[death["worker"]] = death
            # A replacement settles it, if one is to come.
            self._owes_settling |= not child.only_settle and (not slot or self._is_stopping)
        if slot:
            slot.child = None
        code, message = child.farewell or (status, None)
        if slot and not (self._is_stopping or self._signals):
            self._follow_up(slot, child, code, message)
        elif message:
            log.error("worker %s: %s", child.pid, message)

    def _follow_up(self, slot: _Slot, child: Child, code: int, message: str | None) -> None:
        plan = self._plan
        how = f"exited with code {code}" if code >= 0 else f"was ended by signal {-code}"
        awaits_a_fix = plan.reload and not child.is_loaded and (self._has_started or code == 1)
        if not awaits_a_fix and (
            not self._has_started or (plan.drain and (child.farewell or not child.is_loaded))
        ):
            unexplained = max(code, Exit.REFUSED), f"the worker {how} before it could start"
            self._code, self._message = child.farewell or unexplained
            self._stop()
            return
        if message:
            how += f" ({message})"
        if awaits_a_fix:
            log.warning("worker %s %s: waiting for the code to change", child.pid, how)
            slot.starts_at = float("inf")
            return
        is_steady = child.killed_for or self._now - child.started_at > _STEADY
        slot.pause = 0 if is_steady else min(slot.pause * 2 or _FIRST_PAUSE, _LONGEST_PAUSE)
        slot.starts_at = self._now + slot.pause
        log.warning("worker %s %s: starting another in %g s", child.pid, how, slot.pause)

    def _reload(self) -> None:
        self._changed.clear()
        log.info("the code has changed: restarting")
        self._let_all_go()
        self._slots = [_Slot() for _ in self._slots]

    def _stop(self) -> None:
        self._is_stopping = True
        self._let_all_go()
        self._owes_settling |= any(death["timeouts"] for death in self._deaths.values())

    def _let_all_go(self) -> None:
        for child in self._children:
            if not child.only_settle:
                child.let_go(self._now)

    def _close(self) -> None:
        for child in self._children:
            child.close()

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            if number != signal.SIGHUP or not self._signals:  # a closing terminal sends several
                self._signals.append(number)

        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, note) for number in numbers if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
