"""Django's connections on a run's threads: all have the run's settings, and none keeps them."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from django import db
from django.db import connections
from django.db.backends.signals import connection_created
from psycopg.pq import TransactionStatus

from durable.db import session_state
from durable.db.faults import SHORTAGE
from durable.db.session_state import Settings, State
from durable.db.step_transaction import ask, holds_writes
from durable.errors import UsageError

# An `aiterator()` that is under way has a cursor.
_HAS_CURSORS_OR_LOCKS = """
    SELECT EXISTS (SELECT FROM pg_catalog.pg_cursors WHERE name <> '') OR EXISTS (
        SELECT FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
    )
"""

# By alias, the state of the connections of the thread that started this one.
_inherited: ContextVar[Mapping[str, State]] = ContextVar("durable_sessions")
# By alias, the handler's settings on connections that do not autocommit.
_kept: ContextVar[dict[str, Settings]] = ContextVar("durable_kept_settings")


def states_for_threads() -> dict[str, State]:
    own = {each.alias: _state_for_threads(each) for each in _on_postgres()}
    return {**_inherited.get(), **own}


def changed_states() -> dict[str, State]:
    news = [each for each in _on_postgres() if session_state.has_news(each.connection)]
    return {each.alias: _state_for_threads(each) for each in news}


def holds_anything() -> bool:
    """Whether this thread's connections have something that another's could not take over."""
    return any(map(_holds_anything, connected()))


def _holds_anything(connection: Any) -> bool:
    if connection.autocommit != connection.settings_dict["AUTOCOMMIT"]:
        return True
    if connection.in_atomic_block or connection.vendor != "postgresql":
        return bool(connection.in_atomic_block or not connection.autocommit)
    raw = connection.connection
    if raw.info.transaction_status not in (TransactionStatus.IDLE, TransactionStatus.INTRANS):
        return not connection.autocommit  # whoever commits must hear that it has failed
    return holds_writes(raw) or bool(ask(raw, _HAS_CURSORS_OR_LOCKS)[0])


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
def sound_connections(inherited: Mapping[str, State]) -> Iterator[None]:
    """What Django does around a request, and a check of kept connections."""
    db.reset_queries()
    db.close_old_connections()
    for each in connected():
        # What a kept one lacks is refused when it is opened again, and so only if it is used.
        if not each.is_usable() or (each.alias in inherited and inherited[each.alias].uncopyable):
            each.close()
    thread = threading.get_ident()

    def opened(connection: Any, **_: Any) -> None:
        if threading.get_ident() == thread and connection.vendor == "postgresql":
            _prepare(connection, inherited.get(connection.alias))

    _inherited.set(inherited)
    _kept.set({})
    connection_created.connect(opened)  # only now, so that it comes after the project's receivers
    try:
        for each in _on_postgres():
            _prepare(each, inherited.get(each.alias))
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
            "a branch, a step with a timeout and each step of an async handler have a connection "
            f"of their own, which would lack {state.uncopyable[0]} of "
            f"DATABASES[{connection.alias!r}]: {session_state.ADVICE}"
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
