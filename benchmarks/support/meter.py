"""CPU time, which other load on the machine disturbs less than it does the clock."""

import time
from contextlib import suppress

import psutil

from benchmarks.support.machine import cpu_seconds
from benchmarks.support.stage import Stage


class Meter:
    """The CPU time of this process, which holds the worker, and of the database's backends."""

    def __init__(self, on: Stage) -> None:
        self._on, self._backends = on, dict[int, float]()
        self._began = self._total()

    def _total(self) -> float:
        ours = "datname = current_database() AND backend_type = 'client backend'"
        for pid in self._on.ask(f"SELECT array_agg(pid) FROM pg_stat_activity WHERE {ours}"):
            with suppress(psutil.NoSuchProcess):
                self._backends[pid] = cpu_seconds(psutil.Process(pid))
        return time.process_time() + sum(self._backends.values())

    def seconds(self) -> float:
        return self._total() - self._began
