"""Moving the clock and running the real engine, under any test runner."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime, timedelta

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

MAX_SKIPS = 500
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


def drain(
    app: Durable,
    *,
    skip_ahead: bool | Duration = False,
    crash_after: str | None = None,
    replay: bool = False,
    queues: Iterable[str] | str | None = None,
    concurrency: int = 4,
    schemas: GivenSchemas = None,
) -> None:
    """Run a worker until nothing is due in any of `schemas`, by default the app's.

    `skip_ahead=True` moves the clock on until nothing sleeps, backs off, is delayed or waits for a
    rate, and no entity has a timer that ticks once. A duration moves it by that much. Either way,
    timers on the way fire in their order. With `crash_after`, an execution that stores the step of
    that key loses its worker, until the next drain.

    With `replay`, each handler starts again from the top after every step, and the drain raises
    AssertionError if one then takes another path. Otherwise it warns of what is left blocked.
    """
    app.require_commits()
    cells, end = _cells(app, schemas), None
    if not isinstance(skip_ahead, bool):
        end = Clock(cells[0]).now() + duration(skip_ahead, "skip_ahead")
    crash = _Crash(crash_after)
    served = app.twin()
    served.hooks.around_step.insert(0, crash.around)
    if replay:
        served.hooks.keyed_call_returned.append(_start_over)
    is_plain = schemas is None and app.schemas.only
    named = None if is_plain else [cell.schema for cell in cells]
    with Worker(served, queues, concurrency, schemas=named) as worker:
        worker.drain()
        for _ in _skips(cells, end) if skip_ahead else ():
            worker.drain()
    crash.check()
    for blocked in (each for cell in cells for each in cell.list_executions(blocked=True)):
        if blocked.blocked_reason and not blocked.blocked_reason.startswith(_CRASHED):
            why = f'"{blocked.task}" {blocked.id} is blocked because {blocked.blocked_reason}'
            if replay:
                raise AssertionError(why)
            warnings.warn(why, stacklevel=2)


def _start_over() -> None:
    if (run := CURRENT_RUN.get()).journal.last_stored is not None:
        run.release(Requeue())


def reset(app: Durable, schemas: GivenSchemas = None) -> None:
    """Delete all that is stored in `schemas`, by default the app's, and put the clock back."""
    for conn in _each(app.cells(schemas)):
        empty(conn)


def _skips(cells: list[Durable], end: datetime | None) -> Iterator[None]:
    """Moves the clock to one timer after another, and yields at each."""
    for _ in range(MAX_SKIPS):
        left = None if end is None else end - Clock(cells[0]).now()
        waits, is_pausing = [] if left is None else [left], False
        for conn in _each(cells):
            is_pausing |= is_any_pausing(conn)
            if timer := next_timer(conn):
                waits.append(timer - clock.now(conn))
        if end is None and not is_pausing:
            return
        wait = min(waits, default=timedelta(0))  # the worker may just have fired the last timer
        for conn in _each(cells):
            clock.advance(conn, max(wait, timedelta(0)))
        yield
        if wait == left:
            return
    raise UsageError(
        f"there were still timers after skipping to {MAX_SKIPS} of them: for a workflow that "
        'never ends, give a length of time that holds fewer, like skip_ahead="2d"'
    )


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
