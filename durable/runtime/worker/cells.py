"""A worker that serves several cells, from one start to its stop. Each has its own `Lifecycle`."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from durable.db.notifier import Listener
from durable.db.schemas import Schemas
from durable.errors import WorkerFailed
from durable.runtime.application import Application
from durable.runtime.worker.background import BackgroundThreads
from durable.runtime.worker.cell import TICK, Cell
from durable.runtime.worker.connections import SharedConnections
from durable.runtime.worker.containment import is_outage, reason
from durable.runtime.worker.lifecycle import Lifecycle, Options, Shared
from durable.runtime.worker.shared_threads import SharedThreads
from durable.runtime.worker.thread_pool import Supervision

log = logging.getLogger("durable")

LIST_EVERY = 10.0  # seconds between calls of a function that gives the schemas
_STRAGGLERS = 2.0  # seconds that a start waits for the other cells, once one is served
_CLEANUP = 5.0


class Cells:
    def __init__(
        self,
        app: Application,
        schemas: Schemas,
        options: Options,
        supervision: Supervision | None,
        prepare: Callable[[Lifecycle], None],
    ) -> None:
        self.failure: WorkerFailed | None = None
        self.is_retiring = False
        self.ended = threading.Event()
        self._app, self._schemas, self._options = app, schemas, options
        self._supervision, self._prepare = supervision, prepare
        self._must_stop = False
        self._requests: SimpleQueue[None] = SimpleQueue()
        self._cells: dict[str, Cell] = {}  # replaced and never changed, as many threads read it
        self._dropped: list[Lifecycle] = []  # of cells that are no longer listed
        self._changing = threading.Lock()
        self._background = BackgroundThreads(self._fail)
        self._connections = SharedConnections(app.home, options.lease)
        self._threads = SharedThreads(self._background, options.concurrency, app.hooks.thread_ended)
        self._listener = Listener(app.home.connect)
        self._listening = threading.Lock()  # taken for good by the first cell that can

    @property
    def held(self) -> int:
        return sum(each.held for each in self._lifecycles())

    @property
    def can_claim(self) -> bool:
        """As far as it is up to this process: any cell may be away."""
        is_stuck = any(each.is_stuck for each in self._lifecycles())
        return not (self._must_stop or self.is_retiring or is_stuck)

    def start(self) -> None:
        """It raises if there are cells, and none of them can be served."""
        try:
            self._follow(self._schemas.names())
            self._await_first_tries()
        except BaseException:
            self.request_stop()
            self._supervise()
            raise
        self._background.start("supervising", self._supervise, joined=False)
        if self._schemas.may_change:
            self._background.start("listing cells", self._keep_listing, joined=False)

    def request_stop(self) -> None:
        """Safe in a signal handler."""
        self._must_stop = True
        self._requests.put(None)

    def retire(self, why: str) -> None:
        if not self.is_retiring and not self._must_stop:
            self.is_retiring = True
            log.info("the worker is making way for a fresh one, because %s", why)
            for lifecycle in self._lifecycles():
                lifecycle.make_way()
            self._requests.put(None)

    def drain(self) -> None:
        """Drains those that it can, and then raises if a cell could not be."""
        if self._schemas.may_change:
            self._follow(self._schemas.names())
        claimed, troubles = -1, {}
        # A handler may invoke in a cell that has been drained already.
        while claimed != (claimed := sum(each.claimed for each in self._lifecycles())):
            troubles = {
                cell.schema: error for cell in self._cells.values() if (error := self._drain(cell))
            }
        if troubles and not self._is_stopping:
            schema, error = next(iter(troubles.items()))
            why = reason(f'draining cell "{schema}"', error)
            raise WorkerFailed(f"{why}. Not drained: {', '.join(troubles)}") from error

    @property
    def _is_stopping(self) -> bool:
        return self._must_stop or self.is_retiring

    def _lifecycles(self) -> list[Lifecycle]:
        return [lifecycle for cell in self._cells.values() if (lifecycle := cell.served_by)]

    def _drain(self, cell: Cell) -> BaseException | None:
        while not (cell.has_tried.wait(TICK) or self._is_stopping):
            pass
        if (lifecycle := cell.served_by) is None:
            return cell.trouble or (cell.lifecycle.failure if cell.lifecycle else None)
        try:
            lifecycle.drain()
        except Exception as error:
            if not is_outage(error):
                raise
            return error
        return lifecycle.failure

    def _follow(self, schemas: list[str]) -> None:
        with self._changing:
            if self._is_stopping:
                return
            cells = {schema: cell for schema in schemas if (cell := self._cells.get(schema))}
            for schema in self._cells.keys() - cells.keys():
                log.info("cell %r is no longer listed, so it is left", schema)
                if lifecycle := self._cells[schema].leave():
                    lifecycle.request_stop()
                    self._dropped.append(lifecycle)
            self._dropped = [each for each in self._dropped if not each.ended.is_set()]
            new = [schema for schema in schemas if schema not in cells]
            for schema in new:
                pools = self._connections.for_cell(schema, [it.pools for it in cells.values()])
                cells[schema] = Cell(schema, pools, self._new_lifecycle)
            self._cells = cells
            for schema in new:
                self._background.start(f"cell {schema}", cells[schema].run, joined=False)

    def _keep_listing(self) -> None:
        while not self.ended.wait(LIST_EVERY):
            try:
                schemas = self._schemas.names()
            except Exception as error:
                log.error("%r; the same cells are served", reason("listing the schemas", error))
            else:
                self._follow(schemas)
            finally:
                for cleanup in self._app.hooks.thread_ended:
                    cleanup()

    def _await_first_tries(self) -> None:
        cells, give_up = self._cells.values(), None
        while not all(cell.has_tried.is_set() for cell in cells) and not self._must_stop:
            if give_up is None and self._lifecycles():
                give_up = time.monotonic() + _STRAGGLERS
            if give_up and time.monotonic() > give_up:
                return
            time.sleep(0.005)
        if self.failure:
            raise self.failure
        troubles = [cell.trouble for cell in cells if cell.trouble]
        if troubles and len(troubles) == len(cells):
            raise troubles[0]

    def _new_lifecycle(self, cell: Cell) -> Lifecycle:
        shared = Shared(self._threads, cell.pools.heartbeat, self._listen, self.retire)
        app = self._app.using(cell.schema)
        lifecycle = Lifecycle(app, cell.pools.work, self._options, self._supervision, shared)
        self._prepare(lifecycle)
        return lifecycle

    def _listen(self, schema: str, heard: Callable[[str], None]) -> None:
        self._listener.listen(schema, heard)
        if self._listening.acquire(blocking=False):
            self._background.start("listening", self._listener.run)

    def _fail(self, why: str, cause: BaseException) -> None:
        if isinstance(cause, WorkerFailed):  # a cell's, which has logged it
            self.failure = self.failure or cause
        else:
            log.critical("the worker is stopping, because %s", why, exc_info=cause)
            if self.failure is None:
                self.failure = WorkerFailed(f"the worker stopped, because {why}")
                self.failure.__cause__ = cause
        self.request_stop()

    def _supervise(self) -> None:
        try:
            while not self._is_stopping:
                with suppress(Empty):
                    self._requests.get(timeout=TICK)
                self._threads.offer_again()
            self._wind_down()
        except BaseException as error:  # before the end is announced, or it would pass for clean
            self._fail(f"its supervising thread died: {error!r}", error)
        finally:
            self._close()

    def _wind_down(self) -> None:
        with self._changing:
            served = [lifecycle for cell in self._cells.values() if (lifecycle := cell.leave())]
        working = served + self._dropped
        while working := [each for each in working if not each.ended.is_set()]:
            for lifecycle in working:
                if self._must_stop:
                    lifecycle.request_stop()
                else:
                    lifecycle.make_way()
            working[0].ended.wait(0.05)
        for lifecycle in served:
            if (failure := lifecycle.failure) and not is_outage(failure.__cause__):
                self.failure = self.failure or failure

    def _close(self) -> None:
        try:
            self._listener.stop()
            self._threads.close()
            self._background.join(_CLEANUP)
            self._connections.close()
            self._app.home.close()
        finally:
            self.ended.set()
