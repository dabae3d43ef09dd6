"""`ctx.as_completed`. The outcomes that have come by each look are stored as one step."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any
from uuid import UUID

from durable.models import StepKind, StepStatus
from durable.runtime.replay.driver import Pause, reply_to
from durable.runtime.replay.keyed import begin
from durable.runtime.replay.run import Run
from durable.runtime.replay.waits import (
    apply_answer,
    gathered_outcomes,
    outcome_of,
    target_of,
    time_limit,
)
from durable.runtime.replay.writes import alone, new_step, save
from durable.services.executions.fence import Verdict
from durable.services.steps.pages import NextPage, next_page
from durable.services.steps.save import StoredStep
from durable.services.steps.wait import Undecided
from durable.sql.contention import pauses
from durable.sql.expressions import seconds
from durable.values.durations import Duration
from durable.values.names import ExecutionRef


class Completions:
    def __init__(
        self, run: Run, key: str, timeout: Duration | None, return_exceptions: bool
    ) -> None:
        self._run, self._key, self._limit = run, key, time_limit(run, key, timeout)
        self._return_exceptions, self._pages = return_exceptions, 0
        self.remaining: dict[UUID, list[ExecutionRef]] = defaultdict(list)

    async def open(self, executions: Iterable[ExecutionRef]) -> "Completions":
        run, key = self._run, self._key
        stored = await begin(run, key, StepKind.AS_COMPLETED)
        for execution in executions:
            self.remaining[target_of(run, execution)].append(execution)
        if stored is None:
            limit = seconds(self._limit)
            detail = None if limit is None else {"timeout": limit}  # for a retry to renew
            await save(run, new_step(run, key, StepKind.AS_COMPLETED, timeout=limit, detail=detail))
        return self

    async def next_page(self) -> list[tuple[Any, Any]]:
        run, self._pages = self._run, self._pages + 1
        key = f"{self._key}/{self._pages}"
        step = await begin(run, key, StepKind.AS_COMPLETED) or await self._await(key)
        if step.status != StepStatus.COMPLETED:
            raise await outcome_of(run, key, step, self._limit, None)
        targets = []
        for id_ in map(UUID, json.loads(step.result)):
            if id_ not in self.remaining:
                run.unreadable(f'step "{key}" gave execution {id_}, which is no longer waited for')
            targets += [(id_, execution) for execution in self.remaining.pop(id_)]
        outcomes = await gathered_outcomes(run, key, step, targets)
        return [(execution, it) for (_, execution), it in zip(targets, outcomes, strict=True)]

    async def _await(self, key: str) -> StoredStep:
        run, pause = self._run, pauses()
        write = new_step(run, key, StepKind.AS_COMPLETED)
        asked = NextPage(write, self._key, self.remaining, not self._return_exceptions)
        while (answer := await alone(run, lambda conn: next_page(conn, asked))) is Verdict.BUSY:
            await reply_to(Pause(next(pause)))
        return await apply_answer(
            run, self._key if answer is Undecided.SUSPEND else key, answer, self.remaining
        )
