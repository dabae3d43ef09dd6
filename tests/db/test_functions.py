"""`durable.invoke` and `durable.emit`, called from SQL."""

from contextlib import closing
from decimal import Decimal
from typing import Any
from uuid import uuid4

import pytest
from psycopg.errors import DataError, InsufficientPrivilege

from durable import Durable, WaitTimeout, Worker


def test_a_trigger_invokes_in_its_transaction_and_an_entity_keeps_the_rows_order(app, sql, drain):
    orders = app.entity("customer", list[int])

    @orders.task
    def add(ctx, row: dict):
        ctx.state.append(row["id"])

    sql("""
        CREATE TABLE orders (id int, customer text);
        CREATE FUNCTION added() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM durable.invoke('customer.add', to_jsonb(NEW), entity_id => NEW.customer);
            RETURN NEW;
        END $$;
        CREATE TRIGGER added AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION added();
    """)
    sql("BEGIN; INSERT INTO orders VALUES (-1, 'a'); ROLLBACK")
    sql("INSERT INTO orders SELECT generate_series(1, 30), 'a'")
    drain()
    assert app.get_state(orders, "a") == list(range(1, 31))


def test_options_mean_what_they_do_in_python(app, sql, drain, clock):
    double = app.task(lambda ctx, n=21: n * 2, name="double")
    keyed = app.invoke(double, 1, dedupe_key="k")
    assert sql("SELECT durable.invoke('double', '9', dedupe_key => 'k')") == keyed.id
    omitted = sql("""SELECT durable.invoke(' double ', meta => '{"order": 7}')""")
    later = sql("SELECT durable.invoke('double', to_json(2), run_at => now() + '1h')")
    elsewhere = sql("SELECT durable.invoke('double', '3', queue => 'other')")
    drain()
    assert [each.id for each in app.list_executions(meta={"order": 7})] == [omitted]
    assert app.wait_for_result(omitted) == 42
    assert {app.get_execution(each).status for each in (later, elsewhere)} == {"pending"}
    clock.advance("2h")
    drain()
    assert app.wait_for_result(later) == 4


def test_arguments_go_by_name_and_a_positional_value_is_still_a_payload(app, sql, drain):
    @app.task
    def pay(order: Any = None, total: Decimal = Decimal(0)):
        return order, str(total)

    given = """' {"total": 19.90, "order": 7}\n'"""
    for kind in ("", "::text", "::varchar", "::json", "::jsonb"):
        for task in ("'pay'", "'pay'::text", "'pay'::varchar"):
            sql(f"SELECT durable.invoke({task}, arguments => {given}{kind}, queue => 'named')")
            sql(f"SELECT durable.invoke({task}, {given}{kind}, queue => 'placed')")
    empty = sql("SELECT durable.invoke('pay', arguments => '{ }', queue => 'named')")
    for wrong in ("[7]", '{"$durable": 1}'):
        with pytest.raises(DataError, match="argument"):
            sql(f"SELECT durable.invoke('pay', arguments => '{wrong}')")
    assert sql("SELECT count(*) FROM durable.executions WHERE payload->>'total' = '19.90'") == 30
    drain(queues=["named", "placed"])

    def results(queue):
        return [it.result for it in app.list_executions(queue=queue) if it.id != empty]

    assert results("named") == [(7, "19.90")] * 15
    assert results("placed") == [({"order": 7, "total": 19.9}, "0")] * 15
    assert app.wait_for_result(empty, timeout=0) == (None, "0")


