"""Entities' timers: what they cost while they wait, and how quickly they fire."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import psutil

from benchmarks.support.machine import cpu_seconds
from benchmarks.support.sections import command
from benchmarks.support.stage import Stage, stage
from benchmarks.support.workers import RunFailed
from durable.local import LocalPostgres
from durable.services import clock

_TASKS = ("counter.add", "counter.subscribe", "counter.renew")
_IDLE_SECONDS = 65  # so as to include the chores that come once a minute
_COPY_THE_ONE = """
    INSERT INTO durable.entities
    SELECT name, n, state, version, updated_at FROM durable.entities, generate_series(2, {0}) n;
    INSERT INTO durable.schedules (name, declared, task, queue, cron, every, start, timezone,
        catch_up, defined_at, fired_through, next_at, seen_at, entity, entity_id, timer)
    SELECT 'timer:' || md5(n::text) || ':renewal', false, task, queue, cron, every, start, timezone,
        catch_up, defined_at, fired_through, next_at + n * interval '2s', seen_at, entity, n, timer
    FROM durable.schedules, generate_series(2, {0}) n
"""


def idle(postgres: LocalPostgres) -> Iterator[str]:
    """The share of a core that an idle worker and its server processes use, side by side."""
    ours = "SELECT array_agg(pid) FROM pg_stat_activity WHERE datname = current_database()"
    with ExitStack() as stack:
        sides = {}
        for count in (1, 1_000_000):
            on = stack.enter_context(stage(postgres))
            # It starts first, so that its plans are made while the table is empty.
            [worker] = stack.enter_context(on.workers(*_TASKS))
            start = datetime.now(UTC) + timedelta(days=1)
            on.app.invoke("counter.subscribe", start, entity_id=1).result()
            time.sleep(5)
            on.conn.execute(_COPY_THE_ONE.format(count).encode())
            sides[count] = [psutil.Process(worker.pid)], list(map(psutil.Process, on.ask(ours)))
        before = {count: [cpu_seconds(*side) for side in both] for count, both in sides.items()}
        time.sleep(_IDLE_SECONDS)
        for count, both in sides.items():
            in_worker, in_server = (
                (cpu_seconds(*side) - used) / _IDLE_SECONDS
                for side, used in zip(both, before[count], strict=True)
            )
            yield f"{count:,} set: worker {in_worker:.2%}, server {in_server:.2%}"


def _await_all(on: Stage, task: str, total: int) -> None:
    give_up = time.monotonic() + 600
    while on.count(f"task = '{task}' AND status = 'completed'") < total:
        if time.monotonic() > give_up:
            raise RunFailed(f"waited 600 s for {task}")
        time.sleep(3)  # counting takes CPU from what is measured


def _rate_of_calls(on: Stage, task: str, total: int, payload: object = None) -> float:
    on.spread(task, total, "entity_id", total, payload)
    with on.workers(*_TASKS):
        _await_all(on, task, total)
    return on.rate_of(task, total)


def together(postgres: LocalPostgres) -> Iterator[str]:
    """100,000 entities: a call to each, a call that sets a timer, and then all their ticks."""
    total, due = 100_000, datetime.now(UTC) + timedelta(days=1)
    with stage(postgres) as on:
        calls = _rate_of_calls(on, "counter.add", total)
        yield f"calls: {calls:,.0f} a second"
        setting = _rate_of_calls(on, "counter.subscribe", total, due)
        yield f"calls that set a timer: {setting:,.0f} a second, {setting / calls:.2f} times"
        with on.workers(*_TASKS):
            with on.app.database.pool.transaction() as conn:
                clock.advance(conn, due - clock.now(conn))
            _await_all(on, "counter.renew", total)
        for state, column in (("fired", "created_at"), ("completed", "ended_at")):
            last = on.ask(f"SELECT max({column}) FROM durable.executions")
            ticks = total / (last - due).total_seconds()
            yield f"ticks, from due to {state}: {ticks:,.0f} a second, {ticks / calls:.2f} times"


main = command(idle, together)
