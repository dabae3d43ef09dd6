"""The verbs of the system, as functions of a Session or Connection. None of them commits."""

from durable.services.events.emit import emit
from durable.services.executions.cancel import cancel
from durable.services.executions.dismiss import dismiss
from durable.services.executions.fork import fork
from durable.services.executions.invoke import invoke, invoke_many
from durable.services.executions.options import Invocation, Invoked
from durable.services.executions.pause import pause, resume
from durable.services.executions.retry import retry
from durable.services.limit_settings import reset_limit, set_limit
from durable.services.queries.executions import get_execution, list_executions
from durable.services.queries.explain import explain
from durable.services.queries.overview import (
    execution_tree,
    find_executions,
    list_schedules,
    list_workers,
)
from durable.services.queries.stats import QueueStats, queue_stats
from durable.services.queues import drop_queue, pause_queue, resume_queue
from durable.services.schedules.steering import (
    pause_schedule,
    resume_schedule,
    run_schedule,
    schedule,
    unschedule,
)

__all__ = [
    "Invocation",
    "Invoked",
    "QueueStats",
    "cancel",
    "dismiss",
    "drop_queue",
    "emit",
    "execution_tree",
    "explain",
    "find_executions",
    "fork",
    "get_execution",
    "invoke",
    "invoke_many",
    "list_executions",
    "list_schedules",
    "list_workers",
    "pause",
    "pause_queue",
    "pause_schedule",
    "queue_stats",
    "reset_limit",
    "resume",
    "resume_queue",
    "resume_schedule",
    "retry",
    "run_schedule",
    "schedule",
    "set_limit",
    "unschedule",
]
