"""Steps, sleeps and `ctx.now`."""

import json
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from durable.models import StepKind, StepStatus
from durable.runtime.replay.attempt import Attempt, Later, replay
from durable.runtime.replay.branches import Branch
from durable.runtime.replay.calls import StepCall, codec_of_call
from durable.runtime.replay.clearance import await_permit, require_claim
from durable.runtime.replay.keyed import begin
from durable.runtime.replay.run import Run
from durable.runtime.replay.writes import new_step, save
from durable.services.runs.outcomes import Stop, Suspend


async def step(run: Run, key: str, call: StepCall, kind: type[Attempt] = Attempt) -> Any:
    stored = await begin(run, key, StepKind.STEP)
    codec = codec_of_call(key, call)
    if stored is not None and stored.status != StepStatus.STARTED:
        return await replay(run, key, codec, stored)
    sequencer, position, later = run.sequencer, run.journal.position, None
    if not sequencer or (not (stored or kind.needs_a_thread(call)) and sequencer.go_alone()):
        try:
            return await kind(run, key, call, codec, position).make()
        except Later as raised:
            later = raised
        finally:
            if run.withholds_outcomes and run.journal.last_stored == key:
                run.release(Stop())
        if not sequencer:
            if isinstance(later.transition, Suspend):
                await_permit(run, later.transition)
            run.interrupt(run.released(later.transition), later.__cause__)
    branch = Branch(key, call, codec, position, None, kind)
    if later:
        branch.postpone(later)
    elif stored:
        branch.resume_backoff(run, stored)
    await sequencer.run_branches([branch], 1, was_alone=later is not None)
    if branch.has_failed:
        raise branch.outcome
    return branch.outcome


async def now(run: Run, key: str) -> datetime:
    if (stored := await begin(run, key, StepKind.NOW)) is not None:
        return datetime.fromisoformat(json.loads(stored.result))
    await require_claim(run)  # its answer has the database's time
    moment = run.guard.now.astimezone(UTC)
    await save(run, new_step(run, key, StepKind.NOW, result=json.dumps(moment.isoformat())))
    return moment


async def sleep(run: Run, key: str, when: Callable[[], datetime | timedelta]) -> None:
    """`when` is read only for a new sleep. On a replay, `due - now` may well be negative."""
    if (stored := await begin(run, key, StepKind.SLEEP)) is not None:
        if stored.deadline and stored.deadline > run.guard.now:
            run.suspend(Suspend(key))
        return
    if isinstance(until := when(), datetime):
        write, is_over = new_step(run, key, StepKind.SLEEP, deadline=until), until <= run.guard.now
    else:
        write = new_step(run, key, StepKind.SLEEP, timeout=until.total_seconds())
        is_over = not until
    if not is_over:
        run.suspend(Suspend(key, write))
    await save(run, write)
