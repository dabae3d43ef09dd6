"""What has expired is removed in small batches, and what an open execution needs is kept."""

from contextlib import closing
from datetime import timedelta
from uuid import uuid4

import pytest
import sqlalchemy as sa

from durable import Durable, LeaseHeld, LeaseLost, PermanentError, Worker
from durable.db.lease import Lease
from durable.models import Event, EventTerm, LeaseRecord, Step
from durable.runtime.worker.maintenance import pruner
from durable.services import actions, leases
from durable.services import retention as policies
from durable.services.events.deliver import deliver_events
from durable.services.prune import prune_batches
from durable.services.runs.claim import Claimant
from durable.services.workers import rescue
from durable.services.workers.register import register_tasks, register_worker
from tests.support.barriers import eventually


@pytest.fixture
def stored_events(engine):
    def read():
        with engine.connect() as conn:
            return set(conn.scalars(sa.select(Event.name)))

    return read


def tasks_left(app):
    return sorted(execution.task for execution in app.list_executions())


def fail(ctx):
    ctx.step("a", int)
    raise PermanentError


def test_executions_are_kept_unless_their_task_says_otherwise(app, engine, drain, clock):
    app.task(lambda ctx: None, name="kept")
    app.task(lambda ctx: None, name="at once", remove_on_complete=0)
    app.task(lambda ctx: None, name="an hour", remove_on_complete="1h", remove_on_fail=0)
    app.task(fail, name="a day", remove_on_complete=0, remove_on_fail="1d")
    for task in app.tasks:
        app.invoke(task)

    for expected in (["a day", "an hour", "kept"], ["a day", "kept"], ["kept"]):
        drain()
        assert tasks_left(app) == expected
        clock.advance("13h")
    with engine.connect() as conn:
        assert conn.execute(sa.select(Step)).all() == []


def test_a_child_is_kept_while_its_parent_is_open(app, drain, clock):
    child = app.task(lambda ctx: "result", name="child", remove_on_complete=0)

    @app.task
    def parent(ctx):
        handle = ctx.invoke("child", child)
        ctx.sleep("nap", "1d")
        return ctx.wait_for_result("w", handle)

    handle = app.invoke(parent)
    drain()
    clock.advance("1d")
    drain()

    assert (handle.result(0), tasks_left(app)) == ("result", ["parent"])


def test_by_default_an_event_outlasts_a_long_sleep(app, drain, clock, stored_events):
    @app.task
    def trial(ctx):
        ctx.sleep("trial", "31d")
        return ctx.wait_for_event("w", "cancel", timeout=0)

    handle = app.invoke(trial)
    drain()
    app.emit("cancel", "too dear")
    for _ in range(2):
        clock.advance("30d")
        drain()

    assert (handle.result(0), stored_events()) == ("too dear", {"cancel"})


def test_an_old_event_is_kept_only_while_an_execution_may_read_it(
    app, engine, drain, clock, stored_events
):
    app.event_retention, began = timedelta(days=1), clock.now()

    @app.task
    def slow(ctx):
        looked_back = ctx.subscribe("s", "looked back for", since=began + timedelta(hours=1))
        ctx.sleep("nap", "90d")
        later = [ctx.wait_for_event(name, name, timeout=0) for name in ("addressed", "unforeseen")]
        return [ctx.wait_for_any("race", {"s": looked_back}, timeout=0).result(), *later]

    for name in ("too early", "looked back for"):
        app.emit(name, {"n": 1})
        clock.advance("2h")
    handle, retried = app.invoke(slow), app.invoke("unserved")
    done = app.invoke(app.task(lambda ctx: None, name="done"))
    app.cancel(retried)
    sent = {"unforeseen": None, "addressed": handle, "for a retry": retried, "unread": done}
    for name, recipient in sent.items():
        app.emit(name, {"n": 1}, to=recipient)
    drain()
    clock.advance("89d")
    drain()
    assert stored_events() == {"looked back for", "unforeseen", "addressed", "for a retry"}
    clock.advance("1d")
    drain()

    assert (handle.result(0), stored_events()) == ([{"n": 1}] * 3, {"for a retry"})
    with engine.connect() as conn:
        assert set(conn.scalars(sa.select(EventTerm.event_id))) == {
            conn.scalar(sa.select(Event.id))
        }


@pytest.mark.parametrize("longer", [None, timedelta(days=90)])
def test_the_longest_event_retention_prevails_until_its_app_has_gone(
    app, engine, clock, stored_events, longer
):
    pool, shorter = app.database.pool, timedelta(hours=1)
    app.emit("paid")
    with engine.begin() as conn:
        deliver_events(conn)
    for _ in range(2):
        pruner.prune(pool, longer)
        clock.advance("6d")
        pruner.prune(pool, shorter)
    assert stored_events() == {"paid"}
    clock.advance("1d")
    pruner.prune(pool, shorter)

    assert stored_events() == set()


def release(url, **retention):
    app = Durable(url)
    app.task(lambda ctx: None, name="report", **retention)
    return closing(app)


