"""The `durable` command.

So that `--help` is quick, its modules import SQLAlchemy, rich and Alembic only inside commands.
"""

import click

from durable.cli.apps import Host, database_options
from durable.cli.commands import demo
from durable.cli.commands.cancel import cancel
from durable.cli.commands.check import check
from durable.cli.commands.dashboard import dashboard
from durable.cli.commands.dev import dev
from durable.cli.commands.dismiss import dismiss
from durable.cli.commands.emit import emit
from durable.cli.commands.entity import entity
from durable.cli.commands.erase import erase
from durable.cli.commands.explain import explain
from durable.cli.commands.failures import failures
from durable.cli.commands.fork import fork
from durable.cli.commands.invoke import invoke
from durable.cli.commands.limits import limits
from durable.cli.commands.list import list_
from durable.cli.commands.migrate import migrate
from durable.cli.commands.pause import pause
from durable.cli.commands.prune import prune
from durable.cli.commands.queues import queues
from durable.cli.commands.resume import resume
from durable.cli.commands.retry import retry
from durable.cli.commands.rotate_secrets import rotate_secrets
from durable.cli.commands.schedules import schedules
from durable.cli.commands.show import show
from durable.cli.commands.status import status
from durable.cli.commands.worker import worker
from durable.cli.commands.workers import workers
from durable.cli.errors import Group

__all__ = ["Host", "main"]


@click.group(
    "durable",
    cls=Group,
    commands=[
        *(worker, check, migrate, prune),
        *(status, failures, list_, show, explain, entity),
        *(erase, rotate_secrets),
        *(invoke, emit, cancel, retry, pause, resume, fork, dismiss),
        *(queues, limits, workers, schedules),
        *(dashboard, dev, demo.demo),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="sqlalchemy-durable", message="%(package)s %(version)s")
@database_options
def main() -> None:
    """Run, inspect and steer durable workflows.

    The database is the one in DURABLE_DATABASE_URL, unless an option names another.
    """
