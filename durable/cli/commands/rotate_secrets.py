"""`durable rotate-secrets`."""

import click

from durable.cli import apps
from durable.cli.cells import in_each_cell
from durable.cli.errors import Command
from durable.cli.parameters import json_option
from durable.values.display import counted


@click.command("rotate-secrets", cls=Command)
@json_option
@apps.database_options
@in_each_cell()
def rotate_secrets(as_json: bool) -> None:
    """Encrypt the stored secrets under the first key.

    The keys are the app's, or those in DURABLE_SECRET_KEYS. Once it has succeeded, the others may
    be dropped.
    """
    from durable.cli import terminal

    changed = apps.current_app().rotate_secrets()
    if as_json:
        terminal.print_json({"rotated": changed})
    else:
        click.echo(f"Encrypted {counted(changed, 'value')} anew. All are under the first key.")
