"""One maintenance job, which fails apart from the others."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from datetime import datetime, timedelta
from typing import TypeVar

import sqlalchemy as sa

from durable.db.pool import Pool, Timeouts
from durable.runtime.worker.containment import is_refusal, is_timeout, reason, sift
from durable.services.workers.poll import PendingWork
from durable.sql.contention import pauses

log = logging.getLogger("durable")
T = TypeVar("T")


class Chore(ABC):
    """After a refusal it runs carefully, and after a timeout on a thread of its own as well."""

    doing: str

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._is_careful = self._is_slow = False
        self._apart: threading.Thread | None = None
        self._resume_at, self._pauses = 0.0, _pauses()

    @abstractmethod
    def is_due(self, state: PendingWork) -> bool: ...

    @abstractmethod
    def run(self, state: PendingWork) -> int:
        """Do one batch, and return how much got further."""

    def run_carefully(self, state: PendingWork) -> int:
        """Do the batch that failed, and set its culprits aside."""
        return self.run(state)

    def next_due(self, state: PendingWork) -> datetime | None:
        return None

    def run_if_due(self, state: PendingWork) -> int:
        """Raises only in an outage."""
        is_away = self._apart is not None and self._apart.is_alive()
        if is_away or time.monotonic() < self._resume_at:
            return 0
        if not self._is_careful and not self.is_due(state):
            return 0
        if not self._is_slow:
            return self._attempt(state)
        name, args = f"durable-{self.doing}", (self._attempt, state)
        self._apart = threading.Thread(target=copy_context().run, args=args, name=name, daemon=True)
        self._apart.start()
        return 0

    def _attempt(self, state: PendingWork) -> int:
        try:
            done = self.run_carefully(state) if self._is_careful else self.run(state)
        except Exception as error:
            if not is_refusal(error) and not self._is_slow:
                raise
            was_careful, self._is_careful, self._is_slow = self._is_careful, True, is_timeout(error)
            if was_careful:
                self._rest(error)
            return 0 if was_careful or self._is_slow else self._attempt(state)
        self._is_careful = self._is_slow = False
        self._pauses = _pauses()
        return done

    def _rest(self, error: Exception) -> None:
        pause = next(self._pauses)
        self._resume_at = time.monotonic() + pause
        log.error("%r; retrying in %.1f s", reason(self.doing, error), pause, exc_info=error)

    def _commit(self, work: Callable[[sa.Connection], T]) -> T:
        with self._pool.transaction() as conn:
            return work(conn)

    def _sift(
        self, members: Sequence[T], work: Callable[[sa.Connection, list[T]], object]
    ) -> Iterator[tuple[T, Exception]]:
        def attempt(part: list[T], timeouts: Timeouts | None) -> None:
            with self._pool.transaction(timeouts) as conn:
                work(conn, part)

        return sift(self._pool, members, attempt)


def _pauses() -> Iterator[float]:
    return pauses(0.2, 5)


def has_elapsed(period: timedelta, since: datetime | None, state: PendingWork) -> bool:
    return since is None or abs(state.now - since) >= period  # a test may set the clock back
