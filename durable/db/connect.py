"""Opening connections as the host's engine does, without ever keeping one of the host's."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakSet

import psycopg
import sqlalchemy as sa
from psycopg.rows import tuple_row

from durable.db import urls
from durable.db.hosts import connect_to_primary
from durable.db.liveness import Raw, ReplyTimeout, network_timeouts
from durable.errors import ConfigurationError, DatabaseUnavailable, DurableError
from durable.sql.cursors import Cursor

_HOOK_REPLY = 5.0  # seconds for each statement of the host's connect hooks
_ENCODING = {"client_encoding": "UTF8"}
# libpq reports these as failures to connect.
_BAD_PARAMETER = re.compile(
    r"invalid (connection option|integer value|port number|\S+ value)|bad value for"
    r"|could not match \d+ (port numbers|host names)"
)
_SHARING_POOLS = (sa.StaticPool, sa.SingletonThreadPool)

_create_afresh: WeakSet[sa.Dialect] = WeakSet()  # of engines seen to open a connection each time
_connecting_for_us: ContextVar[bool] = ContextVar("connecting_for_us", default=False)


def add_hook(engine: sa.Engine) -> sa.Engine:
    """Ready an engine for `connect_like`. Its own connections are made as before."""
    if not sa.event.contains(engine, "do_connect", _connect_with_bounds):
        sa.event.listen(engine, "do_connect", _connect_with_bounds)
    return engine


def follow_primary(engine: sa.Engine) -> None:
    """For an engine that we have made: its own connections find the primary as ours do."""

    @sa.event.listens_for(engine, "do_connect")
    def connect(dialect: Any, record: object, args: list[Any], params: dict[str, Any]) -> Any:
        if _connecting_for_us.get():
            return None
        return connect_to_primary(partial(dialect.connect, *args), params)


def connect_like(engine: sa.Engine) -> Raw:
    """A connection of ours. It passes through the engine's hooks, but is not in its pool."""
    reset = _connecting_for_us.set(True)
    try:
        lent = _pool_apart(engine).connect()
        raw: Any = lent.dbapi_connection
        lent.detach()
        ReplyTimeout.set(raw, _HOOK_REPLY)
        raw.commit()  # whatever the host's connect hooks have set
    except DurableError:
        raise
    except Exception as error:  # a hook that fetches a token may fail in any way
        raise _explained(error, engine.url) from None
    finally:
        _connecting_for_us.reset(reset)
    raw.cursor_factory, raw.row_factory = Cursor, tuple_row
    return raw  # type: ignore[no-any-return]


@contextmanager
def exclusive_connection(engine: sa.Engine) -> Iterator[sa.Connection]:
    """One of the engine's own, on which nobody else can commit or roll back meanwhile."""
    with ExitStack() as stack:
        pool = engine.pool
        if isinstance(pool, _SHARING_POOLS) and engine.driver == "psycopg":
            pool = _pool_apart(engine)
            stack.callback(pool.dispose)
        try:
            conn = (
                engine.connect() if pool is engine.pool else sa.Connection(engine, pool.connect())
            )
        except DurableError:
            raise
        except Exception as error:
            raise _explained(error, engine.url) from error
        with conn:
            yield conn


def _pool_apart(engine: sa.Engine) -> sa.Pool:
    """An empty pool like the engine's, which never holds a connection that the host has too."""
    pool: Any = engine.pool.recreate()
    if engine.dialect.server_version_info is None:  # each must wait while the other sets it up
        pool.dispatch.connect = engine.pool.dispatch.connect
    create = pool._invoke_creator

    def create_unshared(record: Any) -> Any:
        raw: Any = create(record)
        if isinstance(raw.wait, ReplyTimeout):  # `_connect_with_bounds` has just opened it
            return raw
        # A `creator=` or a hook may lend from a pool of its own, or have only one connection.
        if give_back := _way_back(raw):
            try:
                return _copy_of(raw)
            finally:
                give_back()
        if engine.dialect not in _create_afresh:
            if (second := create(record)) is raw:
                return _copy_of(raw)
            second.close()
            _create_afresh.add(engine.dialect)
        return raw

    pool._creator = create_unshared
    return pool  # type: ignore[no-any-return]


def _way_back(raw: Any) -> Callable[[], object] | None:
    """How to return a connection that came out of a pool."""
    if type(raw).close is not psycopg.Connection.close:
        return raw.close  # type: ignore[no-any-return]
    pool = getattr(raw, "_pool", None)  # psycopg_pool's mark
    return None if pool is None else lambda: pool.putconn(raw)


def _copy_of(theirs: Raw) -> Raw:
    """A new connection to the same server, with the same login and role."""
    with theirs.lock:  # straight on libpq, which begins no transaction
        shown = theirs.pgconn.exec_(b"SHOW role")
    if not shown.ntuples:
        raise psycopg.OperationalError(shown.get_error_message())
    role = (shown.get_value(0, 0) or b"").decode(theirs.info.encoding)
    login = theirs.info.get_parameters() | {"password": theirs.info.password}
    params: dict[str, Any] = network_timeouts() | login | _ENCODING
    with ExitStack() as on_error:
        raw = psycopg.connect(context=theirs.adapters, **params)
        on_error.callback(raw.close)
        raw.execute("SELECT set_config('role', %s, false)", [role])
        raw.commit()
        on_error.pop_all()
    return raw


def _connect_with_bounds(
    dialect: Any, record: object, args: list[Any], params: dict[str, Any]
) -> Any:
    if not _connecting_for_us.get():
        return None
    # A copy, as SQLAlchemy 2.0 gives the host's connections the same dict. Using it means
    # connecting here, which would hide the hooks that were added after this one.
    params = network_timeouts() | params | _ENCODING
    hooks = list(dialect.dispatch.do_connect)
    for hook in hooks[hooks.index(_connect_with_bounds) + 1 :]:
        if (raw := hook(dialect, record, args, params)) is not None:
            return raw
    connect = partial(dialect.connect, *args)
    raw = connect_to_primary(connect, params) or connect(**params)
    if not dialect.is_async:
        ReplyTimeout.set(raw, _HOOK_REPLY)
    return raw


def _explained(error: Exception, url: sa.URL) -> DurableError:
    cause = getattr(error, "orig", error)
    is_drivers = isinstance(cause, psycopg.Error)
    said = str(cause) if is_drivers else f"{type(cause).__name__}: {cause}"
    why = urls.without_password(" ".join(said.split()), url)
    if is_drivers and "FATAL" not in said and _BAD_PARAMETER.search(said):
        return ConfigurationError(
            f"the database URL has a parameter that PostgreSQL's client does not take ({why}): "
            "correct or remove it"
        )
    if not is_drivers:
        return DatabaseUnavailable(
            f"cannot connect to PostgreSQL at {urls.describe(url)}. Check the engine's hooks and "
            f"connect_args. Connecting raised {why}"
        )
    return DatabaseUnavailable(
        f"cannot connect to PostgreSQL at {urls.describe(url)}. Check the database "
        f"URL, and that the server is running. It said: {why}"
    )
