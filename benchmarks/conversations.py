"""Many async steps that each wait for a slow server, as calls to a language model do."""

import asyncio
import resource
import time
from collections.abc import Iterator

import psutil

from benchmarks.support.sections import command
from benchmarks.support.stage import Stage, stage
from benchmarks.support.workers import PATIENCE_SECONDS, wait_for_count, worker_process
from durable import AsyncContext, Durable, Worker
from durable.local import LocalPostgres

STEPS = 5000


async def _ask(port: int) -> str:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    answer = await reader.readline()
    writer.close()
    return answer.decode()


async def _converse(ctx: AsyncContext, port: int) -> str:
    return await ctx.step("ask", _ask, port)


def _serve(url: str) -> None:
    app = Durable(url)
    app.task(_converse, name="converse")
    Worker(app, async_concurrency=STEPS).run()


async def _measure(on: Stage) -> str:
    callers: list[asyncio.StreamWriter] = []
    all_here = asyncio.Event()

    def hold(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        callers.append(writer)
        if len(callers) == STEPS:
            all_here.set()

    async with await asyncio.start_server(hold, "127.0.0.1", 0, backlog=STEPS) as server:
        on.load("converse", STEPS, server.sockets[0].getsockname()[1])
        with worker_process(_serve, on.url) as worker:
            await asyncio.wait_for(all_here.wait(), PATIENCE_SECONDS)
            process = psutil.Process(worker.pid)
            threads, began = process.num_threads(), time.monotonic()
            for caller in callers:
                caller.write(b"Hello.\n")
                caller.close()
            finished = "status = 'completed'"
            ended = await asyncio.to_thread(
                wait_for_count, worker, lambda: on.count(finished), STEPS
            )
            threads, memory = max(threads, process.num_threads()), process.memory_info().rss
    return (
        f"{len(callers):,} steps at once, on {threads} threads and {memory / 1e6:.0f} MB; "
        f"all had completed {ended - began:.1f} s after the server answered"
    )


def at_once(postgres: LocalPostgres) -> Iterator[str]:
    """One worker's steps each open a connection to a server that answers only when all have."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * STEPS, most), most))
    with stage(postgres) as on:
        yield asyncio.run(_measure(on))


main = command(at_once)
