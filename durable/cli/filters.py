"""The options that choose executions."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import click

from durable.cli.errors import Exit, Failure
from durable.cli.parameters import field, listed
from durable.values.typed import moment_or_age

if TYPE_CHECKING:
    from durable.services.queries.executions import Filters

F = TypeVar("F", bound=Callable[..., Any])


def _when(text: str) -> str:
    """Only checked here, since it is the database's clock that counts."""
    moment_or_age(text, datetime.now(UTC))
    return text


_time_option = partial(click.option, type=_when, metavar="WHEN")
meta_option = partial(click.option, "-m", "--meta", type=field, multiple=True, metavar="KEY=VALUE")
_OPTIONS = (
    click.option("-s", "--status", multiple=True, metavar="NAME", help="Repeat it, or use commas."),
    click.option("--blocked", is_flag=True, help="Only those that the deployed code cannot run."),
    click.option("--paused", is_flag=True, help="Only those that are paused."),
    click.option("--backing-off", is_flag=True, help="Only those that wait for another try."),
    click.option("-t", "--task", metavar="NAME"),
    click.option("-q", "--queue", metavar="NAME"),
    click.option("--dedupe-key", metavar="KEY"),
    meta_option(help="Repeat it to require several."),
    click.option("--parent", metavar="ID"),
    click.option("--entity", type=str.strip, metavar="NAME", help="Calls to this kind of entity."),
    click.option("--entity-id", type=str.strip, metavar="ID"),
    _time_option("--since", help="Created at or after: 2h, yesterday, or a time in UTC."),
    _time_option("--until", help="Created before."),
    _time_option("--ended-since", help="Ended at or after."),
    _time_option("--ended-until", help="Ended before."),
    click.option("--counted-as", metavar="COUNT", help="As in `durable queues`, such as ready."),
    click.option("--error", metavar="TEXT", help="A part of the error, in any case."),
    click.option("--error-group", metavar="KEY", help="As in `durable failures`."),
    click.option("--owed", is_flag=True, help="Only compensations that have failed."),
)


def filter_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def filters_from(options: dict[str, Any], now: datetime) -> "Filters":
    """Those of `filter_options` that were given."""
    filters: Any = {
        name: value for name, value in options.items() if value not in (None, (), False)
    }
    if "status" in filters:
        filters["status"] = listed(filters["status"])
    if "meta" in filters:
        filters["fields"] = unique_fields(filters.pop("meta"))
    for name in ("since", "until", "ended_since", "ended_until"):
        if name in filters:
            filters[name] = moment_or_age(filters[name], now)
    chosen: Filters = filters
    return chosen


def unique_fields(pairs: tuple[tuple[str, str], ...]) -> dict[str, str]:
    if len(fields := dict(pairs)) < len(set(pairs)):
        raise Failure("--meta gives one key two values: give each key once")
    return fields


def no_match(text: str) -> Failure:
    return Failure(
        f"no execution has {text!r} as its id, its dedupe key or a value in its meta. "
        "It may be uncommitted, or removed by retention",
        Exit.NOT_FOUND,
    )
