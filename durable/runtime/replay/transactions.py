"""Transactional steps: the function's writes and the step's record are one commit.

The rules are the same for every host, which only supplies `Hooks.step_transaction`.
"""

import inspect
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import psycopg
import sqlalchemy as sa
from psycopg.errors import DeadlockDetected, SerializationFailure

from durable.db.compiled import OnDriver
from durable.db.database import Database
from durable.db.faults import SHORTAGE, server_fault
from durable.db.liveness import Raw
from durable.db.sessions import on_engine
from durable.db.step_transaction import Guard, StepTransaction, TransactionLost, driver_errors
from durable.errors import UsageError
from durable.runtime.loop import uncaught
from durable.runtime.replay.attempt import Attempt
from durable.runtime.replay.calls import StepCall
from durable.runtime.replay.clearance import require_claim, yield_to_pause
from durable.runtime.replay.driver import reply_to
from durable.runtime.replay.run import BLOCKED_DELAY, MAX_RERUNS, Interrupt, Run
from durable.runtime.replay.writes import alone, note_saved
from durable.services.executions.fence import Verdict
from durable.services.runs.outcomes import Block, Rerun
from durable.services.steps.output import store_progress
from durable.services.steps.save import (
    Attachment,
    LockClaim,
    Saved,
    StepWrite,
    VerifyClaim,
    save_steps,
)
from durable.services.workers import rescue
from durable.sql.citus import has_lost_a_node
from durable.sql.contention import pauses
from durable.sql.transaction import joined
from durable.values.failures import describe
from durable.values.seeds import Source
from durable.values.signatures import is_async

log = logging.getLogger("durable")

# How often in a row a function is rerun at no cost. After that, each failure spends an attempt.
MAX_RERUNS_IN_CONFLICT = 30
_FENCE_PATIENCE = 0.5
_RECONNECT_DELAY = 1.0

_unreachable_at: WeakKeyDictionary[Database, float] = WeakKeyDictionary()


class OpenTransaction(NamedTuple):
    database: Database
    transaction: StepTransaction
    on_commit: list[Callable[[], None]]
    seeds: Iterator[Source]  # one for each call on an app that starts work

    def is_on(self, database: Database) -> bool:
        return database is self.database or database.engine.url == self.database.engine.url


OPEN_TRANSACTION: ContextVar[OpenTransaction | None] = ContextVar("durable_open_step", default=None)
"""The transactional step whose function is running. Calls on an app join it."""


def next_seed() -> Source | None:
    """For what a transactional step starts. Anywhere else, a repeated call starts other work."""
    return next(step.seeds) if (step := OPEN_TRANSACTION.get()) else None


