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

    def wait(self, seconds: float) -> bool:
        if not self._replies and self._gate.acquire(timeout=seconds):
            self._gate.release()
        return self.is_kept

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


class Slots:
    """A semaphore that a thread or an event loop can wait for. First come, first served."""

    __slots__ = ("_count", "_holders", "_line", "_lock")

    def __init__(self, count: int) -> None:
        self._count, self._lock = count, threading.Lock()
        self._holders: dict[object, object] = {}  # each with its party
        self._line: dict[object, tuple[Promise[None], object]] = {}

    def take(self, owner: object, party: object = None) -> Promise[None] | None:
        """None if it has one at once. `party` is whom it works for, such as a run."""
        with self._lock:
            if len(self._holders) < self._count:
                self._holders[owner] = party
                return None
            self._line[owner] = (promise := Promise[None]()), party
            return promise

    def give_back(self, owner: object) -> None:
        """Its slot, or its place in line, if it has either."""
        with self._lock:
            self._holders.pop(owner, None)
            self._line.pop(owner, None)
            if not self._line or len(self._holders) == self._count:
                return
            following = next(iter(self._line))
            promise, self._holders[following] = self._line.pop(following)
        promise.keep(None)

    def take_from(self, party: object) -> None:
        """Free the slots that it holds, though their owners go on."""
        with self._lock:
            owners = [owner for owner, its in self._holders.items() if its is party]
        for owner in owners:
            self.give_back(owner)
