"""Calling a handler, and turning whatever it does into an outcome."""

import logging
from contextlib import suppress
from datetime import timedelta
from functools import partial
from types import CoroutineType
from typing import Any

from durable.errors import CODE_FAULTS, ON_MISUSE, InvalidValue, PermanentError, UsageError
from durable.models import BlockedBy
from durable.runtime.hooks import RunEnded, RunOutcome
from durable.runtime.replay import output
from durable.runtime.replay.clearance import may_be_a_signals_doing, require_claim
from durable.runtime.replay.context import AsyncContext, AsyncEntityContext, Context, EntityContext
from durable.runtime.replay.journal import StoredFailure
from durable.runtime.replay.keyed import fetch, revise, store_input, store_last_app_calls
from durable.runtime.replay.middleware import call_wrapped
from durable.runtime.replay.payloads import is_compensation, read_payload
from durable.runtime.replay.reports import report, report_backoff
from durable.runtime.replay.run import BLOCKED_DELAY, CURRENT_RUN, Interrupt, Misuse, Run
from durable.runtime.replay.state import STATE_KEY, HeldState
from durable.services.executions.finish import Ending
from durable.services.runs.outcomes import (
    Backoff,
    Block,
    Continue,
    Outcome,
    Park,
    Release,
    Requeue,
    Rerun,
    Stop,
    Suspend,
    Transition,
)
from durable.values.failures import Failure, describe, dump_cause, is_permanent, members_of
from durable.values.names import storable_text
from durable.values.redaction import redact_record

log = logging.getLogger("durable")
log.addFilter(redact_record)
log.getChild("task").addFilter(redact_record)  # `ctx.logger`

# Trying again would call the step's function again, so it mostly waits for a worker to start.
_MISUSED_STEP_DELAY = 86_400.0
_CONTEXTS = ((Context, EntityContext), (AsyncContext, AsyncEntityContext))


async def execute(run: Run) -> Outcome:
    """Drive it in a fresh `contextvars.Context`, so that nothing leaks from run to run."""
    try:
        result = await call_handler(run)
    except BaseException as error:
        outcome = await failed(run, run.journal.as_raised(error))
    else:
        outcome = await completed(run, result) if run.outbox else _completed(run, result)
    if run.app_calls and (name := _name_of(outcome)) != "completed":  # a failure may be retried
        with suppress(Interrupt):
            await store_last_app_calls(run, is_blocked=name == "blocked")
    return outcome


async def call_handler(run: Run) -> Any:
    enter(run)
    if run.claim.deadline:
        await require_claim(run)  # for the time, which has moved on since it was claimed
    task, (args, kwargs) = run.task, await read_payload(run)
    if task.entity or run.claim.turn:
        await read_state(run)
    await output.load_shown(run)
    ctx = _CONTEXTS[task.is_async][task.entity is not None](run)
    if task.signature.takes_context:
        args = (ctx, *args)
    return await call_wrapped(ctx, partial(task.handler, *args, **kwargs or {}))


def enter(run: Run) -> None:
    CURRENT_RUN.set(run)
    ON_MISUSE.set(run.note_misuse)


async def read_state(run: Run) -> None:
    """Give the run its entity's state as the call found it."""
    spec, turn, task = run.task.entity, run.claim.turn, run.task.name
    if spec is None:
        if turn and not is_compensation(run):
            raise UsageError(f'"{task}" is no task of an entity, and was invoked with an entity_id')
        return
    if turn is None or turn.entity != spec.name:
        raise UsageError(f'"{task}" is a task of an entity, and was invoked with no entity_id')
    if turn.is_stale:
        raise PermanentError(
            f'the state of {spec.name} "{turn.entity_id}" changed while this retry was in line, '
            "and its stored steps rest on the old one. To keep them, use retry(force=True)"
        )
    # A call that has stored the state with its defaults filled in must find the same ones again.
    step = await fetch(run, STATE_KEY) if STATE_KEY in run.journal.steps else None
    found = step.result if step else turn.state
    try:
        state = spec.codec.open(found)
    except InvalidValue as error:
        run.unreadable(f'the state of {spec.name} "{turn.entity_id}" {error}')
    revised = None if state.found.text == found else state.found.text
    if step and revised:
        await revise(run, STATE_KEY, revised, step.detail)
    run.state = HeldState(state, turn.state, None if step else revised)


async def _flush_output(run: Run) -> None:
    with suppress(Interrupt):
        await output.store(run, is_replay=run.outcome is not None)


async def completed(run: Run, result: Any) -> Outcome:
    if run.outbox:
        await _flush_output(run)
    return _completed(run, result)


def _completed(run: Run, result: Any) -> Outcome:
    if run.outcome is not None or run.misuse is not None:
        return _interrupted(run, None)
    try:
        if type(result) is CoroutineType:
            result.close()
            raise UsageError(
                f'task "{run.task.name}" returned a coroutine: await it, and make the handler and '
                "each of its decorators `async def`"
            )
        text = run.task.result_codec.store(result, "the task's result", classes=True).text
        state = run.state.change() if run.state else None
    except Exception as error:  # the annotation itself may be at fault
        return _misused(run, Misuse(error, None))
    return run.completion(text, state)


