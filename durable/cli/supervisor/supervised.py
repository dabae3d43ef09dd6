"""A worker that reports to its supervisor, and retires when it should be replaced."""

import logging
import resource
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple
from uuid import UUID

from durable.cli.errors import Failure
from durable.cli.supervisor import link
from durable.cli.supervisor.parent import Parent
from durable.db.pool import is_transient
from durable.errors import LeaseError
from durable.runtime.signals import stopping_on_signals
from durable.runtime.worker.background import Outage
from durable.runtime.worker.cell_worker import CellWorker
from durable.runtime.worker.job import Job
from durable.runtime.worker.lifecycle import Lifecycle
from durable.runtime.worker.takeover import DeadWorker
from durable.runtime.worker.worker import Worker
from durable.values.durations import spell

log = logging.getLogger("durable")

_ORPHAN_MARGIN = 10.0  # beyond the lease, by when a living supervisor would have killed us


class Limits(NamedTuple):
    runs: int | None = None
    memory: int | None = None


class SupervisedWorker(Worker):
    _supervisor: Parent
    _limits: Limits
    _orders: link.Orders
    _current: Lifecycle
    _has_started = False
    _runs = 0
    _has_begun = False

    def work(self, supervisor: Parent, limits: Limits, *, drain: bool) -> None:
        self._supervisor, self._limits, self._supervision = supervisor, limits, self
        if limits.memory and (used := _peak_memory()) > limits.memory:
            raise Failure(
                f"the app takes {used / 2**20:,.0f} MB before it has run anything: "
                "raise --max-memory well above that"
            )
        self._orders = supervisor.ask_for_orders()
        done = threading.Event()
        beating = threading.Thread(
            target=self._beat, args=(done,), name="durable-beat", daemon=True
        )
        beating.start()
        try:
            with (
                stopping_on_signals(self._request_stop) as signals,
                self._owning_the_process() as tell,
            ):
                if lifecycle := self._start_once_able(
                    lambda: bool(signals) or supervisor.has_let_go()
                ):
                    self._has_started = True
                    supervisor.tell("ready")
                    if signals:
                        lifecycle.request_stop()
                    try:
                        if drain:
                            lifecycle.drain()
                    finally:
                        if drain and not lifecycle.is_retiring:
                            lifecycle.request_stop()
                        self._await_end(lifecycle, tell)
        finally:
            done.set()
            beating.join()
            self._report()

    def job_starts(self, job: Job) -> None:
        self._has_begun, task = True, job.runs[0].task
        if task.timeout:
            claims = [(str(run.claim.id), run.claim.token) for run in job.runs]
            thread = job.thread.ident, job.thread.native_id
            limit = task.timeout.total_seconds(), spell(task.timeout)
            self._supervisor.tell("run", id(job), *thread, task.name, *limit, claims, task.is_async)

    def job_ended(self, job: Job) -> None:
        if job.runs[0].task.timeout:
            self._supervisor.tell("ran", id(job))
        self._runs += len(job.runs)
        if self._limits.runs and self._runs >= self._limits.runs:
            self._current.retire("it has reached --max-runs")

    def _start_once_able(self, is_stopped: Callable[[], bool]) -> Lifecycle | None:
        outage = Outage("starting")
        while True:
            try:
                if self._orders["only_settle"] or is_stopped():
                    schemas = {death["schema"] for death in self._orders["deaths"]}
                    self._new_lifecycle().only_prepare(schemas)
                    return None
                return self.start()._lifecycle
            except Exception as error:
                if (
                    not self._orders["await_database"]
                    or self._orders["only_settle"]
                    or is_stopped()
                ):
                    raise
                time.sleep(
                    link.BEAT if isinstance(error, LeaseError) else outage.pause_after(error)
                )

    def _new_lifecycle(self) -> Lifecycle:
        self._current = super()._new_lifecycle()
        return self._current

    def _prepare(self, worker: CellWorker) -> None:
        self._supervisor.tell("worker", worker.schema, str(worker.id))
        deaths = self._orders["deaths"]
        for death in [each for each in deaths.copy() if each["schema"] == worker.schema]:
            _take_over(worker, death)
            deaths.remove(death)
            self._supervisor.tell("settled", death["worker"])

    def _beat(self, done: threading.Event) -> None:
        supervisor, wound_at = self._supervisor, 0.0
        while not done.is_set():
            if time.monotonic() > wound_at + 1:
                wound_at = time.monotonic()
                lease = self._options.lease.total_seconds()
                supervisor.exit_unless_called_again(lease + _ORPHAN_MARGIN)
            if supervisor.has_let_go():
                self._request_stop()
            # Only once a run has begun, so that every worker gets somewhere.
            if self._has_begun and self._limits.memory and _peak_memory() > self._limits.memory:
                self._current.retire("it has reached --max-memory")
            self._report()
            done.wait(link.BEAT)

    def _report(self) -> None:
        # Until it has started it is waiting for the database, as a fresh worker would.
        lifecycle = self._lifecycle if self._has_started else None
        self._supervisor.tell(
            "beat", not lifecycle or lifecycle.can_claim, bool(lifecycle and lifecycle.is_retiring)
        )


def _take_over(worker: CellWorker, death: link.Death) -> None:
    timeouts: dict[tuple[UUID, int], TimeoutError] = {}
    for timeout in death["timeouts"]:
        error = TimeoutError(timeout["message"])
        if timeout["stack"]:
            error.add_note(f"Where it was (most recent call last):\n{timeout['stack']}")
        timeouts |= {(UUID(id_), token): error for id_, token in timeout["claims"]}
    try:
        worker.take_over(DeadWorker(UUID(death["worker"]), timeouts))
    except Exception as error:
        if is_transient(error):
            raise
        log.exception("the claims of worker %s are left to its lease", death["worker"])


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
