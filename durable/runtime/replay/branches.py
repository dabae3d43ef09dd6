"""Steps that run side by side: the branches of `ctx.parallel`, and the steps of an async handler.

One that backs off or waits for a permit is tried again while others run. When only such steps are
left, the run is given up until the first of them is due.
"""

import json
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from durable.runtime.loop import caught
from durable.runtime.promise import Promise
from durable.runtime.replay.attempt import Attempt, Later, wait_key_of
from durable.runtime.replay.calls import StepCall
from durable.runtime.replay.clearance import await_permit, must_yield
from durable.runtime.replay.reports import report_backoff
from durable.runtime.replay.run import Interrupt, Run
from durable.runtime.replay.writes import alone
from durable.services.permits.grant import offered_steps
from durable.services.runs.outcomes import Backoff, Requeue, Stop, Suspend
from durable.services.steps.save import StoredStep
from durable.values.codec import Codec
from durable.values.failures import Failure

POLL = 0.1  # seconds between looks for permits and backoffs, while other branches run


@dataclass(eq=False, slots=True)
class Branch:
    key: str
    call: StepCall
    codec: Codec
    position: int = 0
    branch_of: str | None = None
    kind: type[Attempt] = Attempt
    outcome: Any = None
    has_failed: bool = False
    later: Backoff | Suspend | None = None
    cause: BaseException | None = None
    due_at: float = 0  # by this process's clock
    group: "Group" = None  # type: ignore[assignment]

    def resume_backoff(self, run: Run, step: StoredStep) -> None:
        if step.deadline and step.deadline > run.guard.now:
            delay = (step.deadline - run.guard.now).total_seconds()
            failure = Failure(**json.loads(step.result))
            self.later = Backoff(delay, (step.detail or {})["attempts"], failure, self.key)
            self.due_at = time.monotonic() + delay

    def postpone(self, later: Later) -> None:
        self.later, self.cause = later.transition, later.__cause__
        self.due_at = time.monotonic() + (later.transition.delay or 0)

    def attempt(self, run: Run) -> Attempt:
        attempt = self.kind(run, self.key, self.call, self.codec, self.position, self.branch_of)
        if isinstance(self.later, Backoff):
            attempt.step.attempt = self.later.attempts + 1
        return attempt


class Group:
    """The branches of one call."""

    __slots__ = ("context", "decided", "escaped", "held", "is_cancelled", "room", "undecided")

    def __init__(self, size: int, concurrency: int, is_cancelled: Callable[[], bool]) -> None:
        self.undecided, self.room, self.is_cancelled = size, concurrency, is_cancelled
        self.context = copy_context()
        self.held: deque[Branch] = deque()  # until there is room
        self.escaped: BaseException | None = None  # an error that is no branch's outcome
        self.decided: Promise[None] = Promise()


