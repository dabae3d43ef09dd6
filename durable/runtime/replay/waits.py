"""Keyed calls that wait: for results, for events, or for the first of several."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Generic, TypeVar
from uuid import UUID

from durable.errors import ExecutionNotFound, InvalidValue, UsageError, WaitTimeout
from durable.models import StepKind, StepStatus
from durable.runtime.replay.driver import reply_to
from durable.runtime.replay.handle import id_in, task_of, unsuccessful
from durable.runtime.replay.keyed import begin, decode, load, revise
from durable.runtime.replay.origins import refuse_own_line
from durable.runtime.replay.run import Run
from durable.runtime.replay.writes import accept, catch_up, new_step, save, save_behind
from durable.services.events.consume import Interest
from durable.services.runs.outcomes import Park, Suspend
from durable.services.steps import parking
from durable.services.steps.save import Attachment, StoredStep
from durable.services.steps.subscribe import insert_subscriptions
from durable.services.steps.wait import Answer, Undecided, Wait
from durable.sql.expressions import seconds
from durable.values import matching, names
from durable.values.codec import PLAIN, Codec, codec_for
from durable.values.durations import Duration, moment, optional_duration, spell
from durable.values.names import ExecutionRef

T = TypeVar("T", covariant=True)
TIMEOUT = "timeout"
_SHORT_HISTORY = 20  # steps


@dataclass(eq=False)
class EventSubscription(Generic[T]):
    """What `ctx.subscribe` returns: a branch for one `ctx.wait_for_any`."""

    _interest: Interest
    _codec: Codec = field(repr=False)
    closed: bool = False


@dataclass(frozen=True)
class Winner:
    """How a race ended. `key` names the branch, or is "timeout"."""

    key: str
    _outcome: Any = field(repr=False)

    def result(self) -> Any:
        """The event's payload or the execution's result. Raises its failure, or WaitTimeout."""
        return unwrapped(self._outcome)


def unwrapped(outcome: Any) -> Any:
    if isinstance(outcome, Exception):  # a stored value never is one
        raise outcome
    return outcome


def time_limit(run: Run, key: str, timeout: Duration | None) -> timedelta | None:
    """A stored wait has its deadline. On a replay, `due - now` may well be negative."""
    if key in run.journal.steps and isinstance(timeout, timedelta):
        return max(timeout, timedelta(0))
    return optional_duration(timeout, "timeout")


def _interest(
    key: str, event: str, match: Mapping[str, Any] | None, since: datetime | None, returns: Any
) -> EventSubscription[Any]:
    wanted = Interest(key, matching.pattern(event, match), since and moment(since, "since"))
    return EventSubscription(wanted, PLAIN if returns is None else codec_for(returns))


async def subscribe(
    run: Run,
    key: str,
    event: str,
    match: Mapping[str, Any] | None,
    since: datetime | None,
    returns: Any,
) -> EventSubscription[Any]:
    stored = await begin(run, key, StepKind.SUBSCRIBE)
    subscription = _interest(key, event, match, since, returns)
    if stored is None:
        row = Attachment(insert_subscriptions, [subscription._interest.row(run.claim.id)])
        kind, result = StepKind.SUBSCRIBE, json.dumps(event)
        await save(run, new_step(run, key, kind, row, result=result, adds_dependents=True))
    return subscription


async def wait_for_event(
    run: Run,
    key: str,
    event: str,
    match: Mapping[str, Any] | None,
    since: datetime | None,
    returns: Any,
    timeout: Duration | None,
) -> Any:
    kind, limit = StepKind.WAIT_FOR_EVENT, time_limit(run, key, timeout)
    stored = await begin(run, key, kind)
    wanted = _interest(key, event, match, since, returns)
    interest, loaded = wanted._interest, run.loaded_event
    if stored is None and limit != timedelta(0) and _is_worth_parking(run, interest):
        wait = Wait(run.fence, key, run.journal.position, kind, seconds(limit), {event: interest})
        run.suspend(Park(key, parking.opening(wait, interest), run.claim.due_at))
    if stored and loaded and (loaded.key, loaded.source_id) == (key, interest.pattern.fingerprint):
        stored = loaded.decide(stored, event)
        await save_behind(run, parking.acceptance(run.fence, stored, loaded))
    step = await _decided(run, key, kind, stored, limit, {event: interest})
    return unwrapped(await outcome_of(run, key, step, limit, wanted))


def _is_worth_parking(run: Run, interest: Interest) -> bool:
    """Looking first would hold the thread for two commits, and mostly find nothing.

    If the event is there after all, parking costs a replay. That is dear for a long history, and
    likely for a loop that is working through its events.
    """
    if run.claim.generation > 1 or len(run.journal.steps) > _SHORT_HISTORY:
        return False
    name = interest.pattern.event
    return not any(
        name in (step.detail or {}).get("events", ()) for step in run.journal.steps.values()
    )


async def wait_for_result(
    run: Run, key: str, execution: ExecutionRef, timeout: Duration | None
) -> Any:
    kind, limit = StepKind.WAIT_FOR_RESULT, time_limit(run, key, timeout)
    stored = await begin(run, key, kind)
    step = await _decided(run, key, kind, stored, limit, {key: target_of(run, execution)})
    return unwrapped(await outcome_of(run, key, step, limit, execution))


async def wait_for_all(
    run: Run,
    key: str,
    executions: Iterable[ExecutionRef],
    timeout: Duration | None,
    return_exceptions: bool,
    mapped: frozenset[UUID] = frozenset(),
) -> list[Any]:
    kind, limit = StepKind.WAIT_FOR_ALL, time_limit(run, key, timeout)
    stored = await begin(run, key, kind)
    targets = [(target_of(run, execution), execution) for execution in executions]
    step = await _decided(
        run, key, kind, stored, limit, {str(id_): id_ for id_, _ in targets}, mapped
    )
    if step.status != StepStatus.COMPLETED:
        raise await outcome_of(run, key, step, limit, None)
    results = await gathered_outcomes(run, key, step, targets)
    if not return_exceptions:
        for each in results:
            unwrapped(each)
    return results


async def gathered_outcomes(
    run: Run, key: str, step: StoredStep, targets: Sequence[tuple[UUID, ExecutionRef]]
) -> list[Any]:
    """Each target's result, or the exception that stands for it."""
    gathered, outcomes, is_revised = json.loads(step.result), [], False
    for id_, execution in targets:
        if (member := gathered.get(str(id_))) is None:
            run.unreadable(f'step "{key}" did not wait for execution {id_}')
        if member["status"] != StepStatus.COMPLETED:
            error = unsuccessful(run.app, id_, member["status"], member["result"])
            outcomes.append(run.journal.note_failure(key, error))
            continue
        codec = run.app.result_codec(task_of(execution, member["task"]))
        text, value = decode(run, key, codec, copied := json.dumps(member["result"]))
        if text != copied:
            member["result"], is_revised = json.loads(text), True
        outcomes.append(value)
    if is_revised:
        await revise(run, key, json.dumps(gathered), step.detail)
    return outcomes


