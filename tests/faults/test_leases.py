import threading
from contextlib import closing, contextmanager
from datetime import timedelta

import pytest
import sqlalchemy as sa

from durable import (
    ConfigurationError,
    Durable,
    Lease,
    LeaseAborted,
    LeaseError,
    LeaseHeld,
    LeaseLost,
    LeaseTimeout,
)
from durable.db import lease as lease_module
from durable.db.pool import Timeouts
from durable.models import LeaseRecord
from durable.services import leases as lease_service
from tests.faults.shop import run_out, scalars
from tests.support.barriers import PATIENCE, backend_pid, blocked_by, eventually

HOUR = timedelta(hours=1)


@pytest.fixture
def bounds(monkeypatch):
    """Shorten some bounds of the leases made from now on, and leave the others roomy."""

    def shorten(**short):
        roomy = Timeouts(statement=PATIENCE, idle=PATIENCE, connect=PATIENCE)
        monkeypatch.setattr(lease_module, "timeouts_for", lambda ttl: roomy._replace(**short))

    return shorten


def acquired(app, name="reaper"):
    """With no heartbeat, so that the test makes every renewal."""
    lease = app.lease(name, ttl=HOUR)
    lease.acquire()
    return lease


def expiry(engine, name="reaper"):
    return scalars(engine, sa.select(LeaseRecord.expires_at).where(LeaseRecord.name == name))


@contextmanager
def lock_held(engine, *names):
    """Hold leases' advisory locks, and give a function that lists who is waiting for them."""
    with engine.begin() as conn:
        for name in names:
            lease_service.lock(conn, name)
        pid = backend_pid(conn)
        yield lambda: blocked_by(engine, pid)


def left_in_a_transaction(engine):
    query = """SELECT pid FROM pg_stat_activity
               WHERE datname = current_database() AND state LIKE 'idle in transaction%'"""
    return scalars(engine, sa.text(query))


def test_a_held_lease_is_refused_until_it_is_released(app):
    with app.lease("reaper") as first:
        with pytest.raises(LeaseHeld, match="reaper"), app.lease("reaper"):
            pass
        with app.lease("another name"):
            pass
    with app.lease("reaper") as second:
        assert second.token > first.token


def test_one_lease_object_admits_one_block_at_a_time(app):
    lease = app.lease("reaper")
    with lease:
        token = lease.token
        with pytest.raises(LeaseHeld), lease:
            pass
        lease.renew()
    with lease:
        assert lease.token > token


def test_of_many_takers_at_once_one_wins(app, engine, threads):
    with lock_held(engine, "reaper") as waiters:
        takers = [threads.submit(acquired, app) for _ in range(4)]
        eventually(lambda: len(waiters()) == 4)
    refusals = [type(taker.exception()) for taker in takers]
    assert refusals.count(LeaseHeld) == 3
    assert refusals.count(type(None)) == 1


def test_an_error_in_the_block_releases_the_lease(app, engine):
    with pytest.raises(KeyError), app.lease("reaper") as lease:
        raise KeyError
    assert expiry(engine) == []
    with pytest.raises(LeaseLost):
        lease.renew()


def test_the_block_keeps_its_lease_alive(app, engine, bounds, monkeypatch):
    bounds()
    monkeypatch.setattr(Lease, "renew_every", 0.01)
    with app.lease("reaper"):
        for _ in range(3):
            eventually(lambda before=expiry(engine): expiry(engine) > before)  # noqa: B008


def test_moving_the_test_clock_expires_no_lease(app, clock):
    lease = acquired(app)
    clock.advance("2h")
    lease.renew()
    assert lease.is_proved


@pytest.mark.parametrize(
    ("name", "ttl", "complaint"),
    [("durable:prune", "30s", "reserved"), ("x", 30, "unit"), ("x", 0, "ttl"), ("", "30s", "name")],
)
def test_a_wrong_name_or_length_is_refused(app, name, ttl, complaint):
    with pytest.raises((ConfigurationError, ValueError), match=complaint):
        app.lease(name, ttl=ttl)


