"""While a session holds an old snapshot, a worker starts its scans past the dead entries."""

import random
import threading
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from durable import EntityContext, Invocation
from durable.runtime.worker import drain as draining
from durable.runtime.worker import floors as keeping
from durable.runtime.worker.connections import worker_pool
from durable.runtime.worker.floors import FloorKeeper
from durable.services.entities.lines import lines_to_advance
from durable.services.events.deliver import deliver_events
from durable.services.executions.deadlines import overdue
from durable.services.executions.wake import TIMERS
from durable.services.runs.claim import claim
from durable.services.runs.fairness import Cursors
from durable.services.workers.fronts import find_fronts
from durable.services.workers.poll import poll_work
from durable.sql.floors import NO_FLOORS, Segment
from durable.sql.ids import first_id_at
from tests.support.barriers import PATIENCE, eventually
from tests.support.blocks import blocks_read

LONG_AGO = datetime(2001, 1, 1, tzinfo=UTC)
TURNS_BLOCKS = sa.text(
    "SELECT pg_stat_get_xact_blocks_fetched('durable.executions_turns'::regclass)"
)


@dataclass
class Till:
    rung: int = 0


@pytest.fixture
def pool(app):
    with closing(worker_pool(app, timedelta(minutes=1))) as pool:
        yield pool


@pytest.fixture
def old_snapshot(app, engine):
    with engine.connect().execution_options(isolation_level="REPEATABLE READ") as conn:
        conn.exec_driver_sql("SELECT 1")
        yield


@pytest.fixture
def front_costs(monkeypatch):
    """The seconds that a look from the front seems to take. Any other takes none."""
    cost = [0.004]

    def timed(conn, queues, tasks, start, known):
        return find_fronts(conn, queues, tasks, start, known)._replace(took=0 if start else cost[0])

    monkeypatch.setattr(keeping, "find_fronts", timed)
    return cost


@pytest.fixture
def would_claim(pool, puppeteer):
    def would_claim(floors, queues=("q",), tasks=("job",), limit=100, cursors=None):
        with pool.transaction() as conn:
            claimant = puppeteer.claimant._replace(queues=list(queues))
            claims = claim(conn, claimant, 1, tasks, limit, cursors=cursors, floors=floors)
            conn.rollback()
        return [each.id for each in claims]

    return would_claim


@pytest.mark.parametrize("seed", range(3))
def test_floors_hide_nothing_that_was_there_or_comes_later(app, engine, pool, would_claim, seed):
    rng, queues, tasks = random.Random(seed), ["p", "q"], ["a", "b", "b.c", "d", "é"]

    def add(count):
        for _ in range(count):
            priority = rng.choice([0, 0, 0, -5, 7, 2**31 - 1, 1 - 2**31])
            handle = app.invoke(
                rng.choice([*tasks, "c", "unserved"]),
                **{"queue": rng.choice([*queues, "other"]), "priority": priority},
                group=rng.choice([None, None, "x", "y"]),
            )
            if rng.random() < 0.2:
                app.cancel(handle)
        with engine.begin() as conn:
            conn.exec_driver_sql("UPDATE durable.executions SET resuming = hashtext(id::text) > 0")

    floors = NO_FLOORS
    for _ in range(4):
        add(rng.randint(1, 12))
        start = rng.choice([NO_FLOORS, floors])
        floors = find_fronts(pool, queues, tasks, start, floors).places
        add(rng.randint(0, 12))
        for limit in (1, 5, 100):
            assert would_claim(floors, queues, tasks, limit) == (
                would_claim(NO_FLOORS, queues, tasks, limit)
            )
        rotation = would_claim(floors, queues, tasks, cursors=Cursors())
        assert sorted(rotation) == sorted(would_claim(NO_FLOORS, queues, tasks))
    assert rotation


