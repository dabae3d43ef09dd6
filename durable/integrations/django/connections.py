"""Our statements on Django's connections, and our own connections made like Django's."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psycopg
import sqlalchemy as sa
from django import db
from django.core import mail
from django.db import connections, transaction
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from psycopg.types.datetime import TimestamptzLoader
from psycopg.types.json import JsonbLoader
from sqlalchemy.orm import Session

from durable.db import urls
from durable.db.steps import TransactionLost, step_session
from durable.errors import ConfigurationError, UsageError
from durable.runtime.context import Context

log = logging.getLogger("durable")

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
        self._alias = alias
        self._engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=lambda: _Borrowed(connections[alias].connection),
            poolclass=sa.NullPool,
            use_native_hstore=False,
            hide_parameters=True,
        )

    def join(self) -> AbstractContextManager[sa.Connection] | None:
        theirs = connections[self._alias]
        if hasattr(mail, "outbox"):
            # Under test. Django refuses this if it has made no test database for the test, and
            # our own connections would then lead to the real one.
            theirs.cursor().close()
        autocommits = theirs.autocommit if theirs.connection else theirs.settings_dict["AUTOCOMMIT"]
        return self.borrowed() if theirs.in_atomic_block or not autocommits else None

    def after_commit(self, callback: Callable[[], None]) -> None:
        # Django does not tell of a commit made by hand. Workers then find the work by polling.
        if connections[self._alias].in_atomic_block:
            transaction.on_commit(callback, self._alias)

    @contextmanager
    def borrowed(self) -> Iterator[sa.Connection]:
        """This thread's Django connection, which must be in a transaction."""
        theirs = _postgres(self._alias)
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

    @contextmanager
    def for_step(self) -> Iterator[tuple[Session, Callable[[], sa.Connection]]]:
        """One `atomic()` around a step's ORM writes and the step itself."""
        theirs = connections[self._alias]
        if theirs.in_atomic_block:
            raise UsageError(
                "ctx.transaction was called inside atomic(), so its step could not commit: "
                "remove that atomic(), as ctx.transaction opens one itself"
            )
        _drop_if_dead(theirs)
        try:
            theirs.ensure_connection()
        except db.OperationalError as error:
            raise TransactionLost(str(error)) from error
        raw, committed = theirs.connection, list[bool]()
        try:
            with transaction.atomic(self._alias), self.borrowed() as conn:
                transaction.on_commit(lambda: committed.append(True), self._alias)

                def flushed() -> sa.Connection:
                    theirs.validate_no_broken_transaction()  # or atomic() would undo the step
                    session.commit()
                    return conn

                with step_session(conn) as session:
                    yield session, flushed
            if not committed:  # AUTOCOMMIT is off, so atomic() was only a savepoint
                theirs.commit()
        except Exception as error:
            if committed:
                log.exception("an on_commit callback failed after its step had committed")
            elif raw.closed:
                raise TransactionLost("the connection was lost") from error
            else:
                raise


def with_sound_connections(ctx: Context, call_next: Callable[[], Any]) -> Any:
    """Middleware: what Django does around a request, and a check of kept connections."""
    db.reset_queries()
    db.close_old_connections()
    for each in connections.all(initialized_only=True):
        _drop_if_dead(each)
    try:
        return call_next()
    finally:
        db.close_old_connections()


def _drop_if_dead(connection: Any) -> None:
    if connection.connection is not None and not connection.is_usable():
        connection.close()
