"""`ctx.publish`, `ctx.set_progress` and `ctx.progress`."""

import time
from typing import Any

from durable.errors import InvalidValue, UsageError
from durable.runtime.replay.run import Interrupt, Run
from durable.runtime.replay.transactions import OPEN_TRANSACTION
from durable.services.steps.output import Progress, items_behind_progress, progress_of_step
from durable.values.codec import PLAIN

MAX_ITEM_BYTES, MAX_PROGRESS_BYTES = 64 * 1024, 8 * 1024
_MOST_UNSTORED = 512 * 1024  # characters, past which `publish` waits for the database


def publish(run: Run, value: Any) -> None:
    step = run.step_for("publish")
    text = _encoded(run, value, "a published value", MAX_ITEM_BYTES)
    if run.is_dry:
        return
    outbox = run.open_outbox()
    if step is None:
        if not outbox.mark("stream", run.position_reached):
            return outbox.skip(text)
        run.show_skipped()
    else:
        _load_resumable(run, step.key)
    if outbox.add_item(step.key if step else None, text):
        run.writer.send_output(outbox)
    if outbox.weight > _MOST_UNSTORED:
        run.flush_output()


def set_progress(run: Run, value: Any) -> None:
    step = run.step_for("set_progress")
    text = _encoded(run, value, "the progress", MAX_PROGRESS_BYTES)
    if run.is_dry:
        return
    outbox = run.open_outbox()
    if step is None:
        if not (mark := outbox.mark("progress", run.position_reached)):
            return outbox.skip(Progress(text, None))
        outbox.add_progress(Progress(text, None, mark))
    elif OPEN_TRANSACTION.get():
        outbox.held_back[step.key] = Progress(text, step.key)
    else:
        outbox.step_progress[step.key] = text
        outbox.add_progress(Progress(text, step.key))
    run.flush_output()


def progress(run: Run) -> Any:
    if (step := run.step_for("progress")) is None:
        raise UsageError(
            "ctx.progress is what a step's own function last stored, so read it inside that "
            "function. For the execution's latest progress, use app.get_execution()"
        )
    outbox, key = run.open_outbox(), step.key
    if key not in outbox.step_progress and run.claim.runs > 1:
        outbox.step_progress[key] = run.writer.alone(
            run, lambda conn: progress_of_step(conn, run.claim.id, key)
        )
    text = held.value if (held := outbox.held_back.get(key)) else outbox.step_progress.get(key)
    if text is None:
        return None
    _load_resumable(run, key)
    if items := outbox.resumable.get(key):  # it resumes, so what it published up to there stands
        outbox.resumable[key] = ()
        outbox.add_progress(Progress(text, key), items)
        run.flush_output()
    return run.decode(key, PLAIN, text).value


def _load_resumable(run: Run, key: str) -> None:
    """Before this try's first item removes them, as it may only then read its progress."""
    outbox, claim = run.open_outbox(), run.claim
    if outbox.is_restarting(key) and key not in outbox.resumable:
        outbox.resumable[key] = run.writer.alone(
            run, lambda conn: items_behind_progress(conn, claim.id, claim.generation, key)
        )


def _encoded(run: Run, value: Any, what: str, most: int) -> str:
    if (step := run.current_step) and step.is_abandoned:
        raise Interrupt
    run.catch_up()  # the value may tell of that step, and no replay would take it back
    if run.gone or (run.outcome and not step):  # it has lost its claim, or caught its interrupt
        run.check()
    run.active_at = time.monotonic()
    with run.app.keys.in_use():  # a thread that a step has started has no context
        text = PLAIN.store(value, what, classes=True).text
    if len(text) > most // 4 and (size := len(text.encode())) > most:
        raise InvalidValue(
            f"{what} takes {size:,} bytes, over the limit of {most // 1024} KiB: "
            "split it, or keep it elsewhere and pass a reference"
        )
    return text
