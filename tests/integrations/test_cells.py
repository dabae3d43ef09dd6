from contextlib import closing
from textwrap import dedent

import pytest
import sqlalchemy as sa
from alembic import command
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from werkzeug.test import Client

from durable import Durable, UsageError
from durable.dashboard import create_dashboard
from durable.integrations.flask import FlaskDurable
from tests.integrations.test_alembic import CREATE_ORDERS, Host
from tests.integrations.test_django import manage  # noqa: F401
from tests.integrations.test_otel import Collector
from tests.support.cells import SCHEMAS, tasks_in, url  # noqa: F401
from tests.support.projects import for_sqlalchemy


def test_flask_lists_its_cells_from_its_own_database(url):  # noqa: F811
    durable, db, site = FlaskDurable(), SQLAlchemy(), Flask("site")
    north = durable.using("north")  # before there is a Flask app
    listing = sa.text("SELECT nspname FROM pg_namespace WHERE nspname LIKE '%th' ORDER BY 1")
    site.config["SQLALCHEMY_DATABASE_URI"] = for_sqlalchemy(url)
    site.config["DURABLE_SCHEMAS"] = lambda: db.session.scalars(listing)
    db.init_app(site)
    durable.init_app(site)
    note = durable.task(lambda ctx: None, name="note")

    @durable.task
    def order(ctx):
        ctx.transaction("note", lambda session: durable.invoke(note, session=db.session).created)
        ctx.parallel("both", [lambda: durable.invoke(note).created])

    with site.app_context():
        with pytest.raises(UsageError, match="several cells"):
            durable.invoke(order, session=db.session)
        handle = north.invoke(order, session=db.session)
        db.session.commit()
    result = site.test_cli_runner().invoke(args=["durable", "worker", "--drain"])
    assert result.exit_code == 0, result.output
    assert handle.result(0) is None
    assert tasks_in(north) == ["note", "note", "order"]
    assert "/cells/south/" in Client(create_dashboard(durable, lambda _: True)).get("/").text
    with site.app_context():
        durable.close()
        db.engine.dispose()


def test_spans_and_metrics_name_the_cell(app, start_worker):
    collector = Collector(app)
    order = app.task(lambda ctx: ctx.step("charge", int), name="order")
    app.using("south").invoke(order, delay="1h")
    app.using("north").invoke(order)
    start_worker(schemas=SCHEMAS).drain()
    for name in ("run order", "step charge"):
        assert collector.spans(name)[0].attributes["durable.schema"] == "north"
    assert collector.values("durable.runs") == {("order", "north", "completed"): 1}
    backlog = collector.values("durable.queue.executions")
    assert {labels for labels, count in backlog.items() if count} == {
        ("south", "default", "delayed")
    }


def test_a_cell_that_cannot_be_counted_leaves_the_others_their_gauges(url):  # noqa: F811
    with closing(Durable(url, schemas=["east", "north"])) as app:
        app.using("north").invoke("order", queue="q")
        assert Collector(app).values("durable.queue.executions")["north", "q", "ready"] == 1


def test_a_hosts_revision_migrates_several_cells(empty_url, tmp_path):
    host = Host(tmp_path, for_sqlalchemy(empty_url))
    host.config.attributes["options"] = {"include_schemas": True}
    cells = f"schemas={SCHEMAS}"
    down = f'durable.downgrade("base", {cells})'
    host.upgrade(CREATE_ORDERS, f'durable.upgrade("head", {cells})', down=down)
    command.check(host.config)
    assert all(sa.inspect(host.engine).has_table("executions", schema) for schema in SCHEMAS)
    command.downgrade(host.config, "base")
    assert not any(sa.inspect(host.engine).has_table("executions", schema) for schema in SCHEMAS)


@pytest.mark.slow
def test_django_migrates_and_serves_the_cells_that_its_own_table_lists(manage, empty_url):  # noqa: F811
    script = """
        from django.contrib.auth.models import User
        from django.core.management import call_command
        from django.db import transaction
        from django.test import Client
        from durable.integrations.django import app
        from notes.models import Note

        call_command("migrate", run_syncdb=True)
        Note.objects.create(text="acme")
        call_command("migrate")
        with transaction.atomic():
            app.using("acme").invoke("unknown")
        client = Client(SERVER_NAME="localhost")
        client.force_login(User.objects.create_superuser("root"))
        page = client.get("/admin/durable/").content.decode()
        print("/admin/durable/cells/acme/" in page)
        print(b"unknown" in client.get("/admin/durable/cells/acme/executions").content)
    """
    given = {"DURABLE": {"SCHEMAS": "notes.models.tenants"}, "ALLOWED_HOSTS": ["localhost"]}
    output = manage("shell", "-c", dedent(script), **given)
    assert 'to schema "acme"' in output
    assert output.endswith("True\nTrue\n")
    manage("durable", "worker", "--drain", **given)
    assert 'Cell "acme"' in manage("durable", "list", **given)
    with closing(Durable(empty_url, schema="acme")) as app:
        assert "default" in app.queue_stats()  # which the worker has declared