@pytest.mark.slow
def test_no_scan_reads_the_dead_entries_below_its_floor(
    app, drain, clock, pool, puppeteer, old_snapshot
):
    @app.task(queue="q")
    def job(ctx):
        ctx.emit("said", "done")

    @app.entity("till", Till).task(queue="q")
    def ring(ctx: EntityContext[Till]):
        ctx.state.rung += 1

    def blocks(scan, floors):
        return blocks_read(pool, lambda conn: scan(conn, floors))

    claimant, tasks = puppeteer.claimant._replace(queues=["q"]), list(app.tasks)
    for priority in (0, 5):
        app.invoke_many(job, [None] * 400, delay="1ms", deadline="1h", priority=priority)
    app.invoke_many(ring, [Invocation(None, entity_id=n) for n in range(800)])
    drain(), clock.advance("2h")
    app.invoke(job, priority=5), app.invoke(job)
    scans = {
        "claim": lambda conn, floors: claim(conn, claimant, 1, tasks, 1, floors=floors),
        "poll": lambda conn, floors: poll_work(conn, [], None, floors),
        "timers": lambda conn, floors: TIMERS.find(conn, (), floors),
        "deadlines": lambda conn, floors: overdue(conn, (), floors),
        "lines": lambda conn, floors: lines_to_advance(conn, (), floors),
        "events": deliver_events,
    }
    known = find_fronts(pool, ["q"], tasks, NO_FLOORS, NO_FLOORS).places
    floors = find_fronts(pool, ["q"], tasks, NO_FLOORS, known).places
    saved = {name: blocks(it, NO_FLOORS) - blocks(it, floors) for name, it in scans.items()}

    assert {name for name, count in saved.items() if count < 10} == set()


def test_a_rotation_does_not_read_through_each_groups_dead_entries(
    app, engine, pool, puppeteer, old_snapshot
):
    def add(count):
        jobs = [Invocation(None, group=str(number % 3)) for number in range(count)]
        app.invoke_many("job", jobs, queue="q")

    def blocks():
        floors = find_fronts(pool, ["q"], ["job"], NO_FLOORS, NO_FLOORS).places
        claimant = puppeteer.claimant._replace(queues=["q"])
        for _ in range(3):  # the first are planned
            with pool.transaction() as conn:
                before = conn.scalar(TURNS_BLOCKS)
                assert (
                    len(claim(conn, claimant, 1, ["job"], 3, cursors=Cursors(), floors=floors)) == 3
                )
                read = conn.scalar(TURNS_BLOCKS) - before
                conn.rollback()
        return read

    add(9000)
    with_none_dead = blocks()
    with engine.begin() as conn:
        conn.exec_driver_sql("UPDATE durable.executions SET ready = false")
    add(3)

    assert blocks() < with_none_dead + 10


def test_a_floor_is_lowered_to_what_appears_below_it(app, engine, pool, would_claim, front_costs):
    keeper, lowered = FloorKeeper(pool, ["q"], ["job"]), []
    keeper.on_lowered = lambda: lowered.append(True)
    front_costs[0] = 0.9  # so the front is looked at every 30 seconds
    with engine.begin() as slow:
        app.cancel(app.invoke("job", queue="q"))
        keeper.look(0), keeper.look(1), keeper.look(2), keeper.look(3)
        late = app.invoke("job", queue="q", session=slow)
        keeper.look(23), keeper.look(24), keeper.look(24.3), keeper.look(24.4)
    ancient = app.invoke("job", queue="q", run_at=LONG_AGO)
    assert (would_claim(keeper.floors), lowered) == ([], [])

    keeper.look(25)
    assert (would_claim(keeper.floors), lowered) == ([late.id], [True])
    keeper.look(32)
    assert would_claim(keeper.floors) == [ancient.id, late.id]


def test_there_are_floors_only_while_they_save_time(app, pool, front_costs):
    keeper, seen = FloorKeeper(pool, ["q"], ["job"]), []
    for second, cost in enumerate([0, 0.9, 0, 0, 0.004, 0.004, 0.004, 0, 0]):
        front_costs[0] = cost
        keeper.look(100.0 * second), keeper.look(100.0 * second + 0.1)
        seen.append(bool(keeper.floors))
    assert seen == [False, False, False, False, False, True, True, False, False]


