"""What turns between groups give, and what they cost."""

import time
from collections.abc import Iterator

from benchmarks.support.sections import command, ratio, summary
from benchmarks.support.stage import stage
from benchmarks.support.workers import RunFailed
from durable.local import LocalPostgres


def small_tenant(postgres: LocalPostgres) -> Iterator[str]:
    """How long one group's only job waits to start, behind another group's 1,000,000."""
    with stage(postgres) as on:
        on.load("takes", 1_000_000, 0.01, group="large")
        with on.workers("takes"):
            delays = []
            for tenant in range(10):
                time.sleep(0.3)
                called = time.time()
                began = on.app.invoke("takes", 0.0, group=f"small-{tenant}").result("60s")
                delays.append(1000 * (began - called))
        if on.count("ended_at IS NULL") < 900_000:
            raise RunFailed("the backlog did not last")
        yield summary(delays, "ms")


def many_groups(postgres: LocalPostgres) -> Iterator[str]:
    """No-ops that are spread over 10,000 groups, beside no-ops that have no group."""
    total, plain, grouped = 50_000, [], []
    for _ in range(3):
        with stage(postgres) as on:
            plain.append(on.drain_rate("noop", total))
        with stage(postgres) as on:
            on.app.pause_queue("default")
            on.spread("noop", total, "group", 10_000)
            with on.workers("noop"):
                on.app.resume_queue("default")
                on.await_end_of("noop")
            grouped.append(on.rate_of("noop", total))
    yield f"{summary(grouped, 'a second')}, {ratio(grouped, plain)}"


main = command(small_tenant, many_groups)
