"""The `durable` command.

So that `--help` is quick, its modules import SQLAlchemy, rich and Alembic only inside commands.
"""

import click

from durable.cli import (
    checking,
    demo,
    looking,
    overview,
    serving,
    starting,
    steering,
    upkeep,
    working,
)
from durable.cli.apps import Host, database_options
from durable.cli.failing import Group

__all__ = ["Host", "main"]


@click.group(
    "durable",
    cls=Group,
    commands=[
        *(working.worker, checking.check, upkeep.migrate, upkeep.prune),
        *(looking.list_, looking.show, looking.explain),
        *(starting.invoke, starting.emit, steering.cancel, steering.retry),
        *(overview.queues, overview.workers, overview.schedules),
        *(serving.dashboard, serving.dev, demo.demo),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="sqlalchemy-durable", message="%(package)s %(version)s")
@database_options
def main() -> None:
    """Run, inspect and steer durable workflows.

    The database is the one in DURABLE_DATABASE_URL, unless an option names another.
    """
