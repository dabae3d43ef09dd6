"""Wake-up hints between processes. Polling alone is correct; these only cut the delay."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from copy import copy
from itertools import groupby
from operator import itemgetter
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg import sql
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

from durable.db.liveness import Raw, hang_up, is_readable
from durable.db.pool import Pool, Timeouts, is_transient
from durable.models import SCHEMA
from durable.sql.expressions import parameter
from durable.sql.tables import settings
from durable.sql.transaction import SessionLike, owner_of

log = logging.getLogger("durable")

ANYTHING = ""  # any other topic is the name of a queue that has new work
_PAUSE = 0.02
_IDLE_EXIT = 5.0
_LAST_NOTIFY = 2.0  # a hint is not worth holding up an exit for longer
_BRIEF = Timeouts(statement=1)
_SILENCE = 30.0
_LISTEN = sql.SQL("LISTEN {}")
_OWED = "durable_notifications"
_NONE: frozenset[str] = frozenset()
_NOTIFY = sa.select(
    sa.func.pg_notify(
        sa.func.unnest(parameter("channels", sa.ARRAY(sa.Text))),
        sa.func.unnest(parameter("topics", sa.ARRAY(sa.Text))),
    )
)


def _channel(schema: str) -> str:
    return f"durable:{schema}"


def _packed(hints: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    channels, topics = map(list, zip(*hints, strict=True))
    return {"p_channels": channels, "p_topics": topics}


@contextmanager
def _or_they_poll() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.debug("workers were not notified, and will poll: %r", error)


class Notifier:
    """NOTIFY takes a global lock at commit, so a thread sends it apart, a few at a time."""

    def __init__(self, pool: Pool, schema: str) -> None:
        self._sender, self._channel = _Sender(pool), _channel(schema)

    def using(self, schema: str) -> "Notifier":
        """For another schema, on the same thread."""
        other = copy(self)
        other._channel = _channel(schema)
        return other

    def notify(self, topics: Collection[str] = (ANYTHING,)) -> None:
        # What is not yet taken for sending will come after this call's commit.
        if not self._sender.topics.get(self._channel, _NONE).issuperset(topics):
            self._sender.add(self._channel, topics)

    def hurry(self) -> None:
        """Someone waits for the work, so what has gathered is sent without the usual pause."""
        if self._sender.topics:
            self._sender.is_urgent.set()

    def notify_after(self, session: SessionLike, topics: Collection[str] = (ANYTHING,)) -> None:
        """Notify when the caller's transaction ends."""
        target = session() if isinstance(session, scoped_session) else owner_of(session)
        if isinstance(target, sa.Connection):
            if getattr(target.connection.dbapi_connection, "autocommit", False):
                return self.notify(topics)
            if not sa.event.contains(target, "commit", _pay):
                # This fires just before the commit. A worker that finds nothing soon looks again.
                sa.event.listen(target, "commit", _pay)
        target.info.setdefault(_OWED, {}).setdefault(self, set()).update(topics)

    def close(self) -> None:
        self._sender.close()


class _Sender:
    def __init__(self, pool: Pool) -> None:
        self.topics: dict[str, set[str]] = {}  # by channel
        self._pool = pool
        self._changed = threading.Condition()
        self._closing, self.is_urgent = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, channel: str, topics: Collection[str]) -> None:
        with self._changed:
            self.topics.setdefault(channel, set()).update(topics)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._send, name="durable-notifier", daemon=True
                )
                self._thread.start()
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            thread = self._thread
            self._closing.set()
            self.is_urgent.set()
            self._changed.notify()
        if thread:
            thread.join(_LAST_NOTIFY)
        self._closing.clear()

    def _send(self) -> None:
        while hints := self._next_hints():
            with _or_they_poll():
                self._pool.execute(_NOTIFY, _packed(hints))
            if self._pool.is_citus:
                self._send_to_cells(hints)
            self.is_urgent.wait(_PAUSE)

    def _send_to_cells(self, hints: list[tuple[str, str]]) -> None:
        """A notification stays on its node, and a cell's workers may be connected to its own."""
        for channel, its in groupby(hints, itemgetter(0)):
            there = {"schema_translate_map": {SCHEMA: channel.removeprefix(_channel(""))}}
            with _or_they_poll(), self._pool.transaction(_BRIEF) as conn:
                conn.execute(_NOTIFY.select_from(settings), _packed(its), execution_options=there)

    def _next_hints(self) -> list[tuple[str, str]]:
        with self._changed:
            self._changed.wait_for(lambda: self.topics or self._closing.is_set(), _IDLE_EXIT)
            if not self._closing.is_set():
                self.is_urgent.clear()
            taken, self.topics = self.topics, {}
            if not taken:
                self._thread = None
            return [(channel, topic) for channel, topics in taken.items() for topic in topics]


# On the class, as listening to each request's Session would cost more than the invoke's own work.
@sa.event.listens_for(Session, "after_transaction_end")
def _session_ended(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        _pay(session)


def _pay(holder: Session | sa.Connection) -> None:
    if isinstance(holder, Session) or not holder.invalidated:
        for notifier, topics in holder.info.pop(_OWED, {}).items():
            notifier.notify(topics)


class Listener:
    """Passes on the topics that are notified, from a connection and a thread of its own."""

    def __init__(
        self, connect: Callable[[], Raw], start_thread: Callable[[Callable[[], None]], object]
    ) -> None:
        self._connect, self._start_thread = connect, start_thread
        self._hearers: dict[str, Callable[[str], Any]] = {}  # by channel
        self._stopping = threading.Event()
        self._guard = threading.Lock()
        self._raw: Raw | None = None

    def listen(self, schema: str, heard: Callable[[str], Any]) -> None:
        """It replaces the schema's last `heard`. The first call starts the thread."""
        with self._guard:
            is_first, self._hearers = not self._hearers, self._hearers | {_channel(schema): heard}
        if is_first:
            self._start_thread(self._run)

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                with closing(self._connect()) as raw:
                    self._relay(raw)
            except Exception as error:
                if not (is_transient(error) or isinstance(error, psycopg.Error)):
                    raise
                self._stopping.wait(1)

    def stop(self) -> None:
        self._stopping.set()
        with self._guard:
            if self._raw:
                hang_up(self._raw)

    def _relay(self, raw: Raw) -> None:
        raw.autocommit = True
        self._raw = raw
        try:
            while not self._stopping.is_set():
                hearers, heard_at = self._hearers, time.monotonic()
                listen = sql.SQL("; ").join(_LISTEN.format(sql.Identifier(it)) for it in hearers)
                raw.execute(listen, prepare=False)  # again after a silence, as a ping
                for heard in hearers.values():
                    heard(ANYTHING)
                while hearers is self._hearers and time.monotonic() < heard_at + _SILENCE:
                    if is_readable(raw, 1):
                        heard_at = time.monotonic()
                        for notice in raw.notifies(timeout=0):
                            hearers[notice.channel](notice.payload)
        finally:
            with self._guard:
                self._raw = None
