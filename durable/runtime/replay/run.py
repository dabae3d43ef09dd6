"""One run of a handler: its parts, and how it comes out.

A run ends early by fixing its `outcome` and raising `Interrupt`. So a handler that catches the
interrupt changes nothing, and its next call on `ctx` raises it again.
"""

import asyncio
from contextvars import ContextVar
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeGuard, TypeVar
from uuid import UUID

from durable.db.faults import SHORTAGE, ServerFault, server_fault
from durable.errors import CODE_FAULTS, UsageError
from durable.models import BlockedBy, Status
from durable.runtime.hooks import RunSuspended
from durable.runtime.promise import Promise
from durable.runtime.replay.app_calls import AppCalls
from durable.runtime.replay.door import RunWriter
from durable.runtime.replay.driver import Engine, drive
from durable.runtime.replay.guard import ClaimGuard
from durable.runtime.replay.journal import Journal
from durable.runtime.replay.open_steps import OpenStep, OpenSteps
from durable.runtime.replay.outbox import Outbox
from durable.runtime.replay.state import HeldState
from durable.services.executions.deadlines import MISSED
from durable.services.executions.fence import Fence
from durable.services.executions.finish import Ending
from durable.services.executions.timers import TimerChanges
from durable.services.executions.turns import NewState
from durable.services.runs.claim import Claim
from durable.services.runs.outcomes import (
    Backoff,
    Block,
    Outcome,
    Park,
    Release,
    Requeue,
    Rerun,
    Stop,
    Suspend,
    Transition,
    as_stop,
)
from durable.services.steps.parking import LoadedEvent
from durable.services.steps.save import Saved, StepWrite, StoredStep
from durable.tasks import Retry, Task
from durable.values import names
from durable.values.failures import Failure, describe
from durable.values.lazy import cached_property

if TYPE_CHECKING:
    from durable.runtime.replay.rounds import Rounds
    from durable.runtime.replay.sequencer import Sequencer

T = TypeVar("T")

BLOCKED_DELAY = 60.0  # a worker that starts meanwhile tries at once
MAX_RERUNS = 10  # in a row. After that, a fault that the function may have caused spends attempts
_RERUNS = Retry(delay="500ms", max_delay="1m")

CURRENT_RUN: ContextVar["Run"] = ContextVar("durable_run")


class Interrupt(BaseException):
    """Unwinds a handler, past any `except Exception`. Only the worker should catch it."""


class Misuse(NamedTuple):
    error: Exception
    step_key: str | None  # of the step whose function made it


