"""Django's ORM during a run, and in a transactional step."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import psycopg
import sqlalchemy as sa
from django import db
from django.db import connections, transaction
from psycopg.pq import TransactionStatus
from sqlalchemy.orm import Session

from durable.db.sessions import held
from durable.db.step_transaction import Guard, StepTransaction, TransactionLost, holds_writes
from durable.errors import UsageError
from durable.integrations.django.asgi import block_on
from durable.integrations.django.connections import DjangoTransactions
from durable.integrations.django.sessions import connected, keep_settings, restore_settings

_PLACE = ("ENGINE", "NAME", "HOST", "PORT", "USER", "OPTIONS", "TIME_ZONE")
_READ = re.compile(r"[\s(]*(SELECT|SHOW|SET|SAVEPOINT|RELEASE)\b", re.IGNORECASE)
_SET_TRANSACTION = re.compile(r"\s*SET\s+TRANSACTION\b", re.IGNORECASE)

# Told of each connection that Django opens while a step's function runs.
_on_connect: ContextVar[Callable[[Any], None] | None] = ContextVar("durable_connect", default=None)


def connection_created(connection: Any, **_: Any) -> None:
    if tell := _on_connect.get():
        tell(connection)


class DjangoOrm:
    """The connections of this thread."""

    def __init__(self, transactions: DjangoTransactions) -> None:
        self._transactions, self._alias = transactions, transactions.alias

    def objection(self) -> str | None:
        for each in connected():
            if each.in_atomic_block:
                return (
                    "inside atomic(), which a suspension or a failure would roll back while the "
                    "step stays stored: remove that atomic(), and write in a ctx.transaction"
                )
            if (
                not each.autocommit
                and each.vendor == "postgresql"
                and holds_writes(each.connection)
            ):
                return (
                    f"with uncommitted writes on DATABASES[{each.alias!r}], which a replay would "
                    "lose or repeat: make them inside a ctx.transaction"
                )
        keep_settings()
        return None

    def is_in_use(self) -> bool:
        return bool(connected())

    def commit(self) -> None:
        for each in _managed_by_hand():
            each.commit()
        restore_settings()

    def roll_back(self) -> None:
        for each in _managed_by_hand():
            _roll_back(each)
        restore_settings()

    @contextmanager
    def for_step(self, guard: Guard) -> Iterator[StepTransaction]:
        """One `atomic()` around a step's ORM writes and the step itself."""
        main: Any = connections[self._alias]
        try:
            main.ensure_connection()
        except db.OperationalError as error:
            raise TransactionLost(str(error)) from error
        guard.raw = main.connection
        with ExitStack() as stack:
            stack.callback(restore_settings)
            for each in connections.all():
                if each is not main and all(_at(each, name) == _at(main, name) for name in _PLACE):
                    stack.callback(connections.__setitem__, each.alias, each)
                    connections[each.alias] = main
            stack.enter_context(_shared_with_async_code())
            stack.enter_context(_atomic(main))
            conn = stack.enter_context(self._transactions.borrowed())
            session = stack.enter_context(Session(conn, expire_on_commit=False))
            step = stack.enter_context(held(session, conn, guard))
            stack.enter_context(main.execute_wrapper(_Guarded(guard)))
            # The session cannot end Django's transaction, so the guard does it in its place.
            sa.event.listen(conn, "rollback", guard.roll_back)
            stack.callback(sa.event.remove, conn, "rollback", guard.roll_back)
            others = stack.enter_context(_other_databases(main))

            def flush() -> None:
                for each in (main, *others):
                    if each.needs_rollback and not _has_failed(each):
                        guard.refuse()  # set_rollback(True)
                    each.validate_no_broken_transaction()
                step.flush()
                if others:
                    main.check_constraints()  # fail before they commit

            yield step._replace(flush=flush)


def _at(connection: Any, name: str) -> Any:
    return connection.settings_dict.get(name)


def _managed_by_hand() -> list[Any]:
    return [each for each in connected() if not (each.autocommit or each.in_atomic_block)]


def _has_failed(connection: Any) -> bool:
    """It is marked for rollback by an error, and not at the function's wish."""
    if connection.rollback_exc is not None or connection.closed_in_transaction:
        return True
    raw = connection.connection
    is_ours = isinstance(raw, psycopg.Connection)
    return is_ours and raw.info.transaction_status != TransactionStatus.INTRANS


def _roll_back(connection: Any) -> None:
    try:
        connection.rollback()
    except db.Error:
        connection.close()


@contextmanager
def _atomic(connection: Any) -> Iterator[None]:
    """An `atomic()` that commits with autocommit off too, and may begin as Django connects."""
    autocommits, connection.rollback_exc = connection.autocommit, None
    if autocommits:
        connection.set_autocommit(False)
    try:
        # Without autocommit the run may have made settings, which a savepoint keeps.
        with transaction.atomic(connection.alias, savepoint=not autocommits):
            yield
        connection.commit()
    except BaseException:
        if not (autocommits or connection.needs_rollback):
            with suppress(db.Error):
                connection.commit()  # what came before the savepoint
        _roll_back(connection)
        raise
    finally:
        if connection.connection is not None:
            if autocommits:
                connection.set_autocommit(True)  # which runs the `on_commit` callbacks
            else:
                connection.run_and_clear_commit_hooks()


class _Guarded:
    """An execute wrapper for the step's connection."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self._is_first = guard, True

    def __call__(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        guard, is_first, self._is_first = self._guard, self._is_first, False
        if is_first and _SET_TRANSACTION.match(str(sql)) and not holds_writes(guard.raw):
            guard.raw.rollback()  # an isolation level must come before the guard's own query
            result = execute(sql, *rest)
            guard.arm()
            return result
        guard.before_statement()
        return execute(sql, *rest)


@contextmanager
def _other_databases(main: Any) -> Iterator[list[Any]]:
    """Those that the function uses roll back with the step, or commit just before it."""
    ours, others = connections.all(), list[Any]()
    with ExitStack() as stack:

        def hold(connection: Any) -> None:
            if connection not in ours:
                connection.execute_wrappers.insert(0, _refuse_writes)
            elif connection is not main:
                others.append(connection)
                stack.enter_context(_atomic(connection))

        for each in connected():
            hold(each)
        token = _on_connect.set(hold)
        try:
            yield others
        finally:
            _on_connect.reset(token)


def _refuse_writes(execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
    if _on_connect.get() and not _READ.match(str(sql)):
        raise UsageError(
            "a ctx.transaction wrote from another thread, whose connection is not the step's: "
            "write from the function itself, or through sync_to_async with its defaults"
        )
    return execute(sql, *rest)


@contextmanager
def _shared_with_async_code() -> Iterator[None]:
    """Under `asyncio.run` the async ORM works on another thread. Give that our connections."""
    ours = {alias: connections[alias] for alias in connections}

    def adopt() -> None:
        for alias, each in ours.items():
            connections[alias] = each

    with ExitStack() as stack:
        for each in ours.values():
            each.inc_thread_sharing()
            stack.callback(each.dec_thread_sharing)
        thread = stack.enter_context(ThreadPoolExecutor(1, initializer=adopt))  # started if needed
        token = block_on(thread)
        stack.callback(token.var.reset, token)
        yield
