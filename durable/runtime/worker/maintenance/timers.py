"""Chores that make executions claimable: timers, routing to a queue, and entities' lines."""

import logging
from datetime import datetime

from durable.db.pool import Pool
from durable.runtime.worker.containment import Culprits, reason
from durable.runtime.worker.maintenance.chore import Chore
from durable.runtime.worker.turns import Turns
from durable.services.executions import wake
from durable.services.executions.wake import ROUTING, TIMERS, Sweep, find_blocked
from durable.services.workers.poll import PendingWork

log = logging.getLogger("durable")


class _Sweeper(Chore):
    sweep: Sweep
    to_one: str

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._culprits = Culprits(pool, self.to_one)

    def run(self, state: PendingWork) -> int:
        return self._commit(lambda conn: self.sweep.run(conn, self._culprits.skipped))

    def run_carefully(self, state: PendingWork) -> int:
        members = self._commit(lambda conn: self.sweep.members(conn, self._culprits.skipped))
        for culprit, error in self._sift(members, self.sweep.run_on):
            self._culprits.set_aside(culprit, error)
        return len(members)


class Timers(_Sweeper):
    doing, to_one, sweep = "firing timers", "waking it", TIMERS

    def is_due(self, state: PendingWork) -> bool:
        return state.next_timer is not None and state.next_timer <= state.now

    def next_due(self, state: PendingWork) -> datetime | None:
        return state.next_timer

    def retry_blocked(self, task_names: list[str]) -> None:
        """A new worker may have the code that the last one lacked."""
        if blocked := self._commit(lambda conn: find_blocked(conn, task_names)):
            for culprit, error in self._sift(blocked, wake.retry_blocked):
                log.error("%s stays blocked: %r", culprit, reason(self.to_one, error))


class Routing(_Sweeper):
    doing, to_one, sweep = "routing", "giving it a queue", ROUTING

    def is_due(self, state: PendingWork) -> bool:
        return state.has_unrouted


class Lines(Chore):
    """For calls that fall due, and for entities whose own workers are busy or away."""

    doing = "giving entities' turns"

    def __init__(self, pool: Pool, turns: Turns) -> None:
        super().__init__(pool)
        self._turns = turns

    def is_due(self, state: PendingWork) -> bool:
        return state.has_lines

    def run(self, state: PendingWork) -> int:
        return self._turns.give().progress
