"""Saving an execution's history to a file, and replaying it against the current code."""

import json
import os
from pathlib import Path

from pydantic import TypeAdapter

from durable.app import Durable
from durable.errors import ExecutionNotFound, InvalidValue
from durable.runtime.check import undeclared
from durable.runtime.dry_run import Replayer
from durable.runtime.replay.handle import id_in
from durable.services.queries import histories
from durable.services.queries.histories import Recording
from durable.values.display import plain
from durable.values.names import ExecutionRef

_RECORDING = TypeAdapter(Recording)


def save_history(app: Durable, execution: ExecutionRef, path: str | os.PathLike[str]) -> None:
    """Write an execution's payload and steps to a JSON file, to keep with your tests."""
    execution_id = id_in(app, execution)
    with app.database.pool.snapshot() as conn:
        found = histories.recordings(conn, [execution_id])
    if not found:
        raise ExecutionNotFound(execution_id)
    [recording] = found
    in_order = sorted(recording.steps.items(), key=lambda item: item[1].position)
    saved = recording._asdict() | {
        "steps": {key: step._asdict() for key, step in in_order},
        "compensations": sorted(recording.compensations),
    }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(plain(saved), indent=2) + "\n")


def replay_history(app: Durable, path: str | os.PathLike[str]) -> None:
    """Raise AssertionError if the app's code would block or strand the saved execution.

    It needs no database, and calls no step's function.
    """
    try:
        recording = _RECORDING.validate_python(json.loads(Path(path).read_bytes()))
    except ValueError as error:
        raise InvalidValue(f"{path} was not written by save_history: {error}") from None
    findings = list(undeclared(app, recording))
    if recording.task in app.tasks:
        findings += [run.finding for run in Replayer(app).replay([recording]) if run.finding]
    if findings:
        raise AssertionError(
            f'{path} does not replay under "{recording.task}": {findings[0].reason}'
        )
