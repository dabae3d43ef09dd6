"""One worker that serves many cells with a backlog each, against one with a single cell."""

import time
from collections.abc import Iterator
from typing import Any

from benchmarks.support.sections import command, ratio, summary
from benchmarks.support.stage import Stage, serve, stage
from benchmarks.support.workers import wait_until, worker_process
from durable.local import LocalPostgres

ROUNDS, CELLS = 3, 12


def _rate(on: Stage, task: str, total: int, count: int) -> float:
    def over_cells(combined: str, each: str) -> Any:
        found = " UNION ALL ".join(f"({each.format(name)})" for name in names)
        return on.ask(f"SELECT {combined}(it) FROM ({found}) AS cells (it)")

    names = [f"cell_{number}" for number in range(count)]
    cells = [on.app.using(name) for name in names]
    for cell in cells:
        cell.migrate()
        cell.pause_queue("default")
    lasts = [cell.invoke_many(task, [None] * (total // count))[-1] for cell in cells]
    with worker_process(serve, on.url, [task], {"schemas": names}) as worker:
        wait_until(worker, lambda: over_cells("count", "SELECT 1 FROM {}.workers") == count, "it")
        time.sleep(1)
        for cell in cells:
            cell.resume_queue("default")
        for last in lasts:
            last.result("5m")
        is_open = "SELECT 1 FROM {}.executions WHERE ended_at IS NULL"
        wait_until(worker, lambda: not over_cells("count", is_open), "the last to end")
    began = over_cells("min", "SELECT min(started_at) FROM {}.executions")
    ended = over_cells("max", "SELECT max(ended_at) FROM {}.executions")
    return total / float((ended - began).total_seconds())


def backlogs(postgres: LocalPostgres) -> Iterator[str]:
    """Executions a second, from the first start to the last end."""
    for task, total in (("noop", 120_000), ("steps", 6000)):
        rates: dict[int, list[float]] = {1: [], CELLS: []}
        for count in [*rates] * ROUNDS:
            with stage(postgres) as on:
                rates[count].append(_rate(on, task, total, count))
        yield f"{task}, one cell: {summary(rates[1], 'a second')}"
        share = ratio(rates[CELLS], rates[1])
        yield f"{task}, {CELLS} cells: {summary(rates[CELLS], 'a second')}, {share}"


main = command(backlogs)
