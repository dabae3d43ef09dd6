"""`durable limits`, with `set` and `reset`."""

from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from durable.cli import apps
from durable.cli.cells import in_each_cell
from durable.cli.errors import Group
from durable.cli.parameters import json_option
from durable.values import typed
from durable.values.display import inert

if TYPE_CHECKING:
    import sqlalchemy as sa

    from durable.limits import Limit
    from durable.services.queries.limits import Figures, LimitUse

name_argument = click.argument("name", type=str.strip)
key_option = click.option(
    "--group", "--key", "key", metavar="TEXT", help="One group of a task, or one key of a limit."
)
kind_option = click.option(
    "--kind",
    type=click.Choice(["task", "shared"]),
    help="Which is meant, if a task and a shared limit have the same name.",
)


@click.group(cls=Group, invoke_without_command=True, subcommand_metavar="[set|reset NAME]")
@json_option
@apps.database_options
@in_each_cell()
def limits(as_json: bool) -> None:
    """List limits with how much of each is in use, or change one."""
    if click.get_current_context().invoked_subcommand:
        return
    from durable.cli import terminal
    from durable.services.queries.limits import list_limits

    with apps.connection() as conn:
        uses = list_limits(conn)
    rows = [
        (
            *(use.name, use.kind, use.key, terminal.state(use.status), str(use.figures)),
            f"{use.running:,}",
            use.figures.rate and f"{use.started:,}",
            f"{use.waiting:,}",
            use.setting and str(use.setting),
        )
        for use in uses
    ]
    counts = ("running", "started", "waiting")
    headers = ("name", "kind", "group or key", "status", "allows", *counts, "setting")
    terminal.report(as_json, map(_as_data, uses), headers, rows, "There are no limits.")


def _as_data(use: "LimitUse") -> dict[str, Any]:
    from durable.cli import terminal

    def as_data(figures: "Figures") -> dict[str, Any]:
        return figures._asdict() | {"rate": figures.rate and typed.rate_text(figures.rate)}

    fields = ("name", "kind", "key", "status", "running", "started", "waiting")
    setting = {"setting": use.setting and as_data(use.setting)}
    return terminal.fields_of(use, fields) | as_data(use.figures) | setting


@limits.command("set")
@name_argument
@key_option
@click.option("--concurrency", type=typed.figure, metavar="N", help="How many at once. 0 pauses.")
@click.option(
    "--group-concurrency", type=typed.figure, metavar="N", help="The same, for each group."
)
@click.option("--rate", type=typed.rate, metavar="N/PERIOD", help="How many starts, like 100/1m.")
@kind_option
@apps.database_options
@in_each_cell()
def set_(
    name: str,
    key: str | None,
    concurrency: int | None,
    group_concurrency: int | None,
    rate: tuple[int, timedelta] | None,
    kind: str | None,
) -> None:
    """Change the figures of a task or a shared limit.

    This replaces its last setting. Figures that are left out stay as the code has them.
    """
    from durable.services import set_limit

    with apps.current_app().database.writing() as conn:
        limit = _find(conn, name, key, kind)
        set_limit(
            conn, limit, concurrency=concurrency, group_concurrency=group_concurrency, rate=rate
        )
        outcome = _standing(conn, limit)
    click.echo(inert(outcome))


@limits.command()
@name_argument
@key_option
@kind_option
@apps.database_options
@in_each_cell()
def reset(name: str, key: str | None, kind: str | None) -> None:
    """Undo a setting, and go back to what the code says."""
    from durable.services import reset_limit

    with apps.current_app().database.writing() as conn:
        limit = _find(conn, name, key, kind)
        was_set = reset_limit(conn, limit)
        outcome = _standing(conn, limit)
    click.echo(inert(outcome if was_set else f"It had no setting. {outcome}"))


def _find(conn: "sa.Connection", name: str, key: str | None, kind: str | None) -> "Limit":
    from durable.services.limit_settings import find_limit

    app = apps.current_app()
    limit = find_limit(conn, name, [*app.tasks.values(), *app.limits.values()], kind)
    return limit if key is None else limit.per(key)


def _standing(conn: "sa.Connection", limit: "Limit") -> str:
    from durable.services.queries.limits import read_limit

    use = read_limit(conn, limit)
    return (
        f"{use.title} is paused."
        if use.status == "paused"
        else f"{use.title} allows {use.figures}."
    )
