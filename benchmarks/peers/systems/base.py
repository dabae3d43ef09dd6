"""What a workload asks of a system."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import sqlalchemy as sa

STEP_COUNT = 5
CREATE_LEDGER = "CREATE TABLE ledger (id serial PRIMARY KEY, number integer NOT NULL)"
ADD_TO_LEDGER = sa.text("INSERT INTO ledger (number) VALUES (:number)")

Options = Mapping[str, Any]
OnStart = Callable[[int], None]


class System(ABC):
    """An instance is a client, which creates the schema in the empty database that it is given.

    A task takes a number and passes it to `on_start` before anything else. Then `noop` returns,
    `steps` runs STEP_COUNT recorded steps, and `child` starts another task and awaits its result.
    `reply` starts a task that emits an event, and waits for that event. `transactions` runs
    STEP_COUNT steps that each commit ADD_TO_LEDGER together with their record.
    """

    distribution: ClassVar[str]
    # Operations in a run of each throughput workload that it supports: a few seconds' worth.
    sizes: ClassVar[Mapping[str, int]]
    # The fastest options found for `serve`, by workload.
    tuning: ClassVar[Mapping[str, Options]]

    @abstractmethod
    def __init__(self, url: str) -> None: ...

    @abstractmethod
    def submit(self, task: str, number: int) -> None:
        """Submit one task and commit."""

    @abstractmethod
    def submit_many(self, task: str, numbers: range) -> None:
        """Submit them all in one commit, in the fastest way that the public API has."""

    def submit_in_session(self, task: str, number: int) -> None:
        """Submit one task in a caller's SQLAlchemy Session, and commit that."""
        raise TypeError(f"{self.distribution} is not measured in a caller's Session")

    @abstractmethod
    def count_finished(self, task: str) -> str:
        """SQL that counts the stored successes of this task."""

    @abstractmethod
    def close(self) -> None: ...

    @staticmethod
    @abstractmethod
    def serve(url: str, options: Options, on_start: OnStart) -> None:
        """Be the worker, until killed. No options means the system's own defaults."""


def only(options: Options, *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in names}
