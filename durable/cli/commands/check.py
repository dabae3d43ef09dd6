"""`durable check`."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict

import click

from durable.cli import apps
from durable.cli.cells import in_each_cell
from durable.cli.errors import Command, Exit
from durable.cli.parameters import count, json_option, listed
from durable.values.display import counted, inert


@click.command(cls=Command)
@apps.app_argument
@click.option(
    "-t", "--task", "tasks", multiple=True, metavar="NAME", help="Repeat it, or use commas."
)
@click.option("--sample", type=count, metavar="N", help="Replay only this many, picked at random.")
@click.option(
    "-q",
    "--queue",
    "--queues",
    "queues",
    multiple=True,
    metavar="NAME",
    help="All the queues that will be served. Repeat it, or use commas.",
)
@click.option(
    "--removed",
    multiple=True,
    metavar="NAME",
    help="A task or an entity that is meant to go. Repeat it, or use commas.",
)
@json_option
@apps.schema_option
@apps.needs_code
@in_each_cell()
def check(
    tasks: tuple[str, ...],
    sample: int | None,
    queues: tuple[str, ...],
    removed: tuple[str, ...],
    as_json: bool,
) -> None:
    """Replay the open executions against this code, before you deploy it.

    It calls no step's function and writes nothing. It exits with 1 if any execution, schedule
    or state would be blocked, stranded or forgotten.
    """
    from durable.cli import terminal
    from durable.runtime.check import Check

    apps.require_tasks(app := apps.current_app())
    checking = Check(app, listed(tasks), sample, listed(queues), listed(removed))
    bar = terminal.progress("Replaying", checking.total, shown=checking.total > 1000)
    with bar as reach, redirect_stdout(sys.stderr):  # or a handler's prints would spoil the JSON
        problems = checking.run(reach)
        guards = checking.guards()
    if as_json:
        found = {"problems": list(map(asdict, problems)), "guards": list(map(asdict, guards))}
        terminal.print_json({"checked": checking.checked} | found)
    else:
        for problem in problems:
            click.echo(inert(f"{problem.cause.capitalize()}: {problem}"))
        for guard in guards:
            named = f'ctx.patched("{guard.name}") in "{guard.task}"'
            if guard.removable:
                click.echo(inert(f"{named} can go: keep its new path."))
            elif guard.needed_by:
                needed = f"{named} is still needed by {counted(guard.needed_by, 'execution')}"
                ended = f", counting {guard.retryable:,} that may be retried" * bool(
                    guard.retryable
                )
                click.echo(inert(f"{needed}{ended}."))
        verdict = counted(len(problems), "problem") if problems else "no problems"
        click.echo(f"Checked {counted(checking.checked, 'open execution')}: {verdict}.")
    if problems:
        click.get_current_context().exit(Exit.REFUSED)
