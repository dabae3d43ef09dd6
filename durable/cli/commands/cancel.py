"""`durable cancel`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from uuid import UUID

import click

from durable.cli.bulk import Outcomes, act_on_matches, choosing
from durable.cli.errors import Command
from durable.errors import ExecutionBusy, ExecutionNotFound

if TYPE_CHECKING:
    from durable.app import Durable


@click.command(cls=Command)
@click.option("--reason", metavar="TEXT", help="[default: Cancelled by user]")
@choosing
def cancel(reason: str | None, **options: Any) -> None:
    """Cancel executions, each with its linked children.

    Given ids, it acts at once. Given keys, meta values or filters, it counts the open
    executions that match and asks first. Only its id cancels a compensation.
    """
    from durable.cli import terminal
    from durable.services.actions import CANCEL, TOO_LATE_TO_CANCEL, cancel_many
    from durable.services.executions.fence import Verdict

    def cancel_each(app: "Durable", ids: Sequence[UUID]) -> Outcomes:
        too_late, busy = TOO_LATE_TO_CANCEL, []
        for batch in terminal.in_batches("Cancelling", ids, 200):
            with app.database.pool.transaction() as conn:
                verdicts = cancel_many(conn, batch, reason)
            for each, verdict in zip(batch, verdicts, strict=True):
                if verdict == Verdict.BUSY:
                    busy.append(each)
                else:
                    yield each, None if verdict == Verdict.OK else too_late
        for each in busy:
            try:
                yield each, None if app.cancel(each, reason=reason) else too_late
            except (ExecutionBusy, ExecutionNotFound) as error:
                yield each, str(error)

    act_on_matches(CANCEL, cancel_each, **options)
