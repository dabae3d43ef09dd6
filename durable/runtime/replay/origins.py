"""What ties a new execution or event to the run that makes it."""

from collections.abc import Collection, Sequence
from typing import Any
from uuid import UUID

from durable.errors import UsageError
from durable.runtime.application import Application
from durable.runtime.replay.run import CURRENT_RUN, Run
from durable.runtime.replay.writes import alone
from durable.services.entities.circles import own_line
from durable.services.erasure.survey import EMITTED_BY
from durable.services.events.triggers import EVENT_SOURCE
from durable.services.executions.options import Request
from durable.values.seeds import Source, derived

UNDER_A_TURN = "under_a_turn"  # a key of `origin`


def is_under_a_turn(run: Run) -> bool:
    """It is a call to an entity, or descends from one."""
    return bool(run.claim.turn or UNDER_A_TURN in (run.claim.origin or ()))


async def refuse_own_line(
    run: Run, targets: Collection[UUID], new_call: tuple[str, str] | None = None
) -> None:
    if not (is_under_a_turn(run) and (targets or new_call)):
        return
    if held := await alone(run, lambda conn: own_line(conn, run.claim.id, targets, new_call)):
        raise UsageError(
            f'this waits for a later call to {held[0]} "{held[1]}", which cannot start until '
            "the current call has ended: invoke it without waiting, or call its code directly"
        )


def seed_for(run: Run, key: str) -> Source | None:
    """For a keyed call that starts other work."""
    if run.claim.may_replace_children:
        return None  # or a new child would get the keys of one that has been refunded
    return run.claim.seed, run.claim.generation, run.claim.redos, key


def origin(app: Application) -> dict[str, Any]:
    """Row values that tie a new execution or event to what is happening now."""
    trace = app.hooks.trace_carrier and app.hooks.trace_carrier()
    found: dict[str, Any] = {"trace": trace} if trace else {}
    # What the default dead letter starts must not come back to it, or it might never end.
    run = CURRENT_RUN.get(None)
    if run and app.dead_letter in (run.claim.origin or {}).get("dead_letters", ()):
        found["dead_letters"] = [app.dead_letter]
    if run and is_under_a_turn(run):
        found[UNDER_A_TURN] = True
    return {"origin": found} if found else {}


def with_origin(app: Application, event: dict[str, Any], step: Source | None) -> dict[str, Any]:
    """`step` names the step that the event commits with, if there is one."""
    own: dict[str, Any] = origin(app).get("origin", {})
    if (run := CURRENT_RUN.get(None)) and not run.task.limits.batching:  # or it is no one member's
        own[EMITTED_BY] = str(run.claim.id)  # so that erasing the emitter finds the event
    if step:
        own[EVENT_SOURCE] = step
    return event | {"origin": own} if own else event


def tied_to(run: Run, wanted: Sequence[Request], step: Source | None) -> list[Request]:
    """`step` names the step that these commit with, if there is one."""
    if step:
        for place, row in enumerate(each.row for each in wanted):
            named = (place, row["task"], row.get("entity_id"))
            row["key_seed"] = derived(*step, *named, payload=row["payload"])
    return [each if each.is_plain else each._replace(invokers=run.own_ids) for each in wanted]
