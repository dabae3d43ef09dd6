"""Our statements on Django's connections, and our own connections made like Django's."""

import asyncio
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from asgiref.sync import sync_to_async
from django.core import mail
from django.db import connections, transaction
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from psycopg.types.datetime import TimestamptzLoader
from psycopg.types.json import JsonbLoader

from durable.db import urls
from durable.db.step_transaction import holds_writes
from durable.errors import ConfigurationError, UsageError
from durable.integrations.django.lent_threads import LENT
from durable.runtime.replay.run import CURRENT_RUN
from durable.runtime.streams import refuse_to_block_a_loop

T = TypeVar("T")

# What Django adds to the user's parameters to suit its own ORM.
_DJANGOS_OWN = ("context", "cursor_factory", "prepare_threshold")


def engine_like(alias: str) -> sa.Engine:
    """Each connection reads the settings afresh, since a test run renames the database."""
    engine = sa.create_engine(urls.from_keywords(_parameters(alias)), poolclass=sa.NullPool)

    @sa.event.listens_for(engine, "do_connect")
    def use_current_settings(dialect: Any, record: Any, args: Any, params: dict[str, Any]) -> None:
        params.update(_parameters(alias))

    @sa.event.listens_for(engine, "connect")
    def assume_role(raw: psycopg.Connection[Any], record: Any) -> None:
        if role := connections[alias].settings_dict["OPTIONS"].get("assume_role"):
            raw.execute(psycopg.sql.SQL("SET ROLE {}").format(psycopg.sql.Identifier(role)))

    return engine


def _parameters(alias: str) -> dict[str, Any]:
    given = _postgres(alias).get_connection_params()
    return {name: value for name, value in given.items() if name not in _DJANGOS_OWN}


def _postgres(alias: str) -> Any:
    if (vendor := connections[alias].vendor) != "postgresql":
        raise ConfigurationError(
            f"durable needs PostgreSQL, and DATABASES[{alias!r}] is {vendor}: "
            "change it, or name another in DURABLE['DATABASE']"
        )
    return connections[alias]


def _is_on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class _Borrowed:
    """Django's connection as SQLAlchemy sees it. Only Django ends its transaction."""

    def __init__(self, raw: psycopg.Connection[Any]) -> None:
        self._raw = raw

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    def _leave_to_django(self, *args: object) -> None:
        pass

    commit = rollback = close = add_notice_handler = _leave_to_django

    def cursor(self) -> psycopg.Cursor[Any]:
        # Django's own cursors bind in the client, leave jsonb as text and may drop time zones.
        cursor = psycopg.Cursor(self._raw, row_factory=tuple_row)
        cursor.adapters.register_loader("jsonb", JsonbLoader)
        cursor.adapters.register_loader("timestamptz", TimestamptzLoader)
        return cursor


class DjangoTransactions:
    """The transactions of one database in settings.DATABASES."""

    def __init__(self, alias: str) -> None:
        self.alias = alias
        self._engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=lambda: _Borrowed(connections[alias].connection),
            poolclass=sa.NullPool,
            use_native_hstore=False,
            hide_parameters=True,
        )

    def join(self) -> AbstractContextManager[sa.Connection] | None:
        # A loop cannot see the `atomic()` that is around it. None is around a handler or a step.
        if not (CURRENT_RUN.get(None) or os.environ.get("DJANGO_ALLOW_ASYNC_UNSAFE")):
            refuse_to_block_a_loop(
                "this call on the app would miss any atomic(), and",
                "await app.ainvoke(...)`, another awaited call, or `sync_to_async",
            )
        return self._join()

    async def on_its_thread(self, call: Callable[[], T]) -> T:
        """The thread of the async ORM, which is the one that called `async_to_sync`, if any did."""
        if self._is_around_the_loop():
            raise UsageError(
                "an awaited call cannot join the atomic() that is around its event loop: start the "
                "loop with async_to_sync, or in a test use django_db(transaction=True)"
            )
        lent = LENT.get()
        if lent and not lent.is_held and connections.settings[self.alias]["AUTOCOMMIT"]:
            # There is no transaction to join, and so no reason to keep a thread afterwards.
            return await asyncio.wrap_future(lent.aside().submit(copy_context().run, call))
        return await sync_to_async(call)()

    def _is_around_the_loop(self) -> bool:
        """Whether this thread has an `atomic()`, whose connection Django hides from a loop."""
        hidden = getattr(connections._connections._storage, self.alias, None)  # type: ignore[attr-defined]
        return bool(hidden and hidden.in_atomic_block)

    def _join(self) -> AbstractContextManager[sa.Connection] | None:
        theirs = connections[self.alias]
        if hasattr(mail, "outbox"):
            # Under test. Django refuses this if it has made no test database for the test, and
            # our own connections would then lead to the real one.
            theirs.cursor().close()
        autocommits = theirs.autocommit if theirs.connection else theirs.settings_dict["AUTOCOMMIT"]
        return self.borrowed() if theirs.in_atomic_block or not autocommits else None

    def hides_writes(self) -> bool:
        if _is_on_a_loop():  # as in an async test, where Django would refuse the check of `_join`
            with ThreadPoolExecutor(1) as thread:
                checked = thread.submit(self._join)
                thread.submit(connections.close_all)
            checked.result()
            return self._is_around_the_loop()
        if not self._join():
            return False
        theirs = connections[self.alias]
        return theirs.in_atomic_block or bool(theirs.connection and holds_writes(theirs.connection))

    def after_commit(self, callback: Callable[[], None]) -> None:
        # Django does not tell of a commit made by hand. Workers then find the work by polling.
        if connections[self.alias].in_atomic_block:
            transaction.on_commit(callback, self.alias)

    @contextmanager
    def borrowed(self) -> Iterator[sa.Connection]:
        """This thread's Django connection, which must be in a transaction."""
        theirs = _postgres(self.alias)
        theirs.validate_no_broken_transaction()
        theirs.ensure_connection()
        raw = theirs.connection
        try:
            with self._engine.begin() as conn:
                yield conn
        finally:
            # As after a failed ORM write: if the error is caught, Django must not think it commits.
            if raw.closed or raw.info.transaction_status == TransactionStatus.INERROR:
                theirs.errors_occurred, theirs.needs_rollback = True, theirs.in_atomic_block
