"""Claiming: as much as there are places for, plus what will start in the next moments."""

import logging
import math
import random
import threading
import time
from collections.abc import Sequence
from uuid import UUID

import sqlalchemy as sa

from durable.db.pool import Pool
from durable.runtime.worker.background import Outage
from durable.runtime.worker.containment import (
    Culprits,
    is_refusal,
    reason,
    release_claims,
    sift_through,
)
from durable.runtime.worker.floors import FloorKeeper
from durable.runtime.worker.intake import Group, Intake
from durable.runtime.worker.job import Job
from durable.runtime.worker.job_pool import RESERVED_FOR, JobPool
from durable.runtime.worker.quarantine import Quarantine
from durable.runtime.worker.turns import Turns
from durable.runtime.worker.workload import QUICK, Workload
from durable.runtime.worker.writer import Writer
from durable.services.entities import lines
from durable.services.runs.admission import Limiter
from durable.services.runs.claim import Claimant, claim, claimable, held_by
from durable.services.runs.fairness import Cursors
from durable.services.runs.load import load_claims
from durable.services.runs.outcomes import HandBack, Release
from durable.tasks import Declared

log = logging.getLogger("durable")

_FIRST_REPOLL = 0.01
_AFTER_SETTLING = 0.003  # seconds. A caller who was waiting will have called again by then
_HELD_REPOLL = 0.05
_STALE = 2 * QUICK  # claimed work that waits this long for a place is handed back
_FURTHEST = 4 * QUICK  # seconds that we claim ahead, when claims are slow
_FURTHEST_AMONG_CELLS = 1.0
_LARGEST_CLAIM = 800  # beyond our places. One runs while the server works on the next
_MAX_UNSETTLED = 3000
_AFTER_A_RIDDLE = 1.0  # seconds to hold back after a failed claim that had no culprit