class Run:
    # Class-level defaults keep a run that takes no step cheap.
    outcome: Outcome | None = None  # it overrides whatever the handler goes on to do
    misuse: Misuse | None = None  # it overrides even the outcome
    is_yielding = False  # its outcome is only to start nothing more, so running steps go on
    behind: Promise[Saved] | None = None  # the last step, if that may still be committing
    thread: int | None = None  # the handler's, the only one that may make keyed calls
    is_dry = False  # it only checks that the code can replay, and writes nothing
    is_impatient = False  # it waits only briefly for a call that its handler has yet to make again
    is_batch = False  # it stands for all the members of a batch, and has no steps of its own
    # What only some runs have.
    sequencer: "Sequencer | None" = None  # while its async handler runs
    middleware_task: "asyncio.Task[Any] | None" = None  # which then runs that handler too
    rounds: "Rounds | None" = None  # while its steps may overlap
    lead: "Run | None" = None  # of its batch
    app_calls: AppCalls | None = None
    outbox: Outbox | None = None
    state: HeldState | None = None  # of the entity that it calls
    timers: TimerChanges | None = None  # likewise
    revised_payload: str | None = None  # what validation made of it, until that is stored
    loaded_event: LoadedEvent | None = None  # that its open wait would be given

    def __init__(
        self, writer: RunWriter, task: Task[Any, Any], claim: Claim, steps: dict[str, StoredStep]
    ) -> None:
        self.writer, self.app, self.task, self.claim = writer, writer.app, task, claim
        self.journal = Journal(claim, steps)
        self.guard = ClaimGuard(claim.now)
        self.open_steps = OpenSteps()

    def drive(self, engine: Engine[T]) -> T:
        """For code that is not a coroutine, such as a plain handler."""
        try:
            return drive(self.writer, engine)
        except RuntimeError as error:
            if (failure := self.journal.as_raised(error)) is error:
                raise
        raise failure

    @property
    def fence(self) -> Fence:
        streamed = self.outbox.streamed if self.outbox else None
        return Fence(self.claim.id, self.claim.token, self.journal.last_stored, streamed)

    def stamp(self, writes: list[StepWrite]) -> list[StepWrite]:
        """As they are to be stored, if no other step commits first."""
        journal, order = self.journal, self.journal.order
        if len(writes) > 1 or writes[0].fence.after != journal.last_stored:
            writes = [each._replace(fence=self.fence) for each in writes]
        return order.stamp(writes, journal.last_position) if order and order.open_calls else writes

    @cached_property
    def own_ids(self) -> tuple[UUID, ...]:
        return (self.claim.id,)

    def attempt_of(self, step: OpenStep | None) -> int:
        """Which try this is, of a step or else of the handler."""
        return step.attempt if step else self.journal.attempts + 1

    def step_for(self, what: str) -> OpenStep | None:
        """The current step, for something that would go wrong if it were given another's."""
        if (step := self.open_steps.known) or not self.open_steps.current:
            return step
        error = UsageError(
            f"ctx.{what} was used on a thread that a step has started, while other steps may be "
            "running, so it cannot tell which step it belongs to: use it in the step's own "
            "function, or start the thread through contextvars.copy_context().run"
        )
        # The error may die with the thread, and leave the work undone.
        for each in self.open_steps.copy():
            each.is_spoilt = True
        self.note_misuse(error)
        raise error

    def note_misuse(self, error: Exception, step_key: str | None = None) -> None:
        if self.misuse is None:
            self.misuse = Misuse(error, step.key if (step := self.open_steps.current) else step_key)
            self._tell_sequencer()

    def is_mistake(self, error: BaseException | None) -> TypeGuard[Exception]:
        """For an error that a keyed call has raised."""
        return isinstance(error, (*CODE_FAULTS, TypeError)) and not self.journal.has_stored(error)

    def _tell_sequencer(self) -> None:
        if sequencer := self.sequencer:
            self.writer.loop.post(sequencer.advance)

    def abort(self) -> None:
        """It has been settled from outside. Unlike a thread, its async code can be stopped."""
        loop, self.outcome = self.writer.loop, self.outcome or self.released(Requeue())
        self.is_yielding = False
        for step in self.open_steps.copy():
            if task := step.task:
                loop.post(task.cancel)
        if self.task.is_async:
            loop.post(self._cancel_handler)

    def _cancel_handler(self) -> None:
        self.writer.loop.free_threads(self)
        if self.sequencer:
            self.sequencer.abort()
        elif self.middleware_task:
            self.middleware_task.cancel()

    @property
    def is_over(self) -> bool:
        return self.outcome is not None or self.misuse is not None or self.guard.must_stop

    @property
    def withholds_outcomes(self) -> bool:
        """What a handler did with a last try's outcome would be new work. It gets that at once only
        if it has no other way to come to a step in doubt."""
        if not self.claim.last_try:
            return False
        has_other_tasks = bool(self.sequencer and self.sequencer.has_other_tasks)
        return has_other_tasks or not self.journal.has_unreached_doubts

    @property
    def cuts_steps_short(self) -> bool:
        return self.misuse is not None or (self.outcome is not None and not self.is_yielding)

    def check(self) -> None:
        """Interrupt the handler if we already know that it may not go on."""
        is_unwinding = self.outcome is not None or self.misuse is not None
        if is_unwinding and (self.cuts_steps_short or not self.open_steps.current):
            raise Interrupt
        if self.guard.stopped or self.guard.gone:
            self.obey_the_stop()

    def obey_the_stop(self) -> NoReturn:
        if not self.guard.must_stop:  # a pause has refused its write
            self.give_way()
        self.release(Stop() if self.guard.stopped else Requeue())

    def give_way(self) -> NoReturn:
        """To a pause or a shutdown. The steps that are running beside this call may finish."""
        if self.outcome is None:
            self.is_yielding, self.outcome = True, self.released(Requeue())
        self._tell_sequencer()
        raise Interrupt

    def is_past_its_deadline(self, now: datetime) -> bool:
        return bool(self.claim.deadline and self.claim.deadline <= now and not self.claim.last_try)

    def check_deadline(self) -> None:
        """No work starts after it. A run that has none left to start may complete late."""
        if self.is_past_its_deadline(self.guard.now):
            self.interrupt(self.failure(MISSED, self.journal.attempts, None))

    def note_overdue(self) -> None:
        """The worker calls it, again and again, once the deadline has passed."""
        self.guard.is_overdue = True
        if self.guard.events:
            self.stop_if_overdue()

    def stop_if_overdue(self) -> None:
        """Code that hears of its deadline may return with half of its work done, so it fails."""
        if self.guard.is_overdue:
            self.outcome = self.outcome or self.failure(MISSED, self.journal.attempts, None)
            self.guard.stop(gone=False)

    def rerun_after(self, error: BaseException, step_key: str | None) -> Rerun | None:
        """If the server was at fault. The pauses grow, as the code may have effects each time."""
        SHORTAGE.note(error)
        if (fault := server_fault(error)) is None:
            return None
        is_endless = fault is ServerFault.NO_CONNECTION and not self.claim.last_try
        if (reruns := self.journal.reruns) >= MAX_RERUNS and not is_endless:
            return None
        return Rerun(_RERUNS.backoff(reruns + 1).total_seconds(), describe(error), step_key)

    def unreadable(self, why: str) -> NoReturn:
        """The deployed code does not suit what is stored. That spends no attempt."""
        self.block(BlockedBy.UNREADABLE, f"the deployed code cannot read it: {why}")

    def block(self, cause: BlockedBy, reason: str) -> NoReturn:
        self.release(Block(BLOCKED_DELAY, names.storable_text(reason), cause))

    def suspend(self, transition: Suspend | Park) -> NoReturn:
        for listener in self.app.hooks.run_suspended:
            listener(RunSuspended(self.claim.id, transition.step_key))
        self.release(transition)

    def release(self, transition: Transition) -> NoReturn:
        self.interrupt(self.released(transition))

    def interrupt(self, outcome: Outcome, cause: BaseException | None = None) -> NoReturn:
        self.outcome, self.is_yielding = self.outcome or outcome, False
        self._tell_sequencer()
        raise Interrupt from cause

    def released(self, transition: Transition) -> Release:
        if self.claim.last_try and isinstance(transition, Suspend | Park | Backoff | Block):
            transition = as_stop(transition)  # it has had its one try
        id_, token, after, streamed = self.fence
        return Release(id_, token, transition, self.task.end_policy, after, streamed)

    def timer_changes(self) -> TimerChanges:
        if self.timers is None:
            turn = self.claim.turn
            assert turn is not None
            self.timers = TimerChanges(turn.entity, turn.entity_id, self.claim.seed)
        return self.timers

    def completion(self, result: str, state: NewState | None) -> Ending:
        claim, journal = self.claim, self.journal
        if self.state and self.state.value is None:
            self.timer_changes().remove_all()
        return Ending(
            *(claim.id, Status.COMPLETED, claim.token, result, self.task.end_policy),
            after=journal.last_stored,
            streamed=self.outbox.streamed if self.outbox else None,
            state=state,
            timers=self.timers,
            has_doubts=bool(journal.steps) and journal.has_doubts,
            has_a_turn=claim.turn is not None,
        )

    def failure(self, failure: Failure, attempts: int, step_key: str | None) -> Ending:
        id_, token, after, streamed = self.fence
        return Ending(
            *(id_, Status.FAILED, token, None, self.task.end_policy, failure, attempts, step_key),
            after=after,
            streamed=streamed,
        )
