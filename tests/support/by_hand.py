"""A worker with no threads of its own to race with: the test says which execution runs next."""

import contextvars
import threading
from datetime import timedelta
from itertools import count
from uuid import uuid4

from durable.db.lease import Lease
from durable.runtime.loop import EventLoop
from durable.runtime.replay.executor import after_failure, execute
from durable.runtime.replay.run import Run
from durable.runtime.worker.background import BackgroundThreads
from durable.runtime.worker.connections import worker_pool
from durable.runtime.worker.writer import Writer
from durable.services.entities.lines import advance, lines_to_advance
from durable.services.executions.deadlines import fail_overdue, overdue
from durable.services.executions.fence import Verdict
from durable.services.executions.wake import TIMERS
from durable.services.permits.grant import check_due
from durable.services.runs.claim import Claimant, claim
from durable.services.runs.load import load_claims
from durable.services.runs.outcomes import (
    HandBack,
    Lost,
    Park,
    Release,
)
from durable.services.runs.settle import settle
from durable.services.schedules.firing import due_schedules, fire_schedules
from durable.services.steps.parking import load_events
from tests.support.barriers import PATIENCE, eventually

_LEASE = timedelta(hours=6)


class HandWorker:
    def __init__(self, app):
        self.pool = worker_pool(app, timedelta(minutes=1))
        self._app, self._tokens = app, count(1)
        lease = Lease(self.pool, f"by hand {uuid4()}", _LEASE)
        lease.acquire()
        self._claimant = Claimant(uuid4(), lease.name, [])
        background = BackgroundThreads(lambda why, error: None)
        self._writer = Writer(app, self.pool, lease, background, EventLoop())

    def close(self):
        self._writer.close()
        self._writer.loop.threads.close()
        self.pool.close()

    def run(self, execution_id):
        """Claim one that is ready, call its handler, and settle."""
        with self.pool.statement() as conn:
            [claimed] = claim(conn, self._claimant, next(self._tokens), [], 1, [execution_id])
            [loaded] = load_claims(conn, [claimed])
        if loaded is None:  # it is paused
            return self._settle(Release(claimed.id, claimed.token, HandBack()))
        claimed, steps, _ = loaded
        run = Run(self._writer, self._app.tasks[claimed.task], claimed, steps)
        run.loaded_event = load_events(self.pool, {claimed.id: steps}).get(claimed.id)
        earlier = set(threading.enumerate())
        outcome = contextvars.Context().run(run.drive, execute(run))
        for thread in set(threading.enumerate()) - earlier:
            if thread.name == "durable-step":  # a timeout has left it behind
                thread.join(PATIENCE)
        if run.behind:
            run.behind.result()
        if isinstance(outcome, Release) and isinstance(outcome.transition, Park):
            self._writer.commit(outcome.transition.opening)
        self._settle(outcome)

    def do_chores(self):
        """Deadlines, timers, limits, schedules and lines. Returns whether any had work."""
        for rounds in count():
            with self.pool.transaction() as conn:
                done = (
                    fail_overdue(conn, overdue(conn, ()))
                    + TIMERS.apply(conn, TIMERS.find(conn))
                    + check_due(conn)
                    + fire_schedules(conn, due_schedules(conn))
                )
                if lines := lines_to_advance(conn):
                    done += advance(conn, lines).progress
            if not done:
                return bool(rounds)

    def lose(self, ctx):
        """From inside a run: another worker takes over, and this one goes on unaware."""
        self._settle(Release(ctx.execution_id, ctx._run.claim.token, Lost()))

    def time_out(self, ctx):
        """From inside a run: what a worker does when its task's timeout has passed."""
        ctx._run.guard.stop(gone=True)
        self._settle(after_failure(ctx._run, TimeoutError("the run lasted too long")))

    def _settle(self, outcome):
        def is_settled():  # a branch may be saving its step
            with self.pool.transaction() as conn:
                return settle(conn, [outcome]).verdicts != [Verdict.BUSY]

        eventually(is_settled)
