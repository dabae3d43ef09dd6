"""One database: the host's engine, and the pools that we derive from it."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakSet

import sqlalchemy as sa

from durable.db import urls
from durable.db.connect import add_hook, connect_like, follow_primary
from durable.db.liveness import Raw, network_timeouts
from durable.db.notifier import Notifier
from durable.db.pool import Pool, Timeouts, look_after
from durable.db.schemas import Schemas
from durable.db.sharing import SharedCommits
from durable.db.watcher import WATCHING, Watcher
from durable.errors import ConfigurationError
from durable.models import SCHEMA
from durable.sql.fitness import check_schema
from durable.sql.transaction import is_async, require_psycopg

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

_Given: TypeAlias = "sa.Engine | AsyncEngine | sa.URL | str"
Source: TypeAlias = "_Given | Callable[[], _Given] | None"

_servers: "WeakSet[_Server]" = WeakSet()


class _Server:
    """What the cells of an app share."""

    def __init__(self, source: Source, schema: str) -> None:
        self._source = source if source is None or callable(source) else _checked(source)
        if isinstance(self._source, sa.Engine):
            add_hook(self._source)  # now, as it would fail a thread that is in the engine's hooks
        self._lock = threading.Lock()
        self._engine: sa.Engine | None = None
        self._owns_engine = False
        self.cells: dict[str, Database] = {}
        self.pool = Pool(self.connect, schema, size=5, overflow=15)
        # Apart, since a look is one statement, and so only its session can give it timeouts.
        self.watchers_pool = Pool(self.connect, schema, size=5, overflow=15, timeouts=WATCHING)
        self.notifier = Notifier(self.pool, SCHEMA)
        _servers.add(self)

    @property
    def engine(self) -> sa.Engine:
        with self._lock:
            if self._engine is None:
                source = self._source() if callable(self._source) else self._source
                given = urls.url_from_environment() if source is None else _checked(source)
                engine = add_hook(given if isinstance(given, sa.Engine) else _create_engine(given))
                if engine.dialect.is_async:
                    from durable.db.async_engines import blocking_twin  # it needs greenlet

                    engine = blocking_twin(engine)
                self._engine, self._owns_engine = engine, engine is not given
            return self._engine

    def connect(self) -> Raw:
        return connect_like(self.engine)

    def close(self) -> None:
        self.notifier.close()
        self.pool.close()
        self.watchers_pool.close()
        if self._engine and self._owns_engine:
            self._engine.dispose()

    def reset_after_fork(self) -> None:
        self._lock = threading.Lock()
        self.notifier = Notifier(self.pool, SCHEMA)
        for cell in self.cells.values():
            cell.start_afresh()
        if self._engine:  # even a host's: transactional steps and `session=` run on it
            self._engine.dispose(close=False)


class Database:
    """One schema of a database. It connects on first use, and is safe across threads and forks."""

    def __init__(self, source: Source = None, schema: str | Schemas = SCHEMA) -> None:
        self.schemas = schema if isinstance(schema, Schemas) else Schemas(schema)
        self.schema = self.schemas.default or SCHEMA
        self._server = _Server(source, self.schema)
        self._server.cells[self.schema] = self
        self._pool, self._schema_is_checked = self._server.pool, False
        self.start_afresh()

    def using(self, schema: str) -> "Database":
        """Another schema, on the same connections."""
        cells = self._server.cells
        if schema not in cells:
            cell = copy(self)
            cell.schema, cell._schema_is_checked = schema, False
            cell._pool = self._server.pool.using(schema)
            cell.start_afresh()
            cells.setdefault(schema, cell)
        return cells[schema]

    def start_afresh(self) -> None:
        """With none of the threads that it had, which a fork leaves behind."""
        self.notifier = self._server.notifier.using(self.schema)
        self.watcher = Watcher(self._server.watchers_pool.using(self.schema), self.checked_pool)
        self._commits = SharedCommits(self._pool)

    @property
    def engine(self) -> sa.Engine:
        """The host's engine, or one made from its URL or AsyncEngine, for users' own statements."""
        return self._server.engine

    @property
    def pool(self) -> Pool:
        """For the application's own calls. The first use checks the schema."""
        return self.checked_pool(None)

    @property
    def commits(self) -> SharedCommits:
        """The same, for inserts that need no transaction."""
        self.checked_pool(None)
        return self._commits

    def checked_pool(self, timeouts: Timeouts | None) -> Pool:
        if not self._schema_is_checked:
            with self._pool.transaction(timeouts) as conn:
                check_schema(conn, self.schema)
            self._schema_is_checked = True
        return self._pool

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """A transaction of our own, whose commit workers are told of."""
        with self.pool.transaction() as conn:
            yield conn
        self.notifier.notify()

    def new_pool(self, **options: Any) -> Pool:
        return Pool(self.connect, self.schema, **options)

    def connect(self) -> Raw:
        """A new connection, made just as the host's are, that takes no place in its pool."""
        return self._server.connect()

    def close(self) -> None:
        """Close idle connections, which are those of every cell. A later call opens new ones."""
        self._server.close()


def _checked(source: object) -> sa.Engine | sa.URL:
    if isinstance(source, str | sa.URL):
        return urls.parse_url(source)
    engine = getattr(source, "sync_engine", source)
    if not isinstance(engine, sa.Engine) or is_async(source):  # an AsyncConnection has one too
        raise ConfigurationError(
            "Durable() takes a SQLAlchemy Engine or AsyncEngine, a URL, or a function that gives "
            f"one, not a {type(source).__name__}"
        )
    require_psycopg(engine.dialect, may_be_async=True)
    return engine


def _create_engine(url: sa.URL) -> sa.Engine:
    unset = {name: value for name, value in network_timeouts().items() if name not in url.query}
    try:
        engine = sa.create_engine(
            url, connect_args=unset, pool_size=8, max_overflow=24, hide_parameters=True
        )
    except sa.exc.ArgumentError as error:
        why = urls.without_password(str(error), url)
        raise ConfigurationError(f"the database URL cannot be used: {why}") from None
    follow_primary(engine)
    return look_after(engine)


def _reset_after_fork() -> None:
    for server in _servers:
        server.reset_after_fork()


os.register_at_fork(after_in_child=_reset_after_fork)
