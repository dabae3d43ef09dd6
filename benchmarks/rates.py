"""One worker's rates with no peers installed: across a network, and on any interpreter."""

from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from functools import partial

from benchmarks.peers.measure import Measurement, drain, start_delay, submit_singly
from benchmarks.peers.systems.durable import Adapter
from benchmarks.support.database import fresh_database
from benchmarks.support.network import delayed
from benchmarks.support.sections import command, summary
from durable.local import LocalPostgres


def _draining(task: str, count: int, threads: int) -> Callable[[str, Adapter], Measurement]:
    return partial(drain, task=task, count=count, options={"concurrency": threads})


_RATES: dict[str, Callable[[str, Adapter], Measurement]] = {
    "no-ops": _draining("noop", 20_000, 16),
    "five steps": _draining("steps", 1000, 16),
    "five steps, 100 threads": _draining("steps", 2500, 100),
    "request and reply": _draining("reply", 2500, 16),
    "invokes": lambda url, client: submit_singly(client, 200),
}


def _rates(postgres: LocalPostgres, delay: float) -> Iterator[str]:
    def measured(measure: Callable[[str, Adapter], Measurement]) -> Measurement:
        with (
            fresh_database(postgres) as near,
            delayed(near, delay) if delay else nullcontext(near) as url,
            closing(Adapter(url)) as client,
        ):
            return measure(url, client)

    for name, measure in _RATES.items():
        yield f"{name}: {measured(measure).value:,.0f} a second"
    starts = measured(partial(start_delay, count=15, in_session=False))
    yield f"start delay: {summary(starts.delays_ms, 'ms')}"


def direct(postgres: LocalPostgres) -> Iterator[str]:
    """Over a unix socket."""
    return _rates(postgres, 0)


def one_ms(postgres: LocalPostgres) -> Iterator[str]:
    """Through a relay that adds 1 ms to each round trip."""
    return _rates(postgres, 0.001)


def five_ms(postgres: LocalPostgres) -> Iterator[str]:
    """Through a relay that adds 5 ms to each round trip."""
    return _rates(postgres, 0.005)


main = command(direct, one_ms, five_ms)
