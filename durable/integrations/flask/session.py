"""Flask-SQLAlchemy's `db.session` during a run."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from psycopg.pq import TransactionStatus
from sqlalchemy.orm import Session, SessionTransaction

from durable.db import session_state
from durable.db.session_state import Settings, State
from durable.db.sessions import on_engine, replacing
from durable.db.step_transaction import Guard, StepTransaction, holds_writes
from durable.errors import UsageError
from durable.runtime.replay.hosts import current_loop, has_open_steps, is_in_step
from durable.runtime.replay.transactions import OPEN_TRANSACTION

if TYPE_CHECKING:
    from flask_sqlalchemy import SQLAlchemy

_SCHEMA_MAP = "schema_translate_map"
_READ = re.compile(r"\s*(SELECT|SHOW|PRAGMA|SET|SAVEPOINT|RELEASE|ROLLBACK)\b", re.IGNORECASE)


class _Usage:
    """What one run, or a step that runs beside its handler, has done with `db.session`."""

    session: Session | None = None  # once it has used the database
    is_stale = False  # a step with a session of its own may have changed what this one has loaded

    def __init__(self, handlers: "_Usage | None" = None) -> None:
        self.handlers = handlers
        self.lock = threading.Lock()  # for threads that look into an async handler's
        self.connections: list[sa.Connection] = []
        self.unchecked: set[sa.Connection] = set()  # they may have written since we last asked
        self.settings: dict[sa.Pool, Settings] = {}  # made outside any step: for the whole run
        self.committed: dict[sa.Pool, Settings] = {}  # since then: until the step ends
        self.uncopyable: list[str] = []  # likewise
        self.schema_maps: dict[sa.Engine, Any] = {}

    def open_connections(self) -> list[sa.Connection]:
        self.connections = [conn for conn in self.connections if not conn.closed]
        return [conn for conn in self.connections if not conn.invalidated]

    def on_postgres(self) -> list[sa.Connection]:
        return [conn for conn in self.open_connections() if conn.dialect.driver == "psycopg"]

    def has_written(self, among: set[sa.Connection]) -> bool:
        return any(
            conn.dialect.driver != "psycopg" or holds_writes(_raw(conn))
            for conn in self.open_connections()
            if conn in among
        )

    def note_schema_maps(self) -> None:
        for conn in self.open_connections():
            if schemas := conn.get_execution_options().get(_SCHEMA_MAP):
                self.schema_maps[conn.engine] = schemas

    def note(self, conn: sa.Connection, cursor: Any, statement: str, values: Any, *_: Any) -> None:
        if conn.dialect.driver != "psycopg":
            if not _READ.match(statement):
                self.unchecked.add(conn)
            return
        self.unchecked.add(conn)
        if self.committed or not is_in_step():
            self.note_settings()

    def note_settings(self) -> None:
        for conn in self.on_postgres():
            if session_state.has_news(_raw(conn)):
                pool, state = conn.engine.pool, session_state.state_of(_raw(conn))
                self.committed[pool] = state.settings
                if not is_in_step():
                    self.settings[pool] = state.settings
                # A temporary object counts only once it has outlasted a commit.
                self.uncopyable += {session_state.UNNAMED}.intersection(state.uncopyable)

    def note_committed(self, pool: sa.Pool, state: State) -> None:
        self.committed[pool] = {**self.committed.get(pool, {}), **state.settings}
        self.uncopyable += state.uncopyable

    def settings_for(self, pool: sa.Pool) -> Settings:
        return {**self.settings.get(pool, {}), **self.committed.get(pool, {})}

    def forget_committed(self) -> None:
        self.committed, self.uncopyable = {}, []


_usage: ContextVar[_Usage] = ContextVar("durable_session_usage")


class RunSession:
    """Our steps end the session's transactions, so a run's settings are made again in each."""

    def __init__(self, db: "SQLAlchemy") -> None:
        self._db, registry = db, db.session.registry
        if not sa.event.contains(db.session, "after_begin", _began):
            sa.event.listen(db.session, "after_begin", _began)
            registry.createfunc = partial(_steps_or_new, db, registry.createfunc)

    @contextmanager
    def start(self, ctx: object) -> Iterator[None]:
        _usage.set(_Usage())
        yield

    def for_threads(self) -> Callable[[], AbstractContextManager[None]]:
        """Each thread's session is its own, and has the settings that the run has made."""
        of_the_run = _usage.get()

        @contextmanager
        def own_usage() -> Iterator[None]:
            usage = _Usage(of_the_run)
            usage.settings = dict(of_the_run.settings)
            usage.schema_maps = dict(of_the_run.schema_maps)
            _usage.set(usage)
            yield

        return own_usage

    def is_in_use(self) -> bool:
        return self._db.session.registry.has() and self._db.session().in_transaction()

    def objection(self) -> str | Callable[[], str | None] | None:
        if not (current_loop() and self.is_in_use()):
            return self._objection()
        session, lent = self._db.session(), ExitStack()
        lent.enter_context(_kept_from_this_thread(session))

        def on_a_thread() -> str | None:
            with lent, _usage.get().lock:
                objection, transaction = self._objection(), session.get_transaction()
                # Runs that kept theirs would empty the pool, and the loop would wait for itself.
                if transaction and not (objection or session.in_nested_transaction()):
                    transaction.close()  # unlike a rollback, it expires nothing
                return objection

        return on_a_thread

    def refresh(self) -> None:
        """An async handler sees what its steps have written, as a plain one does."""
        usage = _usage.get()
        if not (usage.is_stale and (session := usage.session) and current_loop()):
            return
        # A step may still be using its objects, and a change to one must be refused.
        if not (has_open_steps() or _has_changes(session)):
            usage.is_stale = False
            session.expire_all()

    def _objection(self) -> str | None:
        usage = _usage.get()
        usage.note_schema_maps()
        usage.note_settings()  # the driver may have been used directly
        if self._holds_writes():
            return (
                "while db.session holds uncommitted writes, which a replay would lose or repeat: "
                "make them inside a ctx.transaction"
            )
        if lacking := usage.uncopyable:
            return (
                f"after making {lacking[0]} on db.session, which a step's connection would lack: "
                f"{session_state.ADVICE}"
            )
        usage.forget_committed()
        return None

    def commit(self) -> None:
        usage = _usage.get()
        usage.unchecked.update(usage.on_postgres())  # the driver may have been used directly
        if self._holds_writes():
            self._db.session.commit()
        elif TransactionStatus.INERROR in map(_status, usage.on_postgres()):
            self.roll_back()  # the code has caught that error
        elif usage.committed or any(session_state.has_news(_raw(c)) for c in usage.on_postgres()):
            self._db.session.commit()  # a replay skips the step, so its settings end with it
        usage.forget_committed()

    def roll_back(self) -> None:
        if self._db.session.registry.has():
            with suppress(sa.exc.DBAPIError):  # a lost connection has rolled back already
                self._db.session.rollback()
        _usage.get().forget_committed()

    @contextmanager
    def for_step(self, engine: sa.Engine, guard: Guard) -> Iterator[StepTransaction]:
        """`db.session` itself is the step's, so that `Model.query` and loaded objects join in."""
        session = self._db.session()
        self.roll_back()  # it has only read, and must not hold one connection as it awaits another
        try:
            with on_engine(engine, guard, session) as transaction:
                yield transaction._replace(flush=partial(_flush, transaction))
        finally:
            session.expire_all()
            _usage.get().forget_committed()

    def _holds_writes(self) -> bool:
        if not self._db.session.registry.has():
            return False
        session, usage = self._db.session(), _usage.get()
        if not session.is_active:  # a flush has failed, and the code has caught that
            session.rollback()
        if _has_changes(session):
            return True
        unchecked, usage.unchecked = usage.unchecked, set()
        return usage.has_written(unchecked)


