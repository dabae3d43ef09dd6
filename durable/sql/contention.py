"""What to do about a busy row: let go of everything, pause, and start over."""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar
from uuid import UUID

import sqlalchemy as sa
from psycopg.errors import DeadlockDetected, LockNotAvailable, SerializationFailure

from durable.errors import ExecutionBusy
from durable.sql.expressions import Column, Executor, Query, inline, materialized, parameter
from durable.sql.tables import settings

T = TypeVar("T")

PATIENCE = "durable_patience"  # an execution option: seconds to try before ExecutionBusy
_DEFAULT_PATIENCE = 5.0
_MOMENT = "10ms"
_PASS_ON = "citus.propagate_set_commands"

# Our statements are all index lookups. A queue's statistics are always stale, so the planner
# is left no other choice.
INDEX_PLANS = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "max_parallel_workers_per_gather": "0",
    "jit": "off",
}


class Busy(Exception):
    """Another transaction holds a needed row. Roll back before trying again."""


def pauses(first: float = 0.002, longest: float = 0.05) -> Iterator[float]:
    """Growing pauses, jittered so that two rivals fall out of step."""
    while True:
        yield first * random.uniform(0.5, 1.5)
        first = min(first * 2, longest)


def is_contended(error: sa.exc.DBAPIError) -> bool:
    """By its code, since a host may migrate on psycopg2, whose errors are other classes."""
    state = getattr(getattr(error.orig, "diag", None), "sqlstate", None)
    return state in (LockNotAvailable.sqlstate, DeadlockDetected.sqlstate)


def retry_while_busy(conn: sa.Connection, attempt: Callable[[], T]) -> T:
    """Run `attempt` in a savepoint until it stops raising Busy, or time runs out."""
    patience = conn.get_execution_options().get(PATIENCE, _DEFAULT_PATIENCE)
    give_up = time.monotonic() + patience * random.uniform(0.7, 1)
    pause = pauses()
    while True:
        try:
            with conn.begin_nested(), table_settings(conn, INDEX_PLANS):
                return attempt()
        except Busy as busy:
            if time.monotonic() >= give_up:
                raise ExecutionBusy(
                    f"{busy} is held by another open transaction. Nothing was changed, so try "
                    "again. If you have a transaction open, end it first"
                ) from None
        time.sleep(next(pause))


def when_free(conn: sa.Connection, what: str, write: Callable[[], T]) -> T:
    """`retry_while_busy` for a write that cannot skip a locked row, such as an upsert."""

    def attempt() -> T:
        with without_waiting(conn, what):
            return write()

    return retry_while_busy(conn, attempt)


def try_once(conn: sa.Connection, attempt: Callable[[], T]) -> T | None:
    """Run `attempt` in a savepoint. None if it met another transaction, and was undone."""
    try:
        with conn.begin_nested():
            return attempt()
    except sa.exc.OperationalError as error:
        if not isinstance(error.orig, SerializationFailure):
            raise
    except Busy:
        pass
    return None


@contextmanager
def without_waiting(conn: sa.Connection, what: str) -> Iterator[None]:
    """Turns the hidden wait of ON CONFLICT, which cannot skip a locked row, into Busy."""
    with _busy_on_timeout(what), table_settings(conn, {"lock_timeout": _MOMENT}):
        yield


@contextmanager
def _busy_on_timeout(what: str) -> Iterator[None]:
    try:
        yield
    except sa.exc.OperationalError as error:
        if isinstance(error.orig, LockNotAvailable):
            raise Busy(what) from None
        raise


def _setting(name: str, value: Column, scope: Column = sa.true()) -> Column:  # noqa: B008
    return sa.func.set_config(inline(name), value, scope)


def _current(name: str) -> Column:
    return sa.func.current_setting(inline(name)).label(name)


class PromptInsert:
    """An insert `without_waiting` in one round trip: it sets its own timeout, and restores it."""

    def __init__(self, what: str, rows: Query, added: Callable[[Query], Query]) -> None:
        """`added` inserts the rows that it is given, and selects the ids that went in."""
        swap = sa.select(_current("lock_timeout"), _setting("lock_timeout", inline(_MOMENT)))
        before = materialized(swap.select_from(settings), "before")
        is_short = sa.select(before.c.lock_timeout).scalar_subquery().is_not(None)
        ids = added(rows.where(is_short)).subquery("ids")
        # The aggregate has read every row by the time that its own row is put out.
        every = sa.select(sa.func.array_agg(*ids.c).label("ids")).subquery("every")
        restored = _setting("lock_timeout", before.c.lock_timeout)
        both = sa.select(every, restored).join_from(every, before, sa.true())
        self._statement = both.join(settings, sa.true())
        self._what = what

    def run(self, conn: Executor, parameters: Mapping[str, Any]) -> list[UUID]:
        """Raises Busy."""
        with _busy_on_timeout(self._what):
            [(ids, _)] = conn.execute(self._statement, parameters).all()
        return ids or []


@contextmanager
def local_settings(conn: sa.Connection, values: Mapping[str, str]) -> Iterator[None]:
    """For the block, on every server that it reaches. It needs no table, so it suits migrations."""
    restore = set_everywhere(conn, values)
    yield
    restore()


def set_everywhere(conn: sa.Connection, values: Mapping[str, str]) -> Callable[[], None]:
    """Until the transaction ends, or the function that it returns is called."""

    def set_local(each: Iterable[tuple[str, str]]) -> None:
        for name, value in each:  # Citus passes on this command, and not `set_config`
            quoted = sa.literal(value).compile(conn, compile_kwargs={"literal_binds": True})
            conn.exec_driver_sql(f"SET LOCAL {name} = {quoted}")

    if conn.scalar(sa.select(sa.func.current_setting(inline(_PASS_ON), sa.true()))):
        values = {_PASS_ON: "local", **values}
    before = list(zip(values, conn.execute(sa.select(*map(_current, values))).one(), strict=True))
    set_local(values.items())
    return lambda: set_local(reversed(before))


@contextmanager
def table_settings(conn: sa.Connection, values: Mapping[str, str]) -> Iterator[None]:
    """For the block, on the server that has our tables. A rollback also restores them."""
    before = conn.execute(_swap_settings(tuple(values)), _numbered(values.values())).one()
    yield
    # A setting would outlive a released savepoint.
    apply_table_settings(conn, dict(zip(values, before, strict=False)))


def apply_settings(conn: sa.Connection, values: Mapping[str, str], *, local: bool = True) -> None:
    """On the server that the connection leads to."""
    conn.execute(_write_settings(tuple(values), local, False), _numbered(values.values()))


def apply_table_settings(conn: sa.Connection, values: Mapping[str, str]) -> None:
    """On the server that has our tables. Citus runs a query where the table that it reads is."""
    conn.execute(_write_settings(tuple(values), True, True), _numbered(values.values()))


def _numbered(values: Iterable[str]) -> dict[str, str]:
    return {f"p_{n}": value for n, value in enumerate(values)}


@cache
def _swap_settings(names: tuple[str, ...]) -> Query:
    before = materialized(sa.select(*map(_current, names)).select_from(settings), "before")
    return sa.select(before, *_write_settings(names, True, False).selected_columns)


@cache
def _write_settings(names: tuple[str, ...], local: bool, at_tables: bool) -> Query:
    scope = sa.true() if local else sa.false()
    query = sa.select(*(_setting(name, parameter(str(n)), scope) for n, name in enumerate(names)))
    return query.select_from(settings) if at_tables else query
