"""Large families and many waiters: cancelling, gathering and delivering."""

import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from benchmarks.support.sections import command, milliseconds, ratio, summary
from benchmarks.support.stage import Stage, stage
from benchmarks.support.workers import RunFailed, wait_for_count
from durable.local import LocalPostgres
from durable.runtime.worker.connections import worker_pool
from durable.services.events.deliver import deliver_events
from durable.values.durations import duration


def _cancel(on: Stage, task: str, payload: object, size: int) -> float:
    root = on.app.invoke(task, payload)
    with on.workers(task, count=2) as workers:
        wait_for_count(workers[0], partial(on.count, "runs > 0"), size)
        took = milliseconds(partial(on.app.cancel, root))
        if spared := on.count("ended_at IS NULL AND stop_status IS NULL"):
            raise RunFailed(f"{spared} executions were not cancelled")
        wait_for_count(workers[0], partial(on.count, "status = 'cancelled'"), size)
    return took


def cancel(postgres: LocalPostgres) -> Iterator[str]:
    """How long `app.cancel` of a root takes, while two workers run its tree."""
    for what, task, payload, size in [
        ("10,000 children", "tree", [10_000], 10_001),
        ("100 children with 100 each", "tree", [100, 100], 10_101),
        ("a chain 1,000 deep", "chain", 1000, 1000),
    ]:
        times = []
        for _ in range(3):
            with stage(postgres) as on:
                times.append(_cancel(on, task, payload, size))
        yield f"{what}: {summary(times, 'ms')}"


def gather(postgres: LocalPostgres) -> Iterator[str]:
    """A parent starts no-op children and reads their results, from its invoke to its end."""
    ways = {"wait_for_all": "gather", "map": "mapped", "as_completed": "one_by_one"}
    for way, task in ways.items():
        times: dict[int, list[float]] = {1000: [], 10_000: []}
        with stage(postgres) as on, on.workers(task, "noop"):
            on.app.invoke(task, 100).result()
            for _ in range(3):
                for count, taken in times.items():
                    execution = on.app.invoke(task, count)
                    execution.result()
                    ended = on.app.get_execution(execution)
                    assert ended.ended_at is not None
                    taken.append(1000 * (ended.ended_at - ended.created_at).total_seconds())
        for count, taken in times.items():
            yield f"{way}, {count:,} children: {summary(taken, 'ms')}, {ratio(taken, times[1000])}"


def deliver(postgres: LocalPostgres) -> Iterator[str]:
    """The transaction that delivers one event, to one of many who wait on the same name."""
    times: dict[int, list[float]] = {100: [], 100_000: []}
    for waiters, taken in times.items():
        with stage(postgres) as on, closing(worker_pool(on.app, duration("30s", ""))) as pool:
            on.app.invoke_many("waiter", range(waiters))
            with on.workers("waiter", concurrency=200):
                on.await_end_of("waiter")
            on.conn.execute("CHECKPOINT")
            for order in range(0, waiters, waiters // 50):
                on.app.emit("paid", {"order": order})
                time.sleep(0.03)  # the emit's own notification is not part of this
                began = time.perf_counter()
                with pool.transaction() as conn:
                    deliver_events(conn)
                taken.append(1000 * (time.perf_counter() - began))
            if (woken := on.count("ready")) != 50:
                raise RunFailed(f"50 events woke {woken} waiters")
        yield f"{waiters:,} waiters: {summary(taken, 'ms')}, {ratio(taken, times[100])}"


def broadcast(postgres: LocalPostgres) -> Iterator[str]:
    """One worker suspends 3,000 executions on an event, and resumes them all when it comes."""
    total = 3000
    rates: dict[str, list[float]] = {"suspending": [], "resuming": []}
    for _ in range(3):
        with stage(postgres) as on, on.workers("waiter") as [worker]:
            for measured, begin, status in (
                (rates["suspending"], partial(on.load, "waiter", total, 1), "waiting"),
                (rates["resuming"], partial(on.app.emit, "paid", {"order": 1}), "completed"),
            ):
                began = time.monotonic()
                begin()
                ended = wait_for_count(worker, partial(on.count, f"status = '{status}'"), total)
                measured.append(total / (ended - began))
    for what, measured in rates.items():
        yield f"{what}: {summary(measured, 'a second')}"


main = command(cancel, gather, deliver, broadcast)
