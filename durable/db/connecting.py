"""Opening connections as the host's engine does, without ever keeping one of the host's."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.rows import tuple_row

from durable.db import urls
from durable.db.sockets import Raw, ReplyBound, network_bounds
from durable.errors import ConfigurationError, DatabaseUnavailable, DurableError
from durable.services.cursors import Cursor

_HOOK_REPLY = 5.0  # seconds for each statement of the host's connect hooks
_ENCODING = {"client_encoding": "UTF8"}
# libpq reports these as failures to connect.
_BAD_PARAMETER = re.compile(
    r"invalid (connection option|integer value|port number|\S+ value)|bad value for"
    r"|could not match \d+ (port numbers|host names)"
)

_connecting_for_us: ContextVar[bool] = ContextVar("connecting_for_us", default=False)


class Connector:
    """Its connections pass through the engine's hooks, and take no place in the engine's pool."""

    def __init__(self, engine: sa.Engine) -> None:
        self.engine = engine
        self._creates_afresh = False
        if not sa.event.contains(engine, "do_connect", _connect_with_bounds):
            sa.event.listen(engine, "do_connect", _connect_with_bounds)

    def connect(self) -> Raw:
        reset = _connecting_for_us.set(True)
        try:
            return self._open()
        except DurableError:
            raise
        except Exception as error:  # a hook that fetches a token may fail in any way
            raise _explained(error, self.engine.url) from None
        finally:
            _connecting_for_us.reset(reset)

    def _open(self) -> Raw:
        pool: Any = self.engine.pool.recreate()
        create = pool._invoke_creator
        pool._creator = lambda record: self._unshared(lambda: create(record))
        lent = pool.connect()
        raw: Raw = lent.dbapi_connection
        lent.detach()
        raw.commit()  # whatever the host's connect hooks have set
        raw.cursor_factory, raw.row_factory = Cursor, tuple_row
        return raw

    def _unshared(self, create: Callable[[], Any]) -> Raw:
        """A `creator=` may hand out a connection that lives on in the host. That one is copied."""
        raw: Raw = create()
        if isinstance(raw.wait, ReplyBound):  # `_connect_with_bounds` has just opened it
            return raw
        if give_back := _way_back(raw):
            try:
                return _copy_of(raw)
            finally:
                give_back()
        if not self._creates_afresh:
            if (second := create()) is raw:
                return _copy_of(raw)
            second.close()
            self._creates_afresh = True
        ReplyBound.set(raw, _HOOK_REPLY)
        return raw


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
    params: dict[str, Any] = network_bounds() | login | _ENCODING
    with ExitStack() as on_error:
        raw = psycopg.connect(**params)
        on_error.callback(raw.close)
        ReplyBound.set(raw, _HOOK_REPLY)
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
    params = network_bounds() | params | _ENCODING
    hooks = list(dialect.dispatch.do_connect)
    for hook in hooks[hooks.index(_connect_with_bounds) + 1 :]:
        if (raw := hook(dialect, record, args, params)) is not None:
            return raw
    raw = dialect.connect(*args, **params)
    ReplyBound.set(raw, _HOOK_REPLY)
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
