"""`durable show`."""

import click

from durable.cli import apps
from durable.cli.cells import in_each_cell
from durable.cli.errors import Command
from durable.cli.lookup import limit_option, the_one
from durable.cli.parameters import json_option


@click.command(
    cls=Command, params=[limit_option(50, "The most steps, items and children to draw.")]
)
@click.argument("execution")
@click.option(
    "-f", "--follow", is_flag=True, help="First show its progress and stream until it ends."
)
@json_option
@apps.database_options
@in_each_cell(search="execution")
def show(execution: str, limit: int, follow: bool, as_json: bool) -> None:
    """Show an execution with its steps and its children.

    EXECUTION is an id, a dedupe key, a KEY=VALUE in meta, or a value under any meta key.
    """
    from durable.cli import following
    from durable.cli.report import Report

    app = apps.current_app()
    with app.database.pool.transaction() as conn:
        execution_id = the_one(conn, execution)
    if follow:
        following.follow(app, execution_id)
    with app.database.pool.transaction() as conn:
        report = Report(conn, execution_id, limit)
    if as_json:
        report.print_json()
    else:
        report.draw()
