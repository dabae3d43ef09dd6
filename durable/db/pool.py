"""Our own connections: READ COMMITTED, bounded by the server, and apart from the host's pool."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from copy import copy
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakSet

import psycopg
import sqlalchemy as sa

from durable.db.compiled import STATEMENT_CACHE, Rows, compiled
from durable.db.gate import Gate
from durable.db.liveness import Raw, ReplyTimeout, is_readable
from durable.errors import DatabaseUnavailable
from durable.models import SCHEMA
from durable.sql import citus
from durable.sql.contention import INDEX_PLANS, PATIENCE, apply_settings
from durable.sql.transaction import OWN, SERVER_FACTS, Server

T = TypeVar("T")

_GRACE = 2.0  # seconds for the server's own timeout to reach us
_REPLAN_EVERY = 3.0
_MOST_CROWDED = 20  # times as long, by when autovacuum has analysed a table that has grown
_TRUSTED_FOR = 0.02  # seconds after a reply in which a connection is taken to be open
_SERVER_FACTS = str(SERVER_FACTS).encode()
_ONE_SNAPSHOT = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
_LONGEST_TIMEOUT = 2**31 - 1  # milliseconds, or nearly 25 days
# How values are written as text, whatever the server, the role or the URL prefers.
_FORMATS = {"client_encoding": "UTF8", "TimeZone": "UTC", **citus.LITERALS}
_only_idle = ContextVar("durable_only_idle_connections", default=False)
_engines: WeakSet[sa.Engine] = WeakSet()


def timeout_setting(seconds: float) -> str:
    """The nearest value that PostgreSQL takes for a timeout. To it, 0 means none."""
    return str(round(min(max(seconds * 1000, 1), _LONGEST_TIMEOUT)))


class Timeouts(NamedTuple):
    """In seconds."""

    statement: float = 60
    idle: float = 30  # between two statements of a transaction
    connect: float | None = None  # to get a connection, and again for its first reply
    lock: float | None = None  # to wait for a lock, if less than for the statement

    @classmethod
    def for_migrations(cls) -> "Timeouts":
        return cls(statement=86_400)  # an index on a long history takes as long as it takes

    def settings(self) -> dict[str, str]:
        return {
            "statement_timeout": timeout_setting(self.statement),
            "idle_in_transaction_session_timeout": timeout_setting(self.idle),
            **({"lock_timeout": timeout_setting(self.lock)} if self.lock else {}),
        }


class ConnectTimeout(DatabaseUnavailable):
    pass


def is_transient(error: BaseException) -> bool:
    """The database is away, slow or changing over, so the same work may succeed later."""
    if citus.has_lost_a_node(getattr(error, "orig", error)):
        return True
    if isinstance(error, sa.exc.DBAPIError):
        state = getattr(error.orig, "sqlstate", None) or ""
        if error.connection_invalidated or state == psycopg.errors.ReadOnlySqlTransaction.sqlstate:
            return True
        return isinstance(error, sa.exc.OperationalError) and not state.startswith("54")
    return isinstance(error, DatabaseUnavailable | sa.exc.TimeoutError | psycopg.OperationalError)


def look_after(engine: sa.Engine) -> sa.Engine:
    """Make an engine of ours safe across forks, killed backends and PgBouncer."""
    _engines.add(engine)

    @sa.event.listens_for(engine, "connect", insert=True)
    def detect_server(raw: Raw, record: Any) -> None:
        [facts] = raw.execute(_SERVER_FACTS, prepare=False).fetchall()
        raw.commit()
        server = Server.of(raw, facts)
        record.info.update(server=server, pooler=server.is_pooler)
        if server.is_pooler:
            raw.prepare_threshold = None

    @sa.event.listens_for(engine, "checkout")
    def replace_if_closed(raw: Raw, record: Any, _: Any) -> None:
        is_trusted = record.info.get("trusted_until", 0) > time.monotonic()
        if raw.closed or (not is_trusted and is_readable(raw)):
            raise sa.exc.DisconnectionError

    return engine


def _leave_parents_connections() -> None:
    for engine in _engines:
        engine.dispose(close=False)


os.register_at_fork(after_in_child=_leave_parents_connections)


class _WouldConnect(Exception):
    pass


def _connect_if_allowed(connect: Callable[[], Raw]) -> Raw:
    if _only_idle.get():
        raise _WouldConnect
    return connect()


def _close_if_connected(arrival: Future[sa.Connection]) -> None:
    if not arrival.exception():
        arrival.result().close()


class Pool:
    """`hot` suits a worker: a few statements, planned once and always by index.

    With `overflow=None` it has no ceiling, but goes beyond `size` only as far as its users hang.
    """

    def __init__(
        self,
        connect: Callable[[], Raw],
        schema: str,
        *,
        size: int,
        overflow: int | None = 0,
        timeouts: Timeouts = Timeouts(),  # noqa: B008
        hot: bool = False,
    ) -> None:
        self._schema, self._timeouts, self._hot = schema, timeouts, hot
        self._schemas: set[str] = set()  # that `using` has named
        self.is_citus = False  # known once it has been used
        self._admitted: Callable[[], AbstractContextManager[None]] = (
            Gate(size).passing if overflow is None else nullcontext
        )
        options: dict[str, Any] = {OWN: True, PATIENCE: 30.0, "compiled_cache": STATEMENT_CACHE}
        if schema != SCHEMA:
            options["schema_translate_map"] = {SCHEMA: schema}
        self.engine = look_after(
            sa.create_engine(
                "postgresql+psycopg://",
                creator=partial(_connect_if_allowed, connect),
                pool_size=size,
                max_overflow=-1 if overflow is None else overflow,
                pool_use_lifo=True,
                pool_reset_on_return=None,  # closing a Connection rolls back by itself
                hide_parameters=True,  # they hold payloads
                use_native_hstore=False,
                execution_options=options,
            )
        )

    def using(self, schema: str) -> "Pool":
        """The same connections, for another schema."""
        self._schemas.add(schema)
        if schema == self._schema:
            return self
        other = copy(self)
        other._schema = schema
        other.engine = self.engine.execution_options(schema_translate_map={SCHEMA: schema})
        return other

    def statement(self) -> AbstractContextManager[sa.Connection]:
        """For statements that each stand alone. It spares the round trips of BEGIN and COMMIT."""
        return self._use(None, atomic=False)

    def execute(self, statement: Any, parameters: Mapping[str, Any], /) -> Rows:
        """One of the hottest statements, by itself. A Connection would double its cost to us."""
        with self._admitted():
            return self._execute(statement, parameters)

    def _execute(self, statement: Any, parameters: Mapping[str, Any]) -> Rows:
        lent = self.engine.raw_connection()
        raw: Any = lent.dbapi_connection
        try:
            if lent.info.get("ready_until", 0) > time.monotonic() and not any(lent.info["server"]):
                ReplyTimeout.set(raw, self._timeouts.statement + _GRACE)
                if not raw.autocommit:
                    raw.autocommit = True
                rows = compiled(statement, self._schema).run(raw, parameters)
                if self._hot:  # a look would give up the GIL, and a worker tries again anyway
                    lent.info["trusted_until"] = time.monotonic() + _TRUSTED_FOR
                return rows
        except BaseException as error:
            was_lost = raw.closed
            lent.invalidate()
            if isinstance(error, psycopg.Error):
                raise sa.exc.DBAPIError.instance(
                    None, None, error, psycopg.Error, connection_invalidated=was_lost
                ) from error
            raise
        finally:
            lent.close()
        with self.statement() as conn:  # the connection, or each transaction, needs setting up
            result = conn.execute(statement, parameters)
            return Rows(result if result.returns_rows else ())

    def transaction(
        self, timeouts: Timeouts | None = None
    ) -> AbstractContextManager[sa.Connection]:
        """Commits when the block ends, or rolls back; only then is the connection released."""
        return self._use(timeouts, atomic=True)

    def run(self, work: Callable[[sa.Connection], T], timeouts: Timeouts | None = None) -> T:
        """Call `work` in a transaction of its own."""
        with self.transaction(timeouts) as conn:
            return work(conn)

    def snapshot(self) -> AbstractContextManager[sa.Connection]:
        """A transaction that only reads, and sees one moment throughout."""
        return self._use(None, atomic=True, first=_ONE_SNAPSHOT)

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def _use(
        self, timeouts: Timeouts | None, *, atomic: bool, first: str = ""
    ) -> Iterator[sa.Connection]:
        with self._admitted(), self._connect(timeouts.connect if timeouts else None) as conn:
            try:
                self._prepare(conn, timeouts, atomic, first)
                yield conn
                conn.commit()
            except sa.exc.InternalError as error:
                if is_transient(error):
                    conn.invalidate()  # it leads to a standby: connect afresh
                raise

    def _connect(self, seconds: float | None) -> sa.Connection:
        if not seconds:
            return self.engine.connect()
        token = _only_idle.set(True)
        try:
            with suppress(_WouldConnect):  # the idle one may turn out to be dead
                if cast(sa.QueuePool, self.engine.pool).checkedin():
                    return self.engine.connect()
        finally:
            _only_idle.reset(token)
        # Neither a full pool nor a handshake can be interrupted, so another thread waits for them.
        arrival: Future[sa.Connection] = Future()

        def connect() -> None:
            try:
                arrival.set_result(self.engine.connect())
            except Exception as error:
                arrival.set_exception(error)

        threading.Thread(target=connect, name="durable-connect", daemon=True).start()
        try:
            return arrival.result(seconds)
        except BaseException as error:
            arrival.add_done_callback(_close_if_connected)
            if isinstance(error, TimeoutError):
                raise ConnectTimeout(f"no database connection within {seconds:.3g} s") from None
            raise

    def _prepare(
        self, conn: sa.Connection, timeouts: Timeouts | None, atomic: bool, first: str
    ) -> None:
        raw: Any = conn.connection.dbapi_connection
        info, server = conn.info, conn.info["server"]
        limits, self.is_citus = timeouts or self._timeouts, server.is_citus
        # Nothing here can wait for a lock, so a connection that went silent in the pool shows soon.
        ReplyTimeout.set(raw, (limits.connect or limits.statement) + _GRACE)
        if info.get("ready_until", 0) < time.monotonic():
            self._set_up(conn, raw)
        if raw.autocommit != (autocommit := not (atomic or any(server))):
            raw.autocommit = autocommit
        if first:
            conn.exec_driver_sql(first)
        # Behind a pooler a session's settings would leak to other clients.
        local = self._settings(server) if server.is_pooler else {}
        local |= timeouts.settings() if timeouts else {}
        if local:
            apply_settings(conn, local)
        if limits.connect:
            ReplyTimeout.set(raw, limits.statement + _GRACE)
        # A migration first waits for any other, and must hold no table meanwhile.
        if server.is_citus and limits != Timeouts.for_migrations():
            # The cell's node steps in only if the one that we are connected to has gone silent.
            backstop = Timeouts(limits.statement + _GRACE, limits.idle + _GRACE).settings()
            plans = INDEX_PLANS if self._hot else {}
            citus.enter_cell(conn, self._schema, citus.LITERALS | backstop | plans)

    def _settings(self, server: Server) -> dict[str, str]:
        settings = _FORMATS | self._timeouts.settings()
        if self._hot:
            settings |= INDEX_PLANS
            # Citus cannot plan most writes without their parameters.
            settings["plan_cache_mode"] = "auto" if server.is_citus else "force_generic_plan"
        return settings

    def _set_up(self, conn: sa.Connection, raw: Raw) -> None:
        raw.autocommit = True
        server = conn.info["server"]
        is_direct = not server.is_pooler
        if "ready_until" in conn.info:
            # A plan made for a table that was then nearly empty would last until ANALYZE.
            conn.exec_driver_sql("DISCARD PLANS")
        else:
            raw.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
            if raw.prepare_threshold is not None:
                raw.prepare_threshold = 1
            if is_direct:
                isolation = {"default_transaction_isolation": "read committed"}
                apply_settings(conn, self._settings(server) | isolation, local=False)
        # More schemas also use more connections, and each connection has plans for each schema.
        crowd = min(max(len(self._schemas), 1) ** 2, _MOST_CROWDED)
        lasts = _REPLAN_EVERY * crowd if self._hot and is_direct else float("inf")
        conn.info["ready_until"] = time.monotonic() + lasts
