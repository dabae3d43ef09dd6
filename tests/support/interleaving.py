"""Forcing one actor to act at every point of another's transactions.

An actor is a list of functions, each one transaction, that return BUSY to be tried again. The
points are before each statement, before each commit, and inside each batched statement: after it
has taken its snapshot, and before it has locked a row.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import sqlalchemy as sa

from durable.services.executions.fence import Verdict
from tests.citus import cluster
from tests.support.barriers import backend_pid, blocked_by, eventually

# A batch arrives as text and is cast to json, so a cast of our own can hold its statement.
_STOP_IN_CASTS = """
    CREATE OR REPLACE FUNCTION stop_here(text) RETURNS json VOLATILE STRICT LANGUAGE sql AS $$
        SELECT pg_advisory_lock(pg_backend_pid()), pg_advisory_unlock(pg_backend_pid());
        SELECT json_in(textout($1))
    $$;
    DROP CAST IF EXISTS (varchar AS json);
    CREATE CAST (varchar AS json) WITH FUNCTION stop_here(text)
"""


def every_interleaving(engine, set_up, *, both_orders=True, may_wait=False):
    """`set_up()` gives two actors, and a check of the state after both have finished."""
    with engine.begin() as conn:
        if not cluster.URL:  # Citus refuses a volatile cast in a write
            conn.exec_driver_sql(_STOP_IN_CASTS)
    for is_swapped in (False, True)[: 1 + both_orders]:
        for point in count():
            *actors, check = set_up()
            first, second = map(list, actors[::-1] if is_swapped else actors)
            with _Intrusion(engine, point, second, may_wait) as intrusion:
                _advance(first)
            for _ in range(3):
                _advance(second)
                _advance(first)
            assert not first + second, "an actor stayed busy"
            check()
            if not intrusion.started:
                assert point > (1 if cluster.URL else 2)  # there, none is inside a statement
                break


def _advance(actor):
    """A transaction gets a second try, as one that subscribes always asks for it."""
    while actor and any(not _is_busy(actor[0]()) for _ in range(2)):
        del actor[0]


def _is_busy(answer):
    return any(each is Verdict.BUSY for each in (answer if type(answer) is list else [answer]))


class _Intrusion:
    """Runs an actor, on another thread, when this thread reaches its nth point."""

    def __init__(self, engine, point, actor, may_wait):
        self._engine, self._countdown, self._actor = engine, point, actor
        self._may_wait = may_wait
        self._thread, self._pool = threading.current_thread(), ThreadPoolExecutor(2)
        self._hooks = {"before_cursor_execute": self._before, "commit": self._point}
        self._futures = []
        self.started = False

    def __enter__(self):
        for name, hook in self._hooks.items():
            sa.event.listen(sa.Engine, name, hook)
        return self

    def __exit__(self, *exc_info):
        for future in self._futures:
            future.result()
        self._pool.shutdown()
        for name, hook in self._hooks.items():
            sa.event.remove(sa.Engine, name, hook)

    def _is_now(self):
        if self.started or threading.current_thread() is not self._thread:
            return False
        self._countdown -= 1
        self.started = self._countdown < 0
        return self.started

    def _point(self, conn):
        if self._is_now():
            self._intrude(_pid(conn))

    def _before(self, conn, cursor, statement, *_):
        if "set_config" in statement or "lock_shard_metadata" in statement:
            return
        self._point(conn)
        if "json_to_recordset" in statement and not cluster.URL and self._is_now():
            barrier = self._engine.connect()
            barrier.execute(sa.select(sa.func.pg_advisory_xact_lock(_pid(conn))))
            self._futures.append(self._pool.submit(self._intrude_at, barrier, _pid(conn)))

    def _intrude_at(self, barrier, pid):
        with barrier:
            eventually(lambda: pid in blocked_by(self._engine, backend_pid(barrier)))
            self._intrude(pid)

    def _intrude(self, pid):
        acting = self._pool.submit(_advance, self._actor)
        self._futures.append(acting)
        eventually(lambda: acting.done() or blocked_by(self._engine, pid))
        assert self._may_wait or acting.done(), "it waited for a row while it may have held another"


def _pid(conn):
    return conn.connection.dbapi_connection.info.backend_pid
