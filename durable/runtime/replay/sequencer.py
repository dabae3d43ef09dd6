"""The keyed calls of an async handler: they begin one at a time, and come out one at a time.

A call has the floor from its start until it ends, waits for the replay, or hands its steps to the
scheduler. So the engine sees calls in a row, as it does for a plain handler. Outcomes are handed
out in the order of `order.py`, and after each the handler's tasks are given time to act on it.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any, NamedTuple

from durable.errors import UsageError
from durable.models import BlockedBy
from durable.runtime.forks import await_unforked
from durable.runtime.loop import caught, caught_async
from durable.runtime.promise import Promise
from durable.runtime.replay.branches import Branch, Group
from durable.runtime.replay.driver import Engine, LoopDriver, reply_to
from durable.runtime.replay.loop_scheduler import LoopScheduler
from durable.runtime.replay.open_steps import CURRENT_STEP
from durable.runtime.replay.order import MAY_OVERLAP, Order
from durable.runtime.replay.rounds import Rounds
from durable.runtime.replay.run import Interrupt, Misuse, Run
from durable.runtime.replay.state import changed_in_a_step
from durable.services.runs.outcomes import Requeue

PATIENCE = 5.0  # seconds for a replay to make a call again
# Passes of the loop that the handler's tasks get to act on an outcome. Each `gather`, task group or
# `wait_for` between a call and the code that awaits it takes two or three.
_PASSES = 12
# They get more while any of them is ready to run, but not for ever, as one may be polling.
_EXTRA_PASSES = 300
_BLIND_PASSES = 50  # on a loop that does not show what is ready, such as uvloop

_SEQUENCER: ContextVar["Sequencer"] = ContextVar("durable_sequencer")
_CURRENT_CALL: ContextVar["_Call"] = ContextVar("durable_call")


class _Mistake(NamedTuple):
    """A misuse as soon as the handler goes on. If it raises, its own error may explain this."""

    message: str
    is_cancellation: bool


class _Call:
    key: str | None = None  # if its outcome has a place in the order
    position = -1
    result: Any = None
    error: BaseException | None = None
    has_begun = has_ended = False
    group: Group | None = None  # its steps, once the scheduler has them

    def __init__(
        self, name: object, start: Callable[[], Engine[Any]], future: "asyncio.Future[None]"
    ) -> None:
        self.name, self.start, self.future = name, start, future
        self.context = copy_context()
        self.is_in_a_task = False  # another than the handler's own

    def is_wanted(self) -> bool:
        return not self.future.cancelled()


class Sequencer:
    """All of it runs on the event loop, except where it says otherwise."""

    # Class-level defaults keep a run cheap.
    task: "asyncio.Task[Any] | None" = None  # the handler's
    position = -1  # as of the last outcome that was handed out
    failures = 0  # of steps, handed out so far
    unstarted = 0  # calls that have been made, and not yet awaited
    _mistake: _Mistake | None = None
    _floor: _Call | None = None
    _wait: _Call | None = None  # a sleep or a wait, which may overlap with nothing
    _passes = _extra_passes = 0  # that are left
    _is_settled = True
    _is_failing = False  # the handler's tasks are still acting on a failure
    _is_advancing = False
    _is_given_up = False
    _has_returned = False
    _ended: "asyncio.Future[None] | None" = None  # once the handler has, for its steps to follow
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, run: Run) -> None:
        self._run, self._loop = run, run.writer.loop
        self.order = run.journal.order = Order(run.journal.steps)
        self.scheduler = LoopScheduler(run, self.advance)
        run.sequencer, run.rounds, run.open_steps.is_async = self, Rounds(), True
        self._context = copy_context()
        self._pending: dict[_Call, None] = {}  # not yet handed out, in order
        self._by_key: dict[str, _Call] = {}
        self._for_the_floor: deque[tuple[_Call, Callable[[], object]]] = deque()
        self._for_the_replay: list[tuple[_Call | None, Promise[None]]] = []
        self._unordered: deque[_Call] = deque()  # they have ended, and have no place in the order

    async def run_handler(self, handler: Callable[[], Awaitable[Any]]) -> Any:
        """Returns or raises only when no step is running."""
        run, self.task = self._run, asyncio.current_task()
        assert self.task is not None
        run.thread = self._loop.thread_id
        CURRENT_STEP.set(None)
        _SEQUENCER.set(self)
        if run.outcome:  # it has timed out already
            raise Interrupt
        result, error = await caught_async(await_unforked(handler))
        self._ended, self._has_returned = self._loop.aio.create_future(), error is None
        if self._is_given_up:
            self.task.uncancel()
        elif error is None:
            await caught_async(asyncio.sleep(0))  # for a task that it has only just created
        self._judge_ending(error)
        self.advance()
        while not self._ended.done():
            await caught_async(asyncio.shield(self._ended))
        if run.outcome or run.misuse:
            raise Interrupt from self.scheduler.cause
        if error is not None:
            raise error
        return result

    def _judge_ending(self, error: BaseException | None) -> None:
        run = self._run
        if self._loop.is_closing:
            run.outcome, run.misuse = run.outcome or run.released(Requeue()), None
        elif run.outcome:
            pass
        elif self._mistake and (error is None or self._is_cut_short(self._mistake, error)):
            self._refuse(UsageError(self._mistake.message))
        elif error is None and (self.unstarted or any(map(_Call.is_wanted, self._pending))):
            name = next((each.name for each in self._pending if each.is_wanted()), "a call on ctx")
            self._refuse_early_return(name)

    @staticmethod
    def _is_cut_short(mistake: _Mistake, error: BaseException | None) -> bool:
        """A call was cancelled, and not by a task group in which something else had failed."""
        while error is not None and not isinstance(error, BaseExceptionGroup):
            error = error.__context__
        return mistake.is_cancellation and error is None

    def _refuse_early_return(self, name: object) -> None:
        self._refuse(
            UsageError(
                f"the handler returned without waiting for {name}: await every call. A gather "
                "that fails leaves the others running, so use return_exceptions=True or a TaskGroup"
            )
        )

    def _refuse(self, error: Exception) -> None:
        self._run.misuse = self._run.misuse or Misuse(error, None)
        self._loop.post(self.advance)

    async def call(self, name: object, start: Callable[[], Engine[Any]], waits: bool) -> Any:
        """Make a call. If the run is given up instead, it stays pending until it is cancelled."""
        call, failures = _Call(name, start, self._loop.aio.create_future()), self.failures
        call.is_in_a_task = asyncio.current_task() is not self.task
        if self._pending:
            self._refuse_overlap(call, waits)
        if self._has_returned:
            self._refuse_early_return(name)
        if self._is_given_up or (self._ended and self._ended.done()):
            self._loop.aio.call_soon(call.future.cancel)
        elif self._pending or call.is_in_a_task or self._run.state:
            self._settle(_PASSES)  # others may be about to join it
        self._pending[call] = None
        self._wait = call if waits else self._wait
        self._for_the_floor.append((call, partial(self._begin, call)))
        self._loop.call(self.advance)
        try:
            await call.future
        except asyncio.CancelledError:
            self.note_cancelled(name, failures)
            raise
        if call.error is not None:
            raise call.error
        if not (self._pending or call.is_in_a_task) and call.key == self._run.journal.last_stored:
            self._run.guard.note_resumed()
        return call.result

    def _refuse_overlap(self, call: _Call, waits: bool) -> None:
        rivals = self._pending if waits else [self._wait] if self._wait else []
        if other := next(filter(_Call.is_wanted, rivals), None):
            self._refuse(
                UsageError(
                    f"{call.name} was made while {other.name} was pending, and a sleep or a wait "
                    "suspends the whole handler: await one after the other. To wait for several "
                    "things, use ctx.wait_for_any, ctx.wait_for_all or ctx.map"
                )
            )

    def note_cancelled(self, name: object, failures: int) -> None:
        self._note_mistake(
            f"{name} was cancelled by asyncio, at a moment that a replay cannot repeat: in place "
            "of asyncio.timeout or wait_for, give the call a timeout=. To race steps, await them "
            "all, or race inside one step",
            failures,
            is_cancellation=True,
        )
        self._loop.post(self.advance)

    def note_dropped(self, name: object, failures: int) -> None:
        """On any thread."""
        self.unstarted -= 1
        self._note_mistake(f"{name} was never awaited: write await before it", failures)

    def _note_mistake(self, message: str, failures: int, *, is_cancellation: bool = False) -> None:
        """A step's failure excuses it, if that came after the `failures` that the call had seen."""
        is_excused = self.failures > failures or (self._is_failing and is_cancellation)
        if not (is_excused or self._mistake or self._is_over):
            self._mistake = _Mistake(message, is_cancellation)

    def _begin(self, call: _Call) -> None:
        if self._mistake and call.is_wanted():
            self._refuse(UsageError(self._mistake.message))
        if self._run.misuse or not call.is_wanted():
            return self._end(call, None, Interrupt())
        call.has_begun = True
        call.context.run(_CURRENT_CALL.set, call)
        engine, error = call.context.run(caught, call.start)
        if error is None:
            LoopDriver(self._run.writer, engine, call.context, partial(self._end, call)).resume()
        else:
            self._end(call, None, error)
        if (
            call.has_ended and not self._for_the_floor
        ):  # as in a replay. Live it would have let other tasks run
            self._settle(1)

    def enter(self, key: str, kind: str) -> None:
        """The call that has the floor has come to its key."""
        if (call := self._floor) and call.key is None and kind in MAY_OVERLAP:
            call.key, self._by_key[key] = key, call
            self.order.open(key)

    async def await_replay(self) -> None:
        """Part of the engine, on any thread. New work follows all that earlier runs have stored."""
        if self.order.is_replaying or self._is_behind:
            promise: Promise[None] = Promise()
            self._loop.post(self._hold_back, call := _CURRENT_CALL.get(None), promise)
            await reply_to(promise)
            if self._is_over or not (call is None or call.is_wanted()):
                raise Interrupt

    @property
    def _is_behind(self) -> bool:
        """New work would be blocked if it were judged now."""
        return self._run.task.strict_replay and self._run.journal.has_diverged

    def _hold_back(self, call: _Call | None, promise: Promise[None]) -> None:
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

    async def run_branches(self, branches: Sequence[Branch], concurrency: int) -> None:
        """Part of the engine. Returns once each has an outcome."""
        call = self._floor
        assert call is not None
        call.group = group = self.scheduler.add(branches, concurrency, call.is_wanted)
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
        error = None if error is None else run.journal.as_raised(error)
        if run.is_mistake(error):
            self._refuse(error)
        elif isinstance(error, Interrupt) and call.is_wanted() and not run.misuse:
            run.outcome = run.outcome or run.released(Requeue())
        call.result, call.error, call.has_ended = result, error, True
        if call.key not in self.order.line:
            self._unordered.append(call)
        self.advance()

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
        return bool(self._ended or self._run.outcome or self._run.misuse)

    def _do_next(self) -> bool:
        if self._floor:
            return False
        if self._is_over:
            return self._wind_down()
        if self._passes:
            return False
        # A wait lets the steps that were cut off by a failure end first.
        if self._for_the_floor and not (self._wait and self.scheduler.running):
            self._floor, resume = self._for_the_floor.popleft()
            resume()
            return True
        if self._for_the_replay and not (self.order.is_replaying or self._may_yet_catch_up()):
            return self._admit_new_work()
        if self.scheduler.start_next():
            return True
        if call := self._next_outcome():
            self._hand_out(call)
            return True
        if not self._pending and not self._for_the_replay:
            return False
        if self.order.is_replaying:
            return self._unblock_replay()
        if self._for_the_replay:
            self._start_timer(self._lose_patience)
            return False
        return self._leave_if_idle()

    def _may_yet_catch_up(self) -> bool:
        """A step that had only begun has no place in the line, and another task may come to it."""
        return self._is_behind and (
            any(each.is_in_a_task for each in self._pending)
            or self.order.lacks_a_call(self._run.journal.reached)
        )

    def _lose_patience(self) -> None:
        self._admit_new_work()
        self.advance()

    def _admit_new_work(self) -> bool:
        self._stop_timer()
        for call, promise in self._for_the_replay:
            if call is None:
                promise.keep(None)
            else:
                self._for_the_floor.append((call, partial(promise.keep, None)))
        self._for_the_replay = []
        return True

    def _next_outcome(self) -> _Call | None:
        if self._unordered:
            return self._unordered.popleft()
        if not (self.order.line and (key := self.order.first()) and key in self._by_key):
            return None
        call = self._by_key[key]
        is_due = call.has_ended and not self.order.missing(key, self._run.journal.reached)
        return call if is_due else None

    def _hand_out(self, call: _Call) -> None:
        journal = self._run.journal
        place = self.order.close(call.key) if call.key else None
        self._by_key.pop(call.key, None)  # type: ignore[arg-type]
        self._wait = None if self._wait is call else self._wait
        self._is_settled = False
        self._stop_timer()
        if call.is_wanted() and not self._may_hand_out(call):
            return
        del self._pending[call]
        if not call.is_wanted():
            return
        self.position = place[0] if place and place[1] else call.position
        if call.key:
            journal.last_failure = journal.failure_of(call.error) if journal.failures else None
        if call.error is not None or self._pending or call.is_in_a_task:
            self._settle(_PASSES)
        if call.error is not None:
            self.failures, self._is_failing = self.failures + 1, True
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

    def _settle(self, passes: int) -> None:
        if not self._passes:
            self._loop.aio.call_soon(self._pass, context=Context())
        self._passes = max(self._passes, passes)
        if passes == _PASSES:
            is_visible = hasattr(self._loop.aio, "_ready")
            self._extra_passes = _EXTRA_PASSES if is_visible else _BLIND_PASSES
            self._is_settled = True

    def _may_have_a_ready_task(self) -> bool:
        """Of the handler's own, and not of its steps. asyncio has no public way to ask."""
        if (ready := getattr(self._loop.aio, "_ready", None)) is None:
            return True
        contexts = (handle._context for handle in ready.copy())  # other threads add to it
        return any(it.get(_SEQUENCER) is self and not it.get(CURRENT_STEP) for it in contexts)

    def _pass(self) -> None:
        if self._passes == 1 and self._extra_passes and self._may_have_a_ready_task():
            self._extra_passes -= 1
        else:
            self._passes -= 1
        if self._passes:
            self._loop.aio.call_soon(self._pass)
            return
        self._is_failing, self._extra_passes = False, 0
        if self._run.state and (error := self._context.run(caught, self._run.state.watch_again)[1]):
            self._refuse(error)  # type: ignore[arg-type]
        self._loop.call(self.advance)

    def _is_still_settling(self) -> bool:
        if not self._is_settled:
            self._settle(_PASSES)
        return bool(self._passes)

    def _unblock_replay(self) -> bool:
        """Something waits behind an outcome for which the handler has not made all the calls."""
        run, key = self._run, self.order.first()
        waiting = [each for each in self._pending if each.is_wanted()]
        if not (waiting or self._for_the_replay) or key is None or self._is_still_settling():
            return False
        # If the last is missing, new work is blocked anyway, and another task may yet come to it.
        is_last = len(self.order.line) == 1 and any(each.is_in_a_task for each in waiting)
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
        self._timer = self._timer or self._loop.aio.call_later(
            PATIENCE + self.order.lull, self._loop.call, expired
        )

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _leave_if_idle(self) -> bool:
        """Each pending call is backing off, waits for a permit, or may not start."""
        if self.scheduler.is_busy or self.order.line:
            return False
        idle = [it for it in self._pending if it.group and not it.group.decided.is_kept]
        if not (idle := list(filter(_Call.is_wanted, idle))) or self._is_still_settling():
            return False
        self.scheduler.give_up(idle[0].context)
        return True

    def _wind_down(self) -> bool:
        self.scheduler.stop()
        self._stop_timer()
        if self.scheduler.running or (self._passes and not self._ended):
            return False
        self._cancel_handler()
        if self._ended and not self._ended.done():
            self._ended.set_result(None)
        return False

    def _cancel_handler(self) -> None:
        """An error would do only if it were raised, and `gather` may return it as a value."""
        if not (self._is_given_up or self._ended) and self.task:
            self._is_given_up = True
            self.task.cancel()
        for call in self._pending:
            call.future.cancel()
        while self._for_the_replay:  # a thread may be among them
            self._for_the_replay.pop()[1].keep(None)
        while self._for_the_floor:
            if (entry := self._for_the_floor.pop())[0].has_begun:
                entry[1]()

    def abort(self) -> None:
        """The run has been settled from outside, so its steps need not be waited for."""
        self.scheduler.free_threads()
        self._cancel_handler()
        self.advance()
