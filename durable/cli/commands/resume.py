"""`durable resume`."""

from typing import Any

import click

from durable.cli.bulk import act_on_matches, choosing
from durable.cli.errors import Command


@click.command(cls=Command)
@choosing
def resume(**options: Any) -> None:
    """Let paused executions go on, each with the children that were paused with it.

    Given ids, it acts at once. Given keys, meta values or filters, it counts the paused
    executions that match and asks first.
    """
    from durable.services.actions import RESUME, resume_each
    from durable.services.queries.forecasts import of_resume

    act_on_matches(
        RESUME, of_resume, lambda app, ids: resume_each(app.database.writing, ids), **options
    )
