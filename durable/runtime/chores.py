"""What every worker does besides running handlers: timers, events, schedules and recovery."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import datetime
from typing import TypeVar

import sqlalchemy as sa

from durable.db.pool import Pool
from durable.runtime.crew import Outage
from durable.runtime.dispatcher import Dispatcher
from durable.runtime.heartbeat import Heartbeat
from durable.runtime.store import Store
from durable.runtime.threads import Handlers
from durable.services import delivering, recovering, registering, scheduling, settling, waking
from durable.services.claiming import Claimant, held_by
from durable.services.ending import POLL
from durable.services.polling import Pulse, pulse
from durable.services.registering import Declared
from durable.services.settling import Release, settle
from durable.values.calendar import Cron

log = logging.getLogger("durable")
T = TypeVar("T")

TICK = 0.5  # also how soon a running handler hears of a cancel when no hint arrives
_BREATH = 0.02
_REGISTER_EVERY = 60.0


class Chores:
    def __init__(
        self,
        pool: Pool,
        store: Store,
        heartbeat: Heartbeat,
        handlers: Handlers,
        dispatcher: Dispatcher,
        claimant: Claimant,
        tasks: Declared,
        poll_interval: float,
    ) -> None:
        self._pool, self._store, self._heartbeat = pool, store, heartbeat
        self._handlers, self._dispatcher = handlers, dispatcher
        self._claimant, self._tasks = claimant, tasks
        self._tick = min(poll_interval, TICK)
        self._triggered = [name for name, task in tasks.items() if task.trigger]
        self._crons: dict[str, tuple[Cron, datetime]] = {}
        self._next_ticks: dict[str, datetime] = {}
        self._wake, self._closed = threading.Event(), threading.Event()
        self._one_round = threading.Lock()
        self._register_at = self._sweep_at = 0.0
        self._idle_for = self._tick

    def hint(self) -> None:
        self._wake.set()

    def close(self) -> None:
        self._closed.set()
        self._wake.set()

    def register(self) -> None:
        """Repeated now and then, so that after a deploy the live code's options prevail."""
        with self._pool.transaction() as conn:
            registering.register(conn, self._claimant.queues, self._tasks)
            defined = scheduling.register_crons(conn, self._tasks)
            if not self._register_at:
                waking.retry_blocked(conn, list(self._tasks))
        for name, defined_at in defined.items():
            if cron := self._tasks[name].cron:
                self._crons.setdefault(name, (cron, defined_at))
        self._register_at = time.monotonic() + _REGISTER_EVERY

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
            if self._store.stopping.is_set():
                return False
            if time.monotonic() > self._register_at:
                self.register()
            with self._pool.statement() as conn:
                state = pulse(conn, self._triggered, self._heartbeat.connected_for)
            done = self._fire_timers(state) + self._fire_schedules(state) + self._recover(state)
            if state.has_events:
                done += self._commit(delivering.deliver)
            if state.has_firings:
                done += self._commit(lambda conn: delivering.start_triggered(conn, self._tasks))
            if state.has_unrouted:
                done += self._commit(waking.route)
            coming = [at for at in (state.next_timer, *self._next_ticks.values()) if at]
            waits = [(at - state.now).total_seconds() for at in coming]
            self._idle_for = min([self._tick, *(wait if wait > 0 else 0.1 for wait in waits)])
            if done:
                self._store.on_progress(True)
            return bool(done)

    def _commit(self, chore: Callable[[sa.Connection], T]) -> T:
        with self._pool.transaction() as conn:
            return chore(conn)

    def _fire_timers(self, state: Pulse) -> int:
        is_due = state.next_timer and state.next_timer <= state.now
        return self._commit(waking.fire_timers) if is_due else 0

    def _fire_schedules(self, state: Pulse) -> int:
        done = self._commit(scheduling.fire_schedules) if state.has_due_schedules else 0
        due = {
            name: cron
            for name, cron in self._crons.items()
            if self._next_ticks.get(name, state.now) <= state.now
        }
        if due:
            next_ticks = self._commit(lambda conn: scheduling.fire_crons(conn, due))
            self._next_ticks |= next_ticks
            done += len(next_ticks)
        return done

    def _recover(self, state: Pulse) -> int:
        # The full sweep also finds a claim that committed just after its worker was forgotten.
        if not state.has_dead_workers and time.monotonic() < self._sweep_at:
            return 0
        heartbeat, recovered = self._heartbeat, 0
        self._sweep_at = time.monotonic() + heartbeat.lease.ttl.total_seconds() / 2
        for dead in self._commit(
            lambda conn: recovering.dead_workers(conn, heartbeat.connected_for)
        ):
            if dead == self._claimant.worker_id:
                continue
            with self._pool.transaction() as conn:
                count = recovering.recover(conn, dead, heartbeat.connected_for, POLL / 10)
            if count:
                log.warning(
                    "took over %d executions from worker %s, whose lease ran out", count, dead
                )
            recovered += count
        return recovered

    def _watch_claims(self) -> None:
        """Tell handlers of a cancel or a takeover, and free claims we never heard of."""
        settled_in = time.monotonic() - _BREATH
        jobs = [
            job for job in list(self._handlers.jobs) if (job.started_at or settled_in) < settled_in
        ]
        unanswered = self._dispatcher.unanswered.copy()
        if not jobs and not unanswered:
            return
        with self._pool.statement() as conn:
            held = held_by(conn, self._claimant.worker_id)
        for run in (run for job in jobs for run in job.runs):
            is_flagged = held.get((run.claim.id, run.claim.token))
            if is_flagged is not False:
                run.stop(gone=is_flagged is None)
        if strays := [
            Release(*claim, settling.unstarted()) for claim in held if claim[1] in unanswered
        ]:
            self._commit(lambda conn: settle(conn, strays))
            self._store.on_progress(True)
