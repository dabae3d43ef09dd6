"""A worker with no threads of its own to race with: the test says which execution runs next."""

import contextvars
from datetime import timedelta
from itertools import count
from uuid import uuid4

from durable.db.lease import Lease
from durable.runtime.crew import Crew
from durable.runtime.executing import after_failure, execute
from durable.runtime.run import Run
from durable.runtime.shift import worker_pool
from durable.runtime.store import Store
from durable.services import settling
from durable.services.claiming import Claimant, claim
from durable.services.recording import load_steps

_LEASE = timedelta(hours=6)


class HandWorker:
    def __init__(self, app):
        self.pool = worker_pool(app, timedelta(minutes=1))
        self._app, self._tokens = app, count(1)
        lease = Lease(self.pool, f"by hand {uuid4()}", _LEASE)
        lease.acquire()
        self._claimant = Claimant(uuid4(), lease.name, [])
        self._store = Store(app, self.pool, lease, Crew(lambda why, error: None))

    def close(self):
        self._store.close()
        self.pool.close()

    def run(self, execution_id):
        """Claim one that is ready, call its handler, and settle."""
        with self.pool.statement() as conn:
            [claimed] = claim(conn, self._claimant, next(self._tokens), [], 1, [execution_id])
            steps = load_steps(conn, [execution_id])[execution_id] if claimed.runs > 1 else {}
        run = Run(self._store, self._app.tasks[claimed.task], claimed, steps)
        self._settle(contextvars.Context().run(execute, run))

    def lose(self, ctx):
        """From inside a run: another worker takes over, and this one goes on unaware."""
        self._settle(settling.Release(ctx.execution_id, ctx._run.claim.token, settling.LOST))

    def time_out(self, ctx):
        """From inside a run: what a worker does when its task's timeout has passed."""
        ctx._run.stop(gone=True)
        self._settle(after_failure(ctx._run, TimeoutError("the run lasted too long")))

    def _settle(self, outcome):
        with self.pool.transaction() as conn:
            settling.settle(conn, [outcome])
