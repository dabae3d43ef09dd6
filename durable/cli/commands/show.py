"""`durable show`."""

import click

from durable.cli import apps
from durable.cli.errors import Command
from durable.cli.lookup import limit_option, the_one
from durable.cli.parameters import json_option


@click.command(cls=Command, params=[limit_option(50, "The most steps, and children, to draw.")])
@click.argument("execution")
@json_option
@apps.database_options
def show(execution: str, limit: int, as_json: bool) -> None:
    """Show an execution with its steps and its children.

    EXECUTION is an id, a dedupe key, a KEY=VALUE in meta, or a value under any meta key.
    """
    from durable.cli.report import Report

    with apps.connection() as conn:
        report = Report(conn, the_one(conn, execution), limit)
    if as_json:
        report.print_json()
    else:
        report.draw()
