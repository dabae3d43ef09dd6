"""A scan of a limit's line starts past the tickets that it has served, and keeps their order."""

import random
from collections import Counter
from contextlib import closing
from datetime import timedelta
from uuid import uuid4

import pytest
import sqlalchemy as sa

from durable.limits import Limit
from durable.models import Execution, LimitRecord, Permit
from durable.runtime.worker.connections import worker_pool
from durable.services import clock
from durable.services.executions.fence import Fence
from durable.services.permits.grant import Ask, Decision, GiveBack, check_due, decide
from durable.services.permits.room import count_ahead, read_rooms
from tests.support.blocks import blocks_read

ONE_AT_A_TIME = Limit("scarce", None, 1)
WAITING = sa.select(Permit).where(Permit.offered_at.is_(None)).order_by(Permit.id)
OFFERED = sa.select(Permit).where(Permit.offered_at.is_not(None), Permit.try_id.is_(None))


def ask(puppet, limit=ONE_AT_A_TIME, key="step"):
    return Ask(Fence(puppet.id, puppet.token), limit, key, key, uuid4())


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 6))]
)
@pytest.mark.slow
def test_each_group_is_listed_whole_and_oldest_first(engine, puppeteer, seed):
    rng, limit, groups = random.Random(seed), Limit("scarce", None, 2), "aaab"[: 3 + seed % 2]
    asks, group_of, held, seen = {}, {}, [], Counter()

    def send(conn, request):
        [answer], _ = decide(conn, [request])
        if answer is Decision.GRANTED:
            held.append(request)
        return answer

    for _ in range(200):
        with engine.begin() as conn, engine.begin() as caller:
            offered, waiting = conn.execute(OFFERED).all(), conn.execute(WAITING).all()
            if waiting and rng.random() < 0.25:  # so that the oldest are passed over
                first = Execution.id == waiting[0].execution_id
                caller.execute(sa.select(Execution.id).where(first).with_for_update())
            move = rng.random()
            if move < 0.3 and held:
                send(conn, GiveBack(held.pop(rng.randrange(len(held)))))
            elif move < 0.6 and offered:
                seen[send(conn, asks[rng.choice(offered).execution_id])] += 1
            elif move < 0.7:  # the offers lapse
                clock.advance(conn, timedelta(seconds=11))
                check_due(conn)
            else:
                puppet = puppeteer.running(group=(group := rng.choice(groups)))
                asks[puppet.id], group_of[puppet.id] = ask(puppet, limit), group
                send(conn, asks[puppet.id])

            listed = read_rooms(conn, [limit], spare=1000)[limit.id].waiting
            stored = conn.execute(WAITING).all()
            for group in set(groups):
                ids = [
                    [t.id for t in it if group_of[t.execution_id] == group]
                    for it in (listed, stored)
                ]
                assert ids[0] == ids[1]
    assert seen[Decision.GRANTED]
    assert seen[Decision.WAIT]


def test_a_ticket_below_the_floor_is_served_before_the_line_is_closed(engine, puppeteer):
    holder, hidden, last = (ask(puppeteer.running()) for _ in range(3))
    with engine.begin() as conn:
        decide(conn, [holder, hidden, last])
        ticket = conn.execute(WAITING).first().id
        # As when a worker of the last release puts it back in line.
        conn.execute(sa.update(LimitRecord).values(last_served=ticket))
        assert count_ahead(conn, ONE_AT_A_TIME.id, ticket, 10) == 1

        decide(conn, [GiveBack(holder)])
        assert decide(conn, [last])[0] == [Decision.GRANTED]
        decide(conn, [GiveBack(last)])

        assert [it.id for it in conn.execute(OFFERED)] == [ticket]
        check_due(conn)
        assert conn.scalars(sa.select(LimitRecord.id)).all() == []


def test_a_line_with_a_ticket_below_its_floor_is_checked_again(engine, puppeteer):
    holder, hidden, last = (ask(puppeteer.running()) for _ in range(3))
    with engine.begin() as conn:
        decide(conn, [holder, hidden, last])
        conn.execute(sa.update(LimitRecord).values(last_served=conn.execute(WAITING).first().id))
        decide(conn, [GiveBack(holder)])  # the last gets the offer, and never comes for it

        clock.advance(conn, timedelta(seconds=11))
        check_due(conn)

        assert conn.execute(WAITING).all() == []


def test_a_line_that_was_read_whole_is_closed_with_its_last_offer(engine, puppeteer):
    holder, only = (ask(puppeteer.running()) for _ in range(2))
    with engine.begin() as conn:
        decide(conn, [holder])
        decide(conn, [only])

        decide(conn, [GiveBack(holder)])

        assert conn.scalars(sa.select(LimitRecord.id)).all() == []


def test_a_look_at_the_line_does_not_read_the_tickets_that_have_been_served(app, engine, puppeteer):
    wide = Limit("wide", None, 200)

    def serve(rounds):
        """Each round serves 200 steps from the line, and puts 200 more in it."""
        for _ in range(rounds):
            puppet = puppeteer.running()
            batches.append([ask(puppet, wide, str(n)) for n in range(200)])
            with pool.transaction() as conn:
                decide(conn, batches[-1])
                if len(batches) > 2:
                    decide(conn, list(map(GiveBack, batches.pop(0))))
                    assert set(decide(conn, batches[0])[0]) == {Decision.GRANTED}
                clock.advance(conn, timedelta(seconds=1))
        return blocks_read(pool, lambda conn: count_ahead(conn, wide.id, 0, 1))

    batches, snapshot = [], engine.connect().execution_options(isolation_level="REPEATABLE READ")
    with closing(worker_pool(app, timedelta(minutes=1))) as pool, snapshot:
        snapshot.exec_driver_sql("SELECT 1")
        before, after = serve(4), serve(12)

    assert after - before < 25
