"""Executions that read events by hand, on a worker's connections."""

from contextlib import closing, contextmanager
from datetime import timedelta
from itertools import count

import pytest
import sqlalchemy as sa

from durable.models import Execution, StepKind
from durable.runtime.worker.connections import worker_pool
from durable.services.events.consume import Interest
from durable.services.events.deliver import HAS_UNDELIVERED, deliver_events
from durable.services.events.emit import insert_events, new_event
from durable.services.executions.fence import Fence, Verdict
from durable.services.runs.claim import claim
from durable.services.runs.settle import settle
from durable.services.steps.save import StoredStep
from durable.services.steps.wait import Undecided, Wait, evaluate_waits
from durable.values.encoding import tagged
from durable.values.matching import pattern
from tests.support.claims import Puppet

_COUNT_ROWS_READ = """
    CREATE OR REPLACE FUNCTION rows_read() RETURNS int LANGUAGE plpgsql AS $$ BEGIN
        RETURN (SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
                WHERE relnamespace = 'durable'::regnamespace);
    END $$
"""
_ROWS_READ = sa.text("SELECT rows_read() FROM durable.settings")  # on Citus, at the cell's node
_tokens = count(1)


class Scene:
    def __init__(self, app, puppeteer, pool):
        self._app, self._puppeteer, self.pool = app, puppeteer, pool
        self.rows_read = None

    @contextmanager
    def transaction(self):
        with self.pool.transaction() as conn:
            before = None if self.rows_read is None else conn.scalar(_ROWS_READ)
            yield conn
            if before is not None:
                self.rows_read += conn.scalar(_ROWS_READ) - before

    def cost(self, work):
        """How many rows and index entries the server reads for it."""
        with self._puppeteer.engine.begin() as conn:
            conn.exec_driver_sql(_COUNT_ROWS_READ)
        self.rows_read = 0
        work()
        read, self.rows_read = self.rows_read, None
        return read

    def readers(self, event, matches):
        ids = [each.id for each in self._app.invoke_many("r", [None] * len(matches), queue="q")]
        claims = claim(self.pool, self._puppeteer.claimant, next(_tokens), [], len(ids), ids)
        puppets = {each.id: Puppet(self._puppeteer, each.id, each.token) for each in claims}
        return [
            Reader(self, puppets[id_], pattern(event, match))
            for id_, match in zip(ids, matches, strict=True)
        ]

    def reader(self, event, match=None):
        return self.readers(event, [match])[0]

    def emit(self, event, payloads, to=None, conn=None):
        rows = [new_event(event, payload, to, None, None) for payload in payloads]
        insert_events(conn or self.pool, rows)

    def suspend(self, readers):
        for expected in (Verdict.BUSY, Undecided.SUSPEND):
            with self.transaction() as conn:
                assert set(evaluate_waits(conn, [reader.wait() for reader in readers])) == {
                    expected
                }
        with self.transaction() as conn:
            settle(conn, [reader.puppet.suspension(reader.key) for reader in readers])

    def deliver(self):
        with self.transaction() as conn:
            return deliver_events(conn)

    def deliver_all(self):
        while self.deliver():
            pass

    def is_delivered(self):
        with self.pool.statement() as conn:
            return not conn.scalar(sa.select(HAS_UNDELIVERED))

    def woken(self, readers):
        ids = [reader.id for reader in readers]
        ready = sa.select(sa.func.count()).where(Execution.id.in_(ids), Execution.ready)
        with self.pool.statement() as conn:
            return conn.scalar(ready)


class Reader:
    def __init__(self, scene, puppet, pattern):
        self._scene, self.puppet, self._pattern = scene, puppet, pattern
        self.id, self.taken = puppet.id, []

    @property
    def key(self):
        return str(len(self.taken))

    def wait(self):
        branches = {"event": Interest(self.key, self._pattern, None)}
        kind = StepKind.WAIT_FOR_EVENT
        return Wait(
            Fence(self.id, self.puppet.token), self.key, len(self.taken), kind, None, branches
        )

    def evaluate(self):
        with self._scene.transaction() as conn:
            [answer] = evaluate_waits(conn, [self.wait()])
        if isinstance(answer, StoredStep):
            self.taken.append(tagged.loads(answer.result))
        return answer

    def read_all(self):
        while self.evaluate() is not Undecided.SUSPEND:
            pass
        return self.taken


@pytest.fixture
def scene(app, puppeteer):
    with closing(worker_pool(app, timedelta(minutes=1))) as pool:
        yield Scene(app, puppeteer, pool)
