"""One thread that polls for all the readers of streams in a process, on one connection."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from weakref import WeakSet

from durable.db.pool import Pool, Timeouts, is_transient
from durable.services.queries.streams import Page, Place, read_news

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.015, 0.1
_LONGEST_REST = 1.0  # a round that took longer was waiting for the server
_AT_ONCE = 250  # readers in one statement, which bounds its reply
_TIMEOUTS = Timeouts(statement=10, connect=10)
_NO_NEWS = Page([], exists=True, has_ended=False)


class Watcher:
    def __init__(self, pool: Callable[[Timeouts], Pool]) -> None:
        self._pool = pool
        self._waiting: dict[Future[Page], Place] = {}
        self._impatient: WeakSet[Future[Page]] = WeakSet()
        self._changed = threading.Condition()
        self._is_polling = self._has_newcomers = False

    def next_page(self, place: Place, *, at_once: bool = False) -> Future[Page]:
        """Resolved once there is news, or `at_once`. A reader that gives up must cancel it."""
        future: Future[Page] = Future()
        with self._changed:
            if at_once:
                self._impatient.add(future)
            self._waiting[future], self._has_newcomers = place, True
            if not self._is_polling:
                self._is_polling = True
                threading.Thread(target=self._poll, name="durable-watcher", daemon=True).start()
            self._changed.notify()
        return future

    def _poll(self) -> None:
        pause = 0.0
        while waiting := self._still_waiting(pause):
            began, had_news = time.monotonic(), False
            for start in range(0, len(waiting), _AT_ONCE):
                had_news |= self._ask(waiting[start : start + _AT_ONCE])
            # Or busy readers would keep a core to themselves.
            time.sleep(min(time.monotonic() - began, _LONGEST_REST))
            pause = _SHORTEST_PAUSE if had_news else min(pause * 1.2 + 0.002, _LONGEST_PAUSE)

    def _still_waiting(self, pause: float) -> list[tuple[Future[Page], Place]]:
        with self._changed:
            self._changed.wait_for(lambda: self._has_newcomers, pause)
            self._waiting = {it: place for it, place in self._waiting.items() if not it.done()}
            self._has_newcomers, self._is_polling = False, bool(self._waiting)
            return list(self._waiting.items())

    def _ask(self, waiting: list[tuple[Future[Page], Place]]) -> bool:
        try:
            with self._pool(_TIMEOUTS).transaction(_TIMEOUTS) as conn:
                pages = read_news(conn, [place for _, place in waiting])
        except Exception as error:
            for future, _ in () if is_transient(error) else waiting:
                with suppress(InvalidStateError):
                    future.set_exception(error)
            return False
        for n, (future, _) in enumerate(waiting):
            if n in pages or future in self._impatient:
                with suppress(InvalidStateError):  # it was cancelled meanwhile
                    future.set_result(pages.get(n, _NO_NEWS))
        return bool(pages)
