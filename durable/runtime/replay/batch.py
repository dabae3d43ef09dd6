"""Batch tasks: one call of a handler for many executions, which still settle one by one."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import UUID

from durable.errors import UsageError
from durable.runtime.replay import output, steps
from durable.runtime.replay.clearance import require_lease, yield_to_shutdown
from durable.runtime.replay.context import AsyncContext, Context
from durable.runtime.replay.context.async_base import AsyncBaseContext, Confirmation
from durable.runtime.replay.context.awaited import awaited
from durable.runtime.replay.context.base import BaseContext, keyed
from durable.runtime.replay.driver import reply_to
from durable.runtime.replay.executor import (
    completed,
    enter,
    failed,
)
from durable.runtime.replay.middleware import call_wrapped
from durable.runtime.replay.payloads import read_payload
from durable.runtime.replay.run import Interrupt, Run
from durable.services.runs.outcomes import Outcome, Requeue
from durable.services.steps.save import VerifyClaim
from durable.values import durations
from durable.values.durations import Duration


class Batch(BaseContext):
    """What the contexts of plain and async batch handlers share."""

    def __init__(self, members: Sequence[Run]) -> None:
        first = members[0]
        lead = Run(first.writer, first.task, first.claim, {})
        lead.is_batch, lead.own_ids = True, tuple(run.claim.id for run in members)
        super().__init__(lead)
        self._members = members
        for run in members:
            run.lead = lead
            run.guard.on_stop.append(self._stop_with_the_last)
        self._stop_with_the_last()

    def _stop_with_the_last(self) -> None:
        if self.cancelled:
            self._run.guard.stop(gone=False)

    @property
    def execution_ids(self) -> list[UUID]:
        """The id of each payload's execution, in order."""
        return list(self._run.own_ids)

    @property
    def meta(self) -> dict[str, Any]:
        """The fields of `meta` that all members share."""
        first, *others = (run.claim.meta or {} for run in self._members)
        return {k: v for k, v in first.items() if all((k, v) in other.items() for other in others)}

    @property
    def cancelled(self) -> bool:
        """Whether every member should stop."""
        return all(run.guard.must_stop for run in self._members)

    def _stop_if_told(self) -> None:
        self._run.check()
        yield_to_shutdown(self._run)

    async def _checkpoint(self, lead: Run) -> None:
        await require_lease(lead)
        self._stop_if_told()

    async def _sleep(self, lead: Run, key: str, when: Callable[[], datetime | timedelta]) -> None:
        await self._checkpoint(lead)
        for run in self._members:
            with suppress(Interrupt):
                await steps.sleep(run, key, when)
        if any(run.outcome and not run.guard.must_stop for run in self._members):
            lead.release(Requeue())


class BatchContext(Batch, Context):
    """A batch handler's first argument. Of the keyed calls it has `sleep` and `sleep_until`.

    `execution_id` and `attempt` are the first member's.
    """

    @property
    def members(self) -> list[Context]:
        """One for each payload, in order, for its `execution_id`, `meta` and `cancelled`."""
        return [Context(run) for run in self._members]

    def checkpoint(self) -> None:
        """Stop here if every member should, or if the worker is shutting down."""
        self._do(self._checkpoint)

    @keyed
    def sleep(self, key: str, duration: Duration) -> None:
        """Suspend every member. The handler then reruns, with those that have slept."""
        return self._do(self._sleep, key, lambda: durations.duration(duration, "duration"))

    @keyed
    def sleep_until(self, key: str, when: datetime) -> None:
        """As `sleep`, until a moment that has a time zone."""
        return self._do(self._sleep, key, lambda: durations.moment(when, "when"))


class AsyncBatchContext(Batch, AsyncContext):
    """What an `async def` batch handler is given. Its sleeps are awaited."""

    @property
    def members(self) -> list[AsyncBaseContext]:
        """One for each payload, in order, for its `execution_id`, `meta` and `cancelled`."""
        return [AsyncBaseContext(run) for run in self._members]

    def checkpoint(self) -> Confirmation:  # type: ignore[override]
        """Stop here if every member should, or if the worker is shutting down."""
        self._stop_if_told()
        return Confirmation(self._run, self._checkpoint)

    if not TYPE_CHECKING:
        sleep, sleep_until = awaited(BatchContext.sleep), awaited(BatchContext.sleep_until)


async def execute_batch(runs: Sequence[Run]) -> list[Outcome]:
    outcomes: dict[Run, Outcome] = {}
    payloads: dict[Run, Any] = {}
    now = None
    for run in runs:
        try:
            if run.claim.deadline and now is None:  # time has moved on since they were claimed
                now = (await reply_to(VerifyClaim(run.fence))).now
            run.guard.now = now or run.guard.now
            run.check_deadline()
            await output.load_shown(run)
            [payloads[run]] = (await read_payload(run))[0] or [None]
        except BaseException as error:
            outcomes[run] = await failed(run, error)
    if payloads:
        called = await _call(list(payloads), list(payloads.values()))
        outcomes.update(zip(payloads, called, strict=True))
    return [outcomes[run] for run in runs]


async def _call(members: list[Run], payloads: list[Any]) -> list[Outcome]:
    task = members[0].task
    ctx = AsyncBatchContext(members) if task.is_async else BatchContext(members)
    enter(lead := ctx._run)
    args = (ctx, payloads) if task.signature.takes_context else (payloads,)
    try:
        results = await call_wrapped(ctx, partial(task.handler, *args))
        results = [None] * len(members) if results is None else results
        if not isinstance(results, list | tuple) or len(results) != len(members):
            raise UsageError(
                f'batch task "{task.name}" must return None, or a list with a result or an '
                f"exception for each of its {len(members)} payloads"
            )
    except BaseException as error:
        results = [lead.journal.as_raised(error)] * len(members)
    if lead.misuse is not None:
        for run in members:
            run.note_misuse(lead.misuse.error)
        return [await failed(run, lead.misuse.error) for run in members]
    if lead.outcome is not None:
        return [run.outcome or run.released(Requeue()) for run in members]
    return [
        await (failed(run, result) if isinstance(result, BaseException) else completed(run, result))
        for run, result in zip(members, results, strict=True)
    ]
