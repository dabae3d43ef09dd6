"""Everything that a worker's handlers write, on the worker's own connections."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar
from uuid import UUID

import sqlalchemy as sa

from durable.db.lease import Lease
from durable.db.pool import Pool, Timeouts, is_transient, timeout_setting
from durable.models import Status, StepKind
from durable.runtime.application import Application
from durable.runtime.promise import Promise
from durable.runtime.replay.outbox import Outbox
from durable.runtime.replay.run import Run
from durable.runtime.worker.background import BackgroundThreads, Outage
from durable.runtime.worker.containment import (
    block_claim,
    blocked_for,
    is_refusal,
    is_timeout,
    probe,
    reason,
)
from durable.runtime.worker.group_commit import GroupCommit
from durable.runtime.worker.lookahead import Lookahead
from durable.services.executions.fence import Verdict
from durable.services.executions.finish import POLL, Ending
from durable.services.permits.grant import Ask, Decision, GiveBack, decide
from durable.services.runs.outcomes import (
    Block,
    Continue,
    Outcome,
    Park,
    Release,
    Requeue,
    Stop,
    Suspend,
    as_stop,
)
from durable.services.runs.settle import settle, settle_standalone
from durable.services.steps.output import store_output
from durable.services.steps.save import Saved, StepWrite, Write
from durable.services.steps.wait import Answer, Wait, evaluate_waits
from durable.sql.contention import Busy, pauses

T = TypeVar("T")

LONE_WRITERS = 4
_BULKY = 16 * 1024  # characters of an outcome, past which its sender may have to wait
_GONE = Saved(Verdict.GONE, None)


class Writer:
    def __init__(
        self, app: Application, pool: Pool, lease: Lease, background: BackgroundThreads
    ) -> None:
        self.app, self.lease = app, lease
        self.stopping = threading.Event()
        self.is_retiring = False
        self.lookahead = Lookahead(lease)
        self.settled = 0
        self.unsettled: set[tuple[UUID, int | None]] = set()  # claims, by id and token
        self.on_progress: Callable[[bool], None] = lambda may_have_made_work: None
        # A worker that freezes between its fence and its commit must not block the takeover.
        idle = max(lease.ttl.total_seconds(), 2)
        self.commit_timeouts: Mapping[str, str] = {
            "idle_in_transaction_session_timeout": timeout_setting(idle)
        }
        self._pool = pool
        self._last_stood_alone = False
        self._counting = threading.Lock()
        self._lone_writers = threading.Semaphore(LONE_WRITERS)
        self._steps = GroupCommit(
            "saving steps", background, pool, self._save, self._block_step, _GONE
        )
        self._openings = GroupCommit(
            "opening waits", background, pool, self._save, self._block_step, _GONE
        )
        self._waits: GroupCommit[Wait, Answer] = GroupCommit(
            "deciding waits",
            background,
            pool,
            self._evaluate,
            self._block_wait,
            Verdict.GONE,
            _is_linked,
        )
        self._outcomes = GroupCommit(
            "settling",
            background,
            pool,
            self._settle,
            self._block_outcome,
            Verdict.GONE,
            _may_cascade,
        )
        self._outputs = GroupCommit(
            "saving output", background, pool, self._save_output, self._block_output, Verdict.GONE
        )
        self._permits: GroupCommit[Ask | GiveBack, Decision | Verdict] = GroupCommit(
            "granting permits", background, pool, self._grant, self._block_permit, Verdict.GONE
        )

    @property
    def is_congested(self) -> bool:
        """So much waits to be settled that no more work should start."""
        return self._outcomes.is_congested

    def save(self, write: Write) -> Saved:
        return self.lookahead.hear(self._steps.ask(write, _weight(write)))

    def save_behind(self, write: StepWrite) -> Promise[Saved]:
        saved = self._steps.promise(write, weight := _weight(write))
        if weight > _BULKY:
            saved.result()  # or thousands of them might pile up
        return saved

    def evaluate(self, wait: Wait) -> Answer:
        return self._waits.ask(wait)

    def ask_permit(self, ask: Ask) -> Decision | Verdict:
        return self._permits.ask(ask)

    def give_back_permit(self, ask: Ask) -> None:
        self._permits.ask(GiveBack(ask))

    def send_output(self, outbox: Outbox) -> None:
        self._outputs.send(outbox, outbox.weight)

    def save_output(self, outbox: Outbox) -> Verdict:
        return self._outputs.ask(outbox, outbox.weight)

    def settle(self, outcome: Outcome, after: Promise[Saved] | None = None) -> None:
        """`settled` counts it when it has committed. Only a large value may have to wait here."""
        if (weight := _weight_of_outcome(outcome)) > _BULKY:
            if after:
                after.result()
            self._outcomes.send_bulky(outcome, weight)
        elif after and not after.is_kept:
            after.then(lambda _: self.settle(outcome))
        elif isinstance(outcome, Release) and isinstance(park := outcome.transition, Park):
            self._openings.promise(park.opening, _BULKY).then(partial(self._park, outcome))
        else:
            self._outcomes.send(outcome, weight or _BULKY)  # it may hold a traceback

    def _park(self, release: Release, opened: Saved) -> None:
        self._outcomes.send(
            release if opened.is_stored else release._replace(transition=Requeue()), _BULKY
        )

    def settle_in_larger_batches(self, while_: Callable[[], object]) -> None:
        self._outcomes.can_wait = while_

    def alone(self, run: Run, attempt: Callable[[sa.Connection], T], *, insists: bool = False) -> T:
        """Run `attempt` in a transaction of its own, again and again while it raises Busy.

        It gives up when the run is interrupted or, if it `insists`, only when the claim is lost.
        """
        pause, outage = pauses(longest=0.2), Outage("writing for a handler")
        has_timed_out = False
        while True:
            try:
                with self._lone_writers, self._pool.transaction() as conn:
                    result = attempt(conn)
            except Busy:
                time.sleep(next(pause))
            except sa.exc.DBAPIError as error:
                may_be_ours = is_refusal(error) and self._is_answering()
                if may_be_ours and (has_timed_out or not is_timeout(error)):
                    run.release(Block(blocked_for(error), reason("a write for it", error)))
                has_timed_out = may_be_ours
                time.sleep(outage.pause_after(error) if is_transient(error) else next(pause))
            except Exception as error:
                time.sleep(outage.pause_after(error))
            else:
                self.on_progress(True)
                return result
            if run.gone or not insists:
                run.check()

    def await_lease(self, run: Run) -> None:
        """Hold the handler back while the lease is unproved."""
        while not self.lease.is_proved:
            run.check()
            if self.stopping.wait(0.02):
                run.release(Requeue())

    def close(self) -> None:
        waits = (self._openings, self._waits)
        for batcher in (self._steps, *waits, self._outcomes, self._outputs, self._permits):
            batcher.close()

    def _is_answering(self) -> bool:
        try:
            probe(self._pool)
        except Exception as error:
            return not is_transient(error)
        return True

    def _save(
        self, writes: list[Write], patient: bool, timeouts: Timeouts | None
    ) -> list[Saved | None]:
        if timeouts or any(isinstance(write, StepWrite) and write.attached for write in writes):
            with self._pool.transaction(timeouts) as conn:
                replies = self.lookahead.save_steps(conn, writes)
            self.on_progress(True)
        else:
            replies = self.lookahead.save_steps(self._pool, writes)
        return [None if saved.verdict is Verdict.BUSY else saved for saved in replies]

    def _evaluate(
        self, waits: list[Wait], patient: bool, timeouts: Timeouts | None
    ) -> list[Answer | None]:
        with self._pool.transaction(timeouts) as conn:
            answers = evaluate_waits(conn, waits, POLL * patient)
        return [None if answer is Verdict.BUSY else answer for answer in answers]

    def _save_output(
        self, outboxes: list[Outbox], patient: bool, timeouts: Timeouts | None
    ) -> list[Verdict | None]:
        taken = {outbox: outbox.take() for outbox in set(outboxes)}
        with self._pool.transaction(timeouts) as conn:
            verdicts = dict(zip(taken, store_output(conn, list(taken.values())), strict=True))
        for outbox, verdict in verdicts.items():
            if verdict is not Verdict.BUSY:
                outbox.discard(taken[outbox])
        return [None if verdicts[each] is Verdict.BUSY else verdicts[each] for each in outboxes]

    def _grant(
        self, requests: list[Ask | GiveBack], patient: bool, timeouts: Timeouts | None
    ) -> list[Decision | Verdict | None]:
        with self._pool.transaction(timeouts) as conn:
            answers, has_woken = decide(conn, requests)
        if has_woken or Decision.WAIT in answers:  # a chore must learn when to look again
            self.on_progress(True)
        return [None if answer is Verdict.BUSY else answer for answer in answers]

    def _settle(
        self, outcomes: list[Outcome], patient: bool, timeouts: Timeouts | None
    ) -> list[Verdict | None]:
        verdicts, may_have_made_work = [Verdict.OK] * len(outcomes), False
        left: Sequence[int] = range(len(outcomes))
        if self._last_stood_alone and not timeouts:  # so these may well need no transaction either
            left = settle_standalone(self._pool, outcomes)
        if left or not outcomes:  # an empty batch is a probe
            with self._pool.transaction(timeouts) as conn:
                rest = settle(conn, [outcomes[n] for n in left], POLL * patient)
            may_have_made_work, self._last_stood_alone = rest.may_have_made_work, rest.stood_alone
            for n, verdict in zip(left, rest.verdicts, strict=True):
                verdicts[n] = verdict
        done = [each for each, it in zip(outcomes, verdicts, strict=True) if it is not Verdict.BUSY]
        self._count(done, may_have_made_work)
        return [None if verdict is Verdict.BUSY else verdict for verdict in verdicts]

    def _count(self, settled: list[Outcome], may_have_made_work: bool) -> None:
        self.unsettled.difference_update([(each.id, each.token) for each in settled])
        with self._counting:
            self.settled += len(settled)
        self.on_progress(may_have_made_work)

    # Blocking takes the claim away, so the handler unwinds as it does after a takeover.

    def _block_step(self, write: Write, error: Exception) -> Saved | None:
        what, had_effect = "checking its claim", False
        if isinstance(write, StepWrite):
            what, had_effect = (
                f'saving step "{write.step["key"]}"',
                write.step["kind"] == StepKind.STEP,
            )
        is_blocked = block_claim(self._pool, write.fence[:2], what, error, had_effect=had_effect)
        return _GONE if is_blocked else None

    def _block_wait(self, wait: Wait, error: Exception) -> Answer | None:
        what = f'deciding wait "{wait.key}"'
        return Verdict.GONE if block_claim(self._pool, wait.fence[:2], what, error) else None

    def _block_output(self, outbox: Outbox, error: Exception) -> Verdict | None:
        claim, what = outbox.take().fence[:2], "saving its stream or its progress"
        return (
            Verdict.GONE if block_claim(self._pool, claim, what, error, had_effect=True) else None
        )

    def _block_permit(self, request: Ask | GiveBack, error: Exception) -> Verdict | None:
        if isinstance(request, GiveBack):
            return Verdict.OK  # it lapses with its claim
        what = f'taking a permit of limit "{request.limit.name}"'
        return Verdict.GONE if block_claim(self._pool, request.fence[:2], what, error) else None

    def _block_outcome(self, outcome: Outcome, error: Exception) -> Verdict | None:
        assert outcome.token is not None
        claim, what = (outcome.id, outcome.token), "saving how its run ended"
        had_effect = isinstance(outcome, Ending) or bool(as_stop(outcome.transition).failure)
        if not block_claim(self._pool, claim, what, error, had_effect=had_effect):
            return None
        self._count([outcome], True)
        return Verdict.GONE


def _weight(write: Write) -> int:
    if not isinstance(write, StepWrite):
        return 0
    weight = len(write.step.get("result", ""))
    for attachment in write.attached:
        for row in attachment.rows:
            weight += len(row.get("payload") or "")
    return weight


def _weight_of_outcome(outcome: Outcome) -> int:
    if isinstance(outcome, Ending):
        return len(outcome.result) if outcome.result else 0
    if isinstance(outcome.transition, Suspend) and outcome.transition.write:
        return _weight(outcome.transition.write)
    if isinstance(outcome.transition, Continue):
        return len(outcome.transition.payload or "")
    return 0


def _is_linked(wait: Wait) -> bool:
    return bool(wait.linked_child or wait.mapped)


def _may_cascade(outcome: Outcome) -> bool:
    if isinstance(outcome, Ending):
        return outcome.status != Status.COMPLETED
    return isinstance(outcome.transition, Stop)
