"""`durable migrate`."""

from functools import partial

import click

from durable.cli import apps
from durable.cli.cells import in_each_cell
from durable.cli.errors import Command


@click.command(cls=Command)
@apps.app_argument
@apps.database_options
@in_each_cell(headed=False)
def migrate() -> None:
    """Create durable's tables, or bring them up to date."""
    app = apps.current_app()
    applied = app.migrate(progress=partial(click.echo, err=True))
    done = f"Applied {', '.join(applied)}" if applied else "Nothing to apply"
    click.echo(f'{done}: schema "{app.database.schema}" is up to date.')
