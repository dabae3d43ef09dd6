"""How long `app.check()` takes, and how much memory, as the open executions grow."""

import resource
import time
from collections.abc import Iterator

from benchmarks.support.sections import command
from benchmarks.support.stage import stage
from durable import Context, Worker
from durable.local import LocalPostgres

_COPY = """
    WITH copies AS (
        INSERT INTO durable.executions
            (id, task, queue, status, created_at, events_since, run_at, runs, step_key)
        SELECT gen_random_uuid(),
            task, queue, status, created_at, events_since, run_at, runs, step_key
        FROM durable.executions, generate_series(1, %(count)s) WHERE id = %(id)s
        RETURNING id
    )
    INSERT INTO durable.steps
        (execution_id, key, position, kind, status, result, started_at, ended_at, deadline)
    SELECT copies.id, key, position, kind, status, result, started_at, ended_at, deadline
    FROM copies, durable.steps WHERE execution_id = %(id)s
"""


def _charge(month: int) -> dict[str, str | int]:
    return {"id": f"charge-{month}", "cents": 1990}


def growth(postgres: LocalPostgres) -> Iterator[str]:
    """Open executions that have each stored five steps and a sleep."""
    with stage(postgres) as on:

        @on.app.task
        def billing(ctx: Context) -> None:
            for month in range(5):
                ctx.step(f"charge-{month}", _charge, month)
            ctx.sleep("month", "30d")

        first, stored = on.app.invoke(billing), 1
        Worker(on.app).drain()
        for total in (10_000, 100_000):
            on.conn.execute(_COPY, {"id": first.id, "count": total - stored})
            on.conn.execute("ANALYZE")
            began, stored = time.perf_counter(), total
            problems = on.app.check()
            took = time.perf_counter() - began
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            yield f"{total:,}: {took:.1f} s, {len(problems)} problems, peak memory {peak:.0f} MB"


main = command(growth)
