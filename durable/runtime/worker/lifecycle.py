"""A worker from one start to its stop: its cells, what they share, and the fate of them all."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from queue import Empty, SimpleQueue

from durable.db.notifier import Listener
from durable.db.schemas import Schemas
from durable.errors import WorkerFailed
from durable.runtime.application import Application
from durable.runtime.loop import EventLoop
from durable.runtime.worker.background import BackgroundThreads
from durable.runtime.worker.cell import Cell
from durable.runtime.worker.cell_worker import TICK, CellWorker, Options
from durable.runtime.worker.connections import CellPools, Connections
from durable.runtime.worker.containment import is_outage, reason
from durable.runtime.worker.job_pool import JobPool, Supervision
from durable.runtime.worker.logs import CELL
from durable.runtime.worker.loop_pool import LoopPool
from durable.runtime.worker.stalls import LoopWatch
from durable.runtime.worker.thread_pool import ThreadPool
from durable.sql.fitness import check_schema

log = logging.getLogger("durable")

LIST_EVERY = 10.0  # seconds between calls of a function that gives the schemas
_STRAGGLERS = 2.0  # seconds that a start waits for the other cells, once one is served
_GRACE = 1.0  # seconds for a run that has been told of its timeout to return
_CLEANUP = 5.0


class Lifecycle:
    """`prepare` is called with each cell's worker, before that starts."""

    def __init__(
        self,
        app: Application,
        schemas: Schemas,
        options: Options,
        supervision: Supervision | None,
        prepare: Callable[[CellWorker], None],
        loop: EventLoop,
    ) -> None:
        self.failure: WorkerFailed | None = None
        self.is_retiring = False  # it is stopping so that a fresh process can take its place
        self.ended = threading.Event()
        self._app, self._schemas, self._options, self._prepare = app, schemas, options, prepare
        self._is_supervised, self._has_several = supervision is not None, schemas.only is None
        self._must_stop = False
        self._started = threading.Event()
        self._wake: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe in a signal handler
        # These two are replaced and never changed, as many threads read them.
        self._listed: dict[str, Cell] = {}
        self._cells: list[Cell] = []  # also those that are no longer listed, until they have ended
        self._changing = threading.Lock()
        self._background = background = BackgroundThreads(self._crash)
        self._connections = Connections(options.lease, for_several=self._has_several)
        self._listener = Listener(app.home.connect, partial(background.start, "listening"))
        self._loop, loop.on_crash = loop, self._crash
        self._pools: list[JobPool] = []
        self._thread_pool = ThreadPool(
            background, options.concurrency, app.hooks.thread_ended, supervision, self._pools
        )
        LoopPool(loop, options.async_concurrency, supervision, self._pools)
        self._loop_watch = LoopWatch(loop, self._pools)

    @property
    def workers(self) -> list[CellWorker]:
        return [worker for cell in self._cells if (worker := cell.worker)]

    @property
    def held(self) -> int:
        return sum(each.held for each in self.workers)

    @property
    def can_claim(self) -> bool:
        """As far as it is up to this process: the database may be away."""
        return not (self._is_stopping or any(each.is_stuck for each in self.workers))

    def start(self) -> None:
        """It raises if there are cells, and none of them can be served."""
        self._background.start("supervising", self._supervise, joined=False)
        try:
            _ = self._app.home.engine  # a function that gives it may need its caller's context
            self._follow(self._schemas.names())
            self._await_first_tries()
        except BaseException:
            self._stop()
            self._started.set()
            self.ended.wait()
            raise
        self._started.set()
        if self._schemas.may_change:
            self._background.start("listing cells", self._keep_listing, joined=False)

    def only_prepare(self, schemas: Iterable[str]) -> None:
        """In place of `start`. It prepares the cells that it can, and then raises for the rest."""
        errors = []
        try:
            for app in map(self._app.using, schemas):
                try:
                    with closing(self._new_worker(app, self._connections.for_cell(app))) as worker:
                        self._prepare(worker)
                except Exception as error:
                    if not is_outage(error):
                        raise
                    errors.append(error)
        finally:
            self._close()
        if errors:
            raise errors[0]

    def request_stop(self) -> None:
        """Safe in a signal handler."""
        self._must_stop = True
        self._wake.put(None)

    def retire(self, why: str) -> None:
        """Stop, but give steps all the time that they need, or a long one might never finish."""
        if not self._is_stopping:
            self.is_retiring = True
            log.info("the worker is making way for a fresh one, because %s", why)
            self._leave_cells()

    def drain(self) -> None:
        """Drains the cells that it can, and then raises if one could not be."""
        if self._schemas.may_change:
            self._follow(self._schemas.names())
        seen: dict[Cell, int] = {}
        troubles: dict[str, BaseException] = {}
        # A handler may invoke in a cell that has been drained already.
        while any(seen.get(cell) != self._settled_beside(cell) for cell in self._listed.values()):
            troubles.clear()
            for schema, cell in self._listed.items():
                seen[cell] = self._settled_beside(cell)
                if error := self._drain(cell):
                    troubles[schema] = error
        if troubles and not self._is_stopping:
            schema, error = next(iter(troubles.items()))
            why = reason(f'draining cell "{schema}"', error)
            raise WorkerFailed(f"{why}. Not drained: {', '.join(troubles)}") from error

    @property
    def _is_stopping(self) -> bool:
        return self._must_stop or self.is_retiring

    def _outlasts(self, error: BaseException) -> bool:
        """With other cells to serve, trouble with one cell's schema or server ends nothing."""
        return self._has_several and is_outage(error)

    def _settled_beside(self, cell: Cell) -> int:
        return sum(each.settled for each in self.workers if each is not cell.worker)

    def _drain(self, cell: Cell) -> BaseException | None:
        while not (cell.has_tried.wait(TICK) or self._is_stopping):
            pass
        if (worker := cell.worker) is None:
            return cell.trouble
        try:
            worker.drain()
        except Exception as error:
            if not self._outlasts(error):
                raise
            return error
        return worker.failure

    def _follow(self, schemas: list[str]) -> None:
        with self._changing:
            if self._is_stopping:
                return
            for schema in self._listed.keys() - schemas:
                log.info("cell %r is no longer listed, so it is left", schema)
                self._listed[schema].leave(self._options.shutdown_timeout.total_seconds())
            self._cells = [it for it in self._cells if it.worker or it in self._listed.values()]
            self._listed = {it: self._listed.get(it) or self._join(it) for it in schemas}

    def _join(self, schema: str) -> Cell:
        # An app that has no cells is served as it is, so that its logs and spans name none.
        own = self._app.home.schemas
        is_plain = self._schemas is own and own.default and not self._has_several
        app = self._app if is_plain else self._app.using(schema)
        cell = Cell(partial(self._new_worker, app, self._connections.for_cell(app)), self._prepare)
        self._cells = [*self._cells, cell]

        def serve() -> None:
            CELL.set(app.cell)
            try:
                cell.run(self._listener, self._started)
            finally:
                self._wake.put(None)

        self._background.start(f"cell {schema}", serve, joined=False)
        return cell

    def _new_worker(self, app: Application, pools: CellPools) -> CellWorker:
        with pools.work.transaction() as conn:
            check_schema(conn, app.schema)
        return CellWorker(app, pools, self._pools, self._loop, self._options, self._cell_failed)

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
        cells, give_up = self._cells, math.inf
        while time.monotonic() < give_up and (
            untried := [cell for cell in cells if not cell.has_tried.is_set()]
        ):
            untried[0].has_tried.wait(0.05)
            if self.workers or self._must_stop:
                give_up = min(give_up, time.monotonic() + _STRAGGLERS)
        troubles = [cell.trouble for cell in cells if cell.trouble]
        for trouble in troubles:
            if len(troubles) == len(cells) or not is_outage(trouble):
                raise self.failure or trouble

    def _cell_failed(self, why: str, cause: BaseException) -> None:
        if not self._outlasts(cause):
            self._fail(why, cause)

    def _crash(self, why: str, cause: BaseException) -> None:
        for worker in self.workers:
            worker.has_crashed = True
        self._fail(why, cause)

    def _fail(self, why: str, cause: BaseException | None = None) -> None:
        log.critical("the worker is stopping, because %s", why, exc_info=cause)
        if self.failure is None:
            self.failure = WorkerFailed(f"the worker stopped, because {why}")
            self.failure.__cause__ = cause
        self._stop()

    def _stop(self) -> None:
        self.request_stop()
        self._leave_cells()

    def _leave_cells(self) -> None:
        patience = self._options.shutdown_timeout.total_seconds() if self._must_stop else math.inf
        with self._changing:
            for cell in self._cells:
                cell.leave(patience)

    def _supervise(self) -> None:
        tick = 0.05 if any(task.timeout for task in self._app.tasks.values()) else TICK
        try:
            while not self._is_over():
                with suppress(Empty):
                    self._wake.get(timeout=tick)
                self._enforce_timeouts()
                self._loop_watch.look()
        except BaseException as error:  # before the end is announced, or it would pass for clean
            self._crash(f"its supervising thread died: {error!r}", error)
            while not self._is_over():
                time.sleep(tick)
        finally:
            self._close()

    def _is_over(self) -> bool:
        if not self._is_stopping:
            return False
        self._leave_cells()  # here, as a signal handler may take no lock
        return self._started.is_set() and not self.workers

    def _enforce_timeouts(self) -> None:
        for pool in self._pools:
            pool.fail_overdue()
            self._stop_if_stuck(pool)

    def _stop_if_stuck(self, pool: JobPool) -> None:
        stuck = [job for job in pool.stuck.copy() if job.is_overdue(_GRACE)]
        if not stuck or self._must_stop:
            return
        if self._is_supervised:
            self.retire(f"a run of {stuck[0].runs[0].task.name!r} goes on past its timeout")
            self.request_stop()
        elif len(stuck) >= max(pool.concurrency, 2):
            what = "tasks" if pool.is_async else "threads"
            self._fail(f"{len(stuck)} {what} are stuck in runs that have timed out")

    def _close(self) -> None:
        try:
            self._listener.stop()
            self._thread_pool.close()
            self._background.expect_end_of(self._loop.threads.close())
            self._background.join(_CLEANUP)
            self._connections.close()
            self._app.home.close()
        finally:
            self.ended.set()