@pytest.mark.parametrize(
    ("before", "after"), [("1d", "90d"), ("1d", None), ("90d", "1d"), (None, "1d")]
)
def test_history_follows_the_current_declaration(url, clock, monkeypatch, before, after):
    monkeypatch.setattr(policies, "PAGE", 2)
    with release(url, remove_on_complete=before) as old:
        old.invoke_many("report", [None] * 3)
        Worker(old).drain()
    clock.advance("2d")
    with release(url, remove_on_complete=after) as new:
        Worker(new).drain()
        kept_for = [e.remove_at and e.remove_at - e.ended_at for e in new.list_executions()]

    assert kept_for == {"1d": [], "90d": [timedelta(days=90)] * 3, None: [None] * 3}[after]


def test_the_old_code_removes_nothing_while_a_deploy_lengthens_retention(url, engine, clock):
    with release(url, remove_on_complete=0) as old, release(url, remove_on_complete="90d") as new:
        with engine.begin() as conn:
            register_tasks(conn, [], new.tasks)
            worker = Claimant(uuid4(), "new", ["default"])
            register_worker(conn, worker, new.tasks, 1)
            leases.acquire(conn, "new", uuid4(), timedelta(hours=1))
        handle = old.invoke("report")
        Worker(old).drain()
        execution = new.get_execution(handle)

    assert execution.remove_at - execution.ended_at == timedelta(days=90)


def test_a_refund_that_is_still_owed_goes_only_when_an_operator_says(app, engine, drain):
    def refund(ctx, outcome):
        if outcome == "fails":
            raise PermanentError
        if outcome == "is cancelled":
            ctx.sleep("nap", "1d")

    app.task(refund, name="refund", remove_on_complete=0, remove_on_fail=0)

    @app.task(remove_on_fail=0)
    def order(ctx, outcome):
        ctx.step("charge", lambda: outcome, compensate="refund")
        raise PermanentError

    for outcome in ("completes", "fails", "is cancelled"):
        app.invoke(order, outcome)
    drain()
    app.cancel(*app.list_executions(status="waiting"))
    pruner.prune(app.database.pool, None)
    left = app.list_executions()
    assert sorted(each.payload for each in left) == ["fails"] * 2 + ["is cancelled"] * 2

    with engine.begin() as conn:
        assert actions.expire(conn, [each.id for each in left], timedelta(0)) == 4


def test_no_declaration_brings_back_what_an_operator_discarded(app, engine, drain, clock):
    child = app.task(lambda ctx: None, name="child", queue="q", remove_on_complete="90d")
    app.invoke(app.task(lambda ctx: ctx.invoke("c", child) and ctx.sleep("nap", "1d"), name="p"))
    drain()
    app.drop_queue("q")
    with engine.begin() as conn:
        register_tasks(conn, [], {"child": Durable().task(lambda ctx: None, name="child")})
    clock.advance("1d")
    drain(queues="default")

    assert tasks_left(app) == ["p"]


@pytest.mark.parametrize(("retention", "left"), [("1h", set()), (None, {"paid"})])
def test_event_retention_can_be_changed_or_turned_off(url, clock, stored_events, retention, left):
    with closing(Durable(url, event_retention=retention)) as app:
        app.task(lambda ctx: None, name="noop")
        app.emit("paid")
        clock.advance("400d" if retention is None else retention)
        Worker(app).drain()

    assert stored_events() == left


@pytest.fixture
def history(app, drain, clock):
    app.invoke_many(app.task(lambda ctx: None, name="old", remove_on_complete="1h"), [None] * 1200)
    drain()
    clock.advance("1h")


def test_a_large_history_goes_in_small_batches(app, engine, history):
    batches = [size for table, size in prune_batches(engine.begin, None) if table == "executions"]

    assert (batches, tasks_left(app)) == ([500, 500, 200], [])


def test_workers_prune_by_themselves(app, history, start_worker, monkeypatch):
    monkeypatch.setattr(pruner, "_EVERY", 0.01)
    start_worker()
    start_worker()

    eventually(lambda: tasks_left(app) == [])


def test_a_lease_left_by_a_dead_holder_is_removed_and_its_token_still_grows(app, engine, clock):
    pool, ttl = app.database.pool, timedelta(minutes=1)
    with pool.transaction() as conn:
        token = leases.acquire(conn, "abandoned", uuid4(), timedelta(0))
        leases.acquire(conn, "held", uuid4(), ttl)
        leases.acquire(conn, rescue.worker_lease(uuid4()), uuid4(), timedelta(0))
    clock.advance("1d")

    assert pruner.prune(pool, None) == {"leases": 1}
    with engine.connect() as conn:
        assert "abandoned" not in set(conn.scalars(sa.select(LeaseRecord.name)))
    with app.lease("abandoned", ttl=ttl) as lease:
        assert lease.token > token


def test_pruning_needs_its_lease_for_every_batch(app, engine, history):
    pool = app.database.pool
    with Lease(pool, pruner.LEASE_NAME, timedelta(minutes=1)), pytest.raises(LeaseHeld):
        pruner.prune(pool, None)

    @sa.event.listens_for(pool.engine, "after_cursor_execute")
    def lose_the_lease_during_a_batch(conn, cursor, statement, *_):
        if "DELETE FROM durable.executions" in statement:
            with engine.begin() as other:
                other.execute(sa.delete(LeaseRecord))

    with pytest.raises(LeaseLost):
        pruner.prune(pool, None)
    assert len(app.list_executions(limit=1000)) == 700
