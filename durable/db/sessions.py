"""Holding a SQLAlchemy Session to a step's transaction."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import sqlalchemy as sa
from sqlalchemy.orm import Session

from durable.db.connect import exclusive_connection
from durable.db.session_state import watch_until_returned
from durable.db.step_transaction import Guard, StepTransaction, TransactionLost, ask
from durable.errors import DatabaseUnavailable

# Two connections that agree on all of this can stand in for each other.
_PLACE = (
    "SELECT pg_postmaster_start_time(), current_database(), current_user, "
    "current_setting('search_path')"
)
_OF_A_TRANSACTION = ("isolation_level", "postgresql_readonly", "postgresql_deferrable")
_twins: WeakKeyDictionary[sa.Pool, bool] = WeakKeyDictionary()
HELD: dict[sa.Connection, Session] = {}  # the session of each open step, by its connection


@contextmanager
def on_engine(
    engine: sa.Engine, guard: Guard, session: Session | None = None
) -> Iterator[StepTransaction]:
    """A step on the host's engine. A `session` that is given must not be in a transaction."""
    with ExitStack() as stack:
        if session is None:
            session = stack.enter_context(Session(engine, expire_on_commit=False))
        try:
            binds = _Binds(session, engine, stack)
        except DatabaseUnavailable as error:
            raise TransactionLost(str(error)) from error
        guard.raw = cast(Any, binds.main.connection.dbapi_connection)
        stack.enter_context(replacing(session, get_bind=binds.choose))
        with held(session, binds.main, guard) as transaction:
            yield transaction
            binds.commit_others()


@contextmanager
def held(session: Session, conn: sa.Connection, guard: Guard) -> Iterator[StepTransaction]:
    """Keep the session in one transaction, so that its listeners hear only of the real commit."""

    def flush_as_commit() -> None:
        session.flush()
        if session.expire_on_commit:
            session.expire_all()

    savepoint = partial(session.begin, nested=True)
    connection = partial(session.connection, {"bind": conn})
    HELD[conn] = session
    try:
        connection()  # the host's `after_begin` listeners come first
        guard.arm()
        sa.event.listen(conn, "before_cursor_execute", guard.before_statement)
        with replacing(session, commit=flush_as_commit, begin=savepoint, close=lambda: None):
            yield StepTransaction(session, connection, session.flush)
        session.commit()
    except BaseException:
        with suppress(sa.exc.SQLAlchemyError):  # it is lost, or a listener failed after the commit
            session.rollback()
        if unfinished := session.get_transaction():
            unfinished.close()
        raise
    finally:
        del HELD[conn]


@contextmanager
def replacing(target: object, **methods: object) -> Iterator[None]:
    own = vars(target)
    before = {name: own[name] for name in methods if name in own}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del own[name]
        own.update(before)


class _Binds:
    """Gives every engine on the step's database the step's connection, and any other its own."""

    def __init__(self, session: Session, engine: sa.Engine, stack: ExitStack) -> None:
        self._choose, self._stack = session.get_bind, stack
        usual = self._choose().engine
        self._usual = usual if usual.pool is engine.pool else engine
        self.main = self._connect(self._usual)
        self._others: dict[sa.Pool, sa.Connection] = {}
        self._options: dict[sa.Connection, dict[str, Any]] = {}

    def choose(self, *args: Any, **kwargs: Any) -> sa.Connection:
        bind = self._choose(*args, **kwargs)
        if isinstance(bind, sa.Connection):
            return bind
        if bind.pool is self._usual.pool or self._is_twin(bind):
            conn = self.main
        elif bind.pool in self._others:
            conn = self._others[bind.pool]
        else:
            conn = self._others[bind.pool] = self._connect(bind)
        # A session asks before each statement, so one connection can serve each bind's options.
        wanted = _statement_options(bind)
        if wanted != (present := self._options.get(conn, _statement_options(conn.engine))):
            conn.execution_options(**dict.fromkeys(present) | wanted)
            self._options[conn] = wanted
        return conn

    def commit_others(self) -> None:
        """Just before the step's own commit: a crash between them repeats, but loses nothing."""
        if self._others:
            self.main.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")  # fail before they commit
        for conn in self._others.values():
            conn.connection.commit()

    def _connect(self, engine: sa.Engine) -> sa.Connection:
        conn = self._stack.enter_context(exclusive_connection(engine))
        raw: Any = conn.connection.dbapi_connection
        if conn.dialect.name == "postgresql" and raw.autocommit:
            conn.execution_options(isolation_level="READ COMMITTED")
        watch_until_returned(conn)
        return conn

    def _is_twin(self, other: sa.Engine) -> bool:
        if other.pool not in _twins:
            is_like = other.driver == "psycopg" and other.url.database == self._usual.url.database
            _twins[other.pool] = is_like and _place(other) == _place(self._usual)
        return _twins[other.pool]


def _place(engine: sa.Engine) -> tuple[Any, ...]:
    """Asked of a new connection, since a pooled one may carry a request's settings."""
    pool = engine.pool.recreate()
    lent = pool.connect()
    try:
        return ask(lent.dbapi_connection, _PLACE)  # type: ignore[arg-type]
    finally:
        lent.close()
        pool.dispose()


def _statement_options(engine: sa.Engine) -> dict[str, Any]:
    options = engine.get_execution_options()
    return {name: value for name, value in options.items() if name not in _OF_A_TRANSACTION}
