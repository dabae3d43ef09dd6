"""How long each page of the dashboard takes over a large table of executions."""

import statistics
import sys
import time
from contextlib import closing
from typing import NamedTuple

import click
import psutil
from rich.console import Console
from rich.table import Table
from werkzeug.test import Client

from benchmarks.support import database, machine
from durable import Durable
from durable.dashboard import create_dashboard
from durable.services.queries.failures import failure_groups

TARGET_MS = 300
BROOD, LONG_HISTORY = 10_000, 10_000

# Of every 20 rows 10 have finished, 5 sleep and 5 are backlogged. They are interleaved, so that
# no kind is cheap to find, and all arrived within the hour that the chart covers.
_EXECUTIONS = """
INSERT INTO durable.executions (
    id, task, queue, status, ready, payload, meta, dedupe_key, holds_key, created_at, events_since,
    run_at, started_at, ended_at, runs, step_key, result, error, parent_id, role, has_dependents
)
SELECT pg_temp.id(n), task, queue, status, status = 'pending',
    json_build_object('order', n, 'items', json_build_array('book', 'lamp'), 'total', 42.5),
    jsonb_build_object('order', n, 'shop', 'shop-' || n %% 3), 'order-' || n, true, at, at,
    CASE WHEN status = 'waiting' THEN at + interval '30 days' ELSE at END,
    CASE WHEN status <> 'pending' THEN at END,
    CASE WHEN status NOT IN ('waiting', 'pending') THEN at END,
    (status <> 'pending')::int,
    CASE WHEN status = 'waiting' THEN 'pause' END,
    CASE WHEN status = 'completed' THEN '"shipped"'::json END,
    CASE WHEN status = 'failed' THEN 'ConnectionError: the bank is away for order ' || n END,
    CASE WHEN is_child THEN pg_temp.id(10) END, CASE WHEN is_child THEN 'linked' END, n = 10
FROM generate_series(1, %(count)s) AS n, LATERAL (
    SELECT now() - interval '1 hour' * (1 - n::float / %(count)s) AS at,
        CASE WHEN n = 1 THEN 'rare' WHEN n <= %(count)s / 20 THEN 'retired'
            ELSE 'task-' || n %% 23
        END AS task,
        CASE WHEN n = 1 THEN 'rare' ELSE 'queue-' || n %% 7 END AS queue,
        n BETWEEN 101 AND 100 + %(brood)s AS is_child,
        CASE WHEN n = 2 THEN 'cancelled' WHEN n %% %(failing)s = 3 THEN 'failed'
            WHEN n %% 20 < 10 THEN 'completed' WHEN n %% 20 < 15 THEN 'waiting' ELSE 'pending'
        END AS status
) AS made
"""
_REST = """
INSERT INTO durable.steps
    (execution_id, key, position, kind, status, started_at, ended_at, deadline)
SELECT id, 'pause', 0, 'sleep', 'completed', created_at, created_at, run_at
FROM durable.executions WHERE status = 'waiting';

INSERT INTO durable.steps (execution_id, key, position, kind, status, result, started_at, ended_at)
SELECT pg_temp.id(4), 'page-' || n, n, 'step', 'completed', '{"rows": 100}', now(), now()
FROM generate_series(1, {steps}) AS n;

UPDATE durable.executions SET dedupe_key = 'schedule:report-0', holds_key = NULL,
    origin = jsonb_build_object('scheduled_for', created_at)
WHERE status = 'completed' AND task = 'task-1';
UPDATE durable.schedules SET last_run_id = pg_temp.id(3);

UPDATE durable.executions SET entity = 'cart', entity_id = 'busy', ready = false, run_at = NULL,
    line_at = CASE WHEN status = 'pending' THEN created_at END
WHERE status IN ('completed', 'pending') AND task = 'task-2';

INSERT INTO durable.queues (name) SELECT DISTINCT queue FROM durable.executions;
INSERT INTO durable.tasks (name, queue) SELECT task, min(queue) FROM durable.executions GROUP BY 1;
"""
_ID = """
CREATE FUNCTION pg_temp.id(n int) RETURNS uuid LANGUAGE sql IMMUTABLE
RETURN (lpad(to_hex(n), 12, '0') || '70008000000000000000')::uuid
"""


def execution_id(number: int) -> str:
    return f"{number:012x}70008000000000000000"


def load(url: str, count: int, failing: int) -> None:
    with closing(Durable(url)) as app:
        app.migrate()
        for number in range(50):
            app.schedule(f"report-{number}", "task-1", cron=f"{number} 3 * * *")
    with database.connect(url) as conn:
        conn.execute(_ID)
        conn.execute(_EXECUTIONS, {"count": count, "brood": BROOD, "failing": failing})
        conn.execute(_REST.replace("{steps}", str(LONG_HISTORY)).encode())
        conn.execute("VACUUM ANALYZE")  # as autovacuum would


