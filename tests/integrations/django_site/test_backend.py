from contextlib import suppress
from datetime import datetime, timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.utils import timezone
from notes import tasks
from notes.framework import exceptions, signals, task_backends
from notes.models import Note

from durable import ExecutionCancelled
from durable.integrations.django import app

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("durable_app")]


@pytest.fixture
def heard():
    heard = []

    def note(task_result, **_):
        heard.append(task_result.status)

    every = (signals.task_enqueued, signals.task_started, signals.task_finished)
    for signal in every:
        signal.connect(note)
    yield heard
    for signal in every:
        signal.disconnect(note)


def test_a_task_runs_and_its_result_can_be_read(durable_drain, heard):
    result = tasks.add.enqueue(1, b=2)
    assert (result.status, result.attempts) == ("READY", 0)
    execution = app.get_execution(result.id)
    assert (execution.task, execution.priority) == ("notes.tasks.add", 5)

    durable_drain()
    result.refresh()

    assert (result.return_value, result.attempts, result.errors) == ([3], 1, [])
    assert result.enqueued_at <= result.started_at <= result.finished_at
    assert tasks.add.get_result(result.id).kwargs == {"b": 2}
    assert heard == ["READY", "RUNNING", "SUCCESSFUL"]


def test_enqueue_joins_atomic():
    with suppress(ZeroDivisionError), transaction.atomic():
        result = tasks.add.enqueue(1)
        raise ZeroDivisionError
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        result.refresh()


def test_a_failure_is_final_as_django_expects(durable_drain, heard):
    result = tasks.divide.enqueue(1, 0)
    durable_drain(skip_ahead=True)
    result.refresh()

    [error] = result.errors
    assert (result.attempts, error.exception_class) == (1, ZeroDivisionError)
    assert "return a / b" in error.traceback
    assert heard == ["READY", "RUNNING", "FAILED"]


def test_options_add_retries_and_the_context_counts_them(durable_drain, heard):
    result = tasks.third_time_lucky.enqueue()
    durable_drain(skip_ahead=True)
    result.refresh()

    assert result.return_value == result.id
    assert heard == ["READY", "RUNNING", "RUNNING", "RUNNING", "SUCCESSFUL"]


@pytest.mark.parametrize("use_tz", [True, False])
def test_run_after_priority_and_queue_are_honoured(settings, use_tz, durable_drain, durable_clock):
    settings.USE_TZ = use_tz
    when = timezone.now() + timedelta(hours=1)
    result = tasks.add.using(run_after=when, priority=-7, queue_name="mail").enqueue(1)
    durable_drain(skip_ahead="58m")
    assert not Note.objects.exists()

    durable_drain(skip_ahead="2m")
    done = tasks.add.get_result(result.id)
    assert (done.task.run_after, done.task.priority, done.task.queue_name) == (when, -7, "mail")
    assert done.finished_at >= when


def test_async_tasks_and_async_callers_work(durable_drain):
    result = async_to_sync(tasks.echo.aenqueue)("hello")
    durable_drain()
    assert async_to_sync(tasks.echo.aget_result)(result.id).return_value == "hello"


def test_an_async_task_runs_on_the_loop_that_lasts(durable_drain):
    result = tasks.locate.enqueue("here")
    durable_drain()
    result.refresh()
    assert (result.return_value, Note.objects.get().text) == ("durable-loop", "here")


def test_a_cancelled_task_reads_as_failed():
    result = tasks.add.enqueue(1)
    app.cancel(result.id)
    result.refresh()
    assert (result.status, result.errors[0].exception_class) == ("FAILED", ExecutionCancelled)


def test_other_ids_have_no_result():
    for other in ("nonsense", "0" * 32, str(app.invoke("jot", "ours, but not Django's"))):
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            task_backends["default"].get_result(other)


def test_arguments_that_are_not_json_are_refused_before_anything_is_stored():
    with pytest.raises(TypeError):
        tasks.add.enqueue(datetime.now())
    assert app.list_executions() == []


def test_a_payload_cannot_name_a_function_that_is_not_a_task(durable_drain):
    call = app.get_execution(tasks.echo.enqueue("x").id).payload | {"django_task": "builtins.str"}
    handle = app.invoke("django.tasks:default:default", call)
    durable_drain()
    assert "is not a Django task" in app.get_execution(handle).error


def test_a_function_that_this_worker_lacks_is_blocked_rather_than_failed(durable_drain):
    call = app.get_execution(tasks.echo.enqueue("x").id).payload | {"django_task": "notes.new.job"}
    handle = app.invoke("django.tasks:default:default", call)
    durable_drain()
    execution = app.get_execution(handle)
    assert (execution.status, "notes.new.job" in execution.blocked_reason) == ("pending", True)
