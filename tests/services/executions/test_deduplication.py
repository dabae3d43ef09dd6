"""Dedupe keys and supersede."""

import pytest
import sqlalchemy as sa

from durable import ExecutionBusy, Invocation, PermanentError
from durable.sql.contention import PATIENCE
from tests.support.barriers import eventually

SUPERSEDED = "superseded by reinvoke"


@pytest.fixture
def echo(app):
    return app.task(lambda ctx, value: value, name="echo")


def test_a_key_leads_to_its_holder_for_as_long_as_that_is_stored(app, drain, echo):
    first = app.invoke(echo, 1, dedupe_key="k")
    drain()
    second = app.invoke(echo, 2, dedupe_key="k")

    assert (second, first.created, second.created, second.result(0)) == (first, True, False, 1)
    assert app.invoke("another task", dedupe_key="k").created


def test_a_bulk_may_repeat_a_key(app, echo):
    handles = app.invoke_many(echo, [1, 2], dedupe_key="k")

    assert [(h.id, h.created) for h in handles] == [(handles[0].id, True), (handles[0].id, False)]


@pytest.mark.parametrize(
    "options", [{}, {"supersede": True}, {"debounce": "1h"}, {"throttle": "1h"}]
)
def test_concurrent_callers_of_one_key_make_one_execution(app, threads, echo, options):
    handles = list(threads.map(lambda n: app.invoke(echo, n, dedupe_key="k", **options), range(24)))

    assert (len(set(handles)), sum(handle.created for handle in handles)) == (1, 1)


def test_an_open_transaction_holds_up_only_its_own_key(app, engine, drain, echo):
    held = app.invoke(echo, "held", dedupe_key="old")
    with engine.connect() as opened, engine.connect() as rival:
        app.invoke(echo, "uncommitted", dedupe_key="new", session=opened)
        assert not app.invoke(echo, "again", dedupe_key="old", session=opened).created
        other = app.invoke(echo, "other", dedupe_key="other")
        drain()
        assert (held.result(0), other.result(0)) == ("held", "other")

        rival.execution_options(**{PATIENCE: 0.05})
        with pytest.raises(ExecutionBusy):
            app.invoke(echo, "rival", dedupe_key="new", session=rival)
        opened.commit()
        assert not app.invoke(echo, "rival", dedupe_key="new", session=rival).created


def test_a_holder_that_never_started_takes_the_new_payload_and_time(app, drain, echo):
    first = app.invoke(echo, "old", dedupe_key="k", delay="1d")
    second = app.invoke(echo, "new", dedupe_key="k", supersede=True)
    drain()

    assert (second, second.created, first.result(0)) == (first, False, "new")


def test_a_finished_holder_only_gives_up_its_key(app, drain, echo):
    first = app.invoke(echo, "old", dedupe_key="k")
    drain()
    second = app.invoke(echo, "new", dedupe_key="k", supersede=True)
    drain()

    assert (first.result(0), second.result(0)) == ("old", "new")
    assert app.invoke(echo, "newer", dedupe_key="k") == second


@pytest.mark.parametrize("delay", ["1d", 0], ids=["a pending child", "a suspended child"])
def test_a_started_holder_fails_with_its_children_and_no_dead_letter(app, drain, echo, delay):
    sleeper = app.task(lambda ctx: ctx.sleep("nap", "1d"), name="sleeper")

    @app.task(dead_letter=echo)
    def parent(ctx):
        ctx.invoke_and_wait("child", sleeper, delay=delay)

    old = app.invoke(parent, dedupe_key="k")
    drain()
    new = app.invoke(parent, dedupe_key="k", supersede=True)
    drain()

    fates = [
        (e.status, e.error) for e in (app.get_execution(old), *app.list_executions(parent=old))
    ]
    assert fates == [("failed", SUPERSEDED), ("cancelled", SUPERSEDED)]
    assert (new.created, app.get_execution(new).status) == (True, "waiting")


