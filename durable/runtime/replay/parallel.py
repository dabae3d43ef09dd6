"""`ctx.parallel`: steps on threads. Each branch is a step of its own, keyed "<key>/<name>"."""

import json
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from uuid import UUID

from durable.errors import UsageError
from durable.models import BlockedBy, StepKind, StepStatus
from durable.runtime.replay.attempt import Attempt, Later, replay
from durable.runtime.replay.calls import Call, codec_of_call
from durable.runtime.replay.clearance import await_permit, must_yield
from durable.runtime.replay.closures import are_all_alike, left_by_a_loop, reassigned
from durable.runtime.replay.driver import Blocking, reply_to
from durable.runtime.replay.keyed import admit, begin, enter
from durable.runtime.replay.run import Run
from durable.runtime.replay.threads import StepThreads
from durable.runtime.replay.writes import alone, new_step, save
from durable.services.permits.grant import offered_steps
from durable.services.runs.outcomes import Backoff, Requeue, Stop, Suspend
from durable.services.steps.save import last_stored
from durable.values import names
from durable.values.codec import Codec
from durable.values.failures import Failure

Branches = Mapping[Any, Call[Any] | Callable[[], Any]] | Iterable[Call[Any] | Callable[[], Any]]
_OFFER_POLL = 0.1  # seconds between looks for permits and backoffs, while other branches run


@dataclass(eq=False)
class _Branch:
    key: str
    call: Call[Any]
    codec: Codec
    position: int = 0
    outcome: Any = None
    has_failed: bool = False
    later: Backoff | Suspend | None = None
    cause: BaseException | None = None
    due_at: float = 0  # by this process's clock

    @property
    def limit_id(self) -> UUID | None:
        return limit.id if (limit := self.call.options.get("limit")) else None


async def parallel(
    run: Run, key: str, calls: Branches, concurrency: int, return_exceptions: bool
) -> Any:
    stored = await begin(run, key, StepKind.PARALLEL)
    most = names.whole_number(concurrency, "concurrency")
    named = _named(key, calls)
    branches = [_branch(key, name, call) for name, call in named.items()]
    _refuse_late_binding(key, [each.call for each in branches])
    for each in branches:
        # A mistake in its options must show before any branch runs.
        if each.key not in run.journal.steps:
            Attempt(run, each.key, each.call, each.codec, 0, key)
    if stored is None:
        await save(run, new_step(run, key, StepKind.PARALLEL))
    if undecided := await _replay(run, key, branches):
        await reply_to(Blocking(partial(_Scheduler(run, key, most).finish, undecided)))
    run.journal.position = max([run.journal.position, *(each.position for each in branches)])
    failed = [each.outcome for each in branches if each.has_failed]
    run.journal.last_failure = None
    if failed and not return_exceptions:
        run.journal.last_failure = next(it for it in run.journal.failures if it.error is failed[0])
        raise failed[0]
    outcomes = [each.outcome for each in branches]
    return dict(zip(named, outcomes, strict=True)) if isinstance(calls, Mapping) else outcomes


def _named(key: str, calls: Branches) -> Mapping[Any, Any]:
    if isinstance(calls, Mapping):
        return calls
    if isinstance(calls, set | frozenset | str) or not isinstance(calls, Iterable):
        raise UsageError(f'parallel "{key}" takes a dict or a list of calls, whose order lasts')
    return dict(enumerate(calls))


def _branch(key: str, name: object, given: Any) -> _Branch:
    if not isinstance(name, str | int | UUID):
        raise UsageError(
            f'parallel "{key}" has a branch named {name!r}: use text, an int or a UUID'
        )
    if not isinstance(given, Call) and not callable(given):
        raise UsageError(
            f'branch {name!r} of parallel "{key}" is a {type(given).__name__}, so its function has '
            "been called already: pass Call(fn, *args), or a lambda"
        )
    call = given if isinstance(given, Call) else Call(given)
    own = names.name(f"{key}/{name}", "a branch's key")
    return _Branch(own, call, codec_of_call(own, call))


def _refuse_late_binding(key: str, calls: list[Call[Any]]) -> None:
    """Functions that a loop has made share its variable, so each would get its last value."""
    captured = [it for call in calls for it in call.captured]
    names = [*reassigned(captured), *left_by_a_loop(captured)]
    if names or are_all_alike(call.fn for call in calls if not call.args):
        shared = f'its variable "{names[0]}"' if names else "its variables"
        raise UsageError(
            f'the branches of parallel "{key}" were made in a loop and share {shared}, so all '
            "would get the last value: pass it as an argument, as in "
            "[Call(fn, item) for item in items]"
        )


