"""Durable execution for Python on nothing but PostgreSQL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from durable.errors import (
    ConfigurationError,
    DatabaseUnavailable,
    DurableError,
    ExecutionBusy,
    ExecutionCancelled,
    ExecutionEnded,
    ExecutionFailed,
    ExecutionNotFound,
    InvalidValue,
    LeaseAborted,
    LeaseError,
    LeaseHeld,
    LeaseLost,
    LeaseTimeout,
    LimitNotFound,
    NotDismissable,
    NotErasable,
    NotRetryable,
    PermanentError,
    QueueNotEmpty,
    ScheduleNotFound,
    SchemaError,
    StepFailed,
    UsageError,
    WaitTimeout,
    WorkerFailed,
)

if TYPE_CHECKING:
    from durable.app import Durable
    from durable.db.lease import Lease
    from durable.limits import Limit
    from durable.models import Status
    from durable.runtime.check import Problem
    from durable.runtime.entities import EntityType
    from durable.runtime.erasure import Erased
    from durable.runtime.replay.batch import AsyncBatchContext, BatchContext
    from durable.runtime.replay.calls import Call
    from durable.runtime.replay.context import (
        AsyncContext,
        AsyncEntityContext,
        Context,
        EntityContext,
    )
    from durable.runtime.replay.context.base import DeadLetter
    from durable.runtime.replay.handle import Handle
    from durable.runtime.replay.waits import EventSubscription, Winner
    from durable.runtime.streams import StreamItem
    from durable.runtime.worker.worker import Worker
    from durable.services import Invocation, QueueStats
    from durable.tasks import BoundTask, Retry, RetryAfter, Snooze, Task
    from durable.values.was import Was

# Imported on first use, so that `durable --help` does not wait for SQLAlchemy and pydantic.
_HOMES = {
    "AsyncBatchContext": "runtime.replay.batch",
    "AsyncContext": "runtime.replay.context",
    "AsyncEntityContext": "runtime.replay.context",
    "BatchContext": "runtime.replay.batch",
    "BoundTask": "tasks",
    "Call": "runtime.replay.calls",
    "Context": "runtime.replay.context",
    "DeadLetter": "runtime.replay.context.base",
    "Durable": "app",
    "EntityContext": "runtime.replay.context",
    "EntityType": "runtime.entities",
    "Erased": "runtime.erasure",
    "EventSubscription": "runtime.replay.waits",
    "Handle": "runtime.replay.handle",
    "Invocation": "services",
    "Lease": "db.lease",
    "Limit": "limits",
    "Problem": "runtime.check",
    "QueueStats": "services",
    "Retry": "tasks",
    "RetryAfter": "tasks",
    "Snooze": "tasks",
    "Status": "models",
    "StreamItem": "runtime.streams",
    "Task": "tasks",
    "Was": "values.was",
    "Winner": "runtime.replay.waits",
    "Worker": "runtime.worker.worker",
}

__all__ = [
    "AsyncBatchContext",
    "AsyncContext",
    "AsyncEntityContext",
    "BatchContext",
    "BoundTask",
    "Call",
    "ConfigurationError",
    "Context",
    "DatabaseUnavailable",
    "DeadLetter",
    "Durable",
    "DurableError",
    "EntityContext",
    "EntityType",
    "Erased",
    "EventSubscription",
    "ExecutionBusy",
    "ExecutionCancelled",
    "ExecutionEnded",
    "ExecutionFailed",
    "ExecutionNotFound",
    "Handle",
    "InvalidValue",
    "Invocation",
    "Lease",
    "LeaseAborted",
    "LeaseError",
    "LeaseHeld",
    "LeaseLost",
    "LeaseTimeout",
    "Limit",
    "LimitNotFound",
    "NotDismissable",
    "NotErasable",
    "NotRetryable",
    "PermanentError",
    "Problem",
    "QueueNotEmpty",
    "QueueStats",
    "Retry",
    "RetryAfter",
    "ScheduleNotFound",
    "SchemaError",
    "Snooze",
    "Status",
    "StepFailed",
    "StreamItem",
    "Task",
    "UsageError",
    "WaitTimeout",
    "Was",
    "Winner",
    "Worker",
    "WorkerFailed",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'durable' has no attribute {name!r}")
        import_module("durable.app")  # threads that came in by different modules could deadlock
        return getattr(import_module(f"durable.{_HOMES[name]}"), name)