def _has_changes(session: Session) -> bool:
    return bool(session.new or session.deleted or any(map(session.is_modified, session.dirty)))


def _flush(transaction: StepTransaction) -> None:
    if (handlers := _usage.get().handlers) and (theirs := handlers.session):
        with handlers.lock:
            if _has_changes(theirs) or handlers.has_written(handlers.unchecked):
                raise UsageError(
                    "a ctx.transaction changed an object that its async handler had loaded, and "
                    "that is of another session: pass its id, and load it in the function"
                )
    transaction.flush()


@contextmanager
def _kept_from_this_thread(session: Session) -> Iterator[None]:
    """Another task of the handler may come to use it. That blocks the loop in any case."""
    thread, get_bind, is_back = threading.get_ident(), session.get_bind, threading.Event()

    def wait_first(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            is_back.wait()
        return get_bind(*args, **kwargs)

    try:
        with replacing(session, get_bind=wait_first):
            yield
    finally:
        is_back.set()


def _raw(conn: sa.Connection) -> Any:
    return conn.connection.dbapi_connection


def _status(conn: sa.Connection) -> Any:
    return _raw(conn).info.transaction_status


def _began(session: Session, transaction: SessionTransaction, conn: sa.Connection) -> None:
    if (usage := _usage.get(None)) is None or transaction.nested:
        return
    if usage.handlers:
        usage.handlers.is_stale = True
    # A step may load more of an object that is the handler's, and so through the handler's session.
    if usage.handlers and session is usage.handlers.session:
        usage = usage.handlers
    usage.session = session
    session_state.watch_until_returned(conn, partial(usage.note_committed, conn.engine.pool))
    if settings := usage.settings_for(conn.engine.pool):
        session_state.apply(_raw(conn), settings, local=True)
    if conn.engine in usage.schema_maps and not conn.get_execution_options().get(_SCHEMA_MAP):
        conn.execution_options(schema_translate_map=usage.schema_maps[conn.engine])
    if conn not in usage.open_connections():
        usage.connections.append(conn)
        sa.event.listen(conn, "after_cursor_execute", usage.note)


def _steps_or_new(db: "SQLAlchemy", create: Callable[[], Any]) -> Any:
    """A new app context inside a step, or `db.session.remove()`, does not lead out of it."""
    step = OPEN_TRANSACTION.get()
    if step and isinstance(step.transaction.session, db.session.session_factory.class_):
        return step.transaction.session if db.engine is step.database.engine else create()
    return create()
