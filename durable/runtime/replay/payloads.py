"""Turning what an execution was given, a payload or arguments, into those of its handler."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NoReturn

from durable.errors import InvalidValue, PermanentError
from durable.models import NOTES
from durable.runtime.replay.keyed import store_input
from durable.runtime.replay.run import Run
from durable.runtime.replay.writes import alone
from durable.services.executions.senders import sender_of
from durable.tasks import Task
from durable.values import arguments, signatures
from durable.values.codec import Codec, CodeUnready, RawJson, TypedCodec, codec_of
from durable.values.encoding import secrets
from durable.values.encoding.keys import CURRENT_KEYS
from durable.values.encoding.renames import EXCUSES, Source, excuses

Given = tuple[Sequence[Any], dict[str, Any] | None]  # the `args` after the context, and `kwargs`
_NOTHING: Given = (), None


class _SenderUnknown(Exception):
    """A worker seldom needs to know who sent a payload, and asks only then."""


async def read_payload(run: Run) -> Given:
    """Every kind of run begins with it, so it also says how the run's values are to be read."""
    try:
        given = _given(run)
    except _SenderUnknown:
        sender = await alone(run, partial(sender_of, execution=run.claim.id))
        run.claim = run.claim._replace(sender=sender or "stored")
        given = _given(run)
    # A secret may have come in the clear, from a caller without the task.
    if run.revised_payload and secrets.PREFIX in run.revised_payload:
        await store_input(run)
    return given


def _given(run: Run) -> Given:
    claim = run.claim
    CURRENT_KEYS.set(run.app.keys)
    EXCUSES.set(excuses(claim.origin, is_from_older_release=bool(claim.payload_lenient)))
    secrets.watch()
    if not run.task.signature.takes_context and any(
        step.kind not in NOTES for step in run.journal.steps.values()
    ):
        run.unreadable(
            "it has stored steps, and its handler takes no context to replay them with: "
            "name the first parameter ctx, or annotate it as a Context"
        )
    named = claim.payload and arguments.unmarked(claim.payload)
    if claim.payload_lenient and not named and not run.task.signature.takes_context:
        _block_if_shifted(run)
    if not named or "event" in (claim.origin or ()):
        return _as_payload(run, claim.payload)
    if "dead_letter" in (claim.origin or ()):
        return _as_dead_letter(run, *named)
    return _by_name(run, *named)


def is_compensation(run: Run) -> bool:
    return "compensates" in (run.claim.origin or ())


def _block_if_shifted(run: Run) -> None:
    """Release 0.2.0 gave the first parameter a context, whatever its name."""
    task, parameters = run.task, run.task.signature.parameters
    if (first := next(iter(parameters.values()), None)) is None or first.default is not first.empty:
        return
    is_addressed = _was_given_for_its_task(run) and not is_compensation(run)
    is_for_the_first = len(parameters) == 1 and is_addressed and run.claim.payload is not None
    if not is_for_the_first and signatures.is_unsaid(task.handler, first):
        run.unreadable(
            f"it comes from an older release of durable, which gave {first.name!r} a context. "
            "If that is one, name it ctx. If it takes the payload, annotate it with its type"
        )


def _as_payload(run: Run, stored: str | None) -> Given:
    task, signature = run.task, run.task.signature
    if (parameter := signature.payload) is None:
        return _NOTHING
    # An event's payload, or a step's result, is left out when it is None.
    is_left_out = stored is None and _was_given_for_its_task(run) and not is_compensation(run)
    if missing := task.missing(has_payload=not is_left_out):
        _refuse(run, f'"{task.name}" {arguments.lacking(missing)}')
    if stored is None and task.payload_is_optional:
        return _NOTHING
    codec = task.payload_codec
    is_valid = bool((source := _failed_task(run)) and source.payload_codec.is_like(codec))
    value = _read(run, codec, stored or "null", is_valid, str)
    if parameter.kind == parameter.KEYWORD_ONLY:
        return (), {parameter.name: value}
    return (value,), None


