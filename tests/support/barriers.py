"""Waiting for a state, never for a length of time."""

import threading
import time

import sqlalchemy as sa

from durable.sql.citus import IS_INSTALLED

PATIENCE = 30
# On whichever node, a backend's global id ends with the process id of the one that it works for.
_BLOCKED_ON_CITUS = sa.text("""
    SELECT DISTINCT mod(waiting_global_pid, 10000000000)
    FROM citus_internal_global_blocked_processes()
    WHERE mod(blocking_global_pid, 10000000000) = :pid
""")


def eventually(look, what=None, timeout=PATIENCE):
    """Poll until `look()` is truthy, and return that value."""
    give_up = time.monotonic() + timeout
    while not (found := look()):
        assert time.monotonic() < give_up, f"never happened: {what or look.__code__}"
        time.sleep(0.005)
    return found


class Gate:
    """Holds handlers at a chosen line until the test opens it."""

    def __init__(self):
        self._arrived = threading.Semaphore(0)
        self._open = threading.Event()

    def pass_through(self):
        self._arrived.release()
        assert self._open.wait(PATIENCE), "the gate was never opened"

    def await_arrival(self, count=1):
        for _ in range(count):
            assert self._arrived.acquire(timeout=PATIENCE), "nothing reached the gate"

    def open(self):
        self._open.set()


def backend_pid(conn):
    return conn.scalar(sa.select(sa.func.pg_backend_pid()))


def blocked_by(engine, pid):
    """The backends that are waiting for a lock which `pid` holds."""
    query = sa.text("SELECT pid FROM pg_stat_activity WHERE :pid = ANY(pg_blocking_pids(pid))")
    with engine.connect() as conn:
        if conn.scalar(sa.select(IS_INSTALLED)):
            query = _BLOCKED_ON_CITUS
        return conn.scalars(query, {"pid": pid}).all()
