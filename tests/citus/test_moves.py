"""Moving a cell to another node while it works."""

import threading
import uuid
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import sqlalchemy as sa

from durable.services.executions.lock import lock_ids
from durable.sql.transaction import joined
from tests.citus.cluster import ask, move_cell, node_of
from tests.support.barriers import backend_pid, blocked_by, eventually
from tests.support.invariants import broken_invariants


@pytest.fixture
def granted_url(url):
    """Logs in as a role that may use the tables, and does not own them."""
    role = f"durable_test_{uuid.uuid4().hex[:8]}"
    given = sa.make_url(url)
    ask(url, f"CREATE ROLE {role} LOGIN" + (f" PASSWORD '{given.password}'" * bool(given.password)))
    ask(url, f"GRANT USAGE ON SCHEMA durable TO {role}")
    ask(url, f"GRANT ALL ON ALL TABLES IN SCHEMA durable TO {role}")
    yield given.set(username=role).render_as_string(hide_password=False)
    ask(url, f"DROP OWNED BY {role}")
    ask(url, f"DROP ROLE {role}")


@pytest.mark.parametrize("whose", ["ours", "a caller's", "not the owner's"])
def test_a_move_waits_for_a_transaction_that_has_only_locked(
    request, app, url, engine, new_app, threads, whose
):
    @contextmanager
    def of_a_caller():
        with engine.begin() as theirs, joined(theirs) as conn:
            yield conn

    begin = of_a_caller if whose == "a caller's" else app.database.pool.transaction
    if whose == "not the owner's":
        begin = new_app(request.getfixturevalue("granted_url")).database.pool.transaction
    handle, source = app.invoke("job"), node_of(url)
    with begin() as conn:
        assert lock_ids(conn, [handle.id])
        moving, pid = threads.submit(move_cell, url, mode="block_writes"), backend_pid(conn)
        eventually(lambda: moving.done() or blocked_by(engine, pid))
        assert not moving.done(), "the row's lock was left behind"
        conn.exec_driver_sql("UPDATE durable.executions SET priority = 7")
    assert moving.result() == node_of(url) != source
    assert app.get_execution(handle).priority == 7


@dataclass
class Account:
    balance: int = 0


@pytest.mark.parametrize("through", ["url", "own_url"])
def test_a_cell_works_on_while_it_is_moved(
    request, url, engine, new_app, start_worker, threads, through
):
    app, calls = new_app(request.getfixturevalue(through)), Counter()
    accounts = app.entity("account", Account)

    @accounts.task
    def deposit(ctx, amount):
        ctx.state.balance += amount
        return ctx.state.balance

    @app.task
    def pay(ctx, n):
        ctx.step("charge", lambda: calls.update([n]))
        ctx.wait_for_event("paid", "paid", match={"n": n})
        return ctx.invoke_and_wait("deposit", deposit, 1, entity_id="shop")

    def keep_paying():
        while not has_moved.is_set():
            handles.append(app.invoke(pay, n := len(handles)))
            app.emit("paid", {"n": n})
            handles[max(n - 4, 0)].result(timeout="60s")

    handles, has_moved, source = [], threading.Event(), node_of(url)
    start_worker(app)
    paying = threads.submit(keep_paying)
    try:
        eventually(lambda: len(handles) > 5 or paying.done())
        assert move_cell(url) == node_of(url) != source
        so_far = len(handles)
        eventually(lambda: len(handles) > so_far + 5 or paying.done())
    finally:
        has_moved.set()
    paying.result()

    count = len(handles)
    assert sorted(each.result(timeout="60s") for each in handles) == list(range(1, count + 1))
    assert calls == Counter(range(count))
    with engine.connect() as conn:
        assert broken_invariants(conn) == {}
