"""Running our statements inside a caller's Session or Connection."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import psycopg
import sqlalchemy as sa
from psycopg.pq import TransactionStatus
from sqlalchemy.orm import Session, scoped_session

from durable.errors import ConfigurationError
from durable.models import SCHEMA, Execution
from durable.sql import citus
from durable.sql.contention import apply_settings, set_everywhere
from durable.sql.cursors import binary_cursor
from durable.sql.fitness import check_schema, explaining_refusals

SessionLike = Session | scoped_session[Any] | sa.Connection

OWN = "durable_own"  # an execution option: the connection is ours, and is set up already
STANDS_FOR = "durable_stands_for"  # another: whose transaction a view from `db/views.py` is in
_NOT_AWAITED = (
    "this call blocks, so it cannot join an async session's transaction: use its awaited twin, as "
    "in `await app.ainvoke(..., session=session)`. If it has none, as in durable.services, call it "
    "on a thread, with a Session on app.database.engine"
)
# A Session that routes is asked where it would send this, so that it names the primary.
_A_WRITE = {"mapper": sa.inspect(Execution), "clause": sa.update(Execution)}
_STREAMING = ("stream_results", "yield_per")  # a server-side cursor takes only a plain SELECT
SERVER_FACTS = sa.select(sa.func.pg_backend_pid(), citus.IS_INSTALLED)


class Server(NamedTuple):
    """What a connection leads to."""

    is_pooler: bool
    is_citus: bool

    @classmethod
    def of(cls, raw: psycopg.Connection[Any], facts: Sequence[Any]) -> "Server":
        backend_pid, is_citus = facts
        # PgBouncer and its kin hand the client a made-up process id.
        return cls(raw.info.backend_pid != backend_pid, is_citus)


# For each engine, the schemas found in order.
_checked: WeakKeyDictionary[sa.Engine, dict[str, Server]] = WeakKeyDictionary()


def is_async(session: object) -> bool:
    """Without importing SQLAlchemy's asyncio extension, which needs greenlet."""
    return iscoroutinefunction(getattr(session, "commit", None))


def owner_of(session: SessionLike) -> SessionLike:
    """Whoever will end its transaction."""
    if isinstance(session, sa.Connection):
        return session.get_execution_options().get(STANDS_FOR, session)  # type: ignore[no-any-return]
    return session


def connection_of(session: SessionLike) -> sa.Connection:
    if isinstance(session, sa.Connection):
        return session
    if not isinstance(session, Session | scoped_session):
        if is_async(session):
            raise ConfigurationError(_NOT_AWAITED)
        raise ConfigurationError(
            f"session= takes a SQLAlchemy Session or Connection, not {type(session).__name__}"
        )
    try:
        return session.connection(bind_arguments=dict(_A_WRITE))
    except sa.exc.UnboundExecutionError:
        return session.connection(bind_arguments={"bind": _only_bind(session)})


def _only_bind(session: Session | scoped_session[Any]) -> sa.Engine | sa.Connection:
    held = vars(session() if isinstance(session, scoped_session) else session)
    binds = set(held.get("binds", held.get("_Session__binds", {})).values())  # private before 2.1
    if len(binds) != 1:
        raise ConfigurationError(
            "this Session does not say which engine has durable's tables: "
            "add `durable.models.Base: engine` to its binds="
        )
    return binds.pop()  # type: ignore[no-any-return]


def require_psycopg(dialect: sa.Dialect, *, may_be_async: bool = False) -> None:
    if dialect.name != "postgresql":
        raise ConfigurationError(f"durable needs PostgreSQL, and this database is {dialect.name}")
    if dialect.driver != "psycopg":
        raise ConfigurationError(
            f"durable needs the psycopg 3 driver, and this engine uses "
            f"{dialect.driver}: create it with a URL that starts postgresql+psycopg://"
        )
    if dialect.is_async and not may_be_async:
        raise ConfigurationError(_NOT_AWAITED)


@contextmanager
def joined(session: SessionLike, schema: str | None = None) -> Iterator[sa.Connection]:
    """The caller's connection, fit for our statements, and afterwards as it was."""
    conn = connection_of(session)
    options = conn.get_execution_options()
    if options.get(OWN):
        yield conn
        return
    require_psycopg(conn.dialect)
    lent: Any = conn.connection.dbapi_connection
    raw = lent.connection  # psycopg's own, even if `lent` wraps it
    theirs = options.get("schema_translate_map")
    schema = schema or (theirs or {}).get(SCHEMA, SCHEMA)
    with explaining_refusals(schema), ExitStack() as undo:
        if theirs or schema != SCHEMA:
            # Replaced, not merged: a cached statement needs a map of the same shape each time.
            conn.execution_options(schema_translate_map={SCHEMA: schema})
            undo.callback(conn.execution_options, schema_translate_map=theirs)
        if streaming := {name: options[name] for name in _STREAMING if options.get(name)}:
            conn.execution_options(**dict.fromkeys(streaming))
            undo.callback(conn.execution_options, **streaming)
        if "cursor" not in vars(lent):
            lent.cursor = partial(binary_cursor, raw)
            undo.callback(delattr, lent, "cursor")
        known = _checked.setdefault(conn.engine, {})
        if schema not in known or known[schema].is_pooler:
            undo.callback(setattr, raw, "prepare_threshold", raw.prepare_threshold)
            raw.prepare_threshold = None
        if raw.autocommit and raw.info.transaction_status == TransactionStatus.IDLE:
            undo.enter_context(raw.transaction())  # or our locks would last one statement
        if (encoding := raw.pgconn.parameter_status(b"client_encoding")) != b"UTF8":
            apply_settings(conn, {"client_encoding": "UTF8"})
            as_it_was = partial(apply_settings, conn, {"client_encoding": encoding.decode()})
            undo.callback(_unless_aborted, raw, as_it_was)
        if schema not in known:
            check_schema(conn, schema)
            known[schema] = Server.of(raw, conn.execute(SERVER_FACTS).one())
        if known[schema].is_citus and not citus.enter_cell(conn, schema, {}):
            undo.callback(_unless_aborted, raw, set_everywhere(conn, citus.LITERALS))
        yield conn


def _unless_aborted(raw: psycopg.Connection[Any], restore: Callable[[], None]) -> None:
    if raw.info.transaction_status == TransactionStatus.INTRANS:  # or else the rollback does it
        restore()
