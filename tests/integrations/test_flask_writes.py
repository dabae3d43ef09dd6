"""A write through `db.session` commits as the manual says, or is refused."""

import threading
from contextlib import suppress

import pytest
import sqlalchemy as sa
from flask import Flask, g
from flask_sqlalchemy import SQLAlchemy
from flask_sqlalchemy.session import Session
from sqlalchemy.orm import Mapped, mapped_column

from durable import Call, Retry
from durable.integrations.flask import FlaskDurable
from durable.testing import drain
from tests.support.projects import for_sqlalchemy


class Routing(Session):
    """Sends `Routed` to another schema, as a multi-tenant app does."""

    def get_bind(self, mapper=None, **kwargs):
        engine = super().get_bind(mapper, **kwargs)
        if mapper is not None and sa.inspect(mapper).class_ is Routed:
            return engine.execution_options(schema_translate_map={None: "tenant"})
        return engine


db = SQLAlchemy(session_options={"class_": Routing})


class Row:
    id: Mapped[int] = mapped_column(primary_key=True)


class Plain(Row, db.Model):
    pass


class Routed(Row, db.Model):
    pass


class Twin(Row, db.Model):
    __bind_key__ = "twin"


class Foreign(Row, db.Model):
    __bind_key__ = "foreign"


@pytest.fixture
def durable(url, tmp_path):
    site = Flask("site")
    site.config["SQLALCHEMY_DATABASE_URI"] = for_sqlalchemy(url)
    binds = {"twin": for_sqlalchemy(url), "foreign": f"sqlite:///{tmp_path}/foreign.db"}
    site.config["SQLALCHEMY_BINDS"] = binds
    db.init_app(site)
    durable = FlaskDurable(site)
    with site.app_context():
        db.create_all()
        run("CREATE SCHEMA tenant CREATE TABLE plain (id serial) CREATE TABLE routed (id serial)")
        db.session.commit()
        yield durable
        db.session.remove()
        durable.close()
        for engine in db.engines.values():
            engine.dispose()


@pytest.fixture
def perform(durable):
    """Runs a handler to its end, and gives the execution."""

    def perform(handler):
        handle = durable.invoke(durable.task(handler, retry=Retry(attempts=3, delay=0)))
        drain(durable, skip_ahead="1h")
        return durable.get_execution(handle)

    return perform


def run(statement):
    return db.session.execute(sa.text(statement))


def count(table):
    return run(f"SELECT count(*) FROM {table}").scalar()


WRITES = [
    lambda: db.session.add(Plain()),
    lambda: run("WITH new AS (INSERT INTO plain DEFAULT VALUES) SELECT 1") and None,
    lambda: (db.session.add(Twin()), db.session.flush()),
    lambda: (db.session.add(Foreign()), db.session.flush()),
]


def rows():
    return sum(model.query.count() for model in (Plain, Twin, Foreign))


def test_what_a_step_or_the_handler_leaves_uncommitted_is_kept(perform):
    @perform
    def forgetful(ctx):
        for n, write in enumerate(WRITES):
            ctx.step(f"write {n}", write)
            ctx.sleep(f"nap {n}", "1s")
        db.session.add(Plain())

    assert (forgetful.status, rows()) == ("completed", 5)


@pytest.mark.parametrize("write", WRITES)
def test_uncommitted_writes_before_a_sleep_are_refused(perform, write):
    @perform
    def sloppy(ctx):
        write()
        ctx.sleep("nap", "1s")

    assert (sloppy.status, rows()) == ("failed", 0)
    assert 'step "nap" while db.session holds uncommitted writes' in sloppy.error


def test_a_step_may_catch_the_error_of_its_own_commit(perform):
    def add():
        db.session.add(Plain(id=1))
        with suppress(sa.exc.IntegrityError):
            db.session.commit()

    @perform
    def idempotent(ctx):
        for key in "abc":
            ctx.step(key, add)

    assert (idempotent.status, rows()) == ("completed", 1)


