"""The process-facing side of a worker: its options, starting, stopping and signals."""

import asyncio
import queue
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import (
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, Self, TypeVar

import psycopg.waiting

from durable.db.schemas import GivenSchemas, Schemas
from durable.errors import ConfigurationError, UsageError
from durable.runtime.application import Application
from durable.runtime.loop import EventLoop
from durable.runtime.replay.middleware import require_fit
from durable.runtime.replay.run import CURRENT_RUN
from durable.runtime.replay.threads import start_thread
from durable.runtime.signals import stopping_on_signals
from durable.runtime.worker.cell_worker import CellWorker, Options
from durable.runtime.worker.collector import tuned_collector
from durable.runtime.worker.job_pool import Supervision
from durable.runtime.worker.lifecycle import Lifecycle
from durable.values import names
from durable.values.durations import Duration, duration, positive_duration

T = TypeVar("T")
_Tell = Callable[[int], None]
_SHORTEST_LEASE = timedelta(milliseconds=100)


class Worker:
    """Runs an app's tasks in this process. A `with` block starts and stops it.

    With `async with`, async handlers and steps run on the caller's event loop.
    In production, prefer `durable worker`, whose supervisor can replace a stuck process.

    - `queues`: the queues to serve. By default, those of all the app's tasks.
    - `concurrency`: how many plain handlers may run at once, in all its cells together. As many
      plain steps of async handlers may run beside them.
    - `async_concurrency`: the same for async handlers, which hold no thread.
    - `lease`: how long it may be silent before other workers take over its executions.
    - `shutdown_timeout`: how long `stop` lets steps finish.
    - `poll_interval`: how often it looks for work when it is not notified of any.
    - `schemas`: the cells to serve, or a function that gives them. By default, the app's.
    """

    _supervision: Supervision | None = None
    _lender: "tuple[asyncio.Task[Any], int] | None" = None  # an idle task, and its loop's thread

    def __init__(
        self,
        app: Application,
        queues: Iterable[str] | str | None = None,
        concurrency: int = 16,
        lease: Duration = "30s",
        *,
        async_concurrency: int = 200,
        shutdown_timeout: Duration = "25s",
        poll_interval: Duration = "500ms",
        schemas: GivenSchemas = None,
    ) -> None:
        if not isinstance(app, Application):
            raise ConfigurationError(f"Worker takes a Durable app, not a {type(app).__name__}")
        served = None
        if queues is not None:
            given = [queues] if isinstance(queues, str) else queues
            if not (served := sorted({names.name(each, "a queue's name") for each in given})):
                raise ConfigurationError("queues= is empty: to serve every queue, leave it out")
        self._app = app
        self._schemas = None if schemas is None else Schemas(None, schemas)
        self._options = Options(
            served,
            names.whole_number(concurrency, "concurrency"),
            names.whole_number(async_concurrency, "async_concurrency"),
            duration(lease, "lease"),
            duration(shutdown_timeout, "shutdown_timeout"),
            positive_duration(poll_interval, "poll_interval"),
        )
        if self._options.lease < _SHORTEST_LEASE:
            raise ConfigurationError(f'lease={lease!r} is too short to renew: try "30s"')
        self._lifecycle: Lifecycle | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        self._lending = AsyncExitStack()
        await self._lending.enter_async_context(self._lent_loop())
        try:
            return await self._to_its_end(self.start)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        async with self._lending:
            await self._to_its_end(self.stop)

    async def adrain(self) -> None:
        """As `drain`, for async code. A worker that is not running yet uses the caller's loop."""
        async with nullcontext() if self._is_running else self:
            await self._on_a_thread(self.drain)

    def _on_a_thread(self, fn: Callable[[], T]) -> "asyncio.Future[T]":
        """Not one of the loop's, which steps may have filled, and where nothing would clean up."""
        return asyncio.wrap_future(start_thread("awaited", fn, self._app.hooks.thread_ended))

    async def _to_its_end(self, fn: Callable[[], T]) -> T:
        """It is waited for even if the caller is cancelled, as the worker needs the loop."""
        future = self._on_a_thread(fn)
        try:
            return await asyncio.shield(future)
        finally:
            while not future.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([future])

    @asynccontextmanager
    async def _lent_loop(self) -> AsyncIterator[None]:
        self._refuse_a_second_start()
        # If something cancels this task, it is cancelling them all, and the worker should stop.
        witness = asyncio.ensure_future(asyncio.Event().wait())
        witness.add_done_callback(lambda _: self._request_stop() if self._lender else None)
        self._lender = witness, threading.get_ident()
        try:
            yield
        finally:
            self._lender = None
            witness.cancel()

    @property
    def _is_running(self) -> bool:
        return self._lifecycle is not None and not self._lifecycle.ended.is_set()

    def _refuse_a_second_start(self) -> None:
        if self._is_running:
            raise UsageError("this worker is running already: stop it first, or make another")

    def start(self) -> Self:
        """Start working in the background. It raises if none of its cells can be used."""
        self._refuse_a_second_start()
        _refuse_a_late_patch()
        require_fit(self._app)
        if not self._app.tasks:
            raise ConfigurationError(
                "the app has no tasks: import the modules that declare them first"
            )
        self._lifecycle = self._new_lifecycle()  # first, as a handler or a signal may soon stop it
        try:
            self._lifecycle.start()
        except BaseException:
            self._lifecycle = None
            raise
        return self

    def stop(self) -> None:
        """Let steps finish within `shutdown_timeout`, and hand the rest back.

        Raises WorkerFailed if the worker had stopped for a fault of its own.
        """
        if lifecycle := self._lifecycle:
            lifecycle.request_stop()
            on_its_loop = self._lender and self._lender[1] == threading.get_ident()
            if not (CURRENT_RUN.get(None) or on_its_loop):  # or it would be waiting for itself
                self._await_end(lifecycle)

    def run(self) -> None:
        """Work until `stop()`, SIGTERM or SIGINT. A second signal exits at once."""
        with stopping_on_signals(self._request_stop) as signals, self._owning_the_process() as tell:
            lifecycle = self.start()._lifecycle
            assert lifecycle is not None
            if signals:
                lifecycle.request_stop()
            self._await_end(lifecycle, tell)

    def drain(self) -> None:
        """Work until nothing that this worker serves is due or running."""
        self._app.require_commits()
        if self._lender and self._lender[1] == threading.get_ident():
            raise UsageError("drain() would block the worker's event loop: await adrain()")
        was_running = self._is_running
        lifecycle = self._lifecycle if was_running else self.start()._lifecycle
        assert lifecycle is not None
        try:
            lifecycle.drain()
        finally:
            if not was_running or lifecycle.failure:
                self.stop()

    def _await_end(self, lifecycle: Lifecycle, tell_held: _Tell | None = None) -> None:
        # In slices: a signal that another thread receives does not end this one's wait.
        while not lifecycle.ended.wait(0.2):
            if tell_held:
                tell_held(lifecycle.held)
        if lifecycle.failure:
            raise lifecycle.failure

    def _request_stop(self) -> None:
        if self._lifecycle:
            self._lifecycle.request_stop()

    @contextmanager
    def _owning_the_process(self) -> Iterator[_Tell | None]:
        """A call that names no cell then comes from a thread that a handler has started."""
        own, served = self._app.home.schemas, self._schemas or self._app.schemas
        is_main = threading.current_thread() is threading.main_thread()
        with ExitStack() as stack:
            if is_main and served.only != own.default:
                stack.enter_context(own.unimplied())
            yield stack.enter_context(tuned_collector()) if is_main else None

    def _new_lifecycle(self) -> Lifecycle:
        app, schemas = self._app.for_worker(), self._schemas or self._app.schemas
        loop = EventLoop(self._options.concurrency, app.hooks.thread_ended)
        if self._lender:
            loop.borrow(*self._lender)
        return Lifecycle(app, schemas, self._options, self._supervision, self._prepare, loop)

    def _prepare(self, worker: CellWorker) -> None:
        """Called for each cell before it is served."""


def _refuse_a_late_patch() -> None:
    """What was imported before gevent's patch still blocks, and would block every greenlet."""
    monkey = sys.modules.get("gevent.monkey")
    blocks = getattr(psycopg.waiting.wait, "__name__", "") == "wait_c"
    is_late = blocks or SimpleQueue is not queue.SimpleQueue
    if monkey and monkey.is_module_patched("threading") and is_late:
        raise ConfigurationError(
            "gevent's patch came after durable or psycopg was imported, so a worker would hang: "
            "call monkey.patch_all() before any other import, or not at all in a worker"
        )
