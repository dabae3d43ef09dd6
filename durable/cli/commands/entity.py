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

    from durable.models import Schedule
    from durable.services.queries.entities import EntityInfo


@click.command(cls=Command, params=[limit_option(20, "The most to list, of timers and of calls.")])
@click.argument("name")
@click.argument("entity_id", metavar="ID")
@click.option("--after", metavar="ID", help="Go on from the last call of a page of history.")
@json_option
@apps.database_options
def entity(name: str, entity_id: str, limit: int, after: str | None, as_json: bool) -> None:
    """Show an entity's state, its timers, its line of open calls, and its history."""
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
        | {"timers": [_timer_data(each) for each in info.timers], "timer_count": info.timer_count}
        | {"history": [terminal.summary(each) for each in info.history]}
    )


def _timer_data(timer: "Schedule") -> dict[str, Any]:
    from durable.cli import terminal

    fields = ("task", "payload", "cron", "every", "timezone", "next_at", "blocked_reason")
    return {"name": timer.timer} | terminal.fields_of(timer, fields)


def _timer_row(timer: "Schedule", now: "datetime") -> tuple[str | None, ...]:
    due = stamp(timer.next_at, now, timer.timezone)
    due += f", but {timer.blocked_reason}" if timer.blocked_reason else ""
    return timer.timer, timer.task, timer.timetable.description, due


def _draw(info: "EntityInfo", state: Any, now: "datetime") -> None:
    from durable.cli import terminal

    facts = {
        "entity": info.name,
        "id": info.id,
        "state": clipped(as_plain_json(state), 2000) if info.state else "none",
        "changed": info.updated_at and f"{stamp(info.updated_at, now)}, by {info.changed_by}",
    }
    terminal.draw(terminal.facts(facts))
    if info.timers:
        click.echo(f"\nIts {counted(info.timer_count, 'timer')}:")
        rows = [_timer_row(each, now) for each in info.timers]
        terminal.draw(terminal.table(("name", "task", "ticks", "next"), rows))
    if info.line:
        click.echo(f"\nIts line, of {counted(info.open_calls, 'open call')}:")
        terminal.draw(terminal.executions_table(info.line, now))
    if info.history:
        click.echo("\nIts history, newest first:")
        terminal.draw(terminal.executions_table(info.history, now))
    if info.has_older:
        terminal.note(f"There are more: add --after {info.history[-1].id}")
