"""What every keyed call begins with: finding its stored step, or getting leave to do new work."""

import json
import threading
import time
from typing import Any

from durable.errors import InvalidValue, UsageError
from durable.models import BlockedBy, StepKind, StepStatus
from durable.runtime.replay import output
from durable.runtime.replay.app_calls import Record
from durable.runtime.replay.clearance import yield_to_shutdown
from durable.runtime.replay.driver import Blocking, reply_to
from durable.runtime.replay.run import CURRENT_RUN, Run
from durable.runtime.replay.state import STATE_KEY
from durable.runtime.replay.writes import alone, amend, catch_up, new_step, save
from durable.services.runs.claim import DEFERRED
from durable.services.runs.load import load_result
from durable.services.runs.outcomes import Requeue, Stop
from durable.services.steps.amend import forget_steps, revise_payload, revise_result
from durable.services.steps.save import StoredStep
from durable.values import names
from durable.values.codec import Codec, Stored

MAX_STEPS = 100_000
_UNDECIDED = (StepStatus.STARTED, StepStatus.WAITING)


async def begin(run: Run, key: str, kind: StepKind) -> StoredStep | None:
    """Open a keyed call, and return what an earlier run stored for it."""
    stored, journal = await enter(run, names.name(key, "a step's key"), kind), run.journal
    journal.last_failure = None
    if stored is None or stored.status in _UNDECIDED:
        if journal.history or run.claim.last_try:
            await admit(run, key, stored)
        if stored is None or stored.status == StepStatus.STARTED:
            yield_to_shutdown(run)
    journal.position = journal.next_position() if stored is None else stored.position
    return stored


async def enter(run: Run, key: str, kind: str) -> StoredStep | None:
    """Take the key, and store whatever the handler has done since its last keyed call."""
    # A wait has no outside effect, so it may begin while the previous write is still committing.
    if run.behind and kind != StepKind.WAIT_FOR_EVENT:
        await catch_up(run)
    run.check()
    _refuse_a_misplaced_call(run, key, kind)
    journal = run.journal
    journal.reached.add(key)
    if run.sequencer:
        run.sequencer.enter(key, kind)
    run.guard.active_at = time.monotonic()
    objection = orm.objection() if (orm := run.app.hooks.orm) else None
    if callable(objection):
        objection = await reply_to(Blocking(objection))
    refusal = objection and UsageError(f'the handler came to step "{key}" {objection}')
    if CURRENT_RUN.get(run).app_calls:  # even if refused, or each blocked try would repeat them
        await _store_app_calls(run, key)
    if refusal:
        raise refusal
    if run.state or run.revised_payload is not None:
        await store_input(run)
    if run.outbox:
        await output.store(run, is_replay=key in journal.steps or key == run.claim.backoff_key)
    if (stored := journal.steps.get(key)) is None:
        if len(journal.steps) >= MAX_STEPS:
            raise UsageError(
                f"an execution holds at most {MAX_STEPS:,} steps: hand the rest to a child"
            )
        return None
    if stored.kind != kind:
        run.unreadable(f'step "{key}" was stored by ctx.{stored.kind}, and is now a ctx.{kind}')
    return await fetch(run, key)


def _refuse_a_misplaced_call(run: Run, key: str, kind: str) -> None:
    if run.is_batch:
        raise UsageError(
            f"a batch task cannot call ctx.{kind}, as its members are not always retried "
            "together: of the keyed calls it has only sleep and sleep_until"
        )
    if step := run.open_steps.current:
        raise UsageError(
            f'ctx.{kind}("{key}") was called inside step "{step.key}", which a '
            "replay skips: move the call out into the handler"
        )
    if run.thread not in (None, threading.get_ident()):
        raise UsageError(
            f'ctx.{kind}("{key}") was called from another thread than the handler\'s, so its '
            "order would depend on timing: use ctx.parallel to run steps side by side"
        )
    if key in run.journal.reached:
        raise UsageError(
            f'the key "{key}" is used twice in one run: give each call its own, such as '
            f'f"{key}-{{index}}" in a loop'
        )


