"""`durable list`."""

from typing import Any

import click

from durable.cli import apps
from durable.cli.cells import in_each_cell
from durable.cli.errors import Command
from durable.cli.filters import filter_options, filters_from
from durable.cli.lookup import limit_option
from durable.cli.parameters import json_option


@click.command("list", cls=Command, params=[limit_option(50, "The most to list.")])
@click.argument("search", required=False)
@filter_options
@click.option("--after", metavar="ID", help="Go on from the last execution of a page.")
@json_option
@apps.database_options
@in_each_cell()
def list_(search: str | None, limit: int, after: str | None, as_json: bool, **options: Any) -> None:
    """List executions, newest first. A search gives the tops of its trees first.

    SEARCH is an id, a dedupe key, a KEY=VALUE in meta, or a value under any meta key.
    """
    from durable.cli import terminal
    from durable.services import clock, find_executions

    with apps.connection() as conn:
        now = clock.now(conn)
        filters = filters_from(options, now)
        found = find_executions(conn, search, limit, after=after, brief=True, **filters)
    if as_json:
        terminal.print_json([terminal.summary(each) for each in found])
    elif not found:
        terminal.note("No execution matches.")
    else:
        terminal.draw(terminal.executions_table(found, now))
        if len(found) == limit:
            terminal.note(f"There may be more: add --after {found[-1].id}")
