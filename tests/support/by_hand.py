"""A worker with no threads of its own to race with: the test says which execution runs next."""

import contextvars
from datetime import timedelta
from itertools import count
from uuid import uuid4

from durable.db.lease import Lease
from durable.runtime.replay.executor import after_failure, execute
from durable.runtime.replay.run import Run
from durable.runtime.worker.background import BackgroundThreads
from durable.runtime.worker.lifecycle import worker_pool
from durable.runtime.worker.writer import Writer
from durable.services.entities.lines import advance, lines_to_advance
from durable.services.executions.deadlines import fail_overdue, overdue
from durable.services.executions.wake import TIMERS
from durable.services.permits.grant import check_due
from durable.services.runs.claim import Claimant, claim
from durable.services.runs.load import load_claims
from durable.services.runs.outcomes import (
    Lost,
    Release,
)
from durable.services.runs.settle import settle

_LEASE = timedelta(hours=6)


class HandWorker:
    def __init__(self, app):
        self.pool = worker_pool(app, timedelta(minutes=1))
        self._app, self._tokens = app, count(1)
        lease = Lease(self.pool, f"by hand {uuid4()}", _LEASE)
        lease.acquire()
        self._claimant = Claimant(uuid4(), lease.name, [])
        self._writer = Writer(app, self.pool, lease, BackgroundThreads(lambda why, error: None))

    def close(self):
        self._writer.close()
        self.pool.close()

    def run(self, execution_id):
        """Claim one that is ready, call its handler, and settle."""
        with self.pool.statement() as conn:
            [claimed] = claim(conn, self._claimant, next(self._tokens), [], 1, [execution_id])
            claimed, steps, _ = load_claims(conn, [claimed])[0]
        run = Run(self._writer, self._app.tasks[claimed.task], claimed, steps)
        self._settle(contextvars.Context().run(execute, run))

    def do_chores(self):
        """Deadlines, timers, limits and entities' lines, until none of them gets further."""
        while True:
            with self.pool.transaction() as conn:
                done = fail_overdue(conn, overdue(conn, ())) + TIMERS.run(conn) + check_due(conn)
                if lines := lines_to_advance(conn):
                    done += advance(conn, lines).progress
            if not done:
                return

    def lose(self, ctx):
        """From inside a run: another worker takes over, and this one goes on unaware."""
        self._settle(Release(ctx.execution_id, ctx._run.claim.token, Lost()))

    def time_out(self, ctx):
        """From inside a run: what a worker does when its task's timeout has passed."""
        ctx._run.stop(gone=True)
        self._settle(after_failure(ctx._run, TimeoutError("the run lasted too long")))

    def _settle(self, outcome):
        with self.pool.transaction() as conn:
            settle(conn, [outcome])
