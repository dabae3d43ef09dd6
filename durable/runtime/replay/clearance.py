"""May new work start now? The claim, the lease, the deadline, the window and a shutdown decide."""

import time
from typing import NoReturn

from durable.runtime import signals
from durable.runtime.replay.driver import Pause, reply_to
from durable.runtime.replay.run import Run
from durable.runtime.replay.writes import catch_up
from durable.services.runs.outcomes import Requeue, Suspend
from durable.services.steps.save import VerifyClaim

_FRESH = 0.001  # seconds for which the database's last answer still allows a step to start
_LEASE_POLL = 0.02
_LAST_TRY_POLL = 1.0  # seconds, well within the time that an offer of a permit lasts


async def require_claim(run: Run) -> None:
    """Interrupt the handler unless it may start work that has effects outside the database."""
    if run.is_dry:
        return
    guard, lease = run.guard, run.writer.lease
    is_fresh = time.monotonic() - guard.verified_at <= _FRESH
    # If the lease lapsed after the question was sent, another worker may have the claim by now.
    while not (is_fresh and lease.is_proved and lease.token == guard.verified_under):
        run.check()
        await require_lease(run)
        await catch_up(run)
        guard.verified_under, is_fresh = lease.token, True
        guard.note_reply(await reply_to(VerifyClaim(run.fence)))
    run.check()
    if run.claim.deadline:
        run.check_deadline()
    window = run.task.limits.window
    # A checkpoint inside a step lets that step finish.
    if window and not run.open_steps.current and not window.is_open(guard.now):
        run.release(Requeue())


def yield_to_pause(run: Run) -> None:
    """For a step that is about to be called, as the check of its claim may have told of one."""
    if run.guard.is_paused:
        run.give_way()


async def require_time(run: Run) -> None:
    """Only the window and the deadline, for work whose own write checks the claim."""
    if run.task.limits.window or run.claim.deadline:
        await require_claim(run)


async def require_lease(run: Run) -> None:
    """Hold the handler back while the worker cannot prove that it still has its lease."""
    while not run.writer.lease.is_proved:
        run.check()
        if run.writer.stopping.is_set():
            run.release(Requeue())
        await reply_to(Pause(_LEASE_POLL))


async def may_be_a_signals_doing(error: BaseException) -> bool:
    if lag := signals.lag_for(error):
        await reply_to(Pause(lag))
    return signals.have_come()


def must_yield(run: Run) -> bool:
    """A run that itself makes each worker retire must store a step in each, or never end."""
    writer = run.writer
    if run.guard.is_paused:
        return True
    return writer.stopping.is_set() and not (writer.is_retiring and not run.journal.last_stored)


def yield_to_shutdown(run: Run) -> None:
    if must_yield(run):
        run.give_way()


def await_permit(run: Run, transition: Suspend) -> NoReturn:
    """A last try cannot be woken, so it asks again and again. Its place in line is kept."""
    if run.claim.last_try:
        run.release(Requeue(_LAST_TRY_POLL))
    run.suspend(transition)
