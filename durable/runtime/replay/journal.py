"""Where does the replay stand? What is stored, what this run has reached, and what has failed."""

from typing import NamedTuple

from durable.models import NOTES, StepStatus
from durable.runtime.replay.history import History
from durable.runtime.replay.order import Order, place_of
from durable.services.runs.claim import Claim
from durable.services.steps.save import NewStep, StoredStep
from durable.values.failures import members_of


class StoredFailure(NamedTuple):
    """An error that every replay raises again."""

    error: BaseException
    step_key: str
    attempts: int  # that the step spent, if this run saw it fail


class Journal:
    # Class-level defaults keep a run that takes no step cheap.
    history: History | None = None  # None if nothing was stored when the run began
    order: Order | None = None  # only an async handler's calls need one
    position = -1  # of the step that was begun last
    last_stored: str | None = None  # each write checks that a failover has not lost this step
    last_failure: StoredFailure | None = None  # the latest step's, if it failed or timed out
    _last_position = -1

    def __init__(self, claim: Claim, steps: dict[str, StoredStep]) -> None:
        if claim.last_try:  # coming to such a step would end the run before the steps in doubt
            steps = {key: step for key, step in steps.items() if not step.is_unstorable}
        self.steps = steps
        self.reached: set[str] = set()  # the keys that this run has used
        self.patches: dict[str, list[bool]] = {}  # the answers so far, by name
        self.failures: dict[int, StoredFailure] = {}  # by the id of the error
        self.attempts, self.reruns = claim.attempts, claim.reruns  # since a step was last stored
        self._generation = claim.generation
        if steps or claim.backoff_key:
            self.history = History(steps, claim.backoff_key, self.reached)

    @property
    def has_begun(self) -> bool:
        """The execution has done work that failing it would lose or undo."""
        return self._generation > 1 or any(step.kind not in NOTES for step in self.steps.values())

    @property
    def has_doubts(self) -> bool:
        return any(step.is_in_doubt for step in self.steps.values())

    @property
    def has_unreached_doubts(self) -> bool:
        return any(it.is_in_doubt and key not in self.reached for key, it in self.steps.items())

    @property
    def goes_further(self) -> bool:
        """An earlier run had already passed this point."""
        if self.history is None:
            return False
        return self.history.goes_further or bool(self.order and self.order.expects(self.reached))

    @property
    def has_diverged(self) -> bool:
        return bool(self.history and self.history.has_diverged)

    @property
    def steps_reached(self) -> int:
        """Guards are left out, as a deploy may add one anywhere."""
        return len(self.reached) - sum(map(len, self.patches.values()))

    @property
    def last_position(self) -> int:
        """An outcome's place may name one that a lost run gave to a step, and never stored."""
        if self._last_position < 0 and self.steps:
            self._last_position = max(map(place_of, self.steps.values()))[0]
        return self._last_position

    def next_position(self) -> int:
        self._last_position = self.last_position + 1
        return self._last_position

    def note(self, key: str, step: StoredStep) -> None:
        self.steps[key] = step
        if step.status != StepStatus.STARTED:
            self.last_stored = key
            if self.order and self.order.open_calls:
                self.order.note(key, step)
            if step.kind not in NOTES:
                self.attempts = self.reruns = 0

    def note_written(self, step: NewStep) -> None:
        """Its result is left out, as this run will not come to its key again."""
        stored = StoredStep(
            step["position"],
            step["kind"],
            step.get("status", StepStatus.COMPLETED),
            "null",
            detail=step.get("detail"),
            compensate=step.get("compensate"),
        )
        self.note(step["key"], stored)

    def note_failure(self, key: str, error: Exception, attempts: int = 0) -> Exception:
        """Mark an error as one that every replay would raise again."""
        self.last_failure = failure = StoredFailure(error, key, attempts)
        self.failures.setdefault(id(error), failure)
        return error

    def failure_of(self, error: BaseException | None) -> StoredFailure | None:
        return self.failures.get(id(error))

    def has_stored(self, error: BaseException | None) -> bool:
        return self.failure_of(error) is not None

    def as_raised(self, error: BaseException) -> BaseException:
        """A coroutine wraps a StopIteration, and a task group wraps a step's failure."""
        if type(error) is RuntimeError and error.args == ("coroutine raised StopIteration",):
            return error.__cause__ or error
        if self.order and all(map(self.has_stored, members := members_of(error))):
            return members[0]
        return error
