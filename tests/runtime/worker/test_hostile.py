"""Hostile names, errors and values beside ordinary work, on a worker that must never exit."""

import random
from contextlib import suppress
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from durable import DurableError, Retry, Worker
from durable.models import Execution, Schedule

pytestmark = pytest.mark.both_drivers(slow=True)

LONGEST = ["".join(chr(0x20000 + n * step % 40_000) for n in range(255)) for step in (613, 7919)]
NAMES = [
    *LONGEST,
    *("", " ", " x ", "\x00", "\ud800", "x" * 256, "€", "\x1b[2J\n", "NULL", "{a,b}", "\\", "%s"),
    *("'; DROP TABLE durable.steps; --", "%(p_id)s", "$1", '"', 7, None),
]
CRONS = [
    "* * * * *",
    "*/90 * * * *",
    "0 9 * * * *",
    "0 0 31 2 *",
    "59-1 * * * *",
    "²-³ * * * *",
    "",
]
ZONES = ["UTC", "UTC", "Mars/Olympus", "../zone", "\x00"]


class Evasive(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError

    __repr__ = __str__


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def circular():
    value = []
    value.append(value)
    return value


VALUES = [
    *(lambda name=name: name for name in ("\x00", "\ud800", "x" * 300_000, LONGEST[0])),
    *(lambda depth=depth: nested(depth) for depth in (90, 5000)),
    circular,
    object,
    Unspeakable,
    lambda: 10**5000,
    lambda: float("nan"),
    lambda: {"$durable": "tuple"},
    lambda: {"\x00": {1: b"\xff"}},
    lambda: datetime.max.replace(tzinfo=UTC),
]
ERRORS = [
    *(Evasive, Unspeakable, SystemExit, KeyboardInterrupt, GeneratorExit, MemoryError),
    *(lambda value=value: ValueError(value()) for value in VALUES),
    lambda: ExceptionGroup("\x00", [Evasive(), Unspeakable()]),
    lambda: sa.exc.OperationalError("\ud800", None, Unspeakable()),
]


def options(rng):
    choices = {
        "group": rng.choice(NAMES),
        "dedupe_key": rng.choice(NAMES),
        "meta": {"k": rng.choice(VALUES)()},
        "delay": "1ms",
        "priority": rng.choice([2**31 - 1, 1 - 2**31, 2**31]),
    }
    return {name: choices[name] for name in rng.sample(sorted(choices), rng.randrange(3))}


def throw(error):
    raise error


def misbehave(ctx, seed):
    rng = random.Random(seed)
    key, name = rng.choice([*NAMES, *["plain"] * 20]), rng.choice(NAMES)
    value, error = rng.choice(VALUES), rng.choice(ERRORS)
    return rng.choice(
        [
            value,
            lambda: throw(error()),
            lambda: ctx.step(key, value),
            lambda: ctx.step(key, lambda: throw(error())),
            lambda: ctx.emit(key, rng.choice(["heard", name]), value()),
            lambda: ctx.wait_for_event(key, name, match={name: value()}, timeout="1ms"),
            lambda: ctx.invoke(key, rng.choice([LONGEST[0], name]), value(), **options(rng)).id,
        ]
    )()


@pytest.mark.parametrize("seed", range(2))
def test_ordinary_work_completes_beside_hostile_work(app, engine, clock, seed):
    rng, once = random.Random(seed), Retry(attempts=1)
    odd = app.task(lambda ctx, value=None: value, name=LONGEST[0], queue=LONGEST[1], retry=once)
    app.task(lambda ctx, value=None: value, name="listener", on_event="heard", retry=once)
    app.task(misbehave, retry=once)

    @app.task
    def ordinary(ctx, number):
        doubled = ctx.step("double", lambda: 2 * number)
        ctx.sleep("nap", "1s")
        return doubled + ctx.wait_for_event("go", "go", match={"n": number})["n"]

    def hostile_calls():
        name, value = rng.choice(NAMES), rng.choice([*VALUES, *[str] * 8])()
        when = {"cron": rng.choice(CRONS), "timezone": rng.choice(ZONES)}
        yield lambda: app.invoke(rng.choice([odd, name]), value, **options(rng))
        yield lambda: app.emit(rng.choice(["heard", name]), value, dedupe_key=rng.choice(NAMES))
        yield lambda: app.schedule(name, odd, value, **when)

    app.schedule("in a lost zone", odd, cron="* * * * *")
    with engine.begin() as conn:
        conn.execute(sa.update(Schedule).values(timezone="Mars/Olympus"))
    handles = []
    with Worker(app, poll_interval="50ms") as worker:  # which raises if it has failed
        for number in range(40):
            handles.append(app.invoke(ordinary, number))
            app.emit("go", {"n": number})
            app.invoke_many("misbehave", [rng.getrandbits(32) for _ in range(3)])
            for call in hostile_calls():
                with suppress(DurableError):  # a refusal is fine, and any other error is not
                    call()
        for _ in range(2):
            clock.advance("1m")
            worker.drain()
        assert [each.result("0s") for each in handles] == [3 * n for n in range(40)]

    with engine.connect() as conn:
        hostile = sa.select(Execution.status).where(Execution.task == "misbehave")
        assert (
            {"completed", "failed"}
            <= set(conn.scalars(hostile))
            <= {"completed", "failed", "pending"}
        )
        assert conn.scalar(sa.select(sa.func.max(Execution.losses))) == 0
