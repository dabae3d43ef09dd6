"""A reply that is yet to come. A Future would do, at five times the cost."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Promise(Generic[T]):
    __slots__ = ("_callbacks", "_gate", "_replies")

    def __init__(self) -> None:
        self._replies: list[T] = []  # none, or one
        self._callbacks: list[Callable[[T], object]] = []
        self._gate = threading.Lock()
        self._gate.acquire()

    @property
    def is_kept(self) -> bool:
        return bool(self._replies)

    def keep(self, reply: T) -> None:
        """Call it once."""
        self._replies.append(reply)
        self._gate.release()
        self._call_back()

    def result(self) -> T:
        if not self._replies:
            with self._gate:
                pass
        return self._replies[0]

    def then(self, callback: Callable[[T], object]) -> None:
        """It is called once, on this thread or on the keeper's, so it must not wait."""
        self._callbacks.append(callback)
        if self._replies:
            self._call_back()

    def _call_back(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop()
            except IndexError:  # the other thread has it
                return
            callback(self._replies[0])
