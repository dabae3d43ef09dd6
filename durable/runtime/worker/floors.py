"""Keeping floors under a worker's scans while the fronts of its queues are full of dead entries.

An entry can still appear below a floor, as when a caller commits late. So the keeper looks from
several depths, each for a bounded share of its time, and lowers a floor to whatever it finds.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from durable.db.pool import Pool, is_transient
from durable.runtime.worker.containment import reason
from durable.services.workers.fronts import find_fronts
from durable.sql.floors import NO_FLOORS, Floors, Segment

log = logging.getLogger("durable")

_DEPTHS = (math.inf, 10.0, 0.2)  # seconds. A look starts where the fronts were that long ago
_SHARE = 0.03  # of the time, for each depth
_WORTH = 0.003  # seconds that floors must save a scan
_TICK, _IDLE_TICK = 0.1, 3.0


class FloorKeeper:
    """Any thread may read `floors`."""

    def __init__(self, pool: Pool, queues: list[str], tasks: Collection[str]) -> None:
        self.is_lifted = False  # for good, by a drain that is about to end
        self._floors: Floors = NO_FLOORS
        self.on_lowered: Callable[[], object] = lambda: None
        self._pool, self._queues, self._tasks = pool, queues, tasks
        self._fronts: deque[tuple[float, Floors]] = deque()  # with when they were found
        self._due_at = dict.fromkeys(_DEPTHS, 0.0)
        self._from_the_front = deque([0.0], maxlen=2)  # seconds. One slow look may be chance

    @property
    def floors(self) -> Floors:
        return NO_FLOORS if self.is_lifted else self._floors

    def run(self, stopping: threading.Event) -> None:
        has_warned = False
        while not stopping.wait(_TICK if max(self._from_the_front) > _WORTH else _IDLE_TICK):
            try:
                self.look(time.monotonic())
            except Exception as error:  # without floors a worker is slow at worst, so it goes on
                self._publish(NO_FLOORS)
                self._fronts.clear()
                if not (has_warned or is_transient(error)):
                    has_warned = True
                    log.warning("%r", reason("finding the fronts of the queues", error))

    def look(self, now: float) -> None:
        """From the greatest depth that is due."""
        is_slow = min(self._from_the_front) > _WORTH
        due = (it for it in _DEPTHS if self._due_at[it] <= now)
        if (depth := next(due, None) if is_slow and self._fronts else math.inf) is None:
            return
        start = NO_FLOORS if depth == math.inf else self._lowest_since(now - depth)
        known = self._fronts[-1][1] if self._fronts and is_slow else NO_FLOORS
        fronts = find_fronts(self._pool, self._queues, self._tasks, start, known)
        if depth == math.inf:
            self._from_the_front.append(fronts.took)
        cost = min(fronts.took, *self._from_the_front)  # or one stall would hide work for minutes
        self._due_at[depth] = now + max(cost / _SHARE, min(depth, 20) / 20)
        self._fronts.append((now, fronts.places))
        while len(self._fronts) > 1 and self._fronts[1][0] < now - _DEPTHS[1]:
            self._fronts.popleft()
        saved = min(self._from_the_front) - (fronts.took if start else 0)
        if saved > _WORTH and (self.floors or start):
            self._publish(self._lowest_since(now - _DEPTHS[-1]))
        elif depth != _DEPTHS[1]:
            self._publish(NO_FLOORS)

    def _lowest_since(self, when: float) -> Floors:
        lowest: dict[Segment | str, Any] = dict(self._fronts[-1][1])
        for found_at, places in reversed(self._fronts):
            lowest |= {it: min(at, places.get(it, at)) for it, at in lowest.items()}
            if found_at <= when:
                break
        return lowest

    def _publish(self, floors: Floors) -> None:
        before, self._floors = self.floors, floors
        if any(it not in floors or floors[it] < floor for it, floor in before.items()):
            self.on_lowered()