@pytest.mark.parametrize(
    ("ttl", "statement", "idle"), [("60s", "45s", "5s"), ("1h", "45s", "5s"), ("24s", "18s", "2s")]
)
def test_the_server_bounds_a_renewal_and_nothing_after_it(app, monkeypatch, ttl, statement, idle):
    def settings(conn):
        names = ("statement_timeout", "idle_in_transaction_session_timeout")
        return tuple(conn.scalar(sa.select(sa.func.current_setting(name))) for name in names)

    seen, renew = [], lease_service.renew
    monkeypatch.setattr(
        lease_service,
        "renew",
        lambda conn, *args: seen.append(settings(conn)) or renew(conn, *args),
    )
    with app.database.pool.transaction() as conn:
        before = settings(conn)
    with app.lease("reaper", ttl=ttl) as lease:
        lease.renew()
    assert seen[0] == (statement, idle)
    with app.database.pool.transaction() as conn:
        assert settings(conn) == before


def test_a_renewal_extends_the_lease_under_the_same_token(app, engine):
    lease = acquired(app)
    token, before = lease.token, expiry(engine)
    lease.renew()
    assert expiry(engine) > before
    assert lease.token == token


@pytest.mark.parametrize("taken_over", [False, True])
def test_a_renewal_after_expiry_reports_loss_and_changes_nothing(app, engine, taken_over):
    lease = acquired(app)
    with engine.begin() as conn:
        run_out(conn, "reaper")
    if taken_over:
        assert acquired(app).token > lease.token
    before = expiry(engine)
    with pytest.raises(LeaseLost):
        lease.renew()
    assert expiry(engine) == before
    assert not lease.is_proved


def test_a_stale_holder_cannot_release_its_successor(app, engine):
    with app.lease("reaper"):
        with engine.begin() as conn:
            run_out(conn, "reaper")
        successor = acquired(app)
    successor.renew()
    assert successor.is_proved


def test_a_lease_that_expires_while_its_renewal_waits_is_lost(app, engine, threads):
    lease = acquired(app)
    with engine.begin() as conn:
        assert lease_service.try_lock(conn, "reaper")
        renewal = threads.submit(lease.renew)
        eventually(lambda: blocked_by(engine, backend_pid(conn)))
        run_out(conn, "reaper")
    assert isinstance(renewal.exception(), LeaseLost)


def test_a_takeover_waits_for_a_renewal_under_way(app, engine, threads):
    lease = acquired(app)
    with engine.begin() as conn:
        assert lease_service.renew(conn, "reaper", lease.token)
        taker = threads.submit(acquired, app)
        eventually(lambda: blocked_by(engine, backend_pid(conn)))
    assert isinstance(taker.exception(), LeaseHeld)


def test_a_blocked_renewal_times_out_and_leaves_no_waiter(app, engine, threads, bounds):
    bounds(statement=1)
    lease = acquired(app)
    before = expiry(engine)
    with lock_held(engine, "reaper") as waiters:
        renewal = threads.submit(lease.renew)
        eventually(waiters)
        assert isinstance(renewal.exception(), LeaseTimeout)
        assert not isinstance(renewal.exception(), LeaseLost)
        assert waiters() == []
    with lock_held(engine, "reaper"):  # behind any renewal that was still queued
        assert expiry(engine) == before
    lease.renew()
    assert expiry(engine) > before


def test_blocked_renewals_that_fill_the_pool_all_give_it_back(app, engine, threads, bounds):
    bounds(statement=2)
    names = ["a", "b", "c"]
    with closing(app.database.new_pool(size=3)) as pool:
        leases = [Lease(pool, name, HOUR) for name in names]
        for lease in leases:
            lease.acquire()
        with lock_held(engine, *names) as waiters:
            renewals = [threads.submit(lease.renew) for lease in leases]
            eventually(lambda: len(waiters()) == 3)
            assert [type(each.exception()) for each in renewals] == [LeaseTimeout] * 3
            assert pool.engine.pool.checkedout() == 0
        assert left_in_a_transaction(engine) == []
        for lease in leases:
            lease.renew()