def test_every_kind_of_work_goes_on_above_floors_and_below(
    app, engine, start_worker, front_costs, monkeypatch
):
    @app.entity("till", Till).task
    def ring(ctx: EntityContext[Till]):
        ctx.state.rung += 1
        return ctx.state.rung

    @app.task
    def order(ctx):
        ctx.sleep("nap", "1ms")
        ctx.wait_for_event("paid", "paid")
        return ctx.invoke_and_wait("ring", ring, entity_id=1)

    def publish(keeper, floors):
        published.append(floors)
        real(keeper, floors)

    published, real = [], FloorKeeper._publish
    monkeypatch.setattr(FloorKeeper, "_publish", publish)
    monkeypatch.setattr(keeping, "_IDLE_TICK", 0.01)
    with engine.begin() as slow:
        handles = [app.invoke(order, session=slow), app.invoke(ring, entity_id=1, session=slow)]
        start_worker()
        handles.append(app.invoke(order))
        app.emit("paid", session=slow)
        assert app.invoke(ring, entity_id=1).result(f"{PATIENCE}s") == 1
        eventually(lambda: sum(map(bool, published)) > 4)
    handles.append(app.invoke(ring, entity_id=1, run_at=LONG_AGO))

    assert sorted(it.result(f"{PATIENCE}s") for it in handles) == [2, 3, 4, 5]


def test_a_look_that_stalls_by_chance_does_not_put_the_next_one_off(
    app, pool, would_claim, front_costs
):
    keeper = FloorKeeper(pool, ["q"], ["job"])
    app.cancel(app.invoke("job", queue="q"))
    keeper.look(0), keeper.look(1), keeper.look(2), keeper.look(2.1)
    front_costs[0] = 20
    keeper.look(3)
    front_costs[0] = 0.004
    ancient = app.invoke("job", queue="q", run_at=LONG_AGO)
    assert would_claim(keeper.floors) == []

    keeper.look(24)
    assert would_claim(keeper.floors) == [ancient.id]


def test_a_look_that_fails_is_reported_and_takes_the_floors_away(pool, monkeypatch, caplog):
    def fail(*_):
        stopping.set()
        raise ValueError("year 20000 is out of range")

    keeper, stopping = FloorKeeper(pool, ["q"], ["job"]), threading.Event()
    keeper._publish({"timers": LONG_AGO})
    monkeypatch.setattr(keeping, "find_fronts", fail)
    monkeypatch.setattr(keeping, "_IDLE_TICK", 0)
    keeper.run(stopping)

    assert not keeper.floors
    assert "year 20000" in caplog.text


@pytest.mark.parametrize("kind", ["execution", "call", "timer", "deadline", "event"])
def test_a_drain_leaves_nothing_below_a_floor(app, drain, clock, monkeypatch, kind):
    @app.task(queue="q")
    def job(ctx, waits=False):
        if waits:
            ctx.wait_for_event("paid", "paid")

    @app.entity("till", Till).task(queue="q")
    def ring(ctx: EntityContext[Till]):
        ctx.state.rung += 1

    def start_with_floors(keeper, *args):
        real(keeper, *args)
        keeper._publish(floors)

    handle = {
        "execution": lambda: app.invoke(job),
        "call": lambda: app.invoke(ring, entity_id=1),
        "timer": lambda: app.invoke(job, delay="1h"),
        "deadline": lambda: app.invoke(job, True, deadline="1h"),
        "event": lambda: app.invoke(job, True),
    }[kind]()
    if kind in ("deadline", "event"):
        drain()
    if kind == "event":
        app.emit("paid")
    clock.advance("2h")
    far_off, real = datetime(3000, 1, 1, tzinfo=UTC), FloorKeeper.__init__
    floors = dict.fromkeys(["timers", "deadlines", "arrivals"], far_off)
    floors |= {"events": first_id_at(far_off), Segment("q", "job", 0, 0): (far_off, handle.id)}
    monkeypatch.setattr(FloorKeeper, "__init__", start_with_floors)
    monkeypatch.setattr(FloorKeeper, "look", lambda *_: None)  # the next is a long way off
    monkeypatch.setattr(draining, "_PATIENCE", 0.5)
    # As when the claim is answered before the drain's thread runs again.
    monkeypatch.setattr(draining.Drain, "_wait_until", lambda _, holds: eventually(holds))

    drain()

    assert app.get_execution(handle).ended_at
