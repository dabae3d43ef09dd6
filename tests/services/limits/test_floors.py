"""A count of a limit's holders starts past the dead entries, and misses nobody."""

import random
from collections import Counter
from contextlib import closing
from datetime import timedelta
from uuid import uuid4

import pytest
import sqlalchemy as sa

from durable.limits import Limit
from durable.models import LimitRecord
from durable.runtime.worker.connections import worker_pool
from durable.services import clock
from durable.services.executions.fence import Fence
from durable.services.limits import floors as flooring
from durable.services.limits.floors import HolderFloors
from durable.services.permits.grant import Ask, Decision, GiveBack, decide
from durable.services.permits.room import read_rooms
from durable.services.runs.admission import Limiter
from durable.services.runs.room import read_task_rooms
from durable.services.workers.register import register_tasks
from durable.sql.expressions import NOW
from durable.tasks import Limits
from tests.support.blocks import blocks_read

SHARED = Limit("shared", None, 10_000)
LIMITS = {"puppet": Limits(concurrency=10_000)}


def ask(puppet, key="step"):
    return Ask(Fence(puppet.id, puppet.token), SHARED, key, key, uuid4())


def counts(conn, floors):
    task = read_task_rooms(conn, LIMITS, floors)["puppet"].whole
    return task.running, read_rooms(conn, [SHARED], floors=floors)[SHARED.id].allowance.running


@pytest.mark.parametrize("seed", range(4))
def test_no_holder_is_missed_as_holders_come_and_go(engine, puppeteer, seed):
    rng, counters, held, seen = random.Random(seed), [HolderFloors(), HolderFloors()], [], Counter()
    with engine.begin() as conn:
        clock.advance(conn, -timedelta(days=9))  # no floor is later than the real time
    for _ in range(60):
        if held and rng.random() < 0.45:
            puppeteer.settle(held.pop(rng.randrange(len(held))).completion())
        else:
            held.append(puppeteer.running(group=rng.choice([None, "a", "b"])))
            with engine.begin() as conn:
                assert decide(conn, [ask(held[-1])], rng.choice(counters))[0] == [Decision.GRANTED]
        with engine.begin() as conn:
            if rng.random() < 0.6:
                assert counts(conn, rng.choice(counters)) == (len(held), len(held))
                seen[len(held)] += 1
            clock.advance(conn, timedelta(seconds=rng.choice([0, 60, 3600])))
    assert len(seen) > 2


@pytest.mark.parametrize("ahead", [timedelta(0), timedelta(hours=1)])
def test_a_holder_is_counted_after_the_clock_has_been_set_back(engine, puppeteer, ahead):
    floors = HolderFloors()
    with engine.begin() as conn:
        clock.advance(conn, ahead)
        assert counts(conn, floors) == (0, 0)
        clock.advance(conn, -timedelta(hours=1))
    puppet = puppeteer.running()
    with engine.begin() as conn:
        decide(conn, [ask(puppet)])
        clock.advance(conn, ahead)
        assert [counts(conn, floors) for _ in range(2)] == [(1, 1), (1, 1)]


def test_an_ask_that_is_sent_again_has_one_ticket_and_the_same_answer(engine, puppeteer):
    floors, one = HolderFloors(), Limit("one", None, 1)
    asks = [ask(puppeteer.running())._replace(limit=one) for _ in range(2)]
    for ending in ("rollback", "commit", "commit"):
        with engine.connect() as conn:
            assert decide(conn, asks, floors)[0] == [Decision.GRANTED, Decision.WAIT]
            assert conn.exec_driver_sql("SELECT count(*) FROM durable.permits").scalar() == 2
            getattr(conn, ending)()


def test_a_claim_of_the_last_release_is_counted(engine, puppeteer):
    floors = HolderFloors()
    with engine.begin() as conn:
        clock.advance(conn, -timedelta(hours=1))
    puppeteer.running()
    with engine.begin() as conn:
        conn.exec_driver_sql("UPDATE durable.executions SET claimed_at = NULL")
        clock.advance(conn, timedelta(hours=1))
        assert [counts(conn, floors)[0] for _ in range(3)] == [1, 1, 1]


def test_a_slow_claim_that_took_no_lock_is_counted_once_the_floors_are_forgotten(
    app, engine, puppeteer, monkeypatch
):
    floors, handle = HolderFloors(), app.invoke("puppet", queue="stage")
    with engine.begin() as slow:
        puppeteer.claim(slow, handle.id)
        slow.exec_driver_sql("UPDATE durable.executions SET claimed_at = now() - interval '1h'")
        with engine.begin() as conn:
            assert counts(conn, floors)[0] == 0

    later = flooring.time.monotonic() + flooring._KEPT_FOR
    monkeypatch.setattr(flooring, "time", type("Later", (), {"monotonic": lambda: later}))
    with engine.begin() as conn:
        assert counts(conn, floors)[0] == 1


def test_admitting_and_granting_do_not_read_the_dead_entries_of_past_holders(
    app, engine, puppeteer, monkeypatch
):
    monkeypatch.setattr(flooring, "_KEPT_FOR", 3600)
    app.task(lambda ctx: None, name="puppet", queue="stage")
    with engine.begin() as conn:
        register_tasks(conn, [], app.tasks)
        clock.advance(conn, -timedelta(hours=1))
    limiter, floors = Limiter(["stage"], LIMITS), HolderFloors()

    def come_and_go(count):
        handles = app.invoke_many("puppet", [None] * count, priority=-1)
        with pool.transaction() as conn:
            puppets = [puppeteer.claim(conn, each.id) for each in handles]
            asks = [ask(each, str(n)) for each in puppets for n in range(10)]
            assert set(decide(conn, asks, floors)[0]) == {Decision.GRANTED}
        with pool.transaction() as conn:
            decide(conn, list(map(GiveBack, asks)), floors)
            puppeteer.settle(*(each.completion() for each in puppets), conn=conn)
            # A floor sinks by the real time that a count takes, and a busy machine is slow.
            clock.advance(conn, timedelta(minutes=1))

    def both():
        asker = puppeteer.running()
        admitting = blocks_read(pool, lambda conn: limiter.admit(conn, 1))
        granting = blocks_read(pool, lambda conn: decide(conn, [ask(asker)], floors))
        puppeteer.settle(asker.completion())
        return admitting, granting

    app.invoke("puppet")
    snapshot = engine.connect().execution_options(isolation_level="REPEATABLE READ")
    with closing(worker_pool(app, timedelta(minutes=1))) as pool, snapshot:
        snapshot.exec_driver_sql("SELECT 1")
        come_and_go(50)
        before = both()
        come_and_go(600)
        after = both()

    assert [late - early < 15 for early, late in zip(before, after, strict=True)] == [True, True]


def test_a_lines_row_gains_a_version_only_as_its_check_draws_near(engine, puppeteer):
    scarce, versions = Limit("scarce", None, 1), set()
    asks = [ask(puppeteer.running())._replace(limit=scarce) for _ in range(30)]
    row = sa.select(sa.column("ctid"), LimitRecord.check_at, NOW)
    with engine.begin() as conn:
        decide(conn, asks[:2])
        began = conn.scalar(sa.select(NOW))
        for n, each in enumerate(asks[2:]):
            assert decide(conn, [each])[0] == [Decision.WAIT]
            version, check_at, now = conn.execute(row).one()
            assert check_at <= now + timedelta(seconds=1)
            versions.add(version)
            if n == 20:
                clock.advance(conn, timedelta(seconds=2))
    assert 2 <= len(versions) <= 2 + (now - began) / timedelta(seconds=0.5)
    assert check_at > began + timedelta(seconds=2)
