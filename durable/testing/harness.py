"""Moving the clock and running the real engine, under any test runner."""

import asyncio
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime, timedelta
from functools import partial
from typing import TypedDict, TypeVar, Unpack

import sqlalchemy as sa

from durable.app import Durable
from durable.db.schemas import GivenSchemas
from durable.errors import UsageError
from durable.models import StepStatus
from durable.runtime.hooks import StepTry
from durable.runtime.replay.run import CURRENT_RUN
from durable.runtime.worker.worker import Worker
from durable.services import clock
from durable.services.reset import empty, is_any_pausing, next_timer
from durable.services.runs.outcomes import Block, Requeue
from durable.values.durations import LONGEST, Duration, duration, moment

T = TypeVar("T")

MAX_SKIPS = 500
_GRACE = "1s"
_CRASHED = "the test crashed its worker"


class Clock:
    """The clock of an app's database, which every process on it follows. It keeps ticking.

    Each cell has its own. This moves those of `schemas` together, by default all the app's.
    """

    def __init__(self, app: Durable, schemas: GivenSchemas = None) -> None:
        self._app, self._schemas = app, schemas

    def now(self) -> datetime:
        """The time that durable goes by, in UTC."""
        with _transaction(_cells(self._app, self._schemas)[0]) as conn:
            return clock.now(conn)

    def advance(self, by: Duration) -> None:
        """Move the clock on by this much. What falls due runs at the next `drain`."""
        for conn in _each(_cells(self._app, self._schemas)):
            clock.advance(conn, duration(by, "by"))

    def move_to(self, when: datetime) -> None:
        """Set the clock to this moment, which must have a time zone."""
        for conn in _each(_cells(self._app, self._schemas)):
            clock.advance(conn, moment(when, "when") - clock.now(conn))


class DrainOptions(TypedDict, total=False):
    skip_ahead: bool | Duration
    crash_after: str | None
    replay: bool
    queues: Iterable[str] | str | None
    concurrency: int
    schemas: GivenSchemas


def drain(app: Durable, **options: Unpack[DrainOptions]) -> None:
    """Run a worker until nothing is due in any of `schemas`, by default the app's.

    `skip_ahead=True` moves the clock on until nothing sleeps, backs off, is delayed or waits for a
    rate, and no entity has a timer that ticks once. A duration moves it by that much. Either way,
    timers on the way fire in their order. With `crash_after`, an execution that stores the step of
    that key loses its worker, until the next drain.

    With `replay`, each handler starts again from the top after every step, and the drain raises
    AssertionError if one then takes another path. Otherwise it warns of what is left blocked.

    `queues` and `concurrency`, which is 4 by default, are as for `Worker`.
    """
    plan = _Drain(app, **options)
    with plan.worker:
        for _ in plan.rounds():
            plan.worker.drain()
    _warn(plan.verdict())


async def adrain(app: Durable, **options: Unpack[DrainOptions]) -> None:
    """As `drain`, for an async test. Async handlers and steps run on the test's own event loop."""
    app.require_commits()  # another thread could not see the test's transaction
    plan = await _aside(app, partial(_Drain, app, **options))
    async with plan.worker:
        rounds = plan.rounds()
        while await _aside(app, partial(next, rounds, False)):
            await _aside(app, plan.worker.drain)
    _warn(await _aside(app, plan.verdict))


async def _aside(app: Durable, call: Callable[[], T]) -> T:
    def call_and_clean_up() -> T:
        try:
            return call()
        finally:
            for cleanup in app.hooks.thread_ended:
                cleanup()

    return await asyncio.to_thread(call_and_clean_up)


def _warn(reasons: list[str]) -> None:
    for why in reasons:
        warnings.warn(why, stacklevel=3)


