"""`ctx.publish`, `ctx.set_progress` and `ctx.progress`."""

import threading
import time
from typing import Any

from durable.errors import InvalidValue, UsageError
from durable.runtime.replay import writes
from durable.runtime.replay.driver import reply_to
from durable.runtime.replay.outbox import Outbox
from durable.runtime.replay.run import Interrupt, Run
from durable.runtime.replay.writes import alone
from durable.services.steps.output import (
    Progress,
    handlers_items,
    items_behind_progress,
    progress_of_step,
)
from durable.values.codec import PLAIN

MAX_ITEM_BYTES, MAX_PROGRESS_BYTES = 64 * 1024, 8 * 1024
_MOST_UNSTORED = 512 * 1024  # characters, past which `publish` waits for the database
_creation = threading.Lock()


def outbox_of(run: Run) -> Outbox:
    if run.is_batch:
        raise UsageError("a batch has no stream or progress of its own: use one of ctx.members")
    with _creation:
        run.outbox = run.outbox or Outbox(run.claim)
    return run.outbox


async def flush(run: Run) -> None:
    """Returns once all that has been published or reported is stored."""
    if run.outbox and not run.outbox.is_empty:
        run.guard.hear(await reply_to(run.outbox))


async def _send(run: Run) -> None:
    """As `flush`, except that the event loop cannot wait."""
    if not run.writer.loop.is_current:
        await flush(run)
    elif run.outbox:
        run.writer.submit(run.outbox).then(run.guard.hear)


async def load_shown(run: Run) -> None:
    """Before the handler, as `publish` cannot wait for a read on the event loop."""
    claim = run.claim
    if not claim.shown.stream_mark or run.is_dry or claim.last_try:  # a refused read would end it
        return
    if (outbox := outbox_of(run)).follows_a_failure:
        outbox.shown = await alone(run, lambda it: handlers_items(it, claim.id, claim.generation))


async def preload(run: Run, key: str) -> None:
    """What a step's function may ask for on the event loop, where it cannot wait for a read."""
    await _load_resumable(run, outbox_of(run), key)


def _position(run: Run) -> int:
    return run.sequencer.position if run.sequencer else run.journal.position


async def store(run: Run, *, is_replay: bool) -> None:
    """The handler has come to a keyed call or to its end, which shows whether it was replaying."""
    outbox_of(run).decide_skipped(is_replay=is_replay)
    await flush(run)


async def publish(run: Run, value: Any) -> None:
    step = run.step_for("publish")
    outbox = await _ready_outbox(run)
    text = _encoded(run, value, "a published value", MAX_ITEM_BYTES)
    if outbox is None:
        return
    if step:
        await _load_resumable(run, outbox, step.key)
    if outbox.add_item(step.key, text) if step else outbox.offer_item(_position(run), text):
        run.writer.submit(outbox)
    if outbox.weight > _MOST_UNSTORED:
        await _send(run)


async def set_progress(run: Run, value: Any) -> None:
    step = run.step_for("set_progress")
    outbox = await _ready_outbox(run)
    text = _encoded(run, value, "the progress", MAX_PROGRESS_BYTES)
    if outbox is None:
        return
    if step is None:
        if not outbox.offer_progress(_position(run), text):
            return
    elif step.is_transaction:
        outbox.held_back[step.key] = Progress(text, step.key)
    else:
        outbox.step_progress[step.key] = text
        outbox.add_progress(step.key, text)
    await _send(run)


async def progress(run: Run) -> Any:
    if (step := run.step_for("progress")) is None:
        raise UsageError(
            "ctx.progress is what a step's own function last stored, so read it inside that "
            "function. For the execution's latest progress, use app.get_execution()"
        )
    outbox, key = outbox_of(run), step.key
    await _load_progress(run, outbox, key)
    text = held.value if (held := outbox.held_back.get(key)) else outbox.step_progress.get(key)
    if text is None:
        return None
    await _load_resumable(run, outbox, key)
    if items := outbox.resumable.get(key):  # it resumes, so what it published up to there stands
        outbox.resumable[key] = ()
        outbox.add_progress(key, text, items)
        await _send(run)
    try:
        return PLAIN.load(text, classes=True).value
    except InvalidValue as error:
        run.unreadable(f'step "{key}" {error}')


async def _load_progress(run: Run, outbox: Outbox, key: str) -> None:
    if key not in outbox.step_progress and run.claim.shown.has_progress:
        stored = await alone(run, lambda conn: progress_of_step(conn, run.claim.id, key))
        outbox.step_progress[key] = stored


async def _load_resumable(run: Run, outbox: Outbox, key: str) -> None:
    """Before this try's first item removes them, as it may only then read its progress."""
    await _load_progress(run, outbox, key)
    if outbox.step_progress.get(key) and outbox.is_restarting(key) and key not in outbox.resumable:
        id_, generation = run.claim.id, run.claim.generation
        items = await alone(run, lambda conn: items_behind_progress(conn, id_, generation, key))
        outbox.resumable[key] = items


async def _ready_outbox(run: Run) -> Outbox | None:
    """A value may tell of the last step, so it must not outlive that. None in a dry run."""
    if (step := run.open_steps.current) and step.is_abandoned:
        raise Interrupt
    as_of = time.monotonic()  # first, so that the step is no older than any value made by then
    last_stored = run.journal.last_stored  # before the wait, as one written behind is noted early
    await writes.catch_up(run)
    has_caught_an_interrupt = run.outcome and not step
    if run.guard.gone or has_caught_an_interrupt:
        run.check()
    run.guard.active_at = time.monotonic()
    if run.is_dry:
        return None
    outbox = outbox_of(run)
    outbox.depend_on(last_stored, as_of)
    return outbox


def _encoded(run: Run, value: Any, what: str, most: int) -> str:
    with run.app.keys.in_use():  # a thread that a step has started has no context
        text = PLAIN.store(value, what, classes=True).text
    if len(text) > most // 4 and (size := len(text.encode())) > most:
        raise InvalidValue(
            f"{what} takes {size:,} bytes, over the limit of {most // 1024} KiB: "
            "split it, or keep it elsewhere and pass a reference"
        )
    return text