async def _replay(run: Run, key: str, branches: list[_Branch]) -> list[_Branch]:
    """Give each branch what is stored, and return those that are still to run."""
    # All are entered first: one that has not run yet comes before stored ones, and is not new.
    stored = [await enter(run, each.key, StepKind.STEP) for each in branches]
    undecided = []
    for branch, step in zip(branches, stored, strict=True):
        branch.position = run.journal.next_position() if step is None else step.position
        if step is None or step.status == StepStatus.STARTED:
            undecided.append(branch)
            if step and step.deadline and step.deadline > run.guard.now:
                delay = (step.deadline - run.guard.now).total_seconds()
                failure = Failure(**json.loads(step.result))
                branch.later = Backoff(delay, (step.detail or {})["attempts"], failure, branch.key)
                branch.due_at = time.monotonic() + delay
            continue
        try:
            branch.outcome = await replay(run, branch.key, branch.codec, step)
        except Exception as error:
            branch.outcome, branch.has_failed = run.journal.as_stored(error), True
    if run.claim.last_try:
        return undecided
    if new := next((each.key for each in undecided if each.key not in run.journal.steps), None):
        _refuse_a_renamed_branch(run, key, new)
    if undecided:
        first = new or undecided[0].key
        await admit(run, first, run.journal.steps.get(first))
    return undecided


def _refuse_a_renamed_branch(run: Run, key: str, new: str) -> None:
    if not (run.journal.history and run.task.strict_replay):
        return
    for old, step in run.journal.steps.items():
        is_its_branch = (step.detail or {}).get("branch_of") == key
        if is_its_branch and step.binding and old not in run.journal.reached:
            run.block(BlockedBy.DIVERGENCE, run.journal.history.divergence(new, old))


class _Scheduler:
    def __init__(self, run: Run, key: str, concurrency: int) -> None:
        self._run, self._key, self._concurrency = run, key, concurrency
        self._running: dict[Future[Any], _Branch] = {}
        self._later: list[_Branch] = []
        self._escaped: BaseException | None = None

    def finish(self, branches: list[_Branch]) -> None:
        """Returns once each has an outcome. Whatever it does, none is running by then."""
        run, has_left_some = self._run, False
        if run.claim.last_try:
            in_doubt = {key for key, step in run.journal.steps.items() if step.is_in_doubt}
            doubted = [each for each in branches if each.key in in_doubt]
            branches, has_left_some = doubted, len(doubted) < len(branches)
        self._later = [each for each in branches if each.later and not run.claim.last_try]
        waiting = deque(each for each in branches if not each.later or run.claim.last_try)
        threads = StepThreads(run.app.hooks)
        try:
            self._work(waiting, threads)
        finally:
            wait(self._running)
        if self._escaped:
            raise self._escaped
        run.check()
        if waiting:
            run.release(Requeue())
        if has_left_some and not self._later:
            run.release(Stop())
        self._prove_stored([each.key for each in branches if each not in self._later])
        if self._later:
            self._leave()

    def _work(self, waiting: deque[_Branch], threads: StepThreads) -> None:
        run = self._run
        while True:
            is_over = self._escaped or run.is_over
            if not (is_over or must_yield(run)):
                waiting.extendleft(reversed(self._take_due()))
                while waiting and len(self._running) < self._concurrency:
                    branch = waiting.popleft()
                    attempt = Attempt(
                        run, branch.key, branch.call, branch.codec, branch.position, self._key
                    )
                    self._running[threads.start(partial(run.drive, attempt.make()))] = branch
            if not self._running:
                return
            pause = None if is_over or not self._later else _OFFER_POLL
            for future in wait(self._running, pause, FIRST_COMPLETED).done:
                self._note(self._running.pop(future), future)

    def _take_due(self) -> list[_Branch]:
        """Backoffs that are over and branches that have been offered their permits."""
        run, now = self._run, time.monotonic()
        due = [
            each for each in self._later if isinstance(each.later, Backoff) and each.due_at <= now
        ]
        if in_line := [each for each in self._later if isinstance(each.later, Suspend)]:
            offered = run.drive(alone(run, lambda conn: offered_steps(conn, run.claim.id)))
            due += [each for each in in_line if (each.key, each.limit_id) in offered]
        self._later = [each for each in self._later if each not in due]
        return due

    def _note(self, branch: _Branch, future: Future[Any]) -> None:
        error = future.exception()
        if error is None:
            branch.outcome = future.result()
        elif isinstance(error, Later):
            branch.later, branch.cause = error.transition, error.__cause__
            branch.due_at = time.monotonic() + (error.transition.delay or 0)
            self._later.append(branch)
        elif self._run.journal.has_stored(error):
            branch.outcome, branch.has_failed = error, True
        else:
            self._escaped = self._escaped or error

    def _prove_stored(self, keys: list[str]) -> None:
        """They committed in no known order, so the last to return need not vouch for the others."""
        run = self._run
        if len(keys) > 1:
            if not (last := run.drive(alone(run, lambda c: last_stored(c, run.claim.id, keys)))):
                run.release(Requeue())
            run.journal.last_stored = last

    def _leave(self) -> None:
        run, delay = self._run, None
        if backing_off := [each for each in self._later if isinstance(each.later, Backoff)]:
            first = min(backing_off, key=lambda each: each.due_at)
            delay = max(first.due_at - time.monotonic(), 0)
            if len(backing_off) == len(self._later) and isinstance(first.later, Backoff):
                run.interrupt(run.released(replace(first.later, delay=delay)), first.cause)
        await_permit(run, Suspend(self._key, delay=delay))
