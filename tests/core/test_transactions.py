"""`ctx.transaction`: the host's writes and the step are one commit."""

import threading
from contextlib import closing

import pytest
import sqlalchemy as sa

from durable import Durable, PermanentError, Retry, Worker
from durable.db.urls import parse_url
from tests.support.shop import Order


def test_the_writes_and_the_step_appear_together_and_once(app, drain, clock, orders):
    seen_inside = []

    def reserve(session, ctx):
        session.add(Order(id=1))
        session.commit()
        seen_inside.append((orders(), app.get_execution(ctx.execution_id).steps))
        return session.get(Order, 1).state

    @app.task
    def workflow(ctx):
        state = ctx.transaction("reserve", reserve, ctx)
        ctx.sleep("nap", "1m")
        return state

    handle = app.invoke(workflow)
    drain()
    clock.advance("1m")
    drain()

    assert (handle.result(0), orders(), seen_inside) == ("new", {1: "new"}, [({}, [])])


def raises(session):
    raise PermanentError("no stock")


def breaks_a_constraint(session):
    session.add(Order(id=1))


@pytest.mark.filterwarnings("ignore:New instance")
@pytest.mark.parametrize("then", [raises, breaks_a_constraint, lambda session: session])
@pytest.mark.parametrize("isolation", ["READ COMMITTED", "AUTOCOMMIT", "SERIALIZABLE"])
def test_a_failure_after_a_habitual_commit_undoes_the_writes(url, orders, then, isolation):
    def reserve(session):
        session.add(Order(id=1))
        session.commit()
        return then(session)

    engine = sa.create_engine(parse_url(url), isolation_level=isolation, poolclass=sa.NullPool)
    with closing(Durable(engine)) as app:

        @app.task(retry=Retry(attempts=1))
        def workflow(ctx):
            ctx.transaction("reserve", reserve)

        handle = app.invoke(workflow)
        Worker(app).drain()

        assert (app.get_execution(handle).status, orders()) == ("failed", {})


def test_a_step_may_roll_back_part_of_its_work(app, drain, orders):
    def reserve(session):
        session.add(Order(id=1))
        session.flush()
        session.rollback()
        session.add(Order(id=2))

    app.invoke(app.task(lambda ctx: ctx.transaction("reserve", reserve), name="workflow"))
    drain()

    assert orders() == {2: "new"}


def test_handlers_that_hold_the_hosts_whole_pool_still_save_steps(url):
    engine = sa.create_engine(parse_url(url), pool_size=16, max_overflow=0)
    all_held = threading.Barrier(16, timeout=30)
    with closing(Durable(engine)) as app:

        @app.task
        def workflow(ctx, n):
            with engine.connect():
                all_held.wait()
                saved = ctx.step("save", int, n)
                all_held.wait()
            return saved

        handles = app.invoke_many(workflow, range(16))
        Worker(app).drain()

        assert [handle.result(0) for handle in handles] == list(range(16))
    engine.dispose()


def test_a_connection_to_a_demoted_primary_spends_no_attempt(app, drain, clock, orders):
    with app.database.engine.begin() as pooled:
        pooled.exec_driver_sql("SET default_transaction_read_only = on")

    @app.task(retry=Retry(attempts=1))
    def workflow(ctx):
        ctx.transaction("reserve", lambda session: session.add(Order(id=1)))

    handle = app.invoke(workflow)
    drain()
    assert "lost its transaction" in app.get_execution(handle).blocked_reason
    drain()

    assert (handle.result(0), orders()) == (None, {1: "new"})
