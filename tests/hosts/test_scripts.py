"""durable from a plain script: URLs, Sessions, threads and forks."""

import multiprocessing
import threading
import uuid
from contextlib import closing
from urllib.parse import quote

import pytest
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from durable import ConfigurationError, DatabaseUnavailable, Durable, SchemaError, Worker, services
from durable.db.urls import parse_url
from durable.models import Execution
from tests.support.barriers import PATIENCE, backend_pid
from tests.support.projects import for_sqlalchemy

PASSWORD = "p@ss/w:rd%#? é"


@pytest.mark.parametrize(
    "form",
    [
        "postgres://{user}@/{dbname}?host={host}",
        "postgresql+psycopg://{user}@/{dbname}?host={host}&port={port}",
        "postgresql+psycopg2://{user}@/{dbname}?host={host}",
        "postgresql://{user}:{password}@{escaped_host}:{port}/{dbname}",
        "postgresql://{user}@{escaped_host}%2Fnone:1,{escaped_host}:{port}/{dbname}",
        ' "PostgreSQL://{user}@/{dbname}?host={host}"\n',
        "host={host} user={user} dbname='{dbname}'",
    ],
)
def test_urls_are_taken_as_people_have_them(url, form):
    parts = conninfo_to_dict(url)
    escaped = {"escaped_host": quote(parts["host"], safe=""), "password": quote(PASSWORD, safe="")}
    with closing(Durable(form.format(**parts, **escaped))) as app:
        assert app.list_executions() == []


def test_an_escaped_password_reaches_the_driver_whole_and_no_message(tmp_path):
    url = f"postgres://shop:{quote(PASSWORD, safe='')}@/shop?host={tmp_path}"
    assert parse_url(url).password == PASSWORD
    with pytest.raises(DatabaseUnavailable, match=str(tmp_path)) as raised:
        Durable(url).invoke("task")
    assert "ss/w" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "fix"),
    [
        ("", "write it as postgresql://"),
        ("db.invalid:5432/shop", "write it as postgresql://"),
        ("postgresql://shop:hunter2@db.invalid:port/shop", "write it as postgresql://"),
        ("postgresql://shop:hunter2/shop", "write it as postgresql://"),
        ("postgresql://shop:x@hunter2@db.invalid/shop", "%40"),
        ("mysql://shop:hunter2@db.invalid/shop", "needs PostgreSQL"),
    ],
)
def test_a_bad_url_is_refused_at_once_without_being_repeated(url, fix):
    with pytest.raises(ConfigurationError, match=fix) as raised:
        Durable(url)
    assert "hunter2" not in str(raised.value)


def test_the_environment_is_read_on_first_use(url, monkeypatch):
    monkeypatch.delenv("DURABLE_DATABASE_URL", raising=False)
    with closing(Durable()) as app:
        with pytest.raises(ConfigurationError, match="set DURABLE_DATABASE_URL"):
            app.invoke("task")
        monkeypatch.setenv("DURABLE_DATABASE_URL", url)
        assert app.invoke("task").created


def test_psycopg2_gets_a_message_that_names_the_fix_and_its_transaction_lives(app, url):
    old = sa.create_engine(for_sqlalchemy(url, "psycopg2"), poolclass=sa.NullPool)
    fix = r"psycopg2.*postgresql\+psycopg://"
    with pytest.raises(ConfigurationError, match=fix):
        Durable(old)
    with Session(old) as session:
        for call in (app.invoke, lambda task, session: services.invoke(session, task)):
            with pytest.raises(ConfigurationError, match=fix):
                call("task", session=session)
        assert session.scalar(sa.select(1)) == 1


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    number: Mapped[int] = mapped_column(primary_key=True)
    execution_id: Mapped[uuid.UUID]


@pytest.mark.parametrize("schema", ["durable", "jobs"])
def test_every_service_works_on_a_plain_session_and_commits_nothing(url, engine, schema):
    with closing(Durable(url, schema=schema)) as app:
        app.migrate()
        Base.metadata.create_all(engine)
        with Session(engine.execution_options(**app.execution_options)) as session:
            first = services.invoke(session, "fulfil", 1, queue="orders")
            services.invoke_many(session, "fulfil", [2, 3], queue="orders")
            session.add(Order(number=1, execution_id=first.id))
            assert services.cancel(session, first.id, reason="mistake")
            joined = sa.select(Order.number, Execution.error)
            joined = joined.join(Execution, Execution.id == Order.execution_id)
            assert session.execute(joined).all() == [(1, "mistake")]

            services.retry(session, first.id)
            assert services.get_execution(session, first.id).status == "pending"
            services.emit(session, "paid", dedupe_key="once")
            services.schedule(session, "nightly", "report", cron="0 3 * * *")
            assert services.unschedule(session, "nightly")
            services.pause_queue(session, "orders")
            assert services.queue_stats(session)["orders"].paused
            services.resume_queue(session, "orders")
            assert len(services.list_executions(session)) == 3
            assert services.drop_queue(session, "orders", force=True) == 3
            services.invoke(session, "fulfil", 4)
            assert app.list_executions() == []
            session.commit()
        assert [each.payload for each in app.list_executions()] == [4]


def test_a_service_on_an_unmigrated_database_says_so_and_the_transaction_lives(empty_url):
    with Session(sa.create_engine(parse_url(empty_url), poolclass=sa.NullPool)) as session:
        with pytest.raises(SchemaError, match="durable migrate"):
            services.invoke(session, "task")
        assert session.scalar(sa.select(1)) == 1


def test_threads_that_race_to_the_first_use_share_one_engine(engine, threads):
    asked, together = [], threading.Barrier(8)

    def invoke(n):
        together.wait(PATIENCE)
        app.invoke("task", n)

    with closing(Durable(lambda: asked.append(True) or engine)) as app:
        assert not asked
        list(threads.map(invoke, range(8)))
        assert (len(asked), len(app.list_executions())) == (1, 8)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("source", ["url", "engine"])
@pytest.mark.slow
def test_after_a_fork_each_process_has_its_own_connections(request, source):
    fork = multiprocessing.get_context("fork")
    reports, together = fork.Queue(), fork.Barrier(4)
    app = Durable(request.getfixturevalue(source))

    @app.task
    def note(ctx):
        ctx.transaction("note", lambda session: None)

    def backends():
        with app.database.pool.transaction() as ours, app.database.engine.connect() as hosts:
            return [backend_pid(ours), backend_pid(hosts)]

    def child():
        mine = backends()
        together.wait(PATIENCE)
        app.invoke(note)
        Worker(app).drain()  # which closes this process's connections
        reports.put(mine)

    with closing(app):
        app.invoke(note)
        app.database.notifier.close()  # or its thread may add a connection to the pool
        parents = backends()
        children = [fork.Process(target=child) for _ in range(4)]
        for process in children:
            process.start()
        theirs = [pid for _ in children for pid in reports.get(timeout=PATIENCE)]
        for process in children:
            process.join()

        assert len({*parents, *theirs}) == 10
        assert backends() == parents
        assert len(app.list_executions(status="completed")) == 5
