"""One maintenance job, which fails apart from the others."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import copy_context
from datetime import datetime, timedelta
from typing import Generic, TypeVar

import sqlalchemy as sa

from durable.db.pool import Pool
from durable.runtime.worker.containment import is_refusal, is_timeout, reason, sift_through
from durable.services.workers.poll import PendingWork
from durable.sql.contention import pauses

log = logging.getLogger("durable")
Member = TypeVar("Member")

Due = Callable[[PendingWork], datetime | bool | None]
"""When a chore next has work, or else whether it has any now."""


class Chore:
    """`run` does one batch, and returns how much got further.

    After a refusal the chore runs `carefully`, which sets the batch's culprits aside. After a
    timeout it also gets a thread of its own.
    """

    def __init__(
        self,
        doing: str,
        due: Due,
        run: Callable[[], int],
        carefully: Callable[[], int] | None = None,
    ) -> None:
        self.due, self._doing, self._run, self._run_carefully = due, doing, run, carefully or run
        self._is_careful = self._is_slow = False
        self._apart: threading.Thread | None = None
        self._resume_at, self._pauses = 0.0, pauses(0.2, 5)

    def run_if_due(self, state: PendingWork) -> int:
        """Raises only in an outage."""
        is_away = self._apart is not None and self._apart.is_alive()
        if is_away or time.monotonic() < self._resume_at:
            return 0
        due = self._is_careful or self.due(state)
        if not due or (isinstance(due, datetime) and due > state.now):
            return 0
        if not self._is_slow:
            return self._attempt()
        name, args = f"durable-{self._doing}", (self._attempt,)
        self._apart = threading.Thread(target=copy_context().run, args=args, name=name, daemon=True)
        self._apart.start()
        return 0

    def _attempt(self) -> int:
        try:
            done = self._run_carefully() if self._is_careful else self._run()
        except Exception as error:
            if not is_refusal(error) and not self._is_slow:
                raise
            was_careful, self._is_careful, self._is_slow = self._is_careful, True, is_timeout(error)
            if was_careful:
                self._rest(error)
            return 0 if was_careful or self._is_slow else self._attempt()
        self._is_careful = self._is_slow = False
        self._pauses = pauses(0.2, 5)
        return done

    def _rest(self, error: Exception) -> None:
        pause = next(self._pauses)
        self._resume_at = time.monotonic() + pause
        log.error("%r; retrying in %.1f s", reason(self._doing, error), pause, exc_info=error)


class Sweep(Chore, Generic[Member]):
    """A chore that finds a batch and acts on it. A member that fails even alone is set aside."""

    def __init__(
        self,
        pool: Pool,
        doing: str,
        due: Due,
        find: Callable[[sa.Connection], Sequence[Member]],
        act: Callable[[sa.Connection, Sequence[Member]], int],
        set_aside: Callable[[Member, Exception], object],
    ) -> None:
        super().__init__(doing, due, lambda: pool.run(self._find_and_act), self._sift)
        self._pool, self._find, self._act, self._set_aside = pool, find, act, set_aside

    def _find_and_act(self, conn: sa.Connection) -> int:
        return self._act(conn, members) if (members := self._find(conn)) else 0

    def _sift(self) -> int:
        members = self._pool.run(self._find)
        culprits = list(sift_through(self._pool, members, self._act))
        for member, error in culprits:
            self._set_aside(member, error)
        return len(members) - len(culprits)


class Period:
    """For a chore that is repeated by the database's clock, which a test may also set back."""

    def __init__(self, length: timedelta) -> None:
        self.began_at: datetime | None = None
        self._length = length

    def is_over(self, state: PendingWork) -> bool:
        return self.began_at is None or abs(state.now - self.began_at) >= self._length
