"""The thread on which async code uses Django's connections. It is taken at the first use."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, TypeVar, cast

from durable.db.session_state import State
from durable.integrations.django import sessions
from durable.runtime.errands import Errands
from durable.runtime.hooks import Orm
from durable.runtime.loop import Caught, EventLoop, caught, uncaught
from durable.runtime.promise import Promise, Slots
from durable.runtime.replay.hosts import committing
from durable.runtime.replay.run import CURRENT_RUN

T = TypeVar("T")

LENT: ContextVar["LentThread | None"] = ContextVar("durable_lent_thread", default=None)
"""That of the async step or handler that is under way."""


class LentThread(Errands):
    """A step's, which it keeps to its end. `states` are those that its connections are given."""

    objection: str | None = None  # to a keyed call
    _stay: Promise[Caught] | None = None  # while it has a thread, or is in line for one
    _commits = True
    _is_calling: bool | None = None  # None until its thread has come to a call

    def __init__(self, orm: Orm, loop: EventLoop, states: dict[str, State]) -> None:
        super().__init__()
        self.states, self._orm, self._loop = states, orm, loop
        self._run = CURRENT_RUN.get(None)

    @property
    def _slots(self) -> Slots:
        return self._loop.slots

    @property
    def is_held(self) -> bool:
        return self._stay is not None

    def aside(self) -> "LentThread":
        """Another with the same settings, for one call."""
        return BodyThread(self._orm, self._loop, dict(self.states))

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        with self._lock:
            future = super().submit(fn, *args, **kwargs)
            if self._stay is None:
                self._stay = stay = Promise[Caught]()
                if slot := self._slots.take(stay, self._run):
                    slot.then(lambda _: self._start(stay))
                else:
                    self._start(stay)
        return future

    def end(self, *, commit: bool) -> None:
        """Wait for the commit or the rollback, and raise its error."""
        with self._lock:
            if self.is_shut:
                return
            self._commits, stay = commit, self._stay
            self.shutdown()
        if stay and (commit or self._is_calling is False):
            uncaught(stay.result())
        elif stay and self._is_calling:  # it has timed out, and is left as a plain function is
            self._slots.give_back(stay)

    def _start(self, stay: Promise[Caught]) -> None:
        def done(result: None, error: BaseException | None) -> None:
            self._slots.give_back(stay)
            stay.keep((result, error))

        self._loop.threads.start(partial(Context().run, self._serve), done)

    def _serve(self) -> None:
        with ExitStack() as stack:
            _, unready = caught(stack.enter_context, sessions.sound_connections(self.states))
            if not unready:
                stack.enter_context(committing(self._orm, lambda: self._commits))
            while self.do_next(partial(self._call, unready)) and not self._lets_go():
                pass

    def _call(self, unready: BaseException | None, fn: Callable[[], T]) -> T:
        if unready:
            raise unready
        self._is_calling = True
        try:
            return fn()
        finally:
            self._is_calling = False

    def _lets_go(self) -> bool:
        return False


class BodyThread(LentThread):
    """A handler's, outside its steps. It is given back whenever its connections hold nothing.

    Their settings go to `states`, for the run's steps and for the thread that it has next.
    """

    _holds_anything = False

    @property
    def _slots(self) -> Slots:
        return self._loop.body_slots

    def _call(self, unready: BaseException | None, fn: Callable[[], T]) -> T:
        return super()._call(unready, partial(self._call_and_look, fn))

    def _call_and_look(self, fn: Callable[[], T]) -> T:
        """Before its caller goes on, perhaps to a step."""
        try:
            return fn()
        finally:
            self.states = self.states | sessions.changed_states()
            self.objection = cast(str | None, self._orm.objection())
            is_bound = any(each.uncopyable for each in self.states.values())
            self._holds_anything = is_bound or sessions.holds_anything()

    def _lets_go(self) -> bool:
        with self._lock:
            if self._holds_anything or not self._queue.empty():
                return False
            self._stay = self._is_calling = None
            return True
