"""How a run can come out: it ends its execution, or releases it with one of these transitions."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self
from uuid import UUID

from durable.models import BlockedBy
from durable.models.execution import SNOOZED
from durable.services.executions.finish import Ending
from durable.services.steps.save import StepWrite
from durable.tasks import EndPolicy, Retry, Snooze
from durable.values.failures import Failure, describe


@dataclass(frozen=True, slots=True)
class Suspend:
    """Until the deadline of the step, or until its wait has the outcomes that it needs."""

    step_key: str
    write: StepWrite | None = None  # the step itself, if it commits with the suspension
    awaiting: int | None = None
    delay: float | None = None  # seconds after which it resumes anyway


@dataclass(frozen=True, slots=True)
class Park:
    """Until an event comes, which nobody has looked for yet.

    Its `opening` commits first. If the event is there after that, it is due again as it was.
    """

    step_key: str
    opening: StepWrite
    due_at: datetime


@dataclass(frozen=True, slots=True)
class Backoff:
    """The handler or a step has failed, and is tried again after `delay` seconds."""

    delay: float
    attempts: int
    failure: Failure
    step_key: str | None = None

    @classmethod
    def after(
        cls, error: BaseException, policy: Retry, attempt: int, key: str | None
    ) -> Self | None:
        """What follows the failure of this attempt, or None if that is final."""
        if (delay := policy.delay_after(error, attempt)) is None:
            return None
        if issubclass(type(error), Snooze):
            return cls(
                delay.total_seconds(), attempt - 1, Failure(describe(error).error, SNOOZED), key
            )
        return cls(delay.total_seconds(), attempt, describe(error), key)


@dataclass(frozen=True, slots=True)
class Rerun:
    """The server has failed a step or the handler. It spends no attempt."""

    delay: float
    failure: Failure
    step_key: str | None
    is_counted: bool = True  # against the bound on reruns; not if the function was never called


@dataclass(frozen=True, slots=True)
class Block:
    """It cannot go on as things stand, and is tried again after `delay` or when a worker starts."""

    delay: float
    reason: str
    cause: BlockedBy | None = None
    counts_as_loss: bool = False


@dataclass(frozen=True, slots=True)
class Stop:
    """It has been cancelled or superseded, and ends as its flag says."""

    failure: Failure | None = None  # what the run was failing with meanwhile
    step_key: str | None = None


@dataclass(frozen=True, slots=True)
class Continue:
    """It drops its steps, and starts afresh with this payload."""

    payload: str | None


@dataclass(frozen=True, slots=True)
class Requeue:
    """The run was cut short through no fault of its own, and keeps its place in the queue."""

    delay: float | None = None  # or else it is due again after so many seconds


@dataclass(frozen=True, slots=True)
class HandBack:
    """The handler never began, so the claim leaves no trace."""

    delay: float | None = None


@dataclass(frozen=True, slots=True)
class Lost:
    """Its worker has died, which counts towards quarantine."""


Transition = Suspend | Park | Backoff | Rerun | Block | Stop | Continue | Requeue | HandBack | Lost


class Release(NamedTuple):
    """A claim that is given up. The execution stays open, unless it has been told to stop."""

    id: UUID
    token: int
    transition: Transition
    end_policy: EndPolicy | None = None
    after: str | None = None  # these two as in a `Fence`
    streamed: int | None = None


Outcome = Ending | Release


def as_stop(transition: Transition) -> Stop:
    """What is left of a transition when the execution is to stop instead."""
    if isinstance(transition, Backoff | Rerun | Stop):
        return Stop(transition.failure, transition.step_key)
    return Stop()
