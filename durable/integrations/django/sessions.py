"""Django's connections on a run's threads: all have the run's settings, and none keeps them."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from django import db
from django.db import connections
from django.db.backends.signals import connection_created

from durable.db import session_state
from durable.db.faults import SHORTAGE
from durable.db.session_state import Settings, State
from durable.db.step_transaction import ask
from durable.errors import UsageError

# By alias, the state of the connections of the thread that started this one.
_inherited: ContextVar[Mapping[str, State]] = ContextVar("durable_sessions")
# By alias, the handler's settings on connections that do not autocommit.
_kept: ContextVar[dict[str, Settings]] = ContextVar("durable_kept_settings")


def with_sound_connections(ctx: object) -> AbstractContextManager[None]:
    """What Django does around a request, and a check of kept connections."""
    db.reset_queries()
    db.close_old_connections()
    for each in connected():
        if not each.is_usable():
            each.close()
    return _for_the_run({})


def for_threads() -> Callable[[], AbstractContextManager[None]]:
    own = {each.alias: _state_for_threads(each) for each in _on_postgres()}
    return partial(_for_the_run, {**_inherited.get(), **own})


def _state_for_threads(connection: Any) -> State:
    raw = connection.connection
    state = session_state.state_of(raw)
    # A thread sets them for its whole session, which a pooler would lend to other clients.
    may_be_local = not connection.autocommit and session_state.changed(raw, state.settings)
    if may_be_local and ask(raw, "SELECT pg_backend_pid()")[0] != raw.info.backend_pid:
        state.uncopyable.append("the settings of a transaction on the pooler")
    return state


def keep_settings() -> None:
    """Without autocommit, a step ends the transaction in which the handler has made them."""
    for each in _on_postgres():
        if not each.autocommit and session_state.has_news(each.connection):
            _kept.get()[each.alias] = session_state.state_of(each.connection).settings


def restore_settings() -> None:
    for each in _on_postgres():
        if not each.autocommit and (settings := _kept.get().get(each.alias)):
            session_state.apply(each.connection, settings, local=True)


@contextmanager
def _for_the_run(inherited: Mapping[str, State]) -> Iterator[None]:
    thread = threading.get_ident()

    def opened(connection: Any, **_: Any) -> None:
        if threading.get_ident() == thread and connection.vendor == "postgresql":
            _prepare(connection, inherited.get(connection.alias))

    _inherited.set(inherited)
    _kept.set({})
    for each in _on_postgres():
        session_state.watch(each.connection)
    connection_created.connect(opened)  # only now, so that it comes after the project's receivers
    try:
        yield
    finally:
        connection_created.disconnect(opened)
        for each in _on_postgres():
            _close_if_changed(each)
        db.close_old_connections()
        if SHORTAGE:  # or idle threads would keep them, while runs on other threads go without
            connections.close_all()


def _prepare(connection: Any, state: State | None) -> None:
    if _close_if_changed(connection):  # a run gave it back to Django's pool before its own end
        return connection.connect()  # type: ignore[no-any-return]
    session_state.watch(connection.connection)
    if state and state.uncopyable:
        connection.close()
        raise UsageError(
            f"a branch or a step with a timeout has a connection of its own, which would lack "
            f"{state.uncopyable[0]} of DATABASES[{connection.alias!r}]: use a ctx.step with no "
            f"timeout, or {session_state.ADVICE}"
        )
    if state:
        session_state.apply(connection.connection, state.settings, local=False)


def _close_if_changed(connection: Any) -> bool:
    if left := session_state.stop_watching(connection.connection):
        connection.close()
    return left is not None


def connected() -> list[Any]:
    return [each for each in connections.all(initialized_only=True) if each.connection is not None]


def _on_postgres() -> list[Any]:
    return [each for each in connected() if each.vendor == "postgresql"]