class _NotSaved(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class TransactionalAttempt(Attempt):
    """It needs no start mark, as its effects and its record are one commit."""

    keeps_its_slot = True

    @staticmethod
    def needs_a_thread(call: StepCall) -> bool:
        return True

    def call_with(self, transaction: StepTransaction) -> Any:
        if not is_async(self._call.fn):
            if inspect.iscoroutine(result := self.call(transaction.session)):
                result.close()
                raise self._wrong_kind()
            return result
        from durable.db.async_sessions import lent_session  # SQLAlchemy's asyncio is optional

        async def with_a_session(conn: sa.Connection) -> Any:
            async with lent_session(conn) as session:
                return await self.call(session)

        return self.wait_for(with_a_session(transaction.connection()))

    def _wrong_kind(self) -> UsageError:
        fix = (
            "pass the `async def` function itself, followed by its arguments"
            if self.run.sequencer
            else "make it a plain function, or make the handler `async def` too"
        )
        return UsageError(
            f'the function of ctx.transaction("{self.key}") is async, and would be given a '
            f"Session that blocks: {fix}"
        )

    async def perform(self) -> Any:
        run = self.run
        if not run.sequencer and is_async(self._call.fn):
            raise self._wrong_kind()
        while True:
            await require_claim(run)
            yield_to_pause(run)
            try:
                return uncaught(await self.on_a_thread(_Try(self).perform))
            except _NotSaved as refusal:
                if refusal.verdict == Verdict.BUSY:
                    # Its holder may be waiting for the locks that we have now let go of.
                    run.guard.note_reply(await reply_to(LockClaim(run.fence)))
                else:
                    run.guard.stop(gone=True)


class _Try:
    """One transaction of a step. It holds a thread throughout, as the host's connection needs."""

    def __init__(self, attempt: TransactionalAttempt) -> None:
        self._attempt, self._run, self._key = attempt, attempt.run, attempt.key
        claim = attempt.run.claim
        self._locks = [rescue.transaction_lock(claim.id, claim.token)]
        if attempt.timeout:
            self._locks.append(rescue.step_lock(claim.id, claim.token, attempt.key))
        self._guard = Guard(attempt.key, *self._locks)
        self._has_called = False
        self._is_saving = False  # the function is done, and the statement under way is ours

    def perform(self) -> Any:
        try:
            return self._perform()
        finally:
            self._leave_rounds()

    def _enter_rounds(self, write: StepWrite) -> StepWrite:
        """The round under way may be waiting for someone who waits for our locks."""
        run = self._run
        if run.rounds and not run.rounds.try_to_enter(self, _FENCE_PATIENCE):
            raise _NotSaved(Verdict.BUSY)
        return run.stamp([write])[0]

    def _leave_rounds(self) -> None:
        if self._run.rounds:
            self._run.rounds.leave(self)

    def _perform(self) -> Any:
        run, app, saved = self._run, self._run.app, None
        on_commit: list[Callable[[], None]] = []
        source = (run.claim.seed, run.claim.generation, self._attempt.step.redos, self._key)
        seeds = ((*source, nth) for nth in count())
        try:
            with _ended_with_the_claim(run, self._locks[0]), self._begin() as transaction:
                step = OpenTransaction(app.database, transaction, on_commit, seeds)
                value, write = self._call(step)
                write = self._enter_rounds(write)
                self._guard.lift(run.writer.commit_timeouts)
                self._is_saving = True
                saved = _save_inside(run, transaction.connection(), self._guard.raw, write)
                self._is_saving = False
        except _NotSaved:
            raise
        except BaseException as error:
            self._attempt.close()
            if saved is None or not self._has_committed():
                self._leave_rounds()
                self._fail(error)
            if not self._guard.is_lost:
                log.exception("a commit hook failed after step %r had committed", self._key)
        finally:
            self._attempt.close()
        assert saved is not None
        for callback in on_commit:
            callback()
        note_saved(run, write.step, saved)
        return value

    def _begin(self) -> AbstractContextManager[StepTransaction]:
        app = self._run.app
        host = app.hooks.step_transaction
        return host(self._guard) if host else on_engine(app.database.engine, self._guard)

    def _call(self, step: OpenTransaction) -> tuple[Any, StepWrite]:
        self._has_called, token = True, OPEN_TRANSACTION.set(step)
        self._attempt.step.is_transaction = True
        try:
            self._attempt.open()  # until after the commit, as the host's hooks belong to the step
            try:
                with self._timed(), self._attempt.guarding_state():
                    result = self._attempt.call_with(step.transaction)
            finally:
                self._run.drive(self._attempt.end_output())
            value, write = self._attempt.encode(result)
            if self._run.misuse:  # the function caught it
                raise self._run.misuse.error
            step.transaction.flush()
            if self._run.outbox and (progress := self._run.outbox.held_back.get(self._key)):
                attached = Attachment(store_progress, [progress.row(self._run.claim.id)])
                write = write._replace(attached=[attached])
            return value, write
        finally:
            self._attempt.step.is_transaction = False
            OPEN_TRANSACTION.reset(token)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """At its timeout the transaction is ended, which frees its locks and fails its SQL."""
        if (limit := self._attempt.timeout) is None:
            yield
            return

        def expire() -> None:
            self._attempt.abandon()
            _end_transactions(self._run, self._locks[1])

        timer = threading.Timer(limit.total_seconds(), expire)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            if self._attempt.step.is_abandoned:
                self._run.drive(self._attempt.give_back_permit())
        if self._attempt.step.is_abandoned:
            raise self._attempt.timed_out()

    def _has_committed(self) -> bool:
        """A look can see a commit that the standby lacks. Committing a lock waits until it has."""
        run, past_this_step = self._run, self._run.fence._replace(after=self._key)
        checks = (VerifyClaim(past_this_step), LockClaim(past_this_step))
        return all(run.writer.commit(each).verdict != Verdict.GONE for each in checks)

    def _fail(self, error: BaseException) -> NoReturn:
        run, causes = self._run, list(driver_errors(error))
        is_lost = self._guard.is_lost or any(map(has_lost_a_node, causes))
        if run.cuts_steps_short:
            pass
        elif self._attempt.step.is_abandoned:
            cause, error = error, self._attempt.timed_out()
            error.__cause__ = cause
        elif self._guard.has_stopped(error):
            with suppress(UsageError):  # the run has heard of it
                self._guard.refuse()
        elif is_lost or isinstance(error, TransactionLost):
            why = " ".join(str(causes[0] if causes and is_lost else error).split())
            if not self._has_called:
                SHORTAGE.note(error)
                self._await_database(TransactionLost(f"it could not begin: {why}"))
            lost = TransactionLost(f"it lost its connection: {why}")
            if run.journal.reruns >= MAX_RERUNS:
                lost = TransactionLost(
                    f"it lost its connection {run.journal.reruns + 1} times in a row ({why}). "
                    "If it outlasts idle_in_transaction_session_timeout, move slow work to a "
                    "ctx.step"
                )
            lost.__cause__, error = error, lost
            self._rerun(error, MAX_RERUNS)
        elif any(isinstance(each, SerializationFailure | DeadlockDetected) for each in causes):
            longest = min(0.002 * 2**run.journal.reruns, 0.1)
            time.sleep(random.uniform(0, longest))  # so that rivals part
            self._rerun(error, MAX_RERUNS_IN_CONFLICT)
        elif self._is_saving and causes:
            self._await_our_record(causes[0])
        run.drive(self._attempt.fail(error, rolled_back=True))

    def _rerun(self, error: BaseException, most: int) -> None:
        # From the top: only a replay knows of a commit under way, or remakes a session's settings.
        if self._run.journal.reruns < most:
            self._run.release(Rerun(0, describe(error), self._key))

    def _await_our_record(self, error: psycopg.Error) -> NoReturn:
        """The function did its part, so it spends no attempt however long this goes on."""
        if server_fault(error):
            self._run.release(Rerun(_RECONNECT_DELAY, describe(error), self._key, is_counted=False))
        why = f'saving step "{self._key}" failed: {describe(error).error.splitlines()[0]}'
        self._run.release(Block(BLOCKED_DELAY, why))

    def _await_database(self, error: TransactionLost) -> NoReturn:
        """The function has not run, so this is not counted, however long it goes on."""
        database, now = self._run.app.database, time.monotonic()
        # The first sign of trouble is mostly a stale connection, and a new one will do.
        is_first = _unreachable_at.get(database, float("-inf")) < now - 5 * _RECONNECT_DELAY
        _unreachable_at[database] = now
        delay = 0 if is_first else _RECONNECT_DELAY
        self._run.release(Rerun(delay, describe(error), self._key, is_counted=False))


def _end_transactions(run: Run, lock: int) -> None:
    with suppress(Interrupt):  # the database is away
        run.drive(alone(run, lambda conn: rescue.end_holders(conn, [lock])))


@contextmanager
def _ended_with_the_claim(run: Run, lock: int) -> Iterator[None]:
    """A run that has timed out keeps its thread, but must not keep its row locks."""

    once = threading.Lock()

    def on_stop() -> None:
        if run.guard.gone and once.acquire(blocking=False):
            threading.Thread(
                target=_end_transactions, args=[run, lock], name="durable-rollback", daemon=True
            ).start()

    run.guard.on_stop.append(on_stop)
    try:
        yield
    finally:
        run.guard.on_stop.remove(on_stop)


def _save_inside(run: Run, theirs: sa.Connection, raw: Raw, write: StepWrite) -> Saved:
    """Fence last, so that the execution's row is held only from here to the commit."""
    give_up, pause = time.monotonic() + _FENCE_PATIENCE, pauses()
    schema = run.app.database.schema
    with joined(theirs, schema):
        while (saved := save_steps(OnDriver(raw, schema), [write])[0]).verdict == Verdict.BUSY:
            if time.monotonic() > give_up:
                break
            time.sleep(next(pause))
    if saved.verdict in (Verdict.BUSY, Verdict.GONE):
        raise _NotSaved(saved.verdict)
    return saved
