"""An entity's state during one run of a call."""

import threading
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from durable.errors import UsageError
from durable.services.executions.turns import NewState
from durable.values.codec import PLAIN
from durable.values.encoding.secrets import same_text
from durable.values.states import OpenState

STATE_KEY = "(state)"


def changed_in_a_step(key: str) -> UsageError:
    return UsageError(
        f'step "{key}" changed ctx.state, and a replay would skip that change: '
        "return a value from the step, and change the state in the handler"
    )


class HeldState:
    def __init__(self, state: OpenState, stored: str | None, unsaved: str | None) -> None:
        self.value = state.found.value
        self.unsaved = unsaved  # what its class has filled in, which every replay must find again
        self._open, self._stored = state, stored
        self._before: dict[str, str | None] = {}  # as each open step found it
        self._is_watched = True
        self._lock = threading.Lock()

    @contextmanager
    def kept_unchanged(self, key: str) -> Iterator[None]:
        with self._lock:
            self._before[key] = self._snapshot() if self._is_watched else None
        try:
            yield
        finally:
            with self._lock:
                before = self._before.pop(key)
                has_changed = before is not None and not same_text(self._snapshot(), before)
            if has_changed:
                raise changed_in_a_step(key)

    def unwatch(self) -> str | None:
        """An async handler may change it while other steps are open. Returns one that has."""
        with self._lock:
            watched = {key: text for key, text in self._before.items() if text is not None}
            self._before, self._is_watched = dict.fromkeys(self._before), False
            now = self._snapshot() if watched else None
        return next((key for key, text in watched.items() if not same_text(now, text)), None)

    @types.coroutine
    def unchanged_by(self, key: str, awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
        """Await a step's function. What it does while the state is unwatched is checked apart."""
        steps, reply = awaitable.__await__(), None
        resume: Callable[[Any], Any] = steps.send
        while True:
            before = None if self._is_watched else self._snapshot()
            try:
                request = resume(reply)
            except StopIteration as done:
                return done.value
            finally:
                if before is not None and not same_text(self._snapshot(), before):
                    raise changed_in_a_step(key)
            try:
                resume, reply = steps.send, (yield request)
            except BaseException as error:
                resume, reply = steps.throw, error

    def watch_again(self) -> None:
        with self._lock:
            if self._before and not self._is_watched:
                self._before = dict.fromkeys(self._before, self._snapshot())
            self._is_watched = True

    def change(self) -> NewState | None:
        """What a completion must write."""
        text = None if self.value is None else self._open.store(self.value)
        return None if same_text(text, self._stored) else NewState(text)

    def _snapshot(self) -> str:
        return PLAIN.store(self.value, "ctx.state", classes=True).text
