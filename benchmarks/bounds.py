"""What bounds a worker: its memory under large payloads, and its CPU under many limited tasks."""

from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from benchmarks.costs import _server_cpu
from benchmarks.support.machine import cpu_seconds
from benchmarks.support.sections import command
from benchmarks.support.stage import Stage, stage
from benchmarks.support.workers import wait_for_count, wait_until, worker_process
from durable import Context, Durable, Worker
from durable.local import LocalPostgres

MIB = 2**20


def _length(ctx: Context, text: str = "") -> int:
    return len(text)


def _make_text(ctx: Context, size: int = 0) -> str:
    return "x" * size


def _serve(url: str, concurrency: int, limited_tasks: int) -> None:
    app = Durable(url)
    app.task(_length, name="length")
    app.task(_make_text, name="make_text")
    for number in range(limited_tasks):
        app.task(_length, name=f"limited-{number}", concurrency=1)
    Worker(app, concurrency=concurrency).run()


@contextmanager
def _paused_worker(on: Stage, concurrency: int, limited_tasks: int = 0) -> Iterator[BaseProcess]:
    on.app.pause_queue("default")
    with worker_process(_serve, on.url, concurrency, limited_tasks) as worker:
        wait_until(worker, lambda: on.ask("SELECT count(*) FROM durable.workers"), "it to start")
        yield worker


def _finish(on: Stage, worker: BaseProcess, total: int) -> None:
    on.app.resume_queue("default")
    wait_for_count(worker, lambda: on.count("status = 'completed'"), total)


def memory(postgres: LocalPostgres) -> Iterator[str]:
    """One worker's peak memory at concurrency=2: 5,000 quick runs, then 100 large. Linux only."""
    for what, task, large in (
        ("payloads", "length", "x" * 10 * MIB),
        ("results", "make_text", 10 * MIB),
    ):
        with stage(postgres) as on, _paused_worker(on, 2) as worker:
            on.load(task, 5000, type(large)())
            for _ in range(100):
                on.app.invoke(task, large)
            _finish(on, worker, 5100)
            status = Path(f"/proc/{worker.pid}/status").read_text()
            kibibytes = int(status.partition("VmHWM:")[2].split()[0])
            yield f"{what} of 10 MiB: {kibibytes * 1024 / 1e6:.0f} MB"


def limited_tasks(postgres: LocalPostgres) -> Iterator[str]:
    """CPU to drain 5 executions for each of many tasks that have concurrency=1, on 16 threads."""
    totals = []
    for tasks in (100, 1000):
        with stage(postgres) as on, _paused_worker(on, 16, tasks) as worker:
            for number in range(tasks):
                on.load(f"limited-{number}", 5, "")
            process = psutil.Process(worker.pid)
            before = cpu_seconds(process), _server_cpu(on)
            _finish(on, worker, 5 * tasks)
            ours, theirs = cpu_seconds(process) - before[0], _server_cpu(on) - before[1]
        totals.append(ours + theirs)
        yield f"{tasks:,} tasks: worker {ours:.2f} s, server {theirs:.2f} s"
    yield f"ten times the tasks take {totals[1] / totals[0]:.1f} times the CPU"


main = command(memory, limited_tasks)
