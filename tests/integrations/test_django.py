"""Most of the Django tests are in django_site, a project that runs in a process of its own."""

import json
import uuid
from contextlib import closing
from textwrap import dedent

import psycopg
import pytest

from durable import Durable
from tests.support.projects import ROOT, libpq_variables, python, run_pytest

SITE = ROOT / "tests/integrations/django_site"
POSTGRES = {"ENGINE": "django.db.backends.postgresql"}


@pytest.fixture
def manage(empty_url):
    def manage(*arguments, **settings):
        variables = libpq_variables(empty_url) | {"SITE_SETTINGS": json.dumps(settings)}
        command = ("-m", "django", *arguments, "--settings=settings")
        return python(*command, cwd=SITE, **variables)

    return manage


@pytest.mark.timeout(600)  # it is a whole suite
def test_the_sites_own_tests_pass_and_its_test_database_is_dropped(empty_url):
    output = run_pytest("--tb=short", cwd=SITE, **libpq_variables(empty_url))

    assert " passed" in output
    with psycopg.connect(empty_url) as conn:
        left = "SELECT FROM pg_database WHERE datname = 'test_' || current_database()"
        assert conn.execute(left).fetchall() == []


@pytest.mark.slow
def test_manage_py_migrates_and_runs_tasks_of_modules_that_it_never_imported(manage, empty_url):
    script = """
        from django.core.management import call_command
        from notes import mail, tasks

        call_command("migrate", run_syncdb=True)
        mail.send.enqueue("ada")
        tasks.add.enqueue(1, 2)
    """
    assert "Applied durable's revisions 0001" in manage("shell", "-c", dedent(script))
    manage("durable", "worker", "--drain")

    with closing(Durable(empty_url, schema="jobs")) as app:
        assert [each.result for each in app.list_executions()] == [[3], "sent to ada"]


@pytest.mark.slow
def test_another_alias_its_options_and_its_role_are_used(manage, empty_url):
    role, name = f"role_{uuid.uuid4().hex}", libpq_variables(empty_url)["PGDATABASE"]
    with psycopg.connect(empty_url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {role}")
        admin.execute(f"GRANT CREATE ON DATABASE {name} TO {role}")
    options = {"assume_role": role, "server_side_binding": True, "isolation_level": 3}
    databases = {
        "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
        "work": POSTGRES | {"NAME": name, "OPTIONS": options, "AUTOCOMMIT": False},
    }
    script = """
        from django.db import transaction
        from durable import Worker
        from pydantic import SecretStr
        from durable.integrations.django import app

        app.migrate()
        handle = app.invoke(app.task(name="t")(lambda ctx: ctx.transaction("s", lambda _: 42)))
        app.emit("login", SecretStr("hunter2"))
        transaction.commit("work")
        Worker(app).drain()
        print(handle.result(timeout=0), [step.key for step in app.get_execution(handle).steps])
    """
    durable = {"database": "work", "SECRET_KEYS": ["A" * 43 + "="]}
    output = manage("shell", "-c", dedent(script), DATABASES=databases, DURABLE=durable)

    assert output.endswith("42 ['s']\n")
    with psycopg.connect(empty_url) as conn:
        owners = "SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = 'durable'"
        assert conn.execute(owners).fetchall() == [(role,)]


@pytest.mark.slow
def test_sixteen_threads_get_their_work_done_with_room_for_a_few_connections(empty_url):
    script = """
        import threading
        from django.db import connection
        from durable import Retry
        from durable.integrations.django import app
        from durable.testing import drain

        all_have_begun = threading.Barrier(16, timeout=60)

        def read(*_):
            connection.cursor().execute("SELECT 1")

        @app.task(retry=Retry(attempts=1))
        def job(ctx, n):
            if ctx.run_number == 1:
                all_have_begun.wait()
            # The branch needs a connection besides those that idle threads have kept.
            (ctx.step if n % 2 else ctx.transaction)("read", read)
            if n == 0:
                ctx.parallel("more", [read, read])

        app.migrate()
        handles = app.invoke_many(job, range(16))
        drain(app, skip_ahead="1h", concurrency=16)
        ended = [app.get_execution(each) for each in handles]
        print({each.status.value for each in ended}, max(each.runs for each in ended) > 1)
    """
    with psycopg.connect(empty_url, autocommit=True) as conn:
        name = conn.info.dbname
        conn.execute(f"CREATE ROLE few_{name} LOGIN CONNECTION LIMIT 12")
        conn.execute(f"GRANT ALL ON DATABASE {name} TO few_{name}")
    variables = libpq_variables(empty_url) | {"PGUSER": f"few_{name}"}
    command = ("-m", "django", "shell", "-c", dedent(script), "--settings=settings")
    assert "{'completed'} True" in python(*command, cwd=SITE, **variables)
