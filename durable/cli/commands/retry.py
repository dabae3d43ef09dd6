"""`durable retry`."""

from typing import Any

import click

from durable.cli.bulk import act_on_matches, choosing
from durable.cli.errors import Command


@click.command(cls=Command)
@click.option("--from-step", metavar="KEY", help="Run this step and all later ones again.")
@click.option(
    "--force", is_flag=True, help="Keep a call's steps, though its entity's state has changed."
)
@choosing
def retry(from_step: str | None, force: bool, **options: Any) -> None:
    """Rerun executions, keeping their finished steps.

    Given ids, it acts at once. Given keys, meta values or filters, it counts the failed
    executions that match and asks first. For cancelled ones, add --status cancelled.

    For blocked ones, add --blocked. One that has diverged from its history then runs the new
    steps that it was blocked at, and a field that may have been renamed takes its default.
    """
    from durable.services.actions import RETRY, retry_each

    act_on_matches(
        RETRY,
        lambda app, ids: retry_each(app.database.writing, ids, from_step, force=force),
        **options,
    )
