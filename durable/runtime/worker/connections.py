"""A worker's own connections, which its cells share."""

from collections import deque
from datetime import timedelta
from typing import NamedTuple

from durable.db.pool import Pool, Timeouts
from durable.runtime.application import Application
from durable.runtime.worker.writer import LONE_WRITERS

_POOL_SIZE = 6
_OVERFLOW = LONE_WRITERS + 6  # room for every thread of a cell that is likely to use it at once
# A connection plans each statement again for each schema, so a few cells get a pool each.
_MOST_POOLS = 4
_SHORTEST_STATEMENT = 10.0  # seconds that a statement is given, however short the lease


def worker_pool(app: Application, lease: timedelta, overflow: int | None = _OVERFLOW) -> Pool:
    seconds = lease.total_seconds()
    timeouts = Timeouts(statement=max(seconds, _SHORTEST_STATEMENT), idle=max(seconds, 2))
    return app.database.new_pool(size=_POOL_SIZE, overflow=overflow, timeouts=timeouts, hot=True)


class CellPools(NamedTuple):
    work: Pool
    heartbeat: Pool  # apart, so that nothing else that the worker does can starve it


class Connections:
    """Among several cells the pools have no ceiling, or one that hangs might fill them."""

    def __init__(self, lease: timedelta, *, for_several: bool) -> None:
        self._lease = lease
        self._overflows = (None, None) if for_several else (_OVERFLOW, 0)
        self._pools: deque[CellPools] = deque()

    def for_cell(self, app: Application) -> CellPools:
        if len(self._pools) < _MOST_POOLS:
            work = worker_pool(app, self._lease, self._overflows[0])
            heartbeat = app.database.new_pool(size=1, overflow=self._overflows[1])
            self._pools.append(CellPools(work, heartbeat))
        else:
            self._pools.rotate(-1)
        return CellPools(*(pool.using(app.schema) for pool in self._pools[-1]))

    def close(self) -> None:
        for work, heartbeat in self._pools:
            work.close()
            heartbeat.close()
