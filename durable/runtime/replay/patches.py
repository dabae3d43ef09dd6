"""`ctx.patched`: whether an execution takes the new path at a guard."""

import json

from durable.models import StepKind
from durable.runtime.replay.keyed import enter
from durable.runtime.replay.run import Run
from durable.runtime.replay.writes import new_step, save
from durable.values import names


async def patched(run: Run, name: str, or_stored: str | None) -> bool:
    answers = run.journal.patches.setdefault(names.name(name, "a patch's name"), [])
    key = f"patched {name} #{len(answers) + 1}"
    shipped = names.optional_name(or_stored, "or_stored")
    has_run = shipped is not None and (
        shipped in run.journal.steps or shipped == run.claim.backoff_key
    )
    if stored := await enter(run, key, StepKind.PATCHED):
        answer = has_run or stored.result == "true"
    else:
        answer = has_run or not run.journal.goes_further
        await save(run, new_step(run, key, StepKind.PATCHED, result=json.dumps(answer)))
    answers.append(answer)
    return answer
