"""`durable entity`."""

from typing import TYPE_CHECKING, Any

import click

from durable.cli import apps
from durable.cli.errors import Command
from durable.cli.lookup import limit_option
from durable.cli.parameters import json_option
from durable.values.display import as_plain_json, clipped, counted, stamp

if TYPE_CHECKING:
    from datetime import datetime

    from durable.services.queries.entities import EntityInfo


@click.command(cls=Command, params=[limit_option(20, "The most calls to list, of each kind.")])
@click.argument("name")
@click.argument("entity_id", metavar="ID")
@click.option("--after", metavar="ID", help="Go on from the last call of a page of history.")
@json_option
@apps.database_options
def entity(name: str, entity_id: str, limit: int, after: str | None, as_json: bool) -> None:
    """Show an entity's state, its line of open calls, and its history."""
    from durable.cli import terminal
    from durable.services import clock
    from durable.services.queries.entities import entity_info
    from durable.values.encoding import tagged

    with apps.connection() as conn:
        info, now = (
            entity_info(conn, name.strip(), entity_id.strip(), limit, after),
            clock.now(conn),
        )
    state = info.state and tagged.loads(info.state)
    if not as_json:
        return _draw(info, state, now)
    terminal.print_json(
        terminal.fields_of(info, ("name", "id", "updated_at", "changed_by", "open_calls"))
        | {"state": state, "line": [terminal.summary(each) for each in info.line]}
        | {"history": [terminal.summary(each) for each in info.history]}
    )


def _draw(info: "EntityInfo", state: Any, now: "datetime") -> None:
    from durable.cli import terminal

    facts = {
        "entity": info.name,
        "id": info.id,
        "state": clipped(as_plain_json(state), 2000) if info.state else "none",
        "changed": info.updated_at and f"{stamp(info.updated_at, now)}, by {info.changed_by}",
    }
    terminal.draw(terminal.facts(facts))
    if info.line:
        click.echo(f"\nIts line, of {counted(info.open_calls, 'open call')}:")
        terminal.draw(terminal.executions_table(info.line, now))
    if info.history:
        click.echo("\nIts history, newest first:")
        terminal.draw(terminal.executions_table(info.history, now))
    if info.has_older:
        terminal.note(f"There are more: add --after {info.history[-1].id}")
