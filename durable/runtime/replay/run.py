"""One run of a handler: what it has replayed, and whether it may go on."""

import json
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar, Unpack
from uuid import UUID, uuid5

import sqlalchemy as sa

from durable.db.faults import SHORTAGE, ServerFault, server_fault
from durable.db.lease import Lease
from durable.errors import InvalidValue, UsageError
from durable.models import NOTES, BlockedBy, Status, StepKind, StepStatus
from durable.runtime.application import Application
from durable.runtime.hooks import RunSuspended
from durable.runtime.promise import Promise
from durable.runtime.replay.app_calls import AppCalls
from durable.runtime.replay.history import History
from durable.runtime.replay.outbox import Outbox
from durable.runtime.replay.state import STATE_KEY, HeldState
from durable.services.entities.circles import own_line
from durable.services.executions.deadlines import MISSED
from durable.services.executions.fence import Fence, Verdict
from durable.services.executions.finish import Ending
from durable.services.executions.turns import NewState
from durable.services.permits.grant import Ask, Decision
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
from durable.services.steps.amend import forget_steps, revise_payload, revise_result
from durable.services.steps.output import from_first_new
from durable.services.steps.parking import Offer
from durable.services.steps.save import (
    Attachment,
    NewStep,
    Saved,
    StepDetails,
    StepWrite,
    StoredStep,
    VerifyClaim,
    Write,
)
from durable.services.steps.wait import Answer, Wait
from durable.tasks import Retry, Task
from durable.values import names
from durable.values.codec import Codec, Stored
from durable.values.failures import Failure, describe

T = TypeVar("T")

UNDECIDED = (StepStatus.STARTED, StepStatus.WAITING)
UNDER_A_TURN = "under_a_turn"  # a key of `origin`
_MAY_ONLY_SUSPEND = (StepKind.WAIT_FOR_EVENT,)  # until they write, these need not wait for a commit
MAX_RERUNS = 10  # in a row. After that, a fault that the function may have caused spends attempts
_RERUNS = Retry(delay="500ms", max_delay="1m")
MAX_STEPS = 100_000
BLOCKED_DELAY = 60.0  # a worker that starts meanwhile tries at once
_LAST_TRY_POLL = 1.0  # seconds, well within the time that an offer of a permit lasts
_FRESH = 0.001  # seconds for which the database's last answer still allows a step to start

CURRENT_RUN: ContextVar["Run"] = ContextVar("durable_run")
_creation = threading.Lock()


class Interrupt(BaseException):
    """Unwinds a handler, past any `except Exception`. Only the worker should catch it."""


class RunWriter(Protocol):
    """What a run needs of its worker. The calls that write return once they have committed."""

    app: Application
    lease: Lease
    stopping: threading.Event
    is_retiring: bool  # it is stopping only to be replaced, and so is in no hurry
    commit_timeouts: Mapping[str, str]

    def save(self, write: Write) -> Saved: ...

    def save_behind(self, write: StepWrite) -> Promise[Saved]:
        """It returns at once. The run's outcome is settled after it."""

    def evaluate(self, wait: Wait) -> Answer: ...

    def ask_permit(self, ask: Ask) -> Decision | Verdict: ...

    def give_back_permit(self, ask: Ask) -> None: ...

    def send_output(self, outbox: Outbox) -> None:
        """It returns at once."""

    def save_output(self, outbox: Outbox) -> Verdict: ...

    def alone(
        self, run: "Run", attempt: Callable[[sa.Connection], T], *, insists: bool = False
    ) -> T: ...

    def await_lease(self, run: "Run") -> None: ...


class Misuse(NamedTuple):
    error: Exception
    step_key: str | None  # of the step whose function made it


class StoredFailure(NamedTuple):
    """An error that every replay raises again."""

    error: BaseException
    step_key: str
    attempts: int  # that the step spent, if this run saw it fail


def step_seed(claim: Claim, key: str, redos: int) -> UUID:
    """A step's idempotency key, and the seed of whatever it starts."""
    return uuid5(claim.seed, f"{claim.generation} {redos} {key}")


