"""Every step of a run sees the rows that its settings allow, and no other run gets them."""

import pytest
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from durable import Call, Durable, Retry, Worker
from durable.integrations.flask import FlaskDurable
from tests.support.projects import for_sqlalchemy
from tests.support.tenants import COMPUTED, ENTRANCES, SESSION, row_security

db = SQLAlchemy()
LEFTOVERS = [*ENTRANCES, *COMPUTED, "SET ROLE pg_monitor", "CREATE TEMP TABLE cart ()"]


@pytest.fixture
def durable(url):
    """With one connection, which every run therefore gets."""
    site = Flask("site")
    site.config["SQLALCHEMY_DATABASE_URI"] = for_sqlalchemy(url)
    site.config["SQLALCHEMY_ENGINE_OPTIONS"] = {"pool_size": 1}
    db.init_app(site)
    durable = FlaskDurable(site)
    with site.app_context():
        send("CREATE TABLE rows AS VALUES ('acme'), ('bolt')")
        send(row_security("rows", "column1", "durable")[0])
        db.session.commit()
        yield durable
        durable.close()
        db.engine.dispose()


def send(statement, session=db.session):
    result = session.connection().exec_driver_sql(statement)
    return result.scalar() if result.returns_rows else None


def rows(session=db.session):
    return send("SELECT string_agg(column1, ' ') FROM rows", session)


def in_turn(app, *handlers):
    """Runs them one after another, and gives their executions."""
    task = app.task(lambda ctx, n: handlers[n](ctx), name="nth", retry=Retry(attempts=1))
    handles = [app.invoke(task, n) for n in range(len(handlers))]
    Worker(app, concurrency=1).drain()
    return [app.get_execution(each) for each in handles]


def test_every_kind_of_step_sees_the_rows_of_a_plain_step(durable):
    def workflow(enter):
        def handler(ctx):
            send("SET ROLE pg_monitor")
            enter() if callable(enter) else send(enter)
            return [
                ctx.step("plain", rows),
                ctx.step("timed", rows, timeout="30s"),
                *ctx.parallel("branches", [rows, Call(rows, timeout="30s")]),
                ctx.transaction("transaction", rows),
                ctx.step("commit", db.session.commit) or ctx.step("afterwards", rows),
            ]

        return handler

    entrances = [
        *ENTRANCES,
        lambda: db.session.execute(sa.select(sa.func.set_config("app.tenant", "acme", True))),
        lambda: db.session.connection().connection.execute("SET LOCAL app.tenant = 'acme'"),
    ]
    results = [each.result for each in in_turn(durable, *map(workflow, entrances))]
    assert results == [["acme"] * 6] * len(entrances)


@pytest.mark.parametrize(
    ("enter", "named"),
    [
        ("CREATE TEMP VIEW rows AS TABLE public.rows LIMIT 1", "the temporary view rows"),
        *((each, "whose name is computed") for each in COMPUTED),
    ],
)
def test_what_a_step_cannot_be_given_is_refused(durable, enter, named):
    def handler(ctx):
        send(enter)
        db.session.commit()
        return ctx.step("timed", rows, timeout="30s")

    [refused] = in_turn(durable, handler)
    assert (refused.error_type, named in refused.error) == ("durable.errors.UsageError", True)


def test_a_steps_own_setting_outlasts_its_commits_and_ends_with_it(durable):
    def tenant():
        return send("SELECT coalesce(current_setting('app.tenant', true), '')")

    def across_a_commit():
        send("SET app.tenant = 'bolt'")
        db.session.commit()
        return tenant()

    def and_back():
        across_a_commit()
        send("RESET app.tenant")
        db.session.commit()
        return tenant()

    def handler(ctx):
        send("SET LOCAL app.tenant = 'acme'")
        return [
            ctx.step("commits", across_a_commit),
            ctx.step("second", tenant),
            ctx.step("only reads", send, "SELECT enter_tenant('bolt')"),
            ctx.step("fourth", tenant),
            ctx.step("resets", and_back),
        ]

    assert in_turn(durable, handler)[0].result == ["bolt", "acme", "bolt", "acme", ""]


@pytest.mark.slow
def test_nothing_that_a_run_leaves_in_its_session_reaches_the_next(durable):
    def leave(statement):
        def commit():
            send(statement)
            db.session.commit()

        return [
            lambda ctx: commit(),
            lambda ctx: ctx.step("leave", commit, timeout="30s"),
            lambda ctx: ctx.transaction("leave", lambda _: send(statement)),
        ]

    def look(ctx):
        return send(SESSION)

    leavers = [each for statement in LEFTOVERS for each in leave(statement)]
    first, *rest = in_turn(durable, look, *(it for each in leavers for it in (each, look)))
    assert [each.result for each in rest[1::2]] == [first.result] * len(leavers)


def test_nor_does_what_a_transactional_step_leaves_on_a_plain_engine(durable):
    def sending(statement):
        return lambda ctx: ctx.transaction("send", lambda session: send(statement, session))

    plain = Durable(db.engine)
    statements = [it for each in LEFTOVERS for it in (each, SESSION)]
    first, *rest = in_turn(plain, *map(sending, [SESSION, *statements]))
    plain.close()
    assert [each.result for each in rest[1::2]] == [first.result] * len(LEFTOVERS)


def test_a_connection_keeps_its_place_in_the_pool_if_the_settings_were_local(durable):
    def handler(ctx):
        send("SET LOCAL app.tenant = 'acme'; SET LOCAL search_path = acme")
        return ctx.transaction("backend", lambda _: send("SELECT pg_backend_pid()"))

    backend = send("SELECT pg_backend_pid()")
    db.session.rollback()
    assert [each.result for each in in_turn(durable, handler, handler)] == [backend] * 2


def test_a_call_in_the_body_leaves_no_setting_for_later_transactions(durable):
    @durable.task
    def workflow(ctx):
        durable.invoke("mail", session=db.session)
        db.session.commit()
        send("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        return db.session.scalar(sa.text("SHOW transaction_isolation"))

    handle = durable.invoke(workflow)
    Worker(durable).drain()

    assert handle.result(0) == "serializable"
