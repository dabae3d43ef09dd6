import asyncio
import threading
from contextlib import closing
from dataclasses import dataclass

import pytest
from sqlalchemy.orm import Session

from durable import (
    ConfigurationError,
    Durable,
    ExecutionFailed,
    ExecutionNotFound,
    PermanentError,
    SchemaError,
    UsageError,
    Worker,
)
from tests.support.barriers import PATIENCE
from tests.support.cells import SCHEMAS, tasks_in, url  # noqa: F401

SOON = f"{PATIENCE}s"


@dataclass
class Counter:
    count: int = 0


def test_a_cell_has_what_is_declared_later_and_keeps_its_own_state(app, drain):
    north, south = map(app.using, SCHEMAS)
    counters, wrapped = north.entity("counter", Counter), []

    @counters.task
    def add(ctx, amount: int):
        ctx.state.count += amount

    @app.middleware
    def note(ctx, call_next):
        wrapped.append((ctx.schema, app.schema))
        return call_next()

    app.dead_letter = app.task(lambda ctx: None, name="buried")
    for cell, amount in ((north, 1), (south, 20)):
        assert cell.invoke("counter.add", amount, entity_id="c", dedupe_key="same").created
    drain(schemas=SCHEMAS)
    states = [cell.get_state(counters, "c") for cell in (north, south, app)]
    assert states == [Counter(1), Counter(20), None]
    assert sorted(wrapped) == [("north", "north"), ("south", "south")]
    assert south.dead_letter == "buried"


def test_all_that_a_handler_starts_on_the_plain_app_stays_in_its_cell(app, drain):
    note = app.task(lambda ctx, place: None, name="note")

    def leave(place):
        app.invoke(note, place)

    async def leave_async():
        await asyncio.to_thread(leave, "async")

    @app.task
    def undo(ctx, _):
        leave("compensation")

    @app.task
    def bury(ctx, _):
        leave("dead letter")

    @app.task(dead_letter=bury)
    def order(ctx, _):
        leave("body")
        ctx.step("step", leave, "step", compensate=undo)
        ctx.step("timed", leave, "timed", timeout="1h")
        ctx.step("async", leave_async)
        ctx.transaction("transaction", lambda session: leave("transaction"))
        ctx.parallel("both", [lambda: leave("left"), lambda: leave("right")])
        ctx.invoke_and_wait("child", note, "child")
        raise PermanentError

    app.using("south").invoke(order, 1)
    drain(schemas=SCHEMAS)
    notes = app.using("south").list_executions(task="note", status="completed")
    assert sorted(each.payload for each in notes) == [
        *("async", "body", "child", "compensation", "dead letter"),
        *("left", "right", "step", "timed", "transaction"),
    ]
    assert tasks_in(app) == tasks_in(app.using("north")) == []


def test_a_handler_may_name_another_cell_and_a_replay_does_not_repeat_the_call(app, drain):
    note = app.task(lambda ctx: ctx.schema, name="note")

    def undone(session):
        app.using("north").invoke(note)
        raise PermanentError

    @app.task
    def spread(ctx):
        handles = [app.using(schema).invoke(note) for schema in SCHEMAS]
        ctx.invoke_and_wait("pause", note)
        with pytest.raises(PermanentError):
            ctx.transaction("undone", undone)
        return ctx.step("read", lambda: [each.result(SOON) for each in handles])

    handle = app.using("south").invoke(spread)
    drain(schemas=SCHEMAS)
    assert handle.result(0) == SCHEMAS
    assert tasks_in(app.using("north")) == ["note"]


def test_one_transaction_holds_invokes_in_several_cells(app, engine):
    for ending in (Session.rollback, Session.commit):
        with Session(engine) as session:
            for schema in SCHEMAS:
                app.using(schema).invoke(ending.__name__, session=session)
            ending(session)
    assert [tasks_in(app.using(schema)) for schema in SCHEMAS] == [["commit"]] * 2


def test_a_handle_of_another_cell_is_refused_by_every_call(app):
    handle = app.using("north").invoke("anything")
    assert handle.schema == "north"
    for cell in (app, app.using("south")):
        for call in (
            *(cell.cancel, cell.retry, cell.explain, cell.get_execution, cell.erase),
            *(cell.stream, cell.astream, cell.wait_for_result),
            lambda it, cell=cell: cell.emit("paid", to=it),
            lambda it, cell=cell: cell.list_executions(parent=it),
            lambda it, cell=cell: cell.list_executions(after=it),
        ):
            with pytest.raises(UsageError, match=r'is in cell "north".*app.using\("north"\)'):
                call(handle)
        with pytest.raises(ExecutionNotFound, match="in another cell"):
            cell.cancel(handle.id)
    assert app.using(handle.schema).cancel(handle)


