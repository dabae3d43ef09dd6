"""What events cost: a crowd of waiters, a long history, a loop, and a request with its reply.

Figures are CPU time, the server's included, so their ratios hold on a busy machine.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from benchmarks.support.database import analyze_loaded_tables
from benchmarks.support.meter import Meter
from benchmarks.support.sections import command
from benchmarks.support.stage import Stage, stage
from benchmarks.support.workers import RunFailed
from durable import Context, Worker
from durable.local import LocalPostgres
from durable.runtime.worker.connections import worker_pool
from durable.services.events.deliver import deliver_events
from durable.services.events.emit import insert_events, new_event
from durable.services.executions.options import new_id


@contextmanager
def _warm_worker(on: Stage, concurrency: int = 16) -> Iterator[Worker]:
    """It has compiled and planned what a wait needs."""

    @on.app.task
    def warm_up(ctx: Context) -> None:
        ctx.wait_for_event("warm", "warm")

    with Worker(on.app, concurrency=concurrency, lease="5m") as worker:
        on.app.invoke(warm_up)
        worker.drain()
        on.app.emit("warm")
        worker.drain()
        yield worker


def _expect(on: Stage, count: int, condition: str) -> None:
    if (found := on.count(condition)) != count:
        raise RunFailed(f"{found} executions, not {count}, have {condition}")


def _settle(on: Stage) -> None:
    """Unlike `drain`, it costs next to nothing while it waits."""
    while on.count("ended_at IS NULL"):
        time.sleep(0.05)


def _run(on: Stage, task: str, count: int) -> tuple[float, float]:
    """The CPU time of each, and how many end in a second."""
    meter, began = Meter(on), time.monotonic()
    on.app.invoke_many(task, range(count))
    _settle(on)
    measured = meter.seconds() / count, count / (time.monotonic() - began)
    _expect(on, 0, "status <> 'completed'")
    return measured


def _emit_many(on: Stage, count: int, name: str, payload: object = None) -> None:
    event = new_event(name, payload, None, None, None)
    for first in range(0, count, 5000):
        copies = [event | {"id": new_id()} for _ in range(min(count - first, 5000))]
        insert_events(on.app.database.pool, copies)


def _compared(what: str, costs: dict[int, float]) -> Iterator[str]:
    for size, cost in costs.items():
        yield f"{size:,} {what}: {1000 * cost:,.1f} ms"
    tenth, whole = costs.values()
    yield f"ten times the size costs {whole / tenth:.1f} times as much"


def crowd(postgres: LocalPostgres) -> Iterator[str]:
    """Waking waiters on one name, when an event comes for every fifty of them."""
    costs = {}
    for waiters in (1000, 10_000):
        with stage(postgres) as on:
            on.app.task(lambda ctx: ctx.wait_for_event("tick", "tick"), name="listen")
            with _warm_worker(on, 100):
                on.load("listen", waiters)
                while on.count("status = 'waiting'") < waiters:
                    time.sleep(0.5)
            _emit_many(on, waiters // 50, "tick")
            pool = worker_pool(on.app, timedelta(minutes=5))
            meter, delivered = Meter(on), 1
            while delivered:
                with pool.transaction() as conn:
                    delivered = deliver_events(conn)
            costs[waiters] = meter.seconds()
            pool.close()
            _expect(on, waiters, "ready")
    yield from _compared("waiters", costs)


def history(postgres: LocalPostgres) -> Iterator[str]:
    """One wait whose match also fits every one of many older events."""
    costs, stored, waits = {}, 0, 200
    with stage(postgres) as on:
        on.app.task(lambda ctx: ctx.wait_for_event("w", "paid", match={"shop": 1}), name="listen")
        for size in (100_000, 1_000_000):
            # As if they had been delivered long ago.
            on.conn.execute("ALTER TABLE durable.events ALTER delivered SET DEFAULT true")
            _emit_many(on, size - stored, "paid", {"shop": 1})
            on.conn.execute("ALTER TABLE durable.events ALTER delivered SET DEFAULT false")
            analyze_loaded_tables(on.conn)
            on.app.tasks.pop("warm_up", None)
            with _warm_worker(on):
                meter = Meter(on)
                on.load("listen", waits)
                on.app.emit("paid", {"shop": 1})
                _settle(on)
                costs[size], stored = meter.seconds() / waits, size
            _expect(on, 0, "status <> 'completed'")
    yield from _compared("older events", costs)


def loop(postgres: LocalPostgres) -> Iterator[str]:
    """One execution that reads the events which were sent to it."""
    costs = {}
    for size in (100, 1000):
        with stage(postgres) as on:

            @on.app.task
            def read(ctx: Context, count: int) -> list[int]:
                return [ctx.wait_for_event(str(turn), "message") for turn in range(count)]

            with _warm_worker(on) as worker:
                on.app.pause_queue("default")
                handle = on.app.invoke(read, size)
                for number in range(size):
                    on.app.emit("message", number, to=handle)
                worker.drain()
                meter = Meter(on)
                on.app.resume_queue("default")
                _settle(on)
                costs[size] = meter.seconds()
            if handle.result(0) != list(range(size)):
                raise RunFailed("the events were not read in order")
    yield from _compared("events", costs)


def request_and_reply(postgres: LocalPostgres) -> Iterator[str]:
    """A workflow invokes a task that emits, and waits for that event by match."""
    for concurrency in (16, 100):
        with stage(postgres) as on:

            @on.app.task
            def reply(ctx: Context, number: int) -> None:
                ctx.emit("reply", "reply", {"number": number})

            @on.app.task
            def request(ctx: Context, number: int) -> None:
                ctx.invoke("request", reply, number)
                ctx.wait_for_event("reply", "reply", match={"number": number})

            @on.app.task
            def parent(ctx: Context, number: int) -> None:
                ctx.invoke_and_wait("child", "noop")

            with _warm_worker(on, concurrency):
                _run(on, "request", 20)
                (cpu, rate), (baseline, _) = (_run(on, task, 500) for task in ("request", "parent"))
            yield (
                f"{concurrency} threads: {rate:,.0f} a second, and {1000 * cpu:.2f} ms each, "
                f"which is {cpu / baseline:.1f} times a parent and its child"
            )


main = command(crowd, history, loop, request_and_reply)
