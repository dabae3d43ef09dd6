"""Showing an execution's progress and stream as they come, on standard error."""

import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any
from uuid import UUID

import click
import sqlalchemy as sa

from durable.app import Durable
from durable.errors import DurableError, WaitTimeout
from durable.services.queries.excerpts import progress_of
from durable.values.codec import MESSAGE
from durable.values.display import as_plain_json, inert

_PROGRESS_EVERY = 0.25  # seconds


def as_data(value: Any) -> Any:
    """With --app, a value may be a model."""
    return MESSAGE.store(value, "the value").value


def follow(app: Durable, execution_id: UUID, timeout: timedelta | None = None) -> None:
    """Returns when it has ended."""
    progress = _Progress(app, execution_id)
    progress.start()
    try:
        for item in app.stream(execution_id, timeout=timeout):
            for step in item.restarted_steps:
                _say("restarted", f"{step} has begun again, so discard the items of its last try")
            _say(f"item from {item.step}" if item.step else "item", _shown(item.value))
    except WaitTimeout as error:
        raise WaitTimeout(f"{error}: {app.explain(execution_id)}") from None
    finally:
        progress.stopping.set()
        progress.join()
    progress.show()


def _shown(value: Any) -> str:
    return as_plain_json(as_data(value))


def _say(label: str, text: str) -> None:
    click.echo(inert(f"{label}: {text}"), err=True)


class _Progress(threading.Thread):
    def __init__(self, app: Durable, execution_id: UUID) -> None:
        super().__init__(name="durable-progress", daemon=True)
        self.stopping = threading.Event()
        self._pool, self._id, self._last = app.database.pool, execution_id, "null"

    def run(self) -> None:
        self.show()
        while not self.stopping.wait(_PROGRESS_EVERY):
            self.show()

    def show(self) -> None:
        # The stream's reader is the one to report a database that has gone.
        with suppress(DurableError, sa.exc.DBAPIError):
            with self._pool.transaction() as conn:
                latest = as_plain_json(progress_of(conn, self._id))
            if latest != self._last:
                _say("progress", latest)
                self._last = latest
