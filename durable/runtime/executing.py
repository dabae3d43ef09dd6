"""Calling a handler, and turning whatever it does into an outcome."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from durable.errors import InvalidValue, PermanentError, UsageError
from durable.models import Status
from durable.runtime.context import Context
from durable.runtime.run import CURRENT_RUN, Interrupt, Run
from durable.services import settling
from durable.services.ending import Ending
from durable.services.settling import Outcome
from durable.values.failures import describe

log = logging.getLogger("durable")


def execute(run: Run) -> Outcome:
    """Call it in a fresh `contextvars.Context`, so that nothing leaks from run to run."""
    CURRENT_RUN.set(run)
    ctx, task = Context(run), run.task
    try:
        arguments = read_payload(run)
        if run.store.app.middlewares:
            result = through_middleware(ctx, partial(task.handler, ctx, *arguments))
        else:
            result = task.handler(ctx, *arguments)
    except BaseException as error:
        return failed(run, error)
    return completed(run, result)


def through_middleware(ctx: Context, call: Callable[[], Any]) -> Any:
    for middleware in reversed(ctx._run.store.app.middlewares):
        call = partial(middleware, ctx, call)
    return call()


def read_payload(run: Run) -> tuple[Any, ...]:
    task, claim = run.task, run.claim
    if task.payload_parameter is None or (claim.payload is None and task.payload_is_optional):
        return ()
    try:
        return (task.payload_codec.load(claim.payload or "null").value,)
    except InvalidValue as error:
        # It suited some code once, so the fault is the deploy's and not the caller's.
        if claim.payload_checked or run.steps:
            run.unreadable(f"the payload {error}")
        raise PermanentError(f'the payload of "{task.name}" {error}') from None


def completed(run: Run, result: Any) -> Outcome:
    if run.outcome is not None:
        return _interrupted(run, None)
    task, claim = run.task, run.claim
    try:
        text = task.result_codec.store(result, "the task's result").text
    except Exception as error:  # the annotation itself may be at fault
        return _failed_for_good(run, error)
    return Ending(claim.id, Status.COMPLETED, claim.token, text, task.aftercare)


def failed(run: Run, error: BaseException) -> Outcome:
    if run.outcome is not None:
        return _interrupted(run, error.__cause__ if isinstance(error, Interrupt) else None)
    return after_failure(run, error)


def after_failure(run: Run, error: BaseException) -> Outcome:
    policy, failures = run.task.retry, run.attempts + 1
    would_repeat = any(error is stored for stored, _ in run.stored_failures)
    if (
        would_repeat
        or isinstance(error, PermanentError | UsageError)
        or failures >= policy.attempts
    ):
        return _failed_for_good(run, error)
    delay = policy.backoff(failures).total_seconds()
    _report(run, logging.WARNING, error, "failed, and is tried again in %.1f s", delay)
    return run.released(settling.backing_off(delay, failures, describe(error), None))


def _interrupted(run: Run, cause: BaseException | None) -> Outcome:
    assert run.outcome is not None
    fields = getattr(run.outcome, "fields", {})
    if "obstacle" in fields:
        _report(run, logging.WARNING, None, "is put off: %r", fields["obstacle"])
    elif "error" in fields:
        message = "failed in step %r, and is tried again in %.1f s"
        _report(run, logging.WARNING, cause, message, fields["step_key"], fields["delay"])
    return run.outcome


def _failed_for_good(run: Run, error: BaseException) -> Ending:
    key = _step_behind(run, error)
    attempts = max(run.attempts + 1, run.spent_attempts if key else 0)
    failure, claim = describe(error), run.claim
    _report(run, logging.ERROR, error, "failed: %r", failure.error, attempt=attempts)
    return Ending(
        claim.id, Status.FAILED, claim.token, None, run.task.aftercare, failure, attempts, key
    )


def _step_behind(run: Run, error: BaseException | None) -> str | None:
    """The stored failure or timeout that led to this error: `retry` forgets it."""
    keys, seen = {id(stored): key for stored, key in run.stored_failures}, set()
    while error is not None and id(error) not in seen:
        if id(error) in keys:
            return keys[id(error)]
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return run.last_unsuccessful


def _report(
    run: Run, level: int, error: BaseException | None, what: str, *args: Any, attempt: int = 0
) -> None:
    name, id_ = run.task.name, run.claim.id
    extra = {"execution_id": str(id_), "task": name, "attempt": attempt or run.attempts + 1}
    log.log(level, f"%r %s {what}", name, id_, *args, exc_info=error, extra=extra)
