"""A backend for Django's tasks framework: `django.tasks`, or on Django 5 `django_tasks`."""

from datetime import UTC, datetime
from importlib import import_module
from typing import Any, cast

import django
from asgiref.sync import iscoroutinefunction
from django.apps import apps
from django.conf import settings
from django.utils import timezone
from django.utils.module_loading import import_string

from durable.errors import (
    CODE_FAULTS,
    ExecutionCancelled,
    ExecutionFailed,
    ExecutionNotFound,
    InvalidValue,
    PermanentError,
)
from durable.integrations.django import app
from durable.models import Execution, Status
from durable.runtime.replay.context import Context
from durable.runtime.replay.hosts import block_as_unreadable, wait_for
from durable.services.executions.options import InvokeOptions
from durable.tasks import DEFAULT_QUEUE, Retry, TaskOptions
from durable.values.failures import describe

_FRAMEWORK = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"
tasks, _base, _backends, _exceptions, _signals = (
    cast(Any, import_module(_FRAMEWORK + part))
    for part in ("", ".base", ".backends.base", ".exceptions", ".signals")
)
_normalize_json = import_string(
    f"{'django.utils.json' if django.VERSION >= (6, 0) else 'django_tasks.utils'}.normalize_json"
)

_FUNCTION = "django_task"  # the payload's field for the path of the function
_STATUSES = {
    Status.PENDING: "READY",
    Status.WAITING: "READY",
    Status.RUNNING: "RUNNING",
    Status.COMPLETED: "SUCCESSFUL",
    Status.FAILED: "FAILED",
    Status.CANCELLED: "FAILED",
}


class DurableBackend(_backends.BaseTaskBackend):  # type: ignore[misc, name-defined]
    """Its OPTIONS are those of `@app.task`. A task is tried once unless they hold a `retry`."""

    supports_async_task = supports_defer = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        for queue in {DEFAULT_QUEUE, *self.queues}:
            self._declare(self._catch_all(queue), queue)

    def validate_task(self, task: Any) -> None:
        super().validate_task(task)
        # Every process imports what django.setup() does, so workers will know this name too.
        if not apps.ready:
            self._declare(task.module_path, task.queue_name)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        priority, run_after = int(task.priority), task.run_after and _aware(task.run_after)
        # All that a run needs: reading the execution could fail, and spend the only attempt.
        call = {
            _FUNCTION: task.module_path,
            "args": _normalize_json(args),
            "kwargs": _normalize_json(kwargs),
            "backend": self.alias,
            "queue": task.queue_name,
            "priority": priority,
            "run_after": run_after,
            "enqueued_at": datetime.now(UTC),
        }
        names = (task.module_path, self._catch_all(task.queue_name), self._catch_all(DEFAULT_QUEUE))
        name = next(name for name in names if name in app.tasks)
        # Without `queue=`, it follows its task if a later release moves that.
        queue = None if task.queue_name == app.tasks[name].queue else task.queue_name
        options = InvokeOptions(queue=queue, priority=priority, run_at=run_after)
        same_call = [call[field] for field in (_FUNCTION, "args", "kwargs")]  # whatever the time
        [handle] = app.invoke_as(name, [call], None, options, same_call)
        result = _result(task, Execution(id=handle.id, payload=call, status=Status.PENDING, runs=0))
        _signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        try:
            execution = app.get_execution(result_id)
        except (ExecutionNotFound, InvalidValue):
            raise _exceptions.TaskResultDoesNotExist(result_id) from None
        if not isinstance(execution.payload, dict) or _FUNCTION not in execution.payload:
            raise _exceptions.TaskResultDoesNotExist(result_id)
        return _result(_task_of(execution.payload), execution)

    def _catch_all(self, queue: str) -> str:
        """The task that runs functions of modules which a worker may not have imported yet."""
        return f"django.tasks:{self.alias}:{queue}"

    def _declare(self, name: str, queue: str) -> None:
        if name not in app.tasks:  # Django makes a backend for each thread
            given = {option.lower(): value for option, value in self.options.items()}
            options = {"retry": Retry(attempts=1), **given, "name": name, "queue": queue}
            app.task(self._run, **cast(TaskOptions, options))

    def _run(self, ctx: Context, call: Any) -> Any:
        try:
            task = _task_of(call)
        except ImportError as error:  # this worker's code may be older than the caller's
            block_as_unreadable(f"{call[_FUNCTION]} cannot be imported: {error}")
        execution = Execution(
            id=ctx.execution_id,
            payload=call,
            status=Status.RUNNING,
            started_at=datetime.now(UTC),
            runs=ctx.attempt,
        )
        result = _result(task, execution)
        _signals.task_started.send(type(self), task_result=result)
        context = [_base.TaskContext(task_result=result)] if task.takes_context else []
        try:
            value = _normalize_json(_call(task, *context, *call["args"], **call["kwargs"]))
        except BaseException as error:
            is_final = app.tasks[ctx.task].retry.delay_after(error, ctx.attempt) is None
            if is_final or isinstance(error, CODE_FAULTS):
                execution.error, execution.error_type, execution.traceback = describe(error)
                self._announce_end(task, execution, Status.FAILED)
            raise
        execution.result = value
        self._announce_end(task, execution, Status.COMPLETED)
        return value

    def _announce_end(self, task: Any, unsaved: Execution, status: Status) -> None:
        unsaved.status, unsaved.ended_at = status, datetime.now(UTC)
        # The function has run: a receiver's error must not change how it came out.
        _signals.task_finished.send_robust(type(self), task_result=_result(task, unsaved))


