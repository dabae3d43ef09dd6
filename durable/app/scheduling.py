"""Schedules that are made or steered at run time."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Unpack
from uuid import UUID

import sqlalchemy as sa

from durable import services
from durable.runtime.caller import Caller
from durable.runtime.replay.handle import Handle
from durable.services.queries.executions import read_task
from durable.services.schedules.steering import ScheduleOptions
from durable.sql.transaction import SessionLike
from durable.tasks import OMITTED, BoundTask, TaskRef, task_name, unbound


class Scheduling(Caller):
    def schedule(
        self,
        name: str,
        task: TaskRef | BoundTask[Any],
        payload: Any = OMITTED,
        *,
        arguments: Mapping[str, Any] | None = None,
        session: SessionLike | None = None,
        **options: Unpack[ScheduleOptions],
    ) -> None:
        """Create or replace the schedule of this name, which invokes `task` at each tick.

        - `every`: a period, such as "30s" or "1 month". Or else `cron`: a cron line.
        - `start`: when its ticks begin. By default, a period is counted from now.
        - `timezone`: whose calendar it follows. By default, that of a period's `start`, or "UTC".
        - `catch_up`: which missed ticks run: "latest", which is the default, "all" or "none".
        - `jitter`: each run is delayed by up to this.
        - `queue`, `group`, `meta`, `priority`: for each run, as for `invoke`.
        """
        target, payload = unbound(task, payload, arguments)

        def define(conn: sa.Connection) -> None:
            services.schedule(conn, name, self.resolve(target), payload, **options)

        with self.keys.in_use():
            self._write("app.schedule", name, session, define)

    def unschedule(self, name: str, *, session: SessionLike | None = None) -> bool:
        """Remove a schedule, and cancel its executions that have not started. False if unknown."""
        return self._write("app.unschedule", name, session, partial(services.unschedule, name=name))

    def pause_schedule(self, name: TaskRef, *, session: SessionLike | None = None) -> None:
        """Skip a schedule's ticks until it is resumed. A task stands for its own schedule.

        The pause survives a deploy. Raises ScheduleNotFound.
        """
        pause = partial(services.pause_schedule, name=name)
        self._write("app.pause_schedule", task_name(name), session, pause)

    def resume_schedule(self, name: TaskRef, *, session: SessionLike | None = None) -> None:
        """Fire a paused schedule again, from its next tick on. Raises ScheduleNotFound."""
        resume = partial(services.resume_schedule, name=name)
        self._write("app.resume_schedule", task_name(name), session, resume)

    def run_schedule(self, name: TaskRef, *, session: SessionLike | None = None) -> Handle[Any]:
        """Start a run of a schedule now, even if it is paused. Raises ScheduleNotFound.

        If its task has `concurrency=1` and a run is open, it returns that one's handle.
        """

        def run(conn: sa.Connection) -> tuple[str, bool, str]:
            invoked = services.run_schedule(conn, name)
            return str(invoked.id), invoked.created, read_task(conn, invoked.id)

        id_, created, task = self._write("app.run_schedule", task_name(name), session, run)
        return Handle(UUID(id_), created, self, task)