def _by_name(run: Run, stored: str, names: Collection[str], is_valid: bool = False) -> Given:
    task = run.task
    if task.limits.batching:
        run.unreadable(f'it was given arguments, and batch task "{task.name}" takes a payload')
    # Whoever gave them, the name may be right for another release.
    if unknown := set(names) - task.argument_names:
        name = f"{min(unknown)!r:.100}"
        run.unreadable(
            f'it was given the argument {name}, which "{task.name}" does not take. If that was '
            f"renamed, annotate its parameter with Annotated[..., Was({name})]. If it is no longer "
            "needed, keep the parameter until such executions have ended"
        )
    return task.signature.spread(
        _read(run, task.arguments_codec, stored, is_valid, arguments.marked)
    )


def _as_dead_letter(run: Run, stored: str, names: Collection[str]) -> Given:
    """It gets those of the failed execution's arguments that it names, or else a payload."""
    task, source = run.task, _failed_task(run)
    if not task.limits.batching and (taken := task.argument_names.intersection(names)):
        is_valid = source is not None and all(
            codec_of(source.handler, name).is_like(codec_of(task.handler, name)) for name in taken
        )
        return _by_name(run, arguments.only(stored, taken), taken, is_valid)
    # A lone argument is a payload, to a dead letter that was written for the same type.
    first, codec = source and source.signature.payload, task.payload_codec
    is_same = source and source.payload_codec.is_like(codec) and isinstance(codec, TypedCodec)
    if source and first and is_same and [*names] == [first.name]:
        given = _read(run, source.arguments_codec, stored, True, arguments.marked)
        return [given[first.name]], None
    return _as_payload(run, stored if names else None)


def _read(run: Run, codec: Codec, stored: str, is_valid: bool, form: Callable[[str], str]) -> Any:
    """One that `is_valid` has been through these validators, and a second time might change it."""
    is_valid = is_valid or run.claim.payload_checked
    try:
        if is_valid and is_compensation(run):  # it may ask for only a part of its step's result
            text, value = codec.load(stored, classes=True, doubted=[Source.INSTANCE])
        elif is_valid:
            text, value = codec.load(stored)
        else:
            what, has_passed = f'the payload of "{run.task.name}"', run.journal.has_begun
            is_addressed = _was_given_for_its_task(run)
            text, value = codec.accept(
                stored, what, has_passed=has_passed, is_addressed=is_addressed
            )
    except InvalidValue as error:
        why = f"the payload {error}" if is_valid else str(error)
        _refuse(run, why, isinstance(error, CodeUnready))
    if not run.claim.payload_checked:
        _refuse_unknown_key(run, codec, stored, value)
    if text != stored:
        run.revised_payload = form(text)
    return value


def _refuse(run: Run, why: str, is_sound: bool = False) -> NoReturn:
    # If it suited some code once, the fault is the deploy's and not the caller's.
    if is_sound or run.claim.payload_checked or run.journal.has_begun:
        run.unreadable(why)
    raise PermanentError(why) from None


def _failed_task(run: Run) -> Task[..., Any] | None:
    """For a dead letter, the task whose payload it has."""
    failed = run.claim.origin and run.claim.origin.get("dead_letter")
    return run.app.tasks.get(failed["task"]) if failed else None


def _was_given_for_its_task(run: Run) -> bool:
    return {"event", "dead_letter"}.isdisjoint(run.claim.origin or ())


def _refuse_unknown_key(run: Run, codec: Codec, stored: str, value: Any) -> None:
    """The check that a caller makes if it has the task. What no caller gave for it is exempt."""
    if run.journal.has_begun or not _was_given_for_its_task(run):
        return
    what, claim = f'the payload of "{run.task.name}"', run.claim
    if (refusal := codec.unknown_key(RawJson(stored), value, what)) is None:
        return
    if (sender := claim.sender) is None:
        raise _SenderUnknown
    if sender == "parent":  # its code may just be newer, and a failure would undo its steps
        run.unreadable(str(refusal))
    if sender == "caller":
        raise PermanentError(f"{refusal}. If a newer release has the field, retry once that runs")
