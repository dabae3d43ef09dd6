"""The ORM models. Query and join them freely; change them only through the services."""

from durable.models.base import SCHEMA, Base
from durable.models.entity import Entity, OpenTurn
from durable.models.event import Bookmark, Event, EventTerm, Firing, Receipt, Trigger
from durable.models.execution import Execution, MapItem, Step, Subscription
from durable.models.lease import LeaseCounter, LeaseRecord, LostWorker, WorkerRecord
from durable.models.limit import LimitRecord, LimitSetting, LimitStart, Permit, SharedLimit, Start
from durable.models.output import StepProgress, StreamEntry
from durable.models.registry import Queue, RegisteredTask, Throttle
from durable.models.retention import EventRetention, RetentionChange, WorkerRetention
from durable.models.schedule import Schedule
from durable.models.settings import Settings
from durable.models.states import (
    ENDED,
    NOTES,
    OPEN,
    STARTS_CHILDREN,
    UNSUCCESSFUL,
    BlockedBy,
    Cause,
    Role,
    Status,
    StepKind,
    StepStatus,
)

__all__ = [
    "ENDED",
    "NOTES",
    "OPEN",
    "SCHEMA",
    "STARTS_CHILDREN",
    "UNSUCCESSFUL",
    "Base",
    "BlockedBy",
    "Bookmark",
    "Cause",
    "Entity",
    "Event",
    "EventRetention",
    "EventTerm",
    "Execution",
    "Firing",
    "LeaseCounter",
    "LeaseRecord",
    "LimitRecord",
    "LimitSetting",
    "LimitStart",
    "LostWorker",
    "MapItem",
    "OpenTurn",
    "Permit",
    "Queue",
    "Receipt",
    "RegisteredTask",
    "RetentionChange",
    "Role",
    "Schedule",
    "Settings",
    "SharedLimit",
    "Start",
    "Status",
    "Step",
    "StepKind",
    "StepProgress",
    "StepStatus",
    "StreamEntry",
    "Subscription",
    "Throttle",
    "Trigger",
    "WorkerRecord",
    "WorkerRetention",
]
