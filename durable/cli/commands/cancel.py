"""`durable cancel`."""

from typing import Any

import click

from durable.cli.bulk import act_on_matches, choosing
from durable.cli.errors import Command


@click.command(cls=Command)
@click.option("--reason", metavar="TEXT", help="[default: Cancelled by user]")
@choosing
def cancel(reason: str | None, **options: Any) -> None:
    """Cancel executions, each with its linked children.

    Given ids, it acts at once. Given keys, meta values or filters, it counts the open
    executions that match and asks first. Only its id cancels a compensation.
    """
    from durable.services.actions import CANCEL, cancel_each
    from durable.services.queries.forecasts import of_cancel

    act_on_matches(
        CANCEL,
        of_cancel,
        lambda app, ids: cancel_each(app.database.writing, ids, reason),
        **options,
    )
