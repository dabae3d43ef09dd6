"""Flask-SQLAlchemy's `db.session` during a run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from psycopg.pq import TransactionStatus
from sqlalchemy.orm import Session, SessionTransaction

from durable.db import session_state
from durable.db.sessions import on_engine
from durable.db.step_transaction import Guard, StepTransaction
from durable.errors import UsageError
from durable.integrations.flask.on_loop import kept_from_this_thread, never_wait_for_the_pool
from durable.integrations.flask.usage import SCHEMA_MAP, Usage, has_changes, raw_of
from durable.runtime.replay.hosts import current_loop
from durable.runtime.replay.run import CURRENT_RUN, Run
from durable.runtime.replay.transactions import OPEN_TRANSACTION

if TYPE_CHECKING:
    from flask_sqlalchemy import SQLAlchemy

_usage: ContextVar[Usage] = ContextVar("durable_session_usage")
_async_runs: dict[Usage, Run] = {}


class RunSession:
    """Our steps end the session's transactions, so a run's settings are made again in each."""

    def __init__(self, db: "SQLAlchemy") -> None:
        self._db, registry = db, db.session.registry
        if not sa.event.contains(db.session, "after_begin", _began):
            sa.event.listen(db.session, "after_begin", _began)
            registry.createfunc = partial(_steps_or_new, db, registry.createfunc)

    @contextmanager
    def start(self, ctx: object) -> Iterator[None]:
        _usage.set(usage := Usage())
        if current_loop():
            _async_runs[usage] = CURRENT_RUN.get()
        try:
            yield
        finally:
            _async_runs.pop(usage, None)

    def for_threads(self) -> Callable[[], AbstractContextManager[None]]:
        """Each thread's session is its own, and has the settings that the run has made."""
        of_the_run = _usage.get()

        @contextmanager
        def own_usage() -> Iterator[None]:
            usage = Usage(of_the_run)
            usage.settings = dict(of_the_run.settings)
            usage.schema_maps = dict(of_the_run.schema_maps)
            _usage.set(usage)
            yield

        return own_usage

    def is_in_use(self) -> bool:
        scoped, usage = self._db.session, _usage.get()
        usage.is_lent = scoped.registry.has() and scoped().in_transaction()
        return usage.is_lent

    def objection(self) -> str | Callable[[], str | None] | None:
        if not (current_loop() and self.is_in_use()):
            return self._objection()
        usage, lent = _usage.get(), ExitStack()
        lent.callback(setattr, usage, "is_lent", False)
        lent.enter_context(kept_from_this_thread(self._db.session()))

        def on_a_thread() -> str | None:
            with lent, usage.lock:
                if not ((objection := self._objection()) or usage.holds_writes()):
                    usage.let_go()  # its steps have sessions of their own, and need connections
                return objection

        return on_a_thread

    def refresh(self) -> None:
        """An async handler sees what its steps have written, as a plain one does."""
        usage = _usage.get()
        if not (usage.is_stale and (session := usage.session) and current_loop()):
            return
        # A step may still be using its objects, and a change to one must be refused.
        if not (CURRENT_RUN.get().open_steps or has_changes(session)):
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
        elif usage.committed or any(session_state.has_news(raw_of(c)) for c in usage.on_postgres()):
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
        if has_changes(session):
            return True
        unchecked, usage.unchecked = usage.unchecked, set()
        return usage.has_written(unchecked)


def _flush(transaction: StepTransaction) -> None:
    if (handlers := _usage.get().handlers) and handlers.session:
        with handlers.lock:
            if handlers.holds_writes():
                raise UsageError(
                    "a ctx.transaction changed an object that its async handler had loaded, and "
                    "that is of another session: pass its id, and load it in the function"
                )
    transaction.flush()


def _free_one(pool: sa.Pool) -> bool:
    """Take a connection from an async handler that has only read, and is awaiting something."""
    for usage, run in _async_runs.copy().items():
        if not run.writer.loop.is_current or run.open_steps or usage.is_lent:
            continue
        if usage.has_connection_of(pool) and not usage.holds_writes() and usage.let_go():
            return True
    return False


def _status(conn: sa.Connection) -> Any:
    return raw_of(conn).info.transaction_status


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
        session_state.apply(raw_of(conn), settings, local=True)
    if conn.engine in usage.schema_maps and not conn.get_execution_options().get(SCHEMA_MAP):
        conn.execution_options(schema_translate_map=usage.schema_maps[conn.engine])
    if conn not in usage.open_connections():
        usage.connections.append(conn)
        sa.event.listen(conn, "after_cursor_execute", usage.note)


def _steps_or_new(db: "SQLAlchemy", create: Callable[[], Any]) -> Any:
    """A new app context inside a step, or `db.session.remove()`, does not lead out of it."""
    step = OPEN_TRANSACTION.get()
    if step and isinstance(step.transaction.session, db.session.session_factory.class_):
        return step.transaction.session if db.engine is step.database.engine else create()
    session = create()
    if (usage := _usage.get(None)) and current_loop():
        never_wait_for_the_pool(session, lambda pool: not usage.has_connection_of(pool), _free_one)
    return session
