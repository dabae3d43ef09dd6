"""How long `app.erase` takes for one person, as everyone else's history grows."""

import time
from collections.abc import Iterator

from benchmarks.support.sections import command
from benchmarks.support.stage import stage
from durable import Context, Worker
from durable.local import LocalPostgres

SIZES = (10_000, 100_000, 1_000_000)
_COPY = """
    WITH copies AS (
        INSERT INTO durable.executions
            (id, task, queue, status, created_at, events_since, ended_at, meta)
        SELECT gen_random_uuid(), task, queue, status, created_at, events_since, ended_at,
            jsonb_build_object('user', n)
        FROM durable.executions, generate_series(1, %(count)s) n WHERE id = %(id)s
        RETURNING id
    )
    INSERT INTO durable.steps
        (execution_id, key, position, kind, status, result, started_at, ended_at)
    SELECT copies.id, key, position, kind, status, result, started_at, ended_at
    FROM copies, durable.steps WHERE execution_id = %(id)s
"""


def growth(postgres: LocalPostgres) -> Iterator[str]:
    """Completed executions of three steps each. The person has 100 of them."""
    with stage(postgres) as on:

        @on.app.task
        def order(ctx: Context) -> None:
            for key in ("reserve", "charge", "ship"):
                ctx.step(key, str, key)

        first, stored = on.app.invoke(order), 1
        for total in SIZES:
            on.app.invoke_many(order.name, [None] * 100, meta={"user": "ada"})
            Worker(on.app).drain()
            on.conn.execute(_COPY, {"id": first.id, "count": total - stored})
            on.conn.execute("ANALYZE")
            began, stored = time.perf_counter(), total
            erased = on.app.erase(meta={"user": "ada"})
            yield f"{total:,}: {erased.executions} erased in {time.perf_counter() - began:.1f} s"


main = command(growth)