def test_every_bind_is_undone_with_a_failed_try_and_one_database_has_one_commit(durable, perform):
    def write(session, ctx):
        for model in (Routed, Plain, Twin, Foreign):
            db.session.add(model())
            db.session.commit()
        with durable._latest.app_context():
            db.session.add(Plain())
            db.session.commit()
        assert ctx.attempt == 3

    @perform
    def unlucky(ctx):
        ctx.transaction("write", write, ctx)

    assert unlucky.status == "completed"
    assert [count("tenant.routed"), count("tenant.plain"), count("routed"), rows()] == [1, 0, 0, 4]
    tables = ("tenant.routed", "plain", "twin", "durable.steps")
    assert len({run(f"SELECT xmin::text FROM {table}").scalar() for table in tables}) == 1


@pytest.mark.parametrize(
    "enter",
    [
        sa.text("SET search_path TO tenant"),
        sa.text("set local schema 'tenant'"),
        sa.text("SELECT set_config('search_path', 'tenant', false)"),
        sa.select(sa.func.set_config("search_path", "tenant", True)),
        None,
    ],
)
def test_a_middlewares_settings_last_for_the_run_and_no_longer(durable, perform, enter):
    @durable.middleware
    def enter_tenant(ctx, call_next):
        if enter is None:
            db.session.connection(execution_options={"schema_translate_map": {None: "tenant"}})
        else:
            db.session.execute(enter)
        return call_next()

    @perform
    def workflow(ctx):
        ctx.transaction("first", lambda session: session.add(Plain()))
        ctx.transaction("second", lambda session: session.add(Plain()))
        ctx.step("third", db.session.add, Plain())
        ctx.step("timed", db.session.add, Plain(), timeout="30s")
        ctx.transaction("timed transaction", lambda session: session.add(Plain()), timeout="30s")
        ctx.parallel("branches", [lambda: db.session.add(Plain())] * 2)

    assert (workflow.status, count("tenant.plain"), count("plain")) == ("completed", 7, 0)


def test_branches_and_timed_steps_have_a_context_and_a_session_of_their_own(perform):
    together, seen = threading.Barrier(2, timeout=30), []

    def write(ctx, id, meet):
        seen.append((g._get_current_object(), db.session()))
        db.session.add(Plain(id=10 * id + ctx.attempt))
        db.session.flush()
        if ctx.attempt == 1:
            meet()  # both branches hold uncommitted writes
            assert id == 1

    @perform
    def workflow(ctx):
        seen.append((g._get_current_object(), db.session()))
        ctx.parallel("branches", [Call(write, ctx, id, together.wait) for id in (1, 2)])
        ctx.step("timed", write, ctx, 3, int, timeout="30s")

    assert workflow.status == "completed"
    assert sorted(row.id for row in Plain.query) == [11, 22, 32]  # no failed try left a row
    assert [len(set(map(id, each))) for each in zip(*seen, strict=True)] == [len(seen)] * 2
    assert db.engine.pool.checkedout() == 1  # this test's own


def test_commit_listeners_hear_only_of_the_real_commit_and_cannot_fail_it(perform, engine, caplog):
    seen = []

    def after_commit(session):
        with engine.connect() as outsider:
            seen.append(outsider.scalar(sa.text("SELECT count(*) FROM plain")))
        raise KeyError("the search index is down")

    def write(session, ctx):
        session.add(Plain())
        session.commit()
        assert ctx.attempt == 2

    @perform
    def workflow(ctx):
        sa.event.listen(db.session(), "before_commit", lambda session: session.add(Plain()))
        sa.event.listen(db.session(), "after_commit", after_commit)
        ctx.transaction("write", write, ctx)
        return Plain.query.count()

    assert (workflow.result, seen) == (2, [2])
    assert "the search index is down" in caplog.text
