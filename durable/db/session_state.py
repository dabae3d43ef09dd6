"""What a run's SQL leaves in a session: its settings, its role and its temporary objects.

The run's other connections need the same, and no other run may get them. PostgreSQL cannot list
custom settings such as `app.tenant`, so their names are read from the statements that a watched
connection is given, and from the functions that those call.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import psycopg
import sqlalchemy as sa
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from sqlalchemy.pool import ConnectionPoolEntry

from durable.db.liveness import Raw

Settings = Mapping[str, str | None]  # None resets one

_SET = r"set\s+(?:local\s+|session\s+)?"
_CUSTOM = r"[\w$]+(?:\.[\w$]+)+"
_MAY_CHANGE = re.compile(r"(?:^|[;\n/])\s*(?:set|reset|discard|do|drop)\b|set_config|\b(pg_)?temp")
_NAMED = re.compile(rf"(?:{_SET}|set_config\s*\(\s*e?'+)({_CUSTOM})")
_NAMED_BY_PARAMETER = re.compile(r"set_config\s*\(\s*%")
_COMPUTED = re.compile(
    r"set_config\s*\((?!\s*(?:e?'+[\w$.]+'+|%(?:\(\w+\))?[sbt])(?:::\w+)?\s*,)"
    rf"|(?:execute|format\s*\()\s*'{_SET}[\w$.]*(?:%|'\s*\|\|)"
)
_CALLED = re.compile(r'\b(\w+)"?\s*\(')
_IDENTITY = ("session_authorization", "role")  # in this order, as the first resets the second

# Objects that came with the server have lower ids.
_FUNCTIONS = """
    SELECT proname, coalesce(nullif(prosrc, ''), pg_get_function_sqlbody(oid), '')
    FROM pg_catalog.pg_proc WHERE proname = ANY(%s::name[]) AND oid >= 16384
"""
# A row with no value is a temporary object.
_STATE = """
    SELECT lower(name), current_setting(name) FROM pg_catalog.pg_settings WHERE source = 'session'
        AND name NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable')
    UNION SELECT name, value FROM unnest(%s::text[]) AS name, current_setting(name, true) AS value
        WHERE value IS NOT NULL
    UNION SELECT 'the temporary ' || pg_describe_object(classid, objid, 0), NULL
        FROM pg_catalog.pg_depend
        WHERE refclassid = 'pg_namespace'::regclass AND refobjid = pg_my_temp_schema()
"""
_APPLY = """
    SELECT set_config(name, value, %s) FROM unnest(%s::text[], %s::text[]) AS wanted(name, value)
    WHERE current_setting(name, true) IS DISTINCT FROM value
