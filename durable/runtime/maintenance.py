"""The chores: timers, routing, schedules, events, recovery and registration."""

import logging
import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from uuid import UUID

import sqlalchemy as sa

from durable.db.pool import Pool
from durable.runtime.chore import Chore
from durable.runtime.containing import Culprits, is_refusal, reason, release_claims
from durable.runtime.heartbeat import Heartbeat
from durable.services import (
    declaring,
    delivering,
    recovering,
    registering,
    scheduling,
    settling,
    sql,
    triggering,
    waking,
)
from durable.services.claiming import Claimant, held_by
from durable.services.ending import POLL
from durable.services.polling import Pulse
from durable.services.registering import Declared
from durable.services.scheduling import Line
from durable.services.settling import Release

log = logging.getLogger("durable")

_REGISTER_EVERY = timedelta(minutes=1)
_RETRY_SCHEDULES_EVERY = timedelta(seconds=20)  # within the minute that a tick may be late


class _Sweeper(Chore):
    sweep: waking.Sweep
    to_one: str

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._culprits = Culprits(pool, self.to_one)

    def run(self, state: Pulse) -> int:
        return self._commit(lambda conn: self.sweep.run(conn, self._culprits.skipped))

    def run_carefully(self, state: Pulse) -> int:
        members = self._commit(lambda conn: self.sweep.members(conn, self._culprits.skipped))
        for culprit, error in self._sift(members, self.sweep.run_on):
            self._culprits.set_aside(culprit, error)
        return len(members)


class Timers(_Sweeper):
    doing, to_one, sweep = "firing timers", "waking it", waking.TIMERS

    def is_due(self, state: Pulse) -> bool:
        return state.next_timer is not None and state.next_timer <= state.now

    def next_due(self, state: Pulse) -> datetime | None:
        return state.next_timer

    def retry_blocked(self, task_names: list[str]) -> None:
        """A new worker may have the code that the last one lacked."""
        if blocked := self._commit(lambda conn: waking.blocked(conn, task_names)):
            for culprit, error in self._sift(blocked, waking.retry_blocked):
                log.error("%s stays blocked: %r", culprit, reason(self.to_one, error))


class Routing(_Sweeper):
    doing, to_one, sweep = "routing", "giving it a queue", waking.ROUTING

    def is_due(self, state: Pulse) -> bool:
        return state.has_unrouted


class _Scheduler(Chore):
    declared: bool

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._reported: dict[str, str] = {}

    def _block(self, name: str, error: Exception) -> None:
        why = reason("firing it", error)
        if self._reported.get(name) != why:
            self._reported[name] = why
            log.error("schedule %r is skipped: %r", name, why)
        self._commit(lambda conn: scheduling.block(conn, name, self.declared, why))


class Schedules(_Scheduler):
    """Those made at run time."""

    doing, declared = "firing schedules", False

    def is_due(self, state: Pulse) -> bool:
        return state.has_due_schedules

    def run(self, state: Pulse) -> int:
        return self._commit(lambda c: scheduling.fire_schedules(c, scheduling.due_schedules(c)))

    def run_carefully(self, state: Pulse) -> int:
        due = self._commit(scheduling.due_schedules)
        self._fire_one_by_one(due)
        return len(due)

    def _fire_one_by_one(self, names: Sequence[str]) -> int:
        """Returns how many had no error."""
        culprits = list(self._sift(names, scheduling.fire_schedules))
        for name, error in culprits:
            self._block(name, error)
        return len(names) - len(culprits)


class BlockedSchedules(Schedules):
    """This worker may have what another lacked, such as a time zone."""

    doing = "retrying blocked schedules"
    _tried_at: datetime | None = None

    def is_due(self, state: Pulse) -> bool:
        return state.has_blocked_schedules and _has_passed(
            _RETRY_SCHEDULES_EVERY, self._tried_at, state
        )

    def run(self, state: Pulse) -> int:
        self._tried_at, blocked = state.now, self._commit(scheduling.blocked_schedules)
        return self._commit(lambda conn: scheduling.fire_schedules(conn, blocked))

    def run_carefully(self, state: Pulse) -> int:
        return self._fire_one_by_one(self._commit(scheduling.blocked_schedules))


class Crons(_Scheduler):
    """Those that this worker's tasks declare."""

    doing, declared = "firing crons", True

    def __init__(self, pool: Pool, tasks: Declared) -> None:
        super().__init__(pool)
        self._tasks = tasks
        self._lines: dict[str, Line] = {}
        self._next_ticks: dict[str, datetime] = {}

    def register(self, conn: sa.Connection) -> dict[str, Line]:
        return {
            name: Line(task.cron, scheduling.register_cron(conn, task))
            for name, task in sorted(self._tasks.items())
            if task.cron
        }

    def adopt(self, lines: dict[str, Line]) -> None:
        self._lines = lines | self._lines

    def is_due(self, state: Pulse) -> bool:
        return bool(self._due(state))

    def next_due(self, state: Pulse) -> datetime | None:
        return min((at for at in self._next_ticks.copy().values() if at > state.now), default=None)

    def run(self, state: Pulse) -> int:
        next_ticks = self._commit(lambda conn: self._fire(conn, self._due(state)))
        self._next_ticks |= next_ticks
        return len(next_ticks)

    def run_carefully(self, state: Pulse) -> int:
        for name, error in self._sift(self._due(state), self._fire):
            self._next_ticks[name] = state.now + _RETRY_SCHEDULES_EVERY
            self._block(name, error)
        return 1 + self.run(state)

    def _due(self, state: Pulse) -> list[str]:
        return [name for name in self._lines if self._next_ticks.get(name, state.now) <= state.now]

    def _fire(self, conn: sa.Connection, names: list[str]) -> dict[str, datetime]:
        return scheduling.fire_crons(conn, {name: self._lines[name] for name in names})


