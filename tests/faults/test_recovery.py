"""The sweep, one statement at a time."""

import time
import uuid
from datetime import timedelta
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from durable import Status
from durable.models import Execution, LeaseRecord
from durable.runtime.worker import heartbeat as heartbeat_module
from durable.runtime.worker.heartbeat import Heartbeat
from durable.services import leases
from durable.services.executions.fence import Fence, Verdict
from durable.services.executions.finish import Ending
from durable.services.runs.claim import Claimant, claim
from durable.services.runs.settle import settle
from durable.services.steps.save import lock_claim
from durable.services.workers import rescue
from tests.faults.shop import claimed, run_out, scalars, take_over
from tests.support.barriers import backend_pid, blocked_by, eventually

HOUR = timedelta(hours=1)


@pytest.fixture
def claims(app, engine):
    """Have a worker that does not exist claim some new executions."""

    @app.task
    def job(ctx):
        pass

    def make(count=1, losses=0):
        app.invoke_many(job, [None] * count)
        worker_id = uuid.uuid4()
        claimant = Claimant(worker_id, rescue.worker_lease(worker_id), ["default"])
        with engine.begin() as conn:
            conn.execute(sa.update(Execution).values(losses=losses))
            leases.acquire(conn, claimant.lease_name, uuid.uuid4(), HOUR)
            return claimant, claim(conn, claimant, 1, ["job"], count)

    return make


def complete(conn, held):
    return settle(conn, [Ending(held.id, Status.COMPLETED, held.token, "1")]).verdicts


def expire(engine, claimant):
    with engine.begin() as conn:
        run_out(conn, claimant.lease_name)


def sweep(engine, claimant):
    with engine.begin() as conn:
        return rescue.recover(conn, claimant.worker_id, None)


def test_a_live_workers_claims_are_left_alone(engine, claims):
    owner, [held] = claims()
    assert sweep(engine, owner) == 0
    assert claimed(engine) == [held.id]


def test_a_worker_whose_lease_has_run_out_claims_nothing(app, engine, claims):
    owner, _ = claims()
    app.invoke("job")
    expire(engine, owner)
    with engine.begin() as conn:
        assert claim(conn, owner, 2, ["job"], 1) == []


@pytest.mark.parametrize("losses", [0, rescue.MAX_LOSSES])
def test_a_completion_between_the_sweeps_read_and_its_write_stands(
    app, engine, claims, monkeypatch, losses
):
    def finish_first(conn, *args):
        with engine.begin() as other:
            assert complete(other, held) == [Verdict.OK]
        return settle(conn, *args)

    owner, [held] = claims(losses=losses)
    expire(engine, owner)
    monkeypatch.setattr(rescue, "settle", finish_first)
    assert sweep(engine, owner) == 0
    assert app.get_execution(held.id).status == Status.COMPLETED


def test_a_completion_after_the_sweep_is_refused(app, engine, claims):
    owner, [held] = claims()
    with engine.begin() as conn:
        assert take_over(conn, owner.worker_id) == 1
    with engine.begin() as conn:
        assert complete(conn, held) == [Verdict.GONE]
    assert app.get_execution(held.id).status == Status.PENDING


def test_three_sweepers_free_a_claim_once_and_spare_its_new_owner(app, engine, claims):
    owner, [held] = claims()
    expire(engine, owner)
    with engine.begin() as first, engine.begin() as second, engine.begin() as third:
        for sweeper in (first, second, third):
            assert rescue.dead_workers(sweeper, None) == [owner.worker_id]
        assert rescue.recover(first, owner.worker_id, None) == 1
        assert rescue.recover(second, owner.worker_id, None) == 0
        first.commit()
        heir = Claimant(uuid.uuid4(), "heir", ["default"])
        with engine.begin() as conn:
            leases.acquire(conn, "heir", uuid.uuid4(), HOUR)
            assert [each.id for each in claim(conn, heir, 2, ["job"], 5)] == [held.id]
        assert rescue.recover(third, owner.worker_id, None) == 0
    execution = app.get_execution(held.id)
    assert (execution.worker_id, execution.losses, execution.attempts) == (heir.worker_id, 1, 0)


