"""`durable invoke`."""

from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from durable.cli import apps
from durable.cli.errors import Command
from durable.cli.filters import meta_option, unique_fields
from durable.cli.parameters import json_option, payload_argument
from durable.cli.parameters import payload as json_value
from durable.values.typed import length, moment

if TYPE_CHECKING:
    from durable.app import Durable

_length_option = partial(click.option, type=length, metavar="DURATION")


@click.command(cls=Command)
@click.argument("task")
@payload_argument
@click.option(
    "--arguments", type=json_value, metavar="JSON", help="Values by name, instead of a payload."
)
@click.option("-q", "--queue", metavar="NAME", help="[default: the task's own]")
@click.option("--priority", type=int, metavar="N", help="A larger one runs first.")
@_length_option("--delay", help="Start this long from now.")
@click.option("--run-at", type=moment, metavar="TIME", help="Start at this time, in UTC.")
@click.option("--dedupe-key", metavar="KEY")
@click.option("--supersede", is_flag=True, help="Replace the holder of the key.")
@click.option("--group", metavar="NAME")
@click.option(
    "--entity-id", type=str.strip, metavar="ID", help="The entity that this is a call to."
)
@_length_option("--deadline", help="After this long, fail it rather than start more work.")
@meta_option(help="To find it by later. Repeat it for several.")
@click.option("-w", "--wait", is_flag=True, help="Show its progress, then print its result.")
@_length_option("--timeout", help="Wait, but only this long.")
@json_option
@apps.database_options
def invoke(
    task: str,
    payload: Any,
    meta: tuple[tuple[str, str], ...],
    wait: bool,
    timeout: timedelta | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Start an execution, and print its id.

    PAYLOAD is JSON, or - to read JSON from standard input.
    """
    from durable.cli import terminal
    from durable.cli.following import as_data, follow
    from durable.tasks import OMITTED

    app, task = apps.current_app(), task.strip()
    fields = {key: _typed(value) for key, value in unique_fields(meta).items()}
    if click.get_current_context().get_parameter_source("payload") is ParameterSource.DEFAULT:
        payload = OMITTED
    handle = app.invoke(task, payload, meta=fields, **options)
    if not handle.created:
        terminal.note("An execution holds that key already, so none was started.")
    _warn_if_unknown(app, task)
    invoked = {"id": handle.id, "created": handle.created}
    if wait or timeout is not None:
        terminal.note(f"Waiting for execution {handle.id}")
        follow(app, handle.id, timeout)
        result = as_data(handle.result())
        terminal.print_json(invoked | {"result": result} if as_json else result)
    elif as_json:
        terminal.print_json(invoked)
    else:
        click.echo(handle.id)


def _typed(value: str) -> Any:
    """A whole number is stored as one, unless that would change its spelling, as with 007."""
    with suppress(ValueError):
        if str(number := int(value)) == value:
            return number
    return value


def _warn_if_unknown(app: "Durable", task: str) -> None:
    from durable.cli import terminal
    from durable.services.queries.explain.wording import nearest
    from durable.services.queries.overview import task_names

    with app.database.pool.transaction() as conn:
        known = {*task_names(conn), *app.tasks}
    if task not in known:
        hint = nearest(task, known)
        terminal.note(f'No worker has declared task "{task}"{hint}. It waits until one does.')
