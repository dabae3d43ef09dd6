"""Giving entities' turns, before each claim and as a chore. A line that fails is set aside."""

import logging
import time

from durable.db.pool import Pool
from durable.runtime.replay.run import BLOCKED_DELAY
from durable.runtime.worker.containment import is_refusal, reason, sift_through
from durable.runtime.worker.floors import FloorKeeper
from durable.services.entities.lines import Advance, advance, lines_to_advance

log = logging.getLogger("durable")


class Turns:
    def __init__(self, pool: Pool, keeper: FloorKeeper) -> None:
        self._pool, self._keeper = pool, keeper
        self._skipped_until: dict[str, float] = {}

    def give(self) -> Advance:
        now = time.monotonic()
        skipped = [name for name, until in self._skipped_until.copy().items() if until > now]
        if not (lines := lines_to_advance(self._pool, skipped, self._keeper.floors)):
            return Advance()
        try:
            return self._pool.run(lambda conn: advance(conn, lines))
        except Exception as error:
            if not is_refusal(error):
                raise
        for line, refusal in sift_through(self._pool, lines, advance):
            self._skipped_until[line.name] = time.monotonic() + BLOCKED_DELAY
            why = reason("giving the turn", refusal)
            log.error("the line of %s %r is stuck: %r", line.entity, line.entity_id, why)
        return Advance(is_contended=True)