def test_a_busy_claim_waits_for_the_next_sweep_and_holds_up_no_other(engine, claims):
    owner, [busy, _] = claims(2)
    expire(engine, owner)
    with engine.begin() as holder:
        lock_claim(holder, Fence(busy.id, busy.token))
        assert sweep(engine, owner) == 1
    assert sweep(engine, owner) == 1
    assert scalars(engine, sa.select(LeaseRecord.name)) == []


def test_a_worker_that_comes_back_during_the_sweep_waits_for_its_end(engine, claims, threads):
    def come_back():
        with engine.begin() as conn:
            leases.acquire(conn, owner.lease_name, uuid.uuid4(), HOUR)
            return conn.scalars(sa.select(Execution.worker_id)).all()

    owner, _ = claims()
    with engine.begin() as conn:
        assert take_over(conn, owner.worker_id) == 1
        returning = threads.submit(come_back)
        eventually(lambda: blocked_by(engine, backend_pid(conn)))
    assert returning.result() == [None]


def test_a_worker_that_comes_back_before_the_sweep_keeps_its_claims(engine, claims):
    owner, [held] = claims()
    expire(engine, owner)
    with engine.begin() as conn:
        leases.acquire(conn, owner.lease_name, uuid.uuid4(), HOUR)
        assert sweep(engine, owner) == 0
    assert sweep(engine, owner) == 0
    assert claimed(engine) == [held.id]


def test_a_cancelled_execution_whose_worker_is_lost_ends_as_cancelled(app, engine, claims):
    owner, [held] = claims()
    assert app.cancel(held.id, reason="no longer wanted")
    with engine.begin() as conn:
        take_over(conn, owner.worker_id)
    execution = app.get_execution(held.id)
    assert (execution.status, execution.error) == (Status.CANCELLED, "no longer wanted")


@pytest.mark.parametrize(
    ("together", "losses_before", "status"),
    [(1, 3, "pending"), (1, 4, "failed"), (2, 4, "pending"), (2, 8, "pending"), (2, 9, "failed")],
)
def test_the_fifth_loss_fails_only_an_execution_that_had_its_worker_to_itself(
    engine, claims, together, losses_before, status
):
    owner, _ = claims(together, losses_before)
    with engine.begin() as conn:
        take_over(conn, owner.worker_id)
    assert scalars(engine, sa.select(Execution.status)) == [status] * together


def test_after_an_outage_the_others_get_one_of_their_leases_to_return(engine, claims):
    owner, _ = claims()
    uptime = sa.func.statement_timestamp() - sa.func.pg_postmaster_start_time()

    def is_dead(ttl, connected_for):
        with engine.begin() as conn:
            conn.execute(sa.update(LeaseRecord).values(ttl=ttl, expires_at=sa.func.now() - HOUR))
            return rescue.dead_workers(conn, connected_for) == [owner.worker_id]

    assert is_dead(uptime / 2, connected_for=None)
    assert not is_dead(uptime + HOUR, connected_for=None), "the server has only just started"
    assert not is_dead(uptime / 2, connected_for=0), "the sweeper has only just got through"
    assert is_dead(uptime / 2, connected_for=HOUR.total_seconds())


def test_a_renewal_that_comes_late_counts_as_an_outage(app, monkeypatch):
    skipped = 0
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + skipped)
    monkeypatch.setattr(heartbeat_module, "time", clock)
    heartbeat = Heartbeat(app.database.pool, "beat", HOUR, lambda conn: None, pytest.fail)
    heartbeat.begin()
    assert heartbeat.connected_for is None

    skipped = HOUR.total_seconds() * 0.6
    assert heartbeat.connected_for == 0
    monkeypatch.setattr(heartbeat._stopping, "wait", lambda pause, turns=[True, False]: turns.pop())
    heartbeat.run()
    assert 0 < heartbeat.connected_for < 60
    heartbeat.end(lambda conn: None)
