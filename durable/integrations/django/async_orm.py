"""Django's ORM wherever a run's code is: on a thread, or on the event loop with a lent one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from durable.db.session_state import State
from durable.integrations.django import sessions
from durable.integrations.django.asgi import block_on
from durable.integrations.django.lent_threads import LENT, BodyThread, LentThread
from durable.integrations.django.transactions import DjangoOrm
from durable.runtime.replay.hosts import current_loop


class AnyOrm:
    def __init__(self, on_this_thread: DjangoOrm) -> None:
        self._own = on_this_thread

    def around_run(self, ctx: object) -> AbstractContextManager[None]:
        return self._hosting(BodyThread, {})

    def for_steps(self) -> Callable[[], AbstractContextManager[None]]:
        states = lent.states if (lent := LENT.get()) else sessions.states_for_threads()
        return partial(self._hosting, LentThread, states)

    def _hosting(
        self, kind: type[LentThread], states: dict[str, State]
    ) -> AbstractContextManager[None]:
        if loop := current_loop():
            return _lending(kind(self._own, loop, states))
        if LENT.get():  # a plain function of an async handler
            LENT.set(None)
            block_on(None)
        return sessions.sound_connections(states)

    def objection(self) -> str | None:
        return lent.objection if (lent := LENT.get()) else self._own.objection()

    def is_in_use(self) -> bool:
        return bool((lent := LENT.get()) and lent.is_held)

    def commit(self) -> None:
        return lent.end(commit=True) if (lent := LENT.get()) else self._own.commit()

    def roll_back(self) -> None:
        return lent.end(commit=False) if (lent := LENT.get()) else self._own.roll_back()


@contextmanager
def _lending(thread: LentThread) -> Iterator[None]:
    LENT.set(thread)
    block_on(thread)
    try:
        yield
    finally:
        thread.end(commit=False)
