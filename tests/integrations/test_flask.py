import io
from contextlib import contextmanager, suppress

import pytest
import sqlalchemy as sa
from flask import Flask, current_app, g
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import Mapped, mapped_column

from durable import ConfigurationError, ExecutionFailed, PermanentError, Retry, Worker
from durable.integrations.flask import FlaskDurable
from durable.testing import drain
from tests.support.barriers import PATIENCE
from tests.support.projects import for_sqlalchemy

db = SQLAlchemy()
ONCE = Retry(attempts=1)


class Note(db.Model):
    text: Mapped[str] = mapped_column(primary_key=True)
    seen: Mapped[bool] = mapped_column(default=False)


@contextmanager
def flask_app(durable, url, name="site", **engine_options):
    app = Flask(name)
    app.config["SQLALCHEMY_DATABASE_URI"] = for_sqlalchemy(url)
    app.config["SQLALCHEMY_ENGINE_OPTIONS"] = engine_options
    durable.init_app(app)  # first, to show that the order is free
    db.init_app(app)
    with app.app_context():
        db.create_all()
    yield app
    with app.app_context():
        durable.close()
        db.engine.dispose()


@pytest.fixture
def durable():
    return FlaskDurable()


@pytest.fixture
def site(durable, url):
    with flask_app(durable, url) as app:
        yield app


def notes(site):
    with site.app_context():
        return {note.text: note.seen for note in Note.query}


def test_an_invoke_commits_or_rolls_back_with_the_request(durable, site):
    @site.post("/<text>")
    def add(text):
        db.session.add(Note(text=text))
        durable.invoke("publish", text, session=db.session)
        if text == "bad":
            return "", 400
        db.session.commit()
        return ""

    assert [site.test_client().post(path).status_code for path in ("/bad", "/good")] == [400, 200]
    assert [each.payload for each in durable.list_executions()] == ["good"]
    assert notes(site) == {"good": False}


def test_a_task_invokes_on_the_current_apps_database(durable, site, empty_url):
    greet = durable.task(lambda name, end="!": f"{current_app.name} {name}{end}", name="greet")
    with flask_app(durable, empty_url, "other") as other:
        durable.migrate()
        for app in (site, other):
            with app.app_context():
                handle = greet.invoke("ada", end="?")
                drain(durable)
                assert handle.result(timeout=0) == f"{app.name} ada?"
                assert len(durable.list_executions()) == 1


def test_each_run_has_an_app_context_of_its_own_which_middleware_sees(durable, site):
    teardowns = []
    site.teardown_appcontext(teardowns.append)

    @durable.middleware
    def count(ctx, call_next):
        g.runs = g.get("runs", 0) + 1
        return call_next()

    @durable.task(retry=ONCE)
    def nap(ctx, fail):
        ctx.sleep("nap", "1h")
        if fail:
            raise KeyError("boom")
        return current_app.name, g.runs

    good, _ = durable.invoke_many(nap, [False, True])
    drain(durable, skip_ahead=True, concurrency=1)

    assert good.result(timeout=0) == ("site", 1)
    assert [type(error) for error in teardowns if error] == [KeyError]  # and no suspension


def test_db_session_is_the_session_of_a_transactional_step(durable, site):
    def write(session, loaded, fail):
        assert session is db.session()
        loaded.seen = True
        db.session.add(Note(text=f"from {loaded.text}"))
        db.session.commit()
        durable.invoke("follow-up", loaded.text, session=db.session)
        if fail:
            raise RuntimeError("after a habitual commit")
        return Note.query.filter_by(text=f"from {loaded.text}").count()

    @durable.task(retry=ONCE)
    def mark(ctx, text):
        count = ctx.transaction("write", write, db.session.get(Note, text), text == "bad")
        db.session.add(Note(text="afterwards"))
        db.session.commit()  # a real commit again
        return count

    with site.app_context():
        db.session.add_all([Note(text="good"), Note(text="bad")])
        db.session.commit()
    good, bad = durable.invoke_many(mark, ["good", "bad"])
    drain(durable)

    assert good.result(timeout=0) == 1
    with pytest.raises(ExecutionFailed, match="habitual"):
        bad.result(timeout=0)
    assert notes(site) == {"good": True, "from good": False, "afterwards": False, "bad": False}
    assert [each.payload for each in durable.list_executions(task="follow-up")] == ["good"]


def test_a_handler_that_has_read_needs_no_second_connection_for_a_transaction(durable, url):
    @durable.task
    def add(ctx):
        count = Note.query.count()
        ctx.transaction("add", lambda session: session.add(Note(text=f"after {count}")))

    with flask_app(durable, url, pool_size=1, max_overflow=0, pool_timeout=1) as site:
        durable.invoke(add)
        drain(durable)
        assert notes(site) == {"after 0": False}


