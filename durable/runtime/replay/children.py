"""Starting children, in one commit with the step that records them."""

import json
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from pydantic_core import to_json

from durable.errors import UsageError
from durable.models import Role, StepKind, StepStatus
from durable.runtime.replay.clearance import require_time
from durable.runtime.replay.commands import commit_with_step
from durable.runtime.replay.handle import Handle
from durable.runtime.replay.keyed import begin
from durable.runtime.replay.origins import (
    is_under_a_turn,
    origin,
    refuse_own_line,
    seed_for,
    tied_to,
)
from durable.runtime.replay.run import CURRENT_RUN, Run
from durable.runtime.replay.waits import (
    apply_answer,
    evaluate,
    outcome_of,
    target_of,
    time_limit,
    unwrapped,
    wait_for_all,
)
from durable.runtime.replay.writes import alone, catch_up, new_step, save_behind
from durable.services.executions import maps
from durable.services.executions.fence import Verdict
from durable.services.executions.insert import insert_executions
from durable.services.executions.invoke import try_submit
from durable.services.executions.maps import MAP_WAIT
from durable.services.executions.options import Invoked, InvokeOptions, requests
from durable.services.runs.outcomes import Suspend
from durable.services.steps.save import Attachment, StepOutcome, StoredStep, perform
from durable.services.steps.subscribe import child_row, insert_subscriptions
from durable.services.steps.wait import Answer, Wait, evaluate_waits, waiting
from durable.sql.contention import Busy
from durable.sql.expressions import seconds
from durable.tasks import TaskRef
from durable.values import names
from durable.values.durations import Duration

_FEW = 100  # more children than this get a transaction of their own


class _Children:
    """Those that need no lock can be attached to their step. Others are submitted alone."""

    def __init__(
        self,
        run: Run,
        key: str,
        task: TaskRef | None,
        payloads: Iterable[Any],
        linked: bool,
        options: InvokeOptions,
    ) -> None:
        role = Role.LINKED if linked else Role.CHILD
        inherited = {"parent_id": run.claim.id, "role": role.value, "meta": run.claim.meta}
        wanted = requests(
            task and run.app.resolve(task), payloads, options, inherited | origin(run.app)
        )
        self.wanted = tied_to(run, wanted, seed_for(run, key))
        self._run, self.rows = run, [request.row for request in self.wanted]
        self.can_attach = len(self.rows) <= _FEW and all(each.is_plain for each in self.wanted)

    @property
    def as_attached(self) -> list[Invoked]:
        return [Invoked(row["id"], True) for row in self.rows]

    def attachment(self) -> Attachment:
        return Attachment(insert_executions, self.rows)

    def submit(self, conn: sa.Connection) -> list[Invoked]:
        return try_submit(conn, self.wanted)

    async def hold_back(self, key: str, wait_key: str, concurrency: int) -> StoredStep:
        """Store them for the wait to start, a few at a time."""
        run = self._run
        if not all(each.is_plain for each in self.wanted):
            raise UsageError(
                f'map "{key}" starts its children later, so with concurrency= it takes no '
                "dedupe_key, throttle or debounce: leave those out, or use ctx.invoke_many"
            )
        own = run.claim.turn[:2] if run.claim.turn else None
        if any((row.get("entity"), row.get("entity_id")) == own for row in self.rows):
            await refuse_own_line(run, (), own)  # its wait sees only the children that have started
        for row in self.rows:
            row["origin"] = row.get("origin", {}) | {"map": [key, concurrency]}
        items = maps.items(run.claim.id, wait_key, concurrency, self.rows)

        def store(conn: sa.Connection) -> StepOutcome:
            maps.insert_items(conn, items)
            return {"result": _listed(self.as_attached)}

        return await commit_with_step(run, key, StepKind.MAP, store)


class _StartingHandle(Handle[Any]):
    """Its id is not given out until there is an execution to be found by it."""

    __slots__ = ("_commit", "_id")

    def __init__(self, id_: UUID, run: Run, task: TaskRef | None) -> None:
        super().__init__(id_, True, run.app, task)
        self._commit = run.behind

    @property
    def id(self) -> UUID:
        if self._commit and not self._commit.result().is_stored and (run := CURRENT_RUN.get(None)):
            run.drive(catch_up(run))  # which interrupts the handler
        return self._id

    @id.setter
    def id(self, value: UUID) -> None:
        self._id = value


async def invoke(
    run: Run,
    key: str,
    kind: StepKind,
    task: TaskRef | None,
    payloads: Iterable[Any],
    linked: bool,
    options: InvokeOptions,
) -> list[Handle[Any]]:
    if (stored := await begin(run, key, kind)) is not None:
        return _handles(run, task, stored.result)
    children = await _checked(run, key, task, payloads, linked, options)
    if children.can_attach:
        started, attached = _listed(children.as_attached), children.attachment()
        await save_behind(
            run, new_step(run, key, kind, attached, result=started, adds_dependents=True)
        )
        return [_StartingHandle(row["id"], run, task) for row in children.rows]
    step = await commit_with_step(
        run, key, kind, lambda conn: {"result": _listed(children.submit(conn))}
    )
    return _handles(run, task, step.result)


