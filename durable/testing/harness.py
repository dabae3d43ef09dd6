"""Moving the clock and running the real engine, under any test runner."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime, timedelta

import sqlalchemy as sa

from durable.app import Durable
from durable.errors import UsageError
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
    """The clock of an app's database, which every process on it follows. It keeps ticking."""

    def __init__(self, app: Durable) -> None:
        self._app = app

    def now(self) -> datetime:
        """The time that durable goes by, in UTC."""
        with _transaction(self._app) as conn:
            return clock.now(conn)

    def advance(self, by: Duration) -> None:
        """Move the clock on by this much. What falls due runs at the next `drain`."""
        with _transaction(self._app) as conn:
            clock.advance(conn, duration(by, "by"))

    def move_to(self, when: datetime) -> None:
        """Set the clock to this moment, which must have a time zone."""
        with _transaction(self._app) as conn:
            clock.advance(conn, moment(when, "when") - clock.now(conn))


def drain(
    app: Durable,
    *,
    skip_ahead: bool | Duration = False,
    crash_after: str | None = None,
    replay: bool = False,
    queues: Iterable[str] | str | None = None,
    concurrency: int = 4,
) -> None:
    """Run a worker until nothing is due.

    `skip_ahead=True` moves the clock on until nothing sleeps, backs off or is delayed; a duration
    moves it by that much. Either way, timers on the way fire in their order. With `crash_after`,
    an execution that stores the step of that key loses its worker, until the next drain.

    With `replay`, each handler starts again from the top after every step, and the drain raises
    AssertionError if one then takes another path. Otherwise it warns of what is left blocked.
    """
    app.require_commits()
    end = None
    if not isinstance(skip_ahead, bool):
        end = Clock(app).now() + duration(skip_ahead, "skip_ahead")
    crash = _Crash(crash_after)
    served = app.twin()
    served.hooks.around_step.insert(0, crash.around)
    if replay:
        served.hooks.keyed_call_returned.append(_start_over)
    with Worker(served, queues, concurrency) as worker:
        worker.drain()
        for _ in _skips(app, end) if skip_ahead else ():
            worker.drain()
    crash.check()
    for blocked in app.list_executions(blocked=True):
        if blocked.blocked_reason and not blocked.blocked_reason.startswith(_CRASHED):
            why = f'"{blocked.task}" {blocked.id} is blocked because {blocked.blocked_reason}'
            if replay:
                raise AssertionError(why)
            warnings.warn(why, stacklevel=2)


def _start_over() -> None:
    if (run := CURRENT_RUN.get()).last_stored is not None:
        run.release(Requeue())


def reset(app: Durable) -> None:
    """Delete everything that durable has stored, and put the clock back."""
    with _transaction(app) as conn:
        empty(conn)


def _skips(app: Durable, end: datetime | None) -> Iterator[None]:
    """Moves the clock to one timer after another, and yields at each."""
    for _ in range(MAX_SKIPS):
        with _transaction(app) as conn:
            if end is None and not is_any_pausing(conn):
                return
            stop = min(filter(None, (next_timer(conn), end)))
            clock.advance(conn, max(stop - clock.now(conn), timedelta(0)))
        yield
        if stop == end:
            return
    raise UsageError(
        f"there were still timers after skipping to {MAX_SKIPS} of them: for a workflow that "
        'never ends, give a length of time that holds fewer, like skip_ahead="2d"'
    )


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
            if key == run.last_stored:  # as a success or as a failure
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
