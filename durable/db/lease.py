"""A named, time-limited right, held in the database. Workers and users share this mechanism."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Self, TypeVar

import sqlalchemy as sa
from psycopg.errors import IdleInTransactionSessionTimeout, QueryCanceled

from durable.db.liveness import NoReply
from durable.db.pool import ConnectTimeout, Pool, Timeouts, is_transient
from durable.errors import LeaseAborted, LeaseError, LeaseHeld, LeaseLost, LeaseTimeout
from durable.services import leases

log = logging.getLogger("durable")
T = TypeVar("T")

_LONGEST = Timeouts(statement=45, idle=5, connect=5)
_TIMEOUTS = (QueryCanceled, IdleInTransactionSessionTimeout, ConnectTimeout, NoReply)


def timeouts_for(ttl: timedelta) -> Timeouts:
    """The longest bounds for a lease of 60 s or more, and their share for a shorter one."""
    share = min(ttl.total_seconds(), 60) / 60
    return Timeouts._make(bound and bound * share for bound in _LONGEST)


class Lease:
    """A named lock that expires unless it is renewed. Get one from `app.lease`.

    A `with` block acquires it, renews it in the background, and releases it.
    """

    def __init__(self, pool: Pool, name: str, ttl: timedelta) -> None:
        self.name, self.ttl = name, ttl
        self._pool, self._timeouts = pool, timeouts_for(ttl)
        self._holder = uuid.uuid4()
        self._token: int | None = None
        self._proved_until = 0.0
        self._lock, self._entered = threading.Lock(), threading.Lock()
        self._renewal: Future[None] | None = None
        self._aborts: list[threading.Event] = []
        self._closing = threading.Event()
        self._heartbeat: threading.Thread | None = None

    @property
    def token(self) -> int:
        """A fencing number: each holder of this name gets a larger one than all before it."""
        if self._token is None:
            raise LeaseLost(f'lease "{self.name}" has not been acquired: use it in a `with` block')
        return self._token

    @property
    def is_proved(self) -> bool:
        """Whether the last renewal still covers this moment, by this process's clock."""
        return time.monotonic() < self._proved_until and not self._closing.is_set()

    @property
    def renew_every(self) -> float:
        """The seconds between renewals in the background: a quarter of `ttl`."""
        return self.ttl.total_seconds() / 4

    def __enter__(self) -> Self:
        # The database takes two blocks on one object for the same holder.
        if not self._entered.acquire(blocking=False):
            raise self._held()
        try:
            self.acquire()
        except BaseException:
            self._entered.release()
            raise
        self._heartbeat = threading.Thread(target=self._beat, name="durable-lease", daemon=True)
        self._heartbeat.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            self.release()
        finally:
            self._entered.release()

    def acquire(self) -> None:
        """Take the lease, without renewing it in the background. Raises LeaseHeld."""
        self._closing.clear()
        # No term is running out yet, so even a short lease can wait for its first connection.
        timeouts = self._timeouts._replace(connect=_LONGEST.connect)
        self._token, self._proved_until = self._bounded(self._take, timeouts)

    def renew(self, abort: threading.Event | None = None) -> None:
        """Prove and extend the lease, or raise a LeaseError. Call it before destructive work.

        Concurrent callers share one renewal. If `abort` is set before it commits, it rolls back.
        """
        with self._lock:
            leads = self._renewal is None
            renewal = self._renewal = self._renewal or Future()
            self._aborts += [abort] if abort else []
        if leads:
            self._lead(renewal)
        renewal.result()
        if self._closing.is_set() or (abort and abort.is_set()):
            raise self._aborted()
        if not self.is_proved:
            raise LeaseTimeout(f'lease "{self.name}" ran out while it was being renewed')

    def abort(self) -> None:
        """Stop renewing. A renewal in flight rolls back."""
        self._closing.set()

    def release(self) -> None:
        """Give the lease up. If the database cannot be reached, it expires by itself."""
        self.abort()
        if self._heartbeat:
            self._heartbeat.join()
        self._proved_until = 0
        if (token := self._token) is not None:
            with suppress(LeaseError):  # then it expires by itself
                self._bounded(lambda conn: leases.release(conn, self.name, token))

    def _lead(self, renewal: Future[None]) -> None:
        failure: Exception | None = self._aborted()  # what the others get if we are interrupted
        try:
            self._proved_until, failure = self._bounded(self._extend), None
        except Exception as error:
            failure = error
        finally:
            with self._lock:
                self._renewal, self._aborts = None, []
            if failure:
                renewal.set_exception(failure)
            else:
                renewal.set_result(None)

    def _take(self, conn: sa.Connection) -> tuple[int, float]:
        until = self._end_of_term()
        if (token := leases.acquire(conn, self.name, self._holder, self.ttl)) is None:
            raise self._held()
        return token, until

    def _extend(self, conn: sa.Connection) -> float:
        until = self._end_of_term()
        if not leases.renew(conn, self.name, self.token):
            self._proved_until = 0
            raise LeaseLost(f'lease "{self.name}" has expired, or was released or taken over')
        if any(event.is_set() for event in (self._closing, *self._aborts)):
            raise self._aborted()
        return until

    def _end_of_term(self) -> float:
        """Read before the database starts the term, so that ours never outlasts the real one."""
        return time.monotonic() + self.ttl.total_seconds()

    def _held(self) -> LeaseHeld:
        return LeaseHeld(f'lease "{self.name}" is held by another: try again later')

    def _aborted(self) -> LeaseAborted:
        return LeaseAborted(f'the renewal of lease "{self.name}" was aborted')

    def _bounded(self, work: Callable[[sa.Connection], T], timeouts: Timeouts | None = None) -> T:
        try:
            with self._pool.transaction(timeouts or self._timeouts) as conn:
                return work(conn)
        except Exception as error:
            if not is_transient(error):
                raise
            cause = getattr(error, "orig", error)
            if isinstance(cause, _TIMEOUTS):
                raise LeaseTimeout(f'lease "{self.name}": no answer in time') from error
            raise LeaseError(f'lease "{self.name}": {cause}') from error

    def _beat(self) -> None:
        pause = self.renew_every
        while not self._closing.wait(pause):
            try:
                self.renew()
                pause = self.renew_every
            except LeaseLost:
                log.warning("lease %r was lost", self.name)
                return
            except LeaseError as error:
                log.debug("lease %r was not renewed: %r", self.name, error)
                pause = min(self.renew_every / 4, 1)
