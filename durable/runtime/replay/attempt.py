"""One try of a step: its permit, its start mark, its call, and what its failure leads to.

A lone step, a timed step, a branch and a transaction all go through `Attempt.make`.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, Unpack

from durable.errors import CODE_FAULTS, InvalidValue, UsageError
from durable.limits import Limit
from durable.models import StepKind, StepStatus
from durable.models.execution import OVERLAPPING
from durable.runtime.forks import await_unforked, call_unforked
from durable.runtime.hooks import StepTry
from durable.runtime.idle import OWNER
from durable.runtime.loop import Caught, caught, uncaught
from durable.runtime.replay import output
from durable.runtime.replay.calls import StepCall, StepOptions
from durable.runtime.replay.clearance import (
    may_be_a_signals_doing,
    require_claim,
    require_lease,
    yield_to_pause,
)
from durable.runtime.replay.driver import Awaited, Blocking, Engine, reply_to
from durable.runtime.replay.hosts import HostStack, committing
from durable.runtime.replay.keyed import load
from durable.runtime.replay.open_steps import CURRENT_STEP, OpenStep
from durable.runtime.replay.run import Interrupt, Run
from durable.runtime.replay.threads import StepThreads
from durable.runtime.replay.writes import amend, save
from durable.services.executions.fence import Verdict
from durable.services.executions.followups import UNSTORABLE
from durable.services.executions.options import new_id
from durable.services.permits.grant import Ask, Decision, GiveBack
from durable.services.runs.outcomes import Backoff, Requeue, Suspend
from durable.services.steps.amend import remove_start_mark
from durable.services.steps.save import NewStep, StepDetails, StepWrite, StoredStep
from durable.sql.expressions import seconds
from durable.tasks import Task, TaskRef, retry_policy, task_name
from durable.values import names
from durable.values.codec import Codec
from durable.values.durations import positive_duration, spell
from durable.values.failures import Failure, describe, dump_failure, is_permanent, load_failure
from durable.values.redaction import redacted
from durable.values.signatures import is_async

_PLAIN = frozenset((type(None), bool, int, float, str, list, dict))


def wait_key_of(run: Run, key: str) -> str:
    return OVERLAPPING if run.journal.order and run.journal.order.overlaps(key) else key


class Later(Interrupt):
    """The step is to be tried later. Its caller decides whether the run ends for that."""

    def __init__(self, transition: Backoff | Suspend) -> None:
        self.transition = transition


class Unstorable(Exception):
    """The step's function has run, so it must not be tried again."""

    def __init__(self, result: Any, why: Exception) -> None:
        self.why, self.shown = why, object.__repr__(result)
        with suppress(Exception):
            self.shown = names.storable_text(redacted(repr(result))) or self.shown


