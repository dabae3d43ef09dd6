"""Which of an agent's errors are tried again, and how a model's keep their class on a replay."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any

from pydantic_ai.durable_exec import (
    NON_RETRYABLE_ERRORS,
    is_non_retryable,
    model_error_retry_after,
)
from pydantic_ai.exceptions import (
    ApprovalRequired,
    CallDeferred,
    FallbackExceptionGroup,
    ModelAPIError,
    ModelHTTPError,
    ModelQuotaExceededError,
    ModelRequestRejectedError,
    ModelRetry,
    RetryModelRequest,
    SkipModelRequest,
    SkipToolExecution,
    SkipToolValidation,
    ToolFailed,
)
from pydantic_core import to_jsonable_python

from durable.errors import InvalidValue, PermanentError, UsageError, blank_error
from durable.tasks import Retry, RetryAfter, retry_policy
from durable.values.durations import duration
from durable.values.encoding import lookup
from durable.values.failures import describe

_WORTH_A_RETRY = (408, 409, 425, 429)  # of the statuses that blame the request
# A capability's operation may raise these to steer the agent, which must get them as they are.
_STEERING = (
    *(ApprovalRequired, CallDeferred, ModelRetry, ToolFailed),
    *(RetryModelRequest, SkipModelRequest, SkipToolExecution, SkipToolValidation),
)


class NotJson(InvalidValue):
    """Pydantic cannot write `value`."""

    value: Any = None


class Outcome(PermanentError):
    """Stored as a step's failure, in place of something that the agent is to be given."""

    def __init__(self, message: str, stored: Any, *, had_no_effect: bool) -> None:
        super().__init__(message)
        self.stored, self.had_no_effect = stored, had_no_effect


class ModelFailed(Outcome):
    """A model's error. Fallbacks and hooks go by its class, which StepFailed would hide."""

    def error(self) -> Exception:
        return _rebuilt(self.stored)


@dataclass(frozen=True)
class AgentRetry(Retry):
    """The user's policy, with what is known of Pydantic AI's errors."""

    given: Retry = Retry()  # noqa: RUF009

    @classmethod
    def around(cls, given: Retry) -> "AgentRetry":
        options = {each.name: getattr(retry_policy(given), each.name) for each in fields(Retry)}
        options["unless"] += NON_RETRYABLE_ERRORS + _STEERING  # so that they keep their class
        return cls(**options, given=given)

    def delay_after(self, error: BaseException, attempt: int) -> timedelta | None:
        if _is_hopeless(error) or (delay := self.given.delay_after(error, attempt)) is None:
            return None
        longest = duration(self.max_delay, "max_delay").total_seconds()
        asked = model_error_retry_after(error, maximum=longest)
        if asked is None or isinstance(error, RetryAfter):
            return delay
        return timedelta(seconds=max(asked, 0))

    def had_no_effect(self, error: BaseException) -> bool:
        """That an error is not worth a retry does not say that its tool has paid nothing."""
        if isinstance(error, Outcome):
            return error.had_no_effect
        return self.given.had_no_effect(error)

    def last_word(self, error: Exception) -> Exception:
        """What to store, once there is to be no other try."""
        if not _is_a_models(error):
            return error
        no_effect = self.had_no_effect(error)
        failed = ModelFailed(describe(error).error, _stored(error), had_no_effect=no_effect)
        failed.__cause__ = error
        return failed


def _is_hopeless(error: BaseException) -> bool:
    if isinstance(error, FallbackExceptionGroup):
        return all(map(_is_hopeless, error.exceptions))
    refusals = (ModelRequestRejectedError, ModelQuotaExceededError, *_STEERING)
    if is_non_retryable(error) or isinstance(error, refusals):
        return True
    status = error.status_code if isinstance(error, ModelHTTPError) else 0
    return 400 <= status < 500 and status not in _WORTH_A_RETRY


def _is_a_models(error: BaseException) -> bool:
    if isinstance(error, FallbackExceptionGroup):
        return all(map(_is_a_models, error.exceptions))
    return isinstance(error, ModelAPIError)


def _stored(error: Exception) -> dict[str, Any]:
    if isinstance(error, FallbackExceptionGroup):
        return {"message": error.message, "members": [_stored(it) for it in error.exceptions]}
    held = {name: part for name, part in vars(error).items() if not name.startswith("_")}
    parts = to_jsonable_python([error.args, held], bytes_mode="base64", fallback=str)
    return {"class": _name(type(error)), "args": parts[0], "attributes": parts[1]}


def _rebuilt(stored: dict[str, Any]) -> Exception:
    if "members" in stored:
        return FallbackExceptionGroup(stored["message"], [*map(_rebuilt, stored["members"])])
    kind = next((it for it in _heirs(ModelAPIError) if _name(it) == stored["class"]), None)
    if kind is None:
        raise UsageError(f"a step holds a {stored['class']}: import that class in the worker")
    error: Exception = blank_error(kind)
    error.args = tuple(stored["args"])
    vars(error).update(stored["attributes"])
    return error


def _name(kind: type) -> str:
    """A category and its HTTP error are two classes with one name."""
    return lookup.name_of(kind) + (" (HTTP)" if issubclass(kind, ModelHTTPError) else "")


def _heirs(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for heir in kind.__subclasses__():
        yield from _heirs(heir)
