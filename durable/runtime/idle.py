"""Telling when some tasks of an event loop have done all that they can do without waiting."""

import asyncio
from collections.abc import Callable, Container
from contextvars import Context, ContextVar

OWNER: ContextVar[object] = ContextVar("durable_owner", default=None)
"""Whose tasks these are. A task passes it on to those that it creates."""

_MOST_PASSES = 300  # of the loop, as a task may be polling
# For a loop that does not show what is ready, such as uvloop. Each `gather`, task group or
# `wait_for` takes two or three to pass a result on.
_BLIND_PASSES = 60
# What the timers of `asyncio.timeout`, `wait_for` and anyio's cancel scopes call.
_TIMEOUTS = ("Timeout._on_timeout", "_release_waiter", "CancelScope._timeout")


class IdleWatch:
    """One look at each pass of the loop serves every owner."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, call: Callable[[Callable[[], None]], None]
    ) -> None:
        self._loop, self._call = loop, call
        self._ready = getattr(loop, "_ready", None)  # asyncio has no public way to ask
        self._watched: dict[object, tuple[int, Callable[[], None]]] = {}  # with its last pass
        self._passes = 0
        self._is_scheduled = False

    def watch(self, owner: object, then: Callable[[], None], *, briefly: bool = False) -> None:
        """Call `then` once none of its tasks is ready to run or, if `briefly`, at the next pass."""
        most = 1 if briefly else _BLIND_PASSES if self._ready is None else _MOST_PASSES
        last, _ = self._watched.get(owner, (0, then))
        self._watched[owner] = max(last, self._passes + most), then
        if not self._is_scheduled:
            self._schedule()

    def is_under_a_timeout(self, owner: object) -> bool:
        """As far as the loop shows."""
        return any(
            getattr(timer._callback, "__qualname__", None) in _TIMEOUTS
            for timer in getattr(self._loop, "_scheduled", ())
            if timer._context.get(OWNER) is owner and not timer.cancelled()
        )

    def _schedule(self) -> None:
        self._is_scheduled = True
        self._loop.call_soon(self._look, context=Context())

    def _look(self) -> None:
        self._passes += 1
        watched = self._watched
        busy: Container[object] = watched
        if self._ready is not None:  # it is copied, as other threads add to it
            busy = {handle._context.get(OWNER) for handle in self._ready.copy()}
        idle = [it for it, (last, _) in watched.items() if it not in busy or last <= self._passes]
        for owner in idle:
            self._call(watched.pop(owner)[1])
        self._is_scheduled = False
        if watched:
            self._schedule()
