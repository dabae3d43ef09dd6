"""Tying an event to the execution that emits it."""

from typing import Any

from durable.runtime.application import Application
from durable.runtime.replay.run import CURRENT_RUN, origin
from durable.services.erasure.survey import EMITTED_BY


def event_origin(app: Application) -> dict[str, Any]:
    """As `origin`, with the emitter, so that erasing that one finds the event."""
    run = CURRENT_RUN.get(None)
    if run is None or run.task.limits.batching:  # a batch's event is no one member's
        return origin(app)
    return {"origin": origin(app).get("origin", {}) | {EMITTED_BY: str(run.claim.id)}}
