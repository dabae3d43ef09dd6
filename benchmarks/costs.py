"""Where the time goes: the worker's CPU, the server's, and the statements."""

import random
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress

import psutil
from sqlalchemy.orm import Session

from benchmarks.support.database import engine_for
from benchmarks.support.machine import cpu_seconds
from benchmarks.support.sections import command
from benchmarks.support.stage import Stage, stage
from durable.local import LocalPostgres

# Each statement is known by a part of its text.
_STATEMENTS = {
    "claiming": "claimed AS",
    "saving steps": "saved AS",
    "settling": "completed AS",
    "inserting": ".executions (id, task",
}


def _reset_statements(on: Stage) -> None:
    on.conn.execute("CREATE EXTENSION pg_stat_statements")
    on.conn.execute("SELECT pg_stat_statements_reset()")


def _statements(on: Stage, total: int) -> Iterator[str]:
    for name, text in _STATEMENTS.items():
        [(calls, milliseconds)] = on.conn.execute(
            "SELECT sum(calls), sum(total_exec_time) FROM pg_stat_statements "
            "WHERE strpos(query, %s) > 0",
            [text],
        ).fetchall()
        if calls:
            each = f"{1000 * milliseconds / total:.0f} µs an execution"
            yield f"  {name}: {each}, {calls / total:.4f} statements"


def _server_cpu(on: Stage) -> float:
    seconds = 0.0
    for pid in on.ask("SELECT array_agg(pid) FROM pg_stat_activity"):
        with suppress(psutil.NoSuchProcess):  # autovacuum's come and go
            seconds += cpu_seconds(psutil.Process(pid))
    return seconds


def _switches(process: psutil.Process) -> int:
    threads = process.threads()
    return sum(psutil.Process(thread.id).num_ctx_switches().voluntary for thread in threads)


def draining(postgres: LocalPostgres) -> Iterator[str]:
    """What one execution costs while one worker drains a backlog. Linux only."""
    for task, total, threads in (
        ("noop", 150_000, 16),
        ("steps", 10_000, 16),
        ("steps", 15_000, 100),
    ):
        with stage(postgres) as on:
            on.app.pause_queue("default")
            on.load(task, total)
            with on.workers(task, concurrency=threads) as [worker]:
                process = psutil.Process(worker.pid)
                _reset_statements(on)
                before = time.monotonic(), cpu_seconds(process), _server_cpu(on)
                on.app.resume_queue("default")
                on.await_end_of(task)
                after = time.monotonic(), cpu_seconds(process), _server_cpu(on)
                switches = _switches(process) / total
            wall, ours, theirs = (1e6 * (b - a) / total for a, b in zip(before, after, strict=True))
            yield (
                f"{task}, {threads} threads: {wall:.0f} µs elapsed, worker {ours:.0f} µs, "
                f"server {theirs:.0f} µs, {switches:.2f} thread switches"
            )
            yield from _statements(on, total)


def invoking(postgres: LocalPostgres) -> Iterator[str]:
    """What one `invoke` with its own commit costs."""
    total = 10_000
    with stage(postgres) as on:
        on.app.invoke("noop")
        _reset_statements(on)
        before = time.monotonic(), time.process_time(), _server_cpu(on)
        for _ in range(total):
            on.app.invoke("noop")
        after = time.monotonic(), time.process_time(), _server_cpu(on)
        wall, ours, theirs = (1e6 * (b - a) / total for a, b in zip(before, after, strict=True))
        yield f"{wall:.0f} µs elapsed, caller {ours:.0f} µs, server {theirs:.0f} µs"
        yield from _statements(on, total)


def starting(postgres: LocalPostgres) -> Iterator[str]:
    """The parts of an idle worker's start delay, as medians of 100."""
    with stage(postgres) as on, on.workers("takes"):
        engine = engine_for(on.url)
        for way in ("by itself", "in a Session"):
            parts = []
            for _ in range(100):
                time.sleep(random.uniform(0.05, 0.15))
                called = time.time()
                if way == "by itself":
                    handle = on.app.invoke("takes", 0.0)
                else:
                    with Session(engine) as session, session.begin():
                        handle = on.app.invoke("takes", 0.0, session=session)
                committed = time.time()
                time.sleep(0.03)  # asking at once would compete with the worker
                began, started_at = handle.result(), on.app.get_execution(handle).started_at
                assert started_at is not None
                claimed = started_at.timestamp()
                parts.append((committed - called, claimed - committed, began - claimed))
            commit, wake, claim = (1000 * statistics.median(p) for p in zip(*parts, strict=True))
            yield (
                f"{way}: {commit:.1f} ms to the commit, {wake:.1f} ms to wake the worker, "
                f"{claim:.1f} ms to claim and start"
            )
        engine.dispose()


main = command(
    draining, invoking, starting, settings={"shared_preload_libraries": "pg_stat_statements"}
)
