"""Filling and indexing large tables, in every way that a migration is run or interrupted."""

import subprocess
import sys
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from durable import Durable, SchemaError
from durable.db import fills, indexes, migrations
from durable.models.settings import REVISION
from tests.cli.conftest import Cli
from tests.integrations.test_alembic import Host
from tests.support.barriers import PATIENCE, backend_pid, blocked_by, eventually
from tests.support.projects import ROOT, for_sqlalchemy, libpq_variables, python
from tests.upgrade.large import (
    assert_is_migrated,
    holding_up_builds,
    store_starts,
    without_an_index,
)

pytestmark = pytest.mark.slow

SMALL_BATCHES = "from durable.db import fills; fills.BATCH = 10"


class Interrupted(BaseException):
    pass


@pytest.fixture
def url(empty_url):
    return empty_url


@pytest.fixture(autouse=True)
def large(engine, monkeypatch):
    monkeypatch.setattr(fills, "BATCH", 10)
    monkeypatch.setattr(indexes, "REPORT_EVERY", 0.02)
    with engine.begin() as conn:
        migrations.upgrade(conn, "0007")
        store_starts(conn)


def interrupt(app, at):
    def stop(line):
        if line.startswith(at):
            raise Interrupted

    with pytest.raises(Interrupted):
        app.migrate(progress=stop)


@pytest.fixture
def alembic(url, monkeypatch, pytestconfig):
    monkeypatch.setenv("DURABLE_DATABASE_URL", url)
    return Config(pytestconfig.rootpath / "alembic.ini")


def test_durable_migrate_shows_its_progress(url, engine):
    shown = Cli(url)("migrate")
    assert shown.stdout.startswith("Applied 0008, 0009, 0010")
    for line in ("through starts: 10 of 25 rows", "limit_starts: 10 of 30", "index starts_claimed"):
        assert line in shown.stderr
    assert_is_migrated(engine)
    assert Cli(url)("migrate").stderr == ""


def test_nothing_is_locked_between_batches_and_new_processes_wait_for_the_last(
    url, app, engine, monkeypatch
):
    monkeypatch.setattr("durable.sql.fitness.REVISION", "0010")  # a release that needs no more
    refused = []

    def look(line):
        if line.startswith("Going"):
            with engine.begin() as conn:
                conn.exec_driver_sql("LOCK durable.executions, durable.starts NOWAIT")
                assert conn.exec_driver_sql("SELECT durable.invoke('mail')").scalar()
            with closing(Durable(url)) as new, pytest.raises(SchemaError, match="not finished"):
                new.invoke("mail")
            refused.append(line)

    app.migrate(progress=look)
    assert len(refused) >= 2


@pytest.mark.parametrize(
    "at", ["Going through starts", "Going through limit_starts", "Building the index starts_cl"]
)
@pytest.mark.parametrize("way", ["alone", "in a host's transaction", "alembic", "down and up"])
def test_an_interrupted_migration_is_finished_by_the_next(app, engine, alembic, at, way):
    interrupt(app, at)
    if way == "down and up":
        with engine.begin() as conn:
            migrations.downgrade(conn, "0009")
            assert fills.stored_place(conn, "durable") is None
    if way == "alembic":
        command.upgrade(alembic, "head")
    elif way == "alone":
        assert ("0010" in app.migrate()) == at.startswith("Going")
    else:
        with engine.begin() as conn:
            app.migrate(session=conn)
    assert_is_migrated(engine)
    assert app.get_execution(app.invoke("mail")).status == "pending"


def test_a_migration_that_is_interrupted_after_every_batch_fills_each_row_once(app, engine):
    for _ in range(2 + 3 + 1):  # the whole batches of starts, limit_starts and limits
        interrupt(app, "Going")
    assert app.migrate()[0] == "0010"
    assert_is_migrated(engine)


def test_alembics_own_command_fills_and_indexes(engine, alembic):
    command.upgrade(alembic, "head")
    assert_is_migrated(engine)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_hosts_revision_does_it_all_or_nothing(tmp_path, url, engine, driver):
    host = Host(tmp_path, for_sqlalchemy(url, driver))
    host.add("first", 'durable.upgrade("head")')
    host.add("broken", "1 / 0")
    with pytest.raises(ZeroDivisionError):
        command.upgrade(host.config, "head")
    assert host.scalar("SELECT version_num FROM durable.durable_version") == "0007"
    command.upgrade(host.config, "first")
    assert_is_migrated(engine)


def test_manage_py_commits_each_batch_and_shows_its_progress(url, engine):
    migrate = "from django.core.management import call_command as c; c('migrate', run_syncdb=True)"
    script = f"{SMALL_BATCHES}; {migrate}"
    variables = libpq_variables(url) | {"SITE_SETTINGS": '{"DURABLE": {}}'}
    shell = ("-m", "django", "shell", "--settings=settings", "-c", script)
    shown = python(*shell, cwd=ROOT / "tests/integrations/django_site", **variables)
    assert "through limit_starts: 10 of 30 rows\n" in shown
    assert "Building the index" in shown
    assert_is_migrated(engine)


