"""What a run sends through its writer's door, and what it makes of the replies."""

import threading
from collections.abc import Callable
from typing import TypeVar, Unpack

import sqlalchemy as sa

from durable.models import StepKind
from durable.runtime.replay.door import BULKY, Alone
from durable.runtime.replay.driver import reply_to
from durable.runtime.replay.run import Interrupt, Run
from durable.services.executions.fence import Fence, Verdict
from durable.services.runs.outcomes import Block
from durable.services.steps.save import (
    Attachment,
    NewStep,
    Saved,
    StepDetails,
    StepWrite,
    StoredStep,
)

T = TypeVar("T")


def new_step(
    run: Run, key: str, kind: StepKind, *attached: Attachment, **details: Unpack[StepDetails]
) -> StepWrite:
    step: NewStep = {"key": key, "kind": kind, "position": run.journal.position, **details}
    return StepWrite(run.fence, step, attached)


async def save(run: Run, write: StepWrite) -> None:
    """Returns once the step is durable."""
    if run.is_dry:
        return
    if run.behind:
        await catch_up(run)
    if not run.rounds:
        note_saved(run, write.step, await reply_to(write))
    elif not (await run.rounds.save(run, write)).is_stored:
        run.obey_the_stop()


async def save_behind(run: Run, write: StepWrite) -> None:
    """For a step that has no effect outside its own commit, so a replay may as well make it.

    The handler's body goes on meanwhile. Whatever it does next through us waits for this.
    """
    if run.sequencer:  # it holds no thread, so it may as well wait
        return await save(run, write)
    await catch_up(run)
    run.behind, run.guard.verified_at = run.writer.submit(write), 0.0
    run.journal.note_written(write.step)
    if write.weight > BULKY:  # or thousands of large values might pile up in memory
        await reply_to(run.behind)


async def catch_up(run: Run) -> None:
    """Wait for the step that was written behind, and interrupt the handler if it was refused."""
    if not (behind := run.behind):
        return
    is_fresh = not behind.is_kept
    saved = await reply_to(behind)
    if run.thread not in (None, threading.get_ident()):
        return  # the handler may have sent another by now, so `run.behind` is for it to clear
    run.behind = None
    run.guard.note_reply(saved)
    if not is_fresh:  # the reply has been lying here, and a cancel may have come since
        run.guard.verified_at = 0.0
    if not saved.is_stored and run.outcome is None:  # or else it is unwinding already
        run.obey_the_stop()


def note_saved(run: Run, step: NewStep, saved: Saved) -> None:
    run.guard.note_reply(saved)
    if not saved.is_stored:
        run.obey_the_stop()
    run.journal.note_written(step)


def accept(run: Run, key: str, answer: StoredStep | Verdict) -> StoredStep:
    """The step that a write has decided, unless it was refused."""
    if isinstance(answer, Verdict):
        run.guard.hear(answer)
        run.obey_the_stop()
    run.journal.note(key, answer)
    return answer


async def alone(run: Run, action: Callable[[sa.Connection], T], *, insists: bool = False) -> T:
    """Call `action` in a transaction of its own, again and again while it raises Busy.

    It gives up when the run is interrupted or, if it `insists`, only when the claim is lost.
    """
    await catch_up(run)  # first, or the run would hold a connection while it waits
    write = Alone(action, lambda: not (run.guard.gone if insists else run.is_over))
    reply = await reply_to(write)
    run.guard.verified_at = 0.0  # the action may have cancelled this very execution
    if isinstance(reply, Block):
        run.release(reply)  # the claim is kept until then, so that running branches are stored
    if reply is None:
        run.check()
        raise Interrupt
    return reply[0]


async def amend(
    run: Run, change: Callable[[sa.Connection, Fence], Verdict], *, insists: bool = False
) -> None:
    """Change what is stored already."""
    fence = run.fence
    if run.is_dry:
        return
    if await alone(run, lambda conn: change(conn, fence), insists=insists) is Verdict.GONE:
        run.guard.stop(gone=True)
        run.check()
