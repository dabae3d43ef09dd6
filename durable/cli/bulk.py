"""What the commands that act in bulk share: choosing executions, asking, and reporting."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import UUID

import click

from durable.cli import apps
from durable.cli.errors import Exit, Failure
from durable.cli.filters import filter_options, filters_from, no_match
from durable.cli.lookup import preview
from durable.cli.parameters import json_option, yes_option
from durable.values.display import counted

if TYPE_CHECKING:
    import sqlalchemy as sa

    from durable.app import Durable
    from durable.services.actions import Action, Outcomes
    from durable.services.queries.forecasts import Forecast

F = TypeVar("F", bound=Callable[..., Any])

_MOST_REFUSALS = 10  # that are spelled out


def choosing(command: F) -> F:
    for decorate in (
        apps.database_options,
        json_option,
        yes_option,
        click.option("--dry-run", is_flag=True, help="Say what matches, and change nothing."),
        click.option("--all", "everything", is_flag=True, help="Allow it with no filter."),
        filter_options,
        click.argument("executions", nargs=-1),
    ):
        command = decorate(command)
    return command


def act_on_matches(
    verb: "Action",
    foresee: Callable[["sa.Connection", Sequence[UUID]], "Forecast"],
    act: Callable[["Durable", Sequence[UUID]], "Outcomes"],
    *,
    executions: tuple[str, ...],
    everything: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    **options: Any,
) -> None:
    from durable.cli import terminal

    app = apps.current_app()
    ids, is_exact = _choose(app, verb, executions, everything, options)
    with app.database.pool.transaction() as conn:
        if ids and (dry_run or not (is_exact or yes)):
            preview(conn, ids)
        forecast = foresee(conn, ids) if ids else None
    if forecast and (dry_run or not forecast.is_refused):  # or else the report says why
        terminal.note(forecast.will)
    if dry_run:
        if as_json:
            return terminal.print_json({"matched": ids})
        return click.echo(f"Would {verb.name} {counted(len(ids), 'execution')}.")
    if ids and not (is_exact or yes):
        terminal.confirm(f"{verb.name.capitalize()} {counted(len(ids), 'execution')}?")
    outcomes: dict[UUID, str | None] = {}
    try:
        with terminal.progress(verb.name.capitalize(), len(ids), shown=len(ids) > 20) as reach:
            for each, why in act(app, ids):
                outcomes[each] = why
                reach(len(outcomes))
    finally:  # after Ctrl-C or a lost connection too, since what was done stays done
        _report(verb, outcomes, as_json)
    if any(outcomes.values()):
        click.get_current_context().exit(Exit.REFUSED)
    if forecast and forecast.did:
        terminal.note(forecast.did)


def _choose(
    app: "Durable",
    verb: "Action",
    texts: tuple[str, ...],
    everything: bool,
    options: dict[str, Any],
) -> tuple[list[UUID], bool]:
    """The executions to act on, and whether each was named by its id."""
    from durable.services import actions, clock, find_executions

    with app.database.pool.transaction() as conn:
        filters = filters_from(options, clock.now(conn))
        if not (texts or filters or everything):
            raise click.UsageError(f"say what to {verb.name}: give an id, a filter or --all")
        named = {text: found for text in texts if (found := actions.by_id(conn, text))}
        if named and filters:
            raise click.UsageError("an id says all there is to say: leave out the filters")
        sought = [text for text in texts if text not in named]
        for text in sought:
            if not find_executions(conn, text, 1, brief=True):
                raise no_match(text)

        statuses = verb.statuses_for(filters)
        searches = [filters | {"search": text} for text in sought] if texts else [filters]
        ids, _ = actions.targets(conn, verb, searches)
    if sought and not ids and not named:
        raise Failure(
            f"nothing to {verb.name}: no match is {verb.needs or ' or '.join(statuses)}"
            f"{' and passes the filters' if set(filters) - {'status'} else ''}. See `durable list`",
            Exit.REFUSED,
        )
    return sorted({*ids, *named.values()}), not searches


def _report(verb: "Action", outcomes: dict[UUID, str | None], as_json: bool) -> None:
    from durable.cli import terminal
    from durable.services.actions import refusal

    done = [each for each, why in outcomes.items() if why is None]
    refused = {each: why for each, why in outcomes.items() if why}
    if as_json:
        skipped = [{"id": each, "why": why} for each, why in refused.items()]
        return terminal.print_json({verb.done: done, "skipped": skipped})
    for each, why in list(refused.items())[:_MOST_REFUSALS]:
        terminal.note(refusal(each, why))
    left = f", and skipped {len(refused):,}" if refused else ""
    click.echo(f"{verb.done.capitalize()} {counted(len(done), 'execution')}{left}.")
