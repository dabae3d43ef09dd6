"""Callers who each invoke and wait for the result, in a loop, beside Restate.

One process has the callers, and one runs the handlers. All settings are the defaults.
"""

import asyncio
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import click

from benchmarks.support import restate
from benchmarks.support.callers import Crowd, Served
from benchmarks.support.database import server
from benchmarks.support.machine import OtherLoad, describe_hardware
from benchmarks.support.sections import ratio, summary
from benchmarks.support.stage import stage
from durable.local import LocalPostgres

WORKLOADS = {
    "steps-64": ("steps", 64),
    "steps-1": ("steps", 1),
    "entity-64": ("counter.add", 64),
    "entity-1": ("counter.add", 1),
}
SYSTEMS = ("restate", "plain", "async")


def measure(postgres: LocalPostgres, task: str, callers: int, seconds: float) -> Served:
    def options(number: int) -> dict[str, Any]:
        return {"entity_id": number} if "." in task else {}

    async def call(number: int) -> None:
        await (await on.app.ainvoke(task, **options(number))).aresult()

    with stage(postgres) as on, on.workers(task) as [worker]:
        assert worker.pid
        crowd = Crowd(callers, seconds, {"worker": worker.pid, "server": postgres.pid})
        if on.app.tasks[task].is_async:
            return asyncio.run(crowd.on_the_loop(call))
        return crowd.on_threads(lambda number: on.app.invoke(task, **options(number)).result())


@click.command(help=__doc__)
@click.argument("only", type=click.Choice(list(WORKLOADS)), nargs=-1)
@click.option("-s", "--system", "systems", type=click.Choice(SYSTEMS), multiple=True)
@click.option("-r", "--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--seconds", type=click.FloatRange(1), default=5, show_default=True)
def main(only: Sequence[str], systems: Sequence[str], rounds: int, seconds: float) -> None:
    click.echo(describe_hardware())
    with server() as postgres:
        for name in only or WORKLOADS:
            (task, callers), others = WORKLOADS[name], OtherLoad()
            runs: dict[str, list[Served]] = defaultdict(list)
            for system in list(systems or SYSTEMS) * rounds:
                runs[system].append(
                    restate.measure(task, callers, seconds)
                    if system == "restate"
                    else measure(postgres, task + "_async" * (system == "async"), callers, seconds)
                )
            click.echo(f"\n{name} (other load {others.cores():.2f} cores)")
            rates = {system: [run.rate for run in its] for system, its in runs.items()}
            for system, its in runs.items():
                cpu = ", ".join(
                    f"{part} {statistics.median(run.cpu_ms[part] for run in its):.2f}"
                    for part in its[0].cpu_ms
                )
                beside = f", {ratio(rates[system], rates['restate'])}" if "restate" in runs else ""
                click.echo(
                    f"  {system}: {summary(rates[system], 'a second')}{beside}; CPU ms: {cpu}"
                )