class Dispatcher:
    def __init__(
        self,
        pool: Pool,
        writer: Writer,
        job_pool: JobPool,
        claimant: Claimant,
        tasks: Declared,
        poll_interval: float,
        keeper: FloorKeeper,
    ) -> None:
        self.workload = workload = Workload(writer)
        self.asked_at = 0.0  # when the last claim that was answered began
        self.empty_at = 0.0  # the same, of one that found nothing, and no limit about to lift
        self.unanswered: set[int] = set()  # tokens of claims that may have committed unseen
        self.unanswered_at = -math.inf  # when the last of them failed
        self.under_way: int | None = None  # the token of a claim that is not yet accounted for
        self.turns, self._keeper = Turns(pool, keeper), keeper
        self._serves_entities = any(task.entity for task in tasks.values())
        self._pool, self._writer, self.job_pool = pool, writer, job_pool
        self._claimant, self._tasks = claimant, tasks
        self._poll_interval = poll_interval
        self._limiter = Limiter(claimant.queues, {name: it.limits for name, it in tasks.items()})
        self._tokens = random.Random()  # of our own, as a handler may seed the shared one
        self._wake = threading.Event()
        self._hinted = self._may_have_more = True
        self._has_settled = False
        self._poll_at = self._limiter_at = 0.0
        self._repoll = _FIRST_REPOLL
        self._cursors = Cursors()
        self._quarantine = Quarantine(writer, job_pool, workload)
        self._intake = Intake(pool, writer, workload, tasks)
        self._culprits = Culprits(pool, "claiming it")
        self._admitted: list[UUID] = []  # by the gate, for the latest claim
        self._limited_jobs: list[Job] = []
        self._places = job_pool.concurrency  # or our share, where there are other cells
        workload.on_low_water = self.wake

    def wake(self) -> None:
        if not self._wake.is_set():
            self._wake.set()

    def hint(self, *, thorough: bool = False) -> None:
        """There may be new work."""
        if thorough:
            self._limiter_at = 0
            self._limiter.doubt_settings()
        self._hinted = True
        self.wake()

    def note_settled(self) -> None:
        """Runs have ended, and have woken nobody. That may make room, or leave a turn open."""
        if self._limiter.limited:
            self._hinted = True
        self._has_settled = True
        self.wake()

    def run(self) -> None:
        outage = Outage("claiming")
        while not self._writer.stopping.is_set():
            self._wake.clear()
            try:
                pause = self._claim_if_due()
                outage.over()
            except Exception as error:
                # Meanwhile other cells can use the places.
                self.job_pool.allowance(self.workload, 0, wants=False)
                self._writer.stopping.wait(outage.pause_after(error))
                continue
            if self.workload.waiting:
                pause = min(pause, _STALE)
            if pause > 0:
                self._wake.wait(pause)
        self._quarantine.close()
        self.workload.hand_back()

    def _claim_if_due(self) -> float:
        """Claim if there is room and reason to. Returns for how long there is nothing to do."""
        workload, now = self.workload, time.monotonic()
        if self._quarantine.keeps_worker_clear(self._writer.owed):
            return QUICK
        self._intake.forget_started()
        if self._has_settled:
            self._has_settled, self._repoll = False, _FIRST_REPOLL / 2
            self._poll_at = min(self._poll_at, now + _AFTER_SETTLING)
        due_in, is_held_up = 0 if self._hinted else self._poll_at - now, self._is_held_up()
        ahead = min(workload.starts_soon(), self._intake.most_ahead)
        wants = due_in <= 0 and not is_held_up
        self._places, ahead, may_claim = self.job_pool.allowance(workload, ahead, wants)
        excess = len(workload.jobs) - self._places
        if excess > 0 and not ahead and now - workload.filled_at > _STALE:
            workload.hand_back()
            self._writer.on_progress(True)
        workload.low_water = self._places + ahead - max(ahead // 2, 1)
        is_full = not may_claim or len(workload.jobs) > workload.low_water
        if is_held_up or (is_full and excess > 0):
            return _STALE
        if due_in > 0:
            return due_in
        if is_full:
            return RESERVED_FOR  # by when places that are kept for another cell may be ours

        was_hinted, self._hinted = self._hinted, False
        room = min(self._places + ahead - len(workload.jobs), self._places + _LARGEST_CLAIM)
        # Here as well as in a chore, so that a call starts at once.
        turns = self.turns.give() if self._serves_entities else lines.Advance()
        was_hinted |= turns.is_contended
        self._hinted |= turns.progress >= lines.BATCH
        found = self._claim(room, now, turns.given)
        # The next claim begins when half of this one is used, so claims take a tenth of the time.
        took = time.monotonic() - now
        horizon = min(20 * took, _FURTHEST) if found >= room else 0
        workload.horizon = max(horizon, self._least_horizon(now))
        if found >= room:
            self._hinted = True
        elif not found and not self._may_have_more:
            self.empty_at = now
        self.asked_at = now
        # A hint can come just before its commit, so look again soon, then less and less often.
        self._repoll = _FIRST_REPOLL if found or was_hinted else self._repoll * 2
        self._repoll = min(self._repoll, self._poll_interval)
        self._poll_at = time.monotonic() + self._repoll
        return 0

    def _least_horizon(self, now: float) -> float:
        """Among many busy cells, each gets to claim that much less often."""
        lately = now - _FURTHEST_AMONG_CELLS
        busy = sum(each.filled_at > lately for each in self.job_pool.workloads)
        return min(QUICK * max(busy, 1), _FURTHEST_AMONG_CELLS)

    def _is_held_up(self) -> bool:
        places = sum(pool.concurrency for pool in self.job_pool.pools)
        is_behind = self._writer.owed > _MAX_UNSETTLED + places
        return is_behind or self._writer.is_congested or not self._writer.lease.is_proved

    def _claim(self, room: int, now: float, given_turns: Sequence[UUID]) -> int:
        token, lease_token = self._tokens.getrandbits(63), self._writer.lease.token
        self.under_way = token
        try:
            groups = self._claim_groups(token, room, now)
            free_places = max(self._places - len(self.workload.jobs), 0)
            jobs, surplus = self._intake.jobs(groups, free_places, lease_token)
        except Exception as error:
            try:
                if not is_refusal(error):
                    raise
                self._set_culprits_aside(token, room, error)
            finally:
                self.unanswered.add(token)
                self.unanswered_at = time.monotonic()
            return room
        self._writer.count_claims(sum(map(len, groups)))
        self._writer.unsettled.update([(each.id, token) for group in groups for each in group])
        self.under_way = None
        if given_turns and not {group[0].id for group in groups}.issuperset(given_turns):
            self._writer.on_progress(True)  # they may be for others
        for run in surplus:
            self._writer.settle(run.released(HandBack()))
        if self._intake.has_loaded:  # as it has for any that ran before
            jobs = self._quarantine.screen(jobs)
        if self._limiter.limited and jobs:
            limited = [job for job in jobs if job.runs[0].task.name in self._limiter.limited]
            self._limited_jobs += limited
            if any(job.runs[0].task.limits.batching for job in limited):
                self._hinted = True  # a claim takes only one batch of a task
        self.job_pool.add(self.workload, jobs)
        return len(groups)

    def _claim_groups(self, token: int, room: int, now: float) -> list[Group]:
        claimant, limiter, skipped = self._claimant, self._limiter, list(self._culprits)
        limiter.look_for_settings(self._pool)
        unlimited, cursors, floors = limiter.unlimited, self._cursors, self._keeper.floors
        if not (limiter.limited and (places := self._places_for_limited(now, room))):
            self._may_have_more = bool(limiter.limited)
            claims = claim(
                self._pool, claimant, token, unlimited, room, (), skipped, cursors, floors
            )
            return [[each] for each in claims]
        with self._pool.transaction() as conn:
            admission = limiter.admit(conn, places, skipped, floors)
            self._admitted = list(admission.singles)
            # A claim sees only the groups of tasks that have no limit.
            cursors.has_groups |= any(it.turn_key is not None for it in admission.singles.values())
            claims = claim(
                conn, claimant, token, unlimited, room, self._admitted, skipped, cursors, floors
            )
            groups = [[each] for each in claims]
            for group in groups:
                if others := admission.batches.get(group[0].id):
                    self._admitted += others
                    group += claim(conn, claimant, token, [], len(others), others)
            limiter.record_starts(conn, admission, [it for group in groups for it in group])
        self._may_have_more = admission.contended or admission.awaits_a_run
        if admission.contended:
            self._repoll = _FIRST_REPOLL / 2
        elif admission.has_backlog and not admission.singles:
            # All held back: let other work claim in peace.
            self._limiter_at = now + max(_HELD_REPOLL, 5 * (time.monotonic() - now))
            self._repoll = min(self._repoll, _HELD_REPOLL)
        return groups

    def _set_culprits_aside(self, token: int, room: int, error: Exception) -> None:
        """Find what made a claim fail, by trying it again in parts that are all rolled back."""
        pool, claimant, culprits = self._pool, self._claimant, self._culprits
        with pool.transaction() as conn:
            unread = [id_ for id_, its in held_by(conn, claimant.worker_id) if its == token]
            fronts = claimable(conn, claimant, list(self._tasks), room, list(culprits))
        release_claims(pool, [Release(id_, token, HandBack()) for id_ in unread], "claiming it")

        def rehearse(conn: sa.Connection, ids: list[UUID]) -> None:
            claims = claim(conn, claimant, token, [], len(ids), ids)
            while unread and claims:
                del claims[: len(load_claims(conn, claims))]
            conn.rollback()

        is_solved, suspects = False, unread or list({*fronts, *self._admitted})
        for culprit, its_error in sift_through(pool, suspects, rehearse):
            culprits.set_aside(culprit, its_error)
            is_solved = True
        if not is_solved:
            log.warning("%r; retrying", reason("a claim", error))
            self._writer.stopping.wait(_AFTER_A_RIDDLE / 10)
            self._limiter_at = time.monotonic() + _AFTER_A_RIDDLE  # so that other work gets by

    def _places_for_limited(self, now: float, room: int) -> int:
        """Limited work is hardly claimed ahead, where it would idle in a slot that others want."""
        under_way = [job for job in self._limited_jobs if job in self.workload.jobs]
        if len(under_way) < len(self._limited_jobs):
            self._limiter_at = 0
        self._limited_jobs = under_way
        return 0 if now < self._limiter_at else max(min(room, self._places - len(under_way)), 0)