class Delivery(Chore):
    doing = "delivering events"

    def is_due(self, state: Pulse) -> bool:
        return state.has_events

    def run(self, state: Pulse) -> int:
        return self._commit(delivering.deliver)


class Triggers(Chore):
    doing = "starting on_event= tasks"

    def __init__(self, pool: Pool, tasks: Declared) -> None:
        super().__init__(pool)
        self._tasks = tasks

    def is_due(self, state: Pulse) -> bool:
        return state.has_firings

    def run(self, state: Pulse) -> int:
        return self._commit(lambda conn: triggering.start_triggered(conn, self._tasks))

    def run_carefully(self, state: Pulse) -> int:
        """Task by task. One that fails keeps its events, and the chore stays careful."""

        def start(conn: sa.Connection, names: list[str]) -> None:
            triggering.start_triggered(conn, {name: self._tasks[name] for name in names})

        triggered = [name for name, task in self._tasks.items() if task.trigger]
        for name, error in list(self._sift(triggered, start)):
            error.add_note(f"while starting task {name!r}")
            raise error
        return 1


class Rescuer(Chore):
    doing = "taking over from lost workers"

    def __init__(self, pool: Pool, heartbeat: Heartbeat, claimant: Claimant) -> None:
        super().__init__(pool)
        self._heartbeat, self._claimant = heartbeat, claimant
        self._sweep_at = 0.0

    def is_due(self, state: Pulse) -> bool:
        # The full sweep also finds a claim that committed just after its worker was forgotten.
        return state.has_dead_workers or time.monotonic() >= self._sweep_at

    def run(self, state: Pulse) -> int:
        return sum(map(self._recover, self._dead_workers()))

    def run_carefully(self, state: Pulse) -> int:
        recovered = 0
        for dead in self._dead_workers():
            try:
                recovered += self._recover(dead)
            except Exception as error:
                if not is_refusal(error):
                    raise
                recovered += self._release_one_by_one(dead)
        return recovered

    def _dead_workers(self) -> list[UUID]:
        heartbeat = self._heartbeat
        self._sweep_at = time.monotonic() + heartbeat.lease.ttl.total_seconds() / 2
        dead = self._commit(lambda conn: recovering.dead_workers(conn, heartbeat.connected_for))
        return [each for each in dead if each != self._claimant.worker_id]

    def _recover(self, dead: UUID) -> int:
        connected_for = self._heartbeat.connected_for
        count = self._commit(lambda conn: recovering.recover(conn, dead, connected_for, POLL / 10))
        if count:
            log.warning("took over %d executions from worker %s, whose lease ran out", count, dead)
        return count

    def _release_one_by_one(self, dead: UUID) -> int:
        held = self._commit(lambda conn: held_by(conn, dead))
        if dead not in self._dead_workers():  # it has come back
            return 0
        releases = [Release(*claim, settling.LOST) for claim in held]
        release_claims(self._pool, releases, "taking it over from a lost worker")
        return len(held) - len(self._commit(lambda conn: held_by(conn, dead)))


class Registration(Chore):
    """Repeated now and then, so that after a deploy the live code's options prevail."""

    doing = "registering tasks"

    def __init__(self, pool: Pool, claimant: Claimant, tasks: Declared, crons: Crons) -> None:
        super().__init__(pool)
        self._claimant, self._tasks, self._crons = claimant, tasks, crons
        self._first_at: datetime | None = None
        self._last_at: datetime | None = None

    def is_due(self, state: Pulse) -> bool:
        return _has_passed(_REGISTER_EVERY, self._last_at, state)

    def run(self, state: Pulse | None) -> int:
        claimant, tasks = self._claimant, self._tasks
        with self._pool.transaction() as conn:
            now = sql.now(conn)
            registering.register(conn, claimant.queues, tasks)
            declaring.declare(conn, claimant.lease_name, tasks, is_starting=not self._first_at)
            lines = self._crons.register(conn)
            declaring.note_dropped(conn, tasks, self._first_at or now)
            scheduling.forget_abandoned(conn, tasks)
        self._crons.adopt(lines)
        self._first_at, self._last_at = self._first_at or now, now
        return 0


def _has_passed(period: timedelta, since: datetime | None, state: Pulse) -> bool:
    return since is None or abs(state.now - since) >= period  # a test may set the clock back