class _Drain:
    """All that a drain does, except for running its worker."""

    def __init__(
        self,
        app: Durable,
        *,
        skip_ahead: bool | Duration = False,
        crash_after: str | None = None,
        replay: bool = False,
        queues: Iterable[str] | str | None = None,
        concurrency: int = 4,
        schemas: GivenSchemas = None,
    ) -> None:
        app.require_commits()
        self._cells = cells = _cells(app, schemas)
        self._skips, self._replays, self._end = bool(skip_ahead), replay, None
        if not isinstance(skip_ahead, bool):
            self._end = Clock(cells[0]).now() + duration(skip_ahead, "skip_ahead")
        self._crash = _Crash(crash_after)
        served = app.twin()
        served.hooks.around_step.insert(0, self._crash.around)
        if replay:
            served.hooks.keyed_call_returned.append(_start_over)
        is_plain = schemas is None and app.schemas.only
        named = None if is_plain else [cell.schema for cell in cells]
        # A step is still running at its stop only if the test has been interrupted.
        self.worker = Worker(served, queues, concurrency, shutdown_timeout=_GRACE, schemas=named)

    def rounds(self) -> Iterator[bool]:
        """The worker is to be drained at each."""
        yield True
        if self._skips:
            yield from self._skip()

    def _skip(self) -> Iterator[bool]:
        """Moves the clock to one timer after another."""
        for _ in range(MAX_SKIPS):
            # The clock ticks, so a timer may fire as we look, and its run may set an earlier one.
            settled, stop = self._count_settled(), _next_stop(self._cells, self._end)
            yield True
            if self._count_settled() != settled:
                continue
            if stop is None:
                return
            wait = max(stop - Clock(self._cells[0]).now(), timedelta(0))
            for conn in _each(self._cells):
                clock.advance(conn, wait)
            yield True
            if stop == self._end:
                return
        raise UsageError(
            f"there were still timers after skipping to {MAX_SKIPS} of them: for a workflow that "
            'never ends, give a length of time that holds fewer, like skip_ahead="2d"'
        )

    def _count_settled(self) -> int:
        assert self.worker._lifecycle is not None
        return sum(each.settled for each in self.worker._lifecycle.workers)

    def verdict(self) -> list[str]:
        """Raises if the test is to fail, and otherwise gives what to warn of."""
        self._crash.check()
        reasons = [
            f'"{each.task}" {each.id} is blocked because {each.blocked_reason}'
            for cell, conn in zip(self._cells, _each(self._cells), strict=True)
            for each in cell.list_executions(blocked=True, session=conn)
            if each.blocked_reason and not each.blocked_reason.startswith(_CRASHED)
        ]
        if reasons and self._replays:
            raise AssertionError(reasons[0])
        return reasons


def _start_over() -> None:
    if (run := CURRENT_RUN.get()).journal.last_stored is not None:
        run.release(Requeue())


def reset(app: Durable, schemas: GivenSchemas = None) -> None:
    """Delete all that is stored in `schemas`, by default the app's, and put the clock back."""
    for conn in _each(app.cells(schemas)):
        empty(conn)


def _next_stop(cells: list[Durable], end: datetime | None) -> datetime | None:
    """The moment to skip to, by the first cell's clock. None if nothing needs only time."""
    waits, is_pausing = [], False
    for conn in _each(cells):
        is_pausing |= is_any_pausing(conn)
        if timer := next_timer(conn):
            waits.append(timer - clock.now(conn))
    if end is None and not is_pausing:
        return None
    now = Clock(cells[0]).now()
    stops = [now + wait for wait in waits] + ([end] if end else [])
    return min(stops, default=now)  # the worker may just have fired the last timer


def _cells(app: Durable, schemas: GivenSchemas) -> list[Durable]:
    if not (cells := app.cells(schemas)):
        raise UsageError("the app lists no cells yet: make one first, or name it with schemas=")
    return cells


def _each(cells: list[Durable]) -> Iterator[sa.Connection]:
    """Each commits when the next is asked for."""
    for cell in cells:
        with _transaction(cell) as conn:
            yield conn


def _transaction(app: Durable) -> AbstractContextManager[sa.Connection]:
    app.require_commits()
    return app.database.pool.transaction()


class _Crash:
    def __init__(self, key: str | None) -> None:
        self._key = key
        self._stored: set[str] = set()

    @contextmanager
    def around(self, step: StepTry) -> Iterator[None]:
        run, key = CURRENT_RUN.get(), step.key
        try:
            yield
        finally:
            if (stored := run.journal.steps.get(key)) and stored.status != StepStatus.STARTED:
                self._stored.add(key)
                if key == self._key:
                    # A worker that starts takes up whatever is blocked, however long for.
                    why = f'{_CRASHED} after step "{key}"'
                    run.release(Block(LONGEST.total_seconds(), why, counts_as_loss=True))

    def check(self) -> None:
        if self._key is not None and self._key not in self._stored:
            raise AssertionError(
                f'nothing crashed: no ctx.step or ctx.transaction stored "{self._key}" in this '
                f"drain. Those stored were {sorted(self._stored)}"
            )