class OpenStep:
    """A step whose function is running."""

    is_abandoned = False  # it has timed out, and its thread was left behind
    is_spoilt = False  # a thread that may be its own was refused, so its result is not kept
    timeout = 0.0  # seconds, if it has one
    _event: threading.Event | None = None

    def __init__(self, claim: Claim, key: str, attempt: int, redos: int, is_branch: bool) -> None:
        self._claim, self.key, self.attempt, self.redos = claim, key, attempt, redos
        self.is_branch = is_branch

    @property
    def idempotency_key(self) -> str:
        return str(step_seed(self._claim, self.key, self.redos))

    def stop_event(self, run: "Run") -> threading.Event:
        with _creation:
            event = self._event = self._event or threading.Event()
        if self.is_abandoned or run.stopped or run.gone:
            event.set()
        return event

    @property
    def is_watching(self) -> bool:
        return self._event is not None

    def abandon(self) -> None:
        self.is_abandoned = True
        self.tell()

    def tell(self) -> None:
        if self._event:
            self._event.set()


CURRENT_STEP: ContextVar[OpenStep | None] = ContextVar("durable_step", default=None)


class Run:
    # Class-level defaults keep a run that takes no step cheap.
    outcome: Outcome | None = None  # set by an interrupt; it overrides what the handler does
    stopped = False  # cancelled or superseded
    is_overdue = False  # its deadline has passed, which stops it only if it asks
    gone = False  # the claim is no longer ours
    on_stop: Callable[[], object] | None = None
    misuse: Misuse | None = None  # it overrides even the outcome
    app_calls: AppCalls | None = None
    outbox: Outbox | None = None
    state: HeldState | None = None  # of the entity that it calls
    last_stored: str | None = None  # each write proves that the database still has this step
    revised_payload: str | None = None  # what validation made of it, until that is stored
    active_at = 0.0  # when it last made a keyed call, published or reported progress
    verified_at = 0.0
    verified_under: int | None = None  # the lease's token when the claim was last checked
    checked: tuple[datetime, int | None] | None = None  # the time and that token, while it waited
    last_failure: StoredFailure | None = None  # the latest step's, if it failed or timed out
    history: History | None = None
    offer: Offer | None = None  # the event that its open wait would be given
    behind: Promise[Saved] | None = None  # the last step, if that may still be committing
    position_reached = -1  # of the step that was begun last
    thread: int | None = None  # the handler's, the only one that may make keyed calls
    left_behind: tuple[Future[Any], ...] = ()  # the functions of steps that have timed out
    is_dry = False  # it only checks that the code can replay, and writes nothing
    _position = -1
    _event: threading.Event | None = None

    def __init__(
        self, writer: RunWriter, task: Task[Any, Any], claim: Claim, steps: dict[str, StoredStep]
    ) -> None:
        self.writer, self.task, self.claim, self.steps = writer, task, claim, steps
        self.app = writer.app
        self.attempts, self.reruns, self.now = claim.attempts, claim.reruns, claim.now
        self.used: set[str] = set()
        self.patches: dict[str, list[bool]] = {}  # the answers so far, by name
        if steps or claim.backoff_key:
            self.history = History(steps, claim.backoff_key, self.used)
        self.stored_failures: list[StoredFailure] = []
        self.open_steps: list[OpenStep] = []

    @property
    def current_step(self) -> OpenStep | None:
        """This context's step. A thread with none is inside some open step, which started it."""
        return CURRENT_STEP.get() or (steps[0] if (steps := self.open_steps[-1:]) else None)

    @property
    def known_step(self) -> OpenStep | None:
        """The current step, unless this thread could as well belong to another."""
        step = self.current_step
        if step is None or CURRENT_STEP.get():
            return step
        has_rivals = step.is_branch or not all(each.done() for each in self.left_behind)
        return None if has_rivals else step

    def step_for(self, what: str) -> OpenStep | None:
        """The current step, for something that would go wrong if it were given another's."""
        if (step := self.known_step) or not (candidates := self.open_steps.copy()):
            return step
        error = UsageError(
            f"ctx.{what} was used on a thread that a step has started, while other steps may be "
            "running, so it cannot tell which step it belongs to: use it in the step's own "
            "function, or start the thread through contextvars.copy_context().run"
        )
        for each in candidates:  # the error may die with the thread, and leave the work undone
            each.is_spoilt = True
        self.note_misuse(error)
        raise error

    @property
    def fence(self) -> Fence:
        """For a write that is sent now."""
        if self.behind:
            self.catch_up()
        return self.later_fence

    @property
    def later_fence(self) -> Fence:
        """For one that is sent with the run's outcome."""
        return Fence(self.claim.id, self.claim.token, self.last_stored, self.streamed)

    @property
    def streamed(self) -> int | None:
        return self.outbox.streamed if self.outbox else None

    def begin(self, key: str, kind: StepKind) -> StoredStep | None:
        """Open a keyed call, and return what an earlier run stored for it."""
        stored = self.enter(names.name(key, "a step's key"), kind)
        self.last_failure = None
        if stored is None or stored.status in UNDECIDED:
            if self.history or self.claim.last_try:
                self.admit(key, stored)
            if stored is None or stored.status == StepStatus.STARTED:
                self.yield_to_shutdown()
        self.position_reached = self.next_position() if stored is None else stored.position
        return stored

    def enter(self, key: str, kind: str) -> StoredStep | None:
        if self.behind and kind not in _MAY_ONLY_SUSPEND:
            self.catch_up()
        self.check()
        if step := self.current_step:
            raise UsageError(
                f'ctx.{kind}("{key}") was called inside step "{step.key}", which a '
                "replay skips: move the call out into the handler"
            )
        if self.thread not in (None, threading.get_ident()):
            raise UsageError(
                f'ctx.{kind}("{key}") was called from another thread than the handler\'s, so its '
                "order would depend on timing: use ctx.parallel to run steps side by side"
            )
        if key in self.used:
            raise UsageError(
                f'the key "{key}" is used twice in one run: give each call its own, such as '
                f'f"{key}-{{index}}" in a loop'
            )
        self.used.add(key)
        self.active_at = time.monotonic()
        objection = orm.objection() if (orm := self.app.hooks.orm) else None
        refusal = objection and UsageError(f'the handler came to step "{key}" {objection}')
        self._store_app_calls(key)  # even so, or each try of a blocked execution would repeat them
        if refusal:
            raise refusal
        if self.state or self.outbox or self.revised_payload is not None:
            self.store_input()
            if self.outbox and (key in self.steps or key == self.claim.backoff_key):
                self.outbox.forget_skipped()  # it has come the same way as before
            self.show_skipped()
            self.flush_output()
        if (stored := self.steps.get(key)) is None:
            if len(self.steps) >= MAX_STEPS:
                raise UsageError(
                    f"an execution holds at most {MAX_STEPS:,} steps: hand the rest to a child"
                )
        elif stored.kind != kind:
            self.unreadable(
                f'step "{key}" was stored by ctx.{stored.kind}, and is now a ctx.{kind}'
            )
        return stored

    def _store_app_calls(self, key: str) -> None:
        current = CURRENT_RUN.get(self)  # for a member of a batch, the run of the whole batch
        if not (calls := current.app_calls) or not calls.unstored:
            return
        if current is not self:
            raise UsageError(
                f"a batch task called {calls.unstored[0][0].what} before a sleep, and would call "
                "it again afterwards: give the call a dedupe_key, or make it after the last sleep"
            )
        if record := calls.take_record(key, is_refused=self.misuse is not None):
            unique = f"calls {self.claim.runs}.{len(self.used)}"
            self.save_note(unique, StepKind.CALLS, record)

    def admit(self, key: str, stored: StoredStep | None = None) -> None:
        """Interrupt the handler unless this call, which has no outcome yet, may go ahead."""
        if self.claim.last_try and (stored is None or stored.status == StepStatus.WAITING):
            self.release(Stop())
        if stored is None and (history := self.history):
            if self.task.strict_replay and history.has_diverged:
                self.block(BlockedBy.DIVERGENCE, history.divergence(key))
            if stale := history.passed_over_answers():
                self.amend(lambda conn, fence: forget_steps(conn, fence, stale))
                for forgotten in stale:  # in place, as `steps` may be fetching large results
                    del self.steps[forgotten]

    @property
    def is_under_a_turn(self) -> bool:
        """It is a call to an entity, or descends from one."""
        return bool(self.claim.turn or UNDER_A_TURN in (self.claim.origin or ()))

    @cached_property
    def own_ids(self) -> tuple[UUID, ...]:
        return (self.claim.id,)

    def seed_of(self, key: str) -> UUID | None:
        """For a keyed call that starts other work."""
        if self.claim.may_replace_children:
            return None  # or a new child would get the keys of one that has been refunded
        return step_seed(self.claim, key, self.claim.redos)

    def refuse_own_line(
        self, targets: Collection[UUID], new_call: tuple[str, str] | None = None
    ) -> None:
        if not (self.is_under_a_turn and (targets or new_call)):
            return
        if held := self.writer.alone(self, lambda c: own_line(c, self.claim.id, targets, new_call)):
            raise UsageError(
                f'this waits for a later call to {held[0]} "{held[1]}", which cannot start until '
                "the current call has ended: invoke it without waiting, or call its code directly"
            )

    def check(self) -> None:
        """Interrupt the handler if we already know that it may not go on."""
        if self.outcome is not None or self.misuse is not None:
            raise Interrupt
        if self.stopped or self.gone:
            self.release(Stop() if self.stopped else Requeue())

    def verify_claim(self) -> None:
        """Interrupt the handler unless the lease, the claim and the window allow new work."""
        lease = self.writer.lease
        is_fresh = time.monotonic() - self.verified_at <= _FRESH
        # An answer counts only if one term of the lease covers both the question and this moment.
        while not (is_fresh and lease.is_proved and lease.token == self.verified_under):
            self.check()
            self.writer.await_lease(self)
            self.verified_under, is_fresh = lease.token, True
            self.apply_reply(self.writer.save(VerifyClaim(self.fence)))
        self.check()
        if self.claim.deadline:
            self.check_deadline()
        window = self.task.limits.window
        if window and not self.open_steps and not window.is_open(self.now):
            self.release(Requeue())

    def check_deadline(self) -> None:
        """No work starts after it. A run that has none left to start may complete late."""
        if self.is_past_its_deadline(self.now):
            self.interrupt(self.failure(MISSED, self.attempts, None))

    def is_past_its_deadline(self, now: datetime) -> bool:
        return bool(self.claim.deadline and self.claim.deadline <= now and not self.claim.last_try)

    def check_time(self) -> None:
        """The window and the deadline, for work whose own write checks the claim."""
        if self.task.limits.window or self.claim.deadline:
            self.verify_claim()

    @property
    def must_yield(self) -> bool:
        """A run that itself makes each worker retire must store a step in each, or never end."""
        writer = self.writer
        return writer.stopping.is_set() and not (writer.is_retiring and self.last_stored is None)

    def yield_to_shutdown(self) -> None:
        if self.must_yield:
            self.release(Requeue())

    def apply_reply(self, saved: Saved) -> None:
        self.now, self.verified_at = saved.now or self.now, time.monotonic()
        if saved.verdict != Verdict.OK:
            self.stop(gone=saved.verdict == Verdict.GONE)

    def stop(self, *, gone: bool) -> None:
        """Called from any thread."""
        if gone:
            self.gone = True
        else:
            self.stopped = True
        if self._event:
            self._event.set()
        for step in self.open_steps.copy():
            step.tell()
        if self.on_stop:
            self.on_stop()

    def note_overdue(self) -> None:
        """Called from another thread, again and again."""
        self.is_overdue = True
        if self._event or any(step.is_watching for step in self.open_steps.copy()):
            self.stop_if_overdue()

    def stop_if_overdue(self) -> None:
        """Code that hears of its deadline may return with half of its work done, so it fails."""
        if self.is_overdue:
            self.outcome = self.outcome or self.failure(MISSED, self.attempts, None)
            self.stop(gone=False)

    @property
    def stop_event(self) -> threading.Event:
        with _creation:
            event = self._event = self._event or threading.Event()
        if self.stopped or self.gone:
            event.set()
        return event

    def next_position(self) -> int:
        if self._position < 0 and self.steps:
            self._position = max((step.position for step in self.steps.values()), default=-1)
        self._position += 1
        return self._position

    def new_step(
        self, key: str, kind: StepKind, *attached: Attachment, **details: Unpack[StepDetails]
    ) -> StepWrite:
        step: NewStep = {"key": key, "kind": kind, "position": self.position_reached, **details}
        return StepWrite(self.fence, step, attached)

    def save_note(self, key: str, kind: StepKind, result: object) -> None:
        self.save(self.new_step(key, kind, result=json.dumps(result)))

    def save(self, write: StepWrite) -> None:
        """Returns once the step is durable."""
        self.note_saved(write.step, self.writer.save(write))

    def save_behind(self, write: StepWrite) -> None:
        """For a step that has no effect outside its own commit, so a replay may as well make it.

        The handler's body goes on meanwhile. Whatever it does next through us waits for this.
        """
        self.behind, self.verified_at = self.writer.save_behind(write), 0.0
        self._note_written(write.step)

    def catch_up(self) -> None:
        """Wait for the last step's commit, and interrupt the handler if that was refused."""
        if not (behind := self.behind):
            return
        is_fresh, saved = not behind.is_kept, behind.result()
        if self.thread not in (None, threading.get_ident()):
            return  # the handler may have sent another by now
        self.apply_reply(saved)
        self.behind, self.verified_at = None, self.verified_at if is_fresh else 0.0
        if not saved.is_stored and self.outcome is None:  # or else it is unwinding already
            self.check()

    def note_saved(self, step: NewStep, saved: Saved) -> None:
        self.apply_reply(saved)
        if not saved.is_stored:
            self.check()
        self._note_written(step)

    def _note_written(self, step: NewStep) -> None:
        status = step.get("status", StepStatus.COMPLETED)
        self.note_step(
            step["key"],
            StoredStep(
                step["position"],
                step["kind"],
                status,
                "null",
                detail=step.get("detail"),
                compensate=step.get("compensate"),
            ),
        )

    def accept(self, key: str, answer: StoredStep | Verdict) -> StoredStep:
        """The step that a write has decided, unless it was refused."""
        if isinstance(answer, Verdict):
            self.stop(gone=answer == Verdict.GONE)
            self.release(Stop() if self.stopped else Requeue())
        self.note_step(key, answer)
        return answer

    def note_step(self, key: str, step: StoredStep) -> None:
        self.steps[key] = step
        if step.status != StepStatus.STARTED:
            self.last_stored = key
            if step.kind not in NOTES:
                self.attempts = self.reruns = 0

    def load(self, key: str, codec: Codec, step: StoredStep) -> Any:
        """A step's result. What a changed class has added to it is stored before it is used."""
        text, value = self.decode(key, codec, step.result)
        if text != step.result:
            self.revise(key, text, step.detail)
        return value

    def decode(self, key: str, codec: Codec, text: str, *, classes: bool = True) -> Stored:
        try:
            return codec.load(text, classes=classes)
        except InvalidValue as error:
            self.unreadable(f'step "{key}" {error}')

    def revise(self, key: str, text: str, detail: dict[str, Any] | None) -> None:
        self.amend(lambda conn, fence: revise_result(conn, fence, key, text, detail))

    def store_input(self) -> None:
        """What validation filled in. It is left until another run may follow, as few do."""
        if self.state and (text := self.state.unsaved) is not None:
            self.save(self.new_step(STATE_KEY, StepKind.STATE, result=text))
            self.state.unsaved = None
        if (text := self.revised_payload) is not None:
            self.amend(lambda conn, fence: revise_payload(conn, fence, text))
            self.revised_payload = None

    def open_outbox(self) -> Outbox:
        with _creation:
            self.outbox = self.outbox or Outbox(self.claim)
        return self.outbox

    def show_skipped(self) -> None:
        """What it skipped was no replay after all, except for items that are shown already."""
        if not (outbox := self.outbox):
            return
        if items := outbox.skipped_items:
            id_, generation = self.claim.id, self.claim.generation
            for text in self.writer.alone(
                self, lambda c: from_first_new(c, id_, generation, items)
            ):
                if outbox.add_item(None, text):
                    self.writer.send_output(outbox)
        if outbox.skipped_progress:
            outbox.add_progress(outbox.skipped_progress)
        outbox.forget_skipped()

    def flush_output(self) -> None:
        """Returns once all that has been published or reported is stored."""
        if self.outbox and not self.outbox.is_empty:
            verdict = self.writer.save_output(self.outbox)
            if verdict != Verdict.OK:
                self.stop(gone=verdict == Verdict.GONE)

    def amend(self, change: Callable[[sa.Connection, Fence], Verdict]) -> None:
        fence = self.fence  # it may wait, so not while holding a connection
        if self.writer.alone(self, lambda conn: change(conn, fence)) == Verdict.GONE:
            self.stop(gone=True)
            self.check()

    @property
    def has_begun(self) -> bool:
        return self.claim.generation > 1 or any(
            step.kind not in NOTES for step in self.steps.values()
        )

    def note_misuse(self, error: Exception, step_key: str | None = None) -> None:
        if self.misuse is None:
            self.misuse = Misuse(error, step.key if (step := self.current_step) else step_key)

    def has_stored(self, error: BaseException) -> bool:
        return any(error is stored.error for stored in self.stored_failures)

    def stored_failure(self, key: str, error: Exception, attempts: int = 0) -> Exception:
        """Mark an error as one that every replay would raise again."""
        self.last_failure = StoredFailure(error, key, attempts)
        self.stored_failures.append(self.last_failure)
        return error

    def rerun_after(self, error: BaseException, step_key: str | None) -> Rerun | None:
        """If the server was at fault. The pauses grow, as the code may have effects each time."""
        SHORTAGE.note(error)
        if (fault := server_fault(error)) is None:
            return None
        is_endless = fault is ServerFault.NO_CONNECTION and not self.claim.last_try
        if self.reruns >= MAX_RERUNS and not is_endless:
            return None
        return Rerun(_RERUNS.backoff(self.reruns + 1).total_seconds(), describe(error), step_key)

    def unreadable(self, why: str) -> NoReturn:
        """The deployed code does not suit what is stored. That spends no attempt."""
        self.block(BlockedBy.UNREADABLE, f"the deployed code cannot read it: {why}")

    def block(self, cause: BlockedBy, reason: str) -> NoReturn:
        self.release(Block(BLOCKED_DELAY, names.storable_text(reason), cause))

    def suspend(self, transition: Suspend | Park) -> NoReturn:
        for listener in self.app.hooks.run_suspended:
            listener(RunSuspended(self.claim.id, transition.step_key))
        self.release(transition)

    def await_permit(self, transition: Suspend) -> NoReturn:
        """A last try cannot be woken, so it asks again and again. Its place in line is kept."""
        if self.claim.last_try:
            self.release(Requeue(_LAST_TRY_POLL))
        self.suspend(transition)

    def release(self, transition: Transition) -> NoReturn:
        self.interrupt(self.released(transition))

    def interrupt(self, outcome: Outcome, cause: BaseException | None = None) -> NoReturn:
        self.outcome = self.outcome or outcome
        raise Interrupt from cause

    def released(self, transition: Transition) -> Release:
        if self.claim.last_try and isinstance(transition, Suspend | Park | Backoff | Block):
            transition = as_stop(transition)  # it has had its one try
        claim, policy = self.claim, self.task.end_policy
        return Release(claim.id, claim.token, transition, policy, self.last_stored, self.streamed)

    def completion(self, result: str, state: NewState | None) -> Ending:
        claim, policy = self.claim, self.task.end_policy
        return Ending(
            claim.id,
            Status.COMPLETED,
            claim.token,
            result,
            policy,
            after=self.last_stored,
            state=state,
            streamed=self.streamed,
            has_doubts=any(step.is_in_doubt for step in self.steps.values()),
        )

    def failure(self, failure: Failure, attempts: int, step_key: str | None) -> Ending:
        claim, policy = self.claim, self.task.end_policy
        return Ending(
            claim.id,
            Status.FAILED,
            claim.token,
            None,
            policy,
            failure,
            attempts,
            step_key,
            after=self.last_stored,
            streamed=self.streamed,
        )
