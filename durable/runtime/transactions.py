"""Transactional steps: the function's writes and the step's record are one commit."""

import time
from typing import Any

import sqlalchemy as sa
from psycopg.errors import SerializationFailure

from durable.db.steps import TransactionLost
from durable.runtime.run import Run
from durable.runtime.stepping import Attempt
from durable.services import settling
from durable.services.contention import apply_settings, pauses
from durable.services.fencing import Verdict
from durable.services.joining import joined
from durable.services.recording import Saved, StepWrite, save_steps
from durable.values import names

_FENCE_PATIENCE = 0.5
_RECONNECT_DELAY = 1.0


class _NotSaved(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def transactional(attempt: Attempt) -> Any:
    run = attempt.run
    while True:
        run.prove()
        try:
            with run.store.app.step_transaction() as (session, flushed):
                value, write = attempt.call(session)
                if run.misuse:  # the function caught it
                    raise run.misuse
                saved = _save_inside(run, flushed(), write)
        except _NotSaved as refusal:
            if refusal.verdict == Verdict.BUSY:
                # Its holder may be waiting for the locks that we have now let go of.
                run.heed(run.store.save(run.write({})))
            else:
                run.stop(gone=True)
        except TransactionLost as lost:
            # Only a replay can tell whether it committed.
            reason = names.storable_text(f'step "{attempt.key}" lost its transaction: {lost}')
            run.release(settling.blocked(_RECONNECT_DELAY, reason))
        except BaseException as error:
            attempt.fail(error, rolled_back=True)
        else:
            run.note_saved(write, saved)
            return value


def _save_inside(run: Run, theirs: sa.Connection, write: StepWrite) -> Saved:
    """Fence last, so that the execution's row is held only from here to the commit."""
    give_up, pause = time.monotonic() + _FENCE_PATIENCE, pauses()
    with joined(theirs, run.store.app.database.schema) as conn:
        apply_settings(conn, run.store.commit_bound)
        try:
            while (saved := save_steps(conn, [write])[0]).verdict == Verdict.BUSY:
                if time.monotonic() > give_up:
                    break
                time.sleep(next(pause))
        except sa.exc.OperationalError as error:
            if isinstance(error.orig, SerializationFailure):  # the host runs above READ COMMITTED
                raise _NotSaved(Verdict.BUSY) from None
            raise
    if saved.verdict in (Verdict.BUSY, Verdict.GONE):
        raise _NotSaved(saved.verdict)
    return saved
