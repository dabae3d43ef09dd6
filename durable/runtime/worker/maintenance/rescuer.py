"""The chore that takes over from lost workers."""

import logging
import time
from uuid import UUID

from durable.db.pool import Pool
from durable.runtime.worker.containment import is_refusal, release_claims
from durable.runtime.worker.heartbeat import Heartbeat
from durable.runtime.worker.maintenance.chore import Chore
from durable.services.executions.finish import POLL
from durable.services.runs.claim import Claimant, held_by
from durable.services.runs.outcomes import Lost, Release
from durable.services.workers import rescue
from durable.services.workers.poll import PendingWork

log = logging.getLogger("durable")


class Rescuer(Chore):
    def __init__(self, pool: Pool, heartbeat: Heartbeat, claimant: Claimant) -> None:
        self._pool, self._heartbeat, self._claimant = pool, heartbeat, claimant
        self._sweep_at = 0.0
        doing = "taking over from lost workers"
        super().__init__(doing, self._is_due, self._recover_all, self._recover_carefully)

    def _is_due(self, state: PendingWork) -> bool:
        # The full sweep also finds a claim that committed just after its worker was forgotten.
        return state.has_dead_workers or time.monotonic() >= self._sweep_at

    def _recover_all(self) -> int:
        return sum(map(self._recover, self._dead_workers()))

    def _recover_carefully(self) -> int:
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
        dead = self._pool.run(lambda conn: rescue.dead_workers(conn, heartbeat.connected_for))
        return [each for each in dead if each != self._claimant.worker_id]

    def _recover(self, dead: UUID) -> int:
        connected_for = self._heartbeat.connected_for
        count = self._pool.run(lambda conn: rescue.recover(conn, dead, connected_for, POLL / 10))
        if count:
            log.warning("took over %d executions from worker %s, whose lease ran out", count, dead)
        return count

    def _release_one_by_one(self, dead: UUID) -> int:
        held = self._pool.run(lambda conn: held_by(conn, dead))
        if dead not in self._dead_workers():  # it has come back
            return 0
        releases = [Release(*claim, Lost()) for claim in held]
        release_claims(self._pool, releases, "taking it over from a lost worker")
        return len(held) - len(self._pool.run(lambda conn: held_by(conn, dead)))
