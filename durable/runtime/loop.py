"""The event loop that runs async code, and the threads that do its blocking for it."""

import asyncio
import math
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from contextvars import Context
from queue import SimpleQueue
from typing import Any

from durable.runtime.idle import IdleWatch
from durable.runtime.promise import Slots
from durable.values.lazy import cached_property

Caught = tuple[Any, BaseException | None]
"""A result or an error. If raised, StopIteration would upset a coroutine, and SystemExit a loop."""


def caught(fn: Callable[..., Any], *args: Any) -> Caught:
    try:
        return fn(*args), None
    except BaseException as error:
        return None, error


async def caught_async(awaitable: Awaitable[Any]) -> Caught:
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error


def uncaught(outcome: Caught) -> Any:
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


class _ProcessLoop:
    """It outlives workers, since a client that was made at import stays bound to its first loop."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._started: tuple[asyncio.AbstractEventLoop, int | None] | None = None

    def get(self) -> tuple[asyncio.AbstractEventLoop, int | None]:
        with self._lock:
            if self._started is None:
                loop = asyncio.new_event_loop()
                thread = threading.Thread(
                    target=self._run, args=[loop], name="durable-loop", daemon=True
                )
                thread.start()
                self._started = loop, thread.ident
            return self._started

    @staticmethod
    def _run(loop: asyncio.AbstractEventLoop) -> None:
        while True:  # one task's `sys.exit()` or `loop.stop()` must not end the others
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()


_process_loop = _ProcessLoop()
os.register_at_fork(after_in_child=_process_loop.forget)


class EventLoop:
    """One worker's use of the process's loop, which starts when it is first needed.

    `slots` bound the plain functions that async handlers have running.
    """

    thread_id: int | None = None  # the loop's, once it is in use
    asked_at = math.inf  # since when it has not answered `ask`
    _witness: "asyncio.Task[Any] | None" = None

    def __init__(self, slots: int = 16, cleanups: Iterable[Callable[[], object]] = ()) -> None:
        self.slots, self.threads = Slots(slots), SpareThreads(cleanups)
        self.body_slots = Slots(slots)  # for a host's ORM outside steps, which must not starve them
        self.on_crash: Callable[[str, BaseException], None] | None = None
        self._posted: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._is_woken = False
        self.context = Context()  # for our own callbacks, which belong to no run

    def borrow(self, witness: "asyncio.Task[Any]", thread_id: int) -> None:
        """Use the loop of this idle task instead."""
        self.aio, self.thread_id, self._witness = witness.get_loop(), thread_id, witness

    @cached_property
    def aio(self) -> asyncio.AbstractEventLoop:
        loop, self.thread_id = _process_loop.get()
        return loop

    @cached_property
    def idle(self) -> IdleWatch:
        return IdleWatch(self.aio, self.call)

    @property
    def is_current(self) -> bool:
        return self.thread_id == threading.get_ident()

    @property
    def is_closing(self) -> bool:
        """Its owner has cancelled every task, which is no fault of any run."""
        return bool(self._witness and self._witness.cancelling())

    def free_threads(self, run: object) -> None:
        """Its functions may hang, and other runs must not wait for their slots. On any thread."""
        self.slots.take_from(run)
        self.body_slots.take_from(run)

    def ask(self) -> None:
        self.asked_at = time.monotonic()
        self.post(setattr, self, "asked_at", math.inf)

    def post(self, fn: Callable[..., object], *args: Any) -> None:
        """Call `fn` on the loop. Unlike `call_soon_threadsafe`, a batch wakes it only once."""
        self._posted.append((fn, args))
        if not self._is_woken:
            self._wake()

    def call(self, fn: Callable[..., object], *args: Any) -> None:
        """Call `fn` now. The loop would only log its error, and leave a run hanging."""
        try:
            fn(*args)
        except BaseException as error:
            if self.on_crash is None:
                raise
            self.on_crash(f"its work on the event loop failed: {error!r}", error)

    def _wake(self) -> None:
        self._is_woken = True
        self.aio.call_soon_threadsafe(self._run_posted, context=self.context)

    def _run_posted(self) -> None:
        try:
            while self._posted:
                fn, args = self._posted.popleft()
                self.call(fn, *args)
        finally:
            self._is_woken = False
            if self._posted:
                self._wake()


class SpareThreads:
    """As many as are needed at once. They are daemons, so a stuck one lets the process exit."""

    def __init__(self, cleanups: Iterable[Callable[[], object]]) -> None:
        self._cleanups = cleanups
        self._idle: dict[threading.Thread, SimpleQueue[Any]] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self, work: Callable[[], Any], done: Callable[..., object]) -> None:
        """`done` is given the result and the error, on that thread."""
        with self._lock:
            inbox = self._idle.popitem()[1] if self._idle else None
        if inbox is None:
            args = [inbox := SimpleQueue[Any]()]
            threading.Thread(
                target=self._serve, args=args, name="durable-spare", daemon=True
            ).start()
        inbox.put((work, done))

    def close(self) -> list[threading.Thread]:
        """Returns those that will end at once."""
        with self._lock:
            idle, self._idle, self._is_closed = self._idle, {}, True
        for inbox in idle.values():
            inbox.put(None)
        return list(idle)

    def _serve(self, inbox: SimpleQueue[Any]) -> None:
        try:
            while self._do_next(inbox):
                pass
        finally:
            for cleanup in self._cleanups:
                cleanup()

    def _do_next(self, inbox: SimpleQueue[Any]) -> bool:
        if (errand := inbox.get()) is None:
            return False
        outcome = caught(errand[0])
        with self._lock:  # first, as `done` may well lead to more work
            if stays := not self._is_closed:
                self._idle[threading.current_thread()] = inbox
        errand[1](*outcome)
        return stays
