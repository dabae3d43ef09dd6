"""The door for everything that a worker's runs write, on the worker's own connections.

A write's type picks its queue. Each queue commits whatever has gathered, and sets aside a write
that the server refuses, so that the rest go on.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

import sqlalchemy as sa

from durable.db.lease import Lease
from durable.db.pool import Pool, is_transient, timeout_setting
from durable.runtime.application import Application
from durable.runtime.loop import EventLoop
from durable.runtime.promise import Promise, Slots
from durable.runtime.replay.door import BULKY, Alone, Batched
from durable.runtime.replay.outbox import Outbox
from durable.runtime.worker.background import BackgroundThreads, Outage
from durable.runtime.worker.containment import blocked_for, is_refusal, is_timeout, probe, reason
from durable.runtime.worker.group_commit import GroupCommit
from durable.runtime.worker.job import Job
from durable.runtime.worker.lookahead import Lookahead
from durable.runtime.worker.write_kinds import Outcomes, Outputs, Permits, Steps, Waits
from durable.services.permits.grant import Ask, GiveBack
from durable.services.runs.outcomes import Block, Outcome, Park, Release, Requeue
from durable.services.steps.save import LockClaim, Saved, StepWrite, StepWrites, VerifyClaim
from durable.services.steps.wait import Wait
from durable.sql.contention import Busy, pauses

T = TypeVar("T")

LONE_WRITERS = 4


class Writer:
    def __init__(
        self,
        app: Application,
        pool: Pool,
        lease: Lease,
        background: BackgroundThreads,
        loop: EventLoop,
    ) -> None:
        self.app, self.lease, self.loop = app, lease, loop
        self.stopping = threading.Event()
        self.is_retiring = False
        self.lines: list[deque[Job]] = []  # of jobs that wait for a place, one for each pool
        self.lookahead = Lookahead(lease, self.lines)
        self.claimed = self.settled = 0
        self.unsettled: set[tuple[UUID, int | None]] = set()  # claims, by id and token
        self.on_progress: Callable[[bool], None] = lambda may_have_made_work: None
        # A worker that freezes between its fence and its commit must not block the takeover.
        idle = max(lease.ttl.total_seconds(), 2)
        self.commit_timeouts: Mapping[str, str] = {
            "idle_in_transaction_session_timeout": timeout_setting(idle)
        }
        self._pool = pool
        self._counting = threading.Lock()
        self.lone_slots = Slots(4 * LONE_WRITERS)  # some may be pausing for a busy row
        self._lone_writers = threading.Semaphore(LONE_WRITERS)

        def made_work() -> None:
            self.on_progress(True)

        queue: Callable[..., GroupCommit[Any, Any]] = partial(GroupCommit, background, pool)
        steps = queue("saving steps", Steps(pool, made_work, self.lookahead))
        permits = queue("granting permits", Permits(pool, made_work))
        self._queues: dict[type, GroupCommit[Any, Any]] = {
            **dict.fromkeys((StepWrite, StepWrites, VerifyClaim, LockClaim), steps),
            **dict.fromkeys((Ask, GiveBack), permits),
            Wait: queue("deciding waits", Waits(pool, made_work)),
            Outbox: queue("saving output", Outputs(pool, made_work)),
        }
        # No thread waits for these, so they must not hold up the steps for which one does.
        self._openings = queue("opening waits", steps.kind)
        self._outcomes = queue("settling", Outcomes(pool, self._count))
        # With work waiting for a place, nothing gains by hearing of an outcome sooner.
        self._outcomes.can_wait = partial(any, self.lines)

    @property
    def is_congested(self) -> bool:
        """So much waits to be settled that no more work should start."""
        return self._outcomes.is_congested

    @property
    def owed(self) -> int:
        """How many claims are yet to be settled."""
        return self.claimed - self.settled

    def count_claims(self, count: int) -> None:
        with self._counting:
            self.claimed += count

    def is_bulky(self, outcome: Outcome) -> bool:
        return self._outcomes.kind.weight(outcome) > BULKY

    def commit(self, write: Batched | Alone[Any]) -> Any:
        if isinstance(write, Alone):
            return self._commit_alone(write)
        reply = self._queues[type(write)].ask(write)
        return self.lookahead.hear(reply) if type(reply) is Saved else reply

    def submit(self, write: Batched) -> Promise[Any]:
        return self._queues[type(write)].promise(write)

    def settle(self, outcome: Outcome, after: Promise[Saved] | None = None) -> None:
        """`settled` counts it when it has committed. Only a large value may have to wait here."""
        if (weight := self._outcomes.kind.weight(outcome)) > BULKY:
            if after:
                after.result()
            self._outcomes.send_bulky(outcome, weight)
        elif after and not after.is_kept:
            after.then(lambda _: self.settle(outcome))
        elif isinstance(outcome, Release) and isinstance(park := outcome.transition, Park):
            self._openings.promise(park.opening).then(partial(self._park, outcome))
        else:
            self._outcomes.send(outcome, weight or BULKY)  # it may hold a traceback

    def _park(self, release: Release, opened: Saved) -> None:
        parked = release if opened.is_stored else release._replace(transition=Requeue())
        self._outcomes.send(parked, BULKY)

    def close(self) -> None:
        for queue in dict.fromkeys((*self._queues.values(), self._openings, self._outcomes)):
            queue.close()

    def _commit_alone(self, write: Alone[T]) -> list[T] | Block | None:
        pause, outage = pauses(longest=0.2), Outage("writing for a handler")
        has_timed_out = False  # once may be bad luck
        while True:
            try:
                with self._lone_writers, self._pool.transaction() as conn:
                    result = write.action(conn)
            except Busy:
                time.sleep(next(pause))
            except sa.exc.DBAPIError as error:
                may_be_its = is_refusal(error) and self._is_answering()
                if may_be_its and (has_timed_out or not is_timeout(error)):
                    return Block(blocked_for(error), reason("a write for it", error))
                has_timed_out = may_be_its
                time.sleep(outage.pause_after(error) if is_transient(error) else next(pause))
            except Exception as error:
                time.sleep(outage.pause_after(error))
            else:
                self.on_progress(True)
                return [result]
            if not write.is_wanted():
                return None

    def _is_answering(self) -> bool:
        """Or else the database refuses everyone, and the write is not to blame."""
        try:
            probe(self._pool)
        except Exception as error:
            return not is_transient(error)
        return True

    def _count(self, settled: list[Outcome], may_have_made_work: bool) -> None:
        self.unsettled.difference_update([(each.id, each.token) for each in settled])
        with self._counting:
            self.settled += len(settled)
        self.on_progress(may_have_made_work)
