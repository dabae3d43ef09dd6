"""A write through Django's ORM commits as the manual says, or is refused."""

import asyncio
import threading
from contextlib import nullcontext, suppress

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import DataError, connection, transaction
from django.http import StreamingHttpResponse
from django.urls import path
from notes import tasks
from notes.models import Note
from orm import jot, notes, send

from durable import Call, Retry, Worker
from durable.integrations.django import app

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda ctx: ctx.step("next", jot, "in the step"),
        lambda ctx: ctx.sleep("next", "1s"),
        lambda ctx: ctx.wait_for_event("next", "news"),
    ],
)
def test_a_keyed_call_inside_atomic_is_refused(perform, call):
    @perform
    @transaction.atomic
    def nested(ctx):
        app.invoke("elsewhere")
        call(ctx)

    assert (nested.status, nested.steps, len(app.list_executions())) == ("failed", [], 1)
    assert 'step "next" inside atomic()' in nested.error


@pytest.mark.parametrize("rollbacks", [(2, 0, 0), (1, 1, 1), (0, 1, 0)])
@pytest.mark.parametrize("around", [nullcontext, transaction.atomic])
def test_a_call_in_the_body_counts_only_if_its_atomic_commits(perform, rollbacks, around):
    committed = []

    @perform
    def orders(ctx):
        with suppress(ZeroDivisionError), around():
            for fails in [n < rollbacks[ctx.run_number - 1] for n in range(2)]:
                with transaction.atomic():
                    transaction.on_commit(lambda: 1 / 0)
                    mail = app.invoke("mail")
                    transaction.set_rollback(fails)
                    committed.extend([] if fails else [mail.id])
                if not fails:
                    break
        ctx.sleep("first", "1s")
        ctx.sleep("second", "1s")

    [mail] = app.list_executions(task="mail")
    assert (orders.status, set(committed)) == ("completed", {mail.id})


@pytest.mark.parametrize("around", [nullcontext, transaction.atomic])
def test_with_autocommit_off_a_call_in_the_body_is_made_once(perform, around):
    @perform
    def manual(ctx):
        transaction.set_autocommit(False)
        with around():
            app.invoke("mail")
        transaction.commit()
        transaction.rollback()
        ctx.sleep("nap", "1s")

    assert (manual.status, len(app.list_executions(task="mail"))) == ("completed", 1)


def roll_back_by_hand(call):
    transaction.set_autocommit(False)
    call()
    transaction.rollback()
    transaction.set_autocommit(True)


@transaction.atomic
def roll_back_to_a_savepoint(call):
    savepoint = transaction.savepoint()
    call()
    transaction.savepoint_rollback(savepoint)


@transaction.atomic
def catch_a_cursors_error(call):
    call()
    with suppress(DataError), connection.cursor() as cursor:
        cursor.execute("SELECT 1 / 0")


@pytest.mark.parametrize(
    "undo", [roll_back_by_hand, roll_back_to_a_savepoint, catch_a_cursors_error]
)
def test_a_call_that_is_undone_without_djangos_hooks_is_made_by_the_replay(perform, undo):
    @perform
    def orders(ctx):
        if ctx.run_number == 1:
            undo(lambda: app.invoke("mail"))
        else:
            app.invoke("mail")
        ctx.sleep("first", "1s")
        ctx.sleep("second", "1s")

    assert (orders.status, len(app.list_executions(task="mail"))) == ("completed", 1)


def test_with_autocommit_off_steps_and_the_handlers_end_commit(perform):
    def write(_, ctx):
        jot(f"try {ctx.attempt}")
        transaction.on_commit(lambda: told.append(ctx.attempt))
        assert ctx.attempt == 2

    told = []

    @perform
    def manual(ctx):
        transaction.set_autocommit(False)
        ctx.step("plain", jot, "plain")
        ctx.sleep("nap", "1s")
        ctx.transaction("write", write, ctx)
        jot("last")

    assert (manual.status, notes(), told) == ("completed", ["last", "plain", "try 2"], [2])


def test_with_autocommit_off_a_write_before_a_sleep_is_refused(perform):
    @perform
    def manual(ctx):
        transaction.set_autocommit(False)
        jot("stray")
        ctx.sleep("nap", "1s")

    assert (manual.status, "uncommitted writes" in manual.error, notes()) == ("failed", True, [])


@pytest.mark.django_db(transaction=True, databases="__all__")
def test_other_aliases_and_the_async_orm_are_undone_with_a_failed_try(perform):
    async def ajot(text):
        await Note.objects.acreate(text=text)

    def write(_, ctx):
        with transaction.atomic("other"):  # which is what opens that connection
            jot(f"other {ctx.attempt}", "other")
        jot(f"twin {ctx.attempt}", "twin")
        asyncio.run(ajot(f"run {ctx.attempt}"))
        async_to_sync(ajot)(f"sync {ctx.attempt}")
        assert ctx.attempt == 3

    @perform
    def unlucky(ctx):
        ctx.transaction("write", write, ctx)

    assert unlucky.status == "completed"
    assert (notes(), notes("other")) == (["run 3", "sync 3", "twin 3"], ["other 3"])
    both = "SELECT xmin::text FROM notes_note UNION SELECT xmin::text FROM jobs.steps"
    assert send(f"SELECT count(*) FROM ({both}) AS commits") == 1


def from_a_thread():
    try:
        jot("stray")
    finally:
        connection.close()