def test_events_are_matched_deduplicated_and_in_time_however_late_a_worker_comes(
    app, sql, drain, clock
):
    @app.task
    def wait(ctx):
        try:
            return [
                ctx.wait_for_event(key, "paid", match={"order": 7}, timeout="1h") for key in "ab"
            ]
        except WaitTimeout:
            return "expired"

    started = app.task(lambda ctx, event: event, name="started", on_event="paid", match={"n": 1})
    waiter = app.invoke(wait)
    drain()
    sql("""SELECT durable.emit('paid', '{"order": 8}')""")
    first = sql("""SELECT durable.emit('paid', '{"order": 7, "n": 1}', dedupe_key => 'k')""")
    assert app.emit("paid", "again", dedupe_key="k") == first
    assert sql("SELECT durable.emit('paid', dedupe_key => 'k')") == first
    sql("SELECT durable.emit('paid', json_build_object('order', 7), recipient => %s)", waiter.id)
    app.emit("paid", {"order": 7, "n": 3})
    clock.advance("2h")
    drain()
    assert waiter.result(0) == [{"order": 7, "n": 1}, {"order": 7}]
    assert [each.result for each in app.list_executions(task=started)] == [{"order": 7, "n": 1}]


def test_a_wrong_argument_is_an_error_at_the_call(app, sql):
    for call, cause in {
        "invoke(NULL)": "task must have",
        "invoke(repeat('t', 256))": "task must have",
        "invoke('t', '{order: 7}')": "invalid input syntax for type json",
        "invoke('t', to_json(repeat('x', 17000000)))": "16 MiB",
        "invoke('t', queue => ' ')": "queue must have",
        "invoke('t', run_at => 'infinity')": "a real time",
        "invoke('t', dedupe_key => '')": "dedupe_key must have",
        "invoke('t', entity_id => 'a')": "only for the tasks of an entity",
        "invoke('e.t', entity_id => '')": "entity_id must have",
        "invoke('t', meta => '[]')": "meta must be a JSON object",
        "invoke('t', meta => CAST(repeat('{\"a\":', 200) || 1 || repeat('}', 200) AS jsonb))": (
            "levels deep"
        ),
        "emit('')": "name must have",
        f"emit('e', recipient => '{uuid4()}')": "never read it",
    }.items():
        with pytest.raises(DataError, match=cause):
            sql(f"SELECT durable.{call}")
    assert app.list_executions() == []


def test_a_payload_that_cannot_be_read_fails_alone_and_can_be_looked_at(app, sql, drain):
    @app.task
    def count(ctx, numbers: list[int]):
        return len(numbers)

    odd = ['"text"', "[" * 2000 + "]" * 2000, '{"$durable": "nonsense"}', "1" * 5000, '["\\u0000"]']
    failing = [sql("SELECT durable.invoke('count', %s)", text) for text in odd]
    for text in odd:
        sql("SELECT durable.emit('odd', %s)", text)
    sound = sql("SELECT durable.invoke('count', '[1, 2]')")
    drain()
    assert {each.id: each.status for each in app.list_executions()} == {
        sound: "completed",
        **dict.fromkeys(failing, "failed"),
    }
    assert sql("SELECT count(*) FROM durable.events WHERE delivered AND tags IS NOT NULL") == len(
        odd
    )


def test_a_caller_needs_only_the_functions_of_its_own_schema(url, sql):
    role = f"caller_{uuid4().hex}"
    with closing(Durable(url, schema="Jobs-2")) as app:
        app.migrate()
        app.task(lambda ctx: "done", name="job")
        sql(f'CREATE ROLE {role}; GRANT USAGE ON SCHEMA "Jobs-2" TO {role}; SET ROLE {role}')
        for payload in ("NULL", "to_jsonb(1)"):
            with pytest.raises(InsufficientPrivilege):
                sql(f"""SELECT "Jobs-2".invoke('job', {payload})""")
        sql("RESET ROLE")
        sql(f'GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA "Jobs-2" TO {role}; SET ROLE {role}')
        invoked = sql("""SELECT "Jobs-2".invoke('job')""")
        with pytest.raises(InsufficientPrivilege):
            sql('SELECT count(*) FROM "Jobs-2".executions')
        Worker(app).drain()
        assert app.wait_for_result(invoked, timeout=0) == "done"
