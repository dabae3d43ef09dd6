"""One thread that polls, in one statement, for all in a process who await a result or a stream.

It does not listen instead, since PostgreSQL wakes every listener for every notification.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from psycopg.errors import QueryCanceled

from durable.db.pool import Pool, Timeouts, is_transient
from durable.services.queries.streams import Page, Place, read_news
from durable.sql.ids import made_at

WATCHING = Timeouts(statement=10, lock=0.25)
_CHECKING = Timeouts(statement=10, connect=10)

# Between two looks for one reader, it pauses for this share of the time that the reader has waited.
_SHARE = 0.1
_FOR_A_RESULT, _FOR_A_STREAM, _LONGEST_PAUSE = 0.0003, 0.015, 0.1  # seconds, which bound that pause
_EARLY = 0.8  # the first look waits for this share of the time that results have lately taken
_REST_FOR_EACH = 0.00003  # seconds after a round for each reader, so that many share the next
_LONGEST_REST = 1.0  # a round that took longer was waiting for the server
_IDLE_EXIT = 0.2
_AT_ONCE = 250  # readers in one statement
_NO_NEWS = Page([], exists=True)


class _Reader:
    __slots__ = ("due_at", "future", "is_impatient", "may_join_at", "place", "since")

    def __init__(self, place: Place, is_impatient: bool) -> None:
        self.place, self.is_impatient, self.future = place, is_impatient, Future[Page]()
        self.since = self.due_at = self.may_join_at = time.monotonic()

    def postpone(self, now: float) -> None:
        shortest = _FOR_A_RESULT if self.place.after is None else _FOR_A_STREAM
        pause = min(max(_SHARE * (now - self.since), shortest), _LONGEST_PAUSE)
        self.may_join_at, self.due_at = now + pause / 2, now + pause


class Watcher:
    def __init__(self, pool: Pool, check_schema: Callable[[Timeouts], object]) -> None:
        self._pool, self._check_schema = pool, check_schema
        self._waiting: list[_Reader] = []
        self._changed = threading.Condition(threading.Lock())
        self._is_polling = False
        self._quickest = 0.0  # seconds from an invoke to its result, lately

    def next_page(self, place: Place, *, at_once: bool = False) -> Future[Page]:
        """Resolved once there is news, or `at_once`. A reader that gives up must cancel it."""
        reader = _Reader(place, at_once)
        if not at_once and 0 <= (age := time.time() - made_at(place.execution_id)) < self._quickest:
            # A look this early would only take time from the work.
            reader.due_at = reader.may_join_at = reader.since + _EARLY * self._quickest - age
        with self._changed:
            if not self._is_polling:
                threading.Thread(target=self._poll, name="durable-watcher", daemon=True).start()
                self._is_polling = True
            self._waiting.append(reader)
            self._changed.notify()
        return reader.future

    def _poll(self) -> None:
        while due := self._next_round():
            began = time.monotonic()
            for start in range(0, len(due), _AT_ONCE):
                self._ask(due[start : start + _AT_ONCE])
            now = time.monotonic()
            for reader in due:
                reader.postpone(now)
            # Or busy readers would keep a core to themselves.
            shared = min(_REST_FOR_EACH * len(self._waiting), _FOR_A_STREAM)
            del due, reader  # which hold their pages
            time.sleep(min(max(now - began, shared), _LONGEST_REST))

    def _next_round(self) -> list[_Reader]:
        """Those that are due, and those that nearly are. With none, the thread must end."""
        with self._changed:
            while True:
                self._waiting = waiting = [it for it in self._waiting if not it.future.done()]
                now = time.monotonic()
                if not waiting:
                    if not self._changed.wait_for(lambda: self._waiting, _IDLE_EXIT):
                        self._is_polling = False
                        return []
                elif (left := min(it.due_at for it in waiting) - now) > 0:
                    self._changed.wait(left)
                else:
                    return [it for it in waiting if it.may_join_at <= now]

    def _ask(self, readers: list[_Reader]) -> None:
        try:
            self._check_schema(_CHECKING)
            pages = read_news(self._pool, [each.place for each in readers])
        except BaseException as error:  # even a connect hook's exit, or they would wait for ever
            is_too_slow = isinstance(getattr(error, "orig", None), QueryCanceled)
            if is_too_slow and (half := len(readers) // 2):  # their results may be large
                self._ask(readers[:half])
                return self._ask(readers[half:])
            if is_transient(error):  # ask again, unless the time to wait for a result is up
                readers = [it for it in readers if it.is_impatient and it.place.after is None]
            for reader in readers:
                with suppress(InvalidStateError):
                    reader.future.set_exception(error)
            return
        for n, reader in enumerate(readers):
            if n in pages and (age := time.time() - made_at(reader.place.execution_id)) > 0:
                self._quickest = min(age, self._quickest / _EARLY + _FOR_A_RESULT, _FOR_A_STREAM)
            if n in pages or reader.is_impatient:
                with suppress(InvalidStateError):  # it was cancelled meanwhile
                    reader.future.set_result(pages.get(n, _NO_NEWS))