class Scheduler:
    """One thread uses it. A subclass starts each attempt, and passes what comes of it to `note`."""

    _is_beside_one = False  # a step is running that is none of its own

    def __init__(self, run: Run) -> None:
        self.running: set[Branch] = set()
        self.later: list[Branch] = []
        self.withheld: list[Group] = []  # once for each outcome of a last try
        self._run = run
        self._ready: deque[Branch] = deque()

    def add(
        self, branches: Sequence[Branch], concurrency: int, is_cancelled: Callable[[], bool]
    ) -> Group:
        run, group = self._run, Group(len(branches), concurrency, is_cancelled)
        for branch in branches:
            branch.group = group
            if not run.claim.last_try:
                (self.later if branch.later else group.held).append(branch)
            elif (step := run.journal.steps.get(branch.key)) and step.is_in_doubt:
                group.held.append(branch)
        self._make_ready(group)
        return group

    @property
    def may_start(self) -> bool:
        return not (self._run.is_over or must_yield(self._run))

    def _start(self, branch: Branch) -> None:
        self.running.add(branch)
        if not _is_wanted(branch):
            return self.note(branch, None, Interrupt())
        attempt, error = caught(branch.attempt, self._run)
        if error is None:
            self._launch(branch, attempt)
        else:
            self.note(branch, None, error)

    def _launch(self, branch: Branch, attempt: Attempt) -> None:
        raise NotImplementedError

    def note(self, branch: Branch, result: Any, error: BaseException | None) -> None:
        group = branch.group
        self.running.remove(branch)
        group.room += 1
        if isinstance(error, Later):
            branch.postpone(error)
            self.later.append(branch)
        else:
            if error is None:
                branch.outcome = result
            elif self._run.journal.has_stored(error := self._run.journal.as_raised(error)):
                branch.outcome, branch.has_failed = error, True
            else:
                group.escaped = group.escaped or error
            self.withheld.append(group)
            if group.escaped or not self._run.withholds_outcomes:
                self.decide()
        self._make_ready(group)

    def decide(self) -> None:
        """Count the outcomes so far. A call that has them all goes on."""
        groups, self.withheld = self.withheld, []
        for group in groups:
            group.undecided -= 1
            if not group.undecided:
                group.decided.keep(None)

    async def offers(self) -> set[Branch]:
        """Those that should ask for their permits again."""
        run = self._run
        if not (in_line := [each for each in self.later if isinstance(each.later, Suspend)]):
            return set()
        offered = await alone(run, lambda conn: offered_steps(conn, run.claim.id))
        return {each for each in in_line if (each.key, each.call.options["limit"].id) in offered}

    def resume(self, offered: set[Branch]) -> bool:
        """Those branches, and any other that is due. False if there is none."""
        due = [each for each in self.later if each in offered or self._is_due(each)]
        taken = set(due)
        self.later = [each for each in self.later if each not in taken]
        for branch in reversed(due):
            self._report(branch)
            branch.group.held.appendleft(branch)
        for group in {branch.group for branch in due}:
            self._make_ready(group)
        return bool(due)

    def _report(self, branch: Branch) -> None:
        """A failure in this run, which will not be the one that the run ends with."""
        if isinstance(branch.later, Backoff) and branch.cause:
            report_backoff(self._run, branch.cause, branch.later)
        branch.cause = None

    def _is_due(self, branch: Branch) -> bool:
        if not _is_wanted(branch):
            return True  # to be dropped
        if isinstance(branch.later, Suspend):  # another has joined it, and they must wait as one
            return branch.later.step_key != wait_key_of(self._run, branch.branch_of or branch.key)
        return (
            bool(self._is_beside_one or self.running or branch.branch_of)
            and branch.due_at <= time.monotonic()
        )

    def _make_ready(self, group: Group) -> None:
        while group.held and group.room:
            group.room -= 1
            self._ready.append(group.held.popleft())

    def leave(self) -> NoReturn:
        """Give the run up, as none of its branches is running or can start."""
        run, delay = self._run, None
        run.check()
        if must_yield(run) and self._has_ready:
            run.release(Requeue())
        if not self.later:
            run.release(Stop())  # a last try has done all that it may
        in_line = [each.later for each in self.later if isinstance(each.later, Suspend)]
        if backing_off := [each for each in self.later if isinstance(each.later, Backoff)]:
            first = min(backing_off, key=lambda each: each.due_at)
            delay = max(first.due_at - time.monotonic(), 0)
            for each in backing_off:
                if in_line or each is not first:
                    self._report(each)
            if not in_line and isinstance(first.later, Backoff):
                is_lone = first.branch_of is None and len(self.later) == 1 and first.cause
                backoff = first.later if is_lone else replace(first.later, delay=delay)
                run.interrupt(run.released(backoff), first.cause)
        await_permit(run, Suspend(in_line[0].step_key, delay=delay))

    @property
    def _has_ready(self) -> bool:
        return bool(self._ready)


def _is_wanted(branch: Branch) -> bool:
    return branch.group.escaped is None and not branch.group.is_cancelled()
