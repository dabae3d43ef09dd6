"""The one door through which a run writes. A worker's `Writer` stands behind it."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import sqlalchemy as sa

from durable.db.lease import Lease
from durable.runtime.application import Application
from durable.runtime.loop import EventLoop
from durable.runtime.promise import Promise, Slots
from durable.runtime.replay.outbox import Outbox
from durable.services.permits.grant import Ask, GiveBack
from durable.services.steps.save import LockClaim, StepWrite, StepWrites, VerifyClaim
from durable.services.steps.wait import Wait

T = TypeVar("T")

BULKY = 16 * 1024  # characters of values, past which a sender waits rather than runs ahead

StepOrCheck = StepWrite | VerifyClaim | LockClaim
Batched = StepOrCheck | StepWrites | Wait | Ask | GiveBack | Outbox
"""These commit together with other runs' writes of their kind."""


class Alone(NamedTuple, Generic[T]):
    """It has a transaction to itself, which is tried again while `action` raises Busy.

    The reply is a list of what `action` returned, a Block if the server refuses it, or None if it
    is no longer wanted. An action that writes must check the claim itself.
    """

    action: Callable[[sa.Connection], T]
    is_wanted: Callable[[], bool]  # asked before each further try


class RunWriter(Protocol):
    """What a run needs of its worker."""

    app: Application
    lease: Lease
    loop: EventLoop
    lone_slots: Slots  # for the threads that wait on the database for async runs
    stopping: threading.Event
    is_retiring: bool  # it is stopping only to be replaced, and so is in no hurry
    commit_timeouts: Mapping[str, str]

    def commit(self, write: Batched | Alone[Any]) -> Any:
        """Block until it has committed or been refused, and return the reply."""

    def submit(self, write: Batched) -> Promise[Any]:
        """The same without waiting."""
