"""A blocking Engine whose connections are made by the host's AsyncEngine."""

import asyncio
import threading
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any

import psycopg
import sqlalchemy as sa
from sqlalchemy.pool import ConnectionPoolEntry
from sqlalchemy.util.concurrency import await_only, greenlet_spawn

from durable.db.liveness import Raw
from durable.db.pool import look_after
from durable.errors import ConfigurationError


def blocking_twin(theirs: sa.Engine) -> sa.Engine:
    """`theirs` is the `sync_engine` of an AsyncEngine. Its pool is never used."""
    if theirs.pool._creator.__module__ != sa.create_engine.__module__:
        raise ConfigurationError(
            "this AsyncEngine has an async_creator, which may work only on your event loop: give "
            "Durable() a URL or a plain Engine for the same database. session= will still work"
        )
    engine = sa.create_engine(
        theirs.url.set(drivername="postgresql+psycopg"),
        creator=lambda entry: _connect(theirs, entry),
        pool_size=8,
        max_overflow=24,
        echo=theirs.echo,
        hide_parameters=theirs.hide_parameters,
        execution_options=theirs.get_execution_options(),
    )
    look_after(engine)
    # Shared rather than copied, for the listeners that the host adds later.
    shared: list[tuple[Any, Any]] = [(engine, theirs), (engine.dialect, theirs.dialect)]
    for ours, its in shared:
        ours.dispatch, ours._has_events = its.dispatch, True
    for name in ("checkout", "reset", "checkin"):
        sa.event.listen(engine.pool, name, partial(_pass_on, theirs, name))
    return engine


def _pass_on(theirs: sa.Engine, name: str, *args: Any) -> None:
    for listener in getattr(theirs.pool.dispatch, name).listeners:
        listener(*args)


def _connect(theirs: sa.Engine, entry: ConnectionPoolEntry) -> Raw:
    """On a thread and a loop of its own, as the caller's thread may be running one."""
    arrival = Future[Raw]()

    def connect() -> None:
        try:
            arrival.set_result(asyncio.run(greenlet_spawn(_open, theirs, entry)))
        except BaseException as error:
            arrival.set_exception(error)

    context = copy_context()
    threading.Thread(
        target=context.run, args=[connect], name="durable-connect", daemon=True
    ).start()
    return arrival.result()


def _open(theirs: sa.Engine, entry: ConnectionPoolEntry) -> Raw:
    made = theirs.pool.recreate()._create_connection()  # the twin does its own checking out
    raw: Any = made.driver_connection
    entry.info.update(made.info)
    await_only(raw.commit())  # whatever the host's connect hooks have set
    # The two kinds differ only in these. So it keeps its adapters, options and notice handlers.
    binds_in_client = issubclass(raw.cursor_factory, psycopg.AsyncClientCursor)
    raw.__class__, raw.lock = psycopg.Connection, threading.Lock()
    raw.cursor_factory = psycopg.ClientCursor if binds_in_client else psycopg.Cursor
    raw.server_cursor_factory = psycopg.ServerCursor
    return raw  # type: ignore[no-any-return]
