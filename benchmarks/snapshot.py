"""How much of its rate each path keeps while another session holds an old snapshot.

One worker runs throughout. The usual rate is taken before the snapshot and after it has ended.
"""

import statistics
import time
from collections.abc import Callable, Sequence

import click
import psycopg

from benchmarks.support.callers import Crowd
from benchmarks.support.database import server
from benchmarks.support.machine import OtherLoad, describe_hardware
from benchmarks.support.stage import Stage, stage
from benchmarks.support.workers import RunFailed
from durable import Invocation

ROUNDS = 3
# Each path's tasks, and how many of the first are invoked at a time.
PATHS = {
    "no-ops": (["noop"], 50_000),
    "groups": (["noop"], 40_000),
    "steps": (["steps"], 5000),
    "children": (["child", "noop"], 8000),
    "events": (["request", "answer"], 5000),
    "sleeps": (["nap"], 10_000),
    "entities": (["counter.add"], 10_000),
    "busy-entities": (["counter.add"], 10_000),
    "limited-tasks": (["limited"], 4000),
    "limited-steps": (["limited_step"], 3000),
    "waiting-steps": (["waiting_step"], 1500),
    "live": (["steps"], 5000),
}
_ENDED_LAST = "SELECT max(ended_at) FROM durable.executions"


class Path:
    def __init__(self, on: Stage, name: str) -> None:
        self._on, self._name, self._invoked = on, name, 0
        self._tasks, self._size = PATHS[name]
        self.executions = 0

    def _invocation(self, number: int) -> Invocation[object]:
        match self._name:
            case "groups":
                return Invocation(None, group=str(number % 100))
            case "entities":
                return Invocation(None, entity_id=number // 10_000 * 1000 + number % 1000)
            case "busy-entities":
                return Invocation(None, entity_id=number % 1000)
        return Invocation(number if self._name == "events" else None)

    def drain(self) -> float:
        """Its executions a second, for one backlog."""
        on, numbers = self._on, range(self._invoked, self._invoked + self._size)
        on.app.pause_queue("default")
        handles = on.app.invoke_many(self._tasks[0], list(map(self._invocation, numbers)))
        time.sleep(0.5)
        began = on.ask("SELECT now()")
        on.app.resume_queue("default")
        handles[-1].result("10m")
        ours = f"id BETWEEN '{handles[0].id}' AND '{handles[-1].id}'"
        while on.count(f"{ours} AND (ended_at IS NULL) IS TRUE"):
            time.sleep(0.1)
        if on.count(f"{ours} AND status = 'completed'") != self._size:
            raise RunFailed("some did not complete")
        self._invoked += self._size
        self.executions += self._size * len(self._tasks)
        return self._size / float((on.ask(_ENDED_LAST) - began).total_seconds())

    def call(self) -> float:
        """Answers a second, for 64 callers who each wait for theirs."""
        return Crowd(64, 3, {}).on_threads(lambda _: self._on.app.invoke("steps").result()).rate


def measure(on: Stage, name: str, history: int) -> str:
    path = Path(on, name)
    once: Callable[[], float] = path.call if name == "live" else path.drain
    path.drain()
    usual = [once() for _ in range(ROUNDS)]
    with psycopg.connect(on.url) as report:
        report.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        report.execute("SELECT 1")
        path.executions = 0
        while path.executions < history:
            path.drain()
        held = [once() for _ in range(ROUNDS)]
    on.conn.execute("VACUUM")
    usual += [once() for _ in range(ROUNDS)]
    rate, usual_rate = statistics.median(held), statistics.median(usual)
    span = "{:,.0f} ({:,.0f} to {:,.0f})".format
    return (
        f"{span(rate, min(held), max(held))} a second, against "
        f"{span(usual_rate, min(usual), max(usual))}: {rate / usual_rate:.2f} times"
    )


@click.command(help=__doc__)
@click.argument("only", type=click.Choice(list(PATHS)), nargs=-1)
@click.option("--history", type=click.IntRange(0), default=500_000, show_default=True)
def main(only: Sequence[str], history: int) -> None:
    click.echo(describe_hardware())
    with server() as postgres:
        for name in only or PATHS:
            with stage(postgres) as on, on.workers(*PATHS[name][0]):
                others = OtherLoad()
                line = measure(on, name, history)
                click.echo(f"{name}: {line} (other load {others.cores():.2f} cores)")
