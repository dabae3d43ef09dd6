"""Finding the execution that a person means, and showing what matches."""

from typing import TYPE_CHECKING, Any
from uuid import UUID

import click

from durable.cli.errors import Failure
from durable.cli.filters import no_match
from durable.cli.parameters import count

if TYPE_CHECKING:
    import sqlalchemy as sa

_MOST_MATCHES = 10  # that are offered when one was wanted


def limit_option(default: int, of: str) -> Any:
    return click.Option(
        ["-n", "--limit"], type=count, default=str(default), show_default=True, metavar="N", help=of
    )


def the_one(conn: "sa.Connection", text: str) -> UUID:
    from durable.services.actions import roots

    if not (ids := roots(conn, text)):
        raise no_match(text)
    if len(ids) > 1:
        preview(conn, ids)
        raise Failure(f"{text!r} matches {len(ids):,} executions: give the id of one")
    return ids[0]


def preview(conn: "sa.Connection", ids: list[UUID]) -> None:
    """The newest few, on standard error."""
    from durable.cli import terminal
    from durable.services import clock
    from durable.services.queries.overview import executions_by_id

    newest = executions_by_id(conn, ids[-_MOST_MATCHES:])
    terminal.draw(terminal.executions_table(newest, clock.now(conn)), err=True)
    if len(ids) > _MOST_MATCHES:
        terminal.note(f"and {len(ids) - _MOST_MATCHES:,} more")