def test_several_processes_share_the_work_of_several_cells(url, engine, threads):
    with engine.begin() as conn:
        migrations.upgrade(conn, "0007", schema="Cell-2")
        store_starts(conn, "Cell-2")

    def migrate(schemas):
        with closing(Durable(url, schemas=schemas)) as app:
            return app.migrate()

    assert any(REVISION in it for it in list(threads.map(migrate, [["durable", "Cell-2"]] * 3)))
    for schema in ("durable", "Cell-2"):
        assert_is_migrated(engine, schema)


def test_a_batch_gives_way_to_a_row_that_is_held_and_tries_again(app, engine, threads):
    interrupt(app, "Going through starts")
    with engine.begin() as rival:
        rival.exec_driver_sql("""
            UPDATE durable.starts SET count = 1 WHERE started_at = (
                SELECT started_at FROM durable.starts ORDER BY task, started_at OFFSET 15 LIMIT 1)
        """)
        pid, migrating = backend_pid(rival), threads.submit(app.migrate)
        eventually(lambda: blocked_by(engine, pid))
        rival.exec_driver_sql("UPDATE durable.starts SET count = 1")  # also the rows that it holds
    migrating.result()
    assert_is_migrated(engine)


def test_an_index_is_built_while_its_table_is_written_and_says_whom_it_waits_for(
    app, engine, threads
):
    without_an_index(app, engine)
    lines = []
    with holding_up_builds(engine) as pid:
        migrating = threads.submit(app.migrate, progress=lines.append)
        eventually(lambda: any(f"server process {pid} " in line for line in lines))
        with engine.begin() as conn:
            conn.exec_driver_sql("SET LOCAL lock_timeout = '1ms'")
            conn.exec_driver_sql("UPDATE durable.starts SET count = 1")
    migrating.result()
    assert_is_migrated(engine)


@pytest.mark.parametrize("way", ["alone", "in a host's transaction"])
def test_an_invalid_index_that_was_left_behind_is_built_again(app, engine, threads, way):
    without_an_index(app, engine)
    with holding_up_builds(engine) as pid:
        migrating = threads.submit(app.migrate)
        [builder] = eventually(lambda: blocked_by(engine, pid))
        with engine.begin() as conn:
            conn.execute(sa.select(sa.func.pg_terminate_backend(builder, PATIENCE * 1000)))
        assert isinstance(migrating.exception(), sa.exc.OperationalError)
    with engine.begin() as conn:
        assert conn.exec_driver_sql("SELECT count(*) FROM pg_index WHERE NOT indisvalid").scalar()
    with engine.begin() as conn:
        app.migrate(session=None if way == "alone" else conn)
    assert_is_migrated(engine)


@pytest.mark.parametrize("way", ["alone", "in a host's transaction"])
def test_a_replaced_index_stays_until_the_new_one_is_valid_and_then_goes(app, engine, way):
    def both():
        with engine.begin() as conn:
            names = "ARRAY['durable.executions_running', 'durable.executions_claimed']"
            query = f"SELECT CAST(to_regclass(name) AS oid) FROM unnest({names}) name"
            return conn.exec_driver_sql(query).scalars().all()

    with engine.begin() as conn:
        conn.exec_driver_sql("SELECT durable.invoke('order') FROM generate_series(1, 20)")
    interrupt(app, "Building the index executions_claimed")
    assert list(map(bool, both())) == [True, False]
    with engine.begin() as conn:  # as if it had been interrupted just before the drop
        definition = migrations._declared("0016", "indexes")["executions_claimed"]
        conn.exec_driver_sql(f"CREATE INDEX executions_claimed ON durable.{definition}")
    _, new = both()

    with engine.begin() as conn:
        app.migrate(session=None if way == "alone" else conn)
    assert both() == [None, new]


def test_a_build_is_tried_again_after_a_lock_timeout(url, app, engine, threads):
    without_an_index(app, engine)
    with closing(Durable(f"{url}&options=-c%20lock_timeout%3D200")) as impatient:
        with holding_up_builds(engine) as pid:
            migrating = threads.submit(impatient.migrate)
            eventually(lambda: blocked_by(engine, pid))
            eventually(lambda: not blocked_by(engine, pid))
        migrating.result()
    assert_is_migrated(engine)


def test_the_build_of_a_killed_client_is_waited_for(url, app, engine, threads):
    without_an_index(app, engine)
    script = f"{SMALL_BATCHES}; from durable.cli import main; main()"
    lines = []
    with holding_up_builds(engine) as pid:
        client = subprocess.Popen([sys.executable, "-c", script, "migrate", "--database-url", url])
        try:
            [orphan] = eventually(lambda: blocked_by(engine, pid))
        finally:
            client.kill()
            client.wait()
        migrating = threads.submit(app.migrate, progress=lines.append)
        eventually(lambda: len(lines) > 10)
        assert not blocked_by(engine, orphan)
    migrating.result()
    assert_is_migrated(engine)
