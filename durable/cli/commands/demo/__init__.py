"""`durable demo`."""

import click

from durable.cli.errors import Command, unwinding_on_signals


@click.command(cls=Command)
def demo() -> None:
    """Kill a worker half-way and watch another finish.

    It runs on a private PostgreSQL server, which it removes afterwards.
    """
    from durable.cli.commands.demo import story

    with unwinding_on_signals(code=1):
        story.tell()