"""
_RESET = "RESET SESSION AUTHORIZATION; RESET ROLE; RESET ALL; DISCARD TEMP"
UNNAMED = "a setting whose name is computed in SQL"
ADVICE = "make a temporary object in the step that uses it, and spell out each setting's name"
_USABLE = (TransactionStatus.IDLE, TransactionStatus.INTRANS)
_ON_RETURN = "durable_on_return"  # a key of a pooled connection's `info`


class State(NamedTuple):
    settings: Settings
    uncopyable: list[str]  # what else it has, in words


class _Watch:
    """It lasts as long as its connection, and notes statements only while a run has that."""

    def __init__(self, raw: Raw) -> None:
        self.hosts_cursor: Any = None  # the class that ours stands in for meanwhile
        self.is_touched = self.has_news = self.has_unnamed = False
        self.names = set[str]()
        self.called = set[str]()
        self._not_functions = set[str]()
        self.at_first = dict(_rows(raw, _STATE, list(_IDENTITY)))

    def note(self, statement: str, values: Any = None) -> None:
        text = statement.lower().replace('"', "")
        called = {it for name in _CALLED.findall(statement) for it in (name, name.lower())}
        self.called |= called - self._not_functions
        if _MAY_CHANGE.search(text):
            self.is_touched = self.has_news = True
        self.names.update(_NAMED.findall(text))
        self.has_unnamed |= bool(_COMPUTED.search(text))
        if values and _NAMED_BY_PARAMETER.search(text):
            given = values.values() if isinstance(values, Mapping) else values
            texts = (each.lower() for each in given if isinstance(each, str))
            self.names.update(each for each in texts if re.fullmatch(_CUSTOM, each))

    def follow_calls(self, raw: Raw) -> None:
        followed = set[str]()
        while called := self.called - followed:
            followed |= called
            functions = _rows(raw, _FUNCTIONS, list(called))
            self._not_functions |= called - {name for name, _ in functions}
            for _, body in functions:
                self.is_touched = self.has_news = True
                self.note(body)
        self.called.clear()

    def read(self, raw: Raw) -> State:
        self.follow_calls(raw)
        now = dict(_rows(raw, _STATE, [*_IDENTITY, *self.names]))
        self.has_news = False
        reset = {name: None for name, value in self.at_first.items() if value is not None}
        settings = reset | {name: value for name, value in now.items() if value is not None}
        temporary = sorted(now.keys() - settings.keys() - self.at_first.keys())
        return State(settings, temporary + [UNNAMED] * self.has_unnamed)


_watches: WeakKeyDictionary[Raw, _Watch] = WeakKeyDictionary()


@cache
def _watched(cursor_class: Any) -> Any:
    class Watched(cursor_class):  # type: ignore[misc]
        def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
            _note(self.connection, query, params)
            return super().execute(query, params, **options)

        def executemany(self, query: Any, params_seq: Any, **options: Any) -> Any:
            def noted(params: Any) -> Any:
                _note(self.connection, query, params)
                return params

            if "set_config" in str(query).lower():
                params_seq = map(noted, params_seq)
            _note(self.connection, query, None)
            return super().executemany(query, params_seq, **options)

    return Watched


def _note(raw: Raw, query: Any, values: Any) -> None:
    if is_watched(raw):
        if isinstance(query, psycopg.sql.Composable):
            query = query.as_string(raw)
        text = query.decode(errors="replace") if isinstance(query, bytes) else str(query)
        _watches[raw].note(text, values)


def watch(raw: Raw) -> None:
    """Call it once the host has set the connection up, and before a run uses it."""
    if is_watched(raw):
        return
    try:
        found = _watches[raw] = _watches.get(raw) or _Watch(raw)
    except psycopg.Error:
        if raw.closed:
            return  # the host's next statement says so, in the host's own way
        raise
    found.hosts_cursor = raw.cursor_factory
    raw.cursor_factory = _watched(found.hosts_cursor)


def is_watched(raw: Raw) -> bool:
    return (found := _watches.get(raw)) is not None and found.hosts_cursor is not None


def has_news(raw: Raw) -> bool:
    """Its state may have changed since it was last read."""
    if not is_watched(raw) or raw.info.transaction_status not in _USABLE:
        return False
    _watches[raw].follow_calls(raw)
    return _watches[raw].has_news


def state_of(raw: Raw) -> State:
    watch(raw)
    return _watches[raw].read(raw) if is_watched(raw) else State({}, [])


def apply(raw: Raw, settings: Settings, *, local: bool) -> None:
    """With `local`, they last until the end of the transaction, which this may begin."""
    if found := _watches.get(raw):
        found.names.update(name for name in settings if "." in name)
        found.is_touched |= not local
    # Last, as the role may lack the right to make the others.
    names = [name for name in settings if name not in _IDENTITY]
    names += [name for name in _IDENTITY if name in settings]
    _rows(raw, _APPLY, local, names, [settings[name] for name in names], stays_open=local)


def stop_watching(raw: Raw) -> State | None:
    """Roll back. If the run has left anything in the session, reset that and say what it was.

    The caller must then close the connection, as the settings of the host's connect hooks may be
    gone too. Closing alone would not do, since it may only give the connection back to a pool.
    """
    if not is_watched(raw):
        return None
    found, left = _watches[raw], State({}, [])
    try:
        raw.rollback()
        found.follow_calls(raw)
        if found.is_touched:
            state = found.read(raw)
            left = State(changed(raw, state.settings), state.uncopyable)
        if any(left):
            _rows(raw, _RESET)
            apply(raw, {k: v for k, v in found.at_first.items() if v is not None}, local=False)
    except psycopg.Error:
        raw.pgconn.finish()
        return left
    finally:
        raw.cursor_factory, found.hosts_cursor = found.hosts_cursor, None
        found.is_touched = found.has_news = found.has_unnamed = False
    return left if any(left) else None


def changed(raw: Raw, settings: Settings) -> Settings:
    """Those that it did not begin with. A custom setting that has lapsed reads as empty."""
    at_first = _watches[raw].at_first
    return {name: value for name, value in settings.items() if value != at_first.get(name, "")}


def watch_until_returned(
    conn: sa.Connection, on_leftovers: Callable[[State], object] = lambda state: None
) -> None:
    """Its pool replaces it if the run leaves anything in it."""
    if conn.dialect.driver == "psycopg":
        watch(conn.connection.dbapi_connection)  # type: ignore[arg-type]
        conn.info[_ON_RETURN] = on_leftovers


@sa.event.listens_for(sa.Pool, "checkin")
def _returned(raw: Raw | None, entry: ConnectionPoolEntry) -> None:
    if (tell := entry.info.pop(_ON_RETURN, None)) and raw and (left := stop_watching(raw)):
        entry.invalidate(soft=True)  # closed at once, it would pass for a lost connection
        tell(left)


def _rows(raw: Raw, query: str, *values: object, stays_open: bool = False) -> list[Any]:
    """Unseen by the watch and the host. It leaves an idle connection idle."""
    was_idle = raw.info.transaction_status == TransactionStatus.IDLE
    with psycopg.Cursor(raw, row_factory=tuple_row) as cursor:
        cursor.execute(query.encode(), values or None, prepare=False)
        rows = cursor.fetchall() if cursor.description else []
    if was_idle and not stays_open:
        raw.commit()
    return rows
