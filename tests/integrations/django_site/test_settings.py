"""Every step of a run sees the rows that its settings allow, and no other run gets them."""

import asyncio
from contextlib import suppress

import pytest
from asgiref.sync import sync_to_async
from django.db import connection, connections, transaction
from django.db.backends.signals import connection_created
from notes.models import Note
from orm import jot, notes, send

from durable import Call, Retry, StepFailed, Worker
from durable.integrations.django import app
from tests.support.tenants import COMPUTED, ENTRANCES, SESSION, row_security

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def tenants():
    for text in ("acme", "bolt"):
        jot(text)
    create, drop = row_security("notes_note", "text", "jobs")
    send(create)
    yield
    send(drop)


def with_parameters():
    with connection.cursor() as cursor:
        cursor.execute("SELECT set_config(%s, %s, false)", ["app.tenant", "acme"])


def by_procedure():
    with connection.cursor() as cursor:
        cursor.callproc("enter_tenant", ["acme"])


def on_the_driver():
    connection.connection.execute("SET app.tenant = 'acme'")


@pytest.mark.parametrize("enter", [*ENTRANCES, with_parameters, by_procedure, on_the_driver])
def test_timed_steps_and_branches_see_the_rows_of_a_plain_step(perform, enter):
    @perform
    def workflow(ctx):
        send("SET ROLE pg_monitor")
        enter() if callable(enter) else send(enter)
        return [
            ctx.step("plain", notes),
            ctx.step("timed", notes, timeout="30s"),
            *ctx.parallel("branches", [notes, Call(notes, timeout="30s")]),
        ]

    assert workflow.result == [["acme"]] * 4


@pytest.mark.parametrize(
    ("enter", "named"),
    [
        ("CREATE TEMP VIEW notes_note AS TABLE public.notes_note LIMIT 1", "view notes_note"),
        *((each, "whose name is computed") for each in COMPUTED),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is blocked")
def test_what_a_thread_cannot_be_given_refuses_only_its_use_of_the_database(perform, enter, named):
    seen = []

    def insist():
        for _ in range(2):
            with suppress(Exception):
                seen.append(notes())

    @perform
    def workflow(ctx):
        send(enter)
        seen.append(ctx.step("no query", int, timeout="30s"))
        ctx.step("timed", insist, timeout="30s")

    assert (seen, named in workflow.blocked_reason) == ([0], True)


@pytest.mark.parametrize("command", ["SET", "SET LOCAL"])
def test_with_autocommit_off_settings_outlast_the_end_of_each_step(perform, command):
    @perform
    def workflow(ctx):
        transaction.set_autocommit(False)
        send(f"{command} ROLE pg_monitor; {command} app.tenant = 'acme'")
        with suppress(StepFailed):
            ctx.step("fails", divmod, 1, 0, retry=Retry(attempts=1))
        return [
            ctx.step("plain", notes),
            ctx.transaction("transaction", lambda _: notes()),
            ctx.step("timed", notes, timeout="30s"),
            notes(),
        ]

    assert workflow.result == [["acme"]] * 4


@pytest.fixture
def hook():
    """A host that sets each of its connections up."""

    def set_up(connection, **_):
        connection.connection.execute("SET search_path = public, pg_temp; SET app.tenant = 'bolt'")

    connection_created.connect(set_up)
    yield
    connection_created.disconnect(set_up)


def test_what_a_run_has_set_or_reset_prevails_over_the_hosts_own_set_up(perform, hook):
    @perform
    def workflow(ctx):
        send("RESET search_path; SET app.tenant = 'acme'; SET SESSION AUTHORIZATION pg_monitor")
        return [ctx.step("plain", send, SESSION), ctx.step("timed", send, SESSION, timeout="30s")]

    assert workflow.result == ['pg_monitor;acme;"$user", public;0'] * 2


@pytest.fixture(params=["kept", "pooled"])
def reused(request, monkeypatch):
    """Each run gets the connection that the last one had."""
    if request.param == "pooled":
        pooled = {"CONN_MAX_AGE": 0, "OPTIONS": {"pool": {"min_size": 1, "max_size": 1}}}
        monkeypatch.setitem(connections.settings, "default", connection.settings_dict | pooled)
    yield
    connections.create_connection("default").close_pool()


@pytest.fixture
def in_turn(durable_app, monkeypatch):
    """Runs handlers one after another on one thread, and gives their results."""
    monkeypatch.setattr(app, "tasks", dict(app.tasks))

    def in_turn(*handlers):
        task = app.task(lambda ctx, n: handlers[n](ctx), name="nth", retry=Retry(attempts=1))
        handles = [app.invoke(task, n) for n in range(len(handlers))]
        Worker(app, concurrency=1).drain()
        return [each.result(0) for each in handles]

    return in_turn


def test_nothing_that_a_run_leaves_in_its_session_reaches_the_next(in_turn, reused, hook):
    def look(ctx):
        return send(SESSION)

    def leave(statement):
        return [
            lambda ctx: send(statement),
            lambda ctx: ctx.transaction("leave", lambda _: send(statement)),
            lambda ctx: ctx.step("leave", send, statement, timeout="30s"),
            lambda ctx: [send(statement), connection.close()],
        ]

    others = ["SET ROLE pg_monitor", "RESET search_path", "CREATE TEMP TABLE cart ()"]
    leavers = [each for text in (*ENTRANCES, *COMPUTED, *others) for each in leave(text)]
    first, *rest = in_turn(look, *(each for leaver in leavers for each in (leaver, look)))

    assert first.endswith(";bolt;public, pg_temp;0")
    assert rest[1::2] == [first] * len(leavers)


def test_a_connection_that_a_run_has_not_changed_is_kept(in_turn, reused, hook):
    def work(ctx):
        ctx.transaction("local", lambda _: send("SET LOCAL app.other = 'acme'"))
        Note.objects.update(details={})
        return send("SELECT pg_backend_pid()")

    assert len(set(in_turn(work, work, work))) == 1


def test_a_thread_that_runs_share_gets_no_settings_from_a_timed_step(perform):
    def on_the_shared_thread(call):
        return asyncio.run(sync_to_async(call)())

    @perform
    def workflow(ctx):
        send("SET search_path = acme")
        ctx.step("timed", on_the_shared_thread, lambda: send("SELECT 1"), timeout="30s")

    try:
        assert "acme" not in on_the_shared_thread(lambda: send("SHOW search_path"))
    finally:
        on_the_shared_thread(connections.close_all)
