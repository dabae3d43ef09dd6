"""`durable retry`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from uuid import UUID

import click

from durable.cli.bulk import Outcomes, act_on_matches, choosing
from durable.cli.errors import Command
from durable.errors import ExecutionBusy, ExecutionNotFound, NotRetryable

if TYPE_CHECKING:
    from durable.app import Durable


@click.command(cls=Command)
@click.option("--from-step", metavar="KEY", help="Run this step and all later ones again.")
@choosing
def retry(from_step: str | None, **options: Any) -> None:
    """Rerun executions, keeping their finished steps.

    Given ids, it acts at once. Given keys, meta values or filters, it counts the failed
    executions that match and asks first. For cancelled ones, add --status cancelled.

    For blocked ones, add --blocked. One that has diverged from its history then runs the new
    steps that it was blocked at.
    """
    from durable.cli import terminal
    from durable.services.actions import RETRY

    def retry_each(app: "Durable", ids: Sequence[UUID]) -> Outcomes:
        for [each] in terminal.in_batches("Retrying", ids, 1):
            try:
                app.retry(each, from_step=from_step)
            except (NotRetryable, ExecutionBusy, ExecutionNotFound) as error:
                yield each, str(error)
            else:
                yield each, None

    act_on_matches(RETRY, retry_each, **options)
