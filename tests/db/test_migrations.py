"""Alembic owns the schema: it matches the models, and carries stored rows both ways."""

import os
import subprocess
import sys
from contextlib import closing
from uuid import uuid4

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from durable import Durable, SchemaError, Worker
from durable.db import migrations
from durable.models import Base, Execution, Step
from durable.models.settings import REVISION


@pytest.fixture
def url(empty_url):
    return empty_url


@pytest.fixture
def alembic(url, monkeypatch, pytestconfig):
    monkeypatch.setenv("DURABLE_DATABASE_URL", url)
    return Config(pytestconfig.rootpath / "alembic.ini")


def test_the_code_needs_the_newest_revision():
    assert migrations.scripts().get_heads() == [REVISION]


# Alembic's own comparison misses checks and index predicates, so ask the catalogue.
CATALOGUE = sa.text("""
    SELECT table_name || '.' || column_name,
        concat_ws(' ', udt_name, collation_name, is_nullable, column_default)
    FROM information_schema.columns WHERE table_schema = 'durable'
    UNION ALL SELECT indexname, indexdef FROM pg_indexes WHERE schemaname = 'durable'
    UNION ALL SELECT 'constraint ' || conname, pg_get_constraintdef(oid) FROM pg_constraint
    WHERE connamespace = 'durable'::regnamespace AND contype <> 'n'
    UNION ALL SELECT sequencename, data_type::text FROM pg_sequences WHERE schemaname = 'durable'
""")


def test_the_models_equal_the_migrated_schema(alembic, engine):
    command.upgrade(alembic, "head")
    command.check(alembic)
    with engine.begin() as conn:
        migrated = {
            name: it for name, it in conn.execute(CATALOGUE) if "durable_version" not in name
        }
        conn.execute(sa.schema.DropSchema("durable", cascade=True))
        conn.execute(sa.schema.CreateSchema("durable"))
        Base.metadata.create_all(conn)
        declared = {row[0]: row[1] for row in conn.execute(CATALOGUE)}

    assert migrated == declared
    assert len(declared) > 150


BARE_RESULTS = {"none": "null", "lookalike": '{"status": "timed_out"}', "number": "7"}


def store_at_the_first_revision(engine):
    execution = {"id": uuid4()}
    with engine.begin() as conn:
        conn.execute(
            sa.text("""
                INSERT INTO durable.executions
                    (id, task, queue, payload, created_at, events_since, run_at, ready, runs)
                VALUES (:id, 'workflow', 'default', 'null', now(), now(), now(), true, 1)
            """),
            execution,
        )
        conn.execute(
            sa.text("""
                INSERT INTO durable.steps
                    (execution_id, key, position, kind, result, started_at, ended_at)
                VALUES (:id, :key, 0, 'step', CAST(:result AS json), now(), now())
            """),
            [execution | {"key": key, "result": result} for key, result in BARE_RESULTS.items()],
        )
    return execution["id"]


@pytest.mark.slow
def test_bare_results_go_up_down_and_up_and_replay_as_themselves(alembic, engine, app, drain):
    command.upgrade(alembic, "0001")
    execution_id = store_at_the_first_revision(engine)
    command.upgrade(alembic, "head")
    command.downgrade(alembic, "0001")
    command.upgrade(alembic, "head")

    app.task(lambda ctx: [ctx.step(key, lambda: "rerun") for key in BARE_RESULTS], name="workflow")
    drain()

    execution = app.get_execution(execution_id)
    assert execution.result == [None, {"status": "timed_out"}, 7]
    assert {step.status for step in execution.steps} == {"completed"}


def test_a_downgrade_refuses_to_leave_arguments_to_be_taken_for_a_payload(alembic, app, drain):
    app.migrate()
    child = app.task(lambda ctx, n: ctx.sleep("nap", "1h"), name="child")
    fan_out = app.task(lambda ctx: ctx.map("m", [child.bind(1)] * 2, concurrency=1), name="parent")
    parent = app.invoke(fan_out)
    app.schedule("daily", child.bind(1), cron="0 0 1 1 *")
    drain()

    with pytest.raises(CommandError, match="3 open executions or schedules have arguments"):
        command.downgrade(alembic, "0012")
    app.cancel(parent)
    app.unschedule("daily")
    command.downgrade(alembic, "0012")


