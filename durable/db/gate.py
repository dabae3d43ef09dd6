"""Limiting how many threads use a pool that has no ceiling."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SLOW = 0.2  # seconds, after which a thread no longer keeps the others waiting


class Gate:
    """Lets a few threads in at a time, not counting those that are slow to leave.

    So a crowd shares a few connections, and those that hang cannot lock the rest out.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._inside: dict[int, float] = {}  # when each thread stops counting, soonest first
        self._changed = threading.Condition(threading.Lock())

    @contextmanager
    def passing(self) -> Iterator[None]:
        if (thread := threading.get_ident()) in self._inside:
            yield
            return
        with self._changed:
            while len(self._inside) >= self._size:
                oldest, until = next(iter(self._inside.items()))
                if (left := until - time.monotonic()) > 0:
                    self._changed.wait(left)
                else:
                    del self._inside[oldest]
            self._inside[thread] = time.monotonic() + _SLOW
        try:
            yield
        finally:
            with self._changed:
                self._inside.pop(thread, None)
                self._changed.notify()
