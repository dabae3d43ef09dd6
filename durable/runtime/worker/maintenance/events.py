"""Chores for events: waking waits, and starting `on_event=` tasks."""

import sqlalchemy as sa

from durable.db.pool import Pool
from durable.runtime.worker.maintenance.chore import Chore
from durable.services.events import triggers
from durable.services.events.deliver import deliver_events
from durable.services.events.index import index_events
from durable.services.workers.poll import PendingWork
from durable.tasks import Declared


class Indexing(Chore):
    doing = "indexing events from SQL"

    def is_due(self, state: PendingWork) -> bool:
        return state.has_unindexed_events

    def run(self, state: PendingWork) -> int:
        return self._commit(index_events)


class Delivery(Chore):
    doing = "delivering events"

    def is_due(self, state: PendingWork) -> bool:
        return state.has_events

    def run(self, state: PendingWork) -> int:
        return self._commit(deliver_events)


class Triggers(Chore):
    doing = "starting on_event= tasks"

    def __init__(self, pool: Pool, tasks: Declared) -> None:
        super().__init__(pool)
        self._tasks = tasks

    def is_due(self, state: PendingWork) -> bool:
        return state.has_firings

    def run(self, state: PendingWork) -> int:
        return self._commit(lambda conn: triggers.start_triggered(conn, self._tasks))

    def run_carefully(self, state: PendingWork) -> int:
        """Task by task. One that fails keeps its events, and the chore stays careful."""

        def start(conn: sa.Connection, names: list[str]) -> None:
            triggers.start_triggered(conn, {name: self._tasks[name] for name in names})

        triggered = [name for name, task in self._tasks.items() if task.trigger]
        for name, error in list(self._sift(triggered, start)):
            error.add_note(f"while starting task {name!r}")
            raise error
        return 1
