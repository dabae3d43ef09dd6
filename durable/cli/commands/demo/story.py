"""What the demo does. Everything that it prints of the orders is read from the database."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import click
import sqlalchemy as sa

from durable.app import Durable
from durable.cli import terminal
from durable.cli.commands.demo import shop
from durable.cli.errors import Exit, Failure
from durable.db.urls import URL_VARIABLE
from durable.local import LocalPostgres
from durable.models import OPEN, Execution, Status
from durable.services import Invocation
from durable.values.display import counted

_EACH = 3  # threads in a worker, and so its share of the orders
_LEASE = "3s"
_PATIENCE = 60.0

Process = subprocess.Popen[bytes]


def tell() -> None:
    with ExitStack() as stack:
        click.echo("Starting a private PostgreSQL server and two workers.")
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="durable-demo-"))
        url = stack.enter_context(LocalPostgres(folder)).url
        app = stack.enter_context(closing(Durable(url)))
        app.migrate()
        shop.journal.create(app.database.engine)
        Story(app, {name: stack.enter_context(_worker(url)) for name in "AB"}).tell()


@contextmanager
def _worker(url: str) -> Iterator[Process]:
    options: tuple[str, ...] = (
        "--concurrency",
        str(_EACH),
        "--lease",
        _LEASE,
        "--log-level",
        "error",
    )
    options += ("--shutdown-timeout", "0")
    command = (sys.executable, "-m", "durable", "worker", f"{shop.__name__}:app", *options)
    with subprocess.Popen(command, cwd="/", env=os.environ | {URL_VARIABLE: url}) as process:
        try:
            yield process
        finally:
            process.terminate()


class Story:
    def __init__(self, app: Durable, workers: dict[str, Process]) -> None:
        self._app, self._workers = app, workers
        self._names = {process.pid: name for name, process in workers.items()}

    def tell(self) -> None:
        orders = [shop.Order(1001 + n, 1500 + 250 * n) for n in range(_EACH * len(self._workers))]
        with self._app.database.engine.begin() as door:
            door.execute(sa.select(sa.func.pg_advisory_xact_lock(shop.WAREHOUSE_DOOR)))
            self._app.invoke_many(
                shop.fulfil, [Invocation(order, meta={"order": order.number}) for order in orders]
            )
            self._await(lambda: all((each.number, "pack") in self._journal() for each in orders))
            click.echo("\nThe orders are half-way. Each cell names the worker that ran the step.\n")
            halfway = self._draw()
            victim = self._kill(self._workers.pop("A"))
        killed_at = time.monotonic()
        click.echo(f"\nKilled worker A (pid {victim}) with SIGKILL. Its lease lasts {_LEASE}.")
        self._await(lambda: not self._app.list_executions(status=OPEN, limit=1))
        click.echo(f"{time.monotonic() - killed_at:.1f} s later:\n")
        self._judge(halfway, self._draw())

    def _kill(self, supervisor: Process) -> int:
        """As if its machine had failed: with its supervisor, which would replace it at once."""
        its = sa.select(shop.journal.c.pid).where(shop.journal.c.supervisor == supervisor.pid)
        with self._app.database.engine.connect() as conn:
            pid: int = conn.scalars(its.limit(1)).one()
        supervisor.send_signal(signal.SIGSTOP)
        os.kill(pid, signal.SIGKILL)
        supervisor.kill()
        supervisor.wait()
        return pid

    def _judge(self, halfway: list[Execution], ended: list[Execution]) -> None:
        journal = self._journal()
        finished = [(_number(each), step.key) for each in halfway for step in each.steps]
        repeated = sum(len(journal[step]) > 1 for step in finished)
        interrupted = sum(len(runs) > 1 for runs in journal.values()) - repeated
        completed = sum(each.status == Status.COMPLETED for each in ended)
        click.echo(
            f"\n{completed} of {counted(len(ended), 'order')} completed. Of the {len(finished)} "
            f"steps finished before the kill, {repeated} ran again.\nWorker B reran the "
            f"{counted(interrupted, 'step')} that the kill cut short."
        )
        if repeated or completed < len(ended):
            raise Failure("that should not happen: please report it as a bug", Exit.REFUSED)

    def _journal(self) -> dict[tuple[int, str], list[str]]:
        """Who ran each step of each order."""
        runs = defaultdict(list)
        with self._app.database.engine.connect() as conn:
            for row in conn.execute(sa.select(shop.journal).order_by(shop.journal.c.id)):
                runs[row.order, row.step].append(self._names[row.supervisor])
        return runs

    def _draw(self) -> list[Execution]:
        executions, journal = self._app.list_executions()[::-1], self._journal()

        def cell(execution: Execution, key: str) -> str:
            who = ", then ".join(journal[_number(execution), key])
            is_stored = any(step.key == key for step in execution.steps)
            return who if is_stored or not who else f"{who} (under way)"

        rows = [
            (
                _number(each),
                *(cell(each, key) for key in shop.STEPS),
                *(terminal.state(each.status), each.result),
            )
            for each in executions
        ]
        terminal.draw(terminal.table(("order", *shop.STEPS, "status", "result"), rows))
        return executions

    def _await(self, has_happened: Callable[[], bool]) -> None:
        give_up = time.monotonic() + _PATIENCE
        while not has_happened():
            for name, process in self._workers.items():
                if process.poll() is not None:
                    raise Failure(f"worker {name} exited: see its message above", Exit.REFUSED)
            if time.monotonic() > give_up:
                why = self._app.explain(self._app.list_executions(status=OPEN)[0])
                raise Failure(f"the orders are stuck: {why}", Exit.TIMED_OUT)
            time.sleep(0.05)


def _number(execution: Execution) -> int:
    return int(execution.payload["number"])
