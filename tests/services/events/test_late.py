"""An event may commit after later ones have been read. It is still read once, and in its turn."""

import random
from itertools import count

import pytest
import sqlalchemy as sa

from durable import PermanentError
from durable.models import Event
from durable.services.events import consume
from durable.services.executions.fence import Verdict
from durable.services.executions.rewind import give_back
from tests.support.interleaving import every_interleaving

_numbers = count()


@pytest.fixture(autouse=True)
def bookmark_every_turn(monkeypatch):
    monkeypatch.setattr(consume, "_WORTH_A_BOOKMARK", 0)


@pytest.mark.parametrize("is_delivered", [False, True])
@pytest.mark.parametrize("is_addressed", [False, True])
def test_a_late_event_is_read_before_newer_ones(scene, engine, is_delivered, is_addressed):
    reader = scene.reader("paid")
    with engine.begin() as conn:
        scene.emit("paid", ["late"], to=reader.id if is_addressed else None, conn=conn)
        scene.emit("paid", range(4))
        reader.read_all()
    scene.emit("paid", ["next"])
    if is_delivered:
        scene.deliver_all()

    assert reader.read_all() == [0, 1, 2, 3, "late", "next"]


@pytest.mark.parametrize("turns_before", [1, 3])
def test_a_bookmark_that_moves_while_a_late_event_is_delivered_skips_nothing(
    scene, engine, turns_before
):
    def deliver():
        scene.deliver()
        return scene.is_delivered() or Verdict.BUSY

    def set_up():
        reader = scene.reader(event := f"event {next(_numbers)}")
        slow = engine.connect()
        scene.emit(event, ["late"], conn=slow)
        scene.emit(event, range(turns_before + 1))
        scene.deliver()
        for _ in range(turns_before):
            reader.evaluate()

        def check():
            scene.deliver_all()
            assert sorted(reader.read_all(), key=str) == [*range(turns_before + 1), "late"]

        return [reader.evaluate], [lambda: (slow.commit(), slow.close()), deliver], check

    every_interleaving(engine, set_up)


def test_random_commits_and_deliveries_give_each_reader_the_oldest_unread(scene, engine):
    rng, matches = random.Random(1), [None, {"a": 1}, {"a": 1, "b": 0}]
    readers = scene.readers("paid", matches)
    committed, uncommitted = [], []
    for n in range(250):
        move, which = rng.random(), rng.randrange(len(readers))
        if move < 0.3 and len(uncommitted) < 4:
            payload = {"n": n, "a": rng.choice([0, 1, 1]), "b": rng.choice([0, 0, 1])}
            to, conn = rng.choice([None, None, readers[which].id]), engine.connect()
            scene.emit("paid", [payload], to=to, conn=conn)
            uncommitted.append((conn, payload, to))
        elif move < 0.45 and uncommitted:
            conn, *event = uncommitted.pop(rng.choice([0, -1, -1, -1]))
            conn.commit()
            conn.close()
            committed.append(event)
        elif move < 0.55:
            scene.deliver()
        else:
            reader, match = readers[which], matches[which] or {}
            before = list(reader.taken)
            unread = [
                payload
                for payload, to in committed
                if to in (None, reader.id) and match.items() <= payload.items()
                if payload not in before
            ]
            reader.evaluate()
            assert reader.taken == before + sorted(unread, key=lambda each: each["n"])[:1]
    for conn, *_ in uncommitted:
        conn.close()

    order = [payload["n"] for payload in readers[0].taken]
    assert order != sorted(order)


def test_events_that_are_given_back_are_read_again(scene):
    reader = scene.reader("paid")
    scene.emit("paid", range(5))
    scene.deliver_all()
    reader.read_all()
    with scene.transaction() as conn:
        in_order = conn.scalars(sa.select(Event.id).order_by(Event.emitted_at, Event.id)).all()
        give_back(conn, reader.id, in_order[1:3])

    assert reader.read_all() == [0, 1, 2, 3, 4, 1, 2]


def test_a_retry_reads_again_what_its_forgotten_steps_took(app, drain):
    runs = []

    @app.task
    def loop(ctx):
        runs.append([ctx.wait_for_event(str(n), "paid", timeout=0) for n in range(5)])
        raise PermanentError

    handle = app.invoke(loop)
    for n in range(5):
        app.emit("paid", n)
    drain()
    app.retry(handle, from_step="1")
    drain()

    assert runs == [[0, 1, 2, 3, 4]] * 2