def pages(count: int, group: str) -> dict[str, str]:
    middle = count // 2
    return {
        "Overview": "/",
        "Overview, chart of a day": "/?period=day",
        "Failures": "/failures",
        "Failures, last 10 minutes": "/failures?since=10m",
        "Failures, by their text": "/failures?error=bank+is+away",
        "Error text, no match": "/executions?error=nothing",
        "Failures, one group": f"/executions?status=failed&task=task-5&error_group={group}",
        "Bulk question, one group": f"/bulk/retry?task=task-5&error_group={group}",
        "Bulk question, a backlog": "/bulk/cancel?counted_as=ready&queue=queue-3",
        "Bulk question, a pause": "/bulk/pause?counted_as=ready&queue=queue-3",
        "Status, paused": "/executions?status=paused",
        "Status, backing off": "/executions?status=backing+off",
        "Backlog of a queue": "/executions?counted_as=ready&queue=queue-3",
        "Counted as waiting": "/executions?counted_as=waiting",
        "Counted as delayed": "/executions?counted_as=delayed&queue=queue-3",
        "Failed compensations": "/executions?owed=1",
        "Ended in a range": "/executions?since=40m&until=39m",
        "Failed in a range": "/executions?status=failed&since=50m&until=20m",
        "Created in a range": "/executions?time=created&since=40m&until=39m",
        "A schedule's history": "/executions?dedupe_key=schedule:report-0",
        "Entity, long line": "/entity?name=cart&id=busy",
        "List": "/executions",
        "List, half-way down": f"/executions?after={execution_id(middle)}",
        "Status, common": "/executions?status=waiting",
        "Status, failed": "/executions?status=failed",
        "Status, one old row": "/executions?status=cancelled",
        "Status, no row": "/executions?status=running",
        "Task, common": "/executions?task=task-5",
        "Task, one old row": "/executions?task=rare",
        "Task, only the oldest 5%": "/executions?task=retired",
        "Queue, one old row": "/executions?queue=rare",
        "Queue, task and status": "/executions?queue=queue-3&task=task-5&status=failed",
        "Task and status, no row": "/executions?task=rare&status=pending",
        "Children": f"/executions?parent={execution_id(10)}",
        "Search by id": f"/executions?q={execution_id(middle)}",
        "Search by dedupe key": f"/executions?q=order-{middle}",
        "Search by meta field": f"/executions?q=order%3D{middle}",
        "Search by meta value": f"/executions?q={middle}",
        "Search by two words": f"/executions?q=Order+{middle}",
        "Search by short id, no match": "/executions?q=0123abcd",
        "Search, a third match": "/executions?q=shop%3Dshop-1",
        "Search, no match": "/executions?q=nothing",
        "Execution, sleeping": f"/executions/{execution_id(middle // 20 * 20 + 10)}",
        "Execution, failed": f"/executions/{execution_id(3)}",
        "Execution, backlogged": f"/executions/{execution_id(count // 20 * 20 - 1)}",
        f"Execution, {BROOD:,} children": f"/executions/{execution_id(10)}",
        f"Execution, {LONG_HISTORY:,} steps": f"/executions/{execution_id(4)}",
        "Workers": "/workers",
        "Schedules": "/schedules",
    }


class Timing(NamedTuple):
    median_ms: float
    slowest_ms: float
    cpu_ms: float  # the mean, of this process and all of the server's


def cpu_seconds(server: psutil.Process) -> float:
    total = time.process_time()
    for process in (server, *server.children()):
        try:
            times = process.cpu_times()
        except psutil.NoSuchProcess:
            continue
        total += times.user + times.system + times.children_user + times.children_system
    return total


def time_page(client: Client, path: str, repeats: int, server: psutil.Process) -> Timing:
    took, cpu_before = [], cpu_seconds(server)
    for _ in range(repeats):
        began = time.perf_counter()
        response = client.get(path, follow_redirects=True)
        took.append((time.perf_counter() - began) * 1000)
        if response.status_code != 200:
            raise click.ClickException(f"{path} answered {response.status}")
    cpu = (cpu_seconds(server) - cpu_before) * 1000 / repeats
    return Timing(statistics.median(took), max(took), cpu)


def measure(url: str, count: int, repeats: int, server_pid: int) -> dict[str, Timing]:
    with closing(Durable(url)) as app:
        client = Client(create_dashboard(app, authorize=lambda request: True))
        client.get("/workers")  # connects
        server = psutil.Process(server_pid)
        with app.database.pool.transaction() as conn:
            group = "".join(it.group for it in failure_groups(conn, {"task": "task-5"}).groups)
        return {
            name: time_page(client, path, repeats, server)
            for name, path in pages(count, group).items()
        }


@click.command()
@click.option("--executions", default=1_000_000, type=click.IntRange(2 * BROOD), show_default=True)
@click.option("--repeats", default=15, type=click.IntRange(1), show_default=True)
@click.option(
    "--failing", default=1000, type=click.IntRange(4), show_default=True, help="One in this many."
)
def main(executions: int, repeats: int, failing: int) -> None:
    """Time each page, filter and search. Exits with 1 if a median is over 300 ms."""
    with database.server() as postgres, database.fresh_database(postgres) as url:
        click.echo(f"Loading {executions:,} executions...", err=True)
        load(url, executions, failing)
        others = machine.OtherLoad()
        timings = measure(url, executions, repeats, postgres.pid)
        disturbance = others.cores()
    table = Table("Page", "Median ms", "Slowest ms", "CPU ms", box=None)
    for name, timing in timings.items():
        table.add_row(name, *(f"{figure:.0f}" for figure in timing))
    Console().print(table)
    click.echo(f"{machine.describe_hardware()}; other work used {disturbance:.1f} cores")
    if slow := [name for name, timing in timings.items() if timing.median_ms > TARGET_MS]:
        sys.exit(f"Over {TARGET_MS} ms: {'; '.join(slow)}")
