"""What a run has done with `db.session`: its connections, its writes and its settings."""

import re
import threading
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from durable.db import session_state
from durable.db.session_state import Settings, State
from durable.db.step_transaction import holds_writes
from durable.runtime.replay.hosts import is_in_step

SCHEMA_MAP = "schema_translate_map"
_READ = re.compile(r"\s*(SELECT|SHOW|PRAGMA|SET|SAVEPOINT|RELEASE|ROLLBACK)\b", re.IGNORECASE)


class Usage:
    """What one run, or a step that runs beside its handler, has done with `db.session`."""

    session: Session | None = None  # once it has used the database
    is_stale = False  # a step with a session of its own may have changed what this one has loaded
    is_lent = False  # the event loop is handing its session to a thread, or has done so

    def __init__(self, handlers: "Usage | None" = None) -> None:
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
            conn.dialect.driver != "psycopg" or holds_writes(raw_of(conn))
            for conn in self.open_connections()
            if conn in among
        )

    def holds_writes(self) -> bool:
        """It leaves `unchecked` as it is, for the run's own next look."""
        return bool(self.session and has_changes(self.session)) or self.has_written(
            {*self.unchecked, *self.on_postgres()}
        )

    def has_connection_of(self, pool: sa.Pool) -> bool:
        return any(conn.engine.pool is pool for conn in self.open_connections())

    def let_go(self) -> bool:
        """End a transaction that has only read. Unlike a rollback, this expires no object."""
        if not self.session or self.session.in_nested_transaction():
            return False
        self.note_schema_maps()
        if transaction := self.session.get_transaction():
            transaction.close()
        return True

    def note_schema_maps(self) -> None:
        for conn in self.open_connections():
            if schemas := conn.get_execution_options().get(SCHEMA_MAP):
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
            if session_state.has_news(raw_of(conn)):
                pool, state = conn.engine.pool, session_state.state_of(raw_of(conn))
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


def has_changes(session: Session) -> bool:
    return bool(session.new or session.deleted or any(map(session.is_modified, session.dirty)))


def raw_of(conn: sa.Connection) -> Any:
    return conn.connection.dbapi_connection
