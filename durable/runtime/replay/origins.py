"""What ties a new execution or event to the run that makes it."""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

from durable.runtime.application import Application
from durable.runtime.replay.run import CURRENT_RUN, UNDER_A_TURN, Run
from durable.services.erasure.survey import EMITTED_BY
from durable.services.events.triggers import EVENT_SEED
from durable.services.executions.options import Request
from durable.values.seeds import derived


def origin(app: Application) -> dict[str, Any]:
    """Row values that tie a new execution or event to what is happening now."""
    trace = app.hooks.trace_carrier and app.hooks.trace_carrier()
    found: dict[str, Any] = {"trace": trace} if trace else {}
    # What the default dead letter starts must not come back to it, or it might never end.
    run = CURRENT_RUN.get(None)
    if run and app.dead_letter in (run.claim.origin or {}).get("dead_letters", ()):
        found["dead_letters"] = [app.dead_letter]
    if run and run.is_under_a_turn:
        found[UNDER_A_TURN] = True
    return {"origin": found} if found else {}


def with_origin(app: Application, event: dict[str, Any], step: UUID | None) -> dict[str, Any]:
    """`step` is the seed of the step that the event commits with, if there is one."""
    own: dict[str, Any] = origin(app).get("origin", {})
    if (run := CURRENT_RUN.get(None)) and not run.task.limits.batching:  # or it is no one member's
        own[EMITTED_BY] = str(run.claim.id)  # so that erasing the emitter finds the event
    if step:
        own[EVENT_SEED] = str(derived(step, event["name"], payload=event["payload"]))
    return event | {"origin": own} if own else event


def tied_to(run: Run, wanted: Sequence[Request], step: UUID | None) -> list[Request]:
    """`step` is the seed of the step that these commit with, if there is one."""
    if step:
        for place, row in enumerate(each.row for each in wanted):
            named = (place, row["task"], row.get("entity_id"))
            row["key_seed"] = derived(step, *named, payload=row["payload"])
    return [each if each.is_plain else each._replace(invokers=run.own_ids) for each in wanted]
