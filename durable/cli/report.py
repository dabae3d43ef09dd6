"""All that `durable show` says of one execution."""

from typing import Any
from uuid import UUID

import click
import sqlalchemy as sa
from rich.table import Table
from rich.text import Text
from rich.tree import Tree as Drawing

from durable import services
from durable.cli import terminal
from durable.cli.terminal import state, text
from durable.models import Status
from durable.services import clock
from durable.services.executions.fork import forks_of
from durable.services.queries import excerpts
from durable.services.queries.overview import Tree
from durable.services.queries.timeline import Entry, timeline
from durable.services.queries.unread import unread_events
from durable.values.display import as_plain_json, clipped, inert_lines, relative, roughly, stamp
from durable.values.encoding import tagged

_DETAILS = ("payload", "result", "error_type", "traceback", "runs", "worker_id")
_STEP = (
    "key",
    "kind",
    "status",
    "result",
    "compensate",
    "started_at",
    "ended_at",
    "deadline",
    "detail",
)


class Report:
    def __init__(self, conn: sa.Connection, execution_id: UUID, limit: int) -> None:
        self._execution = services.get_execution(conn, execution_id)
        self._explanation = services.explain(conn, execution_id)
        self._tree = services.execution_tree(conn, execution_id, min(limit, 2**30) + 1, brief=True)
        excerpt = excerpts.execution_excerpt(conn, execution_id)
        self._timeline = timeline(conn, excerpt, None, limit)
        self._given = "arguments" if excerpt.has_arguments else "payload"
        self._items = excerpts.last_items(conn, execution_id, min(limit, excerpts.LAST_ITEMS))
        self._unread = unread_events(conn, execution_id, limit).events
        self._forks = forks_of(conn, execution_id)
        self._now = clock.now(conn)

    def print_json(self) -> None:
        execution = self._execution
        steps = [terminal.fields_of(step, _STEP) for step in execution.steps]
        stream = [
            {"cursor": str(item.number), "step": item.step_key, "value": _loaded(item.value)}
            for item in self._items
        ]
        unread = [it._asdict() | {"payload": _loaded(it.payload or "null")} for it in self._unread]
        terminal.print_json(
            _as_data(self._tree)
            | terminal.summary(execution)
            | terminal.fields_of(execution, _DETAILS)
            | {"explanation": self._explanation, "steps": steps, "stream": stream}
            | {"unread_events": unread, "forks": self._forks}
        )

    def draw(self) -> None:
        execution = self._execution
        click.echo(f"{self._explanation}\n")
        terminal.draw(self._facts())
        if entries := [each for each in self._timeline.entries if each.state != "queued"]:
            click.echo()
            terminal.draw(self._steps(entries))
        if self._items:
            rows = [(it.number, it.step_key, _value(_loaded(it.value), 200)) for it in self._items]
            click.echo()
            terminal.draw(terminal.table(("item", "step", "published"), rows))
        if self._unread:
            sent = [
                (
                    it.name,
                    stamp(it.emitted_at, self._now),
                    _value(_loaded(it.payload or "null"), 200),
                )
                for it in self._unread
            ]
            click.echo()
            terminal.draw(terminal.table(("unread event", "sent", "payload"), sent))
        if self._tree.children:
            click.echo()
            terminal.draw(_drawing(self._tree))
        if execution.traceback:
            click.echo(f"\n{inert_lines(execution.traceback)}")

    def _facts(self) -> Table:
        execution = self._execution
        facts = {
            "id": execution.id,
            "task": execution.task,
            "status": terminal.state_of(execution),
            "queue": execution.queue,
            "entity": execution.entity and f"{execution.entity} {execution.entity_id}",
            "generation": execution.generation > 1 and execution.generation,
            "priority": execution.priority,
            "group": execution.group,
            "timer": execution.timer,
            "dedupe key": None if execution.timer else execution.dedupe_key,
            "meta": execution.meta and _value(execution.meta, 1000),
            "parent": execution.parent_id,
            "fork of": execution.forked_from,
            "forks": ", ".join(map(str, self._forks)),
            "created": stamp(execution.created_at, self._now),
            "started": execution.started_at and stamp(execution.started_at, self._now),
            "ended": execution.ended_at and stamp(execution.ended_at, self._now),
            "deadline": execution.deadline and stamp(execution.deadline, self._now),
            "progress": execution.progress is not None and _value(execution.progress, 1000),
            "attempts": execution.attempts,
            self._given: _value(execution.payload, 1000),
            "result": execution.status == Status.COMPLETED and _value(execution.result, 1000),
            "error": execution.error and clipped(execution.error, 1000),
        }
        return terminal.facts(facts)

    def _steps(self, entries: list[Entry]) -> Table:
        rows: list[tuple[object, ...]] = [
            (
                "  " * entry.is_nested + entry.label,
                entry.step.kind if entry.step else "step",
                state(entry.state),
                relative(entry.start, self._now),
                roughly(entry.length),
                self._outcome(entry),
            )
            for entry in entries
        ]
        if earlier := self._timeline.earlier:
            rows.insert(0, (text(f"{earlier:,} earlier", "dim"),))
        return terminal.table(("step", "kind", "status", "started", "took", "outcome"), rows)

    def _outcome(self, entry: Entry) -> str:
        is_start = entry.others and not (entry.summary or entry.value or entry.error)
        parts = (
            f'"{entry.others[0].task}" {entry.others[0].id}' if is_start else entry.summary,
            f"until {stamp(entry.until, self._now)}" if entry.until else None,
            entry.error and clipped(entry.error, 60),
            entry.value and _value(_loaded(entry.value), 60),
        )
        return ", ".join(filter(None, parts))


def _loaded(stored: str) -> Any:
    return stored if len(stored) > excerpts.LONGEST_VALUE else tagged.loads(stored)


def _value(value: Any, most: int) -> str:
    return clipped(as_plain_json(value), most)


def _as_data(tree: Tree) -> dict[str, Any]:
    children = [_as_data(child) for child in tree.children]
    below = {"children": children, "children_omitted": tree.omitted}
    return terminal.summary(tree.execution) | below


def _drawing(tree: Tree) -> Drawing:
    execution = tree.execution
    parts = [text(execution.task), terminal.state_of(execution), text(execution.id, "dim")]
    drawing = Drawing(Text(" ").join([*parts, text(execution.role)]))
    drawing.children += map(_drawing, tree.children)
    if tree.omitted:
        drawing.add(text(f"{tree.omitted:,} more", "dim"))
    return drawing
