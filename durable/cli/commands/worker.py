"""`durable worker`."""

import logging
import os
import re
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import click

from durable.cli import apps
from durable.cli.errors import Command, unwinding_on_signals
from durable.cli.logs import log_level_option, start_logging
from durable.cli.parameters import count, listed
from durable.cli.supervisor import link
from durable.cli.supervisor.parent import reporting
from durable.values.durations import spell
from durable.values.typed import length

if TYPE_CHECKING:
    from durable.app import Durable
    from durable.runtime.worker.worker import Worker

W = TypeVar("W", bound="Worker")

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([KMGT])I?B?")
_length_option = partial(click.option, type=length, show_default=True, metavar="DURATION")


def size(text: str) -> int:
    """In bytes. As for Docker, a megabyte is 1,024 kilobytes however it is spelled."""
    found = _SIZE.fullmatch(text.strip().upper())
    if not found or not (total := int(float(found[1]) * 1024 ** ("KMGT".index(found[2]) + 1))):
        raise ValueError(f"{text!r} is not a size: give it a unit, like 500MB or 1.5GB")
    return total


@click.command(cls=Command)
@apps.app_argument
@click.option(
    "-q",
    "--queue",
    "--queues",
    "queues",
    multiple=True,
    metavar="NAME",
    help="Serve only these queues. Repeat it, or use commas.",
)
@click.option(
    "-c", "--concurrency", type=count, default="16", metavar="N", help="Threads.  [default: 16]"
)
@click.option(
    "--async-concurrency",
    type=count,
    default="200",
    metavar="N",
    help="Async handlers at once.  [default: 200]",
)
@click.option(
    "-p",
    "--processes",
    type=click.IntRange(1, 256),
    default=1,
    metavar="N",
    help="Worker processes.  [default: 1]",
)
@_length_option("--lease", default="30s", help="How soon others take over if this worker dies.")
@_length_option(
    "--shutdown-timeout", default="25s", help="How long steps get to finish after a signal."
)
@_length_option("--poll-interval", default="500ms", help="How often to look for work unprompted.")
@click.option("--drain", is_flag=True, help="Exit when nothing is due or running.")
@click.option(
    "--max-memory", type=size, metavar="SIZE", help="Replace a worker that has used this much."
)
@click.option("--max-runs", type=count, metavar="N", help="Replace a worker after N runs.")
@click.option(
    "--health-port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="Answer GET /health, for a liveness probe.",
)
@click.option("--health-host", metavar="ADDRESS", help="Where to answer it.  [default: 0.0.0.0]")
@click.option(
    "--reload", is_flag=True, help="Restart when a Python file under this folder changes."
)
@log_level_option
@apps.schema_option
def worker(
    queues: tuple[str, ...],
    concurrency: int,
    async_concurrency: int,
    processes: int,
    drain: bool,
    max_memory: int | None,
    max_runs: int | None,
    health_port: int | None,
    health_host: str | None,
    reload: bool,
    log_level: str | None,
    **lengths: timedelta,
) -> None:
    """Run an app's tasks, in processes that are replaced if they die or freeze.

    SIGTERM or Ctrl-C lets steps finish and hands the rest back. A second signal exits at once.
    """
    apps.require_code()
    if drain and (reload or processes > 1):
        option = "--reload" if reload else "--processes"
        raise click.UsageError(f"{option} keeps workers running, and --drain exits: give one")
    if health_host is not None and health_port is None:
        raise click.UsageError("--health-host needs a --health-port")
    spelled = {name: spell(value) for name, value in lengths.items()}  # for its messages
    places = {"concurrency": concurrency, "async_concurrency": async_concurrency}
    preparation = Preparation(log_level, listed(queues), **places, **spelled)
    work_if_supervised(preparation, max_runs, max_memory, drain=drain)

    if launch := apps.worker_launch():
        from durable.cli.supervisor.loop import Plan, Supervisor

        health = None if health_port is None else (health_host or "0.0.0.0", health_port)
        lease, shutdown_timeout = lengths["lease"], lengths["shutdown_timeout"]
        plan = Plan(processes, lease, shutdown_timeout, drain, reload, health, log_level)
        click.get_current_context().exit(Supervisor(launch, plan).run())
    if processes > 1 or max_memory or max_runs or reload or health_port is not None:
        raise click.UsageError(
            "this app exists only in the calling process, so its workers cannot have a "
            "supervisor: run the command from a shell, or leave out the options that need one"
        )
    work_here(preparation, drain=drain)


class Preparation:
    """Loads the app, and makes its worker."""

    def __init__(self, log_level: str | None, queues: list[str], **options: Any) -> None:
        self._log_level, self._queues, self._options = log_level, queues, options

    def load(self) -> "Durable":
        app = apps.whole_app()
        start_logging(self._log_level)
        apps.require_tasks(app)
        return app

    def worker(self, kind: type[W], app: "Durable") -> W:
        made = kind(app, self._queues or None, schemas=apps.given_schemas(), **self._options)
        _warn_of_unknown_queues(app, self._queues)
        return made


def work_if_supervised(
    preparation: Preparation,
    max_runs: int | None = None,
    max_memory: int | None = None,
    *,
    drain: bool = False,
) -> None:
    """In a process that a supervisor has started, this works and then exits."""
    if (pipes := os.environ.pop(link.VARIABLE, None)) is None:
        return
    with reporting(pipes) as supervisor:
        app = preparation.load()  # before the engine, which must see the app's gevent patch
        from durable.cli.supervisor.supervised import Limits, SupervisedWorker

        limits = Limits(max_runs, max_memory)
        preparation.worker(SupervisedWorker, app).work(supervisor, limits, drain=drain)


def work_here(preparation: Preparation, *, drain: bool = False) -> None:
    """For an app that no other process can load, such as a test's."""
    from durable.runtime.worker.worker import Worker

    prepared = preparation.worker(Worker, preparation.load())
    if drain:
        with unwinding_on_signals(code=0):
            prepared.drain()
    else:
        prepared.run()


def _warn_of_unknown_queues(app: "Durable", served: list[str]) -> None:
    """Not an error, since an invocation may name any queue."""
    from durable.services.queries.explain.wording import nearest

    declared = {task.queue for task in app.tasks.values()}
    for name in served:
        if name not in declared:
            hint = nearest(name, declared)
            logging.getLogger("durable").warning("no task declares queue %r%s", name, hint)
