"""`durable erase`."""

from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING

import click

from durable.cli import apps
from durable.cli.errors import Command, Exit, Failure
from durable.cli.filters import meta_option, unique_fields
from durable.cli.parameters import json_option, yes_option
from durable.values.display import counted, inert
from durable.values.typed import length

if TYPE_CHECKING:
    from durable.runtime.erasure import Erased

_MOST_NAMED = 10


@click.command(cls=Command)
@click.argument("execution", required=False)
@meta_option(help="Erase what has this field. Repeat it to require several.")
@click.option("--entity", nargs=2, metavar="NAME ID", help="Erase an entity's state and calls.")
@click.option("--force", is_flag=True, help="Cancel open ones, and let their compensations finish.")
@click.option(
    "--timeout",
    type=length,
    default="1m",
    show_default=True,
    metavar="DURATION",
    help="How long --force waits.",
)
@click.option("--dry-run", is_flag=True, help="Say what matches, and change nothing.")
@yes_option
@json_option
@apps.database_options
def erase(
    execution: str | None,
    meta: tuple[tuple[str, str], ...],
    entity: tuple[str, str] | None,
    force: bool,
    timeout: timedelta,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Remove a person's executions and events for good.

    Give an execution's id, --meta or --entity. It counts what would go, and asks first.
    """
    from durable.cli import terminal
    from durable.runtime.erasure import Erasure, subject_of

    if [execution is not None, bool(meta), bool(entity)].count(True) != 1:
        raise click.UsageError("say what to erase: give one of an id, --meta and --entity")
    target, entity_id = (entity[0], entity[1].strip()) if entity else (execution, None)
    subject = subject_of(target, entity_id, unique_fields(meta) if meta else None)
    app = apps.current_app()
    if dry_run or not yes:
        found = Erasure(app, subject).preview()
        if dry_run:
            return _report("Would erase", found, as_json)
        if found.open and not force:
            raise Failure(
                f"{found.open:,} of {counted(found.executions, 'execution')} have not ended: "
                "wait for them, or pass --force to cancel them",
                Exit.REFUSED,
            )
        if not (found.executions or found.events or found.entities):
            return _report("Erased", found, as_json)
        for line in _caveats(found):
            terminal.note(line)
        cancel = f"Cancel {counted(found.open, 'open execution')}, and erase"
        terminal.confirm(f"{cancel if found.open else 'Erase'} {_counts(found)} for good?")
    _report("Erased", Erasure(app, subject).carry_out(force, timeout), as_json)


def _report(verb: str, erased: "Erased", as_json: bool) -> None:
    from durable.cli import terminal

    if as_json:
        return terminal.print_json(asdict(erased))
    were_open = f" {erased.open:,} had not ended." if erased.open else ""
    click.echo(f"{verb} {_counts(erased)}.{were_open}")
    for line in _caveats(erased):
        click.echo(line)


def _counts(erased: "Erased") -> str:
    parts = [counted(erased.executions, "execution"), counted(erased.steps, "step")]
    parts += [counted(erased.stream_items, "stream item")] if erased.stream_items else []
    parts += ["the entity's state"] if erased.entities else []
    parts += [counted(erased.timers, "timer")] if erased.timers else []
    return f"{', '.join(parts)} and {counted(erased.events, 'event')}"


def _caveats(erased: "Erased") -> list[str]:
    lists = {
        "Other executions may keep a copy": list(map(str, erased.kept_by)),
        "Entities keep their state": [f'{name} "{id_}"' for name, id_ in erased.states],
        "Events that are another's stay": list(map(str, erased.kept_events)),
        "Schedules keep their payload": erased.schedules,
        "Compensations that never completed": erased.not_undone,
    }
    return [
        inert(f"{what}: {', '.join(each[:_MOST_NAMED])}")
        + (f" and {len(each) - _MOST_NAMED:,} more" if len(each) > _MOST_NAMED else "")
        for what, each in lists.items()
        if each
    ]
