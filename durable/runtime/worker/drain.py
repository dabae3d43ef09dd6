"""Finding the moment when nothing that a worker serves is due, and no worker is running it."""

import math
import time
from collections.abc import Callable

from durable.db.pool import Pool
from durable.runtime.worker.background import Outage
from durable.runtime.worker.dispatcher import Dispatcher
from durable.runtime.worker.floors import FloorKeeper
from durable.runtime.worker.maintenance.loop import Maintenance
from durable.runtime.worker.writer import Writer
from durable.services.workers.poll import activity
from durable.tasks import Declared

_PAUSE = 0.02
# Due work that no worker can take for this long is held by someone's open transaction.
_PATIENCE = 2.0


class Drain:
    def __init__(
        self,
        pool: Pool,
        writer: Writer,
        dispatchers: list[Dispatcher],
        maintenance: Maintenance,
        keeper: FloorKeeper,
        queues: list[str],
        tasks: Declared,
    ) -> None:
        self._pool, self._dispatchers, self._maintenance = pool, dispatchers, maintenance
        self._writer, self._keeper = writer, keeper
        self._queues, self._tasks, self._stopping = queues, tasks, writer.stopping
        self._stuck_since = math.inf  # when we first saw work due, with nothing done since
        self._claimed = 0  # as of our last look

    def wait(self) -> bool:
        """False if the worker was stopped first."""
        outage = Outage("draining")
        while self._wait_until(lambda: not self._writer.owed):
            try:
                if self._is_drained():
                    return True
            except Exception as error:
                self._stopping.wait(outage.pause_after(error))
        return False

    def _is_drained(self) -> bool:
        # Other workers go on meanwhile, so look both before and after asking the limits.
        writer, dispatchers, claimed = self._writer, self._dispatchers, self._writer.claimed
        self._maintenance.figures.hasten()  # its next look may be later than our patience lasts
        if self._maintenance.do_round():
            self._stuck_since = math.inf
        elif self._is_quiet():
            if not self._keeper.is_lifted:  # what is still due may only lie below a floor
                self._keeper.is_lifted, self._stuck_since = True, math.inf
            for each in dispatchers:
                each.hint(thorough=True)
            asked_at = time.monotonic()
            for each in dispatchers:
                each.hint()  # one may have answered already
            self._wait_until(lambda: all(each.asked_at > asked_at for each in dispatchers))
            if all(each.empty_at > asked_at for each in dispatchers) and self._is_quiet():
                return writer.claimed == claimed and not writer.owed
        for each in dispatchers:
            each.hint()
        self._stopping.wait(_PAUSE / 4)
        return False

    def _is_quiet(self) -> bool:
        with self._pool.statement() as conn:
            is_running, is_due = activity(conn, self._queues, self._tasks)
        now, claimed, self._claimed = time.monotonic(), self._claimed, self._writer.claimed
        is_stuck = is_due and not (is_running or self._writer.owed) and claimed == self._claimed
        self._stuck_since = min(self._stuck_since, now) if is_stuck else math.inf
        return not is_running and (not is_due or now > self._stuck_since + _PATIENCE)

    def _wait_until(self, holds: Callable[[], bool]) -> bool:
        pause = 0.001
        while not holds() and not self._stopping.wait(pause := min(pause * 1.2, _PAUSE)):
            pass
        return not self._stopping.is_set()
