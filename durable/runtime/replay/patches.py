"""`ctx.patched`: whether an execution takes the new path at a guard."""

from durable.models import StepKind
from durable.runtime.replay.run import Run
from durable.values import names


def patched(run: Run, name: str, or_stored: str | None) -> bool:
    answers = run.patches.setdefault(names.name(name, "a patch's name"), [])
    key = f"patched {name} #{len(answers) + 1}"
    shipped = names.optional_name(or_stored, "or_stored")
    has_run = shipped is not None and (shipped in run.steps or shipped == run.claim.backoff_key)
    if stored := run.enter(key, StepKind.PATCHED):
        answer = has_run or stored.result == "true"
    else:
        answer = has_run or not (run.history and run.history.goes_further)
        run.save_note(key, StepKind.PATCHED, answer)
    answers.append(answer)
    return answer
