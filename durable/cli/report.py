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
from durable.models import Status, Step, StepKind, StepStatus
from durable.services import clock
from durable.services.queries.overview import Tree
from durable.values.display import as_plain_json, clipped, inert_lines, relative, roughly, stamp

_DETAILS = ("payload", "result", "error_type", "traceback", "runs", "worker_id")
_STEP = ("key", "kind", "status", "result", "compensate", "started_at", "ended_at", "deadline")


class Report:
    def __init__(self, conn: sa.Connection, execution_id: UUID, limit: int) -> None:
        self._execution = services.get_execution(conn, execution_id)
        self._explanation = services.explain(conn, execution_id)
        self._tree = services.execution_tree(conn, execution_id, min(limit, 2**30) + 1, brief=True)
        self._now, self._limit = clock.now(conn), limit

    def print_json(self) -> None:
        execution = self._execution
        steps = [terminal.fields_of(step, _STEP) for step in execution.steps]
        terminal.print_json(
            _as_data(self._tree)
            | terminal.summary(execution)
            | terminal.fields_of(execution, _DETAILS)
            | {"explanation": self._explanation, "steps": steps}
        )

    def draw(self) -> None:
        execution = self._execution
        click.echo(f"{self._explanation}\n")
        terminal.draw(self._facts())
        if execution.steps:
            click.echo()
            terminal.draw(self._steps())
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
            "status": state(execution.status),
            "queue": execution.queue,
            "priority": execution.priority,
            "group": execution.group,
            "dedupe key": execution.dedupe_key,
            "meta": execution.meta and _value(execution.meta, 1000),
            "parent": execution.parent_id,
            "created": stamp(execution.created_at, self._now),
            "started": execution.started_at and stamp(execution.started_at, self._now),
            "ended": execution.ended_at and stamp(execution.ended_at, self._now),
            "attempts": execution.attempts,
            "payload": _value(execution.payload, 1000),
            "result": execution.status == Status.COMPLETED and _value(execution.result, 1000),
            "error": execution.error and clipped(execution.error, 1000),
        }
        rows = [(text(name, "bold"), value) for name, value in facts.items() if value]
        return terminal.table(("", ""), rows)

    def _steps(self) -> Table:
        steps = self._execution.steps
        rows: list[tuple[object, ...]] = [
            (
                *(step.key, step.kind, state(step.status), relative(step.started_at, self._now)),
                step.ended_at and roughly(step.ended_at - step.started_at),
                self._outcome(step),
            )
            for step in steps[-self._limit :]
        ]
        if earlier := len(steps) - len(rows):
            rows.insert(0, (text(f"{earlier:,} earlier", "dim"),))
        return terminal.table(("step", "kind", "status", "started", "took", "outcome"), rows)

    def _outcome(self, step: Step) -> str | None:
        if step.status == StepStatus.WAITING:
            return f"until {stamp(step.deadline, self._now)}" if step.deadline else None
        if step.status == StepStatus.FAILED and step.kind == StepKind.STEP:
            return clipped(step.result["error"], 60)
        return None if step.result is None else _value(step.result, 60)


def _value(value: Any, most: int) -> str:
    return clipped(as_plain_json(value), most)


def _as_data(tree: Tree) -> dict[str, Any]:
    children = [_as_data(child) for child in tree.children]
    below = {"children": children, "children_omitted": tree.omitted}
    return terminal.summary(tree.execution) | below


def _drawing(tree: Tree) -> Drawing:
    execution = tree.execution
    parts = [text(execution.task), state(execution.status), text(execution.id, "dim")]
    drawing = Drawing(Text(" ").join([*parts, text(execution.role)]))
    drawing.children += map(_drawing, tree.children)
    if tree.omitted:
        drawing.add(text(f"{tree.omitted:,} more", "dim"))
    return drawing
