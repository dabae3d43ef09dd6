"""One cell of a worker that has several: joining it, watching it, and joining it again."""

import logging
import threading
import time
from collections.abc import Callable

from durable.runtime.worker.connections import CellPools
from durable.runtime.worker.containment import is_outage, reason
from durable.runtime.worker.lifecycle import Lifecycle
from durable.runtime.worker.logs import CELL
from durable.runtime.worker.takeover import DeadWorker
from durable.sql.contention import pauses
from durable.sql.fitness import check_schema

log = logging.getLogger("durable")

TICK = 0.25
_STEADY = 30.0  # seconds of work, after which it is tried again at once
_REMIND_EVERY = 300.0


class Cell:
    def __init__(self, schema: str, pools: CellPools, make: Callable[["Cell"], Lifecycle]) -> None:
        self.schema, self.pools = schema, pools
        self.lifecycle: Lifecycle | None = None  # the latest that has started
        self.trouble: BaseException | None = None  # why it is not served
        self.has_tried = threading.Event()
        self._make = make
        self._leaving = threading.Event()
        self._lock = threading.Lock()
        self._said, self._said_at = "", 0.0

    @property
    def served_by(self) -> Lifecycle | None:
        lifecycle = self.lifecycle
        return None if lifecycle is None or lifecycle.ended.is_set() else lifecycle

    def run(self) -> None:
        """Raises only for what is no outage, and so concerns the whole worker."""
        CELL.set(self.schema)
        pause = pauses(TICK, 5)
        while not self._leaving.is_set():
            began = time.monotonic()
            try:
                self._serve()
            except Exception as error:
                self.trouble = error
                if not is_outage(error):
                    raise
                self._report(error)
            self.has_tried.set()
            if time.monotonic() > began + _STEADY:
                pause = pauses(TICK, 5)
            self._leaving.wait(next(pause))

    def leave(self) -> Lifecycle | None:
        """It joins no more. What it returns is for the caller to stop."""
        with self._lock:
            self._leaving.set()
            return self.served_by

    def _serve(self) -> None:
        with self.pools.work.transaction() as conn:
            check_schema(conn, self.schema)
        lifecycle = self._make(self)
        try:
            if last := self.lifecycle:  # it could not say farewell, and its lease may be long
                lifecycle.take_over(DeadWorker(last.claimant.worker_id, {}))
        except BaseException:
            lifecycle.close()
            raise
        lifecycle.register()
        with self._lock:
            if not (is_late := self._leaving.is_set()):
                lifecycle.start_threads()
                self.lifecycle, self.trouble, self._said = lifecycle, None, ""
        if is_late:
            return lifecycle.close()
        self.has_tried.set()
        while not lifecycle.ended.wait(TICK):
            lifecycle.check_presence()
        if failure := lifecycle.failure:
            cause = failure.__cause__
            raise cause if cause and is_outage(cause) else failure
        self._leaving.set()

    def _report(self, error: Exception) -> None:
        why, now = reason("serving it", error), time.monotonic()
        if not self._leaving.is_set() and (
            why != self._said or now > self._said_at + _REMIND_EVERY
        ):
            self._said, self._said_at = why, now
            log.error("the cell is not served, and will be tried again: %r", why)
