"""`durable queues`, with `pause` and `resume`."""

from dataclasses import asdict

import click

from durable.cli import apps
from durable.cli.cells import in_each_cell
from durable.cli.errors import Exit, Failure, Group
from durable.cli.parameters import json_option
from durable.errors import QueueNotFound
from durable.values.display import inert, roughly

_COUNTS = ("ready", "startable", "limited", "delayed", "blocked", "running", "waiting", "workers")


@click.group(cls=Group, invoke_without_command=True, subcommand_metavar="[pause|resume NAME]")
@json_option
@apps.database_options
@in_each_cell()
def queues(as_json: bool) -> None:
    """List queues with their backlogs, or pause or resume one."""
    if click.get_current_context().invoked_subcommand:
        return
    from durable.cli import terminal
    from durable.services.queries.troubles import unserved

    stats = apps.current_app().queue_stats().values()
    rows = [
        (
            terminal.text("(unknown task)", "dim") if queue.name is None else queue.name,
            terminal.state(queue.status),
            *(f"{getattr(queue, name):,}" for name in _COUNTS),
            None if queue.oldest_wait is None else roughly(queue.oldest_wait),
        )
        for queue in stats
    ]
    headers = ("queue", "status", *_COUNTS, "oldest wait")
    terminal.report(
        as_json,
        (asdict(queue) | {"status": queue.status} for queue in stats),
        headers,
        rows,
        "There are no queues yet.",
    )
    for trouble in () if as_json else unserved(stats):
        terminal.note(trouble.text)


@queues.command()
@click.argument("name")
@apps.database_options
@in_each_cell()
def pause(name: str) -> None:
    """Stop workers claiming from a queue. What is running goes on."""
    _set_paused(name.strip(), True)


@queues.command()
@click.argument("name")
@apps.database_options
@in_each_cell()
def resume(name: str) -> None:
    """Let workers claim from a queue again."""
    _set_paused(name.strip(), False)


def _set_paused(name: str, paused: bool) -> None:
    from durable.services.actions import set_paused

    app = apps.current_app()
    try:
        with app.database.writing() as conn:
            set_paused(conn, name, paused, [task.queue for task in app.tasks.values()])
    except QueueNotFound as error:
        raise Failure(f"{error}: see `durable queues`", Exit.NOT_FOUND) from None
    click.echo(inert(f'Queue "{name}" is {"paused" if paused else "open"}.'))
