"""The keyed calls of an async handler: they begin one at a time, and come out one at a time.

Only the call that has the *floor* may use the journal. It keeps the floor until it ends, waits for
the replay, or has its steps started. So the engine sees calls in a row, as for a plain handler.

Outcomes are *handed out* in the order of `order.py`. After each, the handler's tasks *settle*:
nothing more begins or is handed out until they have all gone as far as they can.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any

from durable.errors import UsageError
from durable.models import BlockedBy, StepKind
from durable.runtime.forks import await_unforked
from durable.runtime.idle import OWNER
from durable.runtime.loop import Caught, caught, caught_async, uncaught
from durable.runtime.promise import Promise
from durable.runtime.replay.branches import Branch, Group
from durable.runtime.replay.driver import Engine, LoopDriver, reply_to
from durable.runtime.replay.loop_scheduler import LoopScheduler
from durable.runtime.replay.mistakes import LostCalls, early_return, overlapping_wait, timed_wait
from durable.runtime.replay.open_steps import CURRENT_STEP
from durable.runtime.replay.order import MAY_OVERLAP, Order
from durable.runtime.replay.rounds import Rounds
from durable.runtime.replay.run import Interrupt, Misuse, Run
from durable.runtime.replay.state import changed_in_a_step
from durable.services.runs.outcomes import Park, Release, Requeue, Suspend

PATIENCE = 5.0  # seconds for a replay to make a call again
_BRIEF_PATIENCE = 0.02

_CURRENT_CALL: ContextVar["asyncio.Future[None]"] = ContextVar("durable_call")


class _Call:
    key: str | None = None  # if its outcome has a place in the order
    position = -1  # the journal's, when it left the floor
    result: Any = None
    error: BaseException | None = None
    has_ended = False
    maker: "asyncio.Task[Any] | None" = None  # the task that created it. Another may await it
    group: Group | None = None  # its steps, once the scheduler has them
    admitted: Promise[None] | None = None  # the replay is over, and it needs the floor again

    def __init__(
        self,
        name: object,
        start: Callable[[], Engine[Any]],
        future: "asyncio.Future[None]",
        is_in_a_task: bool,  # another than the handler's own
    ) -> None:
        self.name, self.start, self.future, self.is_in_a_task = name, start, future, is_in_a_task
        self.context = copy_context()

    def is_wanted(self) -> bool:
        return not self.future.cancelled()


class Sequencer:
    """All of it runs on the event loop, except where it says otherwise."""

    # Class-level defaults keep a run cheap.
    task: "asyncio.Task[Any] | None" = None  # the handler's
    position = -1  # as of the last outcome that was handed out
    has_other_tasks = False  # one that is not the handler's own has made a call
    _floor: _Call | None = None
    _wait: _Call | None = None  # a sleep or a wait, which may overlap with nothing
    # Two short cuts for a call that overlaps with nothing, as most do.
    _unopened: _Call | None = None  # `order` is told of it only if another call joins it
    _lone: _Call | None = None  # its first try is running, without the scheduler
    _scheduler: LoopScheduler | None = None
    _is_settling = False  # the handler's tasks are being given time
    _is_settled = True  # they have been given it since the last outcome
    _is_advancing = False
    _is_patient = True  # a last try waits for a task that has yet to come to its step in doubt
    _is_given_up = False  # we have cancelled the handler's task
    _has_returned = False  # the handler has, without an error
    _has_ended = False  # it has returned or raised
    _is_closed = False  # it has ended, and no step is running
    _closed: "asyncio.Future[None] | None" = None
    _timer: asyncio.TimerHandle | None = None  # while the replay waits for a missing call

    def __init__(self, run: Run) -> None:
        self._run, self._loop = run, run.writer.loop
        self.order = run.journal.order = Order(run.journal.steps)
        self.lost, self._handed_at = LostCalls(), time.monotonic()
        run.sequencer, run.rounds, run.open_steps.is_async = self, Rounds(), True
        self._context = copy_context()
        self._pending: dict[_Call, None] = {}  # not yet handed out, in order
        self._by_key: dict[str, _Call] = {}  # those that `order` has been told of
        self._for_the_floor: list[_Call] = []
        # New work that waits for the stored outcomes. It has no call if a thread is making it.
        self._for_the_replay: list[tuple[_Call | None, Promise[None]]] = []
        self._unordered: list[_Call] = []  # they have ended, and have no place in the order

    async def run_handler(self, handler: Callable[[], Awaitable[Any]]) -> Any:
        """Returns or raises only when no step is running."""
        run, self.task = self._run, asyncio.current_task(self._loop.aio)
        assert self.task is not None
        run.thread = self._loop.thread_id
        CURRENT_STEP.set(None)
        OWNER.set(run)
        if run.outcome:  # it has timed out already
            raise Interrupt
        result, error = caught(handler)
        if error is None:
            result, error = await caught_async(await_unforked(result))
        self._has_returned = error is None
        if self._is_given_up:
            self.task.uncancel()
        elif error is None:
            await caught_async(asyncio.sleep(0))  # for a task that it has only just created
        self._has_ended = True
        self._judge_ending(error)
        self.advance()
        while not self._is_closed:
            self._closed = self._loop.aio.create_future()
            await caught_async(self._closed)
        run.sequencer = None  # later calls are refused, and no cycle is left to collect
        if run.outcome or run.misuse:
            raise Interrupt from (self._scheduler.cause if self._scheduler else None)
        return uncaught((result, error))

    def _judge_ending(self, error: BaseException | None) -> None:
        run, lost = self._run, self.lost
        if self._loop.is_closing:
            run.outcome, run.misuse = run.outcome or run.released(Requeue()), None
        elif run.outcome:
            pass
        elif lost.message and not lost.is_explained_by(error):
            self._refuse(UsageError(lost.message))
        elif error is None:
            call = next(filter(_Call.is_wanted, self._pending), None)
            if call:
                self._refuse(early_return(call.name))
            elif lost.unstarted:
                self._refuse(UsageError("a call on ctx was never awaited: write await before it"))

    def _refuse(self, error: Exception) -> None:
        self._run.misuse = self._run.misuse or Misuse(error, None)
        self._loop.post(self.advance)

    async def call(
        self,
        name: object,
        start: Callable[[], Engine[Any]],
        waits: bool,
        maker: "asyncio.Task[Any] | None" = None,
    ) -> Any:
        """Make a call. If the run is given up instead, it stays pending until it is cancelled."""
        aio, failures = self._loop.aio, self.lost.failures
        call = _Call(name, start, aio.create_future(), asyncio.current_task(aio) is not self.task)
        call.maker = maker
        self.has_other_tasks |= call.is_in_a_task
        if self._pending:
            self._join_others(call, waits)
        if self._has_returned:
            self._refuse(early_return(name))
        if self._is_given_up or self._is_closed:
            aio.call_soon(call.future.cancel)
        elif self._pending or call.is_in_a_task or self._run.state:
            self._settle()  # others may be about to join it
        self._pending[call] = None
        self._wait = call if waits else self._wait
        self._for_the_floor.append(call)
        self._loop.call(self.advance)
        try:
            await call.future
        except asyncio.CancelledError:
            self.note_cancelled(name, failures)
            raise
        if call.error is not None:
            raise call.error
        was_just_stored = call.key is not None and call.key == self._run.journal.last_stored
        if was_just_stored and not (self._pending or call.is_in_a_task):
            self._run.guard.note_resumed()
        return call.result

    def _join_others(self, call: _Call, waits: bool) -> None:
        self._open()
        if self._run.claim.last_try:  # no wait begins in it, and a misuse would cut it short
            return
        rivals = self._pending if waits else [self._wait] if self._wait else []
        if other := next(filter(_Call.is_wanted, rivals), None):
            self._refuse(overlapping_wait(call.name, other.name))

    def note_cancelled(self, name: object, failures: int) -> None:
        if not self._is_over:
            self.lost.note_cancelled(name, failures)
        if not self._is_settling:  # or else it advances once, when they have all been cancelled
            self._loop.post(self.advance)

    def _begin(self, call: _Call) -> None:
        if self.lost.message and call.is_wanted():
            self._refuse(UsageError(self.lost.message))
        if self._run.misuse or not call.is_wanted():
            return self._end(call, None, Interrupt())
        if self._timer:  # this may be the call that the replay has been waiting for
            self._stop_timer()
        engine, error = call.context.run(_started, call)
        if error is None:
            LoopDriver(self._run.writer, engine, call.context, partial(self._end, call)).resume()
        else:
            self._end(call, None, error)
        if call.has_ended and not self._for_the_floor:
            self._settle(briefly=True)  # it was replayed. When it ran, other tasks had a turn

    def enter(self, key: str, kind: str) -> None:
        """The call that has the floor has come to its key."""
        if (call := self._floor) and call.key is None and kind in MAY_OVERLAP:
            call.key, self._unopened = key, call
            if len(self._pending) > 1 or kind == StepKind.PARALLEL or not self.order.is_idle:
                self._open()

    def _open(self) -> None:
        """Tell `order` of the call that it has not heard of, whose step may be stored already."""
        if (call := self._unopened) and (key := call.key):
            self._unopened, self._by_key[key] = None, call
            self.order.open(key, self._handed_at)
            step = self._run.journal.steps.get(key)
            if key == self._run.journal.last_stored and step and not call.has_ended:
                self.order.note(key, step)

    async def await_replay(self) -> None:
        """Part of the engine, on any thread. New work follows all that earlier runs have stored."""
        would_stop_the_run = self._run.claim.last_try and not self._loop.is_current
        if self.order.is_replaying or self._is_behind or would_stop_the_run:
            promise: Promise[None] = Promise()
            self._loop.post(self._hold_back, future := _CURRENT_CALL.get(None), promise)
            await reply_to(promise)
            if self._is_over or (future and future.cancelled()):
                raise Interrupt

    @property
    def _is_behind(self) -> bool:
        """New work would be blocked if it were judged now."""
        return self._run.task.strict_replay and self._run.journal.has_diverged

    def _hold_back(self, future: object, promise: Promise[None]) -> None:
        call = self._floor if self._floor and self._floor.future is future else None
        if call:
            self._step_aside(call)
            if call.key:  # a `ctx.parallel` that has only some of its outcomes
                self.order.leave_line(call.key)
        self._for_the_replay.append((call, promise))
        self.advance()

    async def await_the_others(self) -> None:
        """Part of the engine. In a last try, steps in doubt go on, and then the run stops."""
        if self._loop.is_current and self._floor:
            await self.run_branches([], 1)  # which are never decided

    def go_alone(self) -> bool:
        """Whether the step that has the floor may start at once, as a plain handler's does."""
        if self._lone or len(self._pending) > 1 or not (call := self._floor):
            return False
        self._lone = call
        self._step_aside(call)
        return True

    async def run_branches(
        self, branches: Sequence[Branch], concurrency: int, *, was_alone: bool = False
    ) -> None:
        """Part of the engine. Returns once each has an outcome."""
        call, self._lone = (self._lone, None) if was_alone else (self._floor, self._lone)
        assert call is not None
        self._open()
        self._scheduler = self._scheduler or LoopScheduler(self._run, self.advance)
        # A step in doubt gets its last try even if its call is cancelled.
        is_cancelled = (lambda: False) if self._run.claim.last_try else call.future.cancelled
        call.group = group = self._scheduler.add(branches, concurrency, is_cancelled)
        self._step_aside(call)
        if not self._is_advancing:
            self._loop.post(self.advance)
        await reply_to(group.decided)
        if group.escaped:
            raise group.escaped

    def _step_aside(self, call: _Call) -> None:
        if self._floor is call:
            self._floor, call.position = None, self._run.journal.position

    def _end(self, call: _Call, result: Any, error: BaseException | None) -> None:
        run = self._run
        self._step_aside(call)
        if self._lone is call:
            self._lone = None
        if error is not None:
            if run.is_mistake(error := run.journal.as_raised(error)):
                self._refuse(error)
            elif isinstance(error, Interrupt) and call.is_wanted() and not run.misuse:
                run.outcome = run.outcome or run.released(Requeue())
                if call is self._wait and self._would_outlast_a_timeout:
                    self._refuse(timed_wait(call.name))
        call.result, call.error, call.has_ended = result, error, True
        if call.key not in self.order.line:
            self._unordered.append(call)
        self.advance()

    @property
    def _would_outlast_a_timeout(self) -> bool:
        outcome = self._run.outcome
        suspends = isinstance(outcome, Release) and isinstance(outcome.transition, Suspend | Park)
        return suspends and self._loop.idle.is_under_a_timeout(self._run)

    def advance(self) -> None:
        """Do all that can be done now."""
        if not self._is_advancing:
            self._is_advancing = True
            try:
                while self._do_next():
                    pass
            finally:
                self._is_advancing = False

    @property
    def _is_over(self) -> bool:
        return bool(self._has_ended or self._run.outcome or self._run.misuse)

    @property
    def _is_running_a_step(self) -> bool:
        return bool(self._lone or (self._scheduler and self._scheduler.running))

    @property
    def _owes_a_last_try(self) -> bool:
        run, scheduler = self._run, self._scheduler
        may_try = run.claim.last_try and not (run.outcome or run.misuse)
        return bool(may_try and scheduler and scheduler.has_unstarted)

    @property
    def _is_making_last_tries(self) -> bool:
        return self._run.claim.last_try and (self._is_running_a_step or self._owes_a_last_try)

    @property
    def _awaits_a_doubt(self) -> bool:
        run = self._run
        return run.claim.last_try and self._is_patient and run.journal.has_unreached_doubts

    def _start_a_last_try(self) -> bool:
        """Or give the run up until one has its permit."""
        scheduler = self._scheduler
        assert scheduler is not None
        if scheduler.start_next(is_beside_one=False):
            return True
        if scheduler.is_busy:
            return False
        scheduler.give_up(self._context.copy())
        return True

    def _do_next(self) -> bool:
        """Do one thing, the most urgent first. False if there is nothing to do but wait."""
        if self._floor:
            return False
        if self._has_ended or self._run.outcome or self._run.misuse:
            return self._start_a_last_try() if self._owes_a_last_try else self._wind_down()
        if self._is_settling or not (self._pending or self._for_the_replay):
            return False
        # A wait lets the steps that were cut off by a failure end first.
        if self._for_the_floor and not (
            self._wait and (self._is_running_a_step or self._owes_a_last_try)
        ):
            self._floor = call = self._for_the_floor.pop(0)
            if call.admitted:
                call.admitted.keep(None)
            else:
                self._begin(call)
            return True
        if self._for_the_replay and not (
            self.order.is_replaying or self._is_making_last_tries or self._may_yet_catch_up()
        ):
            return self._admit_new_work()
        if self._scheduler and self._scheduler.start_next(is_beside_one=bool(self._lone)):
            return True
        # An outcome could end the run, but a running step may need the handler to get it.
        if self._owes_a_last_try and not self._is_running_a_step:
            return self._start_a_last_try()
        if due := self._next_outcome():
            self._hand_out(due)
            return True
        if self._lone:
            return False
        if self.order.is_replaying:
            return self._unblock_replay()
        if self._scheduler and self._scheduler.withheld and self._scheduler.running:
            self._start_timer(self._lose_patience)
        if self._for_the_replay:
            if not self._is_making_last_tries:
                self._start_timer(self._lose_patience)
            return False
        return self._leave_if_idle()

    def _may_yet_catch_up(self) -> bool:
        """A step that had only begun has no place in the line, and another task may come to it."""
        if self._run.claim.last_try:
            return self._awaits_a_doubt
        return self._is_behind and (
            any(each.is_in_a_task for each in self._pending)
            or self.order.lacks_a_call(self._run.journal.reached)
        )

    def _lose_patience(self) -> None:
        if self._scheduler and self._scheduler.withheld:
            self._stop_timer()
            self._scheduler.decide()  # another last try may need the handler to get them
        else:
            self._is_patient = False
            self._admit_new_work()
        self.advance()

    def _admit_new_work(self) -> bool:
        self._stop_timer()
        for call, promise in self._for_the_replay:
            if call is None:
                promise.keep(None)
            else:
                call.admitted = promise
                self._for_the_floor.append(call)
        self._for_the_replay = []
        return True

    def _next_outcome(self) -> _Call | None:
        if self._unordered:
            return self._unordered.pop(0)
        if not (self.order.line and (key := self.order.first()) and key in self._by_key):
            return None
        call = self._by_key[key]
        is_due = call.has_ended and not self.order.missing(key, self._run.journal.reached)
        return call if is_due else None

    def _hand_out(self, call: _Call) -> None:
        journal = self._run.journal
        place = (
            self.order.close(call.key) if call.key and self._by_key.pop(call.key, None) else None
        )
        if self._unopened is call:
            self._unopened = None
        if self._wait is call:
            self._wait = None
        self._is_settled, self._handed_at = False, time.monotonic()
        if self._timer:
            self._stop_timer()
        is_wanted = not call.future.cancelled()
        if is_wanted and not self._may_hand_out(call):
            return
        del self._pending[call]
        if not is_wanted:
            return
        self.position = place[0] if place and place[1] else call.position
        if call.key and journal.failures:
            journal.last_failure = journal.failure_of(call.error)
        if call.error is not None or self._pending or call.is_in_a_task:
            self.lost.failures += call.error is not None
            self.lost.is_reacting = self.lost.failures > 0
            self._settle()
        call.future.set_result(None)

    def _may_hand_out(self, call: _Call) -> bool:
        run = self._run
        try:
            if run.state and (key := call.context.run(run.state.unwatch)):
                run.misuse = run.misuse or Misuse(Context().run(changed_in_a_step, key), key)
            for listener in run.app.hooks.keyed_call_returned if call.error is None else ():
                call.context.run(listener)
        except Interrupt:
            pass
        except Exception as error:  # the state cannot be stored
            self._refuse(error)
        return not (run.outcome or run.misuse)

    def _settle(self, *, briefly: bool = False) -> None:
        """Do nothing until the handler's tasks have gone as far as they can."""
        self._is_settling, self._is_settled = True, self._is_settled or not briefly
        self._loop.idle.watch(self._run, self._settled, briefly=briefly)

    def _settled(self) -> None:
        self._is_settling = self.lost.is_reacting = False
        if self._run.state and (error := self._context.run(caught, self._run.state.watch_again)[1]):
            self._refuse(error)  # type: ignore[arg-type]
        self.advance()

    def _is_still_settling(self) -> bool:
        if not self._is_settled:
            self._settle()
        return self._is_settling

    def _unblock_replay(self) -> bool:
        """Something waits behind an outcome for which the handler has not made all the calls."""
        run, key = self._run, self.order.first()
        is_awaited = self._for_the_replay or any(map(_Call.is_wanted, self._pending))
        if not is_awaited or key is None or self._is_still_settling():
            return False
        # If the last is missing, new work is blocked anyway, and another task may yet come to it.
        is_last = len(self.order.line) == 1 and any(
            each.is_in_a_task and each.is_wanted() for each in self._pending
        )
        is_needed = self.order.is_firm(key) or (is_last and run.journal.has_diverged)
        if not (is_needed and run.task.strict_replay):
            self.order.pass_over(key)
            return True
        self._start_timer(partial(self._diverge, key))
        return False

    def _diverge(self, key: str) -> None:
        missing = self.order.missing(key, self._run.journal.reached)
        with suppress(Interrupt):
            self._run.block(
                BlockedBy.DIVERGENCE,
                f'its code no longer comes to step "{missing}", which ran beside others that it '
                "has stored. Restore the key, or put the change behind ctx.patched(). To go on "
                "without that step all the same, retry the execution",
            )

    def _start_timer(self, expired: Callable[[], None]) -> None:
        patience = _BRIEF_PATIENCE if self._run.is_impatient else PATIENCE
        self._timer = self._timer or self._loop.aio.call_later(
            patience + self.order.lull, self._loop.call, expired
        )

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _leave_if_idle(self) -> bool:
        """Each pending call is backing off, waits for a permit, or may not start."""
        is_due = self.order.line and not self._run.withholds_outcomes
        if not self._scheduler or self._scheduler.is_busy or is_due:
            return False
        undecided = (it for it in self._pending if it.group and not it.group.decided.is_kept)
        if not (idle := next(filter(_Call.is_wanted, undecided), None)):
            return False
        if self._is_still_settling():
            return False
        if self._awaits_a_doubt:
            self._start_timer(self._lose_patience)
            return False
        self._scheduler.give_up(idle.context)
        return True

    def _wind_down(self) -> bool:
        """The run is over. Once no step is running, cancel the handler, or let the run end."""
        if self._scheduler:
            self._scheduler.stop()
        self._stop_timer()
        if self._is_running_a_step or (self._is_settling and not self._has_ended):
            return False
        if asyncio.current_task(self._loop.aio) and not self._has_ended:
            # Cancelled while it runs, a task would hear of it twice, and cut its cleanup short.
            self._loop.post(self.advance)
            return False
        self._cancel_handler()
        self._is_closed = self._has_ended
        if self._closed and not self._closed.done():
            self._closed.set_result(None)
        return False

    def _cancel_handler(self) -> None:
        """Its calls do not raise Interrupt instead, as `gather` might return that as a value."""
        if not (self._is_given_up or self._has_ended or self._has_returned) and self.task:
            self._is_given_up = True
            if self._run.app_calls:
                self._run.app_calls.is_raced = self.has_other_tasks
            self.task.cancel()
        calls, self._pending = self._pending, {}
        for call in calls:
            # Likewise a task that has gathered calls, which the handler's may not be awaiting.
            if call.maker and call.maker is not self.task and not call.future.done():
                call.maker.cancel()
        for call in calls:
            call.future.cancel()
        while self._for_the_replay:  # a thread may be among them
            self._for_the_replay.pop()[1].keep(None)
        while self._for_the_floor:
            if admitted := self._for_the_floor.pop().admitted:
                admitted.keep(None)

    def abort(self) -> None:
        """The run has been settled from outside, so its steps need not be waited for."""
        self._cancel_handler()
        self.advance()


def _started(call: _Call) -> Caught:
    _CURRENT_CALL.set(call.future)
    return caught(call.start)
