"""`durable fork`."""

import click

from durable.cli import apps
from durable.cli.errors import Command, Exit, Failure
from durable.cli.lookup import the_one
from durable.cli.parameters import json_option, yes_option


@click.command(cls=Command)
@click.argument("execution")
@click.option("--from-step", metavar="KEY", required=True, help="The first step to run again.")
@click.option("--dry-run", is_flag=True, help="Say what would run again, and change nothing.")
@yes_option
@json_option
@apps.database_options
def fork(execution: str, from_step: str, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Run a completed execution again from a step, as a new execution.

    It says which steps will happen a second time, and asks first.

    EXECUTION is an id, a dedupe key, a KEY=VALUE in meta, or a value under any meta key.
    """
    from durable.cli import terminal
    from durable.services.queries.forecasts import of_fork
    from durable.values import names

    app = apps.current_app()
    with app.database.pool.transaction() as conn:
        original = the_one(conn, execution)
        forecast = of_fork(conn, original, names.name(from_step, "--from-step"))
    if forecast.is_refused:
        raise Failure(forecast.will, Exit.REFUSED)
    terminal.note(forecast.will)
    if dry_run:
        if as_json:
            return terminal.print_json({"matched": [original]})
        return click.echo(f"Would fork execution {original}.")
    if not yes:
        terminal.confirm(f"Fork execution {original}?")
    handle = app.fork(original, from_step)
    if as_json:
        return terminal.print_json({"id": handle.id, "forked_from": original})
    click.echo(f"Forked execution {original} as {handle.id}.")
    terminal.note(forecast.did)
