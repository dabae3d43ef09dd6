"""What to do about a busy row: let go of everything, pause, and start over."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import sqlalchemy as sa
from psycopg.errors import LockNotAvailable

from durable.errors import ExecutionBusy
from durable.sql.expressions import Query, inline, parameter

T = TypeVar("T")

PATIENCE = "durable_patience"  # an execution option: seconds to try before ExecutionBusy
_DEFAULT_PATIENCE = 5.0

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


def retry_while_busy(conn: sa.Connection, attempt: Callable[[], T]) -> T:
    """Run `attempt` in a savepoint until it stops raising Busy, or time runs out."""
    patience = conn.get_execution_options().get(PATIENCE, _DEFAULT_PATIENCE)
    give_up = time.monotonic() + patience * random.uniform(0.7, 1)
    pause = pauses()
    while True:
        try:
            with conn.begin_nested(), local_settings(conn, INDEX_PLANS):
                return attempt()
        except Busy as busy:
            if time.monotonic() >= give_up:
                raise ExecutionBusy(
                    f"{busy} is held by another open transaction. Nothing was changed: "
                    "end this transaction, then try again"
                ) from None
        time.sleep(next(pause))


@contextmanager
def without_waiting(conn: sa.Connection, what: str) -> Iterator[None]:
    """Turns the hidden wait of ON CONFLICT, which cannot skip a locked row, into Busy."""
    try:
        with local_settings(conn, {"lock_timeout": "10ms"}):
            yield
    except sa.exc.OperationalError as error:
        if isinstance(error.orig, LockNotAvailable):
            raise Busy(what) from None
        raise


@contextmanager
def local_settings(conn: sa.Connection, values: Mapping[str, str]) -> Iterator[None]:
    """On an error, the rollback that must follow restores them."""
    before = conn.execute(_read_settings(tuple(values))).one()
    apply_settings(conn, values)
    yield
    # A setting would outlive a released savepoint.
    apply_settings(conn, dict(zip(values, before, strict=True)))


def apply_settings(conn: sa.Connection, values: Mapping[str, str], *, local: bool = True) -> None:
    given = {f"p_{name}": value for name, value in values.items()}
    conn.execute(_write_settings(tuple(values), local), given)


@cache
def _read_settings(names: tuple[str, ...]) -> Query:
    return sa.select(*(sa.func.current_setting(inline(name)) for name in names))


@cache
def _write_settings(names: tuple[str, ...], local: bool) -> Query:
    scope = sa.true() if local else sa.false()
    return sa.select(*(sa.func.set_config(inline(name), parameter(name), scope) for name in names))