async def _store_app_calls(run: Run, key: str) -> None:
    current = CURRENT_RUN.get(run)  # for a member of a batch, the run of the whole batch
    if not (calls := current.app_calls) or not calls.unstored:
        return
    if current is not run:
        raise UsageError(
            f"a batch task called {calls.unstored[0][0].what} before a sleep, and would call "
            "it again afterwards: give the call a dedupe_key, or make it after the last sleep"
        )
    raced = bool(run.sequencer and run.sequencer.has_other_tasks)
    if record := calls.take_record(key, raced=raced, is_going_on=run.misuse is None):
        await _save_calls(run, record)


async def store_last_app_calls(run: Run, *, is_blocked: bool) -> None:
    """Those that no keyed call has stored, in a run that another may resume."""
    if run.app_calls and (record := run.app_calls.take_last_record(is_blocked=is_blocked)):
        await _save_calls(run, record)


async def _save_calls(run: Run, record: Record) -> None:
    # A fork may hold the records of 0.2.0, whose keys have a dot there.
    key = f"calls {run.claim.runs}:{record.content['number']}"
    write = new_step(run, key, StepKind.CALLS, result=json.dumps(record.content))
    write.step["position"] = record.position
    await save(run, write)


async def store_input(run: Run) -> None:
    """What validation filled in. It is left until another run may follow, as few do."""
    if run.state and (state := run.state.unsaved) is not None:
        await save(run, new_step(run, STATE_KEY, StepKind.STATE, result=state))
        run.state.unsaved = None
    if (payload := run.revised_payload) is not None:
        await amend(run, lambda conn, fence: revise_payload(conn, fence, payload))
        run.revised_payload = None


async def admit(run: Run, key: str, stored: StoredStep | None = None) -> None:
    """Interrupt the handler unless this call, which has no outcome yet, may go ahead."""
    # A last try starts a step in doubt at once, as a replayed failure may get its call cancelled.
    if run.sequencer and not (run.claim.last_try and stored and stored.is_in_doubt):
        await run.sequencer.await_replay()
    if run.claim.last_try and (stored is None or stored.status == StepStatus.WAITING):
        if run.sequencer:
            await run.sequencer.await_the_others()
        run.release(Stop())
    if stored is None and (history := run.journal.history):
        if run.task.strict_replay and history.has_diverged:
            run.block(BlockedBy.DIVERGENCE, history.divergence(key))
        if stale := history.passed_over_answers():
            await amend(run, lambda conn, fence: forget_steps(conn, fence, stale))
            for forgotten in stale:
                del run.journal.steps[forgotten]
    if run.is_dry:
        run.release(Requeue())


async def fetch(run: Run, key: str) -> StoredStep:
    """A stored step with its result. A large one is read only now, and is not kept in memory."""
    if (step := run.journal.steps[key]).result != DEFERRED:
        return step
    if (result := await alone(run, lambda conn: load_result(conn, run.claim.id, key))) is None:
        run.release(Requeue())  # a failover has lost it
    return step._replace(result=result)


async def load(run: Run, key: str, codec: Codec, step: StoredStep) -> Any:
    """A step's result. What a changed class has added to it is stored before it is used."""
    text, value = decode(run, key, codec, step.result)
    if text != step.result:
        await revise(run, key, text, step.detail)
    return value


def decode(run: Run, key: str, codec: Codec, text: str, *, classes: bool = True) -> Stored:
    try:
        return codec.load(text, classes=classes)
    except InvalidValue as error:
        run.unreadable(f'step "{key}" {error}')


async def revise(run: Run, key: str, text: str, detail: dict[str, Any] | None) -> None:
    await amend(run, lambda conn, fence: revise_result(conn, fence, key, text, detail))