async def wait_for_any(
    run: Run,
    key: str,
    branches: Mapping[str, EventSubscription[Any] | ExecutionRef],
    timeout: Duration | None,
) -> Winner:
    kind, limit = StepKind.WAIT_FOR_ANY, time_limit(run, key, timeout)
    stored = await begin(run, key, kind)
    if not isinstance(branches, Mapping):
        raise UsageError(f'wait_for_any "{key}" takes a dict of named branches')
    if TIMEOUT in branches:
        raise UsageError(f'wait_for_any "{key}" has a branch named "timeout": rename it')
    open_branches: dict[str, UUID | Interest] = {}
    for name, branch in branches.items():
        names.name(name, "a branch's name")
        if not isinstance(branch, EventSubscription):
            open_branches[name] = target_of(run, branch)
        elif not branch.closed:
            open_branches[name] = branch._interest
    if not open_branches and stored is None:
        raise UsageError(f'wait_for_any "{key}" has no open branch')
    step = await _decided(run, key, kind, stored, limit, open_branches)
    for branch in branches.values():
        if isinstance(branch, EventSubscription):
            branch.closed = True
    name = (step.detail or {}).get("branch", TIMEOUT)
    outcome = await outcome_of(run, key, step, limit, branches.get(name))
    if isinstance(outcome, ExecutionNotFound):
        raise outcome
    return Winner(name, outcome)


