import gc
from contextlib import suppress

import psycopg
import pytest
import sqlalchemy as sa
from django.core.management import CommandError, call_command
from django.db import IntegrityError, connection, transaction
from notes.models import Note

from durable import (
    DatabaseUnavailable,
    ExecutionFailed,
    ExecutionNotFound,
    Retry,
    UsageError,
    Worker,
)
from durable.integrations.django import app

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def declare(durable_app, monkeypatch):
    """Declares and invokes a task for one test."""
    monkeypatch.setattr(app, "tasks", dict(app.tasks))
    return lambda handler: app.invoke(app.task(handler, retry=Retry(attempts=1)))


@pytest.fixture
def outsider():
    with psycopg.connect(dbname=connection.settings_dict["NAME"], autocommit=True) as conn:
        yield conn


def notes():
    return sorted(Note.objects.values_list("text", flat=True))


def own_backend():
    with connection.cursor() as cursor:
        return cursor.execute("SELECT pg_backend_pid()").fetchone()[0]


def kill(outsider, backend):
    outsider.execute("SELECT pg_terminate_backend(%s, 30000)", [backend])


def assert_failed(handle, message):
    with pytest.raises(ExecutionFailed, match=message):
        handle.result(timeout=0)


def test_a_tasks_own_invoke_joins_atomic():
    note = app.task(lambda text, times: Note.objects.create(text=text * times).text, name="note")
    with suppress(ZeroDivisionError), transaction.atomic():
        note.invoke("lost", 1)
        raise ZeroDivisionError
    with transaction.atomic():
        note.invoke("a", times=2)
    Worker(app).drain()

    assert notes() == ["aa"]


def test_invoke_emit_and_cancel_roll_back_with_atomic(outsider):
    earlier = app.invoke("jot", "earlier")
    with suppress(ZeroDivisionError), transaction.atomic():
        Note.objects.create(text="before")
        app.invoke("jot", "lost", dedupe_key="k")
        app.emit("noted")
        assert app.cancel(earlier)
        assert (len(app.list_executions()), notes()) == (2, ["before"])
        raise ZeroDivisionError

    assert [(each.payload, each.status) for each in app.list_executions()] == [
        ("earlier", "pending")
    ]
    assert outsider.execute("SELECT count(*) FROM jobs.events").fetchone() == (0,)
    assert notes() == []


def test_they_commit_with_it_and_workers_hear_only_then(outsider, durable_drain):
    outsider.execute('LISTEN "durable:jobs"')
    with transaction.atomic():
        Note.objects.create(text="own", details={"a": [1]})
        kept = app.invoke("jot", "kept", meta={"tenant": 1})
        with suppress(ZeroDivisionError), transaction.atomic():
            app.invoke("jot", "lost")
            raise ZeroDivisionError
        with pytest.raises(ExecutionNotFound):
            app.get_execution("0" * 32)
        seen = app.get_execution(kept)
        assert (seen.meta, seen.created_at.tzinfo is not None) == ({"tenant": 1}, True)
        assert Note.objects.get().details == {"a": [1]}  # Django's own loaders are untouched
        app.database.notifier.close()  # sends whatever has been rung
        assert outsider.execute("SELECT count(*) FROM jobs.executions").fetchone() == (0,)
        assert list(outsider.notifies(timeout=0)) == []

    assert [each.payload for each in outsider.notifies(timeout=30, stop_after=1)] == ["default"]
    durable_drain()
    assert notes() == ["kept", "own"]


def test_a_transaction_managed_by_hand_is_joined_too():
    transaction.set_autocommit(False)
    try:
        app.invoke("jot", "lost")
        transaction.rollback()
        app.invoke("jot", "kept")
        transaction.commit()
    finally:
        transaction.set_autocommit(True)
    assert [each.payload for each in app.list_executions()] == ["kept"]


def test_a_caught_database_error_does_not_pass_for_a_commit():
    told = []
    with transaction.atomic():
        transaction.on_commit(lambda: told.append("committed"))
        connection.cursor().execute("SET TRANSACTION READ ONLY")
        with pytest.raises(DatabaseUnavailable, match="read-only"):
            app.invoke("jot", "refused")
    assert told == []