def _call(task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Django would give an async function a new loop each time, which breaks a shared client."""
    if iscoroutinefunction(task.func):
        return wait_for(task.func(*args, **kwargs))
    return task.call(*args, **kwargs)


def _task_of(call: dict[str, Any]) -> Any:
    task = import_string(call[_FUNCTION])
    if not isinstance(task, _base.Task):
        raise PermanentError(f"{call[_FUNCTION]} is not a Django task: decorate it with @task")
    return task.using(
        priority=call["priority"],
        queue_name=call["queue"],
        run_after=_local(call["run_after"]),
        backend=call["backend"],
    )


def _result(task: Any, execution: Execution) -> Any:
    call = execution.payload
    result = _base.TaskResult(
        task=task,
        id=str(execution.id),
        status=_base.TaskResultStatus(_STATUSES[execution.status]),
        enqueued_at=_local(call["enqueued_at"]),
        started_at=_local(execution.started_at),
        last_attempted_at=_local(execution.started_at),
        finished_at=_local(execution.ended_at),
        args=call["args"],
        kwargs=call["kwargs"],
        backend=call["backend"],
        errors=_errors(execution),
        # Django counts attempts by these. Which workers made them is not stored.
        worker_ids=["durable"] * execution.runs,
    )
    object.__setattr__(result, "_return_value", execution.result)  # the class is frozen
    return result


def _errors(execution: Execution) -> list[Any]:
    """Only the latest failure is stored."""
    if execution.error is None or execution.status == Status.COMPLETED:
        return []
    ours = ExecutionCancelled if execution.status == Status.CANCELLED else ExecutionFailed
    path = execution.error_type or f"{ours.__module__}.{ours.__name__}"
    return [
        _base.TaskError(
            exception_class_path=path if "." in path else f"builtins.{path}",
            traceback=execution.traceback or execution.error,
        )
    ]


def _local(moment: datetime | None) -> datetime | None:
    """As the project's other datetimes are: naive unless USE_TZ."""
    return moment if moment is None or settings.USE_TZ else timezone.make_naive(moment)


def _aware(moment: datetime) -> datetime:
    return (timezone.make_aware(moment) if timezone.is_naive(moment) else moment).astimezone(UTC)