async def failed(run: Run, error: BaseException) -> Outcome:
    if run.outbox:
        await _flush_output(run)
    with suppress(Interrupt):
        await store_input(run)
    if isinstance(error, CODE_FAULTS) and not run.journal.has_stored(error):
        run.note_misuse(error)
    if run.outcome is not None or run.misuse is not None:
        return _interrupted(run, error.__cause__ if isinstance(error, Interrupt) else None)
    if not (run.journal.has_stored(error) or is_permanent(error, run.task.retry.unless)):
        if await may_be_a_signals_doing(error):
            return run.released(Requeue())
        if rerun := run.rerun_after(error, None):
            run.outcome = run.released(rerun)
            return _interrupted(run, error)
    return after_failure(run, error)


def after_failure(run: Run, error: BaseException) -> Outcome:
    backoff = Backoff.after(error, run.task.retry, run.journal.attempts + 1, None)
    if backoff is None or run.journal.has_stored(error):
        return _failed_for_good(run, error)
    report_backoff(run, error, backoff)
    return run.released(backoff)


def _interrupted(run: Run, cause: BaseException | None) -> Outcome:
    if run.misuse is not None:
        return _misused(run, run.misuse)
    assert run.outcome is not None
    match run.outcome:
        case Release(transition=Block(reason=reason)):
            _report_block(run, None, reason)
        case Release(transition=Rerun(delay, failure, key)):
            what = "its handler" if key is None else f"step {key!r}"
            message = "runs %s again in %.1f s: %r"
            report(run, logging.WARNING, None, message, what, delay, failure.error)
        case Release(transition=Backoff() as backoff):
            report_backoff(run, cause, backoff)
        case Ending(failure=Failure(error)):
            report(run, logging.ERROR, None, "failed: %r", error)
    return run.outcome


def _misused(run: Run, misuse: Misuse) -> Outcome:
    """A fault in the code is not a failure of the work, so what has begun waits for a deploy."""
    error, key = misuse
    if not run.journal.has_begun and not is_compensation(run):
        return _failed_for_good(run, error, key)
    where = f' in step "{key}"' if key else ""
    reason = storable_text(f"the deployed code has a mistake{where}: {describe(error).error}")
    _report_block(run, error, reason)
    delay = _MISUSED_STEP_DELAY if key else BLOCKED_DELAY
    return run.released(Block(delay, reason, BlockedBy.MISUSE))


def _report_block(run: Run, error: Exception | None, reason: str) -> None:
    level = logging.DEBUG if run.claim.blocked_reason else logging.ERROR
    report(run, level, error, "is blocked: %r", reason)


def _failed_for_good(run: Run, error: BaseException, key: str | None = None) -> Ending:
    attempts, failure = run.journal.attempts + 1, describe(error)
    if key is None and (behind := _step_behind(run, error)):
        key, attempts = behind.step_key, max(attempts, behind.attempts)
    report(run, logging.ERROR, error, "failed: %r", failure.error, attempt=attempts)
    cause = dump_cause(error, failure, run.task.name)
    return run.failure(failure, attempts, key)._replace(permanent_error=cause)


def _step_behind(run: Run, error: BaseException | None) -> StoredFailure | None:
    """The stored failure or timeout that led to this error: `retry` forgets it."""
    stored, seen = run.journal.failures, set()
    while error is not None and id(error) not in seen:
        if id(error) in stored:
            return stored[id(error)]
        seen.add(id(error))
        first = members_of(error)[0]
        error = first if first is not error else error.__cause__ or error.__context__
    return run.journal.last_failure


def announce(run: Run, outcome: Outcome) -> None:
    """Tell the `run_ended` hooks, unless the handler never began."""
    if not run.app.hooks.run_ended or (name := _name_of(outcome)) is None:
        return
    claim = run.claim
    delay = max(claim.now - claim.due_at, timedelta(0)) if claim.runs == 1 else None
    ended = RunEnded(claim.id, run.task.name, "cancelled" if run.guard.stopped else name, delay)
    for listener in run.app.hooks.run_ended:
        try:
            listener(ended)
        except Exception:
            log.exception("a run_ended hook failed")


_NAMES: dict[type[Transition], RunOutcome] = {
    Suspend: "suspended",
    Park: "suspended",
    Backoff: "retrying",
    Rerun: "rerun",
    Block: "blocked",
    Stop: "cancelled",
    Continue: "continued",
    Requeue: "interrupted",
}


def _name_of(outcome: Outcome) -> RunOutcome | None:
    if isinstance(outcome, Ending):
        return "failed" if outcome.failure else "completed"
    return _NAMES.get(type(outcome.transition))
