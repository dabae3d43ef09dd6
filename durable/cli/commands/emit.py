"""`durable emit`."""

from typing import Any

import click

from durable.cli import apps
from durable.cli.errors import Command
from durable.cli.lookup import the_one
from durable.cli.parameters import json_option, payload_argument


@click.command(cls=Command)
@click.argument("name")
@payload_argument
@click.option("--to", metavar="EXECUTION", help="Address it to one execution.")
@click.option("--dedupe-key", metavar="KEY", help="Emit nothing if an event has this key.")
@json_option
@apps.database_options
def emit(name: str, payload: Any, to: str | None, dedupe_key: str | None, as_json: bool) -> None:
    """Publish an event, and print its id.

    PAYLOAD is JSON, or - to read JSON from standard input.
    """
    from durable.cli import terminal

    app, recipient = apps.current_app(), None
    if to is not None:
        with app.database.pool.transaction() as conn:
            recipient = the_one(conn, to)
    event_id = app.emit(name.strip(), payload, to=recipient, dedupe_key=dedupe_key)
    if as_json:
        terminal.print_json({"id": event_id})
    else:
        click.echo(event_id)
