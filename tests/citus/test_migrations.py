"""Getting a cell distributed, and migrating it afterwards."""

from contextlib import closing

import pytest

from durable import Durable, SchemaError, Worker
from durable.db import fills, migrations
from tests.citus.cluster import add_cell, ask, node_of
from tests.support.barriers import blocked_by, eventually
from tests.upgrade import large, test_from_0002
from tests.upgrade.saved import restore


def test_cells_are_spread_over_the_nodes_and_served_by_one_worker(cluster, url):
    add_cell(url, "Cell-2")
    assert {node_of(url), node_of(url, "Cell-2")} <= set(cluster.workers)
    with closing(Durable(url, schemas=["durable", "Cell-2"])) as app:

        @app.task
        def where(ctx):
            return ctx.step("ask", lambda: ctx.schema)

        handles = [app.using(schema).invoke(where) for schema in ("durable", "Cell-2")]
        ask(url, """SELECT "Cell-2".invoke('where')""")
        Worker(app).drain()
        assert len(app.using("Cell-2").list_executions(status="completed")) == 2
        assert [each.result(timeout=0) for each in handles] == ["durable", "Cell-2"]


def test_a_cell_is_made_distributed_where_that_is_the_default(cluster, url):
    sharding = f"{url}?options=-c%20citus.enable_schema_based_sharding%3Don"
    with closing(Durable(sharding, schema="cell_2")) as app:
        app.migrate()
        assert node_of(url, "cell_2") in cluster.workers
        assert app.get_execution(app.invoke("job")).status == "pending"


def test_every_revision_is_undone_and_applied_again(url, engine, app):
    node = node_of(url)
    with engine.begin() as conn:
        undone = migrations.downgrade(conn, "0001")
    assert app.migrate() == undone[::-1] != []
    tables = "SELECT count(*) FROM pg_tables WHERE schemaname = 'durable'"
    there = "SELECT count(*) FROM citus_shards WHERE (nodename, nodeport) = (%s, %s)"
    assert ask(url, tables) == ask(url, there, *node)


def test_what_an_old_release_left_in_a_distributed_schema_finishes(cluster, new_engine):
    with cluster.database() as url:
        restore(url, "0002")
        ask(url, "SELECT citus_schema_distribute('durable')")
        with closing(Durable(url)) as app:
            app.migrate()
        test_from_0002.test_work_in_every_state_finishes(url, new_engine(url))


def test_large_tables_are_filled_and_indexed_after_an_interruption(
    url, engine, app, threads, monkeypatch
):
    monkeypatch.setattr(fills, "BATCH", 10)
    with engine.begin() as conn:
        migrations.downgrade(conn, "0007")
    with engine.begin() as conn:
        large.store_starts(conn)
    large.without_an_index(app, engine)
    with large.holding_up_builds(engine) as pid:
        migrating = threads.submit(app.migrate)
        [builder] = eventually(lambda: blocked_by(engine, pid))
        ask(url, "SELECT pg_cancel_backend(%s::int)", builder)
        assert "cancel" in str(migrating.exception())
    assert ask(url, "SELECT 1 FROM pg_index WHERE NOT indisvalid")
    app.migrate()
    large.assert_is_migrated(engine)
    on_its_node = """
        SELECT result FROM run_command_on_placements('durable.starts',
            $$SELECT count(*) FROM pg_index WHERE indisvalid AND indrelid = '%s'::regclass$$)
    """
    assert ask(url, on_its_node) == [("3",)]


@pytest.mark.parametrize("through", ["url", "own_url"])
def test_a_migration_gives_up_behind_a_long_transaction_on_any_node(
    request, engine, new_engine, monkeypatch, through
):
    monkeypatch.setattr(migrations, "LOCK_TIMEOUT", "200ms")
    with new_engine(request.getfixturevalue(through)).begin() as rival:
        rival.exec_driver_sql("SELECT FROM durable.executions, durable.schedules")
        with engine.connect() as conn:
            conn.exec_driver_sql("SET LOCAL statement_timeout = '10s'")
            with pytest.raises(SchemaError, match="a long transaction"):
                migrations.downgrade(conn, "0006")


def test_a_tenants_distributed_schema_becomes_a_cell(url, shop, app):
    cell = app.using("shop")
    with pytest.raises(SchemaError, match="durable migrate --schema shop"):
        cell.invoke("job")
    cell.migrate()
    assert node_of(url, "shop") == node_of(url, "shop", "orders")
    assert cell.get_execution(cell.invoke("job")).status == "pending"
