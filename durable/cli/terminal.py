"""Tables for people and JSON for scripts. Every cell goes through `text`, so none is markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, TypeVar

import click
from rich.console import Console, RenderableType
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from durable.cli.errors import Exit, Failure, fit_to_show
from durable.models import Execution
from durable.models.execution import due_time, step_of, was_replaced
from durable.values.display import as_plain_json, clipped, clock_time, inert, plain, relative

T = TypeVar("T")

_STYLES = {
    "running": "blue",
    "in doubt": "yellow",
    "retrying": "yellow",
    "waiting": "yellow",
    "completed": "green",
    "failed": "red",
    "cancelled": "magenta",
    "timed_out": "red",
    "blocked": "red",
    "paused": "yellow",
    "full": "yellow",
    "alive": "green",
    "late": "yellow",
    **dict.fromkeys(("lost", "no worker", "overdue", "failing", "not started"), "red"),
    "stuck": "red",
}
_UNWRAPPED = 10_000  # the width of a pipe, where a wrapped row would defeat grep
_SUMMARY = (
    *("id", "task", "queue", "status", "priority", "group", "dedupe_key", "meta"),
    *("parent_id", "role", "attempts", "step_key", "error", "blocked_reason", "is_dismissed"),
    *("is_paused", "forked_from"),
    *("entity", "entity_id", "generation", "progress", "deadline"),
    *("created_at", "run_at", "started_at", "ended_at"),
)
_gathered: ContextVar[list[Any] | None] = ContextVar("durable_json", default=None)


def console(*, err: bool = False) -> Console:
    stream = sys.stderr if err else sys.stdout
    width = None if stream.isatty() else _UNWRAPPED
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def draw(renderable: RenderableType, *, err: bool = False) -> None:
    out = console(err=err)
    with out.capture() as drawn:
        out.print(renderable)
    click.echo("\n".join(line.rstrip() for line in drawn.get().splitlines()), err=err)


def note(message: str) -> None:
    click.echo(fit_to_show(message), err=True)


def print_json(data: Any) -> None:
    if (gathered := _gathered.get()) is None:
        click.echo(json.dumps(plain(data), indent=2))
    else:
        gathered.append(data)


@contextmanager
def gathering_json() -> Iterator[list[Any]]:
    """Collects what would have been printed."""
    gathered: list[Any] = []
    token = _gathered.set(gathered)
    try:
        yield gathered
    finally:
        _gathered.reset(token)


def text(value: object, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    return Text("" if value is None else inert(str(value)), style)


def state(word: str) -> Text:
    return text(word, _STYLES.get(word, ""))


def table(headers: Sequence[str], rows: Iterable[Iterable[object]]) -> Table:
    made = Table(box=None, pad_edge=False, show_header=any(headers))
    for header in headers:
        # An id that is cut or folded cannot be copied.
        made.add_column(header.upper(), no_wrap=header in ("id", "status"), overflow="fold")
    for row in rows:
        made.add_row(*map(text, row))
    return made


def facts(named: dict[str, Any]) -> Table:
    """A line for each that has a value."""
    return table(("", ""), [(text(name, "bold"), value) for name, value in named.items() if value])


def report(
    as_json: bool,
    data: Iterable[object],
    headers: Sequence[str],
    rows: Sequence[Iterable[object]],
    if_none: str,
) -> None:
    if as_json:
        print_json(list(data))
    elif rows:
        draw(table(headers, rows))
    else:
        note(if_none)


def fields_of(record: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def summary(execution: Execution) -> dict[str, Any]:
    shown = {"step_key": step_of(execution), "run_at": due_time(execution)}
    return fields_of(execution, _SUMMARY) | shown


def state_of(execution: Execution) -> Text:
    if execution.is_dismissed:
        return state("dismissed")
    if execution.is_paused:
        return state("paused")
    if was_replaced(execution):
        return state("replaced")
    return state("blocked" if execution.is_blocked else execution.status)


def executions_table(executions: Iterable[Execution], now: datetime) -> Table:
    rows = (
        (
            each.id,
            each.task,
            state_of(each),
            relative(each.created_at, now),
            each.ended_at and clock_time(each.ended_at),
            _about(each),
        )
        for each in executions
    )
    return table(("id", "task", "status", "created", "ended", "about"), rows)


def _about(execution: Execution) -> str:
    known_by = [
        f"{key}={value if isinstance(value, str) else as_plain_json(value)}"
        for key, value in (execution.meta or {}).items()
    ]
    label = f"timer {execution.timer}" if execution.timer else execution.dedupe_key
    return clipped(" ".join(filter(None, [execution.entity_id, label, *known_by])), 60)


def confirm(question: str) -> None:
    try:
        if click.confirm(question, err=True):
            return
    except click.Abort:  # there is no one to ask
        click.echo(err=True)
    raise Failure("nothing was changed. To go ahead unasked, pass --yes", Exit.REFUSED)


@contextmanager
def progress(doing: str, total: int, *, shown: bool) -> Iterator[Callable[[int], None]]:
    """A progress bar. Call what it gives with how many are done."""
    if not shown:  # an older rich ends even a disabled bar with a blank line
        yield lambda done: None
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console(err=True)) as bars:
        bar = bars.add_task(doing, total=total)
        yield lambda done: bars.update(bar, completed=done)


def in_batches(doing: str, items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """With a progress bar, if there is more than one."""
    with progress(doing, len(items), shown=len(items) > size) as reach:
        for start in range(0, len(items), size):
            yield (batch := items[start : start + size])
            reach(start + len(batch))
