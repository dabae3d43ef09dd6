"""A worker's lease: keeping it, and taking a new one after losing it."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import sqlalchemy as sa

from durable.db.lease import Lease, timeouts_for
from durable.db.pool import Pool, is_transient
from durable.errors import LeaseError, LeaseLost, SchemaError
from durable.sql.fitness import check_worker_revision

log = logging.getLogger("durable")

_FIRST_TRIES = 5


class Heartbeat:
    def __init__(
        self,
        pool: Pool,
        name: str,
        ttl: timedelta,
        announce: Callable[[sa.Connection], None],
        on_outdated: Callable[[SchemaError], None],
    ) -> None:
        self._pool = pool
        self.lease = Lease(self._pool, name, ttl)
        self._announce, self._on_outdated = announce, on_outdated
        # For all but the lease itself, whose bounds may be too tight for anything else.
        self._timeouts = timeouts_for(max(ttl, timedelta(seconds=10)))
        self._stopping = threading.Event()
        self._is_announced = False
        self._beat_at = 0.0
        self._troubled_at: float | None = None

    @property
    def connected_for(self) -> float | None:
        """Seconds since a renewal last failed or came late; None if none ever has."""
        if self._is_late() or not self.lease.is_proved:
            return 0
        return None if self._troubled_at is None else time.monotonic() - self._troubled_at

    def begin(self) -> None:
        # A short lease has bounds that a process which is still warming up can miss.
        for tries_left in reversed(range(_FIRST_TRIES)):
            try:
                self._hold()
                break
            except Exception as error:
                if not (tries_left and _may_pass(error)):
                    raise
        self._beat_at = time.monotonic()

    def run(self) -> None:
        pause = self.lease.renew_every
        while not self._stopping.wait(pause):
            try:
                self._hold()
                self._check_revision()
            except Exception as error:
                if not _may_pass(error):
                    raise
                if pause == self.lease.renew_every and not self._stopping.is_set():
                    log.warning("the worker could not renew its lease: %r", str(error))
                self._troubled_at = time.monotonic()
                pause = min(self.lease.renew_every / 8, 0.5)
            else:
                if self._is_late():  # a stall that ends with no error has held up the others too
                    self._troubled_at = time.monotonic()
                self._beat_at, pause = time.monotonic(), self.lease.renew_every

    def stop(self) -> None:
        self._stopping.set()
        self.lease.abort()

    def end(self, farewell: Callable[[sa.Connection], None]) -> None:
        """`farewell` removes the lease. Whatever we still hold is then free to be recovered."""
        with suppress(Exception), self._pool.transaction(self._timeouts) as conn:
            farewell(conn)

    def _is_late(self) -> bool:
        return time.monotonic() - self._beat_at > 2 * self.lease.renew_every

    def _check_revision(self) -> None:
        """An outdated worker keeps its lease as it stops, so that its steps can still be saved."""
        try:
            with self._pool.transaction(self._timeouts) as conn:
                check_worker_revision(conn)
        except SchemaError as error:
            self._on_outdated(error)

    def _hold(self) -> None:
        if self._is_announced:
            try:
                return self.lease.renew()
            except LeaseLost:
                self._is_announced = False
                raise
        # Under the same name, so the claims that nobody has recovered yet stay ours.
        self.lease.acquire()
        with self._pool.transaction(self._timeouts) as conn:
            self._announce(conn)
        self._is_announced = True


def _may_pass(error: Exception) -> bool:
    return isinstance(error, LeaseError) or is_transient(error)