def test_writes_left_uncommitted_before_a_transaction_are_not_dropped_in_silence(durable, site):
    @durable.task
    def sloppy(ctx):
        db.session.add(Note(text="stray"))
        ctx.transaction("next", lambda session: None)

    handle = durable.invoke(sloppy)
    drain(durable)

    with pytest.raises(ExecutionFailed, match="uncommitted writes"):
        handle.result(timeout=0)


def test_a_later_commit_does_not_take_a_failed_steps_writes_along(durable, site):
    def write(text):
        db.session.add(Note(text=text))
        db.session.flush()
        if text == "half":
            raise PermanentError("midway")
        db.session.commit()

    @durable.task
    def recover(ctx):
        with suppress(PermanentError):
            ctx.step("first", write, "half")
        ctx.step("second", write, "whole")

    durable.invoke(recover)
    drain(durable)
    assert notes(site) == {"whole": False}


def test_a_connection_lost_in_a_transactional_step_spends_no_attempt(durable, site):
    tries = []

    def write(session):
        session.add(Note(text="once"))
        tries.append(True)
        if len(tries) == 1:
            session.execute(sa.text("SELECT pg_terminate_backend(pg_backend_pid())"))

    unlucky = durable.task(name="unlucky", retry=ONCE)(lambda ctx: ctx.transaction("write", write))
    handle = durable.invoke(unlucky)
    drain(durable)
    drain(durable)

    handle.result(timeout=0)
    assert (len(tries), notes(site)) == (2, {"once": False})


def test_its_first_use_may_be_in_a_teardown_function(durable, site):
    site.teardown_appcontext(lambda error: durable.invoke("audit"))
    with site.app_context():
        pass
    site.teardown_appcontext_funcs.pop()
    assert len(durable.list_executions()) == 1


def test_it_can_be_used_from_a_flask_app_that_is_not_its_own(durable, site):
    handle = durable.invoke("task")
    stranger = Flask("stranger")
    FlaskDurable(stranger)
    for other in (Flask("dashboard"), stranger):
        with other.app_context():
            assert durable.get_execution(handle).task == "task"


def test_two_apps_of_one_factory_keep_to_their_own_databases(durable, url, empty_url):
    @durable.task
    def sign(ctx):
        ctx.transaction("sign", lambda session: session.add(Note(text=current_app.name)))

    with flask_app(durable, url, "first") as first, flask_app(durable, empty_url, "last") as last:
        durable.migrate()
        with first.app_context():
            handle = durable.invoke(sign)
            with Worker(durable):
                handle.result(timeout=f"{PATIENCE}s")

        assert (notes(first), notes(last)) == ({"first": False}, {})
        assert durable.list_executions() == []


def test_the_commands_use_the_apps_database_and_tasks(durable, empty_url):
    @durable.task
    def name(ctx):
        return current_app.name

    with flask_app(durable, empty_url) as site:
        flask = site.test_cli_runner().invoke
        assert "worker" in flask(args=["durable", "--help"]).output
        assert "durable" in flask(args=["--help"]).output
        unmigrated = flask(args=["durable", "worker", "--drain"])
        assert (unmigrated.exit_code, "migrate" in unmigrated.output) == (4, True)

        assert flask(args=["durable", "migrate"]).exit_code == 0
        handle = durable.invoke(name)
        assert flask(args=["durable", "worker", "--drain"]).exit_code == 0
        assert handle.result(timeout=0) == "site"


def test_an_app_without_flask_sqlalchemy_names_its_database_in_its_config(url):
    site = Flask("plain")
    site.config["DURABLE_DATABASE_URL"] = url
    durable = FlaskDurable(site)

    @durable.task
    def ask(ctx):
        return ctx.transaction("ask", lambda session: session.scalar(sa.select(sa.literal(7))))

    handle = durable.invoke(ask)
    drain(durable)
    assert handle.result(timeout=0) == 7
    durable.close()


def test_mistakes_in_setting_up_name_their_fix(durable, url):
    with pytest.raises(ConfigurationError, match="init_app"):
        durable.invoke("task")

    site = Flask("old")
    site.config["SQLALCHEMY_DATABASE_URI"] = for_sqlalchemy(url, "psycopg2")
    db.init_app(site)
    durable.init_app(site)
    with pytest.raises(ConfigurationError, match=r"psycopg2.*postgresql\+psycopg://"):
        durable.invoke("task")
    with pytest.raises(ConfigurationError, match="once"):
        durable.init_app(site)
    with pytest.raises(ConfigurationError, match="app factory"):
        durable.database = durable.database


def test_a_branch_has_the_handlers_g_but_not_its_connections(durable, site):
    torn_down = []
    site.teardown_appcontext(lambda error: torn_down.append(g.pop("tenant", None)))

    @durable.task
    def report(ctx):
        def look():
            return [g.get("tenant"), "file" in g]

        g.tenant, g.file = "acme", io.StringIO()
        return [ctx.step("timed", look, timeout="1m"), *ctx.parallel("all", [look])]

    handle = durable.invoke(report)
    torn_down.clear()
    drain(durable)
    assert handle.result(0) == [["acme", False]] * 2
    assert torn_down.count("acme") == 1