def test_orm_writes_and_their_step_are_one_commit(declare, durable_drain, outsider):
    told = []

    def write(session, text):
        Note.objects.create(text=text)
        session.execute(sa.text("UPDATE notes_note SET details = '1'"))
        session.commit()
        app.invoke("elsewhere", text)
        transaction.on_commit(lambda: told.append(text))
        assert not outsider.execute("SELECT FROM notes_note WHERE text = %s", [text]).fetchall()
        if text == "bad":
            raise RuntimeError("after writing")

    @declare
    def both(ctx):
        ctx.transaction("good", write, "good")
        ctx.transaction("bad", write, "bad")

    durable_drain(crash_after="good")
    durable_drain()

    assert_failed(both, "after writing")
    assert (notes(), told, Note.objects.get().details) == (["good"], ["good"], 1)
    assert [each.payload for each in app.list_executions(task="elsewhere")] == ["good"]


def swallow_an_error(_):
    Note.objects.create(text="twice")
    with suppress(IntegrityError):
        Note.objects.create(text="twice")


def break_a_deferred_constraint(_):
    Note.objects.create(text="orphan", about_id="nothing")


@pytest.mark.parametrize("write", [swallow_an_error, break_a_deferred_constraint])
def test_a_step_whose_transaction_cannot_commit_fails(declare, durable_drain, write):
    @declare
    def doomed(ctx):
        ctx.transaction("write", write)

    durable_drain()

    assert_failed(doomed, "TransactionManagementError|IntegrityError")
    assert [step.status for step in app.get_execution(doomed).steps] == ["failed"]
    assert notes() == []


def test_a_failing_on_commit_callback_does_not_fail_the_committed_step(
    declare, durable_drain, caplog
):
    @declare
    def noisy(ctx):
        return ctx.transaction("write", lambda _: transaction.on_commit(lambda: 1 / 0) or "done")

    durable_drain()

    assert noisy.result(timeout=0) == "done"
    assert "ZeroDivisionError" in caplog.text


def test_a_transactional_step_inside_atomic_is_refused(declare, durable_drain):
    @declare
    @transaction.atomic
    def nested(ctx):
        ctx.transaction("write", lambda _: None)

    durable_drain()
    assert_failed(nested, "remove that atomic")


def test_a_connection_lost_in_a_step_spends_no_attempt(declare, durable_drain, outsider):
    tries = []

    def write(_):
        tries.append(Note.objects.create(text="once"))
        if len(tries) == 1:
            kill(outsider, own_backend())

    @declare
    def unlucky(ctx):
        ctx.transaction("write", write)

    durable_drain()
    durable_drain()

    unlucky.result(timeout=0)
    assert (len(tries), notes()) == (2, ["once"])


def test_a_kept_connection_that_dies_is_replaced_and_all_close_with_the_worker(outsider):
    which = app.task(name="which", retry=Retry(attempts=1))(lambda ctx: own_backend())
    gc.disable()  # or the collector might do the closing
    try:
        with Worker(app, concurrency=1):
            first, second = (app.invoke(which).result(timeout="30s") for _ in range(2))
            kill(outsider, first)
            third = app.invoke(which).result(timeout="30s")
        assert first == second != third

        # Only a database with no other session can be copied or dropped. The server waits 5 s.
        connection.close()
        outsider.close()
        with psycopg.connect(dbname="postgres", autocommit=True) as admin:
            name = connection.settings_dict["NAME"]
            admin.execute(f"CREATE DATABASE {name}_copy TEMPLATE {name}")
            admin.execute(f"DROP DATABASE {name}_copy")
    finally:
        gc.enable()


def test_call_command_runs_a_worker_and_raises_for_a_mistake():
    app.invoke("jot", "called")
    call_command("durable", "worker", "--drain")
    assert notes() == ["called"]
    with pytest.raises(CommandError, match="No such option"):
        call_command("durable", "worker", "--drian")


def test_draining_inside_atomic_is_refused(durable_drain):
    with transaction.atomic(), pytest.raises(UsageError, match="outside atomic"):
        durable_drain()
    with transaction.atomic(), pytest.raises(UsageError, match="outside atomic"):
        Worker(app).drain()
