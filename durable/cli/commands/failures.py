"""`durable failures`."""

from dataclasses import asdict
from typing import Any

import click

from durable.cli import apps
from durable.cli.cells import in_each_cell
from durable.cli.errors import Command
from durable.cli.filters import filter_options, filters_from
from durable.cli.parameters import json_option
from durable.values.display import clipped, clock_time, counted


@click.command(cls=Command)
@filter_options
@json_option
@apps.database_options
@in_each_cell()
def failures(as_json: bool, **options: Any) -> None:
    """Group failed executions by their task and cause.

    To list or retry a group, give its key to --error-group.
    """
    from durable.cli import terminal
    from durable.services import clock
    from durable.services.queries.failures import MOST_READ, failure_groups

    if options["status"]:
        raise click.UsageError("only failed executions are grouped: leave out --status")
    with apps.connection() as conn:
        found = failure_groups(conn, filters_from(options, clock.now(conn)))
    rows = [
        (
            *(each.group, each.task, f"{each.count:,}"),
            *(clock_time(each.first_at), clock_time(each.last_at), clipped(each.error, 300)),
        )
        for each in found.groups
    ]
    headers = ("group", "task", "count", "first", "last", "error")
    terminal.report(as_json, map(asdict, found.groups), headers, rows, "No failure matches.")
    if found.omitted:
        terminal.note(f"And {counted(found.omitted, 'smaller group')}.")
    if found.is_cut_short:
        terminal.note(f"Only the newest {MOST_READ:,} failures were counted: add a filter.")