@pytest.mark.slow
def test_a_downgrade_refuses_to_drop_what_an_open_execution_needs(alembic, engine, app, drain):
    app.migrate()
    waiter = app.invoke(app.task(lambda ctx: ctx.wait_for_event("a", "paid"), name="waiter"))
    drain()

    with pytest.raises(CommandError, match="1 open executions hold a wait"):
        command.downgrade(alembic, "0001")
    assert app.get_execution(waiter).steps[0].status == "waiting"

    app.cancel(waiter)
    command.downgrade(alembic, "base")
    assert sa.inspect(engine).get_table_names("durable") == ["durable_version"]
    assert app.migrate()[0] == "0001"


EIGHT_AT_ONCE = """
import multiprocessing
import durable.db.migrations
from durable import Durable

def migrate():
    everyone_is_ready.wait()
    applied.put(Durable().migrate())

forking = multiprocessing.get_context("fork")
everyone_is_ready, applied = forking.Barrier(8), forking.Queue()
for _ in range(8):
    forking.Process(target=migrate).start()
print(sorted(applied.get(timeout=60)[:2] for _ in range(8)))
"""


@pytest.mark.slow
def test_eight_processes_migrate_an_empty_database_at_once(url):
    env = os.environ | {"DURABLE_DATABASE_URL": url}
    applied = subprocess.check_output([sys.executable, "-c", EIGHT_AT_ONCE], env=env, text=True)

    assert applied.strip() == str([[]] * 7 + [["0001", "0002"]])


@pytest.mark.parametrize("revision", [None, "0001"])
def test_an_older_schema_is_refused_and_left_alone(alembic, engine, app, revision):
    if revision:
        command.upgrade(alembic, revision)
    task = app.task(lambda ctx: None, name="noop")

    for use in (lambda: app.invoke(task), Worker(app).start):
        with pytest.raises(SchemaError, match="run `durable migrate`"):
            use()
    with engine.begin() as conn:
        with pytest.raises(SchemaError, match="run `durable migrate`"):
            app.invoke(task, session=conn)
        assert sa.inspect(conn).has_schema("durable") == bool(revision)


def test_a_newer_schema_works_unless_it_says_otherwise(url, engine, app, drain):
    with closing(Durable(url)) as newer:
        newer.migrate()
    with engine.begin() as conn:
        conn.execute(sa.text("ALTER TABLE durable.executions ADD COLUMN colour text"))
        conn.execute(sa.text("UPDATE durable.durable_version SET version_num = '9999'"))

    handle = app.invoke(app.task(lambda ctx: ctx.step("a", int, 7), name="workflow"))
    drain()
    assert (handle.result(0), app.migrate()) == (7, [])

    with engine.begin() as conn:
        conn.execute(sa.text("UPDATE durable.durable_version SET oldest_caller = '9999'"))
    with closing(Durable(url)) as restarted, pytest.raises(SchemaError, match="deploy the release"):
        restarted.invoke("workflow")


@pytest.mark.parametrize(
    ("model", "values", "constraint"),
    [
        (Execution, {"status": "running"}, "claimed_while_running"),
        (Execution, {"status": "completed"}, "stamped_once_ended"),
        (Execution, {"status": "asleep"}, "status_is_known"),
        (Execution, {"ready": True}, "ready_only_if_due"),
        (Execution, {"stop_status": "cancelled"}, "flagged_only_while_running"),
        (Execution, {"result": 7}, "result_only_if_completed"),
        (Step, {"status": "waiting"}, "step_stamped_once_decided"),
    ],
)
def test_the_schema_refuses_impossible_states(app, engine, drain, model, values, constraint):
    app.migrate()
    app.invoke(app.task(lambda ctx: ctx.sleep("nap", "1h"), name="sleeper"))
    drain()

    with engine.connect() as conn, pytest.raises(sa.exc.IntegrityError, match=constraint):
        conn.execute(sa.update(model).values(values))
