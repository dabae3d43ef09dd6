"""One run of a handler: what it has replayed, and whether it may go on."""

import json
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

import sqlalchemy as sa

from durable.errors import InvalidValue, UsageError
from durable.models import NOTES, BlockedBy, Status, StepKind, StepStatus
from durable.runtime.history import History
from durable.services import amending, settling
from durable.services.claiming import Claim
from durable.services.ending import Ending
from durable.services.fencing import Verdict
from durable.services.recording import Saved, StepWrite, StoredStep
from durable.services.settling import Outcome, Release
from durable.tasks import Task
from durable.values import names
from durable.values.codec import Codec, Stored

if TYPE_CHECKING:
    from durable.runtime.store import Store

UNDECIDED = (StepStatus.STARTED, StepStatus.WAITING)
MAX_STEPS = 100_000
BLOCKED_DELAY = 60.0  # a worker that starts meanwhile tries at once
_FRESH = 0.001  # seconds for which the database's last answer still allows a step to start

CURRENT_RUN: ContextVar["Run"] = ContextVar("durable_run")
_event_creation = threading.Lock()


class Interrupt(BaseException):
    """Unwinds a handler, past any `except Exception`. Only the worker should catch it."""


class Run:
    # Class-level defaults keep a run that takes no step cheap.
    outcome: Outcome | None = None  # set by an interrupt; it overrides what the handler does
    stopped = False  # cancelled or superseded
    gone = False  # the claim is no longer ours
    on_stop: Callable[[], object] | None = None
    misuse: Exception | None = None  # it overrides even the outcome
    misused_step: str | None = None
    current_step: str | None = None
    last_stored: str | None = None  # each write proves that the database still has this step
    revised_payload: str | None = None  # what validation made of it, until that is stored
    proved_at = 0.0
    proved_under: int | None = None  # the lease's token when the claim was last checked
    last_unsuccessful: str | None = None  # the latest step, if it failed or timed out
    spent_attempts = 0  # on the step whose failure was stored last
    history: History | None = None
    position_reached = -1  # of the step that was begun last
    is_dry = False  # it only checks that the code can replay, and writes nothing
    _position = -1
    _event: threading.Event | None = None

    def __init__(
        self, store: "Store", task: Task[Any, Any], claim: Claim, steps: dict[str, StoredStep]
    ) -> None:
        self.store, self.task, self.claim, self.steps = store, task, claim, steps
        self.attempts, self.reruns, self.now = claim.attempts, claim.reruns, claim.now
        self.used: set[str] = set()
        self.patches: dict[str, list[bool]] = {}  # the answers so far, by name
        if steps or claim.backoff_key:
            self.history = History(steps, claim.backoff_key, self.used)
        self.stored_failures: list[tuple[BaseException, str]] = []

    def begin(self, key: str, kind: StepKind) -> StoredStep | None:
        """Open a keyed call, and return what an earlier run stored for it."""
        stored = self.enter(names.name(key, "a step's key"), kind)
        self.last_unsuccessful = None
        if stored is None or stored.status in UNDECIDED:
            self.admit(key, stored)
            if stored is None or stored.status == StepStatus.STARTED:
                self.yield_to_shutdown()
        self.position_reached = self.next_position() if stored is None else stored.position
        return stored

    def enter(self, key: str, kind: StepKind) -> StoredStep | None:
        self.check()
        if self.current_step is not None:
            raise UsageError(
                f'ctx.{kind}("{key}") was called inside step "{self.current_step}", which a '
                "replay skips: move the call out into the handler"
            )
        if key in self.used:
            raise UsageError(
                f'the key "{key}" is used twice in one run: give each call its own, such as '
                f'f"{key}-{{index}}" in a loop'
            )
        self.used.add(key)
        for check in self.store.app.keyed_call_checks:
            check(self, key)
        self.store_payload()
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

    def admit(self, key: str, stored: StoredStep | None = None) -> None:
        """Interrupt the handler unless this call, which has no outcome yet, may go ahead."""
        if self.claim.last_try and (stored is None or stored.status == StepStatus.WAITING):
            self.interrupt(settling.as_flagged(self._release(settling.INTERRUPTED)))
        if stored is None and (history := self.history):
            if self.task.strict_replay and history.has_diverged:
                self.block(BlockedBy.DIVERGENCE, history.divergence(key))
            if stale := history.passed_over_answers():
                self.amend(lambda conn, claim: amending.forget(conn, claim, stale))
                self.steps = {key: step for key, step in self.steps.items() if key not in stale}

    def check(self) -> None:
        """Interrupt the handler if we already know that it may not go on."""
        if self.outcome is not None or self.misuse is not None:
            raise Interrupt
        if self.stopped or self.gone:
            self.release(settling.INTERRUPTED)  # settling finds out which

    def prove(self) -> None:
        """Interrupt the handler unless the lease, the claim and the window allow new work."""
        lease = self.store.lease
        is_fresh = time.monotonic() - self.proved_at <= _FRESH
        # An answer counts only if one term of the lease covers both the question and this moment.
        while not (is_fresh and lease.is_proved and lease.token == self.proved_under):
            self.check()
            self.store.await_lease(self)
            self.proved_under, is_fresh = lease.token, True
            self.heed(self.store.save(self.write()))
        self.check()
        window = self.task.limits.window
        if window and self.current_step is None and not window.is_open(self.now):
            self.release(settling.INTERRUPTED)

    def yield_to_shutdown(self) -> None:
        if self.store.stopping.is_set():
            self.release(settling.INTERRUPTED)

    def heed(self, saved: Saved) -> None:
        self.now, self.proved_at = saved.now or self.now, time.monotonic()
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
        if self.on_stop:
            self.on_stop()

    @property
    def stop_event(self) -> threading.Event:
        with _event_creation:
            event = self._event = self._event or threading.Event()
        if self.stopped or self.gone:
            event.set()
        return event

    def next_position(self) -> int:
        if self._position < 0:
            self._position = max((step.position for step in self.steps.values()), default=-1)
        self._position += 1
        return self._position

    def new_step(self, key: str, kind: StepKind, **fields: Any) -> StepWrite:
        fields.update(key=key, kind=kind.value, position=self.position_reached)
        return self.write(fields)

    def save_note(self, key: str, kind: StepKind, result: object) -> None:
        note = {"key": key, "kind": kind, "position": self.position_reached}
        self.save(self.write(note | {"result": json.dumps(result)}))

    def write(self, fields: dict[str, Any] | None = None) -> StepWrite:
        return StepWrite(self.claim.id, self.claim.token, fields, (), (), self.last_stored)

    def save(self, write: StepWrite) -> None:
        """Returns once the step is durable."""
        self.note_saved(write, self.store.save(write))

    def note_saved(self, write: StepWrite, saved: Saved) -> None:
        fields = write.fields or {}
        self.heed(saved)
        if saved.verdict == Verdict.GONE or (saved.verdict and fields.get("entangles")):
            self.release(settling.INTERRUPTED)
        status = fields.get("status", StepStatus.COMPLETED)
        self.note_step(
            fields["key"], StoredStep(fields["position"], fields["kind"], status, "null")
        )

    def note_step(self, key: str, step: StoredStep) -> None:
        self.steps[key] = step
        if step.status != StepStatus.STARTED and step.kind not in NOTES:
            self.attempts, self.reruns, self.last_stored = 0, 0, key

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
        self.amend(lambda conn, claim: amending.revise_result(conn, claim, key, text, detail))

    def store_payload(self) -> None:
        """Put off until another run may follow, as most never have one."""
        if (text := self.revised_payload) is not None:
            self.amend(lambda conn, claim: amending.revise_payload(conn, claim, text))
            self.revised_payload = None

    def amend(self, change: Callable[[sa.Connection, StepWrite], Verdict]) -> None:
        if self.store.alone(self, lambda conn: change(conn, self.write())) == Verdict.GONE:
            self.stop(gone=True)
            self.check()

    @property
    def has_begun(self) -> bool:
        return any(step.kind not in NOTES for step in self.steps.values())

    def note_misuse(self, error: Exception) -> None:
        if self.misuse is None:
            self.misuse, self.misused_step = error, self.current_step

    def has_stored(self, error: BaseException) -> bool:
        return any(error is stored for stored, _ in self.stored_failures)

    def stored_failure(self, key: str, error: Exception) -> Exception:
        """Mark an error as one that every replay would raise again."""
        self.stored_failures.append((error, key))
        self.last_unsuccessful = key
        return error

    def unreadable(self, why: str) -> NoReturn:
        """The deployed code does not suit what is stored. That spends no attempt."""
        self.block(BlockedBy.UNREADABLE, f"the deployed code cannot read it: {why}")

    def block(self, cause: BlockedBy, reason: str) -> NoReturn:
        self.release(settling.blocked(BLOCKED_DELAY, names.storable_text(reason), cause))

    def release(self, fields: dict[str, Any], write: StepWrite | None = None) -> NoReturn:
        self.interrupt(self.released(fields, write))

    def interrupt(self, outcome: Outcome, cause: BaseException | None = None) -> NoReturn:
        self.outcome = self.outcome or outcome
        raise Interrupt from cause

    def released(self, fields: dict[str, Any], write: StepWrite | None = None) -> Outcome:
        release = self._release(fields, write)
        is_over = self.claim.last_try and fields.keys() & {"waits", "error", "blocked_reason"}
        return settling.as_flagged(release) if is_over else release

    def ending(self, status: Status, **fields: Any) -> Ending:
        claim, care = self.claim, self.task.aftercare
        return Ending(
            claim.id, status, claim.token, aftercare=care, after=self.last_stored, **fields
        )

    def _release(self, fields: dict[str, Any], write: StepWrite | None = None) -> Release:
        return Release(self.claim.id, self.claim.token, fields, write, self.task.aftercare)
