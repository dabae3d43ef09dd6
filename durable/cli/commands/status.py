"""`durable status`."""

from dataclasses import asdict

import click

from durable.cli import apps
from durable.cli.cells import in_each_cell
from durable.cli.errors import Command, Exit
from durable.cli.parameters import json_option
from durable.values.display import inert


@click.command(cls=Command)
@json_option
@apps.database_options
@in_each_cell()
def status(as_json: bool) -> None:
    """Say what is wrong now. It exits with 1 if anything is."""
    from durable.cli import terminal
    from durable.services import queue_stats
    from durable.services.queries.troubles import pauses, troubles

    with apps.connection() as conn:
        found, paused = troubles(conn, queue_stats(conn).values()), pauses(conn)
    if as_json:
        terminal.print_json([asdict(each) for each in found])
    else:
        click.echo("\n".join(inert(each.text) for each in found) or "Nothing needs attention.")
    if paused:
        terminal.note(f"{paused} See `durable list --paused`.")
    if found:
        click.get_current_context().exit(Exit.REFUSED)
