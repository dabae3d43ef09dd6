"""Our writes and the host's commit together, though they are on different nodes."""

import pytest
import sqlalchemy as sa

from durable.db.step_transaction import holds_writes
from durable.errors import PermanentError
from tests.citus.cluster import ask
from tests.support.shop import Order


def order(conn, id_, n=None):
    conn.execute(sa.text("INSERT INTO shop.orders VALUES (:id, :n)"), {"id": id_, "n": n})


def payloads(app):
    return sorted(each.payload for each in app.list_executions())


@pytest.mark.parametrize("options", [{}, {"dedupe_key": "once"}])
def test_an_invoke_commits_and_rolls_back_with_writes_on_other_nodes(
    app, engine, shop, orders, options
):
    for id_, end in ((1, sa.Connection.rollback), (2, sa.Connection.commit)):
        with engine.connect() as conn:
            order(conn, id_)
            conn.execute(sa.insert(Order).values(id=id_))  # on the coordinator
            app.invoke("ship", id_, session=conn, **options)
            assert (shop(), orders(), payloads(app)) == ([], {}, [])
            end(conn)
    assert (shop(), orders(), payloads(app)) == ([2], {2: "new"}, [2])


def test_an_invoke_is_undone_when_the_other_node_refuses_to_commit(app, engine, shop):
    with engine.connect() as conn:
        app.invoke("ship", 1, session=conn)
        order(conn, 1, n=7)
        order(conn, 2, n=7)
        with pytest.raises(sa.exc.IntegrityError):
            conn.commit()
    assert (shop(), payloads(app)) == ([], [])


def test_the_sql_functions_commit_and_roll_back_with_them_too(app, engine, shop):
    for id_, end in ((1, sa.Connection.rollback), (2, sa.Connection.commit)):
        with engine.connect() as conn:
            order(conn, id_)
            conn.exec_driver_sql(f"SELECT durable.invoke('ship', '{id_}'), durable.emit('paid')")
            end(conn)
    with engine.connect() as conn:
        events = conn.exec_driver_sql("SELECT count(*) FROM durable.events").scalar()
    assert (shop(), payloads(app), events) == ([2], [2], 1)


def test_a_transactional_step_commits_with_its_writes_on_another_node(app, shop, drain):
    def write(session, id_):
        order(session, id_)
        if id_ == 1:
            raise PermanentError("declined")

    @app.task
    def place(ctx, id_):
        ctx.transaction("write", write, id_)

    handles = [app.invoke(place, id_) for id_ in (1, 2)]
    drain()
    assert [app.get_execution(each).status for each in handles] == ["failed", "completed"]
    assert shop() == [2]


def test_a_write_on_another_node_counts_as_uncommitted(engine, shop):
    with engine.connect() as conn:
        raw = conn.connection.dbapi_connection
        conn.exec_driver_sql("SELECT * FROM shop.orders")
        assert not holds_writes(raw)
        order(conn, 1)
        assert holds_writes(raw)


def test_an_execution_sees_events_from_before_its_caller_first_reached_the_cell(
    app, engine, url, drain
):
    @app.task
    def waiter(ctx):
        return ctx.wait_for_event("wait", "paid")

    app.emit("paid", "too early")
    with engine.begin() as conn:
        conn.exec_driver_sql("SELECT 1")
        ask(url, """SELECT durable.emit('paid', '"in time"')""")
        handle = app.invoke(waiter, session=conn)
    drain()
    assert handle.result(timeout=0) == "in time"