@pytest.mark.parametrize("cancelled_first", [False, True])
def test_a_successor_starts_after_the_old_handler_and_its_compensations(
    app, start_worker, gate, cancelled_first
):
    happened = []

    @app.task
    def release(ctx, version):
        happened.append(f"release {version}")
        if version == "1b":
            raise PermanentError("a failed compensation holds nothing up")

    @app.task
    def sync(ctx, version):
        happened.append(f"start {version}")
        ctx.step("a", str, f"{version}a", compensate=release)
        ctx.step("b", lambda: gate.pass_through() or f"{version}b", compensate=release)

    old = app.invoke(sync, 1, dedupe_key="k")
    worker = start_worker()
    gate.await_arrival()
    if cancelled_first:
        app.cancel(old)
    # One in between that is cancelled while it waits must not let the last jump the queue.
    app.cancel(app.invoke(sync, 2, dedupe_key="k", supersede=True))
    app.invoke(sync, 3, dedupe_key="k", supersede=True)
    app.invoke(release, "a later one").result("30s")
    gate.open()
    worker.drain()

    assert happened == ["start 1", "release a later one", "release 1b", "release 1a", "start 3"]
    ended = app.get_execution(old)
    expected = ("cancelled", "Cancelled by user") if cancelled_first else ("failed", SUPERSEDED)
    assert (ended.status, ended.error) == expected


@pytest.mark.slow
def test_rival_supersedes_never_run_two_holders_at_once(app, start_worker, threads):
    running, overlaps = set(), []

    @app.task
    def sync(ctx, n):
        running.add(n)
        try:
            ctx.step("a", int)
            overlaps.append(len(running) > 1)
        finally:
            running.remove(n)

    workers = [start_worker() for _ in range(2)]

    def call(n):
        app.invoke(sync, n, dedupe_key="k", supersede=True)
        eventually(lambda: running or not app.list_executions(status="pending"))

    list(threads.map(call, range(64)))
    for worker in workers:
        worker.drain()

    assert set(overlaps) == {False}
    assert [e.status for e in app.list_executions() if e.holds_key] == ["completed"]


def test_a_bulk_of_keys_takes_one_subtransaction_and_a_held_key_takes_none(app, engine):
    """PostgreSQL caches 64 for each transaction, and other sessions slow down past that."""

    def next_transaction_id():
        with engine.begin() as other:
            return other.scalar(sa.text("SELECT pg_current_xact_id()::text::bigint"))

    items = [Invocation(n, dedupe_key=f"k{n}") for n in range(100)]
    with engine.begin() as conn:
        conn.execute(sa.text("SELECT pg_current_xact_id()"))
        before = next_transaction_id()
        assert all(each.created for each in app.invoke_many("anything", items, session=conn))
        for n in range(100):
            assert not app.invoke("anything", n, dedupe_key=f"k{n}", session=conn).created
        # The ids are the server's, so autovacuum may take a few too.
        assert next_transaction_id() - before < 10


def test_a_rival_from_sql_neither_hangs_nor_aborts_a_callers_transaction(app, engine):
    """It takes no lock that would show it beforehand, which is why a new key needs a savepoint."""
    with engine.connect() as rival, engine.connect() as conn:
        rival.execute(sa.text("SELECT durable.invoke('anything', '1', dedupe_key => 'k')"))
        rival.execute(sa.text("SELECT durable.emit('paid', '1', dedupe_key => 'k')"))
        conn.execution_options(**{PATIENCE: 0.05})
        earlier = app.invoke("anything", dedupe_key="other", session=conn)
        for call, name in ((app.invoke, "anything"), (app.emit, "paid")):
            with pytest.raises(ExecutionBusy):
                call(name, dedupe_key="k", session=conn)
        conn.commit()

    assert [each.id for each in app.list_executions()] == [earlier.id]
