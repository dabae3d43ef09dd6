"""Following an execution's stream or awaiting its end, from a thread or from an event loop."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from durable.db.database import Database
from durable.db.pool import is_transient
from durable.errors import ExecutionNotFound, InvalidValue, UsageError, WaitTimeout
from durable.services.queries.streams import Page, Place
from durable.values import names
from durable.values.codec import PLAIN
from durable.values.durations import Duration, optional_duration, spell
from durable.values.names import ExecutionRef

_LAST_LOOK = 3.0  # seconds for the server to say whether it has ended, once the time is up


@dataclass(frozen=True, slots=True)
class StreamItem:
    """One value that an execution has published.

    - `cursor` is text. Pass it as `after=` to go on from here, or send it as an SSE event's id.
    - `step` is the key of the step that published it, or None for the handler's body.
    - `restarted_steps` have begun again since the last item, so discard their earlier items.
    """

    value: Any
    cursor: str
    step: str | None
    restarted_steps: tuple[str, ...]

    @property
    def restarted(self) -> bool:
        """Some step has begun again. It need not be this item's."""
        return bool(self.restarted_steps)


def refuse_to_block_a_loop(call: str, instead: str) -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise UsageError(f"{call} would block this thread's event loop: use `{instead}`")


class Reader:
    def __init__(
        self, database: Database, execution: ExecutionRef, timeout: Duration | None
    ) -> None:
        self.has_timed_out_unanswered = False
        self._database, self._id = database, names.execution_id(execution)
        database.notifier.hurry()
        self._limit = optional_duration(timeout, "timeout")
        self._began = time.monotonic()
        self._is_overdue = False  # it was still open after the timeout
        self._read = self._given = 0  # the numbers of the last entry read, and the last item given
        self._restarted: dict[str, None] = {}

    def after(self, cursor: str | None) -> "Reader":
        text = str(cursor or "").strip() or "0"
        if not (text.isascii() and text.isdigit() and len(text) < 19):
            raise InvalidValue(f"after={cursor!r} is no cursor: pass an item's .cursor, or None")
        self._read = self._given = int(text)
        return self

    def items(self) -> Iterator[StreamItem]:
        while (page := self.await_page(self._read)).entries:
            yield from self._items_of(page)

    async def aitems(self) -> AsyncIterator[StreamItem]:
        while (page := await self.next_page(self._read)).entries:
            for item in self._items_of(page):
                yield item

    async def next_page(self, after: int | None) -> Page:
        """With None, it returns when the execution has ended."""
        for future, seconds in self._requests(after):
            answer = asyncio.wrap_future(future)
            try:
                await asyncio.wait([answer], timeout=seconds)
                if answer.done():
                    return self._checked(answer)
            finally:
                answer.cancel()
                future.cancel()
        raise self._unanswered()

    def await_page(self, after: int | None) -> Page:
        if after is None:
            refuse_to_block_a_loop("waiting for a result", "await handle.aresult()")
        else:
            refuse_to_block_a_loop("app.stream()", "async for item in app.astream()")
        _ = self._database.engine  # a function that gives it may need this thread's context
        for future, seconds in self._requests(after):
            try:
                # Not `result(seconds)`, whose TimeoutError might be from the caller's own alarm.
                if wait([future], seconds).done:
                    return self._checked(future)
            finally:
                future.cancel()
        raise self._unanswered()

    def _requests(self, after: int | None) -> Iterator[tuple[Future[Page], float | None]]:
        """The ways to get the next page, in the order of trying, and how long to wait for each."""
        watcher, place = self._database.watcher, Place(self._id, after)
        if (left := self._time_left()) is None or left > 0:
            yield watcher.next_page(place), left
        if not self._is_overdue:  # the reader may have been busy while it ended
            self._is_overdue = True
            yield watcher.next_page(place, at_once=True), _LAST_LOOK

    def _items_of(self, page: Page) -> Iterator[StreamItem]:
        for number, step, text, replaces in page.entries:
            self._read = number
            if text is None:
                if step and replaces is not None and replaces <= self._given:
                    self._restarted[step] = None
                continue
            restarted, self._restarted, self._given = tuple(self._restarted), {}, number
            yield StreamItem(PLAIN.load(text, classes=True).value, str(number), step, restarted)

    def _checked(self, answer: Future[Page] | asyncio.Future[Page]) -> Page:
        if (error := answer.exception()) and is_transient(error):
            raise self._unanswered() from error
        if not (page := answer.result()).exists:
            raise ExecutionNotFound(self._id)
        if page.status:
            self._is_overdue = False
        elif not page.entries:
            raise self._timed_out()
        return page

    def _time_left(self) -> float | None:
        if self._limit is None or self._limit.total_seconds() > threading.TIMEOUT_MAX:
            return None
        return self._limit.total_seconds() - (time.monotonic() - self._began)

    def _unanswered(self) -> WaitTimeout:
        self.has_timed_out_unanswered = True
        return self._timed_out()

    def _timed_out(self) -> WaitTimeout:
        assert self._limit is not None
        return WaitTimeout(f"execution {self._id} did not end within {spell(self._limit)}")