def test_a_renewal_that_gets_no_connection_times_out_and_never_writes(app, engine, bounds):
    bounds(connect=0.05)
    with closing(app.database.new_pool(size=1)) as pool:
        lease = Lease(pool, "reaper", HOUR)
        lease.acquire()
        before = expiry(engine)
        with pool.statement(), pytest.raises(LeaseTimeout):
            lease.renew()
        eventually(lambda: "durable-connect" not in [each.name for each in threading.enumerate()])
        assert pool.engine.pool.checkedout() == 0
        assert expiry(engine) == before


def test_the_server_ends_a_renewal_that_stalls_before_its_commit(app, engine, bounds, monkeypatch):
    def stall(conn, *args):
        renewed = renew(conn, *args)
        with lock_held(engine, "reaper"):  # free only once the server has ended the session
            return renewed

    bounds(idle=0.5)
    lease, renew = acquired(app), lease_service.renew
    before = expiry(engine)
    monkeypatch.setattr(lease_service, "renew", stall)
    with pytest.raises(LeaseTimeout):
        lease.renew()
    assert expiry(engine) == before


@pytest.mark.parametrize("by", ["its event", "abort()"])
def test_an_aborted_renewal_is_rolled_back(app, engine, threads, by):
    lease, abort = acquired(app), threading.Event()
    before = expiry(engine)
    with lock_held(engine, "reaper") as waiters:
        renewal = threads.submit(lease.renew, abort)
        eventually(waiters)
        abort.set() if by == "its event" else lease.abort()
    assert isinstance(renewal.exception(), LeaseAborted)
    assert expiry(engine) == before
    assert left_in_a_transaction(engine) == []


def test_an_interrupted_renewal_is_rolled_back_and_the_next_one_works(app, engine, monkeypatch):
    def interrupted(conn, *args):
        renew(conn, *args)
        raise KeyboardInterrupt

    lease, renew = acquired(app), lease_service.renew
    before = expiry(engine)
    with monkeypatch.context() as patch:
        patch.setattr(lease_service, "renew", interrupted)
        with pytest.raises(KeyboardInterrupt):
            lease.renew()
    assert expiry(engine) == before
    lease.renew()
    assert expiry(engine) > before


def test_callers_share_the_renewal_in_flight(app, engine, threads):
    lease = acquired(app)
    with lock_held(engine, "reaper") as waiters:
        renewals = [threads.submit(lease.renew, threading.Event()) for _ in range(5)]
        eventually(lambda: len(lease._aborts) == 5 and waiters())
        assert len(waiters()) == 1
    assert [each.result() for each in renewals] == [None] * 5


def test_a_renewal_on_a_connection_gone_silent_times_out_and_the_next_one_works(proxy, bounds):
    with closing(Durable(proxy.url)) as app:
        bounds(statement=1000, connect=1)
        lease = acquired(app)
        proxy.strand()
        with pytest.raises(LeaseTimeout):
            lease.renew()
        lease.renew()
        assert lease.is_proved


def test_a_renewal_whose_reply_never_comes_times_out(engine, proxy, threads, bounds):
    with closing(Durable(proxy.url)) as app:
        bounds(statement=1)
        lease = acquired(app)
        with lock_held(engine, "reaper") as waiters:
            renewal = threads.submit(lease.renew)
            eventually(waiters)
            proxy.strand()
        assert isinstance(renewal.exception(PATIENCE), LeaseTimeout)


def test_a_renewal_whose_commit_is_not_confirmed_authorises_nothing(proxy):
    with closing(Durable(proxy.url)) as app:
        lease = acquired(app)
        proxy.lose_reply(b"COMMIT")
        with pytest.raises(LeaseError) as raised:
            lease.renew()
        assert not isinstance(raised.value, LeaseLost)
        lease.renew()
