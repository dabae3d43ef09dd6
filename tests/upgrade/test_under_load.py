"""A migration among running processes: callers go on, and workers that it outdates stop."""

import json
import time
from contextlib import closing
from typing import NotRequired
from uuid import uuid4

import pytest
import sqlalchemy as sa
from typing_extensions import TypedDict

from durable import Durable, SchemaError, Worker, WorkerFailed
from durable.db import indexes, migrations
from durable.services.workers.rescue import dead_workers
from tests.support.barriers import PATIENCE, backend_pid, blocked_by, eventually
from tests.support.workers import in_its_cell
from tests.upgrade.saved import restore

SOON = f"{PATIENCE}s"
# The conditions under which a worker of release 0.2.0 claims or renews, and leaves a peer alone.
OLD_IS_LIVE = "SELECT expires_at > statement_timestamp() - interval '1h' FROM durable.leases"
OLD_HAS_TIME_LEFT = """
    SELECT greatest(expires_at, pg_postmaster_start_time() + ttl) > statement_timestamp()
    FROM durable.leases
"""
OLD_ACQUIRE = sa.text("""
    INSERT INTO durable.leases (name, token, holder, ttl, expires_at)
    VALUES (:name, 1, gen_random_uuid(), '30s', now() + '30s')
    ON CONFLICT (name) DO UPDATE SET token = excluded.token, expires_at = excluded.expires_at
""")


@pytest.fixture
def url(empty_url):
    restore(empty_url, "0007")
    return empty_url


def run(engine, statement):
    with engine.begin() as conn:
        result = conn.exec_driver_sql(statement)
        return result.scalar_one() if result.returns_rows else None


def test_the_workers_of_0007_lose_their_leases_and_its_callers_nothing(app, engine):
    run(engine, "UPDATE durable.leases SET expires_at = now() + '1h'")
    its_lease, worker = (
        run(engine, f"SELECT {it} FROM durable.workers") for it in ("lease_name", "id")
    )
    expires_at = run(engine, "SELECT expires_at FROM durable.leases")
    app.migrate()

    assert run(engine, "SELECT honoured_until FROM durable.leases") == expires_at
    assert (run(engine, OLD_IS_LIVE), run(engine, OLD_HAS_TIME_LEFT)) == (False, True)
    with engine.begin() as conn:
        assert dead_workers(conn, None) == []  # it may still be saving its steps
        conn.exec_driver_sql("UPDATE durable.leases SET honoured_until = now() - '1s'::interval")
        assert dead_workers(conn, None) == dead_workers(conn, 0) == [worker]
    for name in (its_lease, f"durable:worker:{uuid4()}"):
        with engine.connect() as conn, pytest.raises(sa.exc.IntegrityError, match="newer_release"):
            conn.execute(OLD_ACQUIRE, {"name": name})
    with engine.begin() as conn:
        assert conn.execute(OLD_ACQUIRE, {"name": "exports"}).rowcount == 1
    assert run(engine, "SELECT oldest_supported FROM durable.settings") == "0007"


def test_no_table_that_grows_with_the_work_is_rewritten_or_scanned(engine, monkeypatch):
    usage = sa.text("""
        SELECT relname, pg_relation_filenode(relid), seq_scan + coalesce(idx_scan, 0)
        FROM pg_stat_xact_user_tables
        WHERE relname NOT IN (
            'durable_version', 'leases', 'schedules', 'workers', 'worker_retentions',
            'tasks', 'limits', 'starts', 'limit_starts', 'shared_limits', 'limit_settings')
    """)
    # In a large table these are built concurrently, after the migration's transaction.
    monkeypatch.setattr(indexes, "build", lambda conn, index: None)
    with engine.begin() as conn:
        before = set(conn.execute(usage))
        migrations.upgrade(conn)
        assert set(conn.execute(usage)) == before


@pytest.mark.parametrize("held", ["schedules", "leases", "executions"])
def test_a_migration_makes_way_for_a_caller_that_it_would_deadlock_with(app, engine, threads, held):
    with engine.begin() as caller:
        caller.exec_driver_sql(f"SELECT FROM durable.{held}")
        pid = backend_pid(caller)
        migrating = threads.submit(app.migrate)
        eventually(lambda: blocked_by(engine, pid))
        caller.exec_driver_sql("SELECT FROM durable.executions, durable.schedules, durable.leases")
        eventually(lambda: not blocked_by(engine, pid))
        assert run(engine, "SELECT durable.invoke('order')")
        assert not migrating.done()
    assert migrating.result()[:3] == ["0008", "0009", "0010"]


def test_a_try_begins_with_the_table_that_the_last_one_could_not_get(app, engine, threads):
    """Or callers that keep taking `schedules` before `executions` would defeat every try."""
    waits_empty_handed = """
        SELECT bool_and(NOT granted AND relation = to_regclass('durable.schedules'))
        FROM pg_locks WHERE mode = 'AccessExclusiveLock'
    """
    with engine.begin() as caller:
        caller.exec_driver_sql("SELECT FROM durable.schedules")
        migrating = threads.submit(app.migrate, progress=(lines := []).append)
        eventually(lambda: run(engine, waits_empty_handed))
    assert migrating.result()
    assert lines == ["A table is busy, so the migration keeps trying for 1min."]