class Attempt:
    """`branch_of` is the key of the `ctx.parallel` that it belongs to."""

    # Class-level defaults keep a first try with no options cheap.
    timeout: timedelta | None = None
    compensate: str | None = None
    limit: Limit | None = None
    _owed: str | None = None  # the compensation, once some try may have taken effect
    _has_marked = False  # this try stored the start mark, and may still take it back
    _permit: Ask | None = None
    _has_a_count = False
    keeps_its_slot = False  # it may need a thread again

    def __init__(
        self,
        run: Run,
        key: str,
        call: StepCall,
        codec: Codec,
        position: int,
        branch_of: str | None = None,
    ) -> None:
        self.run, self.key, self._policy = run, key, run.task.retry
        self._call, self._codec, self._position, self._branch_of = call, codec, position, branch_of
        # One that runs beside others keeps its own count. A lone step's is the execution's.
        steps, spent, redos = run.journal.steps, run.journal.attempts, run.claim.redos
        if branch_of or (spent and _has_a_count(steps.get(run.claim.backoff_key or ""))):
            spent = 0
        if stored := steps.get(key):
            earlier, self._owed = stored.detail or {}, stored.compensate
            spent, self._has_a_count = earlier.get("attempts", spent), _has_a_count(stored)
            redos = earlier.get("redos", 0)  # so that it keeps its idempotency key
        self.step = OpenStep(key, spent + 1, redos, branch_of is not None)
        if call.options:
            self._read(**call.options)
        self._began = time.monotonic()

    def _read(self, **options: Unpack[StepOptions]) -> None:
        if (retry := options.get("retry")) is not None:
            self._policy = retry_policy(retry)
        if (timeout := options.get("timeout")) is not None:
            self.timeout = positive_duration(timeout, "timeout")
            self.step.timeout = self.timeout.total_seconds()
        self.compensate = _compensation(self.run, options.get("compensate"))
        self.limit = options.get("limit")
        if not isinstance(self.limit, Limit | None):
            raise UsageError(f'the limit= of step "{self.key}" must come from app.limit()')

    @staticmethod
    def needs_a_thread(call: StepCall) -> bool:
        return not is_async(call.fn)

    @property
    def _counts_for_itself(self) -> bool:
        order = self.run.journal.order
        return bool(self._branch_of or self._has_a_count or (order and order.overlaps(self.key)))

    def make(self) -> Engine[Any]:
        """Gives the step's result, or raises its stored failure, or raises Later."""
        is_wrapped = self.limit or self.run.app.hooks.around_step
        return self._perform_wrapped() if is_wrapped else self.perform()

    async def _perform_wrapped(self) -> Any:
        if self.limit:
            await self._take_permit(self.limit)
        try:
            info = StepTry(self.run.claim.id, self.run.task.name, self.key, self.step.attempt)
            with ExitStack() as stack:
                for wrapper in self.run.app.hooks.around_step:
                    stack.enter_context(wrapper(info))
                return await self.perform()
        finally:
            if self.limit and not self.step.is_abandoned:  # which keeps it until it really ends
                await self.give_back_permit()

    async def perform(self) -> Any:
        run = self.run
        try:
            if self.compensate and not self._owed:
                await self._mark()
            await require_claim(run)
            yield_to_pause(run)
        except Interrupt:
            await self._unmark()
            raise
        if run.sequencer:
            result, error = await self._call_from_the_loop()
        else:
            result, error = await reply_to(Blocking(self._call_in_the_step))
        if run.outbox:
            await self.end_output()
        if error is not None:
            await self.fail(error)
        try:
            value, write = self.encode(result)
        except Unstorable as unstorable:
            await self.fail(unstorable)
        await save(run, write)
        if run.misuse:  # the function caught it
            raise Interrupt
        return value

    def _call_in_the_step(self) -> Caught:
        self.open()
        try:
            return self._call_plainly(), None
        except BaseException as error:
            return None, error
        finally:
            self.close()

    def _call_plainly(self) -> Any:
        if self.timeout and not is_async(self._call.fn):
            return self._call_on_a_thread(self.timeout)
        if self.run.state or self.run.app.hooks.orm:
            return self._call_in_the_host(self.guarding_state())
        return self._call_and_wait()

    def _call_in_the_host(self, guard: AbstractContextManager[None]) -> Any:
        with self._committing(), guard:
            return self._call_and_wait()

    def _committing(self) -> AbstractContextManager[None]:
        orm = self.run.app.hooks.orm
        return committing(orm, lambda: not self.step.is_abandoned) if orm else nullcontext()

    def _call_and_wait(self) -> Any:
        """An async handler's thread gives back what is to be awaited, and is free at once."""
        result = call_unforked(self._call.fn, *self._call.args)
        return result if self.run.sequencer or not _is_awaitable(result) else self.wait_for(result)

    async def _call_from_the_loop(self) -> Caught:
        run = self.run
        self.open()
        try:
            if is_async(self._call.fn):
                result = self._call.fn(*self._call.args)
            else:
                result = uncaught(await self.on_a_thread(self._call_plainly))
                if not _is_awaitable(result):
                    return result, None
            if run.outbox or run.claim.shown.has_progress:
                await output.preload(run, self.key)
            if not (run.state or run.app.hooks.around_thread):
                return await reply_to(Awaited(self._await(result)))
            async with HostStack() as hosts:
                hosts.enter_context(StepThreads(run.app.hooks).hosted())
                hosts.enter_context(self._committing())
                with self.guarding_state():
                    result = uncaught(await reply_to(Awaited(self._await(result))))
            return result, None
        except BaseException as error:
            return None, error
        finally:
            self.close()

    async def on_a_thread(self, work: Callable[[], Any]) -> Caught:
        """The handler's own, or for an async one a spare thread, whose slot this step has."""
        if not self.run.sequencer:
            return await reply_to(Blocking(partial(caught, work)))
        hosted = StepThreads(self.run.app.hooks).hosted()
        try:
            return await reply_to(Blocking(partial(caught, hosted(work))))
        finally:
            if not self.keeps_its_slot:
                self.run.writer.loop.slots.give_back(self._call)

    def _call_on_a_thread(self, timeout: timedelta) -> Any:
        """A thread cannot be killed, so one that is too slow is told, and left behind."""
        run, threads = self.run, StepThreads(self.run.app.hooks)
        # Not on that thread, as the handler may change the state once this is over.
        with self.guarding_state():
            future = threads.start(lambda: self._call_in_the_host(nullcontext()))
            if wait([future], timeout.total_seconds()).done:
                return future.result()
            run.open_steps.left_behind += (future,)
            self.abandon()
            future.add_done_callback(lambda _: run.drive(self.give_back_permit()))
            raise self.timed_out()

    def open(self) -> None:
        """Until `close`, this context is inside the step."""
        run = self.run
        if run.outbox or run.claim.shown.stream_length:
            output.outbox_of(run).begin_try(self.key)
        run.open_steps.append(self.step)
        CURRENT_STEP.set(self.step)

    def close(self) -> None:
        if CURRENT_STEP.get() is self.step:
            self.run.open_steps.remove(self.step)
            self.run.guard.events.pop(self.step, None)
            CURRENT_STEP.set(None)

    def abandon(self) -> None:
        self.step.is_abandoned = True
        if event := self.run.guard.events.get(self.step):
            event.set()

    async def _take_permit(self, limit: Limit) -> None:
        run, wait_key = self.run, wait_key_of(self.run, self._branch_of or self.key)
        if limit.name not in run.app.limits:  # it is another app's, and our worker must declare it
            run.app.limits[limit.name] = replace(limit, key=None)
        ask = Ask(run.fence, limit, self.key, wait_key, new_id())
        if (answer := await reply_to(ask)) is Decision.WAIT:
            raise Later(Suspend(wait_key))
        if isinstance(answer, Verdict):
            run.guard.hear(answer)
            run.obey_the_stop()
        self._permit = ask

    async def give_back_permit(self) -> None:
        if permit := self._permit:
            self._permit = None
            await reply_to(GiveBack(permit))

    async def _mark(self) -> None:
        """Record that a compensable effect may be about to take place."""
        run = self.run
        await require_lease(run)
        run.guard.verified_under, self._has_marked = run.writer.lease.token, True
        await save(run, self._write(status=StepStatus.STARTED, compensate=self.compensate))

    async def _unmark(self) -> None:
        """Even as the run unwinds: a mark that stayed would have a last try start the step."""
        if self._has_marked:
            await amend(self.run, partial(remove_start_mark, key=self.key), insists=True)
            self.run.journal.steps.pop(self.key, None)

    def _keep_mark(self) -> None:
        """This try may have taken effect. Only a later try's result can end that doubt."""
        if self._has_marked:
            self._owed, self._has_marked = self.compensate, False

    async def end_output(self) -> None:
        if self.run.outbox:
            self.run.outbox.end_try(self.key)
            await output.flush(self.run)

    def guarding_state(self) -> AbstractContextManager[None]:
        return self.run.state.kept_unchanged(self.key) if self.run.state else nullcontext()

    def call(self, *first: Any) -> Any:
        return call_unforked(self._call.fn, *first, *self._call.args)

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        """Block this thread while the event loop runs it."""
        run = self.run
        if run.outbox or run.claim.shown.has_progress:
            run.drive(output.preload(run, self.key))
        return uncaught(run.app.hooks.run_async(self._await(awaitable), run.writer.loop.aio))

    async def _await(self, awaitable: Awaitable[Any]) -> Caught:
        run = self.run
        self.step.task = task = asyncio.current_task(run.writer.loop.aio)
        OWNER.set(None)
        if run.guard.gone and task:  # `abort` has come too early to find it
            task.cancel()
        try:
            if run.state and run.sequencer:
                awaitable = run.state.unchanged_by(self.key, awaitable)
            timed = self._within_its_timeout(awaitable) if self.timeout else awaitable
            return await await_unforked(timed), None
        except BaseException as error:
            is_cancelled = isinstance(error, asyncio.CancelledError)
            if is_cancelled and (run.writer.loop.is_closing or run.guard.gone):
                return caught(run.release, Requeue())
            return None, error
        finally:
            self.step.task = None

    async def _within_its_timeout(self, awaitable: Awaitable[Any]) -> Any:
        scope = asyncio.timeout(seconds(self.timeout))
        try:
            async with scope:
                return await awaitable
        except TimeoutError as error:
            if scope.expired():
                raise self.timed_out() from error.__cause__
            raise

    def timed_out(self) -> TimeoutError:
        """From here on the step is in doubt, as its function was cut short or still runs."""
        assert self.timeout is not None
        self._keep_mark()
        return TimeoutError(
            f'step "{self.key}" lasted longer than its timeout of {spell(self.timeout)}'
        )

    def encode(self, result: Any) -> tuple[Any, StepWrite]:
        """The result as a replay will give it, and the write that would store it."""
        if self.step.is_spoilt:
            raise Interrupt
        try:
            text, value = self._codec.store(result, "its result", classes=True)
        except Exception as error:
            raise Unstorable(result, error) from None
        return value, self._write(result=text, compensate=self.compensate)

    async def fail(self, error: BaseException, *, rolled_back: bool = False) -> NoReturn:
        """Raise Later, or store the failure and raise it. `rolled_back` says it had no effect."""
        run, unless = self.run, self._policy.unless
        if isinstance(error, Unstorable):
            await self._give_up(error, rolled_back)
        if isinstance(error, CODE_FAULTS):
            run.note_misuse(error, self.key)
        if isinstance(error, Interrupt):
            raise error
        if run.cuts_steps_short:  # the function may have turned it into an error of its own
            raise Interrupt from error
        # A transaction that has timed out fails as if the server had shut down, as we end it.
        if not (is_permanent(error, unless) or self.step.is_abandoned):
            # Its mark stays, as it may have had its effect before it was cut short.
            if await may_be_a_signals_doing(error):
                run.release(Requeue())
            if rerun := run.rerun_after(error, self.key):
                run.release(rerun)
        if not self._policy.had_no_effect(error):
            self._keep_mark()
        attempts = self.step.attempt
        backoff = Backoff.after(error, self._policy, attempts, self.key)
        if backoff and not run.claim.last_try:
            await self._note_backoff(backoff)
            raise Later(backoff) from error
        text = dump_failure(error, unless)
        await save(run, self._write(status=StepStatus.FAILED, result=text, compensate=self._owed))
        raise _failure(run, self.key, text, attempts) from error

    async def _note_backoff(self, backoff: Backoff) -> None:
        if not self._counts_for_itself:
            return await self._unmark()
        mark = self._write(
            status=StepStatus.STARTED,
            result=json.dumps(backoff.failure._asdict()),
            detail={"attempts": backoff.attempts},
            compensate=self._owed,
            timeout=backoff.delay,
        )
        try:
            await save(self.run, mark)
        except Interrupt:  # it has been cancelled meanwhile
            await self._unmark()
            raise

    async def _give_up(self, unstorable: Unstorable, rolled_back: bool) -> NoReturn:
        cause = describe(unstorable.why)
        why = unstorable.why if isinstance(unstorable.why, InvalidValue) else cause.error
        what = "was rolled back, as" if rolled_back else "took effect, but"
        failure = cause._replace(error=names.storable_text(f'step "{self.key}" {what} {why}'))
        await save(
            self.run,
            self._write(
                status=StepStatus.FAILED,
                result=json.dumps(failure._asdict()),
                detail={UNSTORABLE: None if rolled_back else unstorable.shown},
                compensate=None if rolled_back else self.compensate,
            ),
        )
        if self.run.claim.last_try:  # the next run passes over it, to any other step in doubt
            self.run.give_way()
        _fail_execution(self.run, self.key, failure)

    def _write(self, **details: Unpack[StepDetails]) -> StepWrite:
        step: NewStep = {
            "key": self.key,
            "kind": StepKind.STEP,
            "position": self._position,
            **details,
        }
        step["took"] = time.monotonic() - self._began
        if self._branch_of or self._has_a_count or self.step.redos:
            own: dict[str, Any] = {"redos": self.step.redos}
            if self._branch_of:
                own["branch_of"] = self._branch_of
            if self._branch_of or self._has_a_count:
                own["attempts"] = self.step.attempt - 1
            step["detail"] = own | (step.get("detail") or {})
        return StepWrite(self.run.fence, step)


