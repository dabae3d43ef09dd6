"""A database that is dumped, restored or replicated, and a schema that is renamed."""

import subprocess
from contextlib import closing
from uuid import uuid4

import psycopg
import pytest
from psycopg.errors import InsufficientPrivilege

from durable import Durable, Worker
from durable.local import find_programs

PAYLOADS = ("'1'", "to_json(1)", "to_jsonb(1)")


def restart_sequences(sql):
    """As logical replication leaves them."""
    sql("SELECT count(setval(seqrelid, seqstart, false)) FROM pg_sequence")


def test_a_renamed_cells_functions_stay_with_it(app, sql):
    count = "SELECT array[(SELECT count(*) FROM {0}.executions), (SELECT count(*) FROM {0}.events)]"
    sql("SELECT durable.invoke('job'), durable.emit('paid')")  # this session has now planned them
    sql('ALTER SCHEMA durable RENAME TO "Old-1"')
    sql("""SELECT "Old-1".invoke('job'), "Old-1".emit('paid')""")
    app.migrate()

    sql("BEGIN; SET LOCAL search_path = durable")
    for payload in PAYLOADS:
        sql(f"""SELECT "Old-1".invoke('job', {payload}), "Old-1".emit('paid', {payload})""")
    assert sql("SHOW search_path") == "durable"
    sql("SELECT invoke('job'), emit('paid'); COMMIT")
    assert (sql(count.format('"Old-1"')), sql(count.format("durable"))) == ([5, 5], [1, 1])


def test_a_restore_without_privileges_opens_the_functions_to_nobody(url, empty_url):
    programs = next(iter(find_programs().values()))
    dump = subprocess.check_output([programs / "pg_dump", "--format=custom", url])
    restore = [programs / "pg_restore", "--no-acl", "--exit-on-error", "--dbname", empty_url]
    subprocess.run(restore, input=dump, check=True)
    reader, caller, writer = roles = [f"role_{uuid4().hex}" for _ in range(3)]
    calls = [
        f"SELECT durable.{it}('job', {each})" for it in ("invoke", "emit") for each in PAYLOADS
    ]

    with psycopg.connect(empty_url, autocommit=True) as conn:

        def call_as(role, call):
            with conn.transaction():
                conn.execute(f"SET LOCAL ROLE {role}")
                return conn.execute(call).fetchone()[0]

        def assert_the_reader_is_refused():
            for call in calls:
                with pytest.raises(InsufficientPrivilege, match=f"GRANT EXECUTE .* TO {reader}"):
                    call_as(reader, call)

        for role in roles:
            conn.execute(f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA durable TO {role}")
        assert_the_reader_is_refused()
        conn.execute(f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA durable TO {caller}")
        conn.execute(f"GRANT INSERT ON ALL TABLES IN SCHEMA durable TO {writer}")
        assert_the_reader_is_refused()
        with pytest.raises(InsufficientPrivilege, match="permission denied for table"):
            call_as(reader, "SET search_path = durable; SELECT insert_execution('job', '1')")
        assert all(call_as(role, call) for role in (caller, writer, "NONE") for call in calls)

    with closing(Durable(empty_url)) as restored:
        restored.task(lambda ctx, payload: payload, name="job")
        Worker(restored).drain()
        assert [each.result for each in restored.list_executions()] == [1] * 9


@pytest.mark.slow
def test_steps_keep_their_order_at_a_limit_when_sequences_are_left_behind(app, sql, drain, clock):
    hourly, order = app.limit("hourly", rate=(1, "1h")), []
    job = app.task(lambda ctx, n: ctx.step("call", order.append, n, limit=hourly), name="job")
    for n in range(5):
        if n == 3:
            restart_sequences(sql)
        app.invoke(job, n)
        drain()
    assert app.list_executions(blocked=True) == []
    for _ in range(4):
        clock.advance("61m")
        drain()
    assert order == [0, 1, 2, 3, 4]


def test_entities_get_their_turns_when_sequences_are_left_behind(app, sql, drain):
    @app.entity("account", list[int]).task
    def add(ctx, n: int):
        ctx.state.append(n)

    for account in "ab":
        restart_sequences(sql)
        first, _ = app.invoke_many(add, [1, 2], entity_id=account)
        assert app.cancel(first)
    drain()
    assert [app.get_state("account", each) for each in "ab"] == [[2], [2]]


def test_logical_replication_can_carry_every_table(sql):
    """It refuses updates of a table with no key, and copies no sequence and no unlogged table."""
    assert sql("""
        SELECT array_agg(relname::text ORDER BY relname) FROM pg_class c
        WHERE relnamespace = 'durable'::regnamespace AND (relkind = 'S' OR relkind = 'r' AND (
            relpersistence <> 'p'
            OR NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)))
    """) == ["open_turns_id_seq", "permits_id_seq"]
