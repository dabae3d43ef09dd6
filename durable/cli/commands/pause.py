"""`durable pause`."""

from typing import Any

import click

from durable.cli.bulk import act_on_matches, choosing
from durable.cli.errors import Command


@click.command(cls=Command)
@choosing
def pause(**options: Any) -> None:
    """Hold executions, each with its linked children, before their next step.

    Given ids, it acts at once. Given keys, meta values or filters, it counts the open
    executions that match and asks first. Only its id pauses a compensation.
    """
    from durable.services.actions import PAUSE, pause_each
    from durable.services.queries.forecasts import of_pause

    act_on_matches(
        PAUSE, of_pause, lambda app, ids: pause_each(app.database.writing, ids), **options
    )