def _has_a_count(step: StoredStep | None) -> bool:
    return step is not None and "attempts" in (step.detail or ())


def _is_awaitable(result: Any) -> bool:
    return type(result) not in _PLAIN and isinstance(result, Awaitable)


def _compensation(run: Run, given: TaskRef | None) -> str | None:
    if given is None:
        return None
    task = run.app.resolve(given)
    if isinstance(task, Task) and task.entity and task.entity is not run.task.entity:
        raise UsageError(
            f'compensate="{task.name}" is a task of an entity, which only a call to the same '
            "entity can give an id: use a plain task that invokes it"
        )
    if isinstance(task, Task) and (missing := task.missing(has_payload=True)):
        raise UsageError(
            f'compensate="{task.name}" is given only the step\'s result, and also needs '
            f"{missing[0]!r}: give that a default, or return all that it needs from the step"
        )
    return task_name(task)


async def replay(run: Run, key: str, codec: Codec, stored: StoredStep) -> Any:
    if stored.status == StepStatus.COMPLETED:
        return await load(run, key, codec, stored)
    if stored.is_unstorable:
        _fail_execution(run, key, Failure(**json.loads(stored.result)))
    raise _failure(run, key, stored.result)


def _fail_execution(run: Run, key: str, failure: Failure) -> NoReturn:
    """Past any `except Exception`, which would take the step for one that has not happened."""
    run.interrupt(run.failure(failure, 1, key))


def _failure(run: Run, key: str, text: str, attempts: int = 0) -> Exception:
    try:
        return run.journal.note_failure(key, load_failure(key, text), attempts)
    except InvalidValue as error:
        run.unreadable(f'step "{key}" {error}')
