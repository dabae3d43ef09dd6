"""`durable explain`."""

import click

from durable.cli import apps
from durable.cli.cells import in_each_cell
from durable.cli.errors import Command
from durable.cli.filters import no_match
from durable.cli.lookup import limit_option
from durable.cli.parameters import json_option


@click.command(cls=Command, params=[limit_option(20, "The most matches to explain.")])
@click.argument("execution")
@json_option
@apps.database_options
@in_each_cell(search="execution")
def explain(execution: str, limit: int, as_json: bool) -> None:
    """Say why an execution is where it is.

    EXECUTION is an id, a dedupe key, a KEY=VALUE in meta, or a value under any meta key.
    """
    from durable import services
    from durable.cli import terminal
    from durable.services.actions import roots

    with apps.connection() as conn:
        if not (ids := roots(conn, execution, with_survivors=True)):
            raise no_match(execution)
        said = {each: services.explain(conn, each) for each in reversed(ids[-limit:])}
    if as_json:
        terminal.print_json([{"id": each, "explanation": why} for each, why in said.items()])
    else:
        click.echo("\n".join(f"{each} {why}".replace("\n", "\n  ") for each, why in said.items()))
    if len(ids) > limit:
        terminal.note(f"These are the newest {limit:,} of {len(ids):,}: raise --limit for more.")
