"""The connections that the cells of a worker share."""

from collections import Counter
from datetime import timedelta
from typing import NamedTuple

from durable.db.database import Database
from durable.db.pool import Pool, Timeouts
from durable.db.shared_pool import Gate, GatedPool

POOL_SIZE = 6
# A connection plans each statement again for each schema, so a few cells get a pool each.
_MOST_GROUPS = 4
_SHORTEST_STATEMENT = 10.0  # seconds that a statement is given, however short the lease
_UNLIMITED = -1


def timeouts_under(lease: timedelta) -> Timeouts:
    seconds = lease.total_seconds()
    return Timeouts(statement=max(seconds, _SHORTEST_STATEMENT), idle=max(seconds, 2))


class CellPools(NamedTuple):
    group: int
    work: Pool
    heartbeat: Pool


class SharedConnections:
    def __init__(self, database: Database, lease: timedelta) -> None:
        timeouts = timeouts_under(lease)
        self._work = [
            database.new_pool(size=POOL_SIZE, overflow=_UNLIMITED, timeouts=timeouts, hot=True)
            for _ in range(_MOST_GROUPS)
        ]
        self._heartbeats = [database.new_pool(size=1, overflow=_UNLIMITED) for _ in self._work]
        self._gates = [(Gate(POOL_SIZE), Gate(1)) for _ in self._work]

    def for_cell(self, schema: str, others: list[CellPools]) -> CellPools:
        members = Counter(each.group for each in others)
        group = min(range(_MOST_GROUPS), key=members.__getitem__)
        work, heartbeat = self._gates[group]
        return CellPools(
            group,
            GatedPool(self._work[group], schema, work),
            GatedPool(self._heartbeats[group], schema, heartbeat),
        )

    def close(self) -> None:
        for pool in (*self._work, *self._heartbeats):
            pool.close()