def test_a_keyed_call_across_cells_is_refused_saying_why(app, drain):
    far = app.using("north").invoke("anything")
    calls = {
        "result": lambda ctx: ctx.wait_for_result("k", far),
        "all": lambda ctx: ctx.wait_for_all("k", [far]),
        "any": lambda ctx: ctx.wait_for_any("k", {"far": far}),
        "each": lambda ctx: list(ctx.as_completed("k", [far])),
        "cancel": lambda ctx: ctx.cancel("k", far),
        "emit": lambda ctx: ctx.emit("k", "paid", to=far),
    }
    south = app.using("south")
    handles = [south.invoke(app.task(call, name=name)) for name, call in calls.items()]
    stored = south.invoke(app.task(lambda ctx: ctx.step("k", lambda: far), name="stored"))
    drain(schemas=["south"])
    for handle in handles:
        with pytest.raises(
            ExecutionFailed, match='is in cell "north", and this call is in "south"'
        ):
            handle.result(0)
    with pytest.raises(ExecutionFailed, match="Handle"):
        stored.result(0)


def test_a_handle_keeps_its_cell_wherever_it_is_read(app, drain):
    at_home = app.invoke(app.task(lambda ctx: "home", name="home"))
    drain()
    reader = app.task(lambda ctx: ctx.step("read", at_home.result, SOON), name="reader")
    handle = app.using("north").invoke(reader)
    Worker(app.using("north")).drain()
    assert asyncio.run(handle.aresult(SOON)) == "home"


def test_an_app_that_lists_its_cells_covers_them_all_and_guesses_none(url):  # noqa: F811
    with closing(Durable(url, schemas=" north, east")) as app:
        app.task(lambda ctx: None, name="known")
        with pytest.raises(UsageError, match=r"names none: make it on app.using"):
            app.invoke("known")
        assert app.database.engine is app.using("north").database.engine
        with pytest.raises(SchemaError, match="durable migrate --schema east"):
            app.using("east").invoke("known")
        assert app.migrate()[0] == "0001"
        handle = app.using("east").invoke("known")
        app.using("east").invoke("unknown")
        assert [(each.schema, each.task) for each in app.check()] == [("east", "unknown")]
        assert app.using("north").check() == []
        Worker(app).drain()
        assert handle.result(0) is None


@pytest.mark.parametrize("schemas", [[], "", ["a b"], ["pg_a"], [7], 7, ["north", None]])
def test_bad_schemas_are_refused_at_once(schemas):
    with pytest.raises(ConfigurationError, match="schema"):
        Durable(schemas=schemas)
    with pytest.raises(ConfigurationError, match="schema"):
        Worker(Durable(), schemas=schemas)


def test_a_tenant_with_no_schema_does_not_get_the_default_one():
    for schema in (None, ""):
        with pytest.raises(ConfigurationError, match="schema"):
            Durable().using(schema)


def test_cells_share_their_connections_and_their_notifier(app):
    def senders():
        return {each for each in threading.enumerate() if each.name == "durable-notifier"}

    before = senders()
    for cell in (app, *map(app.using, SCHEMAS)):
        cell.invoke("anything")
    assert len(senders() - before) == 1
    assert app.using("north").database.pool.engine.pool is app.database.pool.engine.pool


def test_a_thread_that_a_handler_starts_must_name_its_cell(app, threads):
    note = app.task(lambda ctx: None, name="note")
    worker = Worker(app, schemas=SCHEMAS)

    @app.task
    def spread(ctx):
        worker.stop()
        threads.submit(app.using(ctx.schema).invoke, note, delay="1h").result()
        return str(threads.submit(app.invoke, note).exception())

    handle = app.using("north").invoke(spread)
    worker.run()
    assert "app.using(ctx.schema)" in handle.result(0)
    assert (tasks_in(app), tasks_in(app.using("north"))) == ([], ["note", "spread"])


def test_a_tenants_cell_can_be_made_in_the_transaction_that_signs_it_up(app, engine, monkeypatch):
    monkeypatch.setattr("durable.db.migrations.LOCK_TIMEOUT", "50ms")
    tenant = app.using("acme")
    with engine.begin() as conn:
        conn.exec_driver_sql("CREATE SCHEMA acme")
        with pytest.raises(SchemaError, match="a transaction that is creating the schema"):
            tenant.migrate()
        tenant.migrate(session=conn)
        tenant.invoke("welcome", session=conn)
    assert tasks_in(tenant) == ["welcome"]
