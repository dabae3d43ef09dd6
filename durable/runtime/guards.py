"""Which `ctx.patched` guards are still needed, by the answers that replays are given."""

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from durable.runtime.replay.run import Run
from durable.tasks import Task


@dataclass(frozen=True)
class Guard:
    """A `ctx.patched` name in a task's code."""

    task: str
    name: str
    needed_by: int  # executions that get False
    retryable: int  # those of them that have ended, and need it if they are retried
    removable: bool  # none does, and all of them were replayed


class Guards:
    def __init__(self, tasks: Iterable[Task[Any, Any]]) -> None:
        self._needed = Counter({(it.name, name): 0 for it in tasks for name in _guards_in(it)})
        self._retryable: Counter[tuple[str, str]] = Counter()

    @property
    def tasks(self) -> set[str]:
        """Those that are known to have a guard."""
        return {task for task, _ in self._needed}

    def count(self, runs: Iterable[Run], *, has_ended: bool = False) -> None:
        for run in runs:
            for name, answers in list(run.journal.patches.items()):
                self._needed[run.task.name, name] += not all(answers)
                self._retryable[run.task.name, name] += has_ended and not all(answers)

    def verdicts(self, replayed_whole: Collection[str]) -> list[Guard]:
        return [
            Guard(
                task, name, count, self._retryable[task, name], task in replayed_whole and not count
            )
            for (task, name), count in sorted(self._needed.items())
        ]


def _guards_in(task: Task[Any, Any]) -> list[str]:
    """The names that its handler spells out, which no open execution need have reached."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(task.handler)))
    except (OSError, TypeError, SyntaxError):
        return []
    found = []
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(attr="patched"), [ast.Constant(str(name)), *_]):
                found.append(name)
    return found
