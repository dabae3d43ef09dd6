"""Running async handlers on the event loop."""

from collections.abc import Sequence
from contextvars import Context
from functools import partial

from durable.runtime.loop import EventLoop, uncaught
from durable.runtime.replay.driver import LoopDriver
from durable.runtime.worker.job import Job
from durable.runtime.worker.job_pool import JobPool, Supervision, outcomes_of
from durable.runtime.worker.logs import CELL
from durable.runtime.worker.workload import Workload
from durable.services.runs.outcomes import Outcome


class LoopPool(JobPool):
    is_async = True

    def __init__(
        self,
        loop: EventLoop,
        concurrency: int,
        supervision: Supervision | None,
        others: list[JobPool],
    ) -> None:
        super().__init__(concurrency, supervision, others)
        self._loop, self._is_roused = loop, False

    def _rouse(self, count: int) -> None:
        if count and not self._is_roused:
            self._is_roused = True
            self._loop.post(self._fill)

    def _stand_in_for(self, job: Job) -> None:
        self._loop.free_threads(job.lead)
        self._rouse(1)

    def _fill(self) -> None:
        self._is_roused = False
        room = self.concurrency - sum(len(each.running) for each in self.present)
        while room > 0 and (taken := self._next()):
            if self._begin(*taken):
                room, runs, done = room - 1, taken[1].runs, partial(self._ended, *taken)
                LoopDriver(runs[0].writer, outcomes_of(runs), Context(), done).resume()

    def _ended(
        self, workload: Workload, job: Job, outcomes: Sequence[Outcome], error: BaseException | None
    ) -> None:
        def end() -> None:
            CELL.set(workload.cell)
            self._end(workload, job, uncaught((outcomes, error)))
            self._rouse(any(each.waiting for each in self._admitted))

        def end_on_a_thread(_: None = None) -> None:
            self._loop.threads.start(partial(self._loop.call, end), lambda *_: slots.give_back(job))

        slots = workload.writer.lone_slots
        if error is not None or not workload.may_wait_to_end(outcomes):
            end()
        elif slot := slots.take(job):
            slot.then(end_on_a_thread)
        else:
            end_on_a_thread()
