"""What a context says of its run, and the calls that take no key."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from typing import Any, TypeVar, TypeVarTuple, cast
from uuid import UUID, uuid5

from durable.errors import UsageError
from durable.runtime.replay import output
from durable.runtime.replay.cancel_event import CancelEvent
from durable.runtime.replay.clearance import require_claim, yield_to_shutdown
from durable.runtime.replay.driver import Engine
from durable.runtime.replay.open_steps import CURRENT_STEP
from durable.runtime.replay.run import Interrupt, Run
from durable.values.signatures import AnyContext

R = TypeVar("R")
Args = TypeVarTuple("Args")
F = TypeVar("F", bound=Callable[..., Any])


_task_log = logging.getLogger("durable.task")


@dataclass(frozen=True)
class DeadLetter:
    """The failed execution whose payload a dead-letter task was given.

    It has that execution's `id`, its `task`'s name, and its `error` and `error_type`.
    """

    id: UUID
    task: str
    error: str
    error_type: str | None


def keyed(method: F) -> F:
    """A mistake in the call unwinds the handler, so that no `except` takes it for an outcome."""

    @wraps(method)
    def call(self: "BaseContext", /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = method(self, *args, **kwargs)
        except Exception as error:
            if not self._run.is_mistake(error):
                raise
            self._run.note_misuse(error)
            raise Interrupt from error
        for listener in self._run.app.hooks.keyed_call_returned:
            listener()
        return result

    return cast(F, call)


class BaseContext(AnyContext):
    __slots__ = ("_run",)
    _cancel_event = CancelEvent

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def _entity(self) -> object:
        return self._run.task.entity

    @property
    def _is_async(self) -> bool:
        return self._run.task.is_async

    def _do(self, call: Callable[[Run, *Args], Engine[R]], *args: *Args) -> R:
        return self._run.drive(call(self._run, *args))

    @property
    def execution_id(self) -> UUID:
        """This execution's id. To make an outside service act once, use `idempotency_key`."""
        return self._run.claim.id

    @property
    def task(self) -> str:
        """The task's name."""
        return self._run.task.name

    @property
    def schema(self) -> str:
        """The schema of the cell that this execution is in."""
        return self._run.app.schema

    @property
    def attempt(self) -> int:
        """Which try this is: 1, plus the failures since a step was last stored."""
        return self._run.attempt_of(self._run.step_for("attempt"))

    @property
    def run_number(self) -> int:
        """Which call of the handler this is, counting from 1. Every resumption and retry is one."""
        return self._run.claim.runs

    @property
    def meta(self) -> dict[str, Any]:
        """A copy of the `meta` that this execution was given or inherited."""
        return dict(self._run.claim.meta or {})

    @property
    def origin(self) -> Mapping[str, Any]:
        """What started this execution, for integrations."""
        return self._run.claim.origin or {}

    @property
    def scheduled_for(self) -> datetime | None:
        """The tick that this execution stands for, or None if no schedule or timer started it."""
        tick = self.origin.get("scheduled_for")
        return datetime.fromisoformat(tick) if tick else None

    @property
    def dead_letter(self) -> DeadLetter | None:
        """In a dead-letter task, the execution that failed. Otherwise None."""
        about = self.origin.get("dead_letter")
        return DeadLetter(**about | {"id": UUID(about["id"])}) if about else None

    @property
    def logger(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger whose records carry `execution_id`, `task` and `attempt`."""
        attempt = self._run.attempt_of(self._run.open_steps.known)
        extra = {"execution_id": str(self.execution_id), "task": self.task, "attempt": attempt}
        return _MergingAdapter(_task_log, extra)

    @property
    def cancelled(self) -> bool:
        """Whether this run should stop: it was cancelled, superseded or taken over, or is late."""
        step = self._run.open_steps.known
        self._run.stop_if_overdue()
        return self._run.guard.must_stop or bool(step and step.is_abandoned)

    @property
    def cancel_event(self) -> CancelEvent:
        """An event that is set when `cancelled` turns true, for a long step to wait on or await."""
        run, step = self._run, CURRENT_STEP.get()
        event = cast(CancelEvent, run.guard.event_for(step, self._cancel_event(run.writer.loop)))
        if step and step.is_abandoned:
            event.set()
        return event

    def checkpoint(self) -> None:
        """Stop here if this run should. Usable inside a step."""
        if (step := self._run.open_steps.known) and step.is_abandoned:
            raise Interrupt
        self._run.check()
        if self._run.open_steps.current is None:
            yield_to_shutdown(self._run)
        if not self._run.writer.loop.is_current:
            self._run.drive(require_claim(self._run))
        elif self._run.guard.is_overdue:  # the loop cannot wait, and goes by what we have heard
            self._run.stop_if_overdue()
            self._run.check()

    @property
    def idempotency_key(self) -> str:
        """Inside a step, a key to give an outside service, so that it acts only once.

        It is the same on every try of this step, even if a failover or a restore has a child or a
        tick created again. It is new after `retry(from_step=)` or `continue_as_new`.
        """
        if (step := self._run.step_for("idempotency_key")) is None:
            raise UsageError(
                "ctx.idempotency_key belongs to a step, so read it inside the step's function: "
                'ctx.step("charge", lambda: charge(order, ctx.idempotency_key))'
            )
        claim = self._run.claim
        return str(uuid5(claim.seed, f"{claim.generation} {step.redos} {step.key}"))

    @property
    def progress(self) -> Any:
        """Inside a step, the last value that this step gave `set_progress`. At first it is None.

        It outlasts a crash and a failed try, so a long step can resume where it stopped.
        """
        return self._run.drive(output.progress(self._run))

    def set_progress(self, value: Any) -> None:
        """Store a value of up to 8 KiB, which `Execution.progress` shows. Usable inside a step.

        A replay does not move it back. In `ctx.transaction` it commits or rolls back with the step.
        """
        self._run.drive(output.set_progress(self._run, value))

    def publish(self, value: Any) -> None:
        """Append a value of up to 64 KiB to this execution's stream. Usable inside a step.

        It does not wait for a commit, and a replay publishes nothing again. Read it with
        `app.stream`.
        """
        self._run.drive(output.publish(self._run, value))


class _MergingAdapter(logging.LoggerAdapter[logging.Logger]):
    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        return msg, kwargs | {"extra": {**(self.extra or {}), **(kwargs.get("extra") or {})}}
