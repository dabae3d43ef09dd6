"""One of a worker's cells: joining it, and joining it again after an outage."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing

from durable.db.notifier import Listener
from durable.runtime.worker.cell_worker import TICK, CellWorker
from durable.runtime.worker.containment import is_outage, reason
from durable.runtime.worker.takeover import DeadWorker
from durable.sql.contention import pauses

log = logging.getLogger("durable")

_STEADY = 30.0  # seconds of work, after which it is tried again at once
_REMIND_EVERY = 300.0


class Cell:
    def __init__(
        self, make: Callable[[], CellWorker], prepare: Callable[[CellWorker], None]
    ) -> None:
        self.worker: CellWorker | None = None  # while it is served
        self.trouble: BaseException | None = None  # why it is not
        self.has_tried = threading.Event()
        self._make, self._prepare = make, prepare
        self._last: DeadWorker | None = None
        self._leaving = threading.Event()
        self._lock = threading.Lock()
        self._said, self._said_at = "", 0.0

    def run(self, listener: Listener, started: threading.Event) -> None:
        """Raises only for what is no outage, and so concerns the whole worker."""
        pause = pauses(TICK, 5)
        while not self._leaving.is_set():
            began = time.monotonic()
            try:
                self._serve(listener)
            except Exception as error:
                self.trouble = error
            self.has_tried.set()
            started.wait()  # a start that fails raises the trouble, which is then not logged too
            if self.trouble and not self._leaving.is_set():
                if not is_outage(self.trouble):
                    raise self.trouble
                self._report(self.trouble)
            if time.monotonic() > began + _STEADY:
                pause = pauses(TICK, 5)
            self._leaving.wait(next(pause))
        self.has_tried.set()

    def leave(self, patience: float) -> None:
        """Join no more, and give the steps that are under way this many seconds."""
        with self._lock:
            self._leaving.set()
            if worker := self.worker:
                worker.stop(patience)

    def _serve(self, listener: Listener) -> None:
        try:
            with closing(self._make()) as worker:
                self._prepare(worker)
                if self._last:  # it could not say farewell, and its lease may be long
                    worker.take_over(self._last)
                worker.register()
                with self._lock:
                    if self._leaving.is_set():
                        return
                    self.worker, self.trouble, self._said = worker, None, ""
                    worker.start(listener)
                self.has_tried.set()
                self._last = DeadWorker(worker.id, {})
                worker.work()
                self.trouble = worker.failure
        finally:
            self.worker = None

    def _report(self, error: BaseException) -> None:
        why, now = reason("serving it", error), time.monotonic()
        if why != self._said or now > self._said_at + _REMIND_EVERY:
            self._said, self._said_at = why, now
            log.error("the cell is not served, and will be tried again: %r", why)
