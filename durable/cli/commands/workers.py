"""`durable workers`."""

from dataclasses import asdict

import click

from durable.cli import apps
from durable.cli.cells import in_each_cell
from durable.cli.errors import Command
from durable.cli.parameters import json_option
from durable.values.display import inert, relative


@click.command(cls=Command)
@json_option
@apps.database_options
@in_each_cell()
def workers(as_json: bool) -> None:
    """List workers, and whether each is alive, late, stuck or lost."""
    from durable.cli import terminal
    from durable.services import list_workers
    from durable.services.queries.overview import lease_time

    with apps.connection() as conn:
        found, now = list_workers(conn), lease_time(conn)
    rows = [
        (
            *(each.host, each.pid, terminal.state(each.status)),
            None
            if each.is_silent
            else ", ".join(f"{n}/{most}{' async' * it}" for it, (n, most) in each.loads.items()),
            ", ".join(each.queues),
            relative(each.started_at, now),
            each.seen_at and relative(each.seen_at, now),
        )
        for each in found
    ]
    headers = ("host", "pid", "status", "running", "queues", "started", "seen")
    terminal.report(
        as_json,
        (asdict(each) | {"status": each.status} for each in found),
        headers,
        rows,
        "No worker is running.",
    )
    for each in () if as_json else found:
        if each.status == "stuck":
            click.echo(f"\n{inert(each.host)} pid {each.pid} is stuck:")
            click.echo("\n".join(f"  {inert(place)}" for place in each.stuck_at or ()))
