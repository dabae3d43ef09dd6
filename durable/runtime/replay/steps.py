"""Steps, sleeps and `ctx.now`."""

import json
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import UTC, datetime, timedelta
from typing import Any

from durable.models import StepKind, StepStatus
from durable.runtime.replay.attempt import Attempt, Later, replay
from durable.runtime.replay.calls import StepCall, codec_of_call
from durable.runtime.replay.hosts import committing
from durable.runtime.replay.run import Interrupt, Run
from durable.runtime.replay.threads import StepThreads
from durable.services.runs.outcomes import Suspend

Perform = Callable[[Attempt], Any]


def step(run: Run, key: str, call: StepCall, perform: Perform) -> Any:
    stored = run.begin(key, StepKind.STEP)
    codec = codec_of_call(key, call)
    if stored is not None and stored.status != StepStatus.STARTED:
        return replay(run, key, codec, stored)
    try:
        return try_once(Attempt(run, key, call, codec, run.position_reached), perform)
    except Later as later:
        if isinstance(later.transition, Suspend):
            run.await_permit(later.transition)
        run.interrupt(run.released(later.transition), later.__cause__)


def try_once(attempt: Attempt, perform: Perform) -> Any:
    if attempt.limit:
        attempt.take_permit(attempt.limit)
    try:
        if not (wrappers := attempt.run.app.hooks.around_step):
            return perform(attempt)
        with ExitStack() as stack:
            for wrapper in wrappers:
                stack.enter_context(wrapper(attempt.info))
            return perform(attempt)
    finally:
        if attempt.limit and not attempt.step.is_abandoned:
            attempt.give_back_permit()


def plain(attempt: Attempt) -> Any:
    run = attempt.run
    try:
        if attempt.compensate:
            attempt.mark()
        run.verify_claim()
    except Interrupt:
        attempt.unmark()
        raise
    attempt.begin_output()
    attempt.open()
    try:
        try:
            if attempt.timeout and not attempt.is_async:
                result = _call_on_a_thread(attempt)
            elif run.state or run.app.hooks.orm:
                result = _call_in_the_host(attempt, attempt.guarding_state())
            else:
                result = attempt.call()
        finally:
            attempt.close()
            attempt.end_output()
        value, write = attempt.encode(result)
    except BaseException as error:
        attempt.fail(error)
    run.save(write)
    if run.misuse:  # the function caught it
        raise Interrupt
    return value


def _call_in_the_host(attempt: Attempt, guard: AbstractContextManager[None]) -> Any:
    orm = attempt.run.app.hooks.orm
    with committing(orm, lambda: not attempt.step.is_abandoned) if orm else nullcontext(), guard:
        return attempt.call()


def _call_on_a_thread(attempt: Attempt) -> Any:
    """A thread cannot be killed, so one that is too slow is told, and left behind."""
    assert attempt.timeout is not None
    threads = StepThreads(attempt.run.app.hooks)
    # Not on that thread, as the handler may change the state once this is over.
    with attempt.guarding_state():
        future = threads.start(lambda: _call_in_the_host(attempt, nullcontext()))
        if wait([future], attempt.timeout.total_seconds()).done:
            return future.result()
        attempt.run.left_behind += (future,)
        attempt.step.abandon()
        future.add_done_callback(lambda _: attempt.give_back_permit())
        raise attempt.timed_out()


def now(run: Run, key: str) -> datetime:
    if (stored := run.begin(key, StepKind.NOW)) is not None:
        return datetime.fromisoformat(json.loads(stored.result))
    run.verify_claim()  # its answer has the database's time
    moment = run.now.astimezone(UTC)
    run.save(run.new_step(key, StepKind.NOW, result=json.dumps(moment.isoformat())))
    return moment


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
