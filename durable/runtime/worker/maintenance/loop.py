"""The thread that runs the chores, and watches this worker's claims."""

import threading
import time
from datetime import datetime
from uuid import UUID

from durable.db.pool import Pool
from durable.runtime.worker.background import Outage
from durable.runtime.worker.containment import release_claims
from durable.runtime.worker.dispatcher import Dispatcher
from durable.runtime.worker.floors import FloorKeeper
from durable.runtime.worker.heartbeat import Heartbeat
from durable.runtime.worker.maintenance import chores
from durable.runtime.worker.maintenance.figures import Figures
from durable.runtime.worker.maintenance.registration import Registration
from durable.runtime.worker.maintenance.rescuer import Rescuer
from durable.runtime.worker.maintenance.schedules import Scheduler
from durable.runtime.worker.writer import Writer
from durable.services import clock
from durable.services.runs.claim import Claimant, held_by
from durable.services.runs.outcomes import HandBack, Release, Requeue
from durable.services.workers.poll import PendingWork, poll_work
from durable.tasks import Declared

TICK = 0.5  # also how soon a running handler hears of a cancel when no hint arrives
_BREATH = 0.02


class Maintenance:
    def __init__(
        self,
        pool: Pool,
        writer: Writer,
        heartbeat: Heartbeat,
        dispatchers: list[Dispatcher],
        claimant: Claimant,
        tasks: Declared,
        poll_interval: float,
        keeper: FloorKeeper,
    ) -> None:
        self._pool, self._writer, self._heartbeat = pool, writer, heartbeat
        self._dispatchers, self._keeper = dispatchers, keeper
        self._claimant, self._tasks = claimant, tasks
        self._tick = min(poll_interval, TICK)
        self._triggered = [name for name, task in tasks.items() if task.trigger]
        scheduler = Scheduler(pool)
        self.registration = Registration(pool, claimant, tasks, scheduler)
        self.figures = Figures(pool, writer.app, claimant.lease_name)
        self._chores = (
            self.registration,
            self.figures,
            *chores.waking(pool, dispatchers[0].turns, keeper),
            *chores.of_entities(pool, tasks),
            *scheduler.chores(),
            Rescuer(pool, heartbeat, claimant),
            *chores.of_events(pool, tasks, keeper),
        )
        self._wake, self._closed = threading.Event(), threading.Event()
        self._one_round = threading.Lock()
        self._idle_for = self._tick
        self._watched_at = time.monotonic()

    def hint(self) -> None:
        self._wake.set()

    def close(self) -> None:
        self._closed.set()
        self._wake.set()

    def run(self) -> None:
        outage = Outage("doing chores")
        while not self._closed.is_set():
            self._wake.clear()
            try:
                if self.do_round():
                    continue
                outage.over()
            except Exception as error:
                self._closed.wait(outage.pause_after(error))
                continue
            self._closed.wait(_BREATH)
            self._wake.wait(self._idle_for - _BREATH)

    def do_round(self) -> bool:
        """One batch of each chore that has work. Returns whether any got somewhere."""
        with self._one_round:
            self._watch_claims()
            if self._writer.stopping.is_set():
                return False
            with self._pool.statement() as conn:
                state = poll_work(
                    conn, self._triggered, self._heartbeat.connected_for, self._keeper.floors
                )
            done = self._run_each(state)
            coming = (chore.due(state) for chore in self._chores)
            waits = [(at - state.now).total_seconds() for at in coming if isinstance(at, datetime)]
            self._idle_for = min([self._tick, *(wait if wait > 0 else 0.1 for wait in waits)])
            return bool(done)

    def _run_each(self, state: PendingWork) -> int:
        done, outages = 0, []
        for chore in self._chores:
            try:
                done += chore.run_if_due(state)
            except Exception as error:  # the rest still run
                outages.append(error)
        if done:
            self._writer.on_progress(True)
        if outages:
            raise outages[0]
        return done

    def _watch_claims(self) -> None:
        """Tell handlers of a cancel, a deadline or a takeover. Free claims that we do not know."""
        settled_in = time.monotonic() - _BREATH
        held_jobs = [job for each in self._dispatchers for job in list(each.workload.jobs)]
        jobs = [job for job in held_jobs if (job.started_at or settled_in) < settled_in]
        runs = [run for job in jobs for run in job.runs]
        is_due = time.monotonic() > self._watched_at + self._heartbeat.lease.renew_every
        # A busy worker holds thousands of claims, so all are read only to find the strays.
        lately = time.monotonic() - self._heartbeat.lease.ttl.total_seconds()
        is_due |= any(each.unanswered_at > lately for each in self._dispatchers)
        ids = None if is_due else [run.claim.id for run in runs]
        if ids == []:
            return
        with self._pool.statement() as conn:
            held = held_by(conn, self._claimant.worker_id, ids)
            now = clock.now(conn) if any(run.claim.deadline for run in runs) else None
        if ids is None:
            self._watched_at = time.monotonic()
        for run in runs:
            if now and run.is_past_its_deadline(now):
                run.note_overdue()
            is_flagged = held.get((run.claim.id, run.claim.token))
            if is_flagged is not False:
                run.guard.stop(gone=is_flagged is None)
        if strays := [release for claim in held if (release := self._if_stray(*claim))]:
            release_claims(self._pool, strays, "handing it back")
            self._writer.on_progress(True)

    def _if_stray(self, id_: UUID, token: int) -> Release | None:
        # In this order, as a claim is under way until it is unanswered or unsettled.
        is_under_way = any(token == each.under_way for each in self._dispatchers)
        if any(token in each.unanswered for each in self._dispatchers):
            return Release(id_, token, HandBack())
        if is_under_way or (id_, token) in self._writer.unsettled:
            return None
        # A failover has lost its settlement. If that has only just committed, this is refused.
        return Release(id_, token, Requeue())
