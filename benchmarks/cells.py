"""Four cells on Citus and on plain PostgreSQL: where the CPU goes, and how long a call takes.

DURABLE_TEST_CITUS_URL names the cluster. Its nodes must run on this machine, and be otherwise idle.
"""

import statistics
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

import click
import psutil

from benchmarks.support.database import connect, scalar
from benchmarks.support.machine import cpu_seconds, describe_hardware
from benchmarks.support.sections import milliseconds, summary
from benchmarks.support.stage import build_app
from benchmarks.support.workers import RunFailed, wait_for_count, wait_until, worker_process
from durable import Worker
from tests.citus import cluster as citus

CELLS = [f"cell_{n}" for n in range(1, 5)]
IDLE_SECONDS = 5
CALLS = 20


class Layout(NamedTuple):
    url: str  # where callers connect
    served: list[tuple[str, list[str]]]  # each worker process's URL and cells


@contextmanager
def plain(cluster: citus.Cluster) -> Iterator[Layout]:
    """A database without the extension on the coordinator's server, so with the same settings."""
    name = f"bench_{uuid.uuid4().hex}"
    citus.ask(cluster.url, f"CREATE DATABASE {name} TEMPLATE template0")
    try:
        url = citus.with_database(cluster.url, name)
        with closing(build_app(url)) as app:
            for cell in CELLS:
                app.using(cell).migrate()
        yield Layout(url, [(url, CELLS[:2]), (url, CELLS[2:])])
    finally:
        citus.ask(cluster.url, f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def own_node(cluster: citus.Cluster) -> Iterator[Layout]:
    with cluster.database() as url:
        by_node = defaultdict(list)
        for cell in CELLS:
            citus.add_cell(url, cell)
            by_node[cluster.on_node(url, citus.node_of(url, cell))].append(cell)
        yield Layout(url, list(by_node.items()))


@contextmanager
def coordinator(cluster: citus.Cluster) -> Iterator[Layout]:
    with own_node(cluster) as (url, served):
        yield Layout(url, [(url, cells) for _, cells in served])


LAYOUTS = {"plain": plain, "coordinator": coordinator, "own-node": own_node}


def serve(url: str, cells: list[str], concurrency: int) -> None:
    app = build_app(url)
    app.tasks = {"steps": app.tasks["steps"]}
    Worker(app, concurrency=concurrency, schemas=cells).run()


def server_of(url: str) -> psutil.Process:
    with connect(url) as conn, suppress(psutil.NoSuchProcess):
        server = psutil.Process(scalar(conn, "SELECT pg_backend_pid()")).parent()
        if server and server.name() == "postgres":
            return server
    raise click.ClickException("every node must run on this machine, for its CPU time to be read")


def server_seconds(server: psutil.Process) -> float:
    total = 0.0
    for process in (server, *server.children()):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])  # with that of children which have exited
    return total


def measure(
    cluster: citus.Cluster, layout: Layout, count: int, concurrency: int
) -> dict[str, float]:
    names = ["coordinator", *(f"node {n + 1}" for n in range(len(cluster.workers)))]
    servers = [server_of(cluster.on_node(cluster.url, node)) for node in cluster.nodes]
    with ExitStack() as stack:
        app = stack.enter_context(closing(build_app(layout.url)))
        conn = stack.enter_context(connect(layout.url))
        cells = [app.using(cell) for cell in CELLS]

        def rows(table: str) -> int:
            return sum(scalar(conn, f"SELECT count(*) FROM {cell}.{table}") for cell in CELLS)

        def completed() -> int:
            return rows("executions WHERE ended_at IS NOT NULL AND status = 'completed'")

        def cpu_ms(work: Callable[[], object]) -> dict[str, float]:
            def read() -> list[float]:
                return [*map(server_seconds, servers), cpu_seconds(*python)]

            before = read()
            work()
            spent = (1000 * (after - was) for was, after in zip(before, read(), strict=True))
            return dict(zip([*names, "workers"], spent, strict=True))

        def drain() -> None:
            began = time.monotonic()
            for cell in cells:
                cell.resume_queue("default")
            figures["executions/s"] = count / (wait_for_count(workers[0], completed, count) - began)

        for cell in cells:
            cell.pause_queue("default")
            cell.invoke_many("steps", [None] * (count // len(cells)), queue="default")
        workers = [
            stack.enter_context(worker_process(serve, url, its, concurrency))
            for url, its in layout.served
        ]
        python = [psutil.Process(each.pid) for each in workers]
        wait_until(workers[0], lambda: rows("workers") == len(CELLS), "the workers to start")

        figures: dict[str, float] = {}
        busy = cpu_ms(drain)
        figures |= {f"CPU ms an execution, {name}": ms / count for name, ms in busy.items()}
        if rows("steps") != 5 * count:
            raise RunFailed("some steps were not stored")
        idle = cpu_ms(lambda: time.sleep(IDLE_SECONDS))
        figures["CPU ms a second for an idle cell, servers"] = (
            sum(idle[name] for name in names) / IDLE_SECONDS / len(CELLS)
        )

        def alone(task: str) -> float:
            """One execution at a time, by the database's stamps."""
            handle = cells[0].invoke(task)
            handle.result(timeout="30s")
            ended = cells[0].get_execution(handle)
            assert ended.ended_at
            return 1000 * (ended.ended_at - ended.created_at).total_seconds()

        figures["ms for a lone execution"] = statistics.median(alone("steps") for _ in range(CALLS))
        figures["ms for an invoke"] = statistics.median(
            milliseconds(lambda: cells[0].invoke("unserved", queue="other")) for _ in range(CALLS)
        )
        return figures


@click.command(help=__doc__)
@click.argument("only", type=click.Choice(list(LAYOUTS)), nargs=-1)
@click.option("--count", type=click.IntRange(4), default=4000, help="Executions of five steps.")
@click.option("--concurrency", type=click.IntRange(1), default=64, help="Of each worker process.")
@click.option("--runs", type=click.IntRange(1), default=3)
def main(only: Sequence[str], count: int, concurrency: int, runs: int) -> None:
    if not citus.URL:
        raise click.ClickException(f"set {citus.VARIABLE} to the URL of a Citus coordinator")
    cluster = citus.Cluster()
    [(version, fsync)] = citus.ask(cluster.url, "SELECT version(), current_setting('fsync')")
    click.echo(f"{describe_hardware()}; {version.split(' on ')[0]}, fsync {fsync}")
    for name in only or LAYOUTS:
        results = []
        for _ in range(runs):
            with LAYOUTS[name](cluster) as layout:
                results.append(measure(cluster, layout, count - count % len(CELLS), concurrency))
        click.echo(f"\n{name}")
        for figure in results[0]:
            click.echo(f"  {summary([each[figure] for each in results], figure)}")
