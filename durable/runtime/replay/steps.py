"""Steps and sleeps."""

import inspect
import json
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import datetime, timedelta
from typing import Any, NamedTuple, NoReturn, Unpack

from durable.errors import CODE_FAULTS, InvalidValue, UsageError
from durable.models import StepKind, StepStatus
from durable.runtime import signals
from durable.runtime.forks import call_unforked
from durable.runtime.hooks import StepTry
from durable.runtime.replay.hosts import committing
from durable.runtime.replay.run import Interrupt, Run
from durable.services.executions.followups import UNSTORABLE
from durable.services.runs.outcomes import (
    Backoff,
    Requeue,
    Suspend,
)
from durable.services.steps.amend import remove_start_mark
from durable.services.steps.save import StepDetails, StepWrite, StoredStep
from durable.tasks import Retry, Task, TaskRef, retry_policy, task_name
from durable.values import names
from durable.values.codec import Codec, codec_for, codec_of
from durable.values.failures import Failure, describe, dump_failure, is_permanent, load_failure


class Call(NamedTuple):
    key: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    returns: Any
    retry: Retry | None
    compensate: TaskRef | None


class _Unstorable(Exception):
    """The step's function has run, so it must not be tried again."""

    def __init__(self, result: Any, why: Exception) -> None:
        self.why, self.shown = why, object.__repr__(result)
        with suppress(Exception):
            self.shown = names.storable_text(repr(result)) or self.shown


class Attempt:
    """One try of a step."""

    def __init__(self, run: Run, call: Call, codec: Codec, in_doubt: bool) -> None:
        self.run, self.key = run, call.key
        self.info = StepTry(run.claim.id, run.task.name, call.key, run.attempts + 1)
        self._call, self._codec = call, codec
        self._policy = run.task.retry if call.retry is None else retry_policy(call.retry)
        self._compensate = None if call.compensate is None else task_name(call.compensate)
        if call.compensate is not None:
            _check_entity_of(run, call.compensate)
        self._in_doubt = in_doubt  # an earlier try may have taken effect
        self._has_marked = False
        self._began = time.monotonic()

    def open(self) -> None:
        """Until `close`, this thread is inside the step."""
        self.run.open_steps[threading.get_ident()] = self.info

    def close(self) -> None:
        self.run.open_steps.pop(threading.get_ident(), None)

    def mark(self) -> None:
        """Record that a compensable effect may be about to take place."""
        run = self.run
        if self._compensate and not self._in_doubt:
            run.writer.await_lease(run)
            run.verified_under, self._has_marked = run.writer.lease.token, True
            run.save(self._write(status=StepStatus.STARTED, compensate=self._compensate))

    def unmark(self) -> None:
        if self._has_marked:
            self.run.amend(lambda conn, fence: remove_start_mark(conn, fence, self.key))
            self.run.steps.pop(self.key, None)

    def call(self, *first: Any) -> Any:
        run, fn, args = self.run, self._call.fn, (*first, *self._call.args)
        if run.outbox or run.claim.shown.stream_length:
            run.open_outbox().begin_try(self.key)
        try:
            if run.state is None:
                return call_unforked(fn, *args)
            with run.state.kept_unchanged(self.key):
                return call_unforked(fn, *args)
        finally:
            if run.outbox:
                run.outbox.end_try(self.key)
                run.flush_output()

    def encode(self, result: Any) -> tuple[Any, StepWrite]:
        """The result as a replay will give it, and the write that would store it."""
        if inspect.iscoroutine(result):
            result.close()
            self.unmark()
            raise UsageError(
                f'step "{self.key}" is `async def`: use `def`, or wrap it in asyncio.run()'
            )
        try:
            text, value = self._codec.store(result, "its result", classes=True)
        except Exception as error:
            raise _Unstorable(result, error) from None
        return value, self._write(result=text, compensate=self._compensate)

    def fail(self, error: BaseException, *, rolled_back: bool = False) -> NoReturn:
        """Back off, or store the failure and raise it. `rolled_back` says it had no effect."""
        run = self.run
        if isinstance(error, _Unstorable):
            self._give_up(error, rolled_back)
        if isinstance(error, CODE_FAULTS):
            run.note_misuse(error, self.key)
        if isinstance(error, Interrupt):
            raise error
        if run.outcome or run.misuse:  # the function may have turned it into an error of its own
            raise Interrupt from error
        if not is_permanent(error) and signals.may_have_caused(error):
            run.release(Requeue())  # its mark stays, as it was cut short
        attempts = self.info.attempt
        delay = self._policy.delay_after(error, attempts)
        if delay is not None and not run.claim.last_try:
            self.unmark()
            backoff = Backoff(delay.total_seconds(), attempts, describe(error), self.key)
            run.interrupt(run.released(backoff), error)
        text, owed = dump_failure(error), self._compensate if self._in_doubt else None
        run.save(self._write(status=StepStatus.FAILED, result=text, compensate=owed))
        raise _failure(run, self.key, text, attempts) from error

    def _give_up(self, unstorable: _Unstorable, rolled_back: bool) -> NoReturn:
        cause = describe(unstorable.why)
        why = unstorable.why if isinstance(unstorable.why, InvalidValue) else cause.error
        what = "was rolled back, as" if rolled_back else "took effect, but"
        failure = cause._replace(error=names.storable_text(f'step "{self.key}" {what} {why}'))
        self.run.save(
            self._write(
                status=StepStatus.FAILED,
                result=json.dumps(failure._asdict()),
                detail={UNSTORABLE: None if rolled_back else unstorable.shown},
                compensate=None if rolled_back else self._compensate,
            )
        )
        _fail_execution(self.run, self.key, failure)

    def _write(self, **details: Unpack[StepDetails]) -> StepWrite:
        details["took"] = time.monotonic() - self._began
        return self.run.new_step(self.key, StepKind.STEP, **details)


