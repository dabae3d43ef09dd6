"""`durable queues`, `workers` and `schedules`."""

from dataclasses import asdict

import click

from durable.cli import apps
from durable.cli.failing import Command, Exit, Failure, Group
from durable.cli.parameters import json_option
from durable.values.display import inert, relative, roughly, stamp

_SCHEDULE = ("name", "task", "queue", "cron", "timezone", "catch_up", "declared", "next_at")


@click.group(cls=Group, invoke_without_command=True, subcommand_metavar="[pause|resume NAME]")
@json_option
@apps.database_options
def queues(as_json: bool) -> None:
    """List queues with their backlogs, or pause or resume one."""
    if click.get_current_context().invoked_subcommand:
        return
    from durable.cli import terminal

    stats = apps.current_app().queue_stats().values()
    rows = [
        (
            terminal.text("(unknown task)", "dim") if queue.name is None else queue.name,
            terminal.state("paused" if queue.paused else "open"),
            *(
                f"{n:,}"
                for n in (queue.ready, queue.delayed, queue.blocked, queue.running, queue.waiting)
            ),
            None if queue.oldest_wait is None else roughly(queue.oldest_wait),
        )
        for queue in stats
    ]
    headers = (
        "queue",
        "status",
        "ready",
        "delayed",
        "blocked",
        "running",
        "waiting",
        "oldest wait",
    )
    terminal.report(as_json, map(asdict, stats), headers, rows, "There are no queues yet.")


@queues.command()
@click.argument("name")
@apps.database_options
def pause(name: str) -> None:
    """Stop workers claiming from a queue. What is running goes on."""
    _set_paused(name.strip(), True)


@queues.command()
@click.argument("name")
@apps.database_options
def resume(name: str) -> None:
    """Let workers claim from a queue again."""
    _set_paused(name.strip(), False)


def _set_paused(name: str, paused: bool) -> None:
    from durable.services.explaining.wording import nearest

    app = apps.current_app()
    # Pausing a misspelt queue would succeed, and stop nothing.
    known = {*filter(None, app.queue_stats()), *(task.queue for task in app.tasks.values())}
    if name not in known:
        message = f'there is no queue "{name}"{nearest(name, known)}: see `durable queues`'
        raise Failure(message, Exit.NOT_FOUND)
    (app.pause_queue if paused else app.resume_queue)(name)
    click.echo(inert(f'Queue "{name}" is {"paused" if paused else "open"}.'))


@click.command(cls=Command)
@json_option
@apps.database_options
def workers(as_json: bool) -> None:
    """List workers, and whether each is alive or stuck."""
    from durable.cli import terminal
    from durable.services import list_workers
    from durable.services.inspecting import lease_time

    with apps.connection() as conn:
        found, now = list_workers(conn), lease_time(conn)
    rows = [
        (
            *(each.host, each.pid, terminal.state(each.status)),
            f"{each.running}/{each.concurrency}",
            ", ".join(each.queues),
            relative(each.started_at, now),
            each.seen_at and relative(each.seen_at, now),
        )
        for each in found
    ]
    headers = ("host", "pid", "status", "running", "queues", "started", "seen")
    terminal.report(as_json, map(asdict, found), headers, rows, "No worker is running.")
    for each in () if as_json else found:
        if each.status == "stuck":
            click.echo(f"\n{inert(each.host)} pid {each.pid} is stuck:")
            click.echo("\n".join(f"  {inert(place)}" for place in each.stuck_at or ()))


@click.command(cls=Command)
@json_option
@apps.database_options
def schedules(as_json: bool) -> None:
    """List schedules, and when each fires next."""
    from durable.cli import terminal
    from durable.services import clock, list_schedules

    with apps.connection() as conn:
        found, now = list_schedules(conn), clock.now(conn)
    rows = [
        (
            *(each.name, each.task, each.cron, each.timezone, stamp(each.next_at, now)),
            "cron=" if each.declared else "app.schedule",
        )
        for each in found
    ]
    headers = ("name", "task", "cron", "time zone", "next", "made by")
    data = (terminal.fields_of(each, (*_SCHEDULE, "payload")) for each in found)
    terminal.report(as_json, data, headers, rows, "There are no schedules.")
