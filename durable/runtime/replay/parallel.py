"""`ctx.parallel`. Each branch is a step of its own, keyed "<key>/<name>"."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any
from uuid import UUID

from durable.errors import UsageError
from durable.models import BlockedBy, StepKind, StepStatus
from durable.runtime.loop import caught
from durable.runtime.replay.attempt import Attempt, replay
from durable.runtime.replay.branches import POLL, Branch, Scheduler
from durable.runtime.replay.calls import Call, StepCall, codec_of_call
from durable.runtime.replay.closures import are_all_alike, left_by_a_loop, reassigned
from durable.runtime.replay.driver import Blocking, reply_to
from durable.runtime.replay.keyed import admit, begin, enter
from durable.runtime.replay.rounds import Rounds
from durable.runtime.replay.run import Run
from durable.runtime.replay.threads import StepThreads
from durable.runtime.replay.writes import new_step, save
from durable.values import names

Branches = Mapping[Any, Call[Any] | Callable[[], Any]] | Iterable[Call[Any] | Callable[[], Any]]


async def parallel(
    run: Run, key: str, calls: Branches, concurrency: int, return_exceptions: bool
) -> Any:
    stored = await begin(run, key, StepKind.PARALLEL)
    most = names.whole_number(concurrency, "concurrency")
    named = _named(key, calls)
    given = {name: _call(key, name, call) for name, call in named.items()}
    branches = [_branch(key, name, call) for name, call in given.items()]
    _refuse_late_binding(key, list(given.values()))
    for each in branches:
        # A mistake in its options must show before any branch runs.
        if each.key not in run.journal.steps:
            each.attempt(run)
    if stored is None:
        if run.journal.order:
            run.journal.order.expect(key, 1 + len(branches))
        await save(run, new_step(run, key, StepKind.PARALLEL))
    position, undecided = run.journal.position, await _replay(run, key, branches)
    run.journal.position = max([position, *(each.position for each in branches)])
    if undecided and run.sequencer:
        run.sequencer.order.expect(key, len(undecided))
        await run.sequencer.run_branches(undecided, most)
    elif undecided:
        await reply_to(Blocking(partial(_OnThreads(run).finish, undecided, most)))
    failed = [each.outcome for each in branches if each.has_failed]
    run.journal.last_failure = None
    if failed and not return_exceptions:
        run.journal.last_failure = run.journal.failure_of(failed[0])
        raise failed[0]
    outcomes = [each.outcome for each in branches]
    return dict(zip(named, outcomes, strict=True)) if isinstance(calls, Mapping) else outcomes


def _named(key: str, calls: Branches) -> Mapping[Any, Any]:
    if isinstance(calls, Mapping):
        return calls
    if isinstance(calls, set | frozenset | str) or not isinstance(calls, Iterable):
        raise UsageError(f'parallel "{key}" takes a dict or a list of calls, whose order lasts')
    return dict(enumerate(calls))


def _call(key: str, name: object, given: Any) -> Call[Any]:
    if not isinstance(name, str | int | UUID):
        raise UsageError(
            f'parallel "{key}" has a branch named {name!r}: use text, an int or a UUID'
        )
    if not isinstance(given, Call) and not callable(given):
        raise UsageError(
            f'branch {name!r} of parallel "{key}" is a {type(given).__name__}, so its function has '
            "been called already: pass Call(fn, *args), or a lambda"
        )
    return given if isinstance(given, Call) else Call(given)


def _branch(key: str, name: object, call: Call[Any]) -> Branch:
    own = names.name(f"{key}/{name}", "a branch's key")
    its = StepCall(call.fn, call.args, call.options)  # as one `Call` may be given twice
    return Branch(own, its, codec_of_call(own, call), 0, key)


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


async def _replay(run: Run, key: str, branches: list[Branch]) -> list[Branch]:
    """Give each branch what is stored, and return those that are still to run."""
    # All are entered first: one that has not run yet comes before stored ones, and is not new.
    stored = [await enter(run, each.key, StepKind.STEP) for each in branches]
    undecided = []
    for branch, step in zip(branches, stored, strict=True):
        branch.position = run.journal.next_position() if step is None else step.position
        if step is None or step.status == StepStatus.STARTED:
            undecided.append(branch)
            if step:
                branch.resume_backoff(run, step)
            continue
        try:
            branch.outcome = await replay(run, branch.key, branch.codec, step)
        except Exception as error:
            branch.outcome, branch.has_failed = run.journal.as_raised(error), True
    if run.claim.last_try:
        if undecided and run.sequencer:
            run.sequencer.order.leave_line(key)  # its branches in doubt start at once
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


class _OnThreads(Scheduler):
    """For a plain handler, whose thread waits here."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._threads = StepThreads(run.app.hooks)
        self._futures: dict[Future[Any], Branch] = {}

    def finish(self, branches: list[Branch], concurrency: int) -> None:
        """Returns once each has an outcome. Whatever it does, none is running by then."""
        run = self._run
        run.rounds, group = Rounds(), self.add(branches, concurrency, lambda: False)
        try:
            self._work()
        finally:
            wait(self._futures)
            run.rounds = None
        if group.escaped:
            raise group.escaped
        run.check()
        if group.undecided:
            self.leave()

    def _work(self) -> None:
        while True:
            if self.may_start:
                self.resume(self._run.drive(self.offers()))
            while self._ready and self.may_start:
                self._start(self._ready.popleft())
            if not self._futures:
                return
            pause = POLL if self.later and self.may_start else None
            for future in wait(self._futures, pause, FIRST_COMPLETED).done:
                self.note(self._futures.pop(future), *caught(future.result))

    def _launch(self, branch: Branch, attempt: Attempt) -> None:
        self._futures[self._threads.start(partial(self._run.drive, attempt.make()))] = branch