def test_a_migration_gives_up_in_the_end(app, engine, monkeypatch):
    monkeypatch.setattr(migrations, "KEEPS_TRYING_FOR", "100ms")
    with engine.begin() as caller:
        caller.exec_driver_sql("SELECT FROM durable.leases")
        with pytest.raises(SchemaError, match="waited 100ms for a table"):
            app.migrate()
    assert run(engine, "SELECT version_num FROM durable.durable_version") == "0007"


def test_an_outdated_worker_saves_its_step_and_stops_while_callers_go_on(url, app, engine, gate):
    @app.task(queue="jobs")
    def job(ctx):
        ctx.step("first", gate.pass_through)
        ctx.step("second", int)

    app.migrate()
    begun, worker = app.invoke(job), Worker(app, lease="1s").start()
    gate.await_arrival()
    run(engine, "UPDATE durable.settings SET oldest_supported = '9999'")
    eventually(lambda: not worker._lifecycle.can_claim)
    gate.open()

    with pytest.raises(WorkerFailed, match="deploy the release"):
        worker.stop()
    with pytest.raises(SchemaError, match="no longer suits the workers"):
        worker.start()
    with closing(Durable(url)) as newly_started:
        begun = newly_started.get_execution(begun.id)
        assert (begun.status, begun.losses) == ("pending", 0)
        assert [step.key for step in begun.steps] == ["first"]
        assert newly_started.cancel(newly_started.invoke("job"))


def test_an_outdated_worker_claims_nothing_before_its_next_heartbeat(app, engine, start_worker):
    job = app.task(lambda ctx: None, name="job", queue="jobs")
    app.migrate()
    dispatcher = in_its_cell(start_worker(lease="1h"))._dispatchers[0]
    run(engine, "UPDATE durable.settings SET oldest_supported = '9999'")
    handle = app.invoke(job)
    invoked_at = time.monotonic()
    eventually(lambda: dispatcher.asked_at > invoked_at)
    assert app.get_execution(handle).runs == 0


def test_an_outdated_cell_is_left_and_the_others_are_served(app, engine, start_worker, caplog):
    job = app.task(lambda ctx: "done", name="job", queue="jobs")
    for schema in (schemas := ["durable", "north"]):
        app.using(schema).migrate()
    start_worker(schemas=schemas, lease="1s")
    run(engine, "UPDATE durable.settings SET oldest_supported = '9999'")
    eventually(lambda: "no longer suits the workers" in caplog.text)
    assert app.using("north").invoke(job).result(SOON) == "done"


class Note(TypedDict):
    id: int
    text: NotRequired[str]


def test_what_the_callers_of_0007_go_on_sending_may_have_unknown_keys(url, app, engine, clock):
    seen, sent = [], '{"id": 1, "more": "a"}'

    @app.task(queue="notes")
    def note(ctx, note: Note):
        seen.append(note["id"])
        if note["id"] == 1:
            ctx.invoke("passed on", file, note)

    @app.task(queue="notes")
    def file(ctx, note: Note):
        seen.append(3)

    @app.task(queue="maps")
    def notes(ctx):
        ctx.map("each", note, [{"id": 2}] * 2, concurrency=1)

    app.migrate()
    app.invoke(notes)
    app.schedule("notes", note, {"id": 2}, cron="0 0 1 1 *")
    Worker(app, queues=["maps"]).drain()
    for statement in (
        f"""UPDATE durable.schedules SET payload = '{sent}', payload_lenient = DEFAULT
            WHERE name = 'notes'""",
        f"""INSERT INTO durable.executions
                (id, task, queue, payload, payload_checked, ready, run_at, created_at, events_since)
            SELECT gen_random_uuid(), 'note', 'notes', '{sent}', is_checked, true,
                now(), now(), now()
            FROM unnest(ARRAY[true, false]) is_checked""",
        f"""UPDATE durable.map_items SET invocation = CAST(invocation AS jsonb) - 'queue_given'
            || jsonb_build_object('payload', '{sent}') WHERE invocation LIKE '%%"note"%%'""",
    ):
        run(engine, statement)
    assert app.check(task=note) == []
    with closing(Durable(url)) as stranger:
        from_python = stranger.invoke("note", json.loads(sent)).id
    of_today = from_python, run(engine, f"SELECT durable.invoke('note', '{sent}')")
    clock.advance("366d")
    Worker(app, queues=["notes", "maps"]).drain()

    assert sorted(seen) == [1] * 4 + [2] + [3] * 4
    assert [app.get_execution(each).status for each in of_today] == ["failed"] * 2


def test_the_workers_of_0007_can_start_nothing_under_a_shared_rate(app, engine):
    """New workers would not count it. An old one blocks that execution, for a new one to take."""
    start = "INSERT INTO durable.limit_starts VALUES (gen_random_uuid(), now(), 1)"
    run(engine, start)
    app.migrate()
    with pytest.raises(sa.exc.IntegrityError, match="newer_release"):
        run(engine, start)
