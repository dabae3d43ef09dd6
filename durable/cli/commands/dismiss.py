"""`durable dismiss`."""

from uuid import UUID

import click

from durable.cli import apps
from durable.cli.errors import Command
from durable.cli.parameters import json_option
from durable.values.display import counted


def _id(text: str) -> UUID:
    """No search, which might find a refund that nobody has settled."""
    from durable.values.names import execution_id

    try:
        return execution_id(text)
    except ValueError:
        raise ValueError(f"{text!r} is no id: take it from `durable list --owed`") from None


@click.command(cls=Command)
@click.argument("compensations", nargs=-1, required=True, metavar="ID...", type=_id)
@json_option
@apps.database_options
def dismiss(compensations: tuple[UUID, ...], as_json: bool) -> None:
    """Mark failed compensations as settled by hand.

    Each then counts as having run, so neither it nor the execution that it undoes can be retried.
    `durable list --owed` shows those that are left.
    """
    from durable import services
    from durable.cli import terminal

    ids = sorted(set(compensations))
    with apps.current_app().database.writing() as conn:
        for each in ids:
            services.dismiss(conn, each)
    if as_json:
        return terminal.print_json({"dismissed": ids})
    click.echo(f"Dismissed {counted(len(ids), 'compensation')}.")