def target_of(run: Run, execution: ExecutionRef) -> UUID:
    if (target := id_in(run.app, execution)) == run.claim.id:
        raise UsageError("an execution cannot wait for its own result")
    return target


async def _decided(
    run: Run,
    key: str,
    kind: StepKind,
    stored: StoredStep | None,
    limit: timedelta | None,
    branches: dict[str, UUID | Interest],
    mapped: frozenset[UUID] = frozenset(),
) -> StoredStep:
    if stored is not None and stored.status != StepStatus.WAITING:
        return stored
    wait = Wait(run.fence, key, run.journal.position, kind, seconds(limit), branches, None, mapped)
    return await evaluate(run, wait)


async def evaluate(run: Run, wait: Wait) -> StoredStep:
    targets = [on for on in wait.branches.values() if isinstance(on, UUID)]
    is_race = wait.kind == StepKind.WAIT_FOR_ANY and len(wait.branches) > 1
    run.loaded_event = None  # this wait may take that very event
    await catch_up(run)
    return await apply_answer(run, wait.key, await reply_to(wait), [] if is_race else targets)


async def apply_answer(
    run: Run, key: str, answer: Answer, needed: Collection[UUID] = ()
) -> StoredStep:
    if answer is Undecided.SUSPEND:
        # After the wait has committed, so that of two which close a circle one sees the other.
        await refuse_own_line(run, needed)
        run.suspend(Suspend(key))
    return accept(run, key, answer)


async def outcome_of(
    run: Run, key: str, step: StoredStep, limit: timedelta | None, source: object
) -> Any:
    """The value that a wait decided, or the exception that stands for it."""
    detail = step.detail or {}
    if step.status == StepStatus.COMPLETED:
        if isinstance(source, EventSubscription):
            return await _event_payload(run, key, step, source._codec)
        if not isinstance(source, Codec):
            source = run.app.result_codec(task_of(source, detail.get("task", "")))
        return await load(run, key, source, step)
    error: Exception
    if step.status == StepStatus.TIMED_OUT:
        after = "" if limit is None else f" after {spell(limit)}"
        error = WaitTimeout(f'{step.kind} "{key}" timed out{after}')
    elif "too_large" in detail:
        error = InvalidValue(
            f'{step.kind} "{key}" gathered {detail["too_large"]:,} bytes, over the 16 MiB limit: '
            "wait for fewer at a time, or have the children return references"
        )
    elif "not_found" in detail:
        error = ExecutionNotFound(UUID(detail["not_found"]))
    else:
        awaited = UUID(detail["execution"])
        error = unsuccessful(run.app, awaited, step.status, json.loads(step.result))
    return run.journal.note_failure(key, error)


async def _event_payload(run: Run, key: str, step: StoredStep, codec: Codec) -> Any:
    """It is validated when it is first read, as its sender did not know its type."""
    detail = step.detail or {}
    if detail.get("checked"):
        text, value = decode(run, key, codec, step.result, classes=False)
    else:
        try:
            what = f'the event of step "{key}"'
            has_passed = run.journal.goes_further
            text, value = codec.accept(step.result, what, has_passed=has_passed)
        except InvalidValue as error:
            run.unreadable(str(error))
    if text != step.result:
        await revise(run, key, text, detail | {"checked": True})
    return value
