"""`durable retry`."""

from typing import Any

import click

from durable.cli import apps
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

    One that is backing off is tried now, which counts as an attempt. To find those, add
    --backing-off.
    """
    from durable.services.actions import RETRY, TRY_NOW, retry_each, try_now_each
    from durable.services.queries.forecasts import of_retry, of_try_now
    from durable.services.queries.remedies import may_write

    if options["backing_off"]:
        if from_step is not None:
            raise click.UsageError("--from-step is for executions that have ended: leave it out")
        return act_on_matches(
            TRY_NOW,
            lambda conn, ids: of_try_now(),
            lambda app, ids: try_now_each(app.database.writing, ids),
            **options,
        )
    schema = apps.current_app().schema
    act_on_matches(
        RETRY,
        lambda conn, ids: of_retry(conn, ids, from_step, force, may_write=may_write(conn, schema)),
        lambda app, ids: retry_each(app.database.writing, ids, from_step, force=force),
        **options,
    )
