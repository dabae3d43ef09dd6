"""Every error that a user's code can meet."""

from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType
from typing import Any
from uuid import UUID


class DurableError(Exception):
    """The base of this library's errors."""


class ConfigurationError(DurableError, ValueError):
    """A URL, an engine or a declaration cannot be used as it is."""


class DatabaseUnavailable(DurableError, ConnectionError):
    """No connection to PostgreSQL could be had."""


class SchemaError(DurableError):
    """The database's schema is missing, or does not suit this release."""


class InvalidValue(DurableError, ValueError, TypeError):
    """A payload or result has the wrong type, or would not come back whole from storage."""


ON_MISUSE: ContextVar[Callable[[Exception], None]] = ContextVar("durable_on_misuse")


class Misuse(DurableError):
    """A fault in the calling code. The run that is under way hears of it even if it is caught."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        if report := ON_MISUSE.get(None):
            report(self)


class InvalidDuration(Misuse, InvalidValue):
    """A duration or a moment is malformed."""


class UsageError(Misuse, RuntimeError):
    """A call that cannot work where it was made.

    In a handler it cannot be caught. It blocks the execution, or fails one that has stored no step
    and is no compensation.
    """


CODE_FAULTS = (Misuse, InvalidValue, ConfigurationError)
"""What a retry cannot cure and a deploy can, so it never counts as a failure of the work."""


class PermanentError(DurableError):
    """Raise this, or a subclass, to fail a step or an execution without retries."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # `@dataclass(frozen=True)` has yet to be applied, so the first instance has to see to it.
        # An OSError would read its arguments in another way if it had a `__new__` of ours.
        if isinstance(cls.__new__, BuiltinFunctionType) and not issubclass(cls, OSError):
            cls.__new__ = staticmethod(blank_error)  # type: ignore[method-assign]

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Not through `__init__`, whose parameters need not be its `args`.
        state: Any = object.__getstate__(self) or {}
        held = (state[0] or {}) | state[1] if isinstance(state, tuple) else state  # with slots
        return _unpickled, (type(self), self.args, held)


def _unpickled(cls: type, args: tuple[Any, ...], held: dict[str, Any]) -> Any:
    error = blank_error(cls, *args)
    for name, value in {"args": args, **held}.items():
        BaseException.__setattr__(error, name, value)
    return error


_SET_BY_PYTHON = {"__traceback__", "__context__", "__cause__", "__suppress_context__", "__notes__"}


def blank_error(cls: Any, /, *args: Any, **_: Any) -> Any:
    """An instance that has not been through `__init__`, and can be raised even if it is frozen."""
    frozen = cls.__setattr__
    if isinstance(frozen, FunctionType) and frozen.__module__ != __name__:

        def __setattr__(self: BaseException, name: str, value: Any) -> None:
            (BaseException.__setattr__ if name in _SET_BY_PYTHON else frozen)(self, name, value)

        cls.__setattr__ = __setattr__
    base = cls
    while base.__module__ != "builtins":
        base = base.__base__
    return base.__new__(cls, *args)


class StepFailed(DurableError):
    """A step has used up its attempts.

    It has the step's `key`, and the last failure's `error`, `error_type` and `traceback` as text.
    """

    def __init__(self, key: str, error: str, error_type: str, traceback: str) -> None:
        super().__init__(key, error, error_type, traceback)
        self.key = key
        self.error = error
        self.error_type = error_type
        self.traceback = traceback

    def __str__(self) -> str:
        return f'step "{self.key}" failed: {self.error}'


class ExecutionFailed(DurableError):
    """The awaited execution failed. It has that one's `execution_id`, `error` and `cause`."""

    def __init__(
        self, execution_id: UUID, error: str, cause: PermanentError | InvalidValue | None = None
    ) -> None:
        super().__init__(execution_id, error)
        self.execution_id = execution_id
        self.error = error
        self._cause = cause

    @property
    def cause(self) -> PermanentError | None:
        """The PermanentError that it failed with, with its fields, or else None.

        If its class is not known here, it is of the nearest base class that is. Raises InvalidValue
        if one of its fields cannot be read here.
        """
        if isinstance(self._cause, InvalidValue):
            raise InvalidValue(
                f"the cause of execution {self.execution_id}'s failure {self._cause}"
            )
        return self._cause

    def __str__(self) -> str:
        return f"execution {self.execution_id} failed: {self.error}"


class ExecutionCancelled(DurableError):
    """The awaited execution was cancelled. It has that one's `execution_id` and `reason`."""

    def __init__(self, execution_id: UUID, reason: str) -> None:
        super().__init__(execution_id, reason)
        self.execution_id = execution_id
        self.reason = reason

    def __str__(self) -> str:
        return f"execution {self.execution_id} was cancelled: {self.reason}"


class ExecutionNotFound(DurableError, LookupError):
    """No stored execution has this id: it is wrong, not yet committed, or removed."""

    def __init__(self, execution_id: UUID) -> None:
        super().__init__(execution_id)
        self.execution_id = execution_id

    def __str__(self) -> str:
        return (
            f"execution {self.execution_id} does not exist: the id is wrong, the transaction "
            "that invoked it has not committed, retention has removed it, or it is in another cell"
        )


class ExecutionEnded(DurableError):
    """The execution has ended, so it can no longer be sent an event."""

    def __init__(self, execution_id: UUID, status: str) -> None:
        super().__init__(execution_id, status)
        self.execution_id = execution_id
        self.status = status

    def __str__(self) -> str:
        return f"execution {self.execution_id} is {self.status}, so it will never read the event"


class ExecutionBusy(DurableError):
    """Another transaction held a needed row for too long. Nothing changed; try again."""


class NotRetryable(DurableError):
    """`retry` or `fork` refused, and changed nothing. The message says why, and what to do."""


class NotDismissable(DurableError):
    """`dismiss` was given something else than a compensation that failed or was cancelled."""


class NotErasable(DurableError):
    """`erase` found an open execution, or a compensation failed while it waited."""


class QueueNotFound(DurableError, LookupError):
    """An operator named a queue that nothing is known of."""


class EntityNotFound(DurableError, LookupError):
    """An operator named an entity that has no state and no stored call."""


class ScheduleNotFound(DurableError, LookupError):
    """No schedule has this name."""


class LimitNotFound(DurableError, LookupError):
    """No task or shared limit has this name."""


class NotAwaited(DurableError):
    """An operator sent an execution an event that it is no longer waiting for."""


class QueueNotEmpty(DurableError):
    """`drop_queue` found open executions and was not given `force=True`."""


class WaitTimeout(DurableError, TimeoutError):
    """A wait reached its deadline."""


class LeaseError(DurableError):
    """The lease could not be proved, so it authorises nothing."""


class LeaseHeld(LeaseError):
    """Someone else holds the lease."""


class LeaseLost(LeaseError):
    """The lease has expired, or has been released or taken over."""


class LeaseTimeout(LeaseError, TimeoutError):
    """The database did not answer in time. The lease may or may not still be ours."""


class LeaseAborted(LeaseError):
    """The caller gave up during a renewal, so it was rolled back."""


class WorkerFailed(DurableError):
    """The worker cannot go on, and its supervisor should start a new one."""
