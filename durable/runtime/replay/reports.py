"""What the log says of a run."""

import logging
from typing import Any

from durable.models.execution import SNOOZED
from durable.runtime.replay.run import Run
from durable.services.runs.outcomes import Backoff

log = logging.getLogger("durable")


def report(
    run: Run, level: int, error: BaseException | None, what: str, *args: Any, attempt: int = 0
) -> None:
    name, id_ = run.task.name, run.claim.id
    extra = {"execution_id": str(id_), "task": name, "attempt": attempt or run.journal.attempts + 1}
    log.log(level, f"%r %s {what}", name, id_, *args, exc_info=error, extra=extra)


def report_backoff(run: Run, error: BaseException | None, backoff: Backoff) -> None:
    where = "" if backoff.step_key is None else f" in step {backoff.step_key!r}"
    if backoff.failure.error_type == SNOOZED:
        return report(run, logging.DEBUG, None, "snoozes%s for %.1f s", where, backoff.delay)
    message = "failed%s, and is tried again in %.1f s"
    report(run, logging.WARNING, error, message, where, backoff.delay)
