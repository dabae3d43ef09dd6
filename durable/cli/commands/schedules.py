"""`durable schedules`, with `pause`, `resume` and `run`."""

from typing import TYPE_CHECKING, Any

import click

from durable.cli import apps
from durable.cli.cells import in_each_cell
from durable.cli.errors import Group
from durable.cli.parameters import json_option
from durable.values.display import inert, relative, stamp
from durable.values.durations import spell

if TYPE_CHECKING:
    from durable.services.queries.schedules import Standing

_SCHEDULE = (
    *("name", "task", "cron", "every", "start", "timezone", "catch_up", "declared", "payload"),
    *("group", "priority", "meta", "paused", "blocked_reason"),
)
name_argument = click.argument("name", type=str.strip)


@click.group(cls=Group, invoke_without_command=True, subcommand_metavar="[pause|resume|run NAME]")
@json_option
@apps.database_options
@in_each_cell()
def schedules(as_json: bool) -> None:
    """List schedules with their last runs and next ticks, or pause, resume or run one."""
    if click.get_current_context().invoked_subcommand:
        return
    from durable.cli import terminal
    from durable.services import clock
    from durable.services.queries.schedules import standings

    with apps.connection() as conn:
        found, now = standings(conn), clock.now(conn)
    rows = [
        (
            *(
                it.schedule.name,
                it.schedule.task,
                it.schedule.timetable.description,
                it.schedule.timezone,
            ),
            terminal.state(it.health),
            it.next_at and stamp(it.next_at, now, it.schedule.timezone),
            it.last_run and f"{it.last_run.status}, {relative(it.last_run.created_at, now)}",
            "its task" if it.schedule.declared else "app.schedule",
        )
        for it in found
    ]
    headers = ("name", "task", "ticks", "time zone", "status", "next", "last run", "made by")
    terminal.report(as_json, map(_as_data, found), headers, rows, "There are no schedules.")


def _as_data(standing: "Standing") -> dict[str, Any]:
    from durable.cli import terminal

    last_run = standing.last_run and terminal.summary(standing.last_run)
    now = {"status": standing.health, "next_at": standing.next_at, "last_run": last_run}
    its = standing.schedule
    runs = {"queue": its.given_queue or its.queue, "jitter": its.jitter and spell(its.jitter)}
    return terminal.fields_of(its, _SCHEDULE) | runs | now


@schedules.command()
@name_argument
@apps.database_options
@in_each_cell()
def pause(name: str) -> None:
    """Skip a schedule's ticks until it is resumed."""
    apps.current_app().pause_schedule(name)
    click.echo(inert(f'Schedule "{name}" is paused.'))


@schedules.command()
@name_argument
@apps.database_options
@in_each_cell()
def resume(name: str) -> None:
    """Fire a schedule again, from its next tick on."""
    apps.current_app().resume_schedule(name)
    click.echo(inert(f'Schedule "{name}" is not paused.'))


@schedules.command()
@name_argument
@json_option
@apps.database_options
def run(name: str, as_json: bool) -> None:
    """Start a run of a schedule now, and print its id."""
    from durable.cli import terminal

    handle = apps.current_app().run_schedule(name)
    if not handle.created:
        terminal.note("Its last run has not ended, and they may not overlap, so none was started.")
    if as_json:
        terminal.print_json({"id": handle.id, "created": handle.created})
    else:
        click.echo(handle.id)