def commit_twice(session):
    for text in "ab":
        with suppress(Exception):
            send(f"INSERT INTO notes_note VALUES ('{text}', '1'); COMMIT")


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda session: transaction.set_rollback(True), "ended its own"),
        (lambda session: send("COMMIT"), "ended its own"),
        (lambda session: send("ROLLBACK"), "ended its own"),
        (lambda session: session.rollback(), "ended its own"),
        (commit_twice, "ended its own"),
        (lambda session: asyncio.run(asyncio.to_thread(from_a_thread)), "from another thread"),
    ],
)
def test_leaving_the_steps_transaction_is_refused_and_keeps_nothing(perform, misuse, message):
    calls = []

    @perform
    def workflow(ctx):
        ctx.transaction("write", lambda session: calls.append(jot("first")) or misuse(session))

    assert (workflow.error_type, len(calls), notes()) == ("durable.errors.UsageError", 1, [])
    assert message in workflow.error


def test_a_caught_error_of_the_orm_fails_the_step_and_is_no_misuse(perform):
    def write(_):
        with suppress(TypeError):
            Note.objects.create(text="unfit", details=object())

    failed = perform(lambda ctx: ctx.transaction("write", write), attempts=1)

    assert "TransactionManagementError" in failed.error


def test_a_step_may_choose_its_isolation_and_is_rerun_after_a_conflict(perform):
    levels = []

    def write(_):
        send("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        jot("once")
        levels.append(send("SHOW transaction_isolation"))
        if len(levels) == 1:
            send("DO $$ BEGIN RAISE serialization_failure; END $$")

    done = perform(lambda ctx: ctx.transaction("write", write), attempts=1)

    assert (done.status, levels, notes()) == ("completed", ["serializable"] * 2, ["once"])


@pytest.mark.parametrize(
    "spoil",
    ["SET default_transaction_read_only = on", "SELECT pg_terminate_backend(pg_backend_pid())"],
)
def test_a_connection_that_went_bad_is_replaced_and_the_runs_settings_are_made_again(
    perform, spoil
):
    spoilers = [spoil]

    def workflow(ctx):
        send("SET shop.tenant = 'acme'")
        if spoilers:
            with suppress(Exception):
                send(spoilers.pop())
        ctx.transaction("write", lambda _: jot(send("SHOW shop.tenant")))

    assert (perform(workflow, attempts=1).status, notes()) == ("completed", ["acme"])


def test_an_enqueue_in_a_handlers_body_is_made_once(perform):
    @perform
    def workflow(ctx):
        with transaction.atomic():
            tasks.add.enqueue(1)
        ctx.sleep("first", "1s")
        ctx.sleep("second", "1s")

    assert (workflow.status, len(app.list_executions()), notes()) == ("completed", 2, ["added 1"])


def test_branches_and_timed_steps_have_their_own_connections_and_the_runs_settings(
    perform, monkeypatch
):
    together, backends = threading.Barrier(2, timeout=30), []

    def enter_tenant(ctx, call_next):
        send("SET search_path TO tenant")
        return call_next()

    def write(text, meet=int):
        backends.append(send("SELECT pg_backend_pid()"))
        transaction.set_autocommit(False)
        jot(text)
        meet()  # both branches hold uncommitted writes

    monkeypatch.setattr(app.hooks, "middleware", [])
    app.middleware(enter_tenant)
    send("CREATE SCHEMA tenant CREATE TABLE notes_note (LIKE public.notes_note)")

    @perform
    def workflow(ctx):
        backends.append(send("SELECT pg_backend_pid()"))
        ctx.parallel("branches", [Call(write, text, together.wait) for text in "ab"])
        ctx.step("timed", write, "c", timeout="30s")
        ctx.transaction("timed transaction", lambda _: jot("d"), timeout="30s")

    written = send("SELECT string_agg(text, '' ORDER BY text) FROM tenant.notes_note")
    send("DROP SCHEMA tenant CASCADE")
    assert (workflow.status, written, notes(), len(set(backends))) == ("completed", "abcd", [], 4)


def test_the_async_orm_rolls_back_with_its_transaction(perform):
    async def write(_, ctx, text):
        await Note.objects.acreate(text=f"{text} {ctx.attempt}")
        assert ctx.attempt == 2

    @perform
    async def workflow(ctx):
        await ctx.transaction("write", write, ctx, "plain")
        await ctx.transaction("timed", write, ctx, "timed", timeout="30s")

    assert (workflow.status, notes()) == ("completed", ["plain 2", "timed 2"])


def test_a_models_does_not_exist_is_not_retried_and_keeps_its_class_on_a_replay(perform):
    tries, caught = [], []

    def find():
        tries.append(1)
        return Note.objects.get(text="absent").text

    @perform
    def workflow(ctx):
        try:
            ctx.step("find", find, retry=Retry(unless=(Note.DoesNotExist,)))
        except Note.DoesNotExist as error:
            caught.append((type(error), str(error)))
        ctx.sleep("nap", "1s")

    assert (workflow.status, tries) == ("completed", [1])
    assert caught == [(Note.DoesNotExist, "Note matching query does not exist.")] * 2


async def spell_view(request, word):
    handle = await sync_to_async(app.invoke)("spell", word)

    async def body():
        async for item in app.astream(handle, timeout="30s"):
            yield f"{item.value} "
        yield await handle.aresult(timeout="30s")

    return StreamingHttpResponse(body())


urlpatterns = [path("<word>", spell_view)]


def test_an_async_view_streams_an_execution_and_awaits_its_result(perform, async_client, settings):
    settings.ROOT_URLCONF, heard = __name__, threading.Event()

    @app.task
    def spell(ctx, word):
        for letter in word:
            ctx.publish(letter)
        assert heard.wait(30)  # so the view has read while this was running
        return word.upper()

    async def visit():
        return [heard.set() or part async for part in await async_client.get("/tea")]

    with Worker(app):
        assert async_to_sync(visit)() == [b"t ", b"e ", b"a ", b"TEA"]
