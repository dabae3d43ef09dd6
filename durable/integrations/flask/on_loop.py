"""A blocking session on the event loop, which must never wait for what only the loop can do."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from durable.db.sessions import replacing

_PATIENCE = 0.1  # seconds for a thread to give a connection back, at most once in ten times that
_gave_up_at = float("-inf")


def never_wait_for_the_pool(
    session: Session, needs: Callable[[sa.Pool], bool], free_one: Callable[[sa.Pool], bool]
) -> None:
    """Those who hold its connections may need the loop in order to give them back."""
    thread, choose = threading.get_ident(), session.get_bind

    def get_bind(*args: Any, **kwargs: Any) -> Any:
        bind = choose(*args, **kwargs)
        if threading.get_ident() == thread and isinstance(bind, sa.Engine):
            pool = bind.pool
            if _is_empty(pool) and needs(pool) and not free_one(pool):
                _wait_briefly(pool)
        return bind

    vars(session)["get_bind"] = get_bind


def _is_empty(pool: sa.Pool) -> bool:
    if not isinstance(pool, sa.QueuePool) or pool.checkedin():
        return False
    return 0 <= pool._max_overflow <= pool.overflow()


def _wait_briefly(pool: sa.Pool) -> None:
    global _gave_up_at
    began = time.monotonic()
    while began > _gave_up_at + 10 * _PATIENCE and _is_empty(pool):
        if time.monotonic() > began + _PATIENCE:
            _gave_up_at = time.monotonic()
        time.sleep(0.001)
    if _is_empty(pool):
        raise sa.exc.TimeoutError(  # as the pool would in the end, and so the work is rerun
            "the pool of db.session is empty, and async code cannot wait for it: use the "
            "database in a plain function or a ctx.transaction, or raise pool_size"
        )


@contextmanager
def kept_from_this_thread(session: Session) -> Iterator[None]:
    """While another has it. A task that comes to use it would block the loop in any case."""
    thread, choose, is_back = threading.get_ident(), session.get_bind, threading.Event()

    def get_bind(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            is_back.wait()
        return choose(*args, **kwargs)

    try:
        with replacing(session, get_bind=get_bind):
            yield
    finally:
        is_back.set()
