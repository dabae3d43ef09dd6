"""A worker's own threads, and how they treat errors."""

import logging
import threading
import time
from collections.abc import Callable, Iterable

from durable.db.pool import is_transient
from durable.runtime.worker.logs import CELL
from durable.sql.contention import pauses

log = logging.getLogger("durable")


class BackgroundThreads:
    """If one of these threads dies, the worker must not go on looking healthy."""

    def __init__(
        self, on_death: Callable[[str, BaseException], None], cell: str | None = None
    ) -> None:
        self._on_death, self._cell = on_death, cell
        self._threads: list[threading.Thread] = []

    def start(
        self, name: str, work: Callable[[], object], *, joined: bool = True
    ) -> threading.Thread:
        def guarded() -> None:
            CELL.set(self._cell)
            try:
                work()
            except BaseException as error:
                self._on_death(f"its {name} thread died: {error!r}", error)

        thread = threading.Thread(target=guarded, name=f"durable-{name}", daemon=True)
        thread.start()
        if joined:
            self._threads.append(thread)
        return thread

    def expect_end_of(self, threads: Iterable[threading.Thread]) -> None:
        self._threads += threads

    def join(self, timeout: float) -> None:
        give_up = time.monotonic() + timeout
        for thread in self._threads:
            thread.join(max(give_up - time.monotonic(), 0))


class Outage:
    """Backs off while the database is away, and says so once."""

    def __init__(self, doing: str) -> None:
        self._doing = doing
        self._reported = False

    def pause_after(self, error: Exception) -> float:
        """Seconds to wait before the next try. An error that waiting cannot cure is raised."""
        if not is_transient(error):
            raise error
        if not self._reported:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            log.warning("the database failed while %s; retrying: %r", self._doing, cause)
            self._reported = True
            self._pauses = pauses(0.02, 1.0)
        return next(self._pauses)

    def over(self) -> None:
        self._reported = False
