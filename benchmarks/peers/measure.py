"""One run: one entrant doing one workload in a database of its own."""

import random
import statistics
import time
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from benchmarks.peers.plan import Entrant, Workload
from benchmarks.peers.systems import load
from benchmarks.peers.systems.base import CREATE_LEDGER, Options, System
from benchmarks.support.database import analyze_loaded_tables, connect, scalar
from benchmarks.support.machine import OtherLoad
from benchmarks.support.workers import StartTimes, wait_for_count, wait_until, worker_process

BATCH = 1000
DELAY_SAMPLES = 30
WARM_UPS = 10


@dataclass(frozen=True)
class Measurement:
    value: float
    count: int
    other_cores: float
    delays_ms: list[float] = field(default_factory=list)


def measure(
    url: str, workload: Workload, entrant: Entrant, options: Options, scale: float
) -> Measurement:
    adapter = load(entrant.system)
    full_size = DELAY_SAMPLES if workload.is_delay else adapter.sizes[workload.name]
    count = max(1, round(full_size * scale))
    with closing(adapter(url)) as client:
        match workload.name:
            case "invoke":
                return submit_singly(client, count)
            case "invoke-many":
                return submit_in_batches(client, count)
            case "start-delay":
                return start_delay(url, client, count, in_session=entrant.in_session)
            case task:
                return drain(url, client, "async-" * entrant.is_async + task, count, options)


def load_backlog(client: System, task: str, count: int) -> None:
    for first in range(0, count, BATCH):
        client.submit_many(task, range(count)[first : first + BATCH])


def submit_singly(client: System, count: int) -> Measurement:
    for number in range(WARM_UPS):
        client.submit("noop", number)
    others, began = OtherLoad(), time.monotonic()
    for number in range(count):
        client.submit("noop", number)
    return Measurement(count / (time.monotonic() - began), count, others.cores())


def submit_in_batches(client: System, count: int) -> Measurement:
    client.submit_many("noop", range(WARM_UPS))
    others, began = OtherLoad(), time.monotonic()
    load_backlog(client, "noop", count)
    return Measurement(count / (time.monotonic() - began), count, others.cores())


def drain(url: str, client: System, task: str, count: int, options: Options) -> Measurement:
    """Timed from the first handler's start, so as to leave out importing and connecting."""
    load_backlog(client, task, count)
    starts = StartTimes(count)
    with connect(url) as conn:
        conn.execute(CREATE_LEDGER)
        analyze_loaded_tables(conn)
        with worker_process(client.serve, url, options, starts.record) as worker:
            wait_until(worker, starts.any, "the first handler")
            others = OtherLoad()
            finished = partial(scalar, conn, client.count_finished(task))
            ended = wait_for_count(worker, finished, count)
            other_cores = others.cores()
    return Measurement(count / (ended - starts.earliest()), count, other_cores)


def start_delay(url: str, client: System, count: int, *, in_session: bool) -> Measurement:
    """From just before the call to the handler's first line, on a worker with default settings."""
    submit = client.submit_in_session if in_session else client.submit
    total = count + WARM_UPS
    starts = StartTimes(total)
    # Uneven pauses, the same for everyone, so that no poller is met at one point of its cycle.
    pauses = random.Random(0)
    with connect(url) as conn, worker_process(client.serve, url, {}, starts.record) as worker:
        finished = partial(scalar, conn, client.count_finished("noop"))
        submit("noop", count)
        wait_until(worker, starts.any, "the first handler")
        for number in range(count + 1, total):
            time.sleep(0.02)
            submit("noop", number)
        wait_for_count(worker, finished, WARM_UPS)

        others, sent = OtherLoad(), []
        for number in range(count):
            time.sleep(pauses.uniform(0.05, 0.15))
            sent.append(time.monotonic())
            submit("noop", number)
        time.sleep(0.05)  # Counting at once would compete with the last sample.
        wait_for_count(worker, finished, total)
        other_cores = others.cores()
    delays = [1000 * (starts[number] - at) for number, at in enumerate(sent)]
    return Measurement(statistics.median(delays), count, other_cores, delays)
