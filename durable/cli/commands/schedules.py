"""`durable schedules`."""

import click

from durable.cli import apps
from durable.cli.errors import Command
from durable.cli.parameters import json_option
from durable.values.display import stamp

_SCHEDULE = ("name", "task", "queue", "cron", "timezone", "catch_up", "declared", "next_at")


@click.command(cls=Command)
@json_option
@apps.database_options
def schedules(as_json: bool) -> None:
    """List schedules, and when each fires next."""
    from durable.cli import terminal
    from durable.services import clock, list_schedules

    with apps.connection() as conn:
        found, now = list_schedules(conn), clock.now(conn)
    rows = [
        (
            *(each.name, each.task, each.cron, each.timezone, stamp(each.next_at, now)),
            "cron=" if each.declared else "app.schedule",
        )
        for each in found
    ]
    headers = ("name", "task", "cron", "time zone", "next", "made by")
    data = (terminal.fields_of(each, (*_SCHEDULE, "payload")) for each in found)
    terminal.report(as_json, data, headers, rows, "There are no schedules.")
