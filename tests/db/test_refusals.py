"""A schema, a role or a session that durable cannot use is refused with the fix named."""

import re
from contextlib import closing
from uuid import uuid4

import pytest
import sqlalchemy as sa

from durable import ConfigurationError, DatabaseUnavailable, Durable, SchemaError, Worker, services
from durable.models.settings import REVISION
from tests.db.workload import assert_works


@pytest.fixture
def role(sql):
    sql(f"CREATE ROLE {(name := f'role_{uuid4().hex}')} LOGIN")
    return name


@pytest.fixture
def its_engine(role, new_engine):
    return new_engine(connect_args={"user": role})


@pytest.mark.parametrize("theirs", ["TABLE shop.events (id int)", "TYPE shop.steps AS ENUM ()"])
def test_a_name_that_is_taken_stops_only_that_cells_migration(url, sql, theirs):
    sql(f"CREATE SCHEMA shop; CREATE {theirs}")
    with closing(Durable(url, schemas=["shop", "north"])) as app:
        with pytest.raises(SchemaError, match=r'already exists in schema "shop".* of its own'):
            app.migrate()
        assert sql("SELECT to_regclass('shop.durable_version')") is None
        assert app.using("north").invoke("job").created


def test_a_role_without_grants_is_told_those_that_work(role, its_engine, new_app, sql):
    app = new_app(its_engine)
    app.task(lambda ctx: None, name="job")
    with its_engine.begin() as conn:
        for use in (app.list_executions, Worker(app).start, lambda: services.invoke(conn, "job")):
            with pytest.raises(SchemaError, match=f"role {role} may not read") as refusal:
                use()
        assert conn.scalar(sa.select(1)) == 1
    with pytest.raises(SchemaError, match="migrate as the role that owns"):
        app.migrate()

    sql(re.search("GRANT .*", str(refusal.value))[0])
    assert app.migrate() == []
    assert_works(app, its_engine)


def test_a_role_that_may_only_read_is_told_so_at_a_write(role, its_engine, new_app, sql):
    sql(f"GRANT USAGE ON SCHEMA durable TO {role}")
    sql(f"GRANT SELECT ON ALL TABLES IN SCHEMA durable TO {role}")
    app = new_app(its_engine)
    app.task(lambda ctx: None, name="job")
    assert app.list_executions() == []
    with its_engine.connect() as conn:
        for write in writes(app, conn):
            with pytest.raises(SchemaError, match=r"permission denied .* GRANT SELECT, INSERT"):
                write()

    sql(f"GRANT INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA durable TO {role}")
    sql(f"REVOKE DELETE ON durable.permits FROM {role}")
    with pytest.raises(SchemaError, match='may not read and write the table "permits"'):
        Worker(app).start()


def test_a_read_only_session_is_named(new_engine, new_app):
    engine = new_engine(connect_args={"options": "-c default_transaction_read_only=on"})
    app = new_app(engine)
    with engine.connect() as conn:
        for write in (*writes(app, conn), app.using("north").migrate):
            with pytest.raises(DatabaseUnavailable, match="read-only session: connect to the"):
                write()
    assert (app.list_executions(), app.migrate()) == ([], [])


def writes(app, conn):
    return (
        lambda: app.invoke("job"),
        lambda: app.emit("paid"),
        lambda: app.pause_queue("default"),
        lambda: app.invoke("job", session=conn),
    )


def test_a_listed_name_that_no_cell_can_have_leaves_the_others_served(url, caplog):
    listed = ["7eleven", None, "acme"]
    with closing(Durable(url, schemas=lambda: listed)) as app:
        assert app.migrate()[-1] == REVISION
        handle = app.using("acme").invoke(app.task(lambda ctx: ctx.schema, name="where"))
        Worker(app).drain()
        assert handle.result(0) == "acme"
        [said] = [each for each in caplog.messages if "7eleven" in each]
        assert "begin with a letter or an underscore" in said

        listed.remove("acme")
        for use in (Worker(app).start, lambda: Durable(url, schemas=["acme", "7eleven"])):
            with pytest.raises(ConfigurationError, match=r"7eleven.* begin with a letter"):
                use()