def _check_entity_of(run: Run, compensation: TaskRef) -> None:
    task = run.app.resolve(compensation)
    if isinstance(task, Task) and task.entity and task.entity is not run.task.entity:
        raise UsageError(
            f'compensate="{task.name}" is a task of an entity, which only a call to the same '
            "entity can give an id: use a plain task that invokes it"
        )


def step(run: Run, call: Call, perform: Callable[[Attempt], Any]) -> Any:
    key = call.key
    stored = run.begin(key, StepKind.STEP)
    if not callable(call.fn):
        raise UsageError(f'step "{key}" needs a function: write ctx.step("{key}", fn, *args)')
    codec = codec_of(call.fn) if call.returns is None else codec_for(call.returns)
    if stored is not None and stored.status != StepStatus.STARTED:
        return _replay(run, key, codec, stored)
    attempt = Attempt(run, call, codec, in_doubt=stored is not None)
    if not (wrappers := run.app.hooks.around_step):
        return perform(attempt)
    with ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(wrapper(attempt.info))
        return perform(attempt)


def plain(attempt: Attempt) -> Any:
    run = attempt.run
    try:
        attempt.mark()
        run.verify_claim()
    except Interrupt:
        attempt.unmark()
        raise
    try:
        value, write = attempt.encode(_call_plainly(attempt))
    except BaseException as error:
        attempt.fail(error)
    run.save(write)
    if run.misuse:  # the function caught it
        raise Interrupt
    return value


def _call_plainly(attempt: Attempt) -> Any:
    attempt.open()
    try:
        if (orm := attempt.run.app.hooks.orm) is None:
            return attempt.call()
        with committing(orm, attempt.run):
            return attempt.call()
    finally:
        attempt.close()


def _replay(run: Run, key: str, codec: Codec, stored: StoredStep) -> Any:
    if stored.status == StepStatus.COMPLETED:
        return run.load(key, codec, stored)
    if UNSTORABLE in (stored.detail or {}):
        _fail_execution(run, key, Failure(**json.loads(stored.result)))
    raise _failure(run, key, stored.result)


def _fail_execution(run: Run, key: str, failure: Failure) -> NoReturn:
    """Past any `except Exception`, which would take the step for one that has not happened."""
    run.interrupt(run.failure(failure, 1, key))


def _failure(run: Run, key: str, text: str, attempts: int = 0) -> Exception:
    try:
        return run.stored_failure(key, load_failure(key, text), attempts)
    except InvalidValue as error:
        run.unreadable(f'step "{key}" {error}')


def sleep(run: Run, key: str, when: Callable[[], datetime | timedelta]) -> None:
    """`when` is read only for a new sleep: what is stored replays however it was spelled."""
    if (stored := run.begin(key, StepKind.SLEEP)) is not None:
        if stored.deadline and stored.deadline > run.now:
            run.suspend(Suspend(key))
        return
    if isinstance(until := when(), datetime):
        write, is_over = run.new_step(key, StepKind.SLEEP, deadline=until), until <= run.now
    else:
        write, is_over = run.new_step(key, StepKind.SLEEP, timeout=until.total_seconds()), not until
    if not is_over:
        run.suspend(Suspend(key, write))
    run.save(write)