async def invoke_one(
    run: Run, key: str, task: TaskRef, payload: Any, linked: bool, options: InvokeOptions
) -> Handle[Any]:
    return (await invoke(run, key, StepKind.INVOKE, task, [payload], linked, options))[0]


async def _checked(
    run: Run,
    key: str,
    task: TaskRef | None,
    payloads: Iterable[Any],
    linked: bool,
    options: InvokeOptions,
) -> _Children:
    children = _Children(run, key, task, payloads, linked, options)
    if name := run.app.unvetted(children.wanted):
        await alone(run, lambda conn: run.app.vet(conn, name))
    await require_time(run)
    return children


async def map_(
    run: Run,
    key: str,
    task: TaskRef | None,
    payloads: Iterable[Any],
    concurrency: int | None,
    timeout: Duration | None,
    return_exceptions: bool,
    options: InvokeOptions,
) -> list[Any]:
    wait_key = names.name(f"{key}{MAP_WAIT}", "a map's key")
    time_limit(run, wait_key, timeout)  # a mistake in it must show before any child starts
    if concurrency is None:
        handles = await invoke(run, key, StepKind.MAP, task, payloads, True, options)
    else:
        if (step := await begin(run, key, StepKind.MAP)) is None:
            children = await _checked(run, key, task, payloads, True, options)
            step = await children.hold_back(
                key, wait_key, names.whole_number(concurrency, "concurrency")
            )
        handles = _handles(run, task, step.result)
    linked = frozenset(each.id for each in handles if each.created)
    return await wait_for_all(run, wait_key, handles, timeout, return_exceptions, linked)


def _handles(run: Run, task: TaskRef | None, listed: str) -> list[Handle[Any]]:
    return [Handle(UUID(id_), created, run.app, task) for id_, created in json.loads(listed)]


def _listed(invoked: Sequence[Invoked]) -> str:
    return to_json([(each.id, each.created) for each in invoked]).decode()


async def invoke_and_wait(
    run: Run,
    key: str,
    task: TaskRef,
    payload: Any,
    timeout: Duration | None,
    options: InvokeOptions,
) -> Any:
    limit = time_limit(run, key, timeout)
    if (step := await begin(run, key, StepKind.INVOKE_AND_WAIT)) is None:
        step = await _start(
            run, key, await _checked(run, key, task, [payload], True, options), limit
        )
    if step.status == StepStatus.WAITING:
        step = await evaluate(run, _wait_for_child(run, key, step, limit))
    return unwrapped(await outcome_of(run, key, step, limit, run.app.result_codec(task)))


async def _start(run: Run, key: str, children: _Children, limit: timedelta | None) -> StoredStep:
    [row] = children.rows
    # Before it is started, and again after, when a waiter of ours may have committed too.
    is_call = "entity" in row and is_under_a_turn(run)
    if is_call:
        await refuse_own_line(run, (), (row["entity"], row["entity_id"]))
    write = new_step(run, key, StepKind.INVOKE_AND_WAIT, **waiting(seconds(limit)))

    def about(invoked: Sequence[Invoked]) -> dict[str, Any]:
        return {"execution": str(invoked[0].id), "task": row["task"], "linked": invoked[0].created}

    if children.can_attach and not is_call and limit != timedelta(0):
        # The child, the step, the subscription and the suspension are one commit.
        row["has_dependents"], write.step["detail"] = True, about(children.as_attached)
        subscription = Attachment(insert_subscriptions, [child_row(run.claim.id, key, row)])
        write = write._replace(attached=[children.attachment(), subscription])
        run.suspend(Suspend(key, write, awaiting=1))

    def start_and_evaluate(conn: sa.Connection) -> Answer:
        step = perform(conn, write, lambda conn: {"detail": about(children.submit(conn))})
        if isinstance(step, Verdict):
            return step
        # In the same transaction, so that with no time to wait the child never starts.
        [answer] = evaluate_waits(conn, [_wait_for_child(run, key, step, limit)])
        if answer is Verdict.BUSY:
            raise Busy("the child")
        return answer

    return await apply_answer(run, key, await alone(run, start_and_evaluate), [row["id"]] * is_call)


def _wait_for_child(run: Run, key: str, step: StoredStep, limit: timedelta | None) -> Wait:
    detail = step.detail or {}
    child = target_of(run, detail["execution"])
    linked = child if detail["linked"] else None
    return Wait(run.fence, key, step.position, step.kind, seconds(limit), {key: child}, linked)
